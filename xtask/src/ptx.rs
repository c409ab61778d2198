//! `cargo xtask ptx`: compiles each kernel's source to the PTX that is embedded beside it.

use std::{env, fs, path::PathBuf, process::Command};

use clap::Args;

use crate::{Result, tool::checkout};

const KERNELS: &str = "device-backend/src/kernels/gpu";

/// A driver loads PTX from its own toolkit and from older ones, so this one is old on purpose.
const RELEASE: &str = "12.1";

#[derive(Args)]
pub(crate) struct Options {
    /// Write nothing, and fail if any PTX is older than its source
    #[arg(long)]
    check: bool,
}

pub(crate) fn folder() -> PathBuf {
    checkout().join(KERNELS)
}

/// The files that are compiled, each on its own.
pub(crate) fn sources() -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(folder())? {
        sources
            .extend(Some(entry?.path()).filter(|it| it.extension().is_some_and(|it| it == "cu")));
    }
    sources.sort();
    Ok(sources)
}

pub(crate) fn run(&Options { check }: &Options) -> Result {
    let nvcc = || Command::new(env::var_os("NVCC").unwrap_or_else(|| "nvcc".into()));
    let version = nvcc().arg("--version").output().map(|output| output.stdout).unwrap_or_default();
    if !String::from_utf8_lossy(&version).contains(&format!("release {RELEASE},")) {
        return Err(format!(
            "this needs nvcc {RELEASE}, on the PATH or in NVCC; conda-forge has it as \
             cuda-nvcc-impl={RELEASE}"
        )
        .into());
    }
    for source in sources()? {
        let target = source.with_extension("ptx");
        let output = nvcc()
            .args(["--ptx", "-arch=compute_60", "-o", "/dev/stdout"])
            .arg(&source)
            .output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let name = target.file_name().unwrap_or_default().display();
        if fs::read(&target).is_ok_and(|old| old == output.stdout) {
            println!("{name} is up to date");
        } else if check {
            return Err(format!("{name} is older than its source; run `cargo xtask ptx`").into());
        } else {
            fs::write(&target, output.stdout)?;
            println!("wrote {name}");
        }
    }
    Ok(())
}
