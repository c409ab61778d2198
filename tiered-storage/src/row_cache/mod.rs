//! A cache on the device of the most recently used rows of a table that is too large for it.

mod gathering;
mod on_cpu;
mod parts;
pub(crate) mod traffic;
mod turns;

use std::{fmt, sync::Arc};

use device_backend::rows::{Mishap, RowStats, Shape};

use crate::{Buffer, Error, Pending, Result, Store, lock, space::footprint};
use parts::{Parts, Unchanging, Way};
pub use turns::RowReplay;
use turns::{Shared, Waiter};

/// Gathers rows of a table to the device, and keeps the most recently used in a fixed set of slots.
///
/// The indices lie in device memory. Kernels look them up, and read the missing rows straight from
/// the table's copy on the host, so a call doesn't wait for the device and can be captured in a graph.
///
/// ```
/// use tiered_storage::{Device, IndexType, Store};
///
/// let device = Device::auto()?;
/// let stream = device.stream()?;
/// let store = Store::builder(&device).device_budget(1 << 20).host_budget(1 << 20).build()?;
/// let table = store.buffer(8)?;
/// table.write_from(b"aabbccdd")?;
/// let cache = store.row_cache(&table, 2, 3)?; // rows of 2 bytes, and 3 slots
///
/// let mut indices = device.alloc(12)?;
/// stream.write(&mut indices, [3, 1, 3].map(i32::to_ne_bytes).as_flattened())?;
/// let (_, out) = cache.gather(indices, IndexType::I32, device.alloc(6)?, &stream).wait()?;
/// let mut rows = [0; 6];
/// stream.read(&out, &mut rows)?;
/// assert_eq!((&rows, cache.stats().misses), (b"ddbbdd", 2));
/// # Ok::<(), tiered_storage::Error>(())
/// ```
///
/// Clones are cheap and name the same cache. Calls from any threads and streams run one after
/// another. Dropping the last clone doesn't block, and calls no driver: the memory goes back once the
/// queued work has ended, and a write to the table waits for that.
#[derive(Clone)]
pub struct RowCache(Arc<Shared>);

impl Store {
    /// Makes a cache of `table`'s rows, with `slots` slots or one for each row, whichever is fewer.
    ///
    /// It takes [`RowCache::room`] of the device budget. It blocks while the table is brought to
    /// the host, where it stays for as long as the cache lives. If the host budget can't hold it,
    /// or the device lacks the kernels, the cache works from wherever the table lies, but [can't be
    /// captured](RowCache::is_capturable). While the cache lives, the table can still be read, and
    /// any call that would change it fails with [`Error::Cached`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the table doesn't divide into such rows, and those of
    /// [a lease](Buffer#leases).
    pub fn row_cache(&self, table: &Buffer, row_len: usize, slots: usize) -> Result<RowCache> {
        let (id, len) = (self.runtime().ids([table])?[0], table.len());
        if row_len == 0 || !len.is_multiple_of(row_len) {
            let problem = format!("{id} of {len} bytes doesn't divide into rows of {row_len}");
            return Err(Error::Invalid(problem));
        }
        let shape = Shape::new(len / row_len, row_len)?;
        let unchanging = Unchanging::new(table)?;
        // First, since the host's copy takes long to make.
        let memory = parts::take_slots(self, shape, slots)?;
        let parts = Parts::new(self, table, shape)?;
        Ok(RowCache(Arc::new(Shared::new(parts, unchanging, memory))))
    }
}

impl RowCache {
    /// The bytes of the device budget that a cache takes: its slots, 16 bytes for each row, and about
    /// a thousandth of the table.
    ///
    /// # Errors
    ///
    /// Refuses a table that is empty, or has more than `i32::MAX` rows.
    pub fn room(rows: usize, row_len: usize, slots: usize) -> Result<u64> {
        let shape = Shape::new(rows, row_len)?;
        let lens = [shape.books_len(), shape.slots_len(slots.min(rows))];
        Ok(lens.into_iter().map(|len| footprint(len as u64)).sum())
    }

    /// The number of the table's rows.
    pub fn rows(&self) -> usize {
        self.0.parts().shape.rows()
    }

    /// The bytes of a row.
    pub fn row_len(&self) -> usize {
        self.0.parts().shape.row_len()
    }

    /// The number of slots.
    pub fn slots(&self) -> usize {
        self.0.slot_count()
    }

    /// Whether kernels do all the work. If not, each call waits for its stream, and the store lists
    /// the fallback [`RowsOnCpu`](crate::FallbackKind::RowsOnCpu).
    pub fn is_capturable(&self) -> bool {
        matches!(self.0.parts().way, Way::Kernels { .. })
    }

    /// Changes the number of slots, which empties them unless it stays the same. The old memory goes
    /// back behind the queued work. With 0 slots the call doesn't wait for that.
    ///
    /// The slots need one free range of the device budget, and the cache's index stays where it is. Make
    /// the cache with the most slots that it will need, or with none before anything else is on the device.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] once a gather has been captured. After the errors of
    /// [a lease](Buffer#leases), the cache works on with no slots.
    pub fn resize(&self, slots: usize) -> Result<()> {
        self.0.resize(slots)
    }

    /// Resolves once the last clone has been dropped, and the store has the cache's memory back.
    pub fn ended(&self) -> Pending<()> {
        if let Err(error) = self.0.parts().runtime().check_process() {
            return Pending::ready(Err(error));
        }
        let (pending, completer) = Pending::channel();
        lock(&self.0.waiters).push(Waiter(Some(completer)));
        pending
    }

    /// Returns the error of an earlier gather or replay that no handle has reported. It doesn't
    /// wait, and calls no driver.
    ///
    /// # Errors
    ///
    /// [`Error::NoSuchRow`], once, for the latest call with an index out of range.
    /// [`Error::Device`] if a block of the table's coded copy is damaged, from this and every later
    /// call.
    pub fn check(&self) -> Result<()> {
        let parts = self.0.parts();
        parts.runtime().check_process()?;
        let mut is_damaged = lock(&parts.is_damaged);
        let mishap = if *is_damaged { Some(Mishap::Damage) } else { parts.mishaps.take() };
        *is_damaged = mishap == Some(Mishap::Damage);
        mishap.map_or(Ok(()), |it| Err(parts::error_of(it, self.rows())))
    }

    /// Resolves once the calls and replays that have been queued have ended. [`check`](Self::check)
    /// then reports their errors. Other work on their streams isn't waited for.
    pub fn idle(&self) -> Pending<()> {
        match self.0.turn().map(|turn| turn.last.clone()) {
            Ok(Some(last)) if !last.is_done() => {
                let (pending, completer) = Pending::channel();
                last.after(|outcome| completer.complete(outcome.map_err(Into::into)));
                pending
            }
            last => Pending::ready(last.and_then(|it| it.iter().try_for_each(|it| Ok(it.wait()?)))),
        }
    }

    /// The counts of the gathers that have ended. In a forked child every figure is zero.
    pub fn stats(&self) -> RowStats {
        let parts = self.0.parts();
        parts.runtime().check_process().map(|()| parts.tally.read()).unwrap_or_default()
    }
}

impl fmt::Debug for RowCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rows, row_len) = (self.rows(), self.row_len());
        f.debug_struct("RowCache").field("rows", &rows).field("row_len", &row_len).finish()
    }
}
