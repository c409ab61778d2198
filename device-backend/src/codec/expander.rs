//! Decoding from one buffer into another, in work that a graph can capture and replay.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt, slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use super::{
    BLOCK, Coder, Layout,
    coder::on_the_cpu,
    gpu::{Gpu, PinnedSlot, TurnsSlot},
    on_host,
};
use crate::{Address, DevicePtr, Error, Result, Stream, StreamId};

/// Queues decoding that a graph can capture, and owns the memory that this work uses at each launch.
pub struct Expander {
    coder: Coder,
    means: Means,
}

enum Means {
    /// With whether a block was damaged.
    Host(Arc<AtomicBool>),
    /// Each stream has its own [`TurnsSlot`], since a graph's branches run concurrently.
    Gpu { gpu: Gpu, damaged: PinnedSlot, turns: HashMap<StreamId, TurnsSlot> },
}

impl Coder {
    /// Makes an expander, for one graph.
    pub fn expander(&self) -> Result<Expander> {
        let means = match self.gpu.clone() {
            Some(gpu) => Means::Gpu { damaged: gpu.flag()?, gpu, turns: HashMap::new() },
            None => Means::Host(Arc::default()),
        };
        Ok(Expander { coder: self.clone(), means })
    }
}

impl Expander {
    /// Queues the decoding of the bytes at `stored` into `plain`. Even corrupt bytes can't make it
    /// touch anything outside the two ranges. On an error a part of the work may have been queued.
    ///
    /// # Safety
    ///
    /// `plain` and `stored` have the layout's plain and stored lengths, and must be valid as for
    /// [`Stream::copy_raw`] whenever the work runs. Keep the expander until the work has run for the
    /// last time. Either capture all of its work in one graph, or capture none of it.
    pub unsafe fn expand(
        &mut self,
        stream: &Stream,
        plain: DevicePtr,
        stored: DevicePtr,
        layout: Layout,
    ) -> Result<()> {
        self.coder.check(stream, &[plain, stored])?;
        let (whole, rest_at) = (layout.blocks() * BLOCK, layout.start(layout.blocks()));
        let [to, from] = [plain.add(whole), stored.add(rest_at)].map(Address::Device);
        // SAFETY: the plain rest ends both ranges, for which the caller vouches.
        unsafe { stream.copy_raw(to, from, layout.plain_len() - whole) }?;
        match &mut self.means {
            Means::Gpu { gpu, damaged, turns } => {
                let turns = match turns.entry(stream.id()) {
                    Entry::Occupied(known) => known.into_mut(),
                    // SAFETY: the caller keeps the expander.
                    Entry::Vacant(place) => place.insert(unsafe { gpu.own_turns(stream) }?),
                };
                // SAFETY: the caller's promise, and the turns are this stream's.
                unsafe { gpu.expand_blocks(stream, (plain, stored), &layout, turns, damaged) }
            }
            Means::Host(damaged) => {
                let damaged = damaged.clone();
                stream.call_repeatedly(move || {
                    // SAFETY: the CPU can reach this device's memory, and the caller vouches for it.
                    let (stored, plain) = unsafe {
                        let stored = slice::from_raw_parts(on_the_cpu(stored), rest_at);
                        (stored, slice::from_raw_parts_mut(on_the_cpu(plain), whole))
                    };
                    let outcome = on_host::expand_apart(&layout, stored, plain);
                    damaged.fetch_or(outcome.is_err(), SeqCst);
                })
            }
        }
    }

    /// Returns [`Error::Damaged`] if any of the expander's work has ever met a damaged block. It
    /// doesn't wait for work that is still running.
    pub fn check(&self) -> Result<()> {
        let is_damaged = match &self.means {
            Means::Host(damaged) => damaged.load(SeqCst),
            Means::Gpu { damaged, .. } => damaged.is_raised(),
        };
        if is_damaged { Err(Error::Damaged) } else { Ok(()) }
    }
}

impl fmt::Debug for Expander {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expander").field("coder", &self.coder).finish_non_exhaustive()
    }
}
