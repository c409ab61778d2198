//! Keyed channels.
//!
//! Each channel has a ring of its own (`ring.rs`), which its sender makes and its receiver finds
//! (`rings.rs`). The two ends (`outlet.rs`, `inlet.rs`) never block, so `driver.rs` can run any
//! number of transfers on one thread, and no key waits for another. Between hosts, all keys to one
//! peer share a connection of the network's in place of their rings.

mod devices;
mod driver;
mod inlet;
mod memory;
mod outlet;
mod overwriting;
mod port;
mod receiver;
mod ring;
mod rings;
mod sender;
mod set;

use std::{sync::Arc, time::Duration};

use device_backend::{Completer, drop_later};
pub use receiver::Receiver;
pub use sender::Sender;
pub(crate) use set::{ChannelSet, ChannelSets};

use crate::{Failed, Result, TensorSpec, error::require, message::MAX_KEY, sync::lock};

impl ChannelSet {
    pub(crate) fn sender(self: &Arc<Self>, key: &str, to: usize, timeout: Duration) -> Sender {
        Sender(self.outlet(to, false, key, timeout))
    }

    pub(crate) fn receiver(
        self: &Arc<Self>,
        key: &str,
        from: usize,
        timeout: Duration,
    ) -> Receiver {
        Receiver { endpoint: self.inlet(from, false, key, timeout), expected: None }
    }
}

pub(crate) fn check_key(key: &str) -> Result<()> {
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
