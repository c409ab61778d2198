//! The temporary folder in which the checks work, and the build settings that they share.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{Result, cargo, tool};

/// The examples are tiny and no one debugs them, so these would only cost time. Installers build
/// with the release profile.
const QUICK_BUILD: [(&str, &str); 5] = [
    ("CARGO_INCREMENTAL", "0"),
    ("CARGO_PROFILE_DEV_DEBUG", "0"),
    ("CARGO_PROFILE_DEV_OPT_LEVEL", "0"),
    ("CARGO_PROFILE_RELEASE_LTO", "off"),
    ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"),
];

pub(super) struct Scratch {
    root: TempDir,
    /// Outlives the run, so that third parties' crates are compiled once.
    target: PathBuf,
}

impl Scratch {
    pub(super) fn new() -> Result<Self> {
        let root = TempDir::with_prefix("memlane-package-")?;
        if root.path().canonicalize()?.starts_with(tool::checkout().canonicalize()?) {
            return Err("TMPDIR is inside the checkout; name a folder outside it".into());
        }
        Ok(Self { root, target: tool::target_folder("outside/target")? })
    }

    pub(super) fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.path().join(name);
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    pub(super) fn target(&self) -> &Path {
        &self.target
    }

    pub(super) fn cargo(&self, folder: &Path, arguments: &[&str]) -> Command {
        let mut cargo = cargo::command(arguments);
        self.share_builds(cargo.current_dir(folder));
        cargo
    }

    /// For a program that is cargo or calls it.
    pub(super) fn share_builds(&self, command: &mut Command) {
        command.env("CARGO_TARGET_DIR", &self.target).envs(QUICK_BUILD);
    }

    /// Cargo gives all copies of a workspace the same build files, and never checks its own git
    /// clones for changes. Without this, one install could pass on the binary of another.
    pub(super) fn forget_our_builds(&self) -> Result {
        let mut cargo = self.cargo(tool::checkout(), &["clean", "--release"]);
        let packages = super::published().map(|(name, _)| format!("--package={name}"));
        tool::capture(cargo.args(packages)).map(drop)
    }

    pub(super) fn keep(self) -> PathBuf {
        self.root.keep()
    }
}

/// The files get the present time: with an archive's fixed one, cargo would keep an earlier build.
pub(super) fn unpack(archive: &Path, into: &Path) -> Result {
    let mut tar = Command::new("tar");
    tar.arg("-xzmf").arg(archive).arg("--strip-components=1").arg("-C").arg(into);
    tool::capture(&mut tar).map(drop)
}
