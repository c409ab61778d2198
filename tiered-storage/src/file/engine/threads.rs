//! The engine for where io_uring is refused: a pool of threads that make blocking calls.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::{self, JoinHandle},
};

use device_backend::Device;

use super::{Completion, Direction, Engine, Op};
use crate::{file::mailbox::Bell, lock};

/// The depth that the disk sees.
const WORKERS: usize = 16;

pub(super) struct Threads {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    queue: Mutex<Queue>,
    queued: Condvar,
    ended: Mutex<Vec<Completion>>,
    bell: Bell,
}

#[derive(Default)]
struct Queue {
    ops: VecDeque<Op>,
    closed: bool,
}

impl Threads {
    pub(super) fn new(near: &Device, bell: &Bell) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            queued: Condvar::new(),
            ended: Mutex::default(),
            bell: bell.clone(),
        });
        let mut this = Self { shared, workers: Vec::new() };
        for _ in 0..WORKERS {
            let (shared, near) = (Arc::clone(&this.shared), near.clone());
            let builder = thread::Builder::new().name("memlane-io".into());
            this.workers.push(builder.spawn(move || {
                near.keep_thread_near();
                shared.work();
            })?);
        }
        Ok(this)
    }
}

impl Shared {
    fn work(&self) {
        while let Some(op) = self.next() {
            let result = perform(&op);
            let mut ended = lock(&self.ended);
            ended.push((op, result));
            let first = ended.len() == 1;
            drop(ended);
            if first {
                self.bell.ring();
            }
        }
    }

    fn next(&self) -> Option<Op> {
        self.queued
            .wait_while(lock(&self.queue), |queue| queue.ops.is_empty() && !queue.closed)
            .unwrap_or_else(PoisonError::into_inner)
            .ops
            .pop_front()
    }
}

fn perform(op: &Op) -> io::Result<usize> {
    let call = op.call();
    let offset = call.offset.cast_signed();
    // SAFETY: `op` keeps the file open, and the range is its own to use (`Op::call`).
    let count = unsafe {
        match op.direction {
            Direction::Read => libc::pread(call.fd, call.ptr.cast(), call.len, offset),
            Direction::Write => libc::pwrite(call.fd, call.ptr.cast(), call.len, offset),
        }
    };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

impl Engine for Threads {
    fn push(&mut self, op: Op) {
        lock(&self.shared.queue).ops.push_back(op);
        self.shared.queued.notify_one();
    }

    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        if wait && lock(&self.shared.ended).is_empty() {
            self.shared.bell.wait();
        }
        ended.append(&mut lock(&self.shared.ended));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        lock(&self.shared.queue).closed = true;
        self.shared.queued.notify_all();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}
