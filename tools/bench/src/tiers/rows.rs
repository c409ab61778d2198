//! Our side of `row-misses`: gathers of eight experts, none of which has a slot.

use device_backend::DeviceMemory;
use tiered_storage::{Gather, IndexType, RowCache, Tier};

use super::rig::{Budgets, Rig};
use crate::{
    Result,
    harness::{Settings, Side},
    pattern::Pattern,
};

const ROW_LEN: usize = 6 << 20;
const USED: usize = 8;
/// The bytes of one call. The table has two such halves, which take turns in the slots.
pub(super) const CALL: usize = USED * ROW_LEN;

pub(super) fn calls(settings: &Settings) -> usize {
    (settings.size / CALL).max(1)
}

pub(super) struct RowMisses {
    cache: RowCache,
    indices: DeviceMemory,
    out: DeviceMemory,
    pattern: Pattern,
    calls: usize,
    /// The half that the last call gathered.
    half: usize,
    rig: Rig,
}

impl RowMisses {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let budgets = Budgets { device: 4 * CALL, host: 3 * CALL, stable: 0 };
        let (rig, pattern) = (Rig::with(settings, budgets, |it| it)?, Pattern::weights());
        let (table, mut bytes) = (rig.store.buffer(2 * CALL)?, vec![0; 2 * CALL]);
        pattern.fill(&mut bytes);
        rig.stream.write(&mut table.write(&rig.stream)?, &bytes)?;
        let cache = rig.store.row_cache(&table, ROW_LEN, USED)?;

        let rows = Vec::from_iter((0i32..).take(2 * USED).flat_map(i32::to_ne_bytes));
        let (mut indices, out) = (settings.device.alloc(rows.len())?, settings.device.alloc(CALL)?);
        rig.stream.write(&mut indices, &rows)?;
        Ok(Self { cache, indices, out, pattern, calls: calls(settings), half: 0, rig })
    }
}

impl Side for RowMisses {
    fn round(&mut self) -> Result<f64> {
        let Self { cache, indices, out, calls, half, rig, .. } = self;
        rig.time(&[(Tier::Host, Tier::Device)], *calls * CALL, || {
            let queued = (0..*calls).try_for_each(|_| {
                *half ^= 1;
                let first = indices.ptr().add(*half * USED * size_of::<i32>());
                let gather = Gather::new(first, IndexType::I32, USED, out.ptr());
                // SAFETY: both allocations outlive the wait.
                unsafe { cache.gather_raw(&gather, &rig.stream) }
            });
            rig.stream.synchronize()?;
            Ok(queued.and_then(|()| cache.check())?)
        })
    }

    fn verify(&mut self) -> Result {
        let mut found = vec![0; CALL];
        self.rig.stream.read(&self.out, &mut found)?;
        match self.pattern.has_at(self.half * CALL, &found) {
            true => Ok(()),
            false => Err("the gathered rows hold the wrong bytes".into()),
        }
    }
}
