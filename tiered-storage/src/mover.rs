//! Carrying out the scheduler's jobs. Nothing is decided here.
//!
//! A job owns its items' memory from the scheduler's `Start` until it is handed back through
//! `job_ended`, which is only ever called once nothing can touch that memory. Every `unsafe` block
//! below rests on this.

use std::sync::Arc;

use device_backend::{Device, Stream};

use crate::{
    Result, Tier,
    disk::{FileCopy, Memory},
    place::Place,
    scheduler::{Item, Job},
    shared::Shared,
};

/// The streams for moves between host and device.
pub(crate) struct Mover {
    /// Loads that somebody waits for, which must not queue behind prefetches.
    demand: Stream,
    up: Stream,
    /// Apart from the uploads, so that both directions of the link run at once.
    down: Stream,
}

impl Mover {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { demand: device.stream()?, up: device.stream()?, down: device.stream()? })
    }

    fn stream_for(&self, job: &Job) -> &Stream {
        match job.to {
            Tier::Device if job.urgency.is_demand() => &self.demand,
            Tier::Device => &self.up,
            _ => &self.down,
        }
    }
}

impl Shared {
    /// Returns at once, and never ends the job on this thread.
    pub(crate) fn launch(self: &Arc<Self>, job: Job) {
        let this = self.clone();
        match (job.from, job.to, job.stream.clone()) {
            (None, Tier::Host, _) => self.keeper.run(move || this.zero_on_host(job)),
            (Some(Tier::File), _, None) | (_, Tier::File, None) => self.run_on_disk(job),
            // The ring's copies stay on its own streams, or a stalled caller would hold its slots.
            (Some(Tier::File), _, Some(stream)) | (_, Tier::File, Some(stream)) => {
                stream.after(move |outcome| match outcome {
                    Ok(()) => this.run_on_disk(job),
                    Err(error) => this.end(job, Err(error.into())),
                });
            }
            (_, _, Some(stream)) => self.run_on_stream(job, &stream),
            (_, _, None) => {
                let stream = self.mover.stream_for(&job);
                self.run_on_stream(job, stream);
            }
        }
    }

    fn end(self: &Arc<Self>, job: Job, outcome: Result<Vec<FileCopy>>) {
        self.update(|scheduler| scheduler.job_ended(job, outcome));
    }

    fn zero_on_host(self: &Arc<Self>, job: Job) {
        for item in &job.items {
            if let Some(Place::Host(host)) = item.to {
                // SAFETY: the job owns the memory.
                unsafe { host.0.write_bytes(0, item.len) };
            }
        }
        self.end(job, Ok(Vec::new()));
    }

    fn run_on_stream(self: &Arc<Self>, job: Job, stream: &Stream) {
        let queued = job.items.iter().try_for_each(|item| {
            let [from, to] = [&item.from, &item.to].map(|it| it.as_ref().and_then(Place::address));
            // SAFETY: the job owns the memory, and the callback below owns the job.
            unsafe {
                match (from, to, &item.to) {
                    (Some(from), Some(to), _) => stream.copy_raw(to, from, item.len),
                    (None, _, Some(Place::Device(to))) => stream.fill_raw(*to, 0, item.len),
                    _ => unreachable!(
                        "a job on a stream has memory on both sides, or fills a device"
                    ),
                }
            }
        });
        let can_lease_early =
            queued.is_ok() && job.from == Some(Tier::Host) && job.stream.is_none();
        if can_lease_early {
            let arrival = stream.record();
            // Only noted for now: the job must be in its callback before any waker can block.
            self.lock().job_queued(&job, &arrival);
        }
        let this = self.clone();
        stream.after(move |outcome| {
            this.end(job, queued.and(outcome).map(|()| Vec::new()).map_err(Into::into));
        });
        if can_lease_early {
            self.update(|_| {});
        }
    }

    fn run_on_disk(self: &Arc<Self>, mut job: Job) {
        let (this, urgency) = (self.clone(), job.urgency.clone());
        if job.to == Tier::File {
            let items = job.items.iter().filter_map(|it| memory(it.from.as_ref()?, it)).collect();
            // SAFETY: the job owns the memory, and the callback owns the job.
            unsafe {
                self.disk.spill(items, urgency, Box::new(move |outcome| this.end(job, outcome)))
            }
        } else {
            let load = |item: &mut Item| match item.from.take()? {
                Place::File(copy) => Some((copy, memory(item.to.as_ref()?, item)?)),
                _ => None,
            };
            let items = job.items.iter_mut().filter_map(load).collect();
            let done = move |outcome: Result<()>| this.end(job, outcome.map(|()| Vec::new()));
            // SAFETY: as above.
            unsafe { self.disk.load(items, urgency, Box::new(done)) }
        }
    }
}

/// The memory side of an item on its way to or from a file.
fn memory(place: &Place, item: &Item) -> Option<Memory> {
    let len = item.len;
    match (place, &item.through) {
        (&Place::Device(device), Some(Place::Host(host))) => {
            Some(Memory::Both { host: host.0, device, len })
        }
        (&Place::Device(ptr), _) => Some(Memory::Device { ptr, len }),
        (Place::Host(host), _) => Some(Memory::Host { ptr: host.0, len }),
        (Place::File(_), _) => None,
    }
}
