//! Sends and receives that don't block, and those of them that go by a number: they carry plain
//! bytes, as in MPI.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, PoisonError, RwLock},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use device_backend::{DType, Stream};
use local_coll::{Error, Failed, Pending, Receiver, Sender, TensorSpec};
use pyo3::prelude::*;

use crate::{
    device::seconds,
    error::{Result, invalid},
    group::memory::CallerMemory,
    lock,
    process::Local,
    wait::TICK,
    warnings,
};

pub(crate) fn key(tag: i64) -> String {
    format!("\0tag {tag}")
}

pub(crate) fn spec(data: CallerMemory) -> Result<TensorSpec> {
    Ok(TensorSpec::new(DType::U8, &[data.len])?)
}

pub(crate) fn send(
    sender: &Sender,
    spec: &TensorSpec,
    owner: Py<PyAny>,
    data: CallerMemory,
    stream: Option<&Stream>,
) -> Transfer {
    match stream {
        Some(on) => Transfer::new(sender.send_device_async(spec, data.held_on(on, owner), on)),
        None => Transfer::new(sender.send_async(spec, data.held(owner))),
    }
}

pub(crate) fn receive(
    receiver: &Receiver,
    owner: Py<PyAny>,
    data: CallerMemory,
    stream: Option<&Stream>,
) -> Transfer {
    match stream {
        Some(on) => Transfer::new(receiver.recv_device_async(data.held_on(on, owner), on)),
        None => Transfer::new(receiver.recv_into_async(data.held(owner))),
    }
}

/// The first of these ranks to have a message, which stays. One that has left in good order is an
/// error only if it was the last.
pub(crate) fn first_sender(receivers: &[(usize, Receiver)], timeout: Duration) -> Result<usize> {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let mut waits: Vec<_> = receivers.iter().map(|(rank, it)| (*rank, it.idle_async())).collect();
    let (waker, began) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
    while !waits.is_empty() {
        let ended = waits.iter_mut().enumerate().find_map(|(place, (_, wait))| {
            match Pin::new(wait).poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => Some((place, result)),
                Poll::Pending => None,
            }
        });
        match (ended, timeout.checked_sub(began.elapsed())) {
            (Some((place, Ok(_))), _) => return Ok(waits[place].0),
            (Some((place, Err(Error::Left { .. }))), _) if waits.len() > 1 => {
                _ = waits.remove(place)
            }
            (Some((_, Err(error))), _) => return Err(error.into()),
            (None, Some(left)) => thread::park_timeout(left),
            (None, None) => return Err(timed_out(&waits, timeout).into()),
        }
    }
    Err(invalid("the group has no other rank to receive from"))
}

fn timed_out<T>(waits: &[(usize, T)], timeout: Duration) -> PyErr {
    let missing: Vec<_> = waits.iter().map(|wait| wait.0).collect();
    let message = format!("timed out after {timeout:.1?} waiting for any of the ranks {missing:?}");
    Python::attach(|py| {
        let error =
            py.import("memlane._errors")?.call_method1("DeadlineError", (message, "Timeout"))?;
        error.setattr("missing", missing)?;
        error.setattr("waited", timeout.as_secs_f64())?;
        Ok(PyErr::from_value(error))
    })
    .unwrap_or_else(|error| error)
}

/// A send or a receive under way. Dropping it stops nothing.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Transfer(Local<Mutex<Stage>>);

enum Stage {
    /// Shared with the threads that wait for it.
    Running(Arc<dyn Running>),
    Ended(local_coll::Result<()>),
}

trait Running: Send + Sync {
    fn wait_for(&self, timeout: Duration) -> bool;
    /// Once it has ended, takes its result and lets go of its tensor.
    fn finish(&self) -> local_coll::Result<()>;
}

impl<T: Send, B: Send> Running for RwLock<Option<Pending<T, Failed<B>>>> {
    fn wait_for(&self, timeout: Duration) -> bool {
        let pending = self.read().unwrap_or_else(PoisonError::into_inner);
        pending.as_ref().is_none_or(|it| it.is_done() || it.wait_timeout(timeout))
    }

    fn finish(&self) -> local_coll::Result<()> {
        let pending = self.write().unwrap_or_else(PoisonError::into_inner).take();
        pending.map_or(Ok(()), |it| it.wait().map(drop).map_err(Error::from))
    }
}

impl Transfer {
    pub(crate) fn new<T: Send + 'static, B: Send + 'static>(
        pending: Pending<T, Failed<B>>,
    ) -> Self {
        let running = Arc::new(RwLock::new(Some(pending)));
        Self(Local::new(Mutex::new(Stage::Running(running))))
    }
}

#[pymethods]
impl Transfer {
    fn is_done(&self) -> Result<bool> {
        Ok(match &*lock(self.0.get()?) {
            Stage::Running(running) => running.wait_for(Duration::ZERO),
            Stage::Ended(_) => true,
        })
    }

    /// Says whether it has ended in that time, and raises if it has failed.
    fn wait(&self, py: Python<'_>, timeout: f64) -> Result<bool> {
        let (stage, timeout, began) = (self.0.get()?, seconds(timeout)?, Instant::now());
        loop {
            let running = match &*lock(stage) {
                Stage::Running(running) => running.clone(),
                Stage::Ended(result) => return Ok(result.clone().map(|()| true)?),
            };
            let left = timeout.saturating_sub(began.elapsed());
            let has_ended = py.detach(|| {
                running.wait_for(left.min(TICK)) && {
                    let mut stage = lock(stage);
                    if matches!(*stage, Stage::Running(_)) {
                        *stage = Stage::Ended(running.finish());
                    }
                    true
                }
            });
            warnings::deliver(py)?;
            if !has_ended {
                py.check_signals()?;
                if left <= TICK {
                    return Ok(false);
                }
            }
        }
    }
}
