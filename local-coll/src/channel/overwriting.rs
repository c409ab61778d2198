//! Chooses how to write over lines of a ring that the receiver has read.
//!
//! On AMD's processors no one way is right. Cached stores are three times as fast where both cores share a
//! cache, and streaming is six times as fast between two core complexes of a Zen 4. A virtual machine doesn't
//! tell which holds, and moves its cores. So some writes are timed.

use std::{
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

use crate::{
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Target},
    },
    transport::shm::tuning::LEAST_STREAMED,
};

/// One write in so many is timed, and one in so many goes the way that seems slower.
const TIMED: u32 = 16;
const TRIED: u32 = 16 * TIMED;
/// Streaming must be this much cheaper for the sender, since the receiver then reads from memory.
const MARGIN: f32 = 2.0;

#[derive(Debug, Default)]
pub(super) struct Overwriter {
    writes: u32,
    /// The recent time for a byte, cached and streaming.
    costs: [Option<f32>; 2],
}

impl Overwriter {
    #[inline]
    pub(super) fn fill(&mut self, target: Target<'_>, source: Source<'_>, is_amd: bool) {
        if !is_amd || source.len() < LEAST_STREAMED {
            return target.fill(source, Stores::Cached);
        }
        let (streams, is_timed) = self.choose();
        let began = is_timed.then(Instant::now);
        target.fill(source, if streams { Stores::Streaming } else { Stores::Cached });
        if let Some(began) = began {
            // So that the stores' misses count.
            fence(SeqCst);
            self.note(streams, began.elapsed().as_secs_f32() / source.len() as f32);
        }
    }

    /// Whether the next write streams, and whether it is timed.
    fn choose(&mut self) -> (bool, bool) {
        self.writes = self.writes.wrapping_add(1);
        let streams =
            matches!(self.costs, [Some(cached), Some(streaming)] if cached > MARGIN * streaming);
        (streams != (self.writes % TRIED == TIMED), self.writes.is_multiple_of(TIMED))
    }

    /// A page fault or an interrupt only makes a write slower, so a cost falls at once and rises by steps.
    fn note(&mut self, has_streamed: bool, cost: f32) {
        let known = &mut self.costs[usize::from(has_streamed)];
        *known = Some(known.map_or(cost, |old| cost.min(old * 1.5)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_cores_as_they_move_apart_and_together_despite_slow_writes() {
        let mut overwriter = Overwriter::default();
        for (cached, should_stream) in [(0.4, false), (6.0, true), (1.2, false), (6.0, true)] {
            let write = |number: u32| {
                let (streams, is_timed) = overwriter.choose();
                let delay = if number.is_multiple_of(97) { 500.0 } else { 0.0 };
                if is_timed {
                    overwriter.note(streams, delay + if streams { 1.0 } else { cached });
                }
                streams
            };
            let right = (0..10_000).map(write).filter(|&it| it == should_stream).count();
            assert!(right > 9500, "{right} at {cached}");
        }
    }
}
