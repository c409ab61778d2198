//! What every kind of lease holds: how it is requested, and how it ends behind its stream's work.

use std::{fmt, sync::Arc, thread, time::Duration};

use device_backend::{Completer, DevicePtr, Stream, in_host_function};

use crate::{
    Buffer, BufferId, Error, Pending, Tier,
    copy::Extent,
    runtime::Runtime,
    scheduler::{Arrival, Grant, Via},
    state::{Access, Goal},
};

/// Leases on a set of buffers, which end together.
pub(super) struct Held {
    pub(super) runtime: Arc<Runtime>,
    buffers: Vec<BufferId>,
    pub(super) extents: Vec<Extent>,
    access: Access,
    /// `None` on the host.
    stream: Option<Stream>,
    /// The uploads that were still in flight when the leases were granted.
    arrivals: Option<Arc<[Arrival]>>,
}

impl Held {
    /// Asks for leases on the device if there is a stream, and on the host otherwise.
    pub(super) fn request<'a, T: Send + 'static>(
        runtime: &Arc<Runtime>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        access: Access,
        stream: Option<&Stream>,
        wrap: fn(Self) -> T,
    ) -> Pending<T> {
        Self::request_via(runtime, buffers, access, stream, None, wrap)
    }

    pub(super) fn request_via<'a, T: Send + 'static>(
        runtime: &Arc<Runtime>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        access: Access,
        stream: Option<&Stream>,
        via: Option<Via>,
        wrap: fn(Self) -> T,
    ) -> Pending<T> {
        if let Some(Err(error)) = stream.map(|stream| runtime.check_stream(stream)) {
            return Pending::ready(Err(error));
        }
        let stream = stream.cloned();
        let goal = Goal::Lease(if stream.is_some() { Tier::Device } else { Tier::Host }, access);
        runtime.submit(
            goal,
            buffers,
            via,
            move |runtime, Grant { buffers, extents, after, arrivals, .. }| {
                let (runtime, arrivals) =
                    (runtime.clone(), (!arrivals.is_empty()).then(|| arrivals.into()));
                let held = Self { runtime, buffers, extents, access, stream, arrivals };
                if let Some(stream) = &held.stream {
                    after.iter().try_for_each(|event| stream.wait_event(event))?;
                    for outcome in held.arrivals().iter().filter_map(|it| it.queued.outcome()) {
                        stream.wait_event(&outcome?)?;
                    }
                }
                Ok(wrap(held))
            },
        )
    }

    fn arrivals(&self) -> &[Arrival] {
        self.arrivals.as_deref().unwrap_or_default()
    }

    pub(super) fn arrived(&self) -> Pending<()> {
        if let Err(error) = self.runtime.check_process() {
            return Pending::ready(Err(error));
        }
        let (pending, completer) = Pending::channel();
        complete_after(self.arrivals().to_vec(), completer);
        pending
    }

    pub(super) fn device_span(&self, index: usize) -> Option<(DevicePtr, usize)> {
        self.extents.get(index).map(|it| (it.device_ptr(), it.len))
    }

    /// The one buffer of a single lease.
    pub(super) fn only(&self) -> Extent {
        self.extents[0]
    }

    /// The same leases, each of which ends by itself.
    pub(super) fn split(mut self) -> impl Iterator<Item = Self> {
        let buffers = std::mem::take(&mut self.buffers).into_iter().enumerate();
        buffers.map(move |(index, id)| Self {
            runtime: self.runtime.clone(),
            buffers: vec![id],
            extents: vec![self.extents[index]],
            access: self.access,
            stream: self.stream.clone(),
            arrivals: self.arrivals.clone(),
        })
    }

    pub(super) fn order_on(&self, other: &Stream) -> device_backend::Result<()> {
        match &self.stream {
            Some(stream) if stream.id() != other.id() => other.wait_event(&stream.record()),
            _ => Ok(()),
        }
    }
}

/// Completes once all the uploads have ended, or as soon as it finds one that has failed.
fn complete_after(mut arrivals: Vec<Arrival>, completer: Completer<(), Error>) {
    while let Some(last) = arrivals.last().cloned() {
        match last.ended.outcome() {
            None => return last.ended.when_open(move |_| complete_after(arrivals, completer)),
            Some(Ok(())) => drop(arrivals.pop()),
            Some(failed) => return completer.complete(failed),
        }
    }
    completer.complete(Ok(()));
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.runtime.leak_if_inherited() {
            return std::mem::forget(self.stream.take());
        }
        if self.buffers.is_empty() {
            return;
        }
        let (buffers, access) = (std::mem::take(&mut self.buffers), self.access);
        match self.stream.take() {
            None => self.runtime.update(|it| it.leases_ended(&buffers, Tier::Host, access, true)),
            Some(stream) if in_host_function() => {
                let runtime = self.runtime.clone();
                self.runtime.worker.run(move || end_on_stream(&runtime, buffers, access, &stream));
            }
            Some(stream) => end_on_stream(&self.runtime, buffers, access, &stream),
        }
    }
}

/// Ends device leases behind the work that is queued on their stream.
pub(crate) fn end_on_stream(
    runtime: &Arc<Runtime>,
    buffers: Vec<BufferId>,
    access: Access,
    stream: &Stream,
) {
    if stream.is_capturing() {
        return end_after_capture(runtime.clone(), buffers, access, stream.clone());
    }
    let fence = stream.record();
    if fence.is_done() {
        let ok = fence.wait().is_ok();
        return runtime.update(|it| it.leases_ended(&buffers, Tier::Device, access, ok));
    }
    // The scheduler doesn't run yet: it could call a waker that blocks before the callback is
    // queued.
    runtime.lock().leases_dropped(&buffers, Tier::Device, access, Some(&fence));
    let later = runtime.clone();
    stream.after(move |_| {
        let ok = fence.wait().is_ok();
        later.update(|scheduler| scheduler.leases_passed(&buffers, access, &fence, ok));
    });
    runtime.update(|_| {});
}

/// Ends leases that were dropped while their stream was capturing. An event that is recorded in a
/// capture doesn't cover earlier work, and the driver doesn't report a capture's end, so a thread
/// polls for it.
#[cold]
fn end_after_capture(runtime: Arc<Runtime>, ids: Vec<BufferId>, access: Access, stream: Stream) {
    let kept = runtime.clone();
    let end = move || {
        while stream.is_capturing() {
            thread::sleep(Duration::from_millis(1));
        }
        end_on_stream(&runtime, ids, access, &stream);
    };
    if let Err(error) = thread::Builder::new().name("memlane-lease".into()).spawn(end) {
        // Earlier work may still use the memory.
        std::mem::forget(kept);
        tracing::warn!(%error, "a lease that was dropped during a capture is leaked");
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.buffers).finish()
    }
}
