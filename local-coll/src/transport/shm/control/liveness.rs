//! Detects a rank's death. Each rank runs a thread whose exit the kernel reports to the peers.
//!
//! A thread can give the kernel a list of *robust* futex words that hold its id. When the thread ends, for
//! any reason, the kernel marks each word and wakes one sleeper on it. This needs no process id, so it works
//! across PID namespaces, and a forked child doesn't inherit the list. The kernel does it before it tears
//! down the process's memory, which can take seconds.
//!
//! The thread itself sleeps on the word of the next rank that hasn't gone, and wakes all sleepers
//! when that one dies.

use std::{
    io, ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
        mpsc,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{Control, Protocol, futex, protocol::LEFT};
use crate::{DeviceError, Result, error::failed, transport::shm::heap::Mapping};

/// Without this bit in the word, the kernel wakes nobody.
const HAS_WAITERS: u32 = 1 << 31;

/// The kernel's `robust_list_head`, and the list's one entry.
#[repr(C)]
struct RobustList {
    first: usize,
    /// The offset from an entry to its futex word.
    word_offset: usize,
    pending: usize,
    entry: usize,
}

#[derive(Debug)]
pub(crate) struct Liveness {
    control: Control,
    is_leaving: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    /// A shared mapping, since the out-of-memory killer may free private pages before the kernel reads the
    /// list.
    _list: Mapping,
}

impl Liveness {
    /// Starts the thread, and returns once the peers can see that this rank has joined.
    pub(crate) fn start(control: &Control) -> Result<Self> {
        let rank = control.rank();
        let list = Mapping::shared(size_of::<RobustList>()).map_err(failed("map a page"))?;
        let head = list.addresses().start;
        let entry = head + std::mem::offset_of!(RobustList, entry);
        let word_offset = control.life(rank).as_ptr().expose_provenance().wrapping_sub(entry);
        // SAFETY: the page is new, and ours.
        unsafe {
            ptr::with_exposed_provenance_mut::<RobustList>(head).write(RobustList {
                first: entry,
                word_offset,
                pending: 0,
                entry: head,
            });
        }

        let (is_leaving, (started, start)) = (Arc::<AtomicBool>::default(), mpsc::channel());
        let (watched, leaving) = (control.clone(), is_leaving.clone());
        let keep = move || {
            let len = std::mem::offset_of!(RobustList, entry);
            // SAFETY: the list and its word are mapped until the thread has been joined. It replaces
            // libc's list, which is for robust mutexes, and this thread locks none.
            if unsafe { libc::syscall(libc::SYS_set_robust_list, head, len) } != 0 {
                let _ = started.send(Err(io::Error::last_os_error()));
                return;
            }
            let id = rustix::thread::gettid().as_raw_pid().cast_unsigned();
            watched.life(rank).store(id | HAS_WAITERS, Release);
            futex::wake_all(watched.life(rank));
            let _ = started.send(Ok(()));
            watch(&watched, &leaving);
        };
        let thread = thread::Builder::new().name("memlane-alive".into()).stack_size(128 << 10);
        let thread = Some(thread.spawn(keep).map_err(failed("start a thread"))?);
        let liveness = Self { control: control.clone(), is_leaving, thread, _list: list };
        let started = start.recv().map_err(|_| DeviceError::Panicked)?;
        started.map(|()| liveness).map_err(failed("register a robust futex"))
    }
}

/// The rank to watch: the next peer that hasn't gone, or this rank itself if all have.
fn next(control: &Control) -> usize {
    control.peers().find(|&peer| !control.has_gone(peer)).unwrap_or(control.rank())
}

fn watch(control: &Control, is_leaving: &AtomicBool) {
    while !is_leaving.load(Acquire) {
        let rank = next(control);
        let seen = control.life(rank).load(Acquire);
        if control.peers().any(|peer| control.has_died(peer)) {
            control.alarm();
        }
        if rank == control.rank() || !control.has_gone(rank) {
            futex::wait(control.life(rank), seen, None);
        }
    }
}

impl Drop for Liveness {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.control.is_inherited() {
            // In a forked child, the thread exists only in the parent.
            return std::mem::forget(thread);
        }
        self.control.life(self.control.rank()).store(LEFT, Release);
        self.is_leaving.store(true, Release);
        self.control.alarm();
        // The thread sleeps on a peer's word, which we can't change. A single wake could come just before it
        // sleeps, so repeat until it ends.
        loop {
            // Wake this rank's word too, so that the peer that watches it moves on to another rank.
            (0..self.control.size()).for_each(|rank| futex::wake_all(self.control.life(rank)));
            if thread.is_finished() {
                break;
            }
            thread::sleep(Duration::from_micros(50));
        }
        let _ = thread.join();
    }
}
