//! Raising and lowering a store's device budget.

use fastrand::Rng;
use tiered_storage::{DeviceError, Error, Store, Tier};

use crate::{Result, work::Work};

/// Every step fits this budget, so none waits for room forever.
pub(super) const LEAST: u64 = 6 << 20;

pub(super) fn change(store: &Store, is_faulty: bool, rng: &mut Rng) -> Result {
    // A budget that is one allocation is freed first, so a fault could leave the store with none.
    let is_one_allocation = !store.device().joins_pieces();
    if is_one_allocation && is_faulty {
        return Ok(());
    }
    match store.set_device_budget(rng.u64(LEAST..=2 * LEAST)).wait() {
        // Such a budget can't rise while a buffer is leased.
        Err(Error::Device(DeviceError::Unsupported { .. })) if is_one_allocation => return Ok(()),
        // The store words a refused mapping anew, so the error doesn't show that it was injected.
        Err(Error::Device(DeviceError::OutOfMemory { .. })) if is_faulty => return Ok(()),
        outcome => outcome?,
    }
    let stats = store.stats();
    for tier in [Tier::Device, Tier::Host] {
        let (used, budget) = (stats.used(tier), stats.budget(tier));
        if used > budget {
            return Err(format!("{used} bytes are in a {tier} budget of {budget}").into());
        }
    }
    Work::BudgetChanges.count();
    Ok(())
}
