//! A place on a real disk, and the generated checkpoint that lies there.

use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use device_backend::ByteSize;
use integration_tests::{scratch::default_dir, synthetic};

use crate::{Result, progress};

const GENERATED_SIZE: u64 = 512 << 20;

/// A checkpoint in a file with no name, which the kernel frees however the process ends.
pub(crate) struct Generated(File);

impl Generated {
    pub(crate) fn write(given: Option<&Path>) -> Result<Self> {
        let dir = directory(given)?;
        let size = ByteSize(GENERATED_SIZE);
        let _spinner = progress::spinner(format!("Generating a model of {size}"));
        tempfile::tempfile_in(&dir)
            .and_then(|file| synthetic::write_checkpoint(&file, GENERATED_SIZE, 0).map(|()| file))
            .map(Self)
            .map_err(|error| {
                let dir = dir.display();
                format!("can't generate a model of {size} in {dir}: {error}; change --spill-dir")
                    .into()
            })
    }

    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}

/// The user's directory, which is made if need be, or else a temporary one on a real disk.
pub(crate) fn directory(given: Option<&Path>) -> Result<PathBuf> {
    let Some(dir) = given else {
        return Ok(default_dir());
    };
    fs::create_dir_all(dir)
        .map_err(|error| format!("can't use {} as --spill-dir: {error}", dir.display()))?;
    Ok(dir.into())
}
