//! The handle that receives.

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Sender, TensorSpec, check_key, complete,
    inlet::{Inlet, Receiving},
    memory::{Incoming, Nowhere, OnDevice, Slice},
    port::Endpoint,
};
use crate::{DeviceBufferMut, Error, Failed, Pending, Pod, Result, Stream};

/// The receiving end of a channel. Clones share it, and get messages in the order of their calls.
///
/// A receive returns a whole message or an error. After an error, the destination holds unspecified
/// values. A message that has the wrong type or shape, or doesn't fit, gives [`Error::Unexpected`] and
/// stays in the channel.
///
/// A failure in the middle of a message ends the channel. After any other failure the channel remains
/// usable. Between hosts, [the guarantees are weaker](crate::GroupBuilder::rendezvous).
#[derive(Clone)]
pub struct Receiver {
    pub(super) endpoint: Endpoint<Inlet>,
    pub(super) expected: Option<Arc<TensorSpec>>,
}

impl Receiver {
    /// Receives a message into a new vector. With `u8` for `T`, a message of any type is received as
    /// bytes. Any other numeric type must be the message's element type.
    ///
    /// # Errors
    ///
    /// [`Error::Unexpected`] if the message isn't what this end expects, which leaves it in the
    /// channel. [`Error::Timeout`] if none comes in time, and [`Error::Died`] or [`Error::Left`] if the
    /// sender's rank has died or left, and no message remains.
    pub fn recv<T: Pod>(&self) -> Result<(TensorSpec, Vec<T>)> {
        self.run(Vec::new(), self.endpoint.timeout)
    }

    /// [`recv`](Self::recv), without blocking.
    pub fn recv_async<T: Pod + Send>(&self) -> Pending<(TensorSpec, Vec<T>)> {
        let (pending, completer) = Pending::channel();
        self.submit(Vec::new(), self.endpoint.timeout, |result, data| {
            completer.complete(result.map(|spec| (spec, data)));
        });
        pending
    }

    /// Receives into the start of `data`, with `T` as for [`recv`](Self::recv).
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv). A message that doesn't fit is
    /// [`Error::Unexpected`] too.
    pub fn recv_into<T: Pod>(&self, data: &mut [T]) -> Result<TensorSpec> {
        self.run(Slice::new(data), self.endpoint.timeout).map(|(spec, _)| spec)
    }

    /// [`recv_into`](Self::recv_into), without blocking. The handle gives `data` back.
    pub fn recv_into_async<T: Pod, B: AsMut<[T]> + Send + 'static>(
        &self,
        data: B,
    ) -> Pending<(TensorSpec, B), Failed<B>> {
        let (pending, completer) = Pending::channel();
        self.submit(Slice::<B, T>::new(data), self.endpoint.timeout, |result, memory| {
            complete(completer, result, memory.0, |spec, data| (spec, data));
        });
        pending
    }

    /// Receives into the start of device memory, after the work queued on `stream` so far. When it
    /// returns, work on any stream sees the message.
    pub fn recv_device(
        &self,
        data: &mut (impl DeviceBufferMut + ?Sized),
        stream: &Stream,
    ) -> Result<TensorSpec> {
        self.endpoint.check_process()?;
        // SAFETY: it is dropped before this returns, and `data` is borrowed exclusively.
        let memory = unsafe { OnDevice::new(data, stream) }?;
        self.run(memory, self.endpoint.timeout).map(|(spec, _)| spec)
    }

    /// [`recv_device`](Self::recv_device), without blocking. The handle gives `data` back.
    pub fn recv_device_async<B: DeviceBufferMut + Send + 'static>(
        &self,
        data: B,
        stream: &Stream,
    ) -> Pending<(TensorSpec, B), Failed<B>> {
        // SAFETY: `data` is owned, and is held until the memory has been dropped.
        let memory =
            self.endpoint.check_process().and_then(|()| unsafe { OnDevice::new(&data, stream) });
        let memory = match memory {
            Ok(memory) => memory,
            Err(error) => return Pending::ready(Err(Failed::new(error, data))),
        };
        let (pending, completer) = Pending::channel();
        self.submit(memory, self.endpoint.timeout, |result, memory| {
            drop(memory);
            complete(completer, result, data, |spec, data| (spec, data));
        });
        pending
    }

    /// Waits for the next message, and returns its type and shape. The message stays in the channel.
    pub fn peek(&self) -> Result<TensorSpec> {
        self.run(Nowhere(None), self.endpoint.timeout).map(|(spec, _)| spec)
    }

    /// Like [`peek`](Self::peek), but returns `None` if no message is waiting. Between hosts nothing is
    /// buffered, so it always returns `None`.
    pub fn try_peek(&self) -> Result<Option<TensorSpec>> {
        self.endpoint.check_process()?;
        // On the network, a wait that is given up ends the route.
        if self.endpoint.channels.rings()?.is_none() {
            return Ok(None);
        }
        match self.run(Nowhere(None), Duration::ZERO) {
            Err(Error::Timeout { .. }) => Ok(None),
            found => found.map(|(spec, _)| Some(spec)),
        }
    }

    /// [`peek`](Self::peek) with no deadline. It sleeps, and fails if the sender dies or leaves.
    pub fn idle(&self) -> Result<TensorSpec> {
        self.run(Nowhere(None), Duration::MAX).map(|(spec, _)| spec)
    }

    /// [`idle`](Self::idle), without blocking. Dropping the handle ends the wait.
    pub fn idle_async(&self) -> Pending<TensorSpec> {
        let (pending, completer) = Pending::channel();
        self.submit(Nowhere(Some(completer)), Duration::MAX, |result, Nowhere(completer)| {
            if let Some(completer) = completer {
                completer.complete(result);
            }
        });
        pending
    }

    /// Makes this handle accept only messages with exactly the type and shape of `spec`.
    #[must_use]
    pub fn expecting(mut self, spec: TensorSpec) -> Self {
        self.expected = Some(Arc::new(spec));
        self
    }

    /// The sending end of the channel that runs the other way. See [`Sender::reverse`].
    pub fn reverse(&self) -> Sender {
        let Endpoint { channels, port, timeout } = &self.endpoint;
        Sender(channels.outlet(port.name.peer, !port.name.is_reverse(), port.name.key(), *timeout))
    }

    /// The receiving end of another key from the same peer. See [`Sender::with_key`].
    pub fn with_key(&self, key: &str) -> Result<Self> {
        let Endpoint { channels, port, timeout } = &self.endpoint;
        self.endpoint.check_process()?;
        check_key(key)?;
        let endpoint = channels.inlet(port.name.peer, port.name.is_reverse(), key, *timeout);
        Ok(Self { endpoint, expected: None })
    }

    /// Sets the timeout of this handle's calls. It includes the time spent connecting, and waiting
    /// behind earlier calls.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.endpoint.timeout = timeout;
        self
    }

    #[inline]
    fn run<M: Incoming>(&self, memory: M, timeout: Duration) -> Result<(TensorSpec, M)> {
        let (mut receiving, result) =
            self.endpoint.run(Receiving::new(self.expected.clone(), memory), timeout);
        Ok((receiving.outcome(result)?, receiving.memory))
    }

    fn submit<M: Incoming + Send + 'static>(
        &self,
        memory: M,
        timeout: Duration,
        finish: impl FnOnce(Result<TensorSpec>, M) + Send + 'static,
    ) {
        self.endpoint.submit(
            Receiving::new(self.expected.clone(), memory),
            timeout,
            |mut receiving, result| {
                finish(receiving.outcome(result), receiving.memory);
            },
        );
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.endpoint.port.name;
        f.debug_struct("Receiver")
            .field("key", &name.key())
            .field("from", &self.endpoint.channels.number(name.peer))
            .finish()
    }
}
