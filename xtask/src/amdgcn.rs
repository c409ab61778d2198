//! `cargo xtask amdgcn`: compiles each kernel for AMD's current cards, as hipRTC does at run time.
//!
//! Debian's hipRTC is older than those cards. So its header, which is all that it gives a source,
//! goes to a clang that knows them.

use std::{
    env, ffi::CStr, fs, num::NonZero, path::Path, process::Command, slice, sync::Mutex, thread,
};

use crate::{
    Result, ptx,
    tool::{capture, target_folder},
};

/// Each with the threads of its wavefronts.
const TARGETS: [(&str, u32); 5] =
    [("gfx90a", 64), ("gfx942", 64), ("gfx950", 64), ("gfx1100", 32), ("gfx1201", 32)];

const CLANG: &str = "clang-22";
const BUILT_INS: [&CStr; 3] =
    [c"libhiprtc-builtins.so", c"libhiprtc-builtins.so.6", c"libhiprtc-builtins.so.5"];

/// What hipRTC passes by itself, but that nothing is linked.
const AS_HIPRTC: [&str; 7] = [
    "-xhip",
    "--cuda-device-only",
    "-D__HIPCC_RTC__",
    "-nogpuinc",
    "-nostdinc",
    "-nogpulib",
    "-Wno-unused-command-line-argument",
];

pub(crate) fn run() -> Result {
    let header = target_folder("amdgcn")?.join("hiprtc_runtime.h");
    fs::write(&header, built_in_header()?)?;
    let options = fs::read_to_string(ptx::folder().join("hip_options.txt"))?;
    let sources = ptx::sources()?;
    let jobs = Mutex::new(sources.iter().flat_map(|source| TARGETS.map(|it| (source, it))));
    let errors = Mutex::new(Vec::new());
    let work = || {
        let next = || jobs.lock().expect("no job panics").next();
        while let Some((source, target)) = next() {
            let name = source.file_name().unwrap_or_default().display();
            match compile(source, target, &header, &options) {
                Ok(()) => println!("{name} compiles for {}", target.0),
                Err(error) => {
                    let error = format!("{name}, for {}: {error}", target.0);
                    errors.lock().expect("no job panics").push(error);
                }
            }
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    let errors = errors.into_inner()?;
    if errors.is_empty() { Ok(()) } else { Err(errors.join("\n").into()) }
}

fn compile(source: &Path, (target, width): (&str, u32), header: &Path, options: &str) -> Result {
    let mut clang = Command::new(env::var_os("CLANG").unwrap_or_else(|| CLANG.into()));
    clang.args(AS_HIPRTC).args(options.lines()).arg(format!("--offload-arch={target}"));
    // The header's own clang defined it.
    clang.arg(format!("-D__AMDGCN_WAVEFRONT_SIZE={width}")).arg("-include").arg(header);
    let assembly = capture(clang.args(["-S", "-o", "-"]).arg(source))?;
    check(&assembly, width)
}

fn check(assembly: &str, width: u32) -> Result {
    let values = |key: &'static str| {
        let lines = assembly.lines().filter_map(move |line| line.trim().strip_prefix(key));
        lines.map(str::trim).collect::<Vec<_>>()
    };
    let all_are = |key, value: &str| {
        !values(key).is_empty() && values(key).iter().all(|&found| found == value)
    };
    if !all_are(".wavefront_size:", &width.to_string()) {
        return Err(format!("it has no kernels with wavefronts of {width}").into());
    }
    let modes = [".amdhsa_float_denorm_mode_32", ".amdhsa_float_denorm_mode_16_64"];
    if !modes.iter().all(|mode| all_are(mode, "3")) {
        return Err("a kernel flushes subnormals".into());
    }
    // It would round once where `Op` rounds twice.
    if assembly.contains("v_fma_mix") || assembly.contains("v_mad_mix") {
        return Err("a kernel fuses arithmetic with a conversion".into());
    }
    Ok(())
}

fn built_in_header() -> Result<&'static [u8]> {
    // SAFETY: the library holds only data. It is never closed, and the header has the stated size.
    unsafe {
        let open = |name: &CStr| libc::dlopen(name.as_ptr(), libc::RTLD_LAZY);
        let library = BUILT_INS.into_iter().map(open).find(|library| !library.is_null()).ok_or(
            "found no libhiprtc-builtins.so; install Debian's libamdhip64-dev, or put ROCm's lib \
             on LD_LIBRARY_PATH",
        )?;
        let [text, len] = [c"__hipRTC_header", c"__hipRTC_header_size"]
            .map(|it| libc::dlsym(library, it.as_ptr()));
        if text.is_null() || len.is_null() {
            return Err("libhiprtc-builtins.so holds no header".into());
        }
        Ok(slice::from_raw_parts(text.cast(), len.cast::<u32>().read_unaligned() as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_would_change_the_bits_is_refused() {
        let good = "\t.amdhsa_float_denorm_mode_32 3\n\t.amdhsa_float_denorm_mode_16_64 3\n  \
                    .wavefront_size: 64\n";
        assert!(check(good, 64).is_ok() && check(good, 32).is_err() && check("", 64).is_err());
        assert!(check(&good.replace("_32 3", "_32 0"), 64).is_err());
        assert!(check(&format!("v_fma_mixlo_f16 v0, v1, v2, 0\n{good}"), 64).is_err());
    }
}
