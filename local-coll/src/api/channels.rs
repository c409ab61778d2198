//! The ways to get a channel's ends.

use std::{path::PathBuf, sync::Arc, thread, time::Duration};

use super::{Group, GroupBuilder};
use crate::{
    DEFAULT_TIMEOUT, Device, Receiver, Rendezvous, Result, Route, Sender,
    channel::{ChannelSet, check_key},
    error::{failed, require},
    sync::lock,
};

impl Group {
    /// Returns the sending end of the channel `key` to rank `to`. This isn't a collective, and doesn't
    /// block.
    ///
    /// A key is any string of up to 1,024 bytes. The sender starts with the group's timeout. While it
    /// lives, this rank's channels keep working, even after the group is dropped or a collective has
    /// failed.
    ///
    /// ```
    /// # use local_coll::{DType, Group, TensorSpec};
    /// # let group = Group::builder(format!("keys-{}", std::process::id()), 0, 1).join()?;
    /// # let (next, previous) = (0, 0);
    /// let spec = TensorSpec::new(DType::F32, &[2, 3])?;
    /// group.sender("hidden", next)?.send(&spec, &[1.0f32; 6])?;
    ///
    /// // On that rank:
    /// let (found, data) = group.receiver("hidden", previous)?.recv::<f32>()?;
    /// assert_eq!((found, data.len()), (spec, 6));
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn sender(&self, key: &str, to: usize) -> Result<Sender> {
        let (channels, to) = self.channels(key, to)?;
        Ok(channels.sender(key, to, self.timeout()))
    }

    /// Returns the receiving end of the channel `key` from rank `from`. See [`sender`](Self::sender).
    pub fn receiver(&self, key: &str, from: usize) -> Result<Receiver> {
        let (channels, from) = self.channels(key, from)?;
        Ok(channels.receiver(key, from, self.timeout()))
    }

    fn channels(&self, key: &str, peer: usize) -> Result<(Arc<ChannelSet>, usize)> {
        self.member.host.check()?;
        check_key(key)?;
        require!(peer < self.size(), "a group of {} has no rank {peer}", self.size());
        self.member.channels.reaching(peer, self.member.network.get())
    }
}

/// The settings of a channel between two processes that share no group.
///
/// The two ends connect in the background, and the first send or receive waits for that. In errors, the
/// sender is rank 0 and the receiver is rank 1. Each such channel uses as many resources as a group of
/// two ranks.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until `sender` or `receiver` is called"]
pub struct Channel {
    key: String,
    /// The settings for joining. The rank is set when an end is made.
    group: GroupBuilder,
}

impl Channel {
    /// Starts the settings for the channel `key`, which is any string of up to 1,024 bytes. The keys of
    /// different Unix users never clash.
    pub fn new(key: impl Into<String>) -> Self {
        let key = key.into();
        let group = Group::builder(format!("channel/{key}"), 0, 2).single_copy(false);
        // Each call has a deadline of its own.
        Self { key, group: group.join_timeout(Duration::MAX) }
    }

    /// Makes the two processes meet in `dir`. See [`GroupBuilder::dir`].
    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { group: self.group.dir(dir), ..self }
    }

    /// Allows the two processes to be on different hosts. See [`GroupBuilder::rendezvous`].
    pub fn rendezvous(self, store: impl Rendezvous, device: &Device) -> Self {
        Self { group: self.group.rendezvous(store, device), ..self }
    }

    /// Forces `route`, wherever the two processes are. The channel fails if it can't be used. Both must
    /// ask for the same route.
    pub fn route(self, route: Route) -> Self {
        Self { group: self.group.route(route), ..self }
    }

    /// Whether large messages may be copied directly between the devices. See
    /// [`GroupBuilder::device_ipc`].
    pub fn device_ipc(self, enabled: bool) -> Self {
        Self { group: self.group.device_ipc(enabled), ..self }
    }

    /// The sending end, with a timeout of five minutes.
    pub fn sender(self) -> Result<Sender> {
        Ok(self.meet(0)?.sender(&self.key, 1, DEFAULT_TIMEOUT))
    }

    /// The receiving end, with a timeout of five minutes.
    pub fn receiver(self) -> Result<Receiver> {
        Ok(self.meet(1)?.receiver(&self.key, 0, DEFAULT_TIMEOUT))
    }

    fn meet(&self, rank: usize) -> Result<Arc<ChannelSet>> {
        check_key(&self.key)?;
        let (builder, channels) = (self.group.clone().for_channel_as(rank), ChannelSet::new(rank));
        let waiting = Arc::downgrade(&channels);
        let meet = move || {
            let joined = builder.join_unless(&|| waiting.strong_count() == 0);
            let Some(channels) = waiting.upgrade() else { return };
            let connect = |group: Group| {
                let member = group.member.clone();
                *lock(&channels.own_group) = Some(Box::new(group));
                member.channels.connect(&channels, 1 - rank, member.network.get())
            };
            joined.and_then(connect).unwrap_or_else(|error| channels.refuse(error));
        };
        thread::Builder::new()
            .name("memlane-join".into())
            .spawn(meet)
            .map_err(failed("start a thread"))?;
        Ok(channels)
    }
}
