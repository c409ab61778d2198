//! The io_uring engine. One system call submits a batch and sleeps for I/O and the bell alike.

use std::{collections::VecDeque, io, sync::atomic::AtomicU64, thread, time::Duration};

use io_uring::{
    IoUring, Probe, opcode,
    squeue::{Entry, Flags},
    types::Fd,
};

use super::{Completion, Direction, Engine, Op};
use crate::file::{mailbox::Bell, pace::MAX_DEPTH};

/// The tag of the read on the bell. An operation's tag is its index in `ops`.
const BELL: usize = usize::MAX;

/// The pause between looks at a ring that can't be slept on.
const PAUSE: Duration = Duration::from_millis(1);

pub(in crate::file) struct Uring {
    ring: IoUring,
    ops: Vec<Option<Op>>,
    vacant: Vec<usize>,
    /// The tags of the entries that the kernel has not taken yet, oldest first.
    unsent: VecDeque<usize>,
    bell: Bell,
    /// Where the read on the bell lands.
    bell_count: Box<AtomicU64>,
    bell_armed: bool,
    /// Why the ring can't be entered any more, as when a seccomp filter comes after the start.
    broken: Option<i32>,
}

impl Uring {
    /// Sets up a ring and proves it with a real read, or says why that failed.
    pub(in crate::file) fn new(bell: Bell) -> Result<Self, String> {
        let entries = u32::try_from(MAX_DEPTH + 1).unwrap_or(u32::MAX);
        // Cooperative task running (Linux 5.19) saves an interrupt for each completion.
        let ring = IoUring::builder()
            .dontfork()
            .setup_coop_taskrun()
            .build(entries)
            .or_else(|_| IoUring::builder().dontfork().build(entries))
            .map_err(|error| {
                format!(
                    "io_uring_setup failed: {error}; a container's seccomp profile or the \
                     kernel.io_uring_disabled setting may forbid it"
                )
            })?;
        let mut probe = Probe::new();
        ring.submitter()
            .register_probe(&mut probe)
            .map_err(|error| format!("can't probe io_uring, which needs Linux 5.6: {error}"))?;
        if !probe.is_supported(opcode::Read::CODE) || !probe.is_supported(opcode::Write::CODE) {
            return Err("this kernel's io_uring lacks plain reads and writes".into());
        }

        let mut this = Self {
            ring,
            ops: Vec::new(),
            vacant: Vec::new(),
            unsent: VecDeque::new(),
            bell,
            bell_count: Box::default(),
            bell_armed: false,
            broken: None,
        };
        this.bell.ring();
        this.arm_bell();
        while this.bell_armed {
            this.turn(true, &mut Vec::new());
        }
        match this.broken.map(io::Error::from_raw_os_error) {
            Some(error) => Err(format!("a read through io_uring failed: {error}")),
            None => Ok(this),
        }
    }

    fn arm_bell(&mut self) {
        let entry = opcode::Read::new(Fd(self.bell.fd()), self.bell_count.as_ptr().cast(), 8);
        self.bell_armed = true;
        // SAFETY: `drop` keeps the bell and the count until `bell_armed` is false again.
        unsafe { self.queue(entry.build(), BELL) };
    }

    /// # Safety
    ///
    /// What `entry` points to must last until `end` is called with `tag`.
    unsafe fn queue(&mut self, entry: Entry, tag: usize) {
        if self.broken.is_none() {
            // SAFETY: the caller's promise.
            let pushed = unsafe { self.ring.submission().push(&entry.user_data(tag as u64)) };
            pushed.expect("the queue has room for MAX_DEPTH operations and the bell");
        }
        self.unsent.push_back(tag);
    }

    fn turn(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        if self.broken.is_none() {
            self.enter(wait);
        }
        if let Some(code) = self.broken {
            // The ring is never entered again, so the kernel will never see these entries. Those
            // that it took still complete, and must be waited for.
            if wait && self.unsent.iter().all(|&tag| tag == BELL) {
                thread::sleep(PAUSE);
            }
            while let Some(tag) = self.unsent.pop_front() {
                self.end(tag, -code, ended);
            }
        }
        loop {
            let Some(entry) = self.ring.completion().next() else { break };
            self.end(usize::try_from(entry.user_data()).unwrap_or(BELL), entry.result(), ended);
        }
    }

    fn enter(&mut self, wait: bool) {
        if let Err(error) = self.ring.submit_and_wait(wait.into()) {
            match error.raw_os_error() {
                Some(libc::EINTR) => {}
                Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => thread::sleep(PAUSE),
                code => self.broken = Some(code.unwrap_or(libc::EIO)),
            }
        }
        let taken = self.unsent.len() - self.ring.submission().len();
        self.unsent.drain(..taken);
    }

    fn end(&mut self, tag: usize, result: i32, ended: &mut Vec<Completion>) {
        if tag == BELL {
            self.bell_armed = false;
            if result < 0 && !matches!(-result, libc::EINTR | libc::EAGAIN | libc::ECANCELED) {
                self.broken.get_or_insert(-result);
            }
        } else if let Some(op) = self.ops[tag].take() {
            self.vacant.push(tag);
            let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
            ended.push((op, result));
        }
    }
}

impl Engine for Uring {
    fn push(&mut self, op: Op) {
        let call = op.call();
        let (fd, len) = (Fd(call.fd), u32::try_from(call.len).unwrap_or(u32::MAX));
        let entry = match op.direction {
            Direction::Read => opcode::Read::new(fd, call.ptr, len).offset(call.offset).build(),
            Direction::Write => opcode::Write::new(fd, call.ptr, len).offset(call.offset).build(),
        };
        // The kernel would make a buffered call's copy on this thread, and not on one of its own.
        let is_long_copy = !op.flight.file().is_direct() && !op.flight.is_tiny();
        let entry = if is_long_copy { entry.flags(Flags::ASYNC) } else { entry };
        let tag = self.vacant.pop().unwrap_or_else(|| {
            self.ops.push(None);
            self.ops.len() - 1
        });
        self.ops[tag] = Some(op);
        // SAFETY: the operation owns its file and buffer, and stays in `ops` until `end`.
        unsafe { self.queue(entry, tag) };
    }

    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        if wait && !self.bell_armed {
            self.arm_bell();
        }
        // With no operation in it, the ring has nothing to start or to report.
        if wait || self.vacant.len() < self.ops.len() {
            self.turn(wait, ended);
        }
    }
}

impl Drop for Uring {
    /// Closing a ring doesn't wait for its I/O, so this does.
    fn drop(&mut self) {
        self.bell.ring();
        while self.bell_armed || self.vacant.len() < self.ops.len() {
            self.turn(true, &mut Vec::new());
        }
    }
}
