//! What all processes of a directory agree on, and how its budget is divided.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::open_private;
use crate::cache::record::BLOCK;

pub(in crate::cache) const LEAST_BUDGET: u64 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::cache) struct Settings {
    pub(in crate::cache) disk_budget: u64,
    /// The files of pages on the disks after the first.
    pub(in crate::cache) stripes: Vec<PathBuf>,
}

/// The most that each kind of file takes.
#[derive(Debug, Clone, Copy)]
pub(in crate::cache) struct Shares {
    pub(in crate::cache) index: u64,
    /// No transaction begins on a longer log.
    pub(in crate::cache) log: u64,
    /// In all files of pages together.
    pub(in crate::cache) blocks: u64,
}

impl Settings {
    /// `None` if the file is missing or damaged.
    pub(super) fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let found = serde_json::from_slice::<(Self, u32)>(&bytes).ok();
        Ok(found.filter(|(it, sum)| it.checksum().ok() == Some(*sum)).map(|it| it.0))
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension("new");
        let mut file = open_private(&draft)?;
        file.set_len(0)?;
        file.write_all(&serde_json::to_vec(&(self, self.checksum()?))?)?;
        file.sync_all()?;
        fs::rename(draft, path)
    }

    fn checksum(&self) -> serde_json::Result<u32> {
        serde_json::to_vec(self).map(|it| crc32fast::hash(&it))
    }

    pub(in crate::cache) fn shares(&self) -> Shares {
        let budget = self.disk_budget.min(1 << 59);
        let index = (budget / 16).min((512 << 20) + budget / 1024) + (32 << 10);
        let log = (index / 2).min(4 << 20);
        // A transaction writes no page of the index twice, and changes a bounded number of rows.
        let transaction = index.min(16 << 20);
        // The frames' headers, the log's own index, the settings and the directories.
        let rest = (log + transaction) / 16 + (64 << 10);
        Shares {
            index,
            log,
            blocks: budget.saturating_sub(index + log + transaction + rest) / BLOCK,
        }
    }
}
