//! Holds what this backend passes to HIP against AMD's own header, through a C program.

use std::{
    env, fs,
    mem::offset_of,
    process::{self, Command},
};

use hip_sys::hiprt::*;

use super::{
    ANY_DIRECTION, EVENT_FLAGS, LEGACY_STREAM, PER_THREAD_STREAM,
    compiler::{Compiler, RtcCode},
    gpu, ipc, pinned,
    runtime::{self, CaptureMode, HipCode, Runtime},
    virtual_memory::{self, SINCE},
};
use crate::testing::skip;

/// A C expression, and its value here.
type Fact = (String, u64);

macro_rules! facts {
    ($($c:expr => $rust:expr,)*) => { vec![$(($c.to_string(), u64::try_from($rust).unwrap())),*] };
}

macro_rules! layout {
    ($type:ty: $($c:literal => $($field:ident).+),*) => {{
        let name = stringify!($type);
        facts! {
            format!("sizeof({name})") => size_of::<$type>(),
            format!("_Alignof({name})") => align_of::<$type>(),
            $(format!("offsetof({name}, {})", $c) => offset_of!($type, $($field).+),)*
        }
    }};
}

macro_rules! variants {
    ($($type:ident::$name:ident),*) => {
        facts! { $(
            stringify!($name) => $type::$name as u32,
            format!("sizeof({})", stringify!($type)) => size_of::<$type>(),
        )* }
    };
}

fn facts_of_every_version() -> Vec<Fact> {
    let constants = facts! {
        "hipSuccess" => 0,
        "HIPRTC_SUCCESS" => 0,
        "sizeof(hiprtcResult)" => size_of::<RtcCode>(),
        "hipErrorInvalidValue" => runtime::INVALID_VALUE,
        "hipErrorOutOfMemory" => runtime::OUT_OF_MEMORY,
        "hipErrorNotReady" => runtime::NOT_READY,
        "hipErrorPeerAccessAlreadyEnabled" => ipc::ALREADY_ENABLED,
        "hipStreamCaptureModeRelaxed" => gpu::RELAXED,
        "hipHostRegisterPortable | hipHostRegisterMapped" => pinned::FLAGS,
        "hipEventDisableTiming | hipEventReleaseToSystem" => EVENT_FLAGS,
        "hipStreamNonBlocking" => hipStreamNonBlocking,
        "hipStreamPerThread" => PER_THREAD_STREAM.0,
        "hipMemcpyDefault" => ANY_DIRECTION as u32,
        "hipMemAllocationGranularityMinimum" => virtual_memory::MINIMUM as u32,
        "hipDeviceAttributeComputeCapabilityMajor" => virtual_memory::GENERATION as u32,
        "sizeof(hipError_t)" => size_of::<HipCode>(),
        "sizeof(hipStreamCaptureMode)" => size_of::<CaptureMode>(),
        "sizeof(hipMemcpyKind)" => size_of::<hipMemcpyKind>(),
        "sizeof(hipDeviceAttribute_t)" => size_of::<hipDeviceAttribute_t>(),
        "sizeof(hipMemAllocationGranularity_flags)" => size_of_val(&virtual_memory::MINIMUM),
        "sizeof(hipIpcMemHandle_t)" => size_of::<hip_sys::hiprt::hipIpcMemHandle_t>(),
    };
    let variants = variants!(
        hipMemAllocationType::hipMemAllocationTypePinned,
        hipMemAllocationHandleType::hipMemHandleTypeNone,
        hipMemLocationType::hipMemLocationTypeDevice,
        hipMemAccessFlags::hipMemAccessFlagsProtReadWrite
    );
    [
        constants,
        variants,
        layout!(hipIpcMemHandle_t: "reserved" => reserved),
        layout!(hipMemLocation: "type" => type_, "id" => id),
        layout!(hipMemAccessDesc: "location" => location, "flags" => flags),
    ]
    .concat()
}

/// The type as C spells it.
fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointer) = rust.strip_prefix('*') {
        let (access, target) = pointer.trim().split_once(char::is_whitespace).unwrap();
        return format!("{} {}*", c_type(target), if access == "const" { "const " } else { "" });
    }
    match rust {
        "" | "HipCode" => "hipError_t",
        "CaptureMode" => "hipStreamCaptureMode",
        "HipCallback" => "hipStreamCallback_t",
        "RtcCode" => "hiprtcResult",
        "Program" => "hiprtcProgram",
        "usize" => "size_t",
        "c_uint" => "unsigned",
        "c_ulonglong" => "unsigned long long",
        other => other.trim_start_matches("c_"),
    }
    .into()
}

fn signatures() -> Vec<Fact> {
    let is = |value: &str, c_type: &str| {
        (format!("__builtin_types_compatible_p(__typeof__({value}), {c_type})"), 1)
    };
    let functions =
        Runtime::SIGNATURES.iter().chain(Compiler::SIGNATURES).map(|(name, arguments, result)| {
            let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
            let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
            is(name, &format!("{} ({arguments})", c_type(result)))
        });
    let callback = is("hipStreamCallback_t", "void (*)(hipStream_t, hipError_t, void *)");
    functions.chain([callback]).collect()
}

/// What the header makes of each expression. `None` if there is no header to ask.
fn evaluate<'a>(expressions: impl Iterator<Item = &'a str>, test: &str) -> Option<Vec<u64>> {
    let Some(headers) = env::var_os("MEMLANE_TEST_HIP_HEADERS") else {
        skip("MEMLANE_TEST_HIP_HEADERS doesn't name HIP's include folder");
        return None;
    };
    let print = |it| format!("printf(\"%llu\\n\", (unsigned long long)({it}));\n");
    let body: String = expressions.map(print).collect();
    let program = env::temp_dir().join(format!("memlane-hip-{test}-{}", process::id()));
    let source = program.with_extension("c");
    let head = "#include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>\n\
                #include <stddef.h>\n#include <stdio.h>";
    fs::write(&source, format!("{head}\nint main(void) {{\n{body}}}\n")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-D__HIP_PLATFORM_AMD__", "-w", "-I"]).arg(headers).arg(&source);
    let compiled = cc.arg("-o").arg(&program).output().unwrap();
    fs::remove_file(source).unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let output = Command::new(&program).output().unwrap().stdout;
    fs::remove_file(program).unwrap();
    Some(String::from_utf8(output).unwrap().lines().map(|it| it.parse().unwrap()).collect())
}

fn assert_agrees(facts: &[Fact], test: &str) {
    let values = evaluate(facts.iter().map(|fact| &*fact.0), test).unwrap();
    assert_eq!(values.len(), facts.len());
    let wrong: Vec<_> =
        facts.iter().zip(values).filter(|(ours, theirs)| ours.1 != *theirs).collect();
    assert!(wrong.is_empty(), "ours, and then the header's: {wrong:#?}");
}

fn header_version(test: &str) -> Option<runtime::Version> {
    let numbers = ["HIP_VERSION", "HIP_VERSION_MAJOR", "HIP_VERSION_MINOR"];
    let numbers = evaluate(numbers.into_iter(), test)?;
    let [number, major, minor] = [0, 1, 2].map(|at| i32::try_from(numbers[at]).unwrap());
    assert_eq!(runtime::version_of(number), (major, minor));
    Some((major, minor))
}

#[test]
fn signatures_sizes_offsets_and_constants_are_the_headers() {
    let Some(version) = header_version("core") else { return };
    let mut facts = [facts_of_every_version(), signatures()].concat();
    facts.extend(facts! { "hipIpcMemLazyEnablePeerAccess" => ipc::open_flag(version), });
    if version >= (6, 2) {
        facts.extend(facts! { "hipStreamLegacy" => LEGACY_STREAM.0, });
    }
    assert_agrees(&facts, "core");
}

#[test]
fn the_properties_of_virtual_memory_are_the_headers() {
    let Some(version) = header_version("mapping") else { return };
    if version < SINCE {
        return skip(format!("the header is of HIP {version:?}, where we don't use them"));
    }
    let mut facts = layout!(hipMemAllocationProp:
        "type" => type_,
        "requestedHandleType" => requestedHandleType,
        "location" => location,
        "win32HandleMetaData" => win32HandleMetaData,
        "allocFlags.compressionType" => allocFlags.compressionType,
        "allocFlags.gpuDirectRDMACapable" => allocFlags.gpuDirectRDMACapable,
        "allocFlags.usage" => allocFlags.usage
    );
    facts.extend(facts! {
        "hipDeviceAttributeVirtualMemoryManagementSupported" => virtual_memory::SUPPORTED as u32,
    });
    assert_agrees(&facts, "mapping");
}
