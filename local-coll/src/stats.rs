//! What a rank has done, and by which route.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use device_backend::Fallbacks;

use crate::{Fallback, Route};

/// One rank's counters since it joined the group.
#[derive(Debug, Clone)]
pub struct Stats {
    pub(crate) route: Route,
    pub(crate) calls: u64,
    pub(crate) direct_calls: u64,
    pub(crate) single_copy_calls: u64,
    pub(crate) threaded_calls: u64,
    pub(crate) threads: usize,
    pub(crate) ipc_messages: u64,
    pub(crate) device_calls: u64,
    pub(crate) buffer_bytes: u64,
    pub(crate) instruction_set: &'static str,
    pub(crate) fallbacks: Vec<Fallback>,
}

impl Stats {
    /// The route that the collectives take.
    pub fn route(&self) -> Route {
        self.route
    }

    /// The collectives that succeeded.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// The calls that skipped staging because their data lay in group buffers.
    pub fn direct_calls(&self) -> u64 {
        self.direct_calls
    }

    /// The calls that skipped staging by reading the peers' private memory.
    pub fn single_copy_calls(&self) -> u64 {
        self.single_copy_calls
    }

    /// The calls that this rank spread over several threads.
    pub fn threaded_calls(&self) -> u64 {
        self.threaded_calls
    }

    /// The most threads that one call of this rank uses, including the calling thread.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The messages that this rank's channels sent or received from device to device, through IPC.
    pub fn ipc_messages(&self) -> u64 {
        self.ipc_messages
    }

    /// The collectives that moved or reduced device memory.
    pub fn device_calls(&self) -> u64 {
        self.device_calls
    }

    /// The bytes in this rank's group buffers now.
    pub fn buffer_bytes(&self) -> u64 {
        self.buffer_bytes
    }

    /// The instruction set that reductions use: `avx512`, `avx2` or `portable`.
    pub fn instruction_set(&self) -> &'static str {
        self.instruction_set
    }

    /// The slower paths that this rank has had to take, each with its reason. A fallback for device
    /// memory appears only after the first call or message that needed it.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) calls: Counter,
    pub(crate) direct_calls: Counter,
    pub(crate) single_copy_calls: Counter,
    pub(crate) threaded_calls: Counter,
    pub(crate) threads: OnceLock<usize>,
    pub(crate) device_calls: Counter,
    pub(crate) ipc_messages: AtomicU64,
    pub(crate) fallbacks: Fallbacks,
}

/// A count that one thread at a time adds to, so that it needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add_one(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
