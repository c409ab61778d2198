//! Builds the wheel from the source distribution, installs it afresh, and runs its README's example.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::{
    archives::{VERSION, check_licences},
    readme,
    report::Report,
    scratch::{Scratch, unpack},
};
use crate::{
    Result,
    tool::{self, capture, checkout},
};

pub(super) fn check(scratch: &Scratch, report: &mut Report) {
    let built = report.check("it builds from the source distribution", || build(scratch));
    let Some(wheel) = built else { return };
    let installed = report.check("it installs in a fresh environment", || install(scratch, &wheel));
    let Some(python) = installed else { return };
    report.check("it has its README and licences", || {
        readme::code(&description(&python)?, "python")?;
        check_licences(&metadata_folder(&python)?.join("licenses"))
    });
    report.check("its example offloads a model", || {
        run_python(&python, readme::code(&description(&python)?, "python")?)
    });
}

fn build(scratch: &Scratch) -> Result<PathBuf> {
    let build = |kind: &str, source: &Path| -> Result<PathBuf> {
        let (mut uv, out) = (uv()?, scratch.folder(kind)?);
        uv.args(["build", "--no-create-gitignore", &format!("--{kind}"), "--out-dir"]).arg(&out);
        scratch.share_builds(uv.arg(source).env("MATURIN_PEP517_ARGS", "--profile dev"));
        capture(&mut uv)?;
        Ok(fs::read_dir(out)?.next().ok_or(format!("uv wrote no {kind}"))??.path())
    };
    let source = scratch.folder("python-source")?;
    unpack(&build("sdist", &checkout().join("python"))?, &source)?;
    build("wheel", &source)
}

/// Returns the new environment's Python.
fn install(scratch: &Scratch, wheel: &Path) -> Result<PathBuf> {
    let environment = scratch.folder("environment")?;
    capture(uv()?.args(["venv", "--no-project"]).arg(&environment))?;
    let (python, wheel) = (environment.join("bin/python"), format!("{}[torch]", wheel.display()));
    capture(uv()?.args(["pip", "install", &wheel, "transformers", "--python"]).arg(&python))?;
    Ok(python)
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
