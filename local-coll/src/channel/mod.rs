//! Keyed channels.
//!
//! Each channel has a ring of its own (`ring.rs`), which its sender makes and its receiver finds
//! (`post.rs`). The two ends (`outlet.rs`, `inlet.rs`) never block, so `driver.rs` can run any
//! number of transfers on one thread, and no key waits for another. Between hosts, all keys to one
//! peer share a connection (`connection.rs`, `relay.rs`) in place of their rings.

mod connection;
mod devices;
mod driver;
mod hub;
mod inlet;
mod memory;
mod outlet;
mod port;
mod post;
mod receiver;
mod relay;
mod ring;
mod sender;
mod spec;

use std::{path::PathBuf, sync::Arc, thread, time::Duration};

use device_backend::{Completer, drop_later};
pub(crate) use hub::Channels;
pub use receiver::Receiver;
pub use sender::Sender;
pub use spec::TensorSpec;

use crate::{
    Device, Failed, Group, GroupBuilder, Rendezvous, Result, Route,
    error::{failed, require},
    join::DEFAULT_TIMEOUT,
    sync::lock,
};
use hub::Hub;
use ring::MAX_KEY;

impl Group {
    /// The sending end of the channel `key` to rank `to`. This isn't a collective, and doesn't wait.
    ///
    /// A key is any text of up to 1,024 bytes. The endpoint starts with the group's timeout, and
    /// keeps this rank's channels working after the group is dropped or a collective has failed.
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
        let (hub, to) = self.hub(key, to)?;
        Ok(Sender(hub.outlet(to, false, key, self.timeout())))
    }

    /// The receiving end of the channel `key` from rank `from`. See [`sender`](Self::sender).
    pub fn receiver(&self, key: &str, from: usize) -> Result<Receiver> {
        let (hub, from) = self.hub(key, from)?;
        Ok(Receiver { endpoint: hub.inlet(from, false, key, self.timeout()), expected: None })
    }

    fn hub(&self, key: &str, peer: usize) -> Result<(Arc<Hub>, usize)> {
        self.member.check()?;
        check_key(key)?;
        require!(peer < self.size(), "a group of {} has no rank {peer}", self.size());
        Hub::of(&self.member, peer)
    }
}

/// The settings of a channel between two processes that share no group.
///
/// Its ends meet in the background, and the first call waits for that. In errors, the sender is
/// rank 0 and the receiver rank 1. Each such channel costs as much as a group of two.
#[derive(Debug, Clone)]
#[must_use = "it does nothing until `sender` or `receiver` is called"]
pub struct Channel {
    key: String,
    /// All but the rank.
    group: GroupBuilder,
}

impl Channel {
    /// The key is any text of up to 1,024 bytes. Each user has keys of their own.
    pub fn new(key: impl Into<String>) -> Self {
        let key = key.into();
        let group = Group::builder(format!("channel/{key}"), 0, 2).single_copy(false);
        // Each call has a deadline of its own.
        Self { key, group: group.join_timeout(Duration::MAX) }
    }

    /// Meets in this directory. See [`GroupBuilder::dir`].
    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { group: self.group.dir(dir), ..self }
    }

    /// Lets the two be on different hosts. See [`GroupBuilder::rendezvous`].
    pub fn rendezvous(self, store: impl Rendezvous, device: &Device) -> Self {
        Self { group: self.group.rendezvous(store, device), ..self }
    }

    /// Takes that route wherever the two are, or fails. Both must ask for the same.
    pub fn route(self, route: Route) -> Self {
        Self { group: self.group.route(route), ..self }
    }

    /// Whether large messages may cross between the devices. See [`GroupBuilder::device_ipc`].
    pub fn device_ipc(self, enabled: bool) -> Self {
        Self { group: self.group.device_ipc(enabled), ..self }
    }

    /// The sending end, with a timeout of five minutes.
    pub fn sender(self) -> Result<Sender> {
        Ok(Sender(self.meet(0)?.outlet(1, false, &self.key, DEFAULT_TIMEOUT)))
    }

    /// The receiving end, with a timeout of five minutes.
    pub fn receiver(self) -> Result<Receiver> {
        Ok(Receiver {
            endpoint: self.meet(1)?.inlet(0, false, &self.key, DEFAULT_TIMEOUT),
            expected: None,
        })
    }

    fn meet(&self, rank: usize) -> Result<Arc<Hub>> {
        check_key(&self.key)?;
        let (builder, hub) = (self.group.clone().for_channel_as(rank), Hub::new(rank));
        let waiting = Arc::downgrade(&hub);
        let meet = move || {
            let joined = builder.join_unless(&|| waiting.strong_count() == 0);
            let Some(hub) = waiting.upgrade() else { return };
            let connect = |group| hub.connect(&lock(&hub.own_group).insert(group).member, 1 - rank);
            joined.and_then(connect).unwrap_or_else(|error| hub.refuse(error));
        };
        thread::Builder::new()
            .name("memlane-join".into())
            .spawn(meet)
            .map_err(failed("start a thread"))?;
        Ok(hub)
    }
}

fn check_key(key: &str) -> Result<()> {
    require!(key.len() <= MAX_KEY, "a key has at most {MAX_KEY} bytes, not {}", key.len());
    Ok(())
}

/// Hands a buffer back. If nobody waits for it, it isn't dropped here, since freeing device memory
/// would hold up every other key.
fn complete<R, B: Send + 'static, T>(
    completer: Completer<T, Failed<B>>,
    result: Result<R>,
    buffer: B,
    join: impl FnOnce(R, B) -> T,
) {
    match result {
        _ if completer.is_detached() => drop_later(buffer),
        Ok(value) => completer.complete(Ok(join(value, buffer))),
        Err(error) => completer.complete(Err(Failed::new(error, buffer))),
    }
}
