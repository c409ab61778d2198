//! The lower layer and its peers, which only hand out numbers.

use std::{collections::BTreeMap, marker::PhantomData};

use offset_allocator::Allocation;
use pool_alloc::{Extent, Ranges, Trace};
use range_alloc::RangeAllocator;

use crate::{
    Result,
    harness::{Side, nanoseconds_each},
};

/// Every side counts in these, so all get the same alignment at no cost.
pub(super) const GRAIN: u64 = 512;

/// A short script is repeated until a round has this many operations.
const LEAST_OPERATIONS: usize = 400_000;

/// Allocates this many grains for a slot, or with none, frees what the slot holds.
#[derive(Clone, Copy)]
struct Step {
    slot: u32,
    grains: u32,
}

/// Each step's block and, for an allocation, its bytes.
fn steps_of(trace: &Trace) -> impl Iterator<Item = (usize, Option<u64>)> {
    trace.steps().filter_map(|step| match step {
        pool_alloc::Step::Alloc { block, len, .. } => Some((block, Some(len))),
        pool_alloc::Step::Free { block, .. } => Some((block, None)),
        _ => None,
    })
}

pub(super) struct Script {
    /// In grains.
    capacity: u32,
    slots: usize,
    /// Untimed.
    opening: Vec<Step>,
    steps: Vec<Step>,
    repeats: usize,
}

impl Script {
    /// With room to spare, so that no side fails.
    pub(super) fn of(trace: &Trace) -> Result<Self> {
        let step = |(block, bytes): (usize, Option<u64>)| {
            let grains = bytes.map_or(0, |bytes| bytes.div_ceil(GRAIN).max(1));
            Result::Ok(Step { slot: block.try_into()?, grains: grains.try_into()? })
        };
        let steps = steps_of(trace).map(step).collect::<Result<Vec<_>>>()?;
        let capacity = (3 * (trace.live_peak(GRAIN)? / GRAIN) + trace.len() as u64).try_into()?;
        let repeats = LEAST_OPERATIONS.div_ceil(steps.len().max(1));
        Ok(Self { capacity, slots: trace.len(), opening: Vec::new(), steps, repeats })
    }

    /// Replaces one of `live` blocks at random, again and again. They have 512 B to 256 KiB.
    pub(super) fn churn(live: u32) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut fill = |slot: Option<u32>| Step {
            slot: slot.unwrap_or_else(|| rng.u32(..live)),
            grains: (rng.u32(..512) >> rng.u32(..6)) + 1,
        };
        let opening = (0..live).map(|slot| fill(Some(slot))).collect();
        let steps =
            (0..live).map(|_| fill(None)).flat_map(|it| [Step { grains: 0, ..it }, it]).collect();
        Self { capacity: 256 * live, slots: live as usize, opening, steps, repeats: 1 }
    }
}

pub(super) trait Offsets {
    type Handle;

    fn new(script: &Script) -> Self;
    fn alloc(&mut self, grains: u32) -> Option<Self::Handle>;
    fn free(&mut self, handle: Self::Handle);
    /// In grains.
    fn offset(handle: &Self::Handle) -> u64;
}

impl Offsets for Ranges {
    type Handle = Extent;

    fn new(script: &Script) -> Self {
        Self::new(0..u64::from(script.capacity) * GRAIN)
    }

    #[inline]
    fn alloc(&mut self, grains: u32) -> Option<Extent> {
        self.alloc(u64::from(grains) * GRAIN).ok()
    }

    #[inline]
    fn free(&mut self, extent: Extent) {
        self.free(extent);
    }

    fn offset(extent: &Extent) -> u64 {
        extent.offset() / GRAIN
    }
}

impl Offsets for offset_allocator::Allocator {
    type Handle = Allocation;

    fn new(script: &Script) -> Self {
        Self::with_max_allocs(
            script.capacity,
            u32::try_from(2 * script.slots + 16).unwrap_or(u32::MAX - 2),
        )
    }

    #[inline]
    fn alloc(&mut self, grains: u32) -> Option<Allocation> {
        self.allocate(grains)
    }

    #[inline]
    fn free(&mut self, allocation: Allocation) {
        self.free(allocation);
    }

    fn offset(allocation: &Allocation) -> u64 {
        allocation.offset.into()
    }
}

pub(super) struct Replay<'a, A> {
    script: &'a Script,
    allocator: PhantomData<A>,
}

impl<'a, A: Offsets> Replay<'a, A> {
    pub(super) fn new(script: &'a Script) -> Self {
        Self { script, allocator: PhantomData }
    }

    fn start(&self) -> (A, Vec<Option<A::Handle>>) {
        (A::new(self.script), (0..self.script.slots).map(|_| None).collect())
    }
}

#[inline(never)]
fn play<A: Offsets>(allocator: &mut A, slots: &mut [Option<A::Handle>], steps: &[Step]) -> Result {
    for &Step { slot, grains } in steps {
        let slot = &mut slots[slot as usize];
        match grains {
            0 => allocator.free(slot.take().ok_or("a free of nothing")?),
            _ => *slot = Some(allocator.alloc(grains).ok_or("the allocator ran out")?),
        }
    }
    Ok(())
}

impl<A: Offsets> Side for Replay<'_, A> {
    fn round(&mut self) -> Result<f64> {
        let (Script { opening, steps, repeats, .. }, (mut allocator, mut slots)) =
            (self.script, self.start());
        play(&mut allocator, &mut slots, opening)?;
        nanoseconds_each(repeats * steps.len(), || {
            (0..*repeats).try_for_each(|_| play(&mut allocator, &mut slots, steps))
        })
    }

    /// Plays it once more, a step at a time, and looks for overlaps.
    fn verify(&mut self) -> Result {
        let ((mut allocator, mut slots), mut live) = (self.start(), BTreeMap::new());
        for &step in self.script.opening.iter().chain(&self.script.steps) {
            slots[step.slot as usize].iter().for_each(|old| _ = live.remove(&A::offset(old)));
            play(&mut allocator, &mut slots, &[step])?;
            if let Some(start) = slots[step.slot as usize].as_ref().map(A::offset) {
                let end = start + u64::from(step.grains);
                if end > self.script.capacity.into()
                    || live.range(..end).next_back().is_some_and(|(_, &other)| other > start)
                {
                    return Err(format!("the block at {start} overlaps another, or the end").into());
                }
                live.insert(start, end);
            }
        }
        Ok(())
    }
}

/// The same search as `Trace::smallest_pool` makes.
pub(super) fn smallest_for_range_alloc(trace: &Trace) -> Result<u64> {
    let (peak, steps) = (trace.live_peak(GRAIN)?, Vec::from_iter(steps_of(trace)));
    let completes = |&capacity: &u64| {
        let (mut allocator, mut slots) =
            (RangeAllocator::new(0..capacity), vec![None; trace.len()]);
        steps.iter().all(|&(block, bytes)| match bytes {
            Some(0) => true,
            Some(bytes) => allocator
                .allocate_range(bytes.next_multiple_of(GRAIN))
                .map(|it| slots[block] = Some(it))
                .is_ok(),
            None => {
                slots[block].take().into_iter().for_each(|range| allocator.free_range(range));
                true
            }
        })
    };
    let mut sizes = (0..2000).map(|step| (peak + peak * step / 200).next_multiple_of(GRAIN));
    Ok(sizes.find(completes).ok_or("range-alloc needs more than ten times the live peak")?)
}
