//! The Python package: its environment, its tests, its lints and its benchmarks.

use std::{env, ffi::OsString, fs, path::PathBuf, process::Command};

use clap::Args;

use crate::{
    Result,
    backend::Place,
    bundle::{self, Bundle},
    options::{Bundling, for_tests},
    tool::{self, run},
};

/// Names a Python that has PyTorch and the rest, in place of an environment of ours.
const SETTING: &str = "MEMLANE_PYTHON";
const MATURIN: &str = "MATURIN_PEP517_ARGS";
const REQUIREMENTS: &str = "requirements-dev.txt";
/// What a host that has PyTorch, transformers and pytest may still lack.
const CARRIED: [&str; 2] = ["expecttest", "torch_memory_saver==0.0.10"];
/// A benchmark's peer, which the libraries under test would start to use if they found it.
const PEER: &str = "deepspeed==0.20.4";
const COPIED: [&str; 4] = ["tests", "benchmarks", "examples", "pyproject.toml"];

fn source() -> PathBuf {
    tool::checkout().join("python")
}

#[derive(Args)]
pub(crate) struct Torch {
    /// Install this release of PyTorch, such as 2.11 [default: the latest]
    #[arg(long = "torch", value_name = "VERSION", value_parser = version)]
    version: Option<String>,
}

fn version(text: &str) -> std::result::Result<String, &'static str> {
    let is_one = !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.');
    is_one.then(|| text.into()).ok_or("it must be a version, such as 2.11")
}

#[derive(Args)]
pub(crate) struct TestOptions {
    /// Add the tests that take long or download models, which a bundle always runs
    #[arg(long)]
    slow: bool,

    #[command(flatten)]
    torch: Torch,

    #[command(flatten)]
    bundling: Bundling,

    /// Files and options for pytest, such as -k NAME
    #[arg(value_name = "ARGUMENT")]
    rest: Vec<OsString>,
}

/// The installed package, with its tests and benchmarks, and a Python to run them.
pub(crate) struct Installed {
    python: PathBuf,
    /// Laid out as the source is, with the package under `site`.
    folder: PathBuf,
}

impl Installed {
    pub(crate) fn at(place: Place, torch: &Torch, features: &str) -> Result<Self> {
        match place {
            Place::Checkout => Self::install(torch, features),
            Place::Bundle => Self::bundled(),
        }
    }

    /// Installs as a user would, with pip.
    fn install(torch: &Torch, features: &str) -> Result<Self> {
        let python = environment(torch.version.as_deref())?;
        eprintln!("Building the Python package");
        let folder = tool::target_folder("python/installed")?;
        fs::remove_dir_all(&folder)?;
        let this = Self { python, folder };
        let flags = format!("{} --features {features}", env::var(MATURIN).unwrap_or_default());
        run(this.pip("site").arg(source()).env(MATURIN, flags))?;
        let copied = COPIED.map(|name| source().join(name));
        run(Command::new("cp").args(["-R", "--"]).args(copied).arg(&this.folder))?;
        Ok(this)
    }

    /// The one in the bundle that this copy of xtask is in, for the host's own Python.
    fn bundled() -> Result<Self> {
        let python = env::var_os(SETTING).map_or("python3".into(), PathBuf::from);
        Ok(Self { python, folder: bundle::root()?.join(bundle::PYTHON) })
    }

    pub(crate) fn with_peers(self, place: Place) -> Result<Self> {
        if matches!(place, Place::Checkout) {
            run(self.pip("peers").arg(PEER))?;
        }
        Ok(self)
    }

    pub(crate) fn equip(&self, bundle: &mut Bundle) -> Result {
        run(self.pip("site").args(CARRIED))?;
        bundle.add_folder(bundle::PYTHON, &self.folder);
        Ok(())
    }

    fn pip(&self, folder: &str) -> Command {
        let mut pip = tool::pip(&self.python);
        pip.args(["--no-deps", "--no-compile", "--upgrade", "--target"]);
        pip.arg(self.folder.join(folder));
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

    fn test(&self, slow: bool, words: &[OsString]) -> Result<Command> {
        let mut pytest = self.command()?;
        pytest.current_dir(&self.folder).args(["-m", "pytest", "-q", "-pno:cacheprovider"]);
        pytest.args(slow.then_some("--slow")).args(for_tests(words));
        Ok(pytest)
    }

    pub(crate) fn bench(&self) -> Result<Command> {
        let mut python = self.command()?;
        python.arg(self.folder.join("benchmarks/main.py"));
        Ok(python)
    }
}

/// `cargo xtask test-python`.
pub(crate) fn test(TestOptions { slow, torch, bundling, rest }: &TestOptions) -> Result {
    let (bundle, installed) =
        (bundling.begin()?, Installed::at(bundling.place(), torch, "cuda,testing")?);
    if let Some(mut bundle) = bundle {
        installed.equip(&mut bundle)?;
        return bundle.write_command("test-python", rest);
    }
    if matches!(bundling.place(), Place::Checkout) {
        return run(&mut installed.test(*slow, rest)?);
    }
    // A bundle is for a host with a GPU and no network. The tests fail there if they find no GPU.
    let mut pytest = installed.test(true, rest)?;
    let defaults = [("MEMLANE_TEST_NEEDS_GPU", "1"), ("HF_HUB_OFFLINE", "1")];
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
fn environment(version: Option<&str>) -> Result<PathBuf> {
    if let Some(python) = env::var_os(SETTING) {
        return Ok(python.into());
    }
    let folder = tool::target_folder(&format!("python/torch-{}", version.unwrap_or("latest")))?;
    let (python, requirements) = (folder.join("bin/python"), source().join(REQUIREMENTS));
    tool::virtual_environment(&folder, &fs::read(&requirements)?, || {
        eprintln!("Installing PyTorch and the tools into {}", folder.display());
        // It takes a tenth of pip's time over PyTorch's wheels.
        run(tool::pip(&python).arg("uv"))?;
        let mut uv = Command::new(&python);
        uv.args(["-m", "uv", "pip", "install", "--quiet", "--requirements"]).arg(&requirements);
        run(uv.args(version.map(|version| format!("torch=={version}.*"))))
    })?;
    Ok(python)
}
