//! A store's spill directories, and how items are striped over them.

mod default_dir;
mod file;
mod nameless;
mod slabs;

use std::{
    fs, io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use smallvec::SmallVec;

pub use self::default_dir::default_spill_dir;
pub(super) use self::file::{SpillExtent, SpillFile};
use super::{CHUNK, data_file::DataFile, syscalls};
use crate::{Error, Result, fallback::Fallbacks, home::expand_home};

#[derive(Debug)]
pub(super) struct Spill {
    pub files: Vec<Arc<SpillFile>>,
    pub quota: u64,
    /// The bytes of the items that have room, without their padding, now and at most.
    pub used: AtomicU64,
    pub peak: AtomicU64,
    /// Counts the bytes dealt out, so that each file in turn gets a chunk's worth of small items.
    dealt: AtomicU64,
}

/// One item's room. Every stripe but the last holds whole chunks.
#[derive(Debug)]
pub(super) struct Stripes {
    spill: Arc<Spill>,
    extents: SmallVec<[SpillExtent; 1]>,
    len: usize,
}

impl Spill {
    /// Each directory is made if it is missing, and comes with its quota.
    pub(super) fn open(
        dirs: &[(PathBuf, u64)],
        direct: bool,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Arc<Self>> {
        let open = |(dir, quota): &(PathBuf, u64)| {
            let dir = &expand_home(dir)?;
            fs::create_dir_all(dir).map_err(|error| Error::io("create", dir, error))?;
            SpillFile::create(dir, *quota, direct, fallbacks)
        };
        Ok(Arc::new(Self {
            files: dirs.iter().map(open).collect::<Result<_>>()?,
            quota: dirs.iter().map(|dir| dir.1).fold(0, u64::saturating_add),
            used: 0.into(),
            peak: 0.into(),
            dealt: 0.into(),
        }))
    }

    /// Whether [`reserve`](Self::reserve) may take longer than the reactor can wait.
    pub(super) fn is_slow_to_reserve(&self, lens: &[usize]) -> bool {
        self.files.iter().any(|file| file.is_slow_to_back(lens))
    }

    /// Takes room for each length, or for none. The reactor sees to it that calls don't overlap.
    pub(super) fn reserve(self: &Arc<Self>, lens: &[usize]) -> Result<Vec<Stripes>> {
        let asked = lens.iter().map(|&len| len as u64).fold(0, u64::saturating_add);
        if self.files.is_empty() && asked > 0 {
            return Err(Error::NoSpillDir { asked });
        }
        let mut allowances: Vec<_> = self.files.iter().map(|file| file.allowance(lens)).collect();
        let (mut refusal, mut fullest) = (None, 0);
        loop {
            let mut left = allowances.clone();
            let placed = lens.iter().map(|&len| self.place(len, &mut left));
            let Some(placed) = placed.collect::<Option<Vec<_>>>() else {
                let free = allowances.iter().copied().fold(0, u64::saturating_add);
                let path = self.files[fullest].data().path().to_owned();
                return Err(refusal.unwrap_or(Error::DiskFull { path, asked, free }));
            };
            let extents = || placed.iter().flat_map(|stripes| &stripes.extents);
            let backed =
                self.files.iter().enumerate().try_for_each(|(index, file)| {
                    file.back(extents()).map_err(|error| (index, error))
                });
            let Err((index, error)) = backed else {
                self.peak.fetch_max(self.used.load(Relaxed), Relaxed);
                return Ok(placed);
            };
            // The others may still have room for it all.
            (allowances[index], fullest) = (0, index);
            if !syscalls::is_full(&error) {
                refusal = Some(write_error(self.files[index].data(), asked, error));
            }
        }
    }

    fn place(self: &Arc<Self>, len: usize, allowances: &mut [u64]) -> Option<Stripes> {
        let (mut extents, mut left) = (SmallVec::new(), len);
        let mut stripe = len.div_ceil(self.files.len().max(1)).next_multiple_of(CHUNK);
        while left > 0 {
            match self.deal(stripe.min(left), allowances) {
                Some(extent) => {
                    left -= extent.len();
                    extents.push(extent);
                }
                None if stripe > CHUNK => stripe = (stripe / 2).next_multiple_of(CHUNK),
                None => return None,
            }
        }
        self.used.fetch_add(len as u64, Relaxed);
        Some(Stripes { spill: Arc::clone(self), extents, len })
    }

    /// An extent in the file whose turn it is, or in the next that has room.
    fn deal(&self, len: usize, allowances: &mut [u64]) -> Option<SpillExtent> {
        let turn = self.dealt.fetch_add(len.min(CHUNK) as u64, Relaxed) / CHUNK as u64;
        let files = self.files.len();
        let first = usize::try_from(turn % files as u64).unwrap_or(0);
        (first..files).chain(0..first).find_map(|index| {
            let file = &self.files[index];
            let padded = len.next_multiple_of(file.data().alignment().block);
            let left = allowances[index].checked_sub(padded as u64)?;
            file.take(len).inspect(|_| allowances[index] = left)
        })
    }
}

impl Stripes {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The file and the offset of byte `at`, and how many bytes follow it there.
    pub(super) fn locate(&self, mut at: usize) -> Option<(&Arc<DataFile>, u64, usize)> {
        for extent in &self.extents {
            if at < extent.len() {
                let (file, offset) = extent.location();
                return Some((file, offset + at as u64, extent.len() - at));
            }
            at -= extent.len();
        }
        None
    }
}

impl Drop for Stripes {
    fn drop(&mut self) {
        self.spill.used.fetch_sub(self.len as u64, Relaxed);
    }
}

/// The error for a write of `asked` bytes that the system refused.
pub(super) fn write_error(data: &DataFile, asked: u64, error: io::Error) -> Error {
    if !syscalls::is_full(&error) {
        return Error::io("write to", data.path(), error);
    }
    let size = data.file().metadata().map_or(0, |status| status.len());
    // Where a quota or an uncounted file system refused, the count of free bytes means nothing.
    let free = Some(syscalls::room(data.file(), size)).filter(|&room| room < asked).unwrap_or(0);
    Error::DiskFull { path: data.path().to_owned(), asked, free }
}
