//! Gathers on a device's streams.

use std::sync::{Arc, Mutex};

use super::{
    Gather, Mishap, Mishaps, RowCall, Shape, Slots, Table, Tally,
    arguments::{Offsets, entries},
    on_host::OnHost,
    trial,
};
use crate::{
    Address, Device, DevicePtr, RawStream, Result, Stream, codec::gpu::slots::Slots as Pool,
    contract::ability::ROWS, process::contain, sync::lock,
};

/// A device's ability to gather rows with no wait on the host.
#[derive(Debug, Clone)]
pub struct Fetching {
    pub(super) device: Device,
    /// The pinned memory for reports. `None` on the host backend, where the stream's thread works.
    pub(super) pool: Option<Arc<Pool>>,
}

impl Device {
    /// Loads the kernels that gather rows. The first call on a GPU tests them on a known pattern, which
    /// blocks, and takes a little memory for the life of the process.
    ///
    /// # Errors
    ///
    /// `Unsupported` if there are no such kernels, or if they get the pattern wrong.
    #[doc(hidden)]
    pub fn row_fetching(&self) -> Result<Fetching> {
        let pool = match self.kernels_for(ROWS)?.rows() {
            Err(_) if self.is_host() => None,
            loaded => Some(trial::pool_if_trusted(self, loaded?)?),
        };
        Ok(Fetching { device: self.clone(), pool })
    }
}

impl Fetching {
    /// Writes a table's books, and waits for the stream.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the table's pieces don't suit the kernels.
    ///
    /// # Safety
    ///
    /// `books` must be [`Shape::books_len`] bytes of this device, aligned to 256, for the result
    /// alone. The extents must be pinned for it, and readable up to a multiple of 16 bytes. Both must
    /// stay valid, and the table unchanged, until every gather has ended.
    pub unsafe fn start(
        &self,
        stream: &Stream,
        shape: Shape,
        table: Table,
        books: DevicePtr,
    ) -> Result<Fetcher> {
        stream.check_device(&self.device, "a row cache")?;
        let (entries, offsets) = (entries(&self.device, shape, &table)?, Offsets::of(shape));
        let (to, from) = (books.add(offsets.blocks), entries.as_ptr().cast_mut());
        // SAFETY: the entries fit the books, and outlive the wait.
        let queued = unsafe {
            stream.fill_raw(books, 0, offsets.end).and_then(|()| {
                stream.copy_raw(Address::Device(to), Address::Host(from), entries.len())
            })
        };
        stream.synchronize().and(queued)?;
        let tally = self.pool.as_ref().map_or_else(|| Ok(Tally::default()), Tally::pinned)?;
        let on_host = || Arc::new(Mutex::new(OnHost::new(shape, table, tally.clone())));
        let on_host = self.pool.is_none().then(on_host);
        Ok(Fetcher { fetching: self.clone(), shape, books, tally, on_host })
    }
}

/// Gathers the rows of one table. It must be kept until they have ended.
#[derive(Debug)]
pub struct Fetcher {
    fetching: Fetching,
    shape: Shape,
    books: DevicePtr,
    tally: Tally,
    on_host: Option<Arc<Mutex<OnHost>>>,
}

impl Fetcher {
    /// The counters that its gathers update.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// Makes a new record in which its gathers can report errors.
    pub fn mishaps(&self) -> Result<Mishaps> {
        self.fetching.pool.as_ref().map_or_else(|| Ok(Mishaps::default()), Mishaps::pinned)
    }

    /// Queues a gather. It only launches, so the stream may be capturing. If it fails, a part may
    /// have been queued, and the next gather finds the slots empty.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this device, and ordered behind every earlier gather. The
    /// indices, the output and the slots must be memory of this device that lies apart, and that
    /// stays valid and otherwise unwritten until the work has ended. `mishaps` must be this
    /// fetcher's, and be kept as long. There must be no more slots than rows.
    pub unsafe fn gather(
        &self,
        stream: RawStream,
        gather: &Gather,
        slots: Slots,
        mishaps: &Mishaps,
    ) -> Result<()> {
        self.shape.check(gather)?;
        if gather.count == 0 {
            return Ok(());
        }
        let device = &self.fetching.device;
        let kernels = device.kernels_for(ROWS)?;
        if let Some(on_host) = self.on_host.clone() {
            let (gather, mishaps) = (*gather, mishaps.clone());
            let work = move || {
                let mut on_host = lock(&on_host);
                // SAFETY: the caller's promise.
                if contain(|| unsafe { on_host.gather(&gather, slots, &mishaps) }).is_none() {
                    on_host.lru.forget();
                    mishaps.note(Mishap::Damage);
                }
            };
            // An empty launch goes first, so that a backend which wraps the host can refuse or delay
            // this work as it would a GPU's.
            // SAFETY: the stream is alive, and there are no spans.
            unsafe { kernels.copy_spans(stream, &[]) }?;
            // SAFETY: the stream is alive, and the work doesn't unwind.
            return unsafe {
                match device.backend().graphs() {
                    Some(graphs) if graphs.capture_of(stream)?.is_some() => {
                        graphs.capture_call(stream, Box::new(work))
                    }
                    _ => device.backend().call(stream, Box::new(work)),
                }
            };
        }
        let reports = [self.tally.device_ptr(), mishaps.device_ptr()];
        let call = RowCall::new(self.shape, self.books, slots, gather, reports);
        let kernels = kernels.rows()?;
        // SAFETY: the caller's promise, and each kernel follows those before it.
        let launch = |(kernel, teams)| unsafe { kernels.launch(stream, kernel, &call, teams) };
        call.teams().into_iter().enumerate().try_for_each(launch)
    }
}
