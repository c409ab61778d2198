//! Calls that don't block: a thread that runs them in order, and their handles.
//!
//! Collectives run there without the GIL. It is taken only for a job or a callback that is Python's.

use std::{
    cell::Cell,
    ptr,
    sync::{
        Arc, Condvar, Mutex, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use device_backend::{Error as DeviceError, Event, Stream, process::contain};
use pyo3::{PyTraverseError, PyVisit, exceptions::PyBaseException, prelude::*};

use super::{
    Group, closed,
    collective::Collective,
    memory::{DeviceStream, stream_of},
};
use crate::{
    device::seconds,
    error::{Failure, Result},
    lock,
    process::Local,
    wait::{TICK, no_thread},
    warnings,
};

/// How long the caller and the queue's thread spin for each other before they sleep. Waking takes about
/// as long.
const EAGER: Duration = Duration::from_micros(50);

/// After so long without a job, the thread takes the GIL to release the tensors of those that have ended.
const IDLE: Duration = Duration::from_millis(50);

thread_local! {
    /// The queue whose thread this is.
    static SERVED: Cell<*const Shared> = const { Cell::new(ptr::null()) };
}

pub(super) fn is_serving_any() -> bool {
    !SERVED.get().is_null()
}

fn soon(mut has_happened: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !has_happened() {
        if began.elapsed() > EAGER {
            return false;
        }
        thread::yield_now();
    }
    true
}

/// A flag that threads wait for.
#[derive(Default)]
struct Ending(AtomicBool, Mutex<()>, Condvar);

impl Ending {
    fn has_come(&self) -> bool {
        self.0.load(SeqCst)
    }

    fn announce(&self) {
        self.0.store(true, SeqCst);
        drop(lock(&self.1));
        self.2.notify_all();
    }

    fn wait(&self, py: Python<'_>, limit: Duration) -> PyResult<bool> {
        let began = Instant::now();
        while !self.has_come() {
            let Some(left) = limit.checked_sub(began.elapsed()) else { return Ok(false) };
            py.detach(|| {
                if !soon(|| self.has_come()) {
                    let waited = self
                        .2
                        .wait_timeout_while(lock(&self.1), left.min(TICK), |()| !self.has_come());
                    drop(waited.unwrap_or_else(PoisonError::into_inner));
                }
            });
            py.check_signals()?;
        }
        Ok(true)
    }
}

enum Job {
    Collectives {
        group: Py<Group>,
        calls: Vec<Collective>,
        /// The caller's stream, and the end of its work at the time of the call.
        after: Option<(Stream, Event)>,
        _owner: Py<PyAny>,
    },
    Python(Py<PyAny>),
}

#[derive(Default)]
struct Shared {
    /// The jobs that haven't ended, or whose callbacks haven't.
    unfinished: AtomicUsize,
    submitted: AtomicU64,
    /// The queue's own stream, on which a call doesn't wait for work that its caller queued later.
    stream: Mutex<Option<Stream>>,
    ended: Ending,
}

enum Inbox {
    Unstarted,
    Open(mpsc::Sender<(Job, Arc<Outcome>)>),
    Closed,
}

/// Runs jobs in order, on a thread that starts with the first.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Queue {
    shared: Arc<Shared>,
    inbox: Local<Mutex<Inbox>>,
}

#[derive(Default)]
struct Outcome {
    /// `None` once the job has ended.
    callbacks: Mutex<Option<Vec<Py<PyAny>>>>,
    /// An error from the crates. It holds no Python frames.
    failure: OnceLock<Failure>,
    /// Set under the GIL. Its traceback may lead back to the handle, so the collector must see it.
    exception: OnceLock<Py<PyBaseException>>,
    ended: Ending,
}

/// One job in a queue.
#[pyclass(frozen, module = "memlane._native")]
pub(crate) struct Turn {
    outcome: Local<Arc<Outcome>>,
    /// 0 if it ran at once.
    number: u64,
}

#[pymethods]
impl Queue {
    #[new]
    fn new() -> Self {
        Self { shared: Arc::default(), inbox: Local::new(Mutex::new(Inbox::Unstarted)) }
    }

    #[getter]
    fn unfinished(&self) -> usize {
        self.shared.unfinished.load(SeqCst)
    }

    /// Whether a call that is made here and now would come after all that are in the queue.
    #[getter]
    pub(super) fn is_clear(&self) -> bool {
        self.unfinished() == 0 || self.is_serving()
    }

    /// Whether a job that came after that one is unfinished, and another may still be added.
    fn has_overtaken(&self, turn: &Turn) -> Result<bool> {
        let is_open = matches!(*lock(self.inbox.get()?), Inbox::Open(_)) && !self.is_clear();
        Ok(is_open && (1..self.shared.submitted.load(SeqCst)).contains(&turn.number))
    }

    /// They start after the work that is on `stream` now. `owner` keeps their memory.
    fn submit_collectives(
        &self,
        py: Python<'_>,
        group: Py<Group>,
        calls: Vec<PyRef<'_, Collective>>,
        stream: Option<&DeviceStream>,
        owner: Py<PyAny>,
    ) -> Result<Turn> {
        let after = stream_of(stream)?.map(|stream| (stream.clone(), stream.record()));
        let calls = calls.iter().map(|it| Collective::clone(it)).collect();
        self.add(py, Job::Collectives { group, calls, after, _owner: owner })
    }

    fn submit(&self, py: Python<'_>, job: Py<PyAny>) -> Result<Turn> {
        self.add(py, Job::Python(job))
    }

    /// Refuses more jobs, and says whether the others have ended in that time.
    #[pyo3(signature = (timeout = f64::INFINITY))]
    fn close(&self, py: Python<'_>, timeout: f64) -> Result<bool> {
        let Ok(inbox) = self.inbox.get() else { return Ok(true) };
        if let Inbox::Unstarted = std::mem::replace(&mut *lock(inbox), Inbox::Closed) {
            self.shared.ended.announce();
        }
        Ok(self.is_serving() || self.shared.ended.wait(py, seconds(timeout)?)?)
    }
}

impl Queue {
    fn is_serving(&self) -> bool {
        ptr::eq(SERVED.get(), &*self.shared)
    }

    fn add(&self, py: Python<'_>, job: Job) -> Result<Turn> {
        let (inbox, shared) = (self.inbox.get()?, &self.shared);
        let outcome =
            Arc::new(Outcome { callbacks: Mutex::new(Some(Vec::new())), ..Outcome::default() });
        let turn = |number| Turn { outcome: Local::new(outcome.clone()), number };
        if self.is_serving() {
            // A callback may wait for calls of its own, as PowerSGD's does. On a rank whose future
            // was ready sooner the callback has run at once, so this is the order there too.
            shared.unfinished.fetch_add(1, SeqCst);
            py.detach(|| shared.run(job, &outcome));
            return Ok(turn(0));
        }
        let mut inbox = lock(inbox);
        if let Inbox::Unstarted = *inbox {
            let ((sender, jobs), shared) = (mpsc::channel(), shared.clone());
            let thread = thread::Builder::new().name("memlane-work".into()).stack_size(8 << 20);
            thread.spawn(move || shared.serve(&jobs)).map_err(no_thread)?;
            *inbox = Inbox::Open(sender);
        }
        let Inbox::Open(sender) = &*inbox else {
            // A job's destructor may be Python's.
            drop(inbox);
            return Err(closed());
        };
        shared.unfinished.fetch_add(1, SeqCst);
        let _ = sender.send((job, outcome.clone()));
        Ok(turn(shared.submitted.fetch_add(1, SeqCst) + 1))
    }
}

impl Shared {
    fn serve(&self, jobs: &mpsc::Receiver<(Job, Arc<Outcome>)>) {
        SERVED.set(self);
        loop {
            let mut next = None;
            soon(|| {
                next = jobs.try_recv().ok();
                next.is_some()
            });
            let next = next.or_else(|| jobs.recv_timeout(IDLE).ok()).or_else(|| {
                contain(|| Python::try_attach(|_| ()));
                jobs.recv().ok()
            });
            let Some((job, outcome)) = next else { break };
            self.run(job, &outcome);
        }
        self.ended.announce();
    }

    fn run(&self, job: Job, outcome: &Outcome) {
        let result = contain(|| self.carry_out(job, outcome));
        if let Err(failure) = result.unwrap_or(Err(DeviceError::Panicked.into())) {
            outcome.failure.get_or_init(|| failure);
        }
        let mut waiting = lock(&outcome.callbacks);
        let callbacks = waiting.take().unwrap_or_default();
        // The next call can run on its caller's thread as soon as no callback can make one here.
        let is_quiet = callbacks.is_empty();
        self.unfinished.fetch_sub(is_quiet.into(), SeqCst);
        outcome.ended.announce();
        drop(waiting);
        if !is_quiet {
            let call = |py: Python<'_>| {
                let errors = callbacks.into_iter().filter_map(|it| it.call0(py).err());
                errors.for_each(|error| error.write_unraisable(py, None));
            };
            contain(|| Python::try_attach(call));
            self.unfinished.fetch_sub(1, SeqCst);
        }
    }

    fn carry_out(&self, job: Job, outcome: &Outcome) -> Result<()> {
        match job {
            Job::Python(job) => {
                let call = move |py: Python<'_>| {
                    if let Err(error) = job.into_bound(py).call0() {
                        let _ = outcome.exception.set(error.into_value(py));
                    }
                };
                Python::try_attach(call).ok_or_else(closed)
            }
            Job::Collectives { group, calls, after, _owner } => {
                let stream =
                    after.map(|(theirs, ready)| self.stream_behind(&theirs, &ready)).transpose()?;
                group.get().run_in_queue(&calls, stream.as_ref())
            }
        }
    }

    fn stream_behind(&self, theirs: &Stream, ready: &Event) -> Result<Stream> {
        let mut known = lock(&self.stream);
        let stream = match known.take().filter(|it| it.device() == theirs.device()) {
            Some(stream) => stream,
            None => theirs.device().stream()?,
        };
        known.insert(stream.clone()).wait_event(ready)?;
        Ok(stream)
    }
}

#[pymethods]
impl Turn {
    /// Whether the job has ended, after waiting at most so many seconds.
    fn wait(&self, py: Python<'_>, limit: f64) -> Result<bool> {
        let has_ended = self.outcome.get()?.ended.wait(py, seconds(limit)?)?;
        warnings::deliver(py)?;
        Ok(has_ended)
    }

    /// What a job that has ended has raised.
    fn error(&self, py: Python<'_>) -> Result<Option<Py<PyBaseException>>> {
        let outcome = self.outcome.get()?;
        if let (Some(failure), None) = (outcome.failure.get(), outcome.exception.get()) {
            // Making the exception runs Python, so another thread may be first.
            let _ = outcome.exception.set(PyErr::from(failure.clone_ref(py)).into_value(py));
        }
        Ok(outcome.exception.get().map(|it| it.clone_ref(py)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
        visit.call(self.outcome.get().ok().and_then(|it| it.exception.get()))
    }

    /// Has the queue's thread call `callback` after the job and before the next, unless the job has ended.
    fn then(&self, callback: &Bound<'_, PyAny>) -> Result<bool> {
        let mut callbacks = lock(&self.outcome.get()?.callbacks);
        let is_in_time = callbacks.is_some();
        callbacks.iter_mut().for_each(|it| it.push(callback.clone().unbind()));
        Ok(is_in_time)
    }
}
