//! Takes host memory in steps, and looks before each whether the rest still fits.
//!
//! The kernel doesn't refuse a page that it lacks: it kills a process. One look at the start isn't
//! enough, since another thread or process may have seen the same room.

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

/// A step takes at most one part in this many of the room, so that as many takers can each be in
/// mid-step without overdrawing it.
const TAKERS: u64 = 64;

/// A signal undoes the call that it interrupts, so a step is brief.
const LONGEST_STEP: usize = 64 << 20;

/// What small requests and steps may take with no look of their own, and until which millisecond.
static ALLOWANCE: AtomicUsize = AtomicUsize::new(0);
static ALLOWED_UNTIL: AtomicU64 = AtomicU64::new(0);
const ALLOWANCE_MILLIS: u64 = 20;

/// Host memory that is about to be given its pages, by any number of threads.
///
/// The kernel kills a process that touches more memory than the host or its control group has. Touch
/// only the ranges that [`next_step`](Self::next_step) gives, and the lack is an error instead.
#[derive(Debug)]
pub struct Commitment {
    len: usize,
    longest_step: usize,
    /// How much has been handed out as steps.
    begun: AtomicUsize,
    cgroup: OnceLock<Option<Cgroup>>,
}

impl Commitment {
    /// For `len` bytes that have no pages yet.
    pub fn new(len: usize) -> Self {
        Self::in_steps_of(len, LONGEST_STEP)
    }

    /// `longest_step` is a multiple of 2 MiB.
    pub(crate) fn in_steps_of(len: usize, longest_step: usize) -> Self {
        Self { len, longest_step, begun: AtomicUsize::new(0), cgroup: OnceLock::new() }
    }

    /// The next bytes to give pages to, which start at a multiple of 2 MiB, or `None` at the end.
    ///
    /// # Errors
    ///
    /// The host's figures if the rest doesn't fit. The earlier steps count as free in them, since
    /// the caller gives those back.
    pub fn next_step(&self) -> Result<Option<Range<usize>>, MemoryInfo> {
        Ok(self.take(self.step_len()?))
    }

    /// [`next_step`](Self::next_step) for a thread that only helps. It gets none where memory is so
    /// short that steps shrink, since many threads in mid-step could overdraw that.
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

    /// How long a step may be now.
    fn look(&self) -> Result<usize, MemoryInfo> {
        let cgroup = self.cgroup.get_or_init(|| Cgroup::find(Path::new("/")));
        let Ok(memory) = memory_within(cgroup.as_ref()) else { return Ok(LONGEST_STEP) };
        // Read after the look, so that no step counts both as taken and as still to come.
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

/// A look reads several files, which takes longer than a few pages do.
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
