//! Marking all the work of a GPU. HIP has no event for that, so we wait.

use super::{gpu::Gpu, runtime::Version};
use crate::{
    Device, Result,
    backend::{AllWork, RawEvent},
    backends::vendor::checked,
};

/// Earlier versions may call only the thread's current GPU active, so all count as in use there.
const KNOWS_USE_SINCE: Version = (6, 0);

// SAFETY: after a wait for the GPU, each of its events has passed.
unsafe impl AllWork for Gpu {
    unsafe fn record_all(&self, _event: RawEvent) -> Result<()> {
        // SAFETY: no precondition.
        self.enter(|hip| unsafe { checked!(hip, hipDeviceSynchronize()) })
    }

    fn others_in_use(&self) -> Result<Vec<Device>> {
        let mut others = Vec::new();
        for other in self.others()? {
            let (mut flags, mut active) = (0, 0);
            // SAFETY: the pointers are to locals.
            self.enter(|hip| unsafe {
                checked!(hip, hipDevicePrimaryCtxGetState(other, &raw mut flags, &raw mut active))
            })?;
            if active != 0 || self.version < KNOWS_USE_SINCE {
                others.push(Device::rocm(other.unsigned_abs() as usize)?);
            }
        }
        Ok(others)
    }
}
