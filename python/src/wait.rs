//! Waits that release the GIL and answer Ctrl-C.

use std::time::{Duration, Instant};

use device_backend::{Pending, Stream};
use pyo3::prelude::*;

use crate::{
    error::{Failure, Result},
    warnings,
};

/// How often a wait checks for signals.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Waits for `pending`. If a signal handler raises, the work continues in the background, and keeps
/// what it owns.
pub(crate) fn wait<T: Send, E>(py: Python<'_>, pending: Pending<T, E>) -> Result<T>
where
    E: From<device_backend::Error> + Send,
    Failure: From<E>,
{
    while !pending.is_done() {
        if !py.detach(|| pending.wait_timeout(TICK)) {
            py.check_signals()?;
        }
    }
    warnings::deliver(py)?;
    Ok(pending.wait()?)
}

/// [`wait`], for all the work that is queued on the GPUs. That may include a receive whose peer
/// waits for this thread, so it has a deadline, which is as long as a group's.
pub(crate) fn for_gpus<E>(py: Python<'_>, pending: Pending<(), E>) -> Result<()>
where
    E: From<device_backend::Error> + Send,
    Failure: From<E>,
{
    let (start, waited) = (Instant::now(), Duration::from_secs(300));
    while !py.detach(|| pending.wait_timeout(TICK)) {
        py.check_signals()?;
        if start.elapsed() > waited {
            let message = "ending a lease waited 5 minutes for the work that is queued on the GPUs; \
                           a receive that is pending there may be waiting for this process";
            let class = py.import("memlane._errors")?.getattr("DeadlineError")?;
            return Err(PyErr::from_value(class.call1((message, "Timeout"))?).into());
        }
    }
    wait(py, pending)
}

/// Waits for the work that is on a stream.
pub(crate) fn synchronize(py: Python<'_>, stream: &Stream) -> Result<()> {
    let event = stream.record();
    if event.is_done() {
        return Ok(event.wait()?);
    }
    let (pending, completer) = Pending::channel();
    stream.after(|outcome| completer.complete(outcome));
    wait(py, pending)
}

/// Runs a call that has no handle to wait on, such as pinning gigabytes, on a thread of its own.
pub(crate) fn run<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    wait(py, start(call)?)
}

/// Runs a call that copies `len` bytes of the tensor that `owner` keeps alive. A short copy runs on
/// this thread, and a long one on another, so that Ctrl-C can end the wait.
pub(crate) fn copy(
    py: Python<'_>,
    len: usize,
    owner: Py<PyAny>,
    call: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    if len > 32 << 20 {
        // The owner comes back, to be dropped with the GIL.
        return run(py, || call().map(|()| owner)).map(drop);
    }
    py.detach(call)?;
    Ok(warnings::deliver(py)?)
}

/// Starts a call on a thread of its own.
pub(crate) fn start<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Pending<T, Failure>> {
    let (pending, completer) = Pending::<T, Failure>::channel();
    let thread = std::thread::Builder::new().name("memlane-python".into());
    thread.spawn(|| completer.complete(call())).map_err(no_thread)?;
    Ok(pending)
}

/// The error that the crates give when the system refuses a thread.
pub(crate) fn no_thread(error: std::io::Error) -> Failure {
    let (code, message) = (error.raw_os_error().unwrap_or(0), error.to_string());
    device_backend::Error::Driver { call: "pthread_create", code, message }.into()
}
