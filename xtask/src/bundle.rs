//! An archive of stripped binaries and a `run` script, for a machine with no Rust and no network.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsString,
    fs, io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Result, tool::run};

pub(crate) const BIN: &str = "bin";
pub(crate) const LIB: &str = "lib";
pub(crate) const TESTS: &str = "tests";
pub(crate) const EXAMPLES: &str = "examples";
pub(crate) const MPI: &str = "mpi";
pub(crate) const PYTHON: &str = "python";
const ARCHIVE: &str = "files.tar.xz";
/// The name of two scripts: the one beside the archive unpacks it, and calls the one inside.
const SCRIPT: &str = "run";
/// The file that tells a bundle, which we may replace, from a folder of the user's.
const MARKER: &str = ".memlane-bundle";
const MIB: u64 = 1 << 20;

pub(crate) struct Bundle {
    dir: PathBuf,
    limit: u64,
    /// Where each binary goes in the archive, and where it is now.
    binaries: Vec<(PathBuf, PathBuf)>,
    /// The same for folders.
    folders: Vec<(PathBuf, PathBuf)>,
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
        Ok(Self { dir, limit: 50 * MIB, binaries: Vec::new(), folders: Vec::new() })
    }

    pub(crate) fn add(&mut self, folder: &str, name: &str, binary: &Path) {
        self.binaries.push((Path::new(folder).join(name), binary.to_owned()));
    }

    /// Adds a folder as it is, with nothing stripped.
    pub(crate) fn add_folder(&mut self, name: &str, folder: &Path) {
        self.folders.push((name.into(), folder.to_owned()));
    }

    /// Writes the folder, with a copy of xtask that its script has run `command`.
    pub(crate) fn write_command(mut self, command: &str, words: &[OsString]) -> Result {
        self.add(BIN, "xtask", &env::current_exe()?);
        self.write("xtask", &[&[command.into(), "--from-bundle".into()], words].concat())
    }

    /// Writes the folder. Its script calls `bin/PROGRAM` with `arguments`, then with its own.
    fn write(self, program: &str, arguments: &[OsString]) -> Result {
        match self.fill(program, arguments) {
            Ok(size) => {
                let (script, size) = (self.dir.join(SCRIPT), size as f64 / MIB as f64);
                println!("Bundled {size:.1} MiB. Start it with {}", script.display());
                Ok(())
            }
            Err(error) => Err(format!("can't bundle into {}: {error}", self.dir.display()).into()),
        }
    }

    /// Replaces only the archive and its script, so results that were saved beside them stay.
    fn fill(&self, program: &str, arguments: &[OsString]) -> Result<u64> {
        let scratch = tempfile::tempdir()?;
        let (files, archive) = (scratch.path().join("files"), scratch.path().join(ARCHIVE));
        fs::create_dir(&files)?;
        for (to, from) in &self.binaries {
            let to = files.join(to);
            to.parent().map(fs::create_dir_all).transpose()?;
            run(Command::new("strip").arg("-o").args([&to, from]))?;
        }
        for (to, from) in &self.folders {
            run(Command::new("cp").args(["-RH", "--"]).args([from, &files.join(to)]))?;
        }
        write_script(&files, &script(program, arguments))?;
        let size = pack(&files, &archive)?;
        if size >= self.limit {
            return Err(format!("it takes {size} bytes, and must be under {}", self.limit).into());
        }
        fs::create_dir_all(&self.dir)?;
        fs::write(self.dir.join(MARKER), "`cargo xtask` may replace the bundle in this folder.\n")?;
        fs::copy(archive, self.dir.join(ARCHIVE))?;
        write_script(&self.dir, include_bytes!("unpack.sh"))?;
        Ok(size)
    }
}

fn write_script(dir: &Path, text: &[u8]) -> io::Result<()> {
    let path = dir.join(SCRIPT);
    fs::write(&path, text)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))
}

/// Packs what the folder holds, and returns the archive's size.
fn pack(folder: &Path, archive: &Path) -> Result<u64> {
    let names = fs::read_dir(folder)?.map(|entry| entry.map(|it| it.file_name()));
    let mut tar = Command::new("tar");
    // The binaries have much of their code in common, which a long dictionary finds.
    tar.env("XZ_OPT", "--lzma2=preset=1,dict=32MiB").arg("-cJf").arg(archive).arg("-C").arg(folder);
    run(tar.args(names.collect::<io::Result<BTreeSet<_>>>()?))?;
    Ok(fs::metadata(archive)?.len())
}

/// The folder into which the bundle that holds this copy of xtask was unpacked.
pub(crate) fn root() -> Result<PathBuf> {
    let this = env::current_exe()?;
    Ok(this.ancestors().nth(2).ok_or("this copy of xtask is not in a bundle")?.to_owned())
}

/// The script inside the archive. It never changes directory, so relative paths are the caller's.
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
    use std::{os::unix::process::ExitStatusExt, process::Output};

    use super::*;

    fn shell_bundle(dir: &Path) -> Bundle {
        let mut bundle = Bundle::at(dir.to_owned()).unwrap();
        bundle.add(BIN, "sh", Path::new("/bin/sh"));
        bundle
    }

    /// Runs `a bundle/run` from `root`, with `root/tmp` as its temporary directory. The output ends
    /// only when the unpacked folder is gone.
    fn run_in(root: &Path, arguments: &[&str]) -> Output {
        fs::create_dir_all(root.join("tmp")).unwrap();
        let mut run = Command::new("sh");
        run.arg("a bundle/run").args(arguments).current_dir(root).env("TMPDIR", root.join("tmp"));
        run.output().unwrap()
    }

    #[test]
    fn the_script_passes_arguments_on_and_keeps_the_working_directory() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        let print = r#"printf '%s|' "$(pwd)" "$(ls "$MEMLANE_BIN_DIR")" "$0" "$@""#;
        let arguments = ["-c", print, "it's $HOME"].map(Into::into);
        shell_bundle(&root.join("a bundle")).write("sh", &arguments).unwrap();

        let expected = format!("{}|sh|it's $HOME|x y|", root.display());
        assert_eq!(String::from_utf8_lossy(&run_in(&root, &["x y"]).stdout), expected);
    }

    #[test]
    fn the_status_is_the_programs_and_nothing_is_left_however_it_ends() {
        let root = tempfile::tempdir().unwrap();
        shell_bundle(&root.path().join("a bundle")).write("sh", &["-c".into()]).unwrap();
        assert_eq!(run_in(root.path(), &["exit 7"]).status.code(), Some(7));
        assert_eq!(run_in(root.path(), &["kill -9 $$"]).status.signal(), Some(9));
        assert_eq!(fs::read_dir(root.path().join("tmp")).unwrap().count(), 0);
    }

    #[test]
    fn unpacking_keeps_every_file_and_overwrites_none() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path();
        fs::create_dir_all(root.join("peers/lib")).unwrap();
        let mut bundle = shell_bundle(&root.join("a bundle"));
        bundle.add_folder(MPI, &root.join("peers"));
        bundle.write("sh", &[]).unwrap();

        assert!(run_in(root, &["--unpack", "kept"]).status.success());
        assert!(["bin/sh", "mpi/lib", "run"].iter().all(|it| root.join("kept").join(it).exists()));
        assert!(!run_in(root, &["--unpack", "a bundle"]).status.success());
    }

    #[test]
    fn a_folder_that_is_not_a_bundle_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join(BIN)).unwrap();
        assert!(Bundle::at(dir.path().to_owned()).is_err());
    }

    #[test]
    fn bundling_again_drops_old_binaries_and_keeps_results() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("a bundle");
        let mut first = shell_bundle(&dir);
        first.add(TESTS, "old", Path::new("/bin/sh"));
        first.write("sh", &[]).unwrap();
        fs::create_dir(dir.join(PYTHON)).unwrap();
        fs::write(dir.join("python/results.jsonl"), "{}").unwrap();

        shell_bundle(&dir).write("sh", &[]).unwrap();
        assert!(run_in(root.path(), &["--unpack", "kept"]).status.success());
        assert!(!root.path().join("kept").join(TESTS).exists());
        assert!(dir.join("python/results.jsonl").exists());
    }

    #[test]
    fn a_bundle_over_the_limit_is_refused_and_not_left_behind() {
        let dir = tempfile::tempdir().unwrap();
        let bundle = Bundle { limit: 1000, ..shell_bundle(dir.path()) };
        assert!(bundle.write("sh", &[]).unwrap_err().to_string().contains("under 1000"));
        assert!([BIN, SCRIPT, ARCHIVE].iter().all(|name| !dir.path().join(name).exists()));
    }
}
