//! Mappings of a file that are only passed to system calls. We never touch them, so a file that
//! shrinks gives an error from a system call, and no `SIGBUS`.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs::File,
    io,
    sync::{Arc, Mutex},
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};

use crate::lock;

/// A window is kept once it is made, since mapping waits for every fault in the process.
pub(super) const WINDOW: u64 = 1 << 30;

#[derive(Debug)]
pub(super) struct Windows {
    is_writable: bool,
    mapped: Mutex<BTreeMap<u64, Arc<MmapRaw>>>,
}

impl Windows {
    pub(super) fn new(is_writable: bool) -> Self {
        Self { is_writable, mapped: Mutex::default() }
    }

    /// The window around `offset`, and where in it that byte lies. It may reach past the file's end.
    #[expect(clippy::cast_possible_truncation, reason = "the crate is 64-bit only")]
    pub(super) fn around(&self, file: &File, offset: u64) -> io::Result<(Arc<MmapRaw>, usize)> {
        let start = offset / WINDOW * WINDOW;
        let window = match lock(&self.mapped).entry(start) {
            Entry::Occupied(entry) => Arc::clone(entry.get()),
            // Where addresses are rationed, the program may need them.
            Entry::Vacant(_) if getrlimit(Resource::As).current.is_some() => {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            Entry::Vacant(entry) => {
                let mut options = MmapOptions::new();
                options.offset(start).len(WINDOW as usize);
                let window = match self.is_writable {
                    true => options.map_raw(file)?,
                    false => options.map_raw_read_only(file)?,
                };
                // A core dump would read all of the file in.
                let _ = window.advise(memmap2::Advice::DontDump);
                Arc::clone(entry.insert(Arc::new(window)))
            }
        };
        Ok((window, (offset - start) as usize))
    }
}
