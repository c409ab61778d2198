//! How other threads reach the reactor, with a system call only when it sleeps.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsRawFd, FromRawFd, RawFd},
    sync::{Arc, Mutex},
};

use crate::lock;

/// An eventfd, because an engine can wait for one together with its I/O.
#[derive(Debug, Clone)]
pub(super) struct Bell(Arc<File>);

impl Bell {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is open and has no other owner.
        Ok(Self(Arc::new(unsafe { File::from_raw_fd(fd) })))
    }

    pub(super) fn ring(&self) {
        // Only an overflow of the 64-bit count could fail this.
        let _ = (&*self.0).write_all(&1u64.to_ne_bytes());
    }

    /// Sleeps until the bell has rung since the last wait. May return early.
    pub(super) fn wait(&self) {
        let _ = (&*self.0).read(&mut [0; 8]);
    }

    pub(super) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A queue with many senders and one receiver.
pub(super) struct Mailbox<T> {
    state: Mutex<State<T>>,
    bell: Bell,
}

struct State<T> {
    messages: Vec<T>,
    /// `None` while the receiver is awake, or has been woken.
    sleep: Option<Sleep>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sleep {
    /// Only a message will end it.
    Long,
    /// Something else will end it soon.
    Short,
}

impl<T> Mailbox<T> {
    pub(super) fn new(bell: Bell) -> Self {
        Self { state: Mutex::new(State { messages: Vec::new(), sleep: None }), bell }
    }

    pub(super) fn post(&self, message: T) {
        self.post_patiently(message, false);
    }

    /// A message that `can_wait` doesn't end a [short](Sleep::Short) sleep.
    pub(super) fn post_patiently(&self, message: T, can_wait: bool) {
        let mut state = lock(&self.state);
        state.messages.push(message);
        let woken = state.sleep.take_if(|sleep| !can_wait || *sleep == Sleep::Long);
        drop(state);
        if woken.is_some() {
            self.bell.ring();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.state).messages.is_empty()
    }

    /// Moves every message to the end of `into`.
    pub(super) fn take(&self, into: &mut Vec<T>) {
        let mut state = lock(&self.state);
        state.sleep = None;
        into.append(&mut state.messages);
    }

    /// Whether the receiver may sleep. If so, the next message that can't wait rings the bell.
    pub(super) fn may_sleep(&self, sleep: Sleep) -> bool {
        let mut state = lock(&self.state);
        state.sleep = state.messages.is_empty().then_some(sleep);
        state.sleep.is_some()
    }
}
