//! `cargo xtask wheel`: builds a manylinux wheel on any Linux, by linking with zig.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use clap::Args;

use crate::{
    Result,
    tool::{self, capture, checkout},
};

/// The wheel runs on glibc 2.MINOR and later. The crates call `memfd_create` of 2.27, and PyTorch's
/// own wheels need 2.28.
pub(crate) const GLIBC_MINOR: u32 = 28;

const TOOLS: [&str; 2] = ["maturin[zig]>=1.17,<2", "auditwheel>=6.8"];

#[derive(Args)]
pub(crate) struct Options {
    /// Where the wheel goes [default: target/wheels]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(crate) fn run(Options { out }: &Options) -> Result {
    let out = out.as_ref().map_or_else(|| tool::target_folder("wheels"), |out| Ok(out.clone()))?;
    tool::run(build(&checkout().join("python"), &out)?.arg("--locked"))
}

/// The command that builds the Python project in `source`, and writes its wheel to `out`.
pub(crate) fn build(source: &Path, out: &Path) -> Result<Command> {
    let mut maturin = program("maturin")?;
    maturin.current_dir(source).args(["build", "--release", "--zig"]);
    maturin.arg(format!("--compatibility=manylinux_2_{GLIBC_MINOR}"));
    maturin.arg("--out").arg(std::path::absolute(out)?);
    Ok(maturin)
}

/// A program of [`TOOLS`], which are installed with pip the first time.
pub(crate) fn program(name: &str) -> Result<Command> {
    let folder = tool::target_folder("outside/wheel-tools")?;
    let bin = folder.join("bin");
    tool::virtual_environment(&folder, TOOLS.join("\n").as_bytes(), || {
        capture(tool::pip(bin.join("python")).args(TOOLS)).map(drop)
    })?;
    let (mut program, path) =
        (Command::new(bin.join(name)), env::var_os("PATH").unwrap_or_default());
    // maturin finds zig through the first Python on the path.
    program.env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?);
    Ok(program)
}
