//! A rank's group.

mod collective;
pub(crate) mod memory;
mod openmp;
mod queue;
pub(crate) mod rendezvous;
pub(crate) mod signals;

use std::{
    path::PathBuf,
    ptr,
    sync::{
        Mutex, MutexGuard, TryLockError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use device_backend::{Device, Stream};
use local_coll::{AbortHandle, Error, GroupBuilder, Receiver, Route, Sender};
use pyo3::prelude::*;

use self::{
    collective::{Collective, Operation},
    openmp::OpenMp,
};
use crate::{
    channel::tagged::{self as tagged, Transfer},
    channel::{Inlet, Outlet},
    device::{Place, seconds},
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
    module.add_class::<Collective>()?;
    module.add_class::<Operation>()?;
    module.add_class::<queue::Queue>()?;
    module.add_class::<queue::Turn>()?;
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
    /// The thread that is in a collective, or 0.
    caller: AtomicUsize,
    rank: usize,
    threads: usize,
    is_on_network: bool,
}

struct State {
    /// A sender and a receiver for each rank, from which those of other keys are derived. Empty once
    /// closed.
    peers: Vec<(Sender, Receiver)>,
    timeout: Duration,
}

#[pymethods]
impl Group {
    /// Joins through `store`. `gpu` is opened only if the ranks are on several hosts.
    ///
    /// Large calls borrow the OpenMP threads of the loaded `library`. `threads` replaces the rank's share.
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are Python's")]
    fn new(
        py: Python<'_>,
        name: &str,
        rank: usize,
        size: usize,
        store: Py<PyAny>,
        gpu: Option<&str>,
        timeout: f64,
        library: PathBuf,
        threads: Option<usize>,
        ranks_on_host: usize,
    ) -> Result<Self> {
        let pool = OpenMp::of(&library);
        let (store, timeout) = (PythonStore::new(store), seconds(timeout)?);
        let builder = |name: String, device: &Device| {
            let builder = local_coll::Group::builder(name, rank, size).ranks_on_host(ranks_on_host);
            let builder = pool.into_iter().fold(builder, GroupBuilder::thread_pool);
            let builder = threads.into_iter().fold(builder, GroupBuilder::threads);
            builder.timeout(timeout).join_timeout(timeout).rendezvous(store.clone(), device)
        };
        let join = || {
            let nearby = builder(name.into(), &Device::host()).route(Route::SharedMemory);
            match wait(py, nearby.join_async()) {
                // Every rank has found out that they are on several hosts.
                Err(Failure::Group(error))
                    if gpu.is_some() && matches!(*error, Error::Invalid(_)) =>
                {
                    // Our launches overlap, which NCCL would refuse under `NCCL_LAUNCH_ORDER_IMPLICIT`.
                    let environment = py.import("os")?.getattr("environ")?;
                    environment.call_method1("setdefault", ("NCCL_LAUNCH_RACE_FATAL", "0"))?;
                    let device = Place::named(py, gpu)?.device;
                    wait(py, builder(format!("{name}/hosts"), &device).join_async())
                }
                joined => joined,
            }
        };
        let group = join().inspect_err(|_| store.close(py))?;
        let peers = (0..size).map(|peer| Ok((group.sender("", peer)?, group.receiver("", peer)?)));
        Ok(Self(Local::new(GroupState {
            state: Mutex::new(State { peers: peers.collect::<Result<_>>()?, timeout }),
            caller: AtomicUsize::new(0),
            threads: group.stats().threads(),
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

    /// Makes the call on this thread.
    fn run(&self, py: Python<'_>, call: &Collective, stream: Option<&DeviceStream>) -> Result<()> {
        let (shared, stream) = (self.0.get()?, stream_of(stream)?);
        let group = loop {
            match shared.group.try_lock() {
                Ok(group) => break group,
                Err(TryLockError::Poisoned(group)) => break group.into_inner(),
                Err(TryLockError::WouldBlock) if shared.is_in_call() => {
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
        shared.with(group, |group| match shared.is_on_network {
            false => blocking(py, Some(shared.abort.clone()), || call.run(group, stream)),
            true => on_worker(py, group, call.clone(), stream.cloned()),
        })
    }

    /// The most threads that a call uses, and how many calls have used more than one.
    fn threads(&self) -> (usize, u64) {
        let stats =
            |it: &GroupState| Some(it.group.try_lock().ok()?.as_ref()?.stats().threaded_calls());
        self.0.get().map_or((1, 0), |it| (it.threads, stats(it).unwrap_or(0)))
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

impl GroupState {
    /// Runs `calls` on the group, which the caller has locked.
    fn with(
        &self,
        mut group: MutexGuard<'_, Option<local_coll::Group>>,
        calls: impl FnOnce(&mut local_coll::Group) -> Result<()>,
    ) -> Result<()> {
        let group = group.as_mut().ok_or_else(closed)?;
        group.set_timeout(lock(&self.state).timeout);
        self.caller.store(this_thread(), Relaxed);
        let result = calls(group);
        self.caller.store(0, Relaxed);
        result
    }

    fn is_in_call(&self) -> bool {
        self.caller.load(Relaxed) == this_thread()
    }
}

/// A number that no other living thread has, and that isn't 0.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|it| ptr::from_ref(it).addr())
}

impl Group {
    /// For a thread that has no GIL and answers no signals.
    fn run_in_queue(&self, calls: &[Collective], stream: Option<&Stream>) -> Result<()> {
        let shared = self.0.get()?;
        shared.with(lock(&shared.group), |group| {
            calls.iter().try_for_each(|it| it.run(group, stream))
        })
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
    call: Collective,
    stream: Option<Stream>,
) -> Result<()> {
    let pending = group.submit(Ok(()), move |group, result| {
        *result = call.run(group, stream.as_ref());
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
