//! The Python package: its environment, its tests, its lints and its benchmarks.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Result,
    arguments::Arguments,
    bundle::{self, Bundle},
    tool::{self, run},
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_COMMAND: &str = "test-python-bundled";

/// Names a Python that has PyTorch and the rest, in place of an environment of ours.
const SETTING: &str = "MEMLANE_PYTHON";
const REQUIREMENTS: &str = "requirements-dev.txt";
/// What a host that has PyTorch, transformers and pytest may still lack.
const CARRIED: [&str; 2] = ["expecttest", "torch_memory_saver==0.0.10"];
const COPIED: [&str; 4] = ["tests", "benchmarks", "examples", "pyproject.toml"];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("python")
}

/// The installed package, with its tests and benchmarks, and a Python to run them.
pub(crate) struct Installed {
    python: PathBuf,
    /// Laid out as the source is, with the package under `site`.
    folder: PathBuf,
}

impl Installed {
    /// Installs as a user would, with pip. `--torch VERSION` takes another release than the latest.
    pub(crate) fn new(arguments: &mut Arguments) -> Result<Self> {
        let python = environment(arguments.take_value("--torch")?)?;
        let folder = tool::target_folder("python/installed")?;
        fs::remove_dir_all(&folder)?;
        let this = Self { python, folder };
        run(this.pip().arg(source()))?;
        let copied = COPIED.map(|name| source().join(name));
        run(Command::new("cp").args(["-R", "--"]).args(copied).arg(&this.folder))?;
        Ok(this)
    }

    /// The one in the bundle that this copy of xtask is in, for the host's own Python.
    pub(crate) fn bundled() -> Result<Self> {
        let python = env::var_os(SETTING).map_or("python3".into(), PathBuf::from);
        Ok(Self { python, folder: bundle::root()?.join(bundle::PYTHON) })
    }

    pub(crate) fn equip(&self, bundle: &mut Bundle) -> Result {
        run(self.pip().args(CARRIED))?;
        bundle.add_folder(bundle::PYTHON, &self.folder);
        Ok(())
    }

    fn pip(&self) -> Command {
        let mut pip = tool::pip(&self.python);
        pip.args(["--no-deps", "--no-compile", "--upgrade", "--target"]);
        pip.arg(self.folder.join("site"));
        pip
    }

    /// Python, which imports this package.
    fn command(&self) -> Result<Command> {
        let theirs = env::var_os("PYTHONPATH").unwrap_or_default();
        let theirs = env::split_paths(&theirs).filter(|path| !path.as_os_str().is_empty());
        let paths = env::join_paths([self.folder.join("site")].into_iter().chain(theirs))?;
        let mut python = Command::new(&self.python);
        python.env("PYTHONPATH", paths);
        Ok(python)
    }

    fn test(&self, arguments: &Arguments) -> Result<Command> {
        let mut pytest = self.command()?;
        pytest.current_dir(&self.folder).args(["-m", "pytest", "-q", "-pno:cacheprovider"]);
        pytest.args(arguments.for_tests());
        Ok(pytest)
    }

    pub(crate) fn bench(&self) -> Result<Command> {
        let mut python = self.command()?;
        python.arg(self.folder.join("benchmarks/main.py"));
        Ok(python)
    }
}

/// `cargo xtask test-python`.
pub(crate) fn test(mut arguments: Arguments) -> Result {
    let bundle = arguments.take_value("--bundle")?.map(|dir| Bundle::at(dir.into())).transpose()?;
    let installed = Installed::new(&mut arguments)?;
    let Some(mut bundle) = bundle else { return run(&mut installed.test(&arguments)?) };
    installed.equip(&mut bundle)?;
    bundle.add(bundle::BIN, "xtask", &env::current_exe()?);
    bundle.write("xtask", &[&[BUNDLED_COMMAND.into()], arguments.rest()].concat())
}

/// A bundle is for a host with a GPU and no network. The tests fail there if they find no GPU.
pub(crate) fn test_bundled(arguments: &Arguments) -> Result {
    let mut pytest = Installed::bundled()?.test(arguments)?;
    let defaults = [("MEMLANE_TEST_GPU", "1"), ("HF_HUB_OFFLINE", "1")];
    run(pytest.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none())))
}

pub(crate) fn checks() -> Result<Vec<(&'static str, Command)>> {
    let python = environment(None)?;
    let command = |words: &[&str]| {
        let mut command = Command::new(&python);
        command.current_dir(source()).arg("-m").args(words);
        command
    };
    let mut mypy = command(&["mypy", "memlane", "benchmarks", "examples", "--cache-dir"]);
    mypy.arg(tool::target_folder("python/mypy")?);
    Ok(vec![
        ("ruff's format", command(&["ruff", "format", "--check", "--no-cache"])),
        ("ruff", command(&["ruff", "check", "--no-cache"])),
        ("mypy", mypy),
    ])
}

/// A Python that has what the tests need, which is several GB.
fn environment(torch: Option<OsString>) -> Result<PathBuf> {
    if let Some(python) = env::var_os(SETTING) {
        return Ok(python.into());
    }
    let version = torch.as_deref().map(|version| version.to_string_lossy());
    if version.as_ref().is_some_and(|it| !it.chars().all(|c| c.is_ascii_digit() || c == '.')) {
        return Err("--torch takes a version, such as 2.11".into());
    }
    let folder =
        tool::target_folder(&format!("python/torch-{}", version.as_deref().unwrap_or("latest")))?;
    let (python, requirements) = (folder.join("bin/python"), source().join(REQUIREMENTS));
    // Written last, so it tells a whole environment from one whose making was interrupted.
    let (record, wanted) = (folder.join(REQUIREMENTS), fs::read(&requirements)?);
    if !fs::read(&record).is_ok_and(|installed| installed == wanted) {
        eprintln!("Installing PyTorch and the tools into {}", folder.display());
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
        // It takes a tenth of pip's time over PyTorch's wheels.
        run(tool::pip(&python).arg("uv"))?;
        let mut uv = Command::new(&python);
        uv.args(["-m", "uv", "pip", "install", "--quiet", "--requirements"]).arg(requirements);
        run(uv.args(version.map(|version| format!("torch=={version}.*"))))?;
        fs::write(record, wanted)?;
    }
    Ok(python)
}
