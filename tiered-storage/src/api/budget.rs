//! Changing a store's device budget while it runs.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use device_backend::process::contain;

use crate::{
    Pending, Store,
    error::contained,
    lock,
    runtime::{Runtime, reply_to, reply_with},
    scheduler::{Needed, Reply},
    space::footprint,
};

/// # A budget that changes
impl Store {
    /// Raises or lowers the [device budget](crate::StoreBuilder::device_budget), also from or to
    /// zero. Requests that are made once this has resolved see the new budget.
    ///
    /// Raising it takes the memory from the driver, and moves no buffer. Lowering it evicts the
    /// buffers that lie beyond it, and gives their memory back in pieces of at most 64 MiB. That
    /// never waits for a lease or a pin: the memory of such a buffer goes back once the lease or
    /// the pin is dropped.
    ///
    /// On a device that can't [join pieces](crate::Device::joins_pieces), the budget is a single
    /// allocation. A change there evicts every buffer, and the budget can't rise while any buffer
    /// is leased.
    ///
    /// ```
    /// # use tiered_storage::{Device, Store};
    /// let store = Store::builder(&Device::host()).host_budget(64 << 20).build()?;
    /// store.set_device_budget(32 << 20).wait()?;
    /// store.set_device_budget(8 << 20).wait()?;
    /// assert_eq!(store.stats().reserved(), 8 << 20);
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Device`](crate::Error::Device) if the device doesn't have that much memory, and the
    /// budget is then unchanged. If a modified buffer can't be evicted, the call returns the error
    /// of that move. The budget is lowered all the same, and that buffer keeps its memory.
    pub fn set_device_budget(&self, bytes: u64) -> Pending<()> {
        if let Err(error) = self.runtime().check_process() {
            return Pending::ready(Err(error));
        }
        let ((pending, reply), bytes) = (reply_with(|_, _| Ok(())), footprint(bytes));
        let runtime = self.runtime().clone();
        self.runtime().pin_thread().run(move || {
            if runtime.device.joins_pieces() {
                return runtime.resize(bytes, reply);
            }
            let mut changes = lock(&runtime.whole_changes);
            changes.push_back((bytes, reply));
            if changes.len() == 1 {
                drop(changes);
                runtime.change_whole();
            }
        });
        pending
    }
}

/// These all run on the pinning thread, so a piece can't be unmapped while the budget grows over
/// it.
impl Runtime {
    fn resize(self: &Arc<Self>, bytes: u64, reply: Box<dyn Reply>) {
        let mut backing = lock(&self.backing);
        let covered = contained(|| backing.cover(&self.device, bytes));
        let base = backing.base();
        self.reserved.store(backing.len(), Relaxed);
        drop(backing);
        match covered {
            Ok(()) => self.update(|scheduler| scheduler.set_device_budget(bytes, base, reply)),
            Err(error) => {
                self.shrink();
                reply.send(self, Err(error));
            }
        }
    }

    /// Makes the first of the queued changes, and then the others. Each takes several steps, so one
    /// that overlapped another could end last though it was asked for first.
    fn change_whole(self: &Arc<Self>) {
        let Some(&(bytes, _)) = lock(&self.whole_changes).front() else { return };
        let reply = reply_to(|this, outcome| {
            let ended = lock(&this.whole_changes).pop_front();
            contain(|| ended.map(|(_, reply)| reply.send(this, outcome)));
            this.change_whole();
        });
        let whole = lock(&self.backing).whole_len();
        match whole.filter(|&len| len != bytes && bytes > 0) {
            Some(len) => self.replace_whole(len, bytes, reply),
            None => self.resize(bytes, reply),
        }
    }

    /// Evicts every buffer, frees the single allocation of `len` bytes, and allocates `bytes`
    /// instead.
    fn replace_whole(self: &Arc<Self>, len: u64, bytes: u64, reply: Box<dyn Reply>) {
        let or_as_it_was = reply_to(move |this, outcome| match outcome {
            Ok(_) => reply.send(this, outcome),
            Err(_) => this.resize(len, reply_to(|this, _| reply.send(this, outcome))),
        });
        self.resize(0, reply_to(move |this, _| this.resize(bytes, or_as_it_was)));
    }

    /// Frees the device memory beyond the budget that no buffer occupies.
    pub(crate) fn shrink(self: &Arc<Self>) {
        let Needed { budget, stranded, replies } = self.lock().needed_on_device();
        let mut backing = lock(&self.backing);
        // SAFETY: a room is freed only once nothing touches it, and no other is given out beyond
        // the budget, which only this thread raises.
        contain(|| unsafe { backing.keep_only(budget, &stranded) });
        self.reserved.store(backing.len(), Relaxed);
        drop(backing);
        for (reply, outcome) in replies {
            contain(|| reply.send(self, outcome));
        }
    }
}
