//! The lifetimes of a program's blocks, and the pool that they need.

#[cfg(feature = "csv")]
mod csv;
mod recording;

use crate::{Error, Extent, Ranges, Result};
pub(crate) use recording::{Event, Recording};

/// When each block of a program lives, and how long it is.
///
/// Its text, from `to_string` and `parse`, is a CSV table with the columns `start,end,bytes`. A
/// block lives from its start up to but not including its end, so at equal times frees come first.
///
/// ```
/// let trace: pool_alloc::Trace = "start,end,bytes\n0,2,512\n0,4,512\n2,4,1024\n".parse()?;
/// // The first block's hole is too small for the third.
/// assert_eq!((trace.live_peak(512)?, trace.smallest_pool(512)?), (1536, 2048));
/// # Ok::<(), pool_alloc::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trace {
    lifetimes: Vec<Lifetime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Lifetime {
    start: u64,
    /// Later than `start`.
    end: u64,
    bytes: u64,
}

/// One event of a [`Trace`]. Blocks are numbered from 0, below [`Trace::len`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// A block is allocated.
    #[non_exhaustive]
    Alloc {
        /// Its number.
        block: usize,
        /// The bytes that were asked for.
        len: u64,
    },
    /// A block is freed.
    #[non_exhaustive]
    Free {
        /// Its number.
        block: usize,
    },
}

impl Trace {
    /// How many blocks it has.
    pub fn len(&self) -> usize {
        self.lifetimes.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.lifetimes.is_empty()
    }

    /// The allocations and frees in order. Each call sorts them.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let both =
            |(block, it): (usize, &Lifetime)| [(it.start, true, block), (it.end, false, block)];
        let mut steps: Vec<_> = self.lifetimes.iter().enumerate().flat_map(both).collect();
        steps.sort_unstable();
        steps.into_iter().map(|(_, allocates, block)| match allocates {
            true => Step::Alloc { block, len: self.lifetimes[block].bytes },
            false => Step::Free { block },
        })
    }

    /// The most bytes that are alive at once, with each block rounded up to `alignment`. No pool
    /// can be smaller.
    pub fn live_peak(&self, alignment: u64) -> Result<u64> {
        Ranges::with_alignment(0..0, alignment)?;
        let (mut live, mut peak) = (0, 0);
        let size = |block: usize| {
            u128::from(self.lifetimes[block].bytes).next_multiple_of(alignment.into())
        };
        for step in self.steps() {
            match step {
                Step::Alloc { block, .. } => live += size(block),
                Step::Free { block } => live -= size(block),
            }
            peak = live.max(peak);
        }
        u64::try_from(peak).map_err(|_| too_large())
    }

    /// The first capacity with which a fixed pool on one stream completes the trace, looking from
    /// the live peak up in steps of 0.5% of it.
    ///
    /// A slightly larger pool can fail where a smaller one doesn't, because the size of its last
    /// hole changes which fits best. So use this figure as it is, or leave a wide margin.
    pub fn smallest_pool(&self, alignment: u64) -> Result<u64> {
        let (peak, steps) = (u128::from(self.live_peak(alignment)?), Vec::from_iter(self.steps()));
        for step in 0.. {
            let capacity = (peak + peak * step / 200).next_multiple_of(alignment.into());
            let Ok(capacity) = u64::try_from(capacity) else { break };
            if self.replay(&steps, Ranges::with_alignment(0..capacity, alignment)?).is_some() {
                return Ok(capacity);
            }
        }
        Err(too_large())
    }

    fn replay(&self, steps: &[Step], mut ranges: Ranges) -> Option<()> {
        let mut live: Vec<Option<Extent>> = self.lifetimes.iter().map(|_| None).collect();
        for &step in steps {
            match step {
                Step::Alloc { block, len } => live[block] = Some(ranges.alloc(len).ok()?),
                Step::Free { block } => _ = ranges.free(live[block].take()?),
            }
        }
        Some(())
    }
}

fn too_large() -> Error {
    Error::Invalid("the trace needs more bytes than 64 bits can count".into())
}
