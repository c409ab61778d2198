//! A rank's group. Its collectives block, and those that only move data count in bytes.

pub(crate) mod memory;
pub(crate) mod rendezvous;
pub(crate) mod signals;

use std::{
    sync::{Mutex, TryLockError},
    thread::{self, ThreadId},
    time::Duration,
};

use device_backend::{DType, Device};
use local_coll::{AbortHandle, Error, Op, Receiver, Route, Sender, bf16, f16};
use pyo3::prelude::*;

use crate::{
    channel::tagged::{self as tagged, Transfer},
    channel::{Inlet, Outlet},
    device::{Place, seconds},
    dtype,
    error::{Failure, Result, invalid},
    group::memory::{CallerMemory, DeviceStream, stream_of},
    group::rendezvous::PythonStore,
    group::signals::blocking,
    lock,
    process::Local,
    wait::wait,
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<DeviceStream>()?;
    module.add_class::<Group>()?;
    module.add_class::<Transfer>()
}

#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Group(Local<GroupState>);

struct GroupState {
    /// Held for the whole of a collective. `None` once closed.
    group: Mutex<Option<local_coll::Group>>,
    /// Never held while anything waits.
    state: Mutex<State>,
    abort: AbortHandle,
    store: PythonStore,
    rank: usize,
    is_on_network: bool,
}

struct State {
    /// An end to and from each rank, from which other keys are had. Empty once closed.
    peers: Vec<(Sender, Receiver)>,
    timeout: Duration,
    /// The thread that is in a collective.
    caller: Option<ThreadId>,
}

/// Evaluates `$call` with `$T` as the Rust type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $call:expr) => {
        with_element!($dtype, $T => $call; F16 f16, BF16 bf16, F32 f32, F64 f64, U8 u8, U16 u16,
            U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
    ($dtype:expr, $T:ident => $call:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => {
                type $T = $type;
                $call
            })*
            other => return Err(invalid(format!("{other} can't be reduced"))),
        }
    };
}

#[pymethods]
impl Group {
    /// Joins through `store`. `gpu` is opened only if the ranks are on several hosts.
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        rank: usize,
        size: usize,
        store: Py<PyAny>,
        gpu: Option<&str>,
        timeout: f64,
    ) -> Result<Self> {
        let (store, timeout) = (PythonStore::new(store), seconds(timeout)?);
        let builder = |name: String, device: &Device| {
            let builder = local_coll::Group::builder(name, rank, size);
            builder.timeout(timeout).join_timeout(timeout).rendezvous(store.clone(), device)
        };
        let join = || {
            let nearby = builder(name.into(), &Device::host()).route(Route::SharedMemory);
            match wait(py, nearby.join_async()) {
                // Every rank has found out that they are on several hosts.
                Err(Failure::Group(error))
                    if gpu.is_some() && matches!(*error, Error::Invalid(_)) =>
                {
                    let device = Place::named(py, gpu)?.device;
                    wait(py, builder(format!("{name}/hosts"), &device).join_async())
                }
                joined => joined,
            }
        };
        let group = join().inspect_err(|_| store.close(py))?;
        let peers = (0..size).map(|peer| Ok((group.sender("", peer)?, group.receiver("", peer)?)));
        Ok(Self(Local::new(GroupState {
            state: Mutex::new(State {
                peers: peers.collect::<Result<_>>()?,
                timeout,
                caller: None,
            }),
            abort: group.abort_handle(),
            is_on_network: group.stats().route() == Route::Network,
            group: Mutex::new(Some(group)),
            store,
            rank,
        })))
    }

    fn set_timeout(&self, timeout: f64) -> Result<()> {
        lock(&self.0.get()?.state).timeout = seconds(timeout)?;
        Ok(())
    }

    fn barrier(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        let timeout = timeout.map(seconds).transpose()?;
        self.call(py, move |group| {
            let timeout = timeout.unwrap_or(group.timeout());
            Ok(group.within(timeout).barrier()?)
        })
    }

    fn all_reduce(
        &self,
        py: Python<'_>,
        mut data: CallerMemory,
        dtype: &str,
        op: &str,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let (dtype, op, stream) =
            (dtype::by_name(dtype)?, op_named(op)?, stream_of(stream)?.cloned());
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => group.on(on).all_reduce(&mut data.on(on), dtype, op),
                None => with_element!(dtype, T => group.all_reduce(data.slice_mut::<T>()?, op)),
            }?)
        })
    }

    fn reduce(
        &self,
        py: Python<'_>,
        mut data: CallerMemory,
        dtype: &str,
        op: &str,
        root: usize,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let (dtype, op, stream) =
            (dtype::by_name(dtype)?, op_named(op)?, stream_of(stream)?.cloned());
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => group.on(on).reduce(&mut data.on(on), dtype, op, root),
                None => with_element!(dtype, T => group.reduce(data.slice_mut::<T>()?, op, root)),
            }?)
        })
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        input: CallerMemory,
        mut output: CallerMemory,
        dtype: &str,
        op: &str,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let (dtype, op, stream) =
            (dtype::by_name(dtype)?, op_named(op)?, stream_of(stream)?.cloned());
        input.check_apart(output)?;
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => {
                    group.on(on).reduce_scatter_into(&input.on(on), &mut output.on(on), dtype, op)
                }
                None => with_element!(dtype, T => {
                    group.reduce_scatter_into(input.slice::<T>()?, output.slice_mut()?, op)
                }),
            }?)
        })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        mut data: CallerMemory,
        root: usize,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let stream = stream_of(stream)?.cloned();
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => group.on(on).broadcast(&mut data.on(on), DType::U8, root),
                None => group.broadcast(data.slice_mut::<u8>()?, root),
            }?)
        })
    }

    fn gather(
        &self,
        py: Python<'_>,
        input: CallerMemory,
        mut output: CallerMemory,
        root: usize,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let stream = stream_of(stream)?.cloned();
        input.check_apart(output)?;
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => {
                    group.on(on).gather_into(&input.on(on), &mut output.on(on), DType::U8, root)
                }
                None => group.gather_into(input.slice::<u8>()?, output.slice_mut()?, root),
            }?)
        })
    }

    fn scatter(
        &self,
        py: Python<'_>,
        input: CallerMemory,
        mut output: CallerMemory,
        root: usize,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let stream = stream_of(stream)?.cloned();
        input.check_apart(output)?;
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => {
                    group.on(on).scatter_into(&input.on(on), &mut output.on(on), DType::U8, root)
                }
                None => group.scatter_into(input.slice::<u8>()?, output.slice_mut()?, root),
            }?)
        })
    }

    /// With no `counts`, the parts are equal.
    fn all_gather(
        &self,
        py: Python<'_>,
        input: CallerMemory,
        mut output: CallerMemory,
        counts: Vec<usize>,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let stream = stream_of(stream)?.cloned();
        input.check_apart(output)?;
        let is_even = counts.iter().all(|&count| count == input.len);
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => {
                    let (mut group, input, output) =
                        (group.on(on), &input.on(on), &mut output.on(on));
                    match is_even {
                        true => group.all_gather_into(input, output, DType::U8),
                        false => group.all_gather_uneven_into(input, output, DType::U8, &counts),
                    }
                }
                None if is_even => group.all_gather_into(input.slice::<u8>()?, output.slice_mut()?),
                None => {
                    group.all_gather_uneven_into(input.slice::<u8>()?, output.slice_mut()?, &counts)
                }
            }?)
        })
    }

    /// Always the uneven call: a rank whose own parts are equal can't tell that the others' are.
    fn all_to_all(
        &self,
        py: Python<'_>,
        input: CallerMemory,
        mut output: CallerMemory,
        sent: Vec<usize>,
        received: Vec<usize>,
        stream: Option<&DeviceStream>,
    ) -> Result<()> {
        let stream = stream_of(stream)?.cloned();
        input.check_apart(output)?;
        self.call(py, move |group| {
            Ok(match &stream {
                Some(on) => {
                    let (input, output) = (&input.on(on), &mut output.on(on));
                    group.on(on).all_to_all_uneven_into(input, output, DType::U8, &sent, &received)
                }
                None => {
                    let (input, output) = (input.slice::<u8>()?, output.slice_mut()?);
                    group.all_to_all_uneven_into(input, output, &sent, &received)
                }
            }?)
        })
    }

    fn send(
        &self,
        owner: Py<PyAny>,
        data: CallerMemory,
        peer: usize,
        tag: i64,
        stream: Option<&DeviceStream>,
    ) -> Result<Transfer> {
        let sender = self.sender(&tagged::key(tag), peer)?;
        Ok(tagged::send(&sender, &tagged::spec(data)?, owner, data, stream_of(stream)?))
    }

    fn recv(
        &self,
        owner: Py<PyAny>,
        data: CallerMemory,
        peer: usize,
        tag: i64,
        stream: Option<&DeviceStream>,
    ) -> Result<Transfer> {
        let receiver = self.receiver(&tagged::key(tag), peer)?.expecting(tagged::spec(data)?);
        Ok(tagged::receive(&receiver, owner, data, stream_of(stream)?))
    }

    /// Waits until another rank has sent something with that tag, and says which.
    fn first_sender(&self, py: Python<'_>, tag: i64) -> Result<usize> {
        let (shared, key) = (self.0.get()?, tagged::key(tag));
        let state = lock(&shared.state);
        let (size, timeout) = (state.peers.len(), state.timeout);
        drop(state);
        let others = (0..size).filter(|&peer| peer != shared.rank);
        let receivers = others.map(|peer| Ok((peer, self.receiver(&key, peer)?)));
        let receivers = receivers.collect::<Result<Vec<_>>>()?;
        py.detach(|| tagged::first_sender(&receivers, timeout))
    }

    fn outlet(&self, key: &str, peer: usize) -> Result<Outlet> {
        Ok(Outlet::over(self.sender(user_key(key)?, peer)?))
    }

    fn inlet(&self, key: &str, peer: usize) -> Result<Inlet> {
        Ok(Inlet::over(self.receiver(user_key(key)?, peer)?))
    }

    fn abort(&self) -> Result<()> {
        self.0.get()?.abort.abort();
        Ok(())
    }

    /// Leaves the group. A collective that is still under way is aborted.
    fn close(&self, py: Python<'_>) {
        let Ok(shared) = self.0.get() else { return };
        let peers = std::mem::take(&mut lock(&shared.state).peers);
        let group = shared.group.try_lock().map(|mut group| group.take()).unwrap_or_else(|_| {
            shared.abort.abort();
            None
        });
        py.detach(|| drop((peers, group)));
        shared.store.close(py);
    }
}

impl Group {
    /// Makes a collective call, once those of other threads have ended.
    fn call(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut local_coll::Group) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (shared, this_thread) = (self.0.get()?, Some(thread::current().id()));
        let mut group = loop {
            match shared.group.try_lock() {
                Ok(group) => break group,
                Err(TryLockError::Poisoned(group)) => break group.into_inner(),
                Err(TryLockError::WouldBlock) if lock(&shared.state).caller == this_thread => {
                    return Err(invalid(
                        "a signal's handler can't use the group that it interrupted",
                    ));
                }
                Err(TryLockError::WouldBlock) => {
                    py.detach(|| thread::sleep(Duration::from_micros(100)));
                    py.check_signals()?;
                }
            }
        };
        let group = group.as_mut().ok_or_else(closed)?;
        let mut state = lock(&shared.state);
        state.caller = this_thread;
        group.set_timeout(state.timeout);
        drop(state);
        let result = match shared.is_on_network {
            false => blocking(py, Some(shared.abort.clone()), || call(group)),
            true => on_worker(py, group, call),
        };
        lock(&shared.state).caller = None;
        result
    }

    fn ends<T>(
        &self,
        peer: usize,
        pick: impl FnOnce(&(Sender, Receiver), Duration) -> Result<T>,
    ) -> Result<T> {
        let state = lock(&self.0.get()?.state);
        match (state.peers.get(peer), state.peers.len()) {
            (Some(ends), _) => pick(ends, state.timeout),
            (None, 0) => Err(closed()),
            (None, size) => Err(invalid(format!("a group of {size} has no rank {peer}"))),
        }
    }

    fn sender(&self, key: &str, peer: usize) -> Result<Sender> {
        self.ends(peer, |ends, timeout| Ok(ends.0.with_key(key)?.with_timeout(timeout)))
    }

    fn receiver(&self, key: &str, peer: usize) -> Result<Receiver> {
        self.ends(peer, |ends, timeout| Ok(ends.1.with_key(key)?.with_timeout(timeout)))
    }
}

/// A wait in the vendor's library can't be interrupted, so another thread does it.
fn on_worker(
    py: Python<'_>,
    group: &mut local_coll::Group,
    call: impl FnOnce(&mut local_coll::Group) -> Result<()> + Send + 'static,
) -> Result<()> {
    let pending = group.submit(Ok(()), |group, result| {
        *result = call(group);
        Ok(())
    });
    while !py.detach(|| pending.wait_timeout(crate::wait::TICK)) {
        if let Err(raised) = py.check_signals() {
            group.abort_handle().abort();
            // The caller's tensors are in use until then.
            let _ = py.detach(|| pending.wait());
            return Err(raised.into());
        }
    }
    wait(py, pending)?
}

fn closed() -> Failure {
    invalid("the process group has been destroyed")
}

/// Tags take the keys that start with a NUL.
fn user_key(key: &str) -> Result<&str> {
    match key.starts_with('\0') {
        true => Err(invalid("a key can't start with a NUL")),
        false => Ok(key),
    }
}

fn op_named(name: &str) -> Result<Op> {
    Ok(match name {
        "sum" => Op::Sum,
        "product" => Op::Product,
        "min" => Op::Min,
        "max" => Op::Max,
        "average" => Op::Average,
        "and" => Op::BitAnd,
        "or" => Op::BitOr,
        "xor" => Op::BitXor,
        _ => return Err(invalid(format!("there is no reduction {name:?}"))),
    })
}
