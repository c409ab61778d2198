//! How many bytes to keep at the disk. Pure: the reactor brings the clock.
//!
//! No one figure suits every disk. A network volume needs a hundred MiB in flight, while a local one
//! is a fifth faster with eight, which stay in the CPU's cache and keep a demand load waiting less.
//! So each depth is timed on the real traffic, the best is used, and the others are tried again now
//! and then.

use std::time::Instant;

use super::CHUNK;

/// In chunks. The ring's size may cut the last short.
const DEPTHS: [usize; 3] = [32, 8, super::MAX_DEPTH];
/// One in this many windows tries a depth that isn't the best.
const TRY_EVERY: usize = 16;
/// The least bytes that a window times.
const WINDOW: usize = 128 * CHUNK;

/// The search for one direction's depth.
#[derive(Debug)]
pub(super) struct Depth {
    most: usize,
    /// In bytes a second.
    speeds: [Option<f64>; DEPTHS.len()],
    current: usize,
    windows: usize,
    /// When the window opened, which it does once the queue has turned over.
    start: Option<Instant>,
    bytes: usize,
}

impl Depth {
    pub(super) fn new(most_chunks: usize) -> Self {
        Self { most: most_chunks, speeds: [None; _], current: 0, windows: 0, start: None, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        DEPTHS[self.current].min(self.most) * CHUNK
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
                let known = &mut self.speeds[self.current];
                *known = Some(known.map_or(speed, |old| old.midpoint(speed)));
                self.windows += 1;
                let next = self.choose();
                (self.start, self.bytes) = ((next == self.current).then_some(now), 0);
                self.current = next;
            }
            _ => {}
        }
    }

    fn choose(&self) -> usize {
        let speed = |index: &usize| self.speeds[*index].unwrap_or(f64::INFINITY);
        let best = (0..DEPTHS.len()).max_by(|a, b| speed(a).total_cmp(&speed(b))).unwrap_or(0);
        match self.windows % TRY_EVERY {
            0 => (best + 1 + self.windows / TRY_EVERY % (DEPTHS.len() - 1)) % DEPTHS.len(),
            _ => best,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The share of 40 GiB that is moved at `best` chunks, where every other depth is a fifth slower.
    fn share_at(depth: &mut Depth, best: usize) -> f64 {
        let (mut now, mut count) = (Instant::now(), 0);
        depth.interrupt();
        for _ in 0..40_000 {
            let is_best = depth.bytes() == best * CHUNK;
            now += Duration::from_micros(if is_best { 400 } else { 500 });
            count += u32::from(is_best);
            depth.ended(CHUNK, now);
        }
        f64::from(count) / 40_000.0
    }

    #[test]
    fn the_best_depth_is_found_and_found_again_when_the_disk_changes() {
        let mut depth = Depth::new(128);
        assert!(share_at(&mut depth, 8) > 0.75);
        assert!(share_at(&mut depth, 128) > 0.75);
        assert!(share_at(&mut depth, 32) > 0.7);
    }
}
