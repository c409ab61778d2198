//! Installs the Python package afresh: as a wheel built from the source distribution, and by git URL.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    archives::{VERSION, check_licences},
    command, git_url, manylinux, readme,
    report::Report,
    scratch::{Scratch, unpack},
};
use crate::{
    Result,
    tool::{self, capture, checkout},
    wheel,
};

pub(super) fn check(scratch: &Scratch, report: &mut Report) {
    let built = report.check("it builds from the source distribution", || build(scratch));
    let Some(wheel) = built else { return };
    report.check("auditwheel agrees with its manylinux tag", || manylinux::audit(&wheel));
    let installed = report.check("it installs in a fresh environment", || {
        let python = environment(scratch, "wheel-environment")?;
        capture(tool::pip(&python).arg(&wheel)).map(|_| python)
    });
    let Some(python) = installed else { return };
    report.check("it calls only functions that its tag's glibc has", || {
        let module = run_python(&python, "import memlane._native as it; print(it.__file__)")?;
        manylinux::check_symbols(Path::new(module.trim_end()))
    });
    report.check("it has its README and licences", || {
        readme::code(&description(&python)?, "python")?;
        check_licences(&metadata_folder(&python)?.join("licenses"))
    });
    report.check("its command works without PyTorch", || try_command(&python));
    report.check("its example offloads a model", || {
        let wheel = format!("{}[torch]", wheel.display());
        capture(uv()?.args(["pip", "install", &wheel, "transformers", "--python"]).arg(&python))?;
        run_python(&python, readme::code(&description(&python)?, "python")?)
    });
}

pub(super) fn from_git(scratch: &Scratch, report: &mut Report) {
    let Some(url) = git_url(report) else { return };
    report.check("pip installs the package from a git URL, and its command works", || {
        let python = environment(scratch, "pip-environment")?;
        let mut pip = tool::pip(&python);
        scratch.share_builds(pip.arg(format!("git+{url}#subdirectory=python")));
        capture(pip.env_remove("MATURIN_PEP517_ARGS"))?;
        try_command(&python)
    });
}

fn build(scratch: &Scratch) -> Result<PathBuf> {
    let (sdists, wheels) = (scratch.folder("sdist")?, scratch.folder("wheel")?);
    let mut maturin = wheel::program("maturin")?;
    capture(maturin.current_dir(checkout().join("python")).args(["sdist", "--out"]).arg(&sdists))?;
    let source = scratch.folder("python-source")?;
    unpack(&only_file(&sdists)?, &source)?;
    let mut maturin = wheel::build(&source, &wheels)?;
    scratch.share_builds(&mut maturin);
    capture(&mut maturin)?;
    only_file(&wheels)
}

fn only_file(folder: &Path) -> Result<PathBuf> {
    Ok(fs::read_dir(folder)?.next().ok_or("maturin wrote no file")??.path())
}

/// Makes an environment that has only pip, and returns its Python.
fn environment(scratch: &Scratch, name: &str) -> Result<PathBuf> {
    let folder = scratch.folder(name)?;
    capture(uv()?.args(["venv", "--no-project", "--seed"]).arg(&folder))?;
    Ok(folder.join("bin/python"))
}

fn try_command(python: &Path) -> Result {
    run_python(python, "import importlib.util as it; assert not it.find_spec('torch')")?;
    command::try_out(&python.with_file_name("memlane"))
}

fn metadata_folder(python: &Path) -> Result<PathBuf> {
    let site = run_python(python, "import sysconfig; print(sysconfig.get_path('platlib'))")?;
    Ok(Path::new(site.trim_end()).join(format!("memlane-{VERSION}.dist-info")))
}

/// The metadata, which ends with the README.
fn description(python: &Path) -> Result<String> {
    Ok(fs::read_to_string(metadata_folder(python)?.join("METADATA"))?)
}

/// Isolated, so that neither `PYTHONPATH` nor the working directory can supply the package.
fn run_python(python: &Path, code: &str) -> Result<String> {
    capture(Command::new(python).args(["-I", "-c", code]).env("HF_HUB_OFFLINE", "1"))
}

/// It links PyTorch's several GB from its cache, where pip would unpack them on each run.
fn uv() -> Result<Command> {
    let folder = tool::target_folder("outside/uv")?;
    let uv = folder.join("bin/uv");
    if !uv.is_file() {
        capture(tool::pip("python3").args(["uv", "--upgrade", "--target"]).arg(&folder))?;
    }
    let mut uv = Command::new(uv);
    uv.env("UV_PYTHON_DOWNLOADS", "never");
    Ok(uv)
}
