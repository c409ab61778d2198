//! Finds HIP's headers, and builds the two libraries that play HIP where there is no AMD card.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};

use crate::{
    Result, ptx,
    tool::{checkout, draft_of, pip, run, target_folder},
};

pub(crate) const LIBRARY: &str = "libamdhip64.so";
pub(crate) const NO_HEADERS: &str =
    "found no HIP headers; install ROCm or Debian's libamdhip64-dev, or set HIP_PATH";

const SOURCES: &str = "integration-tests/hip";
/// The libraries start threads, so they must never be unloaded.
const SHARED: [&str; 7] =
    ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"];
/// For the kernels in the stand-in, which need no C++ library.
const FOR_THE_CPU: [&str; 8] = [
    "-std=c++17",
    "-O1",
    "-c",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
];
/// NVIDIA's own. The forwarder then needs a driver for CUDA 13.0 or later.
const CUDA_WHEELS: [&str; 3] = [
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-profiler-api==13.0.85",
];

/// The folder whose `include` holds HIP's headers, which hip-sys takes as `HIP_PATH`.
pub(crate) fn root() -> Option<PathBuf> {
    let named = ["HIP_PATH", "ROCM_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    first_with_headers(named.chain(["/opt/rocm", "/usr"].map(PathBuf::from)))
}

fn first_with_headers(roots: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    // Build scripts run in another working directory.
    let mut roots = roots.into_iter().filter_map(|root| std::path::absolute(root).ok());
    roots.find(|root| root.join("include/hip/hip_runtime_api.h").is_file())
}

pub(crate) fn headers() -> Result<PathBuf> {
    Ok(root().ok_or(NO_HEADERS)?.join("include"))
}

/// Builds the library that does HIP's work on the CPU.
pub(crate) fn build_stand_in() -> Result<PathBuf> {
    let mut cc = Command::new("cc");
    cc.arg("-std=c11").args(SHARED).arg("-I").arg(headers()?);
    for entry in fs::read_dir(source("stand_in"))? {
        cc.args(Some(entry?.path()).filter(|path| path.extension().is_some_and(|it| it == "c")));
    }
    link(cc.args(kernels_for_the_cpu()?), &folder("stand-in")?.join(LIBRARY))
}

/// They take some seconds to compile, so each object is kept until a source changes.
fn kernels_for_the_cpu() -> Result<Vec<PathBuf>> {
    let backend = checkout().join("device-backend/src");
    let emulator = backend.join("codec/gpu/tests");
    let inputs = [&ptx::folder(), &emulator, &source("stand_in")];
    let newest = inputs.into_iter().filter_map(|folder| last_change(folder)).max();
    let compile = |file: PathBuf| {
        let name = file.file_name().unwrap_or_default();
        let object = folder("stand-in")?.join(name).with_extension("o");
        if last_change(&object) > newest {
            return Ok(object);
        }
        let mut cxx = Command::new("c++");
        cxx.args(FOR_THE_CPU).arg("-I").arg(ptx::folder()).arg("-I").arg(&backend);
        link(cxx.arg(&file), &object).map_err(|error| {
            format!("can't build HIP's stand-in, which needs g++ 12 or later: {error}").into()
        })
    };
    let [kernels, codec] = ["stand_in/kernels.cpp", "stand_in/codec.cpp"].map(source);
    [kernels, codec, emulator.join("teams.cpp")].into_iter().map(compile).collect()
}

/// Of a file, or of anything in a folder.
fn last_change(path: &Path) -> Option<SystemTime> {
    let inside = fs::read_dir(path).into_iter().flatten().flatten();
    let own = fs::metadata(path).and_then(|it| it.modified()).ok();
    inside.filter_map(|entry| last_change(&entry.path())).chain(own).max()
}

/// Builds the library that hands HIP's calls to CUDA. It needs only the driver beside it.
pub(crate) fn build_forwarder() -> Result<PathBuf> {
    let headers = headers()?;
    compile_forwarder(&headers).map_err(|error| {
        format!("can't build HIP's forwarder to CUDA, which needs pip and a C++ compiler: {error}")
            .into()
    })
}

fn compile_forwarder(headers: &Path) -> Result<PathBuf> {
    let (cuda, runtime) = match installed_cuda() {
        Some(found) => found,
        None => with_runtime(install_cuda()?).ok_or("NVIDIA's wheels hold no static runtime")?,
    };
    // An empty library of the driver's name makes ours depend on the real one, which may be absent.
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-Wl,-soname,libcuda.so.1", "-xc", "/dev/null"]);
    let driver = link(&mut cc, &folder("empty-driver")?.join("libcuda.so"))?;

    let mut cxx = Command::new("c++");
    cxx.args(["-std=c++17", "-fvisibility=hidden", "-Wno-deprecated-declarations"]).args(SHARED);
    cxx.arg("-I").arg(headers).arg("-isystem").arg(cuda.join("include"));
    cxx.arg(source("forward_to_cuda.cpp")).arg(source("forward_compiler.cpp"));
    cxx.arg(kernel_files()?).arg(runtime).args(["-ldl", "-lrt"]);
    cxx.args(["-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"]);
    cxx.arg("-Wl,--push-state,--no-as-needed").arg(driver).arg("-Wl,--pop-state");
    link(&mut cxx, &folder("forwarded")?.join(LIBRARY))
}

/// Writes the table in which the forwarder's compiler looks sources up, as assembly.
fn kernel_files() -> Result<PathBuf> {
    let mut lines = vec![
        ".section .note.GNU-stack,\"\",@progbits".to_owned(),
        ".section .rodata\n.globl KERNEL_FILES\n.hidden KERNEL_FILES\nKERNEL_FILES:".to_owned(),
    ];
    for source in ptx::sources()? {
        lines.push(format!(".asciz \"{}\"", source.file_name().unwrap_or_default().display()));
        let files = [source.clone(), source.with_extension("ptx")];
        lines.extend(files.map(|file| format!(".incbin \"{}\"\n.byte 0", file.display())));
    }
    let table = folder("forwarded")?.join("kernel_files.s");
    fs::write(draft_of(&table), lines.join("\n") + "\n.byte 0\n")?;
    fs::rename(draft_of(&table), &table)?;
    Ok(table)
}

fn installed_cuda() -> Option<(PathBuf, PathBuf)> {
    let roots = env::var_os("CUDA_PATH").into_iter().chain(["/usr/local/cuda".into()]);
    roots.map(PathBuf::from).find_map(with_runtime)
}

/// A toolkit and its static runtime, if it has that and the headers.
fn with_runtime(root: PathBuf) -> Option<(PathBuf, PathBuf)> {
    let runtimes = ["lib64", "lib"].map(|lib| root.join(lib).join("libcudart_static.a"));
    let runtime = runtimes.into_iter().find(|path| path.is_file())?;
    root.join("include/cuda_profiler_api.h").is_file().then_some((root, runtime))
}

/// The folder appears whole or not at all.
fn install_cuda() -> Result<PathBuf> {
    let prefix = folder("wheels")?.join("cuda-13-0");
    if !prefix.exists() {
        eprintln!("Installing CUDA's headers and runtime into {}", prefix.display());
        let draft = draft_of(&prefix);
        let mut pip = pip("python3");
        pip.args(["--no-deps", "--only-binary=:all:"]);
        run(pip.arg("--target").arg(&draft).args(CUDA_WHEELS))?;
        fs::rename(draft, &prefix)?;
    }
    Ok(prefix.join("nvidia/cu13"))
}

/// Renames the library into place, since another run may be using the old one.
fn link(compiler: &mut Command, library: &Path) -> Result<PathBuf> {
    let draft = draft_of(library);
    run(compiler.arg("-o").arg(&draft))?;
    fs::rename(draft, library)?;
    Ok(library.to_owned())
}

fn source(name: &str) -> PathBuf {
    crate::tool::checkout().join(SOURCES).join(name)
}

fn folder(name: &str) -> Result<PathBuf> {
    target_folder(&format!("hip/{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_without_headers_is_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        let roots = ["empty", "first", "second"].map(|name| dir.path().join(name));
        for root in &roots[1..] {
            fs::create_dir_all(root.join("include/hip")).unwrap();
            fs::write(root.join("include/hip/hip_runtime_api.h"), "").unwrap();
        }
        assert_eq!(first_with_headers(roots.clone()).as_ref(), Some(&roots[1]));
        assert_eq!(first_with_headers([roots[0].clone(), PathBuf::new()]), None);
    }
}
