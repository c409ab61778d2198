//! A table's row cache, on the raw addresses of tensors that Python's side keeps.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use device_backend::{DevicePtr, RawStream, Stream};
use pyo3::{
    prelude::*,
    types::{PyCFunction, PyDict, PyTuple},
};
use tiered_storage::{Gather, IndexType, RowReplay};

use crate::{
    buffer::Buffer,
    device::Place,
    error::{Result, invalid},
    lock,
    process::Local,
    wait, warnings,
};

/// Gathers rows of a buffer to the device, and keeps the most recently used in slots.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct RowCache(Local<Inner>);

/// It doesn't hold Python's store, whose drop could block.
struct Inner {
    cache: tiered_storage::RowCache,
    place: Place,
    /// The stream for calls on the CPU. They run one at a time, so that a bad index fails the call that
    /// passed it.
    stream: Option<Mutex<Stream>>,
    /// The replays between `before_replay` and `after_replay`, each with its stream's handle.
    replays: Mutex<Vec<(usize, RowReplay)>>,
}

#[pymethods]
impl RowCache {
    /// It waits while the buffer is brought to the host.
    #[new]
    fn new(py: Python<'_>, buffer: &Buffer, row_len: usize, slots: usize) -> Result<Self> {
        let (table, shared) = buffer.inner.get()?;
        let (table, store, place) = (table.clone(), shared.store.clone(), shared.place.clone());
        let cache = wait::run(py, move || Ok(store.row_cache(&table, row_len, slots)?))?;
        let stream = place.device.is_host().then(|| Mutex::new(shared.stream.clone()));
        Ok(Self(Local::new(Inner { cache, place, stream, replays: Mutex::default() })))
    }

    /// The bytes of the device budget that such a cache takes.
    #[staticmethod]
    fn room(rows: usize, row_len: usize, slots: usize) -> Result<u64> {
        Ok(tiered_storage::RowCache::room(rows, row_len, slots)?)
    }

    /// Copies row `indices[i]` to row `i` of `out`, on the stream with that handle. On the CPU it
    /// returns when that is done. On a GPU, an index out of range raises in a later call.
    #[pyo3(signature = (
        indices, count, index_size, out, stream, skip_negative = false, is_captured = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's")]
    fn gather(
        &self,
        py: Python<'_>,
        indices: u64,
        count: usize,
        index_size: usize,
        out: u64,
        stream: Option<usize>,
        skip_negative: bool,
        is_captured: bool,
    ) -> Result<()> {
        let Inner { cache, place, stream: on_cpu, .. } = self.0.get()?;
        let index_type = match index_size {
            4 => IndexType::I32,
            8 => IndexType::I64,
            _ => return Err(invalid(format!("an index has 4 or 8 bytes, not {index_size}"))),
        };
        let gather = Gather::new(DevicePtr::new(indices), index_type, count, DevicePtr::new(out))
            .skip_negative(skip_negative);
        match (stream, on_cpu) {
            (Some(handle), None) if is_captured => {
                // The stream isn't adopted, since that would ask the driver about it.
                // SAFETY: Python's side vouches for the handle and the tensors, and brackets replays.
                Ok(py.detach(|| unsafe { cache.gather_captured(&gather, RawStream(handle)) })?)
            }
            (Some(handle), _) => {
                let stream = place.stream(handle)?;
                // SAFETY: Python's side keeps the tensors until the stream has passed.
                Ok(py.detach(|| unsafe { cache.gather_raw(&gather, &stream) })?)
            }
            (None, Some(stream)) if !is_captured => {
                // Ctrl-C must not end the wait, as the caller would free the tensors.
                py.detach(|| {
                    let stream = lock(stream);
                    // SAFETY: Python's side keeps the tensors until this returns.
                    let queued = unsafe { cache.gather_raw(&gather, &stream) };
                    let ended = stream.synchronize().map_err(Into::into);
                    queued.and(ended).and_then(|()| cache.check())
                })?;
                Ok(warnings::deliver(py)?)
            }
            (None, Some(_)) => Err(invalid("the CPU has no graphs to capture a gather in")),
            (None, None) => Err(invalid("a gather on a GPU needs a stream")),
        }
    }

    /// Returns a function that waits, for up to ten seconds, until this cache has been dropped and its
    /// memory freed.
    fn ended<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyCFunction>> {
        let ended = Mutex::new(self.0.get()?.cache.ended());
        let wait = move |args: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| {
            args.py().detach(|| lock(&ended).wait_timeout(Duration::from_secs(10)))
        };
        Ok(PyCFunction::new_closure(py, None, None, wait)?)
    }

    /// Raises for a call or a replay that has gone wrong. It doesn't wait.
    fn check(&self) -> Result<()> {
        Ok(self.0.get()?.cache.check()?)
    }

    /// As `check`, once the queued calls and replays have ended.
    fn wait(&self, py: Python<'_>) -> Result<()> {
        wait::wait(py, self.0.get()?.cache.idle())?;
        self.check()
    }

    /// Orders the stream behind the cache's work. `after_replay` must follow the graph's launch.
    fn before_replay(&self, py: Python<'_>, stream: usize) -> Result<()> {
        let Inner { cache, place, replays, .. } = self.0.get()?;
        let on = place.stream(stream)?;
        let replay = py.detach(|| cache.replay(&on))?;
        lock(replays).push((stream, replay));
        Ok(())
    }

    /// Orders later calls, and the freeing of the cache's memory, after the work on the stream.
    fn after_replay(&self, py: Python<'_>, stream: usize) -> Result<()> {
        let mut replays = lock(&self.0.get()?.replays);
        let open = replays.iter().rposition(|it| it.0 == stream);
        let replay =
            replays.remove(open.ok_or_else(|| invalid("no replay has begun on that stream"))?);
        drop(replays);
        py.detach(|| drop(replay));
        Ok(())
    }

    /// Returns the counters of the finished calls and replays. They count distinct rows, and bytes as
    /// stored.
    fn stats(&self) -> Result<BTreeMap<&'static str, u64>> {
        let it = self.0.get()?.cache.stats();
        Ok(BTreeMap::from([
            ("calls", it.calls),
            ("hits", it.hits),
            ("misses", it.misses),
            ("bytes", it.bytes),
            ("last_hits", it.last_hits),
            ("last_misses", it.last_misses),
            ("last_bytes", it.last_bytes),
        ]))
    }
}
