//! Large temporary files, and where they go.

use std::{
    env,
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use crate::synthetic::write_checkpoint;

/// The first of the usual places that is writable and on a real disk, or else the temporary
/// directory. Many systems keep `/tmp` in RAM.
pub fn default_dir() -> PathBuf {
    [Some(env::temp_dir()), Some("/var/tmp".into()), env::current_dir().ok(), env::home_dir()]
        .into_iter()
        .flatten()
        .find(|dir| tiered_storage::probe(dir).is_ok_and(|disk| !disk.in_ram()))
        .unwrap_or_else(env::temp_dir)
}

/// A checkpoint in a file with no name, which the kernel frees however the process ends.
#[derive(Debug)]
pub struct Generated(File);

impl Generated {
    /// Writes a model of about `size` bytes in `dir`.
    pub fn write(dir: &Path, size: u64, seed: u64) -> io::Result<Self> {
        let file = tempfile::tempfile_in(dir)?;
        write_checkpoint(&file, size, seed).map(|()| Self(file))
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.0
    }

    /// A path by which this process can open it again.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
