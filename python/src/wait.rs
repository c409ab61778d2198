//! Waits that release the GIL and answer Ctrl-C.

use std::time::Duration;

use device_backend::{Pending, Stream};
use pyo3::prelude::*;

use crate::{
    error::{Failure, Result},
    warnings,
};

/// How soon a signal is answered.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// If a signal's handler raises, the work is detached: it goes on, and keeps what it owns.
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
    let (pending, completer) = Pending::<T, Failure>::channel();
    let thread = std::thread::Builder::new().name("memlane-python".into());
    thread.spawn(|| completer.complete(call())).map_err(no_thread)?;
    wait(py, pending)
}

/// The error that the crates give when the system refuses a thread.
pub(crate) fn no_thread(error: std::io::Error) -> Failure {
    let (code, message) = (error.raw_os_error().unwrap_or(0), error.to_string());
    device_backend::Error::Driver { call: "pthread_create", code, message }.into()
}
