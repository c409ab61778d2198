//! The handle that sends.

use std::{fmt, time::Duration};

use super::{
    Receiver, TensorSpec, check_key, complete,
    memory::{OnDevice, Slice},
    outlet::{Outlet, Sending},
    port::Endpoint,
};
use crate::{DeviceBuffer, Failed, Pending, Pod, Result, Stream};

/// The sending end of a channel. Clones share it, and their messages go in the order of the calls.
///
/// A send completes once its data has been copied out of the caller's memory. The message then arrives
/// even if this process exits. A channel buffers at least 64 messages with 500 KiB in total, and a send
/// blocks when the channel is full.
///
/// A failure in the middle of a message ends the channel. After any other failure the channel remains
/// usable. Between hosts, [the guarantees are weaker](crate::GroupBuilder::rendezvous).
#[derive(Clone)]
pub struct Sender(pub(super) Endpoint<Outlet>);

impl Sender {
    /// Sends `data`, whose length in bytes must be that of `spec`. If `T` is a numeric type other than
    /// `u8`, it must be the element type of `spec`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `data` doesn't match `spec`,
    /// [`Error::Timeout`](crate::Error::Timeout) if the channel stays full, and
    /// [`Error::Died`](crate::Error::Died) or [`Error::Left`](crate::Error::Left) if the receiver's
    /// rank has died or left.
    pub fn send<T: Pod>(&self, spec: &TensorSpec, data: &[T]) -> Result<()> {
        let memory = Slice::new(data);
        memory.check(spec)?;
        self.0.run(Sending { spec, memory }, self.0.timeout).1
    }

    /// [`send`](Self::send), without blocking. The handle gives `data` back.
    pub fn send_async<T: Pod, B: AsRef<[T]> + Send + 'static>(
        &self,
        spec: &TensorSpec,
        data: B,
    ) -> Pending<B, Failed<B>> {
        let ((pending, completer), memory) = (Pending::channel(), Slice::<B, T>::new(data));
        if let Err(error) = memory.check(spec) {
            return Pending::ready(Err(Failed::new(error, memory.0)));
        }
        self.0.submit(Sending { spec: spec.clone(), memory }, self.0.timeout, |sending, result| {
            complete(completer, result, sending.memory.0, |(), data| data);
        });
        pending
    }

    /// Sends the bytes that `data` holds after the work that is now queued on `stream`.
    pub fn send_device(
        &self,
        spec: &TensorSpec,
        data: &(impl DeviceBuffer + ?Sized),
        stream: &Stream,
    ) -> Result<()> {
        self.0.check_process()?;
        // SAFETY: it is dropped before this returns.
        let memory = unsafe { OnDevice::new(data, stream) }?;
        memory.check(spec)?;
        self.0.run(Sending { spec, memory }, self.0.timeout).1
    }

    /// [`send_device`](Self::send_device), without blocking. The handle gives `data` back.
    pub fn send_device_async<B: DeviceBuffer + Send + 'static>(
        &self,
        spec: &TensorSpec,
        data: B,
        stream: &Stream,
    ) -> Pending<B, Failed<B>> {
        // SAFETY: `data` is held until the memory has been dropped.
        let memory = self.0.check_process().and_then(|()| unsafe { OnDevice::new(&data, stream) });
        let memory = match memory.and_then(|memory| memory.check(spec).map(|()| memory)) {
            Ok(memory) => memory,
            Err(error) => return Pending::ready(Err(Failed::new(error, data))),
        };
        let (pending, completer) = Pending::channel();
        self.0.submit(Sending { spec: spec.clone(), memory }, self.0.timeout, |sending, result| {
            drop(sending);
            complete(completer, result, data, |(), data| data);
        });
        pending
    }

    /// Returns the receiving end of a companion channel that runs in the opposite direction, for
    /// example for gradients. That channel can't be reached through any key.
    pub fn reverse(&self) -> Receiver {
        let (Endpoint { channels, port, timeout }, expected) = (&self.0, None);
        let endpoint =
            channels.inlet(port.name.peer, !port.name.is_reverse(), port.name.key(), *timeout);
        Receiver { endpoint, expected }
    }

    /// Returns the sending end of another key to the same peer. Unlike
    /// [`Group::sender`](crate::Group::sender), this can be called while another thread is in a
    /// collective.
    ///
    /// ```
    /// # use local_coll::{DType, Group, TensorSpec};
    /// # let group = Group::builder(format!("with-key-{}", std::process::id()), 0, 1).join()?;
    /// let (tx, rx) = (group.sender("a", 0)?, group.receiver("a", 0)?);
    /// tx.with_key("b")?.send(&TensorSpec::new(DType::U8, &[1])?, &[7u8])?;
    /// assert_eq!(rx.with_key("b")?.recv::<u8>()?.1, [7]);
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn with_key(&self, key: &str) -> Result<Self> {
        let Endpoint { channels, port, timeout } = &self.0;
        self.0.check_process()?;
        check_key(key)?;
        Ok(Self(channels.outlet(port.name.peer, port.name.is_reverse(), key, *timeout)))
    }

    /// Sets the timeout of this handle's calls. It includes the time spent connecting, and waiting
    /// behind earlier calls.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.0.port.name;
        f.debug_struct("Sender")
            .field("key", &name.key())
            .field("to", &self.0.channels.number(name.peer))
            .finish()
    }
}
