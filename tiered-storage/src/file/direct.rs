//! Jobs that the device carries out itself, between its memory and a file.
//!
//! The backend's calls block, so a few threads make them. A job that fails here for any reason is
//! run again through the ring, which either succeeds or gives the proper error.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread, vec,
};

use device_backend::{Device, DevicePtr, Error};

use super::{
    data_file::DataFile,
    engine::Direction,
    job::JobId,
    urgency::{Urgency, UrgencyQueue},
};
use crate::{
    fallback::{FallbackKind, Fallbacks},
    lock,
};

const WORKERS: usize = 16;

/// One read or write.
pub(super) struct Task {
    direction: Direction,
    file: Arc<DataFile>,
    offset: u64,
    ptr: DevicePtr,
    len: usize,
}

impl Task {
    /// # Safety
    ///
    /// The range must be device memory that is the task's to use until its job is reported.
    pub(super) unsafe fn new(
        direction: Direction,
        file: Arc<DataFile>,
        offset: u64,
        ptr: DevicePtr,
        len: usize,
    ) -> Self {
        Self { direction, file, offset, ptr, len }
    }

    fn run(&self) -> Result<(), Error> {
        let cut_short = || Error::Invalid(format!("{} moved no bytes", self.file.path().display()));
        let (file, mut done) = (self.file.for_device().ok_or_else(cut_short)?, 0);
        while done < self.len {
            let (ptr, len, offset) =
                (self.ptr.add(done), self.len - done, self.offset + done as u64);
            // SAFETY: the promise made to `new`.
            let moved = unsafe {
                match self.direction {
                    Direction::Read => file.read_raw(ptr, len, offset),
                    Direction::Write => file.write_raw(ptr, len, offset),
                }
            };
            done += Some(moved?).filter(|&moved| moved > 0).ok_or_else(cut_short)?;
        }
        Ok(())
    }
}

/// Whether the device is to do file I/O itself, which a refusal turns off for good.
#[derive(Debug)]
pub(crate) struct DirectSwitch {
    is_on: AtomicBool,
    device: Device,
    fallbacks: Arc<Fallbacks>,
}

impl DirectSwitch {
    pub(super) fn new(is_on: bool, device: &Device, fallbacks: &Arc<Fallbacks>) -> Arc<Self> {
        Arc::new(Self { is_on: is_on.into(), device: device.clone(), fallbacks: fallbacks.clone() })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Opens a file for the device. This takes the driver lock, so the reactor mustn't call it.
    pub(super) fn offer(&self, file: &DataFile) {
        if self.is_on()
            && let Err(error) = file.open_for(&self.device)
        {
            self.note(&error, true);
        }
    }

    fn note(&self, error: &Error, for_good: bool) {
        self.is_on.fetch_and(!for_good, Relaxed);
        self.fallbacks.note(FallbackKind::Ring, error.to_string());
    }
}

/// The threads end when this is dropped, which must be after every job has been reported.
pub(super) struct Workers(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    queued: Condvar,
    switch: Arc<DirectSwitch>,
    /// Hears of each job, once none of its tasks runs, and of whether they all succeeded.
    report: Box<dyn Fn(JobId, Urgency, bool) + Send + Sync>,
}

#[derive(Default)]
struct Queue {
    jobs: BTreeMap<JobId, Progress>,
    waiting: UrgencyQueue<JobId>,
    closed: bool,
}

struct Progress {
    tasks: vec::IntoIter<Task>,
    running: usize,
    has_failed: bool,
    urgency: Urgency,
}

impl Workers {
    pub(super) fn start(
        switch: &Arc<DirectSwitch>,
        report: impl Fn(JobId, Urgency, bool) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (switch, report) = (Arc::clone(switch), Box::new(report));
        let this = Self(Arc::new(Shared {
            queue: Mutex::default(),
            queued: Condvar::new(),
            switch,
            report,
        }));
        for _ in 0..if this.is_on() { WORKERS } else { 0 } {
            let shared = Arc::clone(&this.0);
            thread::Builder::new().name("memlane-direct".into()).spawn(move || shared.work())?;
        }
        Ok(this)
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.switch.is_on()
    }

    /// There must be at least one task.
    pub(super) fn push(&self, id: JobId, tasks: Vec<Task>, urgency: Urgency) {
        let mut queue = lock(&self.0.queue);
        queue.waiting.push(id, urgency.clone());
        queue.jobs.insert(
            id,
            Progress { tasks: tasks.into_iter(), running: 0, has_failed: false, urgency },
        );
        self.0.queued.notify_all();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        lock(&self.0.queue).closed = true;
        self.0.queued.notify_all();
    }
}

impl Shared {
    fn work(&self) {
        while let Some((id, task)) = self.next() {
            let outcome =
                device_backend::process::contain(|| task.run()).unwrap_or(Err(Error::Panicked));
            if let Err(error) = &outcome {
                self.switch.note(error, matches!(error, Error::Unsupported { .. }));
            }
            let mut queue = lock(&self.queue);
            let Some(job) = queue.jobs.get_mut(&id) else { continue };
            job.running -= 1;
            if outcome.is_err() {
                (job.has_failed, job.tasks) = (true, vec::IntoIter::default());
            }
            if job.running == 0
                && job.tasks.len() == 0
                && let Some(job) = queue.jobs.remove(&id)
            {
                drop(queue);
                (self.report)(id, job.urgency, !job.has_failed);
            }
        }
    }

    fn next(&self) -> Option<(JobId, Task)> {
        let mut queue = lock(&self.queue);
        loop {
            match queue.waiting.front() {
                Some(id) => {
                    if let Some(job) = queue.jobs.get_mut(&id)
                        && let Some(task) = job.tasks.next()
                    {
                        job.running += 1;
                        return Some((id, task));
                    }
                    queue.waiting.pop();
                }
                None if queue.closed => return None,
                None => queue = self.queued.wait(queue).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }
}
