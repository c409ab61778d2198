//! A rank in its whole group: what the caller's thread and the worker's share.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use crate::{
    Route, Stats,
    channel::ChannelSets,
    kernels,
    settings::Settings,
    transport::{
        network::NetworkGroup,
        shm::{HostMember, control::Protocol},
    },
};

#[derive(Debug)]
pub(crate) struct Member {
    /// This rank among the ranks of its host. For a group on the network, those form a group of their
    /// own.
    pub(crate) host: Arc<HostMember>,
    pub(crate) network: OnceLock<Arc<NetworkGroup>>,
    pub(crate) channels: ChannelSets,
    pub(crate) settings: Settings,
}

impl Member {
    /// The rank and the size, in the whole group.
    pub(crate) fn place(&self) -> (usize, usize) {
        self.network
            .get()
            .map_or((self.host.rank, self.host.control.size()), |it| (it.rank, it.size))
    }

    /// An id that all ranks of the group share, and that no other group has.
    pub(crate) fn id(&self) -> u128 {
        self.network.get().map_or(self.host.control.id(), |network| network.token)
    }

    /// Whether a rank is known to have failed or gone.
    pub(crate) fn is_troubled(&self) -> bool {
        self.network.get().map_or(self.host.control.trouble().is_some(), |it| it.check().is_err())
    }

    pub(crate) fn stats(&self) -> Stats {
        let counters = &self.host.counters;
        Stats {
            route: self.network.get().map_or(Route::SharedMemory, |_| Route::Network),
            calls: counters.calls.get(),
            direct_calls: counters.direct_calls.get(),
            single_copy_calls: counters.single_copy_calls.get(),
            threaded_calls: counters.threaded_calls.get(),
            threads: counters.threads.get().copied().unwrap_or(1),
            ipc_messages: counters.ipc_messages.load(Relaxed),
            device_calls: counters.device_calls.get(),
            buffer_bytes: self.host.heap.bytes(),
            instruction_set: kernels::instruction_set(),
            fallbacks: counters.fallbacks.list(),
        }
    }
}
