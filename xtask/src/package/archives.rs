//! Packages the crates as for a registry, and looks at what each archive holds.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    LICENCES, published,
    report::Report,
    scratch::{Scratch, unpack},
};
use crate::{
    Result,
    tool::{capture, checkout},
};

/// The crates share xtask's version.
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

const METADATA: [&str; 6] =
    ["description", "license", "readme", "keywords", "categories", "rust_version"];

/// The unpacked `.crate` files.
pub(super) struct Archives(PathBuf);

impl Archives {
    pub(super) fn new(scratch: &Scratch) -> Result<Self> {
        // The steps that follow do the verifying.
        let mut cargo = scratch.cargo(checkout(), &["package", "--no-verify", "--allow-dirty"]);
        capture(cargo.args(published().map(|(name, _)| format!("--package={name}"))))?;
        let this = Self(scratch.folder("unpacked")?);
        for (name, _) in published() {
            let archive = scratch.target().join(format!("package/{name}-{VERSION}.crate"));
            fs::create_dir(this.folder(name))?;
            unpack(&archive, &this.folder(name))?;
        }
        Ok(this)
    }

    /// Named otherwise than in the checkout, so that a path into a sibling crate leads nowhere.
    pub(super) fn folder(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}-{VERSION}"))
    }

    /// The crate's manifest, as `cargo metadata` gives it.
    pub(super) fn manifest(&self, scratch: &Scratch, name: &str) -> Result<Value> {
        let arguments = ["metadata", "--no-deps", "--format-version=1"];
        let metadata = capture(&mut scratch.cargo(&self.folder(name), &arguments))?;
        Ok(serde_json::from_str::<Value>(&metadata)?["packages"][0].take())
    }
}

pub(super) fn check_contents(scratch: &Scratch, archives: &Archives, report: &mut Report) {
    for (name, source) in published() {
        report.check(&format!("{name} has metadata, README, licences and no fixture"), || {
            let folder = archives.folder(name);
            check_manifest(&archives.manifest(scratch, name)?)?;
            check_copy(&folder.join("README.md"), &checkout().join(source).join("README.md"))?;
            check_licences(&folder)?;
            check_files(&folder)
        });
    }
}

/// Cargo packages the crates in the order of their dependencies, and builds each against the
/// archives before it, in a temporary registry.
pub(super) fn publish_dry_run(scratch: &Scratch, report: &mut Report) {
    report.check("the crates and the command pass `cargo publish --dry-run`", || {
        // Cargo never unpacks or builds a version of a registry's crate twice, and that registry is
        // in the target directory. Under a new path it is a new one, and other builds stay valid.
        let target = scratch.folder("publish")?.join("target");
        symlink(scratch.target(), &target)?;
        let arguments = ["publish", "--dry-run", "--workspace", "--locked", "--allow-dirty"];
        let mut cargo = scratch.cargo(checkout(), &arguments);
        // With a mirror configured, cargo refuses to publish unless the registry is named.
        capture(cargo.arg("--registry=crates-io").env("CARGO_TARGET_DIR", target))
    });
}

fn check_manifest(manifest: &Value) -> Result {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    match METADATA.into_iter().find(|key| is_empty(&manifest[key])) {
        Some(key) => Err(format!("its manifest has no {key}").into()),
        None => Ok(()),
    }
}

/// Compares the text, since a checkout without symbolic links has a path in each one's place.
pub(super) fn check_licences(folder: &Path) -> Result {
    LICENCES.iter().try_for_each(|name| check_copy(&folder.join(name), &checkout().join(name)))
}

fn check_copy(copy: &Path, original: &Path) -> Result {
    let read = |path: &Path| fs::read(path).map_err(|it| format!("{}: {it}", path.display()));
    if read(copy)? != read(original)? {
        return Err(format!("{} differs from {}", copy.display(), original.display()).into());
    }
    Ok(())
}

/// The libraries that play HIP are the only C and C++ that a crate's tests use.
fn check_files(folder: &Path) -> Result {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_symlink() {
            return Err(format!("{} is a link, which may lead outside", path.display()).into());
        } else if path.is_dir() {
            check_files(&path)?;
        } else if ["c", "cpp", "h", "so"].iter().any(|it| path.extension() == Some(it.as_ref())) {
            return Err(format!("{} is a test fixture", path.display()).into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixture_is_found_at_any_depth() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("src/hip")).unwrap();
        fs::write(dir.path().join("src/reduce.cu"), "").unwrap();
        check_files(dir.path()).unwrap();
        fs::write(dir.path().join("src/hip/runtime.c"), "").unwrap();
        assert!(check_files(dir.path()).unwrap_err().to_string().contains("runtime.c"));
    }

    #[test]
    fn a_licence_that_is_only_a_path_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        for name in LICENCES {
            fs::write(dir.path().join(name), format!("../{name}")).unwrap();
        }
        assert!(check_licences(dir.path()).unwrap_err().to_string().contains("differs"));
    }
}
