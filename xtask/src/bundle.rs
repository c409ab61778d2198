//! A folder of stripped binaries and a `run` script, for a machine with no Rust and no network.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use crate::Result;

pub(crate) const BIN: &str = "bin";
pub(crate) const TESTS: &str = "tests";
pub(crate) const EXAMPLES: &str = "examples";
const SCRIPT: &str = "run";
/// The file that tells a bundle, which we may replace, from a folder of the user's.
const MARKER: &str = ".memlane-bundle";
const MIB: u64 = 1 << 20;

pub(crate) struct Bundle {
    dir: PathBuf,
    limit: u64,
    /// Where each binary goes, and where it is now.
    binaries: Vec<(PathBuf, PathBuf)>,
}

impl Bundle {
    /// Checks that `dir` is absent, empty or an earlier bundle. Writes nothing yet.
    pub(crate) fn at(dir: PathBuf) -> Result<Self> {
        let is_free = match fs::read_dir(&dir) {
            Ok(mut entries) => entries.next().is_none() || dir.join(MARKER).is_file(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Err(error) => return Err(format!("can't use {}: {error}", dir.display()).into()),
        };
        if !is_free {
            let dir = dir.display();
            return Err(format!("{dir} holds files and is not a bundle; name a new folder").into());
        }
        Ok(Self { dir, limit: 50 * MIB, binaries: Vec::new() })
    }

    pub(crate) fn add(&mut self, folder: &str, name: &str, binary: &Path) {
        self.binaries.push((self.dir.join(folder).join(name), binary.to_owned()));
    }

    /// Writes the folder. Its script calls `bin/PROGRAM` with `arguments`, then with its own.
    pub(crate) fn write(self, program: &str, arguments: &[OsString]) -> Result {
        match self.fill(program, arguments) {
            Ok(size) => {
                let (script, size) = (self.dir.join(SCRIPT), size as f64 / MIB as f64);
                println!("Bundled {size:.1} MiB. Start it with {}", script.display());
                Ok(())
            }
            Err(error) => {
                // The first error is the one to report.
                let _ = self.clear();
                Err(format!("can't bundle into {}: {error}", self.dir.display()).into())
            }
        }
    }

    fn fill(&self, program: &str, arguments: &[OsString]) -> Result<u64> {
        fs::create_dir_all(&self.dir)?;
        fs::write(self.dir.join(MARKER), "`cargo xtask` may replace the bundle in this folder.\n")?;
        self.clear()?;
        let mut size = 0;
        for (to, from) in &self.binaries {
            to.parent().map(fs::create_dir_all).transpose()?;
            let status = Command::new("strip").arg("-o").args([to, from]).status();
            if !status.map_err(|error| format!("can't start binutils' strip: {error}"))?.success() {
                return Err(format!("strip failed on {}", from.display()).into());
            }
            size += fs::metadata(to)?.len();
        }
        if size >= self.limit {
            return Err(format!("it takes {size} bytes, and must be under {}", self.limit).into());
        }
        let path = self.dir.join(SCRIPT);
        fs::write(&path, script(program, arguments))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
        Ok(size)
    }

    /// Removes only what a bundle is made of: results that were saved beside it stay.
    fn clear(&self) -> io::Result<()> {
        let folders = [BIN, TESTS, EXAMPLES].map(|name| fs::remove_dir_all(self.dir.join(name)));
        let removals = folders.into_iter().chain([fs::remove_file(self.dir.join(SCRIPT))]);
        let mut errors = removals.filter_map(io::Result::err);
        errors.find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
    }
}

/// It never changes directory, so relative paths in its arguments are the caller's.
fn script(program: &str, arguments: &[OsString]) -> Vec<u8> {
    let mut script = format!(
        "#!/bin/sh\n\
         MEMLANE_BIN_DIR=$(dirname -- \"$(readlink -f -- \"$0\")\")/{BIN}\n\
         export MEMLANE_BIN_DIR\n\
         exec \"$MEMLANE_BIN_DIR/{program}\""
    )
    .into_bytes();
    for argument in arguments {
        let pieces: Vec<_> = argument.as_bytes().split(|&byte| byte == b'\'').collect();
        script.extend([b" '", &pieces.join(&br"'\''"[..])[..], b"'"].concat());
    }
    script.extend(b" \"$@\"\n");
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell_bundle(dir: &Path) -> Bundle {
        let mut bundle = Bundle::at(dir.to_owned()).unwrap();
        bundle.add(BIN, "sh", Path::new("/bin/sh"));
        bundle
    }

    #[test]
    fn the_script_passes_arguments_on_and_keeps_the_working_directory() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        let print = r#"printf '%s|' "$(pwd)" "$MEMLANE_BIN_DIR" "$0" "$@""#;
        let arguments = ["-c", print, "it's $HOME"].map(Into::into);
        shell_bundle(&root.join("a bundle")).write("sh", &arguments).unwrap();

        let mut run = Command::new("sh");
        let output = run.args(["a bundle/run", "x y"]).current_dir(&root).output().unwrap();
        let expected = format!("{0}|{0}/a bundle/bin|it's $HOME|x y|", root.display());
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    }

    #[test]
    fn a_folder_that_is_not_a_bundle_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join(BIN)).unwrap();
        assert!(Bundle::at(dir.path().to_owned()).is_err());
    }

    #[test]
    fn bundling_again_drops_old_binaries_and_keeps_results() {
        let dir = tempfile::tempdir().unwrap();
        let mut first = shell_bundle(dir.path());
        first.add(TESTS, "old", Path::new("/bin/sh"));
        first.write("sh", &[]).unwrap();
        fs::write(dir.path().join("results.jsonl"), "{}").unwrap();

        shell_bundle(dir.path()).write("sh", &[]).unwrap();
        assert!(!dir.path().join(TESTS).exists());
        assert!(dir.path().join("results.jsonl").exists());
    }

    #[test]
    fn a_bundle_over_the_limit_is_refused_and_not_left_behind() {
        let dir = tempfile::tempdir().unwrap();
        let bundle = Bundle { limit: 1000, ..shell_bundle(dir.path()) };
        assert!(bundle.write("sh", &[]).unwrap_err().to_string().contains("under 1000"));
        assert!(!dir.path().join(BIN).exists() && !dir.path().join(SCRIPT).exists());
    }
}
