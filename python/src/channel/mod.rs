//! The ends of a keyed channel, whose tensors may come with a ticket.
//!
//! A ticket is a number by which a gradient is later matched to its tensor. It goes ahead of the
//! tensor, in the shape of an empty message of a type that Python has no tensors of. So a tensor with
//! no ticket is a plain message, which a Rust peer can send or receive. Python's side lets one thread
//! at a time use an end.
//!
//! When the sender of a standalone channel closes its key, it declines ticket zero. That is how the
//! receiver tells a close from the sender's exit.

pub(crate) mod tagged;

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use device_backend::DType;
use local_coll::{Channel, Error, Receiver, Sender, TensorSpec};
use pyo3::prelude::*;

use crate::{
    channel::tagged::Transfer,
    device::seconds,
    dtype,
    error::Result,
    group::memory::{CallerMemory, DeviceStream, stream_of},
    group::signals::blocking,
    process::Local,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Outlet>()?;
    module.add_class::<Inlet>()
}

const NO_TICKET: usize = 0;

/// A ticket, with its tensor's type and shape.
type Next = (usize, Option<&'static str>, Vec<usize>);

/// The ticket is the next tensor's, or else is declined: no tensor will come for it.
fn note(ticket: usize, is_declined: bool) -> Result<TensorSpec> {
    Ok(TensorSpec::new(DType::F4, &[0, ticket, is_declined.into()])?)
}

fn read_note(spec: &TensorSpec) -> Option<(usize, bool)> {
    match (spec.dtype(), spec.shape()) {
        (DType::F4, &[0, ticket, is_declined]) => Some((ticket, is_declined != 0)),
        _ => None,
    }
}

fn lone(key: &str, dir: Option<PathBuf>) -> Channel {
    dir.into_iter().fold(Channel::new(key), Channel::dir)
}

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Outlet {
    sender: Local<Sender>,
    /// Whether a ticket was sent but its tensor wasn't. The next tensor must then send a note of its
    /// own, or it would get that ticket.
    is_ticket_astray: AtomicBool,
}

impl Outlet {
    pub(crate) fn over(sender: Sender) -> Self {
        Self { sender: Local::new(sender), is_ticket_astray: false.into() }
    }

    fn within(&self, timeout: f64) -> Result<Sender> {
        Ok(self.sender.get()?.clone().with_timeout(seconds(timeout)?))
    }
}

#[pymethods]
impl Outlet {
    /// To a lone process.
    #[new]
    fn new(key: &str, dir: Option<PathBuf>) -> Result<Self> {
        Ok(Self::over(lone(key, dir).sender()?))
    }

    #[expect(clippy::too_many_arguments, reason = "a tensor comes in four")]
    fn send(
        &self,
        py: Python<'_>,
        data: CallerMemory,
        dtype: &str,
        shape: Vec<usize>,
        ticket: usize,
        stream: Option<&DeviceStream>,
        timeout: f64,
    ) -> Result<()> {
        let spec = TensorSpec::new(dtype::by_name(dtype)?, &shape)?;
        let (sender, stream) = (self.within(timeout)?, stream_of(stream)?);
        blocking(py, None, || {
            if ticket != NO_TICKET || self.is_ticket_astray.load(Relaxed) {
                sender.send::<u8>(&note(ticket, false)?, &[])?;
                self.is_ticket_astray.store(true, Relaxed);
            }
            match stream {
                Some(on) => sender.send_device(&spec, &data.on(on), on),
                None => sender.send(&spec, data.slice::<u8>()?),
            }?;
            self.is_ticket_astray.store(false, Relaxed);
            Ok(())
        })
    }

    /// Sends a tensor with its ticket, without blocking.
    #[expect(clippy::too_many_arguments, reason = "a tensor comes in four")]
    fn post(
        &self,
        owner: Py<PyAny>,
        data: CallerMemory,
        dtype: &str,
        shape: Vec<usize>,
        ticket: usize,
        stream: Option<&DeviceStream>,
        timeout: f64,
    ) -> Result<Transfer> {
        let (spec, sender) =
            (TensorSpec::new(dtype::by_name(dtype)?, &shape)?, self.within(timeout)?);
        // With no deadline, since a tensor that overtook its ticket would pass for an earlier one's.
        let patient = sender.clone().with_timeout(Duration::MAX);
        drop(patient.send_async(&note(ticket, false)?, [0u8; 0]));
        Ok(tagged::send(&sender, &spec, owner, data, stream_of(stream)?))
    }

    /// Says that no tensor will come for that ticket, without blocking.
    fn decline(&self, ticket: usize, timeout: f64) -> Result<Transfer> {
        Ok(Transfer::new(self.within(timeout)?.send_async(&note(ticket, true)?, [0u8; 0])))
    }

    /// Says that this end is about to be dropped, if the channel has room for that at once.
    fn sign_off(&self) -> Result<bool> {
        let sender = self.sender.get()?.clone().with_timeout(Duration::ZERO);
        match sender.send::<u8>(&note(NO_TICKET, true)?, &[]) {
            Err(Error::Timeout { .. }) => Ok(false),
            sent => Ok(sent.map(|()| true)?),
        }
    }

    /// Whether dropping this end would give a ticket to the wrong tensor.
    fn holds_ticket(&self) -> bool {
        self.is_ticket_astray.load(Relaxed)
    }

    fn reverse(&self) -> Result<Inlet> {
        Ok(Inlet::over(self.sender.get()?.reverse()))
    }
}

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Inlet {
    receiver: Local<Receiver>,
    /// That of the next tensor.
    ticket: AtomicUsize,
}

impl Inlet {
    pub(crate) fn over(receiver: Receiver) -> Self {
        Self { receiver: Local::new(receiver), ticket: NO_TICKET.into() }
    }

    /// Interprets the next message, which has that spec. A note with the next tensor's ticket is
    /// stored, and gives `None`.
    fn read(&self, receiver: &Receiver, spec: &TensorSpec) -> Result<Option<Next>> {
        let Some((ticket, is_declined)) = read_note(spec) else {
            let name = dtype::name_of(spec.dtype())?;
            return Ok(Some((self.ticket.load(Relaxed), Some(name), spec.shape().into())));
        };
        receiver.recv_into::<u8>(&mut [])?;
        self.ticket.store(if is_declined { NO_TICKET } else { ticket }, Relaxed);
        Ok(is_declined.then(|| (ticket, None, Vec::new())))
    }
}

#[pymethods]
impl Inlet {
    /// From a lone process.
    #[new]
    fn new(key: &str, dir: Option<PathBuf>) -> Result<Self> {
        Ok(Self::over(lone(key, dir).receiver()?))
    }

    /// Returns the next tensor's ticket, type and shape, and leaves the tensor in the channel. A
    /// declined ticket has no type, and is returned only once.
    fn peek(&self, py: Python<'_>, timeout: f64) -> Result<Next> {
        let (receiver, timeout, began) = (self.receiver.get()?, seconds(timeout)?, Instant::now());
        blocking(py, None, || {
            let mut receiver = receiver.clone().with_timeout(timeout);
            loop {
                if let Some(next) = self.read(&receiver, &receiver.peek()?)? {
                    return Ok(next);
                }
                receiver = receiver.with_timeout(timeout.saturating_sub(began.elapsed()));
            }
        })
    }

    /// As `peek`, if that needn't wait.
    fn poll(&self) -> Result<Option<Next>> {
        let receiver = self.receiver.get()?;
        while let Some(spec) = receiver.try_peek()? {
            if let Some(next) = self.read(receiver, &spec)? {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }

    /// Whether dropping this end would part a tensor from its ticket.
    fn holds_ticket(&self) -> bool {
        self.ticket.load(Relaxed) != NO_TICKET
    }

    /// Takes the tensor that `peek` has found, if it is of that type and shape.
    fn recv(
        &self,
        py: Python<'_>,
        mut data: CallerMemory,
        dtype: &str,
        shape: Vec<usize>,
        stream: Option<&DeviceStream>,
        timeout: f64,
    ) -> Result<()> {
        let (spec, stream) = (TensorSpec::new(dtype::by_name(dtype)?, &shape)?, stream_of(stream)?);
        let receiver = self.receiver.get()?.clone().with_timeout(seconds(timeout)?).expecting(spec);
        blocking(py, None, || {
            match stream {
                Some(on) => receiver.recv_device(&mut data.on(on), on),
                None => receiver.recv_into(data.slice_mut::<u8>()?),
            }?;
            self.ticket.store(NO_TICKET, Relaxed);
            Ok(())
        })
    }

    fn reverse(&self) -> Result<Outlet> {
        Ok(Outlet::over(self.receiver.get()?.reverse()))
    }
}
