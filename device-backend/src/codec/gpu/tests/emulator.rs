//! A device whose coder runs the kernels' own source, compiled for the CPU.
//!
//! `teams.cpp` says what it catches. Besides, a misaligned access, an index past an array or a
//! shift by too much ends the process with `SIGILL`. It can't show a missing fence between teams.

use std::{
    env,
    ffi::c_void,
    fs,
    path::Path,
    process::{self, Command},
    slice,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use libloading::Library;

use crate::{
    Device, RawStream, Result,
    backend::CodecKernels,
    codec::CodecCall,
    sync::lock,
    testing::{Faults, skip},
};

pub(crate) type Emulate = unsafe extern "C" fn(usize, *const c_void, u32, u64);

/// It runs one launch at a time.
pub(crate) type Compiled = Mutex<(Emulate, Library)>;

pub(super) struct Emulator {
    compiled: &'static Compiled,
    /// How many there have been, which is the seed of the next.
    launches: AtomicU64,
}

impl Emulator {
    /// For wavefronts of 32 or 64. If it can't be built here, this says that the test was skipped.
    pub(super) fn new(wave: usize) -> Option<Self> {
        static COMPILED: [OnceLock<Option<Compiled>>; 2] = [const { OnceLock::new() }; 2];
        let compiled = COMPILED[wave / 64].get_or_init(|| compile("kernels", wave)).as_ref();
        if compiled.is_none() {
            skip("the emulator needs g++, and the kernels' source");
        }
        Some(Self { compiled: compiled?, launches: 0.into() })
    }

    pub(super) fn device(wave: usize) -> Option<(Device, Faults)> {
        Self::new(wave).map(|emulator| Faults::wrap_with_codec(&Device::host(), emulator))
    }
}

/// Builds the file of that name in this folder.
pub(crate) fn compile(name: &str, wave: usize) -> Option<Compiled> {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/codec/gpu/tests");
    Command::new("g++").arg("--version").current_dir(&sources).output().ok()?;
    let scratch = env::temp_dir().join(format!("memlane-emulator-{}-{name}-{wave}", process::id()));
    let [object, library] = ["o", "so"].map(|extension| scratch.with_extension(extension));
    let gxx = |flags: &str, paths: &[&Path]| {
        let mut command = Command::new("g++");
        command.current_dir(&sources).args(["-std=c++17", "-fPIC", "-fno-strict-aliasing"]);
        let output = command.args(flags.split(' ')).args(paths).output().expect("g++ starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let checks = "-fsanitize=thread,alignment,bounds,shift -fsanitize-undefined-trap-on-error";
    gxx(&format!("-O1 -DWAVE={wave} {checks} -c {name}.cpp -o"), &[&object]);
    gxx("-O2 -shared -Wl,-Bsymbolic teams.cpp -o", &[&library, &object]);
    // SAFETY: the library's constructors do nothing, and the file has this function.
    let compiled = unsafe {
        let loaded = Library::new(&library).expect("the emulator loads");
        (*loaded.get(b"emulate").expect("the emulator has its function"), loaded)
    };
    [object, library].iter().for_each(|path| fs::remove_file(path).expect("it was just made"));
    Some(Mutex::new(compiled))
}

// SAFETY: a launch is one piece of work on the host's stream.
unsafe impl CodecKernels for Emulator {
    unsafe fn launch(&self, stream: RawStream, call: CodecCall<'_>, teams: u32) -> Result<()> {
        let len = match call {
            CodecCall::Survey(it) => size_of_val(it),
            CodecCall::Encode(it) => size_of_val(it),
            CodecCall::Expand(it) => size_of_val(it),
        };
        let (kernel, argument) = call.parts();
        // SAFETY: each argument is aligned to 8 bytes, and has no padding.
        let argument = unsafe { slice::from_raw_parts(argument.cast::<u64>(), len / 8) }.to_vec();
        let (compiled, seed) = (self.compiled, self.launches.fetch_add(1, Relaxed));
        assert!(teams > 0, "a driver refuses an empty grid");
        // SAFETY: the caller vouches for the argument.
        let work =
            move || unsafe { lock(compiled).0(kernel, argument.as_ptr().cast(), teams, seed) };
        // SAFETY: the stream is alive, and the host's.
        unsafe { Device::host().backend().call(stream, Box::new(work)) }
    }
}
