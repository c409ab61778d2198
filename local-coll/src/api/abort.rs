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

    /// Makes every rank's call fail with [`Error::Aborted`](crate::Error::Aborted): the one that it waits
    /// in, or its next.
    ///
    /// The group's channels fail too, but for those within another host. It doesn't block, and does
    /// nothing once the rank has left.
    pub fn abort(&self) {
        // First, since the abort may lead another thread to drop the group.
        let network = self.network.upgrade();
        if self.host.upgrade().is_some_and(|host| host.abort()) {
            network.inspect(|network| network.abort());
        }
    }
}
