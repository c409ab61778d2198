//! Buffers that keep their device address, and putting sets of buffers to sleep.

use std::{ops::Range, path::Path};

use device_backend::DevicePtr;

use crate::{Buffer, Error, Pending, Result, Store, Tier, scheduler::Origin, state::Goal};

/// The settings of one [`Buffer`], from [`Store::build_buffer`].
#[derive(Debug)]
#[must_use]
pub struct BufferBuilder<'a> {
    store: &'a Store,
    len: usize,
    name: Option<String>,
    stable: bool,
}

/// Where a sleeping buffer's bytes go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sleep {
    /// To the host, whose budget the set must fit.
    Host,
    /// To disk. A checkpoint's tensor that hasn't been modified is there already.
    File,
    /// Nowhere: the buffer wakes filled with zeros.
    Discard,
}

impl BufferBuilder<'_> {
    /// Sets the name that error messages use for the buffer.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Gives the buffer one device address for life, so that tensors and captured graphs that hold
    /// it survive an eviction or a sleep.
    ///
    /// Its memory counts against the [stable budget](crate::StoreBuilder::stable_budget), in whole
    /// pages of the device, usually 2 MiB. Buffers of up to half a page share one with those made
    /// just before and after them, and a page goes back when the last of them has left.
    pub fn stable(mut self) -> Self {
        self.stable = true;
        self
    }

    /// Makes the buffer, which holds no data and takes no memory until it is written.
    pub fn build(self) -> Result<Buffer> {
        let buffer = self.store.add_buffer(self.len, self.name.as_deref(), Origin::Nothing)?;
        if self.stable {
            let named = |name| format!("{name:?}");
            self.store
                .make_stable(&buffer, || self.name.map_or("a stable buffer".into(), named))?;
        }
        Ok(buffer)
    }
}

impl Buffer {
    /// The address that every device lease on a [stable](BufferBuilder::stable) buffer has.
    ///
    /// It may be built into tensors and graphs at any time. Memory is behind it only under a lease,
    /// so hold one while you queue work that uses it. A forked child gets `None`.
    pub fn stable_ptr(&self) -> Option<DevicePtr> {
        self.runtime().lock_if_ours()?.stable_ptr(self.id())
    }
}

/// # Stable addresses and sleep
impl Store {
    /// Starts the settings of a buffer that has a name or a stable address.
    pub fn build_buffer(&self, len: usize) -> BufferBuilder<'_> {
        BufferBuilder { store: self, len, name: None, stable: false }
    }

    /// [`lend_file`](Self::lend_file), where each buffer has a [stable](BufferBuilder::stable)
    /// address. Until a buffer is modified, evicting it or putting it to sleep writes no file.
    pub fn lend_file_stable(
        &self,
        path: impl AsRef<Path>,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Vec<Buffer>> {
        let (path, ranges) = (path.as_ref(), Vec::from_iter(ranges));
        let buffers = self.lend_file(path, ranges.iter().cloned())?;
        for (buffer, range) in buffers.iter().zip(ranges) {
            self.make_stable(buffer, || format!("the range {range:?} of {}", path.display()))?;
        }
        Ok(buffers)
    }

    /// Gives an address to a buffer that no request has named yet. `what` names it in an error.
    pub(crate) fn make_stable(&self, buffer: &Buffer, what: impl FnOnce() -> String) -> Result<()> {
        let (runtime, id, len) = (self.runtime(), buffer.id(), buffer.len());
        // With no page size, `reserve` gives the error.
        let page = runtime.device.page_size().unwrap_or(1);
        let (is_small, budget) = (len <= page / 2, runtime.lock().stable_budget());
        if is_small && runtime.lock().place_in_old_page(id) {
            return Ok(());
        }
        let asked = (len as u64).max(1).next_multiple_of(page as u64);
        if asked > budget {
            let (what, tier, setting) = (what(), Tier::Device, "stable_budget");
            return Err(Error::TooLarge { what, tier, asked, budget, setting });
        }
        let addresses = runtime.device.reserve(len.max(1))?;
        runtime.lock().place_in_new_page(id, addresses, is_small);
        Ok(())
    }

    /// Moves a set of buffers off the device, once no lease prevents that.
    ///
    /// When it resolves, the device memory of the stable buffers has gone back to the driver,
    /// except for pages that they share with a buffer that is awake. Nothing is written for a
    /// buffer that has a valid copy where it is to go, so sleeping twice is harmless.
    pub fn sleep<'a>(
        &self,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        to: Sleep,
    ) -> Pending<()> {
        match to {
            Sleep::Host => self.move_to(buffers, Tier::Host),
            Sleep::File => self.move_to(buffers, Tier::File),
            Sleep::Discard => self.discard(buffers),
        }
    }

    /// Brings a set of buffers to the device, all or none, and keeps their other copies.
    ///
    /// If the driver or the budget has too little memory, or a load fails, the buffers that were
    /// loaded so far go back to sleep, and the call can be tried again. It doesn't wait for leases
    /// on other buffers.
    pub fn wake<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) -> Pending<()> {
        self.runtime().request(Goal::Load(Tier::Device), buffers, None, |_, _| Ok(()))
    }
}
