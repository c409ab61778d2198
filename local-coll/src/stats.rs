//! What a rank has done, and by which route.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::Route;

/// One rank's figures since it joined.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Stats {
    /// The route that the collectives take.
    pub route: Route,
    /// The collectives that succeeded.
    pub calls: u64,
    /// The calls that skipped staging because their data lay in group buffers.
    pub direct_calls: u64,
    /// The calls that skipped staging by reading the peers' private memory.
    pub single_copy_calls: u64,
    /// Why the peers' private memory isn't read, if it isn't. Such calls are staged.
    pub no_single_copy: Option<String>,
    /// The messages that this rank's channels sent or received from device to device, through IPC.
    pub ipc_messages: u64,
    /// Why large messages between devices go through host memory instead, if they do.
    pub no_ipc_messages: Option<String>,
    /// The collectives that moved or reduced device memory.
    pub device_calls: u64,
    /// Why those go through shared host memory, if they do. It is known after the first.
    pub no_device_ipc: Option<String>,
    /// Why those reduce on the CPU, if they do. It is known after the first that does.
    pub no_device_reduce: Option<String>,
    /// The bytes in this rank's group buffers now.
    pub buffer_bytes: u64,
    /// What reductions run on: `avx512`, `avx2` or `portable`.
    pub instruction_set: &'static str,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub(crate) calls: Counter,
    pub(crate) direct_calls: Counter,
    pub(crate) single_copy_calls: Counter,
    pub(crate) no_single_copy: OnceLock<String>,
    pub(crate) device_calls: Counter,
    pub(crate) no_device_ipc: OnceLock<String>,
    pub(crate) no_device_reduce: OnceLock<String>,
    pub(crate) ipc_messages: AtomicU64,
    pub(crate) no_ipc_messages: OnceLock<String>,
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
