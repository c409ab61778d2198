//! Commits host memory in steps, and checks before each step that the rest still fits.
//!
//! When the kernel runs out of pages, it kills a process instead of returning an error. One check at
//! the start isn't enough, since another thread or process may be taking the same free memory.

use std::{
    ops::Range,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Cgroup, memory_within};
use crate::{MemoryInfo, memory::mapping::HUGE_PAGE};

/// Left for page tables, stacks and the program's handling of the error.
const SPARE: u64 = 16 << 20;

/// A step takes at most the free memory divided by this number, so that this many threads or processes
/// can each be in the middle of a step without running out.
const TAKERS: u64 = 64;

/// A signal makes `fallocate` undo its work and start again, so steps are kept short.
const LONGEST_STEP: usize = 64 << 20;

/// How many bytes may be taken without checking the free memory again, and until which millisecond.
static ALLOWANCE: AtomicUsize = AtomicUsize::new(0);
static ALLOWED_UNTIL: AtomicU64 = AtomicU64::new(0);
const ALLOWANCE_MILLIS: u64 = 20;

/// Divides new host memory into steps that are safe to touch. Any number of threads can take steps.
///
/// The kernel kills a process that touches more memory than the host or its control group has. If you
/// touch only the ranges that [`next_step`](Self::next_step) returns, you get an error instead.
#[derive(Debug)]
pub struct Commitment {
    len: usize,
    longest_step: usize,
    /// How much has been handed out as steps.
    begun: AtomicUsize,
    cgroup: OnceLock<Option<Cgroup>>,
}

impl Commitment {
    /// Starts a commitment of `len` bytes that have no pages yet.
    pub fn new(len: usize) -> Self {
        Self::in_steps_of(len, LONGEST_STEP)
    }

    /// `longest_step` is a multiple of 2 MiB.
    pub(crate) fn in_steps_of(len: usize, longest_step: usize) -> Self {
        Self { len, longest_step, begun: AtomicUsize::new(0), cgroup: OnceLock::new() }
    }

    /// Returns the next range of bytes to touch, which starts at a multiple of 2 MiB, or `None` at the
    /// end.
    ///
    /// # Errors
    ///
    /// If the rest doesn't fit, returns the host's free and total memory. The earlier steps count as
    /// free there, since the caller is expected to free them.
    pub fn next_step(&self) -> Result<Option<Range<usize>>, MemoryInfo> {
        Ok(self.take(self.step_len()?))
    }

    /// Like [`next_step`](Self::next_step), for a helper thread. Returns `None` when memory is so short
    /// that the steps shrink, since many threads in the middle of a step could then run out.
    pub(crate) fn next_step_if_roomy(&self) -> Option<Range<usize>> {
        self.take(self.step_len().ok().filter(|&len| len == self.longest_step)?)
    }

    fn step_len(&self) -> Result<usize, MemoryInfo> {
        let is_allowed = match self.begun.load(Relaxed) {
            begun if begun == self.len => true,
            // What can't fit is refused before it has taken anything.
            0 => draw_on_allowance(self.len),
            _ => draw_on_allowance(self.longest_step),
        };
        Ok(if is_allowed { self.longest_step } else { self.look()?.min(self.longest_step) })
    }

    fn take(&self, step: usize) -> Option<Range<usize>> {
        let end = |start: usize| start.saturating_add(step).min(self.len);
        let (Ok(start) | Err(start)) =
            self.begun.fetch_update(Relaxed, Relaxed, |at| Some(end(at)));
        (start < self.len).then(|| start..end(start))
    }

    /// Reads the free memory, and returns how long a step may be now.
    fn look(&self) -> Result<usize, MemoryInfo> {
        let cgroup = self.cgroup.get_or_init(|| Cgroup::find(Path::new("/")));
        let Ok(memory) = memory_within(cgroup.as_ref()) else { return Ok(LONGEST_STEP) };
        // `begun` is read after the free memory, so that no step counts both as taken and as still to
        // come.
        let (room, begun) = (memory.free.saturating_sub(SPARE), self.begun.load(Relaxed));
        if room < (self.len - begun) as u64 {
            ALLOWANCE.store(0, Relaxed);
            return Err(MemoryInfo::new(room + begun as u64, memory.total));
        }
        let share = usize::try_from(room / TAKERS).unwrap_or(usize::MAX).min(LONGEST_STEP);
        ALLOWANCE.store(share, Relaxed);
        ALLOWED_UNTIL.store(millis() + ALLOWANCE_MILLIS, Relaxed);
        Ok((share / HUGE_PAGE).max(1) * HUGE_PAGE)
    }
}

/// Takes `len` from the allowance, if it has that much. Checking the free memory reads several files,
/// which takes longer than faulting in a few pages.
fn draw_on_allowance(len: usize) -> bool {
    millis() < ALLOWED_UNTIL.load(Relaxed)
        && ALLOWANCE.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(len)).is_ok()
}

/// An `Instant` would need a lock, which a forked child could find held.
fn millis() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    now.tv_sec.cast_unsigned() * 1000 + now.tv_nsec.cast_unsigned() / 1_000_000
}
