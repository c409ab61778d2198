//! A host stream: a thread that runs queued work in order.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    Result,
    backend::HostFn,
    sync::{lock, spawn, wait_while},
};

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    /// How many pieces of work have ended. Written under `state`'s lock.
    ended: AtomicU64,
    work_arrived: Condvar,
    work_ended: Condvar,
}

#[derive(Default)]
struct State {
    work: VecDeque<HostFn>,
    queued: u64,
    closed: bool,
    /// A notification is a system call, so these two say when one is needed.
    worker_sleeps: bool,
    earliest_awaited: Option<u64>,
}

/// The work that a queue had been given at some moment.
#[derive(Clone)]
pub(super) struct Mark {
    queue: Arc<Queue>,
    count: u64,
}

impl Queue {
    pub(super) fn start() -> Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let worker = queue.clone();
        spawn("memlane-stream", move || worker.run())?;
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
        Mark { queue: self.clone(), count: lock(&self.state).queued }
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
        self.queue.ended.load(Ordering::Acquire) >= self.count
    }

    pub(super) fn wait(&self) {
        drop(wait_while(&self.queue.work_ended, lock(&self.queue.state), |state| {
            if self.has_passed() {
                return false;
            }
            state.earliest_awaited =
                Some(state.earliest_awaited.unwrap_or(u64::MAX).min(self.count));
            true
        }));
    }
}
