//! The rendezvous on a shared file system.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    path::{self, PathBuf},
    sync::Once,
    time::Duration,
};

use async_trait::async_trait;

use super::{Rendezvous, store::MAX_VALUE};
use crate::names::unique;

const SUFFIX: &str = ".memlane-meeting";

/// Only a killed or failed job's files get this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// A [`Rendezvous`] in a directory that every host has mounted.
///
/// A job that succeeds leaves no files behind. A job that fails or is killed may leave a few small
/// ones. They don't disturb other jobs, and any later job removes them once they are a day old.
#[derive(Debug)]
pub struct SharedDir {
    path: PathBuf,
    swept: Once,
}

impl SharedDir {
    /// The directory is made at first use, if it isn't there.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { path: path::absolute(&path).unwrap_or(path), swept: Once::new() }
    }

    fn file(&self, key: &str) -> io::Result<PathBuf> {
        if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            let message = format!("a key has letters, digits and hyphens, unlike {key:?}");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(self.path.join(format!("{key}{SUFFIX}")))
    }

    fn sweep(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().as_encoded_bytes().ends_with(SUFFIX.as_bytes())
                && age().is_some_and(|age| age > ABANDONED_AFTER)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    fn unless_absent<T>(&self, result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(Some).map_err(|error| self.with_path(&error)),
        }
    }

    fn with_path(&self, error: &io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{:?}: {error}", self.path))
    }
}

#[async_trait]
impl Rendezvous for SharedDir {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let (file, draft) = (self.file(key)?, self.file(&format!("draft-{:x}", unique()))?);
        self.swept.call_once(|| self.sweep());
        let written = fs::create_dir_all(&self.path).and_then(|()| fs::write(&draft, value));
        written.and_then(|()| fs::rename(&draft, file)).map_err(|error| {
            let _ = fs::remove_file(&draft);
            self.with_path(&error)
        })
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let (file, mut value) = (self.file(key)?, Vec::new());
        // NFS remembers that a name was absent, until the directory is opened again.
        let _ = File::open(&self.path);
        match File::open(file).and_then(|file| file.take(MAX_VALUE).read_to_end(&mut value)) {
            // Another host has just replaced it.
            Err(error) if error.kind() == ErrorKind::StaleNetworkFileHandle => Ok(None),
            read => Ok(self.unless_absent(read)?.map(|_| value)),
        }
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        self.unless_absent(fs::remove_file(self.file(key)?)).map(drop)
    }
}
