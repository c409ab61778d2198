//! A host stream: a thread that runs queued work in order.

use std::{
    collections::VecDeque,
    ptr,
    sync::{
        Arc, Condvar, Mutex, Weak,
        atomic::{AtomicPtr, AtomicU64, Ordering},
    },
};

use super::{Host, Point, capture::Capture, slot};
use crate::{
    Result,
    backend::{AllWork, HostFn, RawEvent},
    process::Birth,
    sync::{lock, spawn, wait_while},
};

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<QueueState>,
    /// How many pieces of work have ended. Written under `state`'s lock.
    ended: AtomicU64,
    work_arrived: Condvar,
    work_ended: Condvar,
    /// The capture that takes new work instead of this queue, if any.
    pub(super) capture: Mutex<Option<Arc<Capture>>>,
}

#[derive(Default)]
struct QueueState {
    work: VecDeque<HostFn>,
    queued: u64,
    closed: bool,
    /// A notification is a system call, so this field and the next record whether one is needed.
    worker_sleeps: bool,
    earliest_awaited: Option<u64>,
}

/// The work that some queues had been given at some moment.
#[derive(Clone)]
pub(super) enum Mark {
    One(Arc<Queue>, u64),
    Several(Arc<[Mark]>),
}

/// The queues of this process. A closed one lives until its thread has run the rest of its work.
fn queues() -> &'static Mutex<Vec<Weak<Queue>>> {
    type List = (Birth, Mutex<Vec<Weak<Queue>>>);
    static LIST: AtomicPtr<List> = AtomicPtr::new(ptr::null_mut());
    loop {
        let found = LIST.load(Ordering::Acquire);
        // SAFETY: a list is never freed.
        if let Some((birth, queues)) = unsafe { found.as_ref() }
            && !birth.is_inherited()
        {
            return queues;
        }
        // A forked child starts a new list: the old may be locked, and its queues have no threads.
        let new = Box::into_raw(Box::new((Birth::now(), Mutex::default())));
        let _ = LIST.compare_exchange(found, new, Ordering::Release, Ordering::Relaxed);
    }
}

// SAFETY: every stream is a queue on the list.
unsafe impl AllWork for Host {
    unsafe fn record_all(&self, event: RawEvent) -> Result<()> {
        let queues: Vec<_> = lock(queues()).iter().filter_map(Weak::upgrade).collect();
        let marks = queues.iter().map(Queue::mark).filter(|mark| !mark.has_passed());
        // SAFETY: the caller's promise.
        *lock(unsafe { slot(event) }) = Some(Point::Queued(Mark::Several(marks.collect())));
        Ok(())
    }
}

impl Queue {
    pub(super) fn start() -> Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let worker = queue.clone();
        spawn("memlane-stream", move || worker.run())?;
        let mut all = lock(queues());
        all.retain(|queue| queue.strong_count() > 0);
        all.push(Arc::downgrade(&queue));
        Ok(queue)
    }

    pub(super) fn push(&self, work: HostFn) {
        let mut state = lock(&self.state);
        state.work.push_back(work);
        state.queued += 1;
        let wake = std::mem::take(&mut state.worker_sleeps);
        drop(state);
        if wake {
            self.work_arrived.notify_one();
        }
    }

    pub(super) fn mark(self: &Arc<Self>) -> Mark {
        Mark::One(self.clone(), lock(&self.state).queued)
    }

    /// Lets the thread end once it has run what is queued.
    pub(super) fn close(&self) {
        lock(&self.state).closed = true;
        self.work_arrived.notify_one();
    }

    fn run(&self) {
        loop {
            let next = wait_while(&self.work_arrived, lock(&self.state), |state| {
                state.worker_sleeps = state.work.is_empty() && !state.closed;
                state.worker_sleeps
            })
            .work
            .pop_front();
            let Some(work) = next else { return };
            work();

            let mut state = lock(&self.state);
            let ended = self.ended.fetch_add(1, Ordering::Release) + 1;
            let wake = state.earliest_awaited.take_if(|count| *count <= ended).is_some();
            drop(state);
            if wake {
                self.work_ended.notify_all();
            }
        }
    }
}

impl Mark {
    pub(super) fn has_passed(&self) -> bool {
        match self {
            Self::One(queue, count) => queue.ended.load(Ordering::Acquire) >= *count,
            Self::Several(marks) => marks.iter().all(Self::has_passed),
        }
    }

    pub(super) fn wait(&self) {
        let (queue, count) = match self {
            Self::One(queue, count) => (queue, *count),
            Self::Several(marks) => return marks.iter().for_each(Self::wait),
        };
        drop(wait_while(&queue.work_ended, lock(&queue.state), |state| {
            if self.has_passed() {
                return false;
            }
            state.earliest_awaited = Some(state.earliest_awaited.unwrap_or(u64::MAX).min(count));
            true
        }));
    }
}
