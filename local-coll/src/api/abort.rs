//! Ending a group from another thread.

use std::sync::{Arc, Weak};

use crate::{
    member::Member,
    transport::{network::NetworkGroup, shm::HostMember},
};

/// Ends a group from any thread. See [`Group::abort_handle`](crate::Group::abort_handle).
#[derive(Debug, Clone)]
pub struct AbortHandle {
    host: Weak<HostMember>,
    network: Weak<NetworkGroup>,
}

impl AbortHandle {
    pub(super) fn new(member: &Member) -> Self {
        let network = member.network.get().map(Arc::downgrade).unwrap_or_default();
        Self { host: Arc::downgrade(&member.host), network }
    }

    /// Makes the current or next call of every rank fail with
    /// [`Error::Aborted`](crate::Error::Aborted).
    ///
    /// The group's channels fail too, except those between two ranks of another host. This method
    /// doesn't block, and does nothing once this rank has left the group.
    pub fn abort(&self) {
        // Upgrade this first, since the abort may make another thread drop the group.
        let network = self.network.upgrade();
        if self.host.upgrade().is_some_and(|host| host.abort()) {
            network.inspect(|network| network.abort());
        }
    }
}
