//! How much work is under way at each stage, and how much more may begin. Pure.
//!
//! The sizes that the file tier's speed depends on are all here, but for the disk's, which
//! [`depth`](super::depth) finds by trial.

use std::time::Instant;

use super::{
    CHUNK,
    depth::Depth,
    engine::{Direction, Way},
};

/// The most chunks in one flight. Uploads reach nine tenths of the link's speed at this size, and
/// the reactor's calls for a flight take a small part of the time that the link needs for it.
pub(super) const RUN: usize = 4;
/// The most chunks in a flight that a core copies. The slots of all cores then stay in the shared
/// cache, where both the cores and the link reach them a third faster than in memory.
const CACHE_RUN: usize = 2;
/// Smaller rings have too few runs for all stages to work at once.
const RUNS_FROM: usize = 8 * RUN * CHUNK;

/// Bytes are read, summed and copied in steps of this, so that they are still in the core's cache.
pub(super) const STEP: usize = 256 << 10;

/// The reactor works on the bytes of a flight, or of a whole job, up to these sizes, for which
/// waking a core and hearing back from it would take longer.
pub(super) const TINY_FLIGHT: usize = 32 << 10;
pub(super) const TINY_JOB: usize = (256 + 8) << 10;

/// How many flights may be in the engine or on their way to it: as many as the ring has slots, less
/// those for bytes that wait for their upload, within these bounds.
pub(super) const DEPTH: usize = 40;
pub(super) const MAX_DEPTH: usize = 255;
const UPLOADING: usize = 24;

/// Where a flight is. A load passes through the engine and then finishes, and a write is prepared
/// and then passes through the engine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Preparing,
    DiskRead,
    DiskWrite,
    /// A core copies it from or to the page cache.
    Cache,
    Finishing,
}

impl Stage {
    pub(super) fn in_engine(direction: Direction, way: Way) -> Self {
        match (direction, way) {
            (_, Way::Cache) => Self::Cache,
            (Direction::Read, Way::Disk) => Self::DiskRead,
            (Direction::Write, Way::Disk) => Self::DiskWrite,
        }
    }
}

/// How to begin a flight.
#[derive(Debug, Clone, Copy)]
pub(super) struct Start {
    /// It takes one chunk, and as many more as fit in these bytes.
    pub most: usize,
    /// Whether slots are best reused at once.
    pub warm: bool,
}

#[derive(Debug)]
pub(super) struct Pace {
    /// By stage.
    flights: [usize; 5],
    bytes: [usize; 5],
    /// By direction.
    depths: [Depth; 2],
    most: usize,
    cores: usize,
    has_runs: bool,
}

impl Pace {
    pub(super) fn new(ring_bytes: usize, cores: usize) -> Self {
        let most = (ring_bytes / CHUNK).saturating_sub(UPLOADING).clamp(DEPTH, MAX_DEPTH);
        let (depths, has_runs) = ([Depth::new(most), Depth::new(most)], ring_bytes >= RUNS_FROM);
        Self { flights: [0; _], bytes: [0; _], depths, most, cores, has_runs }
    }

    pub(super) fn enter(&mut self, stage: Stage, len: usize) {
        self.flights[stage as usize] += 1;
        self.bytes[stage as usize] += len;
    }

    pub(super) fn leave(&mut self, stage: Stage, len: usize) {
        self.flights[stage as usize] -= 1;
        self.bytes[stage as usize] -= len;
    }

    pub(super) fn in_engine(&self) -> usize {
        [Stage::DiskRead, Stage::DiskWrite, Stage::Cache]
            .map(|it| self.flights[it as usize])
            .iter()
            .sum()
    }

    pub(super) fn has_room(&self, stage: Stage) -> bool {
        let limit = match stage {
            // A disk may end all that it has at once, and must then find more writes ready.
            Stage::Preparing => (self.depth(Direction::Write).bytes() / 2).max(2 * RUN * CHUNK),
            Stage::DiskRead => self.depth(Direction::Read).bytes(),
            Stage::DiskWrite => self.depth(Direction::Write).bytes(),
            // A core that ends a flight finds the next one without waiting for the reactor.
            Stage::Cache => (self.cores + (self.cores / 4).max(2)) * CACHE_RUN * CHUNK,
            // Reads in place take no slot, so only this stops them outrunning checksums and uploads.
            Stage::Finishing => 2 * self.most * CHUNK,
        };
        self.bytes[stage as usize] < limit
    }

    /// Whether a flight may begin now, and how.
    pub(super) fn start(&self, direction: Direction, way: Way) -> Option<Start> {
        let has_room = match direction {
            Direction::Read => {
                self.has_room(Stage::in_engine(direction, way)) && self.has_room(Stage::Finishing)
            }
            Direction::Write => self.has_room(Stage::Preparing),
        };
        if !has_room || self.in_engine() + self.flights[Stage::Preparing as usize] >= self.most {
            return None;
        }
        let (run, warm) = match (way, self.depth(direction)) {
            (Way::Cache, _) => (CACHE_RUN, true),
            (Way::Disk, depth) => (depth.run(), depth.fits_cache()),
        };
        // Single chunks first spread a short job over the cores. They also keep a ring that has no
        // free run from stopping everything.
        let is_busy = self.bytes.iter().sum::<usize>() >= self.cores.max(2 * RUN) * CHUNK;
        Some(Start { most: if self.has_runs && is_busy { run * CHUNK } else { CHUNK }, warm })
    }

    fn depth(&self, direction: Direction) -> &Depth {
        &self.depths[direction as usize]
    }

    /// Counts what one look at the engine found ended, before that leaves its stage. Only large
    /// flights that all go one way, and all to the disk, say what a depth is worth.
    pub(super) fn time_disk(&mut self, bytes: usize, now: Instant) {
        for direction in [Direction::Read, Direction::Write] {
            let stage = Stage::in_engine(direction, Way::Disk) as usize;
            let flights = self.flights[stage];
            if flights == self.in_engine() && self.bytes[stage] >= flights * CHUNK / 2 {
                self.depths[direction as usize].ended(bytes, now);
            } else {
                self.depths[direction as usize].interrupt();
            }
        }
    }

    /// No more work waits, so the disk no longer sets the pace.
    pub(super) fn run_dry(&mut self) {
        self.depths.iter_mut().for_each(Depth::interrupt);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Begins all that may begin, and gives the chunks of each flight.
    fn fill(pace: &mut Pace, direction: Direction, way: Way, stage: Stage) -> Vec<usize> {
        let begin =
            || pace.start(direction, way).map(|it| (pace.enter(stage, it.most), it.most / CHUNK).1);
        std::iter::from_fn(begin).collect()
    }

    #[test]
    fn every_core_gets_a_chunk_before_any_gets_a_run_and_then_has_work_waiting() {
        let flights =
            fill(&mut Pace::new(128 * CHUNK, 14), Direction::Read, Way::Cache, Stage::Cache);
        assert_eq!(flights, [vec![1; 14], vec![CACHE_RUN; 10]].concat());
    }

    #[test]
    fn writes_are_prepared_and_reads_begin_while_the_disk_is_full_of_writes() {
        let mut pace = Pace::new(128 * CHUNK, 2);
        while pace.has_room(Stage::DiskWrite) {
            pace.enter(Stage::DiskWrite, RUN * CHUNK);
        }
        assert_eq!(fill(&mut pace, Direction::Write, Way::Disk, Stage::Preparing), [RUN; 8]);
        assert!(pace.start(Direction::Read, Way::Disk).is_some());
    }
}
