//! How many bytes to keep at the disk, and in how large requests. Pure: the reactor brings the clock.
//!
//! No one shape suits every disk. A network volume needs a hundred MiB in flight, and a virtual disk
//! that ends its whole queue at once rests between two queues. Yet a local one can be a fifth faster
//! with eight MiB, which stay in the CPU's cache. So the others are tried on the real traffic now
//! and then. A disk's speed drifts by more than shapes differ, so a trial wins only by beating both
//! the window before it and the window after it.

use std::time::Instant;

use super::{
    CHUNK,
    pace::{MAX_DEPTH, RUN},
};

/// The chunks in flight, which the ring's size may cut short, and the chunks in a request. The first
/// is used until another has won.
const SHAPES: [(usize, usize); 4] = [(64, RUN), (8, 1), (MAX_DEPTH, RUN), (32, 1)];
/// By how much a trial must be faster.
const MARGIN: f64 = 1.03;
/// The windows between two trials double with each that loses, up to this.
const MOST_REST: usize = 16;
/// The least bytes that a window times.
const WINDOW: usize = 128 * CHUNK;

/// The search for one direction's shape.
#[derive(Debug)]
pub(super) struct Depth {
    most: usize,
    best: usize,
    /// The shape that is tried next, or now.
    rival: usize,
    phase: Phase,
    rest: usize,
    /// When the window opened, which it does once the queue has turned over.
    start: Option<Instant>,
    bytes: usize,
}

/// Speeds are in bytes a second.
#[derive(Debug, Clone, Copy)]
enum Phase {
    Resting { windows_left: usize },
    Trying { before: f64 },
    Judging { before: f64, trial: f64 },
}

impl Depth {
    pub(super) fn new(most: usize) -> Self {
        let phase = Phase::Resting { windows_left: 1 };
        Self { most, best: 0, rival: 1, phase, rest: 2, start: None, bytes: 0 }
    }

    fn shape(&self) -> (usize, usize) {
        SHAPES[if matches!(self.phase, Phase::Trying { .. }) { self.rival } else { self.best }]
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape().0.min(self.most) * CHUNK
    }

    /// The most chunks in a request.
    pub(super) fn run(&self) -> usize {
        self.shape().1
    }

    /// Whether so little is in flight that slots are best reused at once. Otherwise one that other
    /// cores and the device have just read is slower to fill than one that they have forgotten.
    pub(super) fn fits_cache(&self) -> bool {
        self.bytes() <= 8 * CHUNK
    }

    /// Something other than the disk has set the pace, so the window says nothing of it.
    pub(super) fn interrupt(&mut self) {
        (self.start, self.bytes) = (None, 0);
    }

    /// Counts everything that one look at the disk found ended.
    pub(super) fn ended(&mut self, bytes: usize, now: Instant) {
        self.bytes += bytes;
        match self.start {
            None if self.bytes >= self.most * CHUNK => (self.start, self.bytes) = (Some(now), 0),
            Some(start) if self.bytes >= WINDOW.max(2 * self.bytes()) => {
                let speed = self.bytes as f64 / (now - start).as_secs_f64().max(1e-9);
                let shape = self.shape();
                self.judge(speed);
                (self.start, self.bytes) = ((self.shape() == shape).then_some(now), 0);
            }
            _ => {}
        }
    }

    fn judge(&mut self, speed: f64) {
        self.phase = match self.phase {
            Phase::Resting { windows_left: 0 } => Phase::Trying { before: speed },
            Phase::Resting { windows_left } => Phase::Resting { windows_left: windows_left - 1 },
            Phase::Trying { before } => Phase::Judging { before, trial: speed },
            Phase::Judging { before, trial } => {
                (self.best, self.rest) = match trial > MARGIN * before.max(speed) {
                    true => (self.rival, 1),
                    false => (self.best, (2 * self.rest).min(MOST_REST)),
                };
                let mut others = (1..).map(|step| (self.rival + step) % SHAPES.len());
                self.rival = others.find(|&it| it != self.best).unwrap_or(0);
                Phase::Resting { windows_left: self.rest }
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The share of 40 GiB that is moved at `best` chunks. `micros` gives a chunk's time from its
    /// number and from whether the depth is that one.
    fn share_at(depth: &mut Depth, best: usize, micros: impl Fn(u64, bool) -> u64) -> f64 {
        let (mut now, mut count) = (Instant::now(), 0);
        depth.interrupt();
        for chunk in 0..40_000 {
            let is_best = depth.bytes() == best * CHUNK;
            now += Duration::from_micros(micros(chunk, is_best));
            count += u32::from(is_best);
            depth.ended(CHUNK, now);
        }
        f64::from(count) / 40_000.0
    }

    #[test]
    fn the_best_depth_is_found_and_found_again_when_the_disk_changes() {
        let mut depth = Depth::new(128);
        for best in [8, 128, 32, 64] {
            let share = share_at(&mut depth, best, |_, is_best| if is_best { 400 } else { 500 });
            assert!(share > 0.7, "{share} at {best}");
        }
    }

    #[test]
    fn a_disk_that_slows_down_or_speeds_up_keeps_its_best_depth() {
        let drifts: [fn(u64) -> u64; 2] = [|chunk| 400 + chunk / 20, |chunk| 2400 - chunk / 20];
        for drift in drifts {
            let micros = |chunk, is_best| drift(chunk) * if is_best { 100 } else { 102 } / 100;
            assert!(share_at(&mut Depth::new(128), 64, micros) > 0.85);
        }
    }
}
