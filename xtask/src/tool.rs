//! Runs another program, to its end or in our place.

use std::{
    ffi::OsString,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Result, backend::Settings};

pub(crate) fn run(command: &mut Command) -> Result {
    let status = command.status();
    let name = command.get_program().display();
    match status.map_err(|error| format!("can't start {name}: {error}"))? {
        status if status.success() => Ok(()),
        status => Err(format!("{name} failed ({status})").into()),
    }
}

/// Returns what the program printed. Its other output shows only in the error.
pub(crate) fn capture(command: &mut Command) -> Result<String> {
    let output = command.output();
    let name = command.get_program().display();
    let output = output.map_err(|error| format!("can't start {name}: {error}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    if !output.status.success() {
        return Err(format!("{name} failed ({})\n{stdout}{stderr}", output.status).into());
    }
    Ok(stdout.into_owned())
}

/// The root of the workspace.
pub(crate) fn checkout() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// Makes a Python environment in `folder` and calls `install`, unless that was last done for the same
/// `requirements`.
pub(crate) fn virtual_environment(
    folder: &Path,
    requirements: &[u8],
    install: impl FnOnce() -> Result,
) -> Result {
    // The record is written last, so an interrupted installation is repeated.
    let record = folder.join("installed.txt");
    if !fs::read(&record).is_ok_and(|installed| installed == requirements) {
        run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
        install()?;
        fs::write(record, requirements)?;
    }
    Ok(())
}

/// Becomes the tool, so that it has the user's working directory, signals and exit status.
pub(crate) fn exec(tool: &Path, arguments: &[OsString], settings: Settings) -> Result {
    let error = Command::new(tool).args(arguments).envs(settings).exec();
    Err(format!("can't start {}: {error}", tool.display()).into())
}

/// `pip install`, which says nothing unless it fails.
pub(crate) fn pip(python: impl AsRef<Path>) -> Command {
    let mut pip = Command::new(python.as_ref());
    pip.args(["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
    pip.env("PIP_ROOT_USER_ACTION", "ignore");
    pip
}

/// Makes a folder under cargo's target directory.
pub(crate) fn target_folder(name: &str) -> Result<PathBuf> {
    let this = std::env::current_exe()?;
    let folder = this.ancestors().nth(2).ok_or("xtask has no folder")?.join(name);
    std::fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Where a program writes what is then renamed to `path`.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    path.with_extension(format!("draft-{}", std::process::id()))
}
