//! A page that the ranks of a job share and signal through, by spinning.

use std::{
    array,
    fs::File,
    hint, io,
    os::fd::{FromRawFd, RawFd},
    slice,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
    time::{Duration, Instant},
};

use memmap2::MmapRaw;

use crate::Result;

/// The most words that a rank can trade.
const NOTE: usize = 16;

/// What one rank writes.
#[repr(C)]
struct Part {
    meetings: Counter,
    messages: Counter,
    note: [AtomicU64; NOTE],
}

/// Two cache lines, since they are fetched in pairs.
#[repr(C, align(128))]
struct Counter(AtomicU64);

/// One rank's view of the page.
pub(crate) struct Flags {
    page: MmapRaw,
    rank: usize,
    timeout: Duration,
}

impl Flags {
    /// A zeroed page, whose descriptor is inherited by the processes started while it is open.
    pub(crate) fn create(ranks: usize) -> Result<File> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"flags".as_ptr(), 0) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error().into());
        }
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len((ranks * size_of::<Part>()) as u64)?;
        Ok(file)
    }

    pub(crate) fn open(inherited: RawFd, rank: usize, timeout: Duration) -> Result<Self> {
        let page = MmapRaw::map_raw(inherited)?;
        if rank >= page.len() / size_of::<Part>() {
            return Err(format!("descriptor {inherited} has no flags for rank {rank}").into());
        }
        Ok(Self { page, rank, timeout })
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn ranks(&self) -> usize {
        self.page.len() / size_of::<Part>()
    }

    /// A barrier.
    pub(crate) fn meet(&self) -> Result {
        let count = self.own().meetings.0.fetch_add(1, Release) + 1;
        self.parts().iter().try_for_each(|part| self.wait(&part.meetings, count))
    }

    /// Posts a note, and returns that of rank `from`. Every rank does so, once.
    pub(super) fn trade<const N: usize>(&self, note: [u64; N], from: usize) -> Result<[u64; N]> {
        const { assert!(N <= NOTE) };
        self.own().note.iter().zip(note).for_each(|(word, value)| word.store(value, Relaxed));
        self.meet()?;
        Ok(array::from_fn(|at| self.parts()[from].note[at].load(Relaxed)))
    }

    /// Says that one more message is ready.
    pub(super) fn announce(&self) {
        self.own().messages.0.fetch_add(1, Release);
    }

    /// Waits until rank `from` has announced that many.
    pub(super) fn await_messages(&self, from: usize, count: u64) -> Result {
        self.wait(&self.parts()[from].messages, count)
    }

    fn wait(&self, counter: &Counter, least: u64) -> Result {
        let start = Instant::now();
        while counter.0.load(Acquire) < least {
            if start.elapsed() > self.timeout {
                return Err(format!("another rank gave no signal in {:?}", self.timeout).into());
            }
            hint::spin_loop();
        }
        Ok(())
    }

    fn own(&self) -> &Part {
        &self.parts()[self.rank]
    }

    fn parts(&self) -> &[Part] {
        // SAFETY: the mapping starts on a page, has room for that many, and holds only atomics.
        unsafe { slice::from_raw_parts(self.page.as_ptr().cast(), self.ranks()) }
    }
}
