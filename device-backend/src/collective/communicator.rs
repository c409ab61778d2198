//! Transfers and collectives through the vendor's library, which reaches other hosts.

use std::{
    fmt,
    sync::{Arc, Mutex, Once, OnceLock, TryLockError, mpsc},
    time::{Duration, Instant},
};

use crate::{
    Device, Error, Event, Operation, Pending, Result, Stream,
    backend::{Collectives, RawCommunicator},
    collective::{flights, flights::Flight},
    contract::ability::COLLECTIVES,
    driver_lock,
    memory::reclaim,
    sync::{doze_until, lock, spawn},
};

/// How long the driver lock is held for a communicator's destruction. That may wait for the other
/// ranks of its host to destroy theirs, which they can put off for as long as they like.
const LOCKED_FOR: Duration = Duration::from_secs(3);

/// Identifies a [`Communicator`] to the ranks that join it. One rank makes the id and sends it to the
/// others.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CommunicatorId(Box<[u8]>);

impl CommunicatorId {
    /// The id in a form that can be sent. Its length depends on the backend.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Makes an id from the bytes that a peer sent. A backend calls it with the bytes that its library
    /// made.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there are none. [`Device::communicator`] refuses any other length that
    /// isn't its backend's.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Err(Error::Invalid("a communicator's id can't have 0 bytes".into()));
        }
        Ok(Self(bytes.into()))
    }
}

/// The bytes aren't printed, since anyone who has them can join.
impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}

/// One rank's end of a group in the vendor's collective library, such as NCCL.
///
/// The library doesn't always notice a dead peer. Whoever waits for work calls
/// [`check`](Self::check) now and then, and [`abort`](Self::abort) at its own deadline.
///
/// While any communicator has work in flight, this process's frees of device and pinned memory are
/// put off. Dropping a communicator aborts its unfinished work, and counts as a free.
pub struct Communicator {
    shared: Arc<Shared>,
    size: usize,
    /// Resolves when the join has succeeded or failed.
    joined: Pending<()>,
    /// The ends of launches that may be unfinished. Locked for the whole of a launch.
    launched: Mutex<Vec<Event>>,
}

struct Shared {
    device: Device,
    /// `None` once it is aborted or dropped. Never held while waiting for a peer or for the driver
    /// lock, so an abort always gets it.
    raw: Mutex<Option<RawCommunicator>>,
    /// Set before an abort begins, so that work which the abort cuts short can't report success.
    failure: OnceLock<Error>,
    aborted: Once,
}

impl Device {
    /// Makes the id for one communicator. This process must live until every rank has joined.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device lacks the ability or its library can't be loaded.
    pub fn communicator_id(&self) -> Result<CommunicatorId> {
        self.collectives()?.unique_id()
    }

    /// Starts to join a communicator of `size` ranks, under the driver lock. The first launch waits
    /// until all ranks have joined, and fails with [`Error::Timeout`] if they haven't within `timeout`.
    ///
    /// # Errors
    ///
    /// As for [`communicator_id`](Self::communicator_id).
    pub fn communicator(
        &self,
        id: &CommunicatorId,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Communicator> {
        let (start, library) = (Instant::now(), self.collectives()?);
        if rank >= size || i32::try_from(size).is_err() {
            return Err(Error::Invalid(format!("can't be rank {rank} of {size}")));
        }
        let guard = driver_lock::lock();
        // The library's threads go on calling the driver after the lock is released.
        let flight = Flight::begin(&guard);
        let raw = Mutex::new(Some(library.create(id, rank, size)?));
        drop(guard);
        let (failure, aborted) = (OnceLock::new(), Once::new());
        let shared = Arc::new(Shared { device: self.clone(), raw, failure, aborted });
        let ((joined, completer), joining) = (Pending::channel(), shared.clone());
        let join = move || {
            // The failure is kept in `shared`.
            let _ = joining.settle("joining a communicator", start, timeout);
            drop(flight);
            completer.complete(Ok(()));
        };
        spawn("memlane-join", join).map_err(|error| shared.fail(error))?;
        Ok(Communicator { shared, size, joined, launched: Mutex::default() })
    }

    fn collectives(&self) -> Result<&dyn Collectives> {
        self.backend().collectives().ok_or_else(|| self.lacks(COLLECTIVES))
    }
}

impl Communicator {
    /// Queues operations that make progress together, so that two ranks can send to each other.
    /// Separate launches run one after the other. Empty operations are left out.
    ///
    /// The call blocks until the work is on the stream. The first operation with a peer connects to it,
    /// which blocks until that peer launches too, or until `timeout`. The driver lock is taken to start
    /// the launch, and isn't held while waiting. The returned handle resolves when the work has ended.
    /// Check its result before you use the bytes, since the stream itself reports no error for aborted
    /// work.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::Unsupported`] for wrong arguments, or if another thread is
    /// launching on this communicator. Nothing has changed then. Any other error has aborted the
    /// communicator, and some of the work may be on the stream.
    ///
    /// # Safety
    ///
    /// As for [`Stream::copy_raw`], for every range, until the stream has passed this call, even on
    /// an error. Ranges overlap only as [`Operation`] allows. The peers must launch the matching
    /// operations, with the same lengths and in the same order.
    pub unsafe fn launch_raw(
        &self,
        stream: &Stream,
        operations: &[Operation],
        timeout: Duration,
    ) -> Result<Pending<()>> {
        let (start, shared) = (Instant::now(), self.shared.clone());
        stream.check_device(&shared.device, "a communicator")?;
        let library = shared.device.collectives()?;
        operations.iter().try_for_each(|operation| operation.check(library, self.size))?;
        let operations: Vec<_> = operations.iter().copied().filter(|it| !it.is_empty()).collect();
        // Waiting here could deadlock: this thread may hold the driver lock that the other needs.
        let mut launched = match self.launched.try_lock() {
            Ok(launched) => launched,
            Err(TryLockError::Poisoned(launched)) => launched.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(Error::Invalid(
                    "another thread is launching on this communicator; take turns".into(),
                ));
            }
        };
        doze_until(|| match shared.failed().map(|()| self.joined.is_done())? {
            false if start.elapsed() >= timeout => {
                Err(shared.fail(Error::Timeout { what: "joining a communicator", waited: timeout }))
            }
            is_joined => Ok(is_joined),
        })?;
        shared.poll()?;

        let guard = driver_lock::lock();
        let flight = Flight::begin(&guard);
        let started = shared.with(|library, raw| match &operations[..] {
            [] => Ok(()),
            // SAFETY: both handles are alive, the last call has settled, and the caller vouches for
            // the ranges.
            all => unsafe { library.launch(raw, stream.raw(), all) },
        });
        drop(guard);
        if let Err(error) = started {
            shared.fail(error);
        }
        let queued = shared.settle("launching on a communicator", start, timeout);

        launched.retain(|end| !end.is_done());
        launched.push(stream.record());
        let (pending, completer) = Pending::channel();
        stream.after(move |outcome| {
            let outcome = outcome.and_then(|()| shared.verdict());
            drop(flight);
            completer.complete(outcome);
        });
        queued.map(|()| pending)
    }

    /// Looks for an asynchronous error, such as a broken connection, and aborts if there is one.
    ///
    /// # Errors
    ///
    /// Once the communicator has failed, every call returns its first error.
    pub fn check(&self) -> Result<()> {
        self.shared.verdict()
    }

    /// Aborts the communicator and its work in flight. It needs neither the peers nor the driver lock,
    /// and doesn't block. Any thread may call it, even while another launches. Unfinished and later
    /// work fails with [`Error::Aborted`], unless something else failed first.
    ///
    /// The library then frees its memory, which waits for the other kernels on the device, such as
    /// another communicator's pending receive. A launch that fails midway waits for those too, and
    /// other launches may be delayed. So if several communicators may be waiting for a peer, abort all
    /// of them together.
    pub fn abort(&self) {
        self.shared.fail(Error::Aborted);
    }
}

impl Shared {
    fn with<T>(
        &self,
        call: impl FnOnce(&dyn Collectives, RawCommunicator) -> Result<T>,
    ) -> Result<T> {
        let raw = lock(&self.raw);
        call(self.device.collectives()?, raw.ok_or(Error::Aborted)?)
    }

    /// Whether the last call has settled.
    fn poll(self: &Arc<Self>) -> Result<bool> {
        self.failed()?;
        // SAFETY: the handle is alive.
        self.with(|library, raw| unsafe { library.poll(raw) }).map_err(|error| self.fail(error))
    }

    fn failed(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Succeeds if the results of finished work are valid. They stay valid after the communicator is
    /// dropped with no work in flight.
    fn verdict(self: &Arc<Self>) -> Result<()> {
        self.failed()?;
        let library = self.device.collectives()?;
        // SAFETY: the handle is alive while the lock is held.
        let polled = lock(&self.raw).map(|raw| unsafe { library.poll(raw) });
        match polled {
            Some(Err(error)) => Err(self.fail(error)),
            _ => self.failed(),
        }
    }

    /// Waits for the last call to settle. Even on an error, the library queues nothing afterwards.
    fn settle(
        self: &Arc<Self>,
        what: &'static str,
        start: Instant,
        timeout: Duration,
    ) -> Result<()> {
        let settled = doze_until(|| match self.poll()? {
            false if start.elapsed() >= timeout => Err(Error::Timeout { what, waited: timeout }),
            settled => Ok(settled),
        });
        settled.map_err(|error| self.fail(error)).inspect_err(|_| self.end())
    }

    /// Begins the abort, and returns the first failure.
    ///
    /// The library frees its memory there, which waits for every kernel on the device. One of those
    /// may end only once the caller has aborted another communicator, so a thread does the waiting.
    fn fail(self: &Arc<Self>, error: Error) -> Error {
        let this = self.clone();
        if self.failure.set(error.clone()).is_ok()
            && spawn("memlane-abort", move || this.end()).is_err()
        {
            self.end();
        }
        self.failure.get().cloned().unwrap_or(error)
    }

    /// Returns once the abort has ended, whichever thread began it.
    fn end(&self) {
        self.aborted.call_once(|| {
            let Some(raw) = lock(&self.raw).take() else { return };
            // SAFETY: the handle's last use.
            let aborted = self.device.collectives().and_then(|it| unsafe { it.abort(raw) });
            if let Err(error) = aborted {
                tracing::warn!(%error, "a communicator could not be aborted");
            }
        });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let (shared, launched) = (self.shared.clone(), std::mem::take(&mut *lock(&self.launched)));
        // An unfinished join is aborted below. Nobody else could abort it, and it would defer every
        // free for ever.
        let is_joined = self.joined.is_done();
        reclaim::release(move || {
            if !is_joined || !launched.iter().all(Event::is_done) {
                shared.fail(Error::Aborted);
            }
            // An error is kept for the handles that are yet to resolve.
            if shared.verdict().is_err() {
                return shared.end();
            }
            let Some(raw) = lock(&shared.raw).take() else { return };
            flights::free(move |_guard| {
                let (destroying, destroyed) = mpsc::channel::<()>();
                let destroy = move || {
                    // SAFETY: the handle's last use, and its work has ended.
                    let ended =
                        shared.device.collectives().and_then(|it| unsafe { it.destroy(raw) });
                    if let Err(error) = ended {
                        tracing::warn!(%error, "a communicator could not be destroyed");
                    }
                    drop(destroying);
                };
                if spawn("memlane-close", destroy).is_ok() {
                    let _ = destroyed.recv_timeout(LOCKED_FOR);
                }
            });
        });
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut f = f.debug_struct("Communicator");
        f.field("size", &self.size).field("failure", &self.shared.failure.get());
        f.finish_non_exhaustive()
    }
}
