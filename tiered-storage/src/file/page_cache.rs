//! What the page cache holds of a file, and the way to read that.
//!
//! No one call tells for every file:
//!
//! | | Ours, or one that we may write | Any other |
//! |---|---|---|
//! | `cachestat` | From Linux 6.5 on. On an overlay it finds nothing | Refused by later kernels |
//! | `mincore` | Yes | Finds everything |
//! | A read with `RWF_NOWAIT` | Not on an overlay. A miss starts to read what it asked for | The same |

use std::{
    collections::VecDeque,
    env,
    fs::{self, File},
    io::{self, ErrorKind},
    num::NonZero,
    ops::Range,
    os::fd::AsRawFd,
    path::Path,
    sync::Mutex,
};

use rustix::{
    fs::{Advice, fadvise},
    param::page_size,
    process::{Resource, getrlimit},
};

use super::{
    source_file::reopen,
    syscalls,
    windows::{WINDOW, Windows},
};
use crate::lock;

/// Reading the last cached pages before a gap has the kernel read ahead into it, and reading those
/// does so again, to the end of a cold file. So bytes this close to a gap are read directly.
pub(super) const MARGIN: u64 = 2 << 20;

/// After a trial read has missed, this many ranges are taken for cold without one.
const UNTRIED: u32 = 32;
/// The page that a miss brought in is dropped this many misses later, when its read has ended.
const STRAYS: usize = 4;

#[derive(Debug)]
pub(super) struct PageCache {
    /// A description without `O_DIRECT`, if the file's own has that.
    buffered: Option<File>,
    size: u64,
    witness: Witness,
}

#[derive(Debug)]
enum Witness {
    /// The file is in RAM.
    Needless,
    Cachestat,
    Mincore(Windows),
    Trial(Mutex<Misses>),
}

#[derive(Debug, Default)]
struct Misses {
    untried: u32,
    strays: VecDeque<u64>,
}

impl PageCache {
    /// `None` if a direct file's cache is out of reach, which only costs time.
    pub(super) fn of(file: &File, path: &Path, is_direct: bool) -> Option<Self> {
        let (system, status) = (syscalls::file_system(file).ok()?, file.metadata().ok()?);
        let size = status.len();
        if system.in_ram {
            return Some(Self { buffered: None, size, witness: Witness::Needless });
        }
        let buffered = if is_direct { Some(reopen(file, path, &status).ok()?) } else { None };
        if let Some(buffered) = &buffered {
            // A new descriptor is the lowest that is free. The second half is left to the program.
            let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            if u64::from(buffered.as_raw_fd().cast_unsigned()) >= most / 2 {
                return None;
            }
            // A miss then reads no more than it asked for.
            fadvise(buffered, 0, None, Advice::Random).ok()?;
        }
        let own = buffered.as_ref().unwrap_or(file);
        let beyond = size.next_multiple_of(WINDOW) + WINDOW;
        let witness = if is_filtered_service() {
            Witness::Trial(Mutex::default())
        } else if !system.is_stacked && syscalls::cached_pages(own, 0..1).is_ok() {
            Witness::Cachestat
        } else if is_resident(&Windows::new(false), own, beyond..beyond + 1).is_ok_and(|it| !it) {
            Witness::Mincore(Windows::new(false))
        } else {
            Witness::Trial(Mutex::default())
        };
        Some(Self { buffered, size, witness })
    }

    /// A guess from two pages, which is cheap enough for the reactor.
    pub(super) fn seems_to_hold(&self, file: &File, range: Range<u64>) -> bool {
        let last = match self.buffered {
            Some(_) => (range.end + MARGIN).min(self.size).max(range.end) - 1,
            None => range.end - 1,
        };
        let file = self.buffered.as_ref().unwrap_or(file);
        [last, range.start].into_iter().all(|at| match &self.witness {
            Witness::Trial(misses) => self.try_page(file, at, &mut lock(misses)),
            _ => self.may_hold(file, at..at + 1),
        })
    }

    /// Whether the range may be cached, so that [`read`](Self::read) is worth trying.
    pub(super) fn may_hold(&self, file: &File, range: Range<u64>) -> bool {
        let (file, page) = (self.buffered.as_ref().unwrap_or(file), page_size() as u64);
        let pages = range.end.div_ceil(page) - range.start / page;
        match &self.witness {
            Witness::Needless | Witness::Trial(_) => true,
            Witness::Cachestat => syscalls::cached_pages(file, range).is_ok_and(|it| it >= pages),
            Witness::Mincore(windows) => is_resident(windows, file, range).unwrap_or(false),
        }
    }

    /// As `pread`. `WouldBlock` says that the bytes aren't there after all.
    ///
    /// # Safety
    ///
    /// The memory must be writable, and touched by nothing else.
    pub(super) unsafe fn read(
        &self,
        file: &File,
        to: *mut u8,
        len: usize,
        offset: u64,
    ) -> io::Result<usize> {
        let may_wait = !matches!(self.witness, Witness::Trial(_));
        // SAFETY: the caller's promise.
        unsafe { syscalls::read(self.buffered.as_ref().unwrap_or(file), to, len, offset, may_wait) }
    }

    fn try_page(&self, file: &File, at: u64, misses: &mut Misses) -> bool {
        if misses.untried > 0 {
            misses.untried -= 1;
            return false;
        }
        // SAFETY: the byte is ours.
        let result = unsafe { syscalls::read(file, &mut 0, 1, at, false) };
        if let Err(error) = &result {
            misses.untried = UNTRIED;
            if error.kind() == ErrorKind::WouldBlock {
                misses.strays.push_back(at);
                self.drop_strays(misses, STRAYS);
            }
        }
        matches!(result, Ok(1))
    }

    fn drop_strays(&self, misses: &mut Misses, kept: usize) {
        let page = page_size() as u64;
        for at in misses.strays.drain(..misses.strays.len().saturating_sub(kept)) {
            if let Some(file) = &self.buffered {
                let _ = fadvise(file, at / page * page, NonZero::new(page), Advice::DontNeed);
            }
        }
    }
}

/// Whether systemd has started us under a seccomp filter. Its usual list lacks `cachestat` and
/// `mincore`, and its filters kill where those of containers refuse. No call tells which a filter does.
pub(super) fn is_filtered_service() -> bool {
    let is_unfiltered = |status: String| status.lines().any(|line| line == "Seccomp:\t0");
    env::var_os("INVOCATION_ID").is_some()
        && !fs::read_to_string("/proc/self/status").is_ok_and(is_unfiltered)
}

#[expect(clippy::cast_possible_truncation, reason = "a range is a few MiB")]
fn is_resident(windows: &Windows, file: &File, range: Range<u64>) -> io::Result<bool> {
    let mut at = range.start / page_size() as u64 * page_size() as u64;
    while at < range.end {
        let (window, start) = windows.around(file, at)?;
        let len = ((range.end - at) as usize).min(window.len() - start);
        if !syscalls::is_resident(window.as_ptr().wrapping_add(start), len)? {
            return Ok(false);
        }
        at += len as u64;
    }
    Ok(true)
}
