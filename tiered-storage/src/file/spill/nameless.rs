//! Making a file that the kernel frees when the process ends, however it ends.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    process,
};

use crate::fallback::{FallbackKind, Fallbacks};

/// Starts the name of a spill file where it needs one for a moment.
const NAME_PREFIX: &str = ".memlane-spill-";

fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

pub(super) fn create(dir: &Path, fallbacks: &Fallbacks) -> io::Result<File> {
    // With `O_EXCL`, the file can never be given a name.
    private().custom_flags(libc::O_TMPFILE | libc::O_EXCL).open(dir).or_else(|refusal| {
        let file = create_and_unlink(dir)?;
        fallbacks.note(FallbackKind::NamedSpillFile, format!("{}: {refusal}", dir.display()));
        Ok(file)
    })
}

fn create_and_unlink(dir: &Path) -> io::Result<File> {
    // Such a name is left by a process that died in here. A live one loses nothing by its removal.
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let mut attempt = 0u64;
    loop {
        let path = dir.join(format!("{NAME_PREFIX}{}-{attempt}", process::id()));
        match private().create_new(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            Err(error) => return Err(error),
            Ok(file) => {
                return match fs::remove_file(&path) {
                    Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
                    _ => Ok(file),
                };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn named_fallback_leaves_no_name_and_removes_those_of_the_dead() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(format!("{NAME_PREFIX}1-0")), "left").unwrap();
        fs::write(dir.path().join("theirs"), "kept").unwrap();
        let status = create_and_unlink(dir.path()).unwrap().metadata().unwrap();
        assert_eq!((status.nlink(), status.mode() & 0o777), (0, 0o600));
        let names: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["theirs"]);
    }
}
