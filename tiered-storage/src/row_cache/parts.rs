//! The memory that a cache's work touches, and how it is allocated.

use std::sync::{Arc, Mutex};

use device_backend::rows::{Fetcher, Lru, Mishap, Mishaps, Shape, Table, Tally};

use crate::{
    Buffer, DeviceError, Error, FallbackKind, Result, Store, WriteLease, copy::Space,
    runtime::Runtime, transfer::hold::HostHold,
};

/// All of a cache but its slots. It must outlive the cache's work.
pub(super) struct Parts {
    pub(super) store: Store,
    pub(super) shape: Shape,
    pub(super) way: Way,
    pub(super) tally: Tally,
    /// The errors of the calls that have no handle to report through.
    pub(super) mishaps: Mishaps,
    /// Whether `mishaps` has ever reported damage. Every later caller must get that error, not only
    /// the first.
    pub(super) is_damaged: Mutex<bool>,
    pub(super) table: Buffer,
    _books: WriteLease,
}

/// Who looks rows up.
pub(super) enum Way {
    Kernels { fetcher: Fetcher, _hold: HostHold },
    Cpu { lru: Mutex<Lru>, reason: String },
}

/// A buffer that the store refuses to change while this lives.
pub(super) struct Unchanging(Buffer);

impl Unchanging {
    pub(super) fn new(table: &Buffer) -> Result<Self> {
        // A borrow shows that the table has data, and that no write is under way.
        let _borrowed = table.wait_to_borrow()?;
        table.runtime().lock().add_row_cache(table.id());
        Ok(Self(table.clone()))
    }
}

impl Drop for Unchanging {
    fn drop(&mut self) {
        if let Some(mut scheduler) = self.0.runtime().lock_if_ours() {
            scheduler.remove_row_cache(self.0.id());
        }
    }
}

/// Memory of the device budget that any stream may use. It is leased on a stream of the store's,
/// which nobody captures.
fn take(store: &Store, len: usize, name: &str) -> Result<WriteLease> {
    let stream = &store.runtime().streams.demand;
    let lease = store.build_buffer(len).name(name).build()?.write(stream)?;
    stream.synchronize()?;
    Ok(lease)
}

/// So many slots and their memory, if any.
pub(super) type SlotMemory = Option<(usize, WriteLease)>;

pub(super) fn take_slots(store: &Store, shape: Shape, slots: usize) -> Result<SlotMemory> {
    let slots = slots.min(shape.rows());
    let taken = (slots > 0).then(|| take(store, shape.slots_len(slots), "a row cache's slots"));
    Ok(taken.transpose()?.map(|lease| (slots, lease)))
}

impl Parts {
    pub(super) fn new(store: &Store, table: &Buffer, shape: Shape) -> Result<Self> {
        let (runtime, table) = (store.runtime(), table.clone());
        let books = take(store, shape.books_len(), "a row cache's index")?;
        let way = with_kernels(&table, shape, &books).or_else(|error| {
            let reason = reason_to_fall_back(error)?;
            runtime.disk.fallbacks.note(FallbackKind::RowsOnCpu, reason.clone());
            Ok::<_, Error>(Way::Cpu { lru: Mutex::default(), reason })
        })?;
        let (tally, mishaps) = match &way {
            Way::Kernels { fetcher, .. } => (fetcher.tally().clone(), fetcher.mishaps()?),
            Way::Cpu { .. } => Default::default(),
        };
        crate::lock(&runtime.row_traffic).add(&tally, shape.row_len());
        let (store, is_damaged) = (store.clone(), Mutex::default());
        Ok(Self { store, shape, way, tally, mishaps, is_damaged, table, _books: books })
    }

    pub(super) fn runtime(&self) -> &Arc<Runtime> {
        self.store.runtime()
    }

    /// The kernels, or why a call can't be captured.
    pub(super) fn fetcher(&self) -> Result<&Fetcher> {
        match &self.way {
            Way::Kernels { fetcher, .. } => Ok(fetcher),
            Way::Cpu { reason, .. } => {
                let (ability, reason) = ("capturing a row cache's gather", reason.clone());
                Err(DeviceError::Unsupported { ability, reason }.into())
            }
        }
    }
}

/// For a table of so many rows.
pub(super) fn error_of(mishap: Mishap, rows: usize) -> Error {
    match mishap {
        Mishap::BadIndex(index) => Error::NoSuchRow { index, rows },
        Mishap::Damage => DeviceError::Damaged.into(),
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        crate::lock(&self.runtime().row_traffic).retire(&self.tally);
    }
}

fn with_kernels(table: &Buffer, shape: Shape, books: &WriteLease) -> Result<Way> {
    let runtime = table.runtime();
    let fetching = runtime.device.row_fetching()?;
    let hold = table.hold_on_host().wait()?;
    if !matches!(hold.copy().space, Space::Host) {
        let reason = "the table lies in lent memory; copy it into a buffer of the store's".into();
        return Err(
            DeviceError::Unsupported { ability: "fetching rows in a kernel", reason }.into()
        );
    }
    let extents = hold.copy().extents.iter().filter(|it| it.len > 0);
    let extents = extents.map(|it| (it.start, it.len)).collect();
    let table = Table { extents, layout: hold.layout().cloned() };
    // SAFETY: the parts keep the books and the hold, and outlive all work. The host's slabs are
    // pinned, and are handed out in multiples of 512 bytes.
    let fetcher = unsafe { fetching.start(&runtime.streams.demand, shape, table, books.ptr()) }?;
    Ok(Way::Kernels { fetcher, _hold: hold })
}

/// The reason to gather on the CPU instead, or the error itself if that wouldn't help.
fn reason_to_fall_back(error: Error) -> Result<String> {
    match error {
        Error::TooLarge { .. }
        | Error::NoRoom { .. }
        | Error::NoSpillDir { .. }
        | Error::DiskFull { .. } => {
            Ok(format!("the host can't hold the table, so raise the host budget ({error})"))
        }
        Error::Device(DeviceError::Unsupported { .. } | DeviceError::OutOfMemory { .. }) => {
            Ok(error.to_string())
        }
        other => Err(other),
    }
}
