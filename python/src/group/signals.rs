//! Blocking calls that stay on the caller's thread, and still answer Ctrl-C.

use std::{cell::Cell, rc::Rc};

use local_coll::{AbortHandle, interruptible};
use pyo3::prelude::*;

use crate::{error::Result, warnings};

/// Runs `call` without the GIL. If a signal's handler raises while it waits, that is its error: the
/// group is aborted if one is given, and otherwise the call ends as at its deadline.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    abort: Option<AbortHandle>,
    call: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let result = py.detach(|| {
        let raised = Rc::new(Cell::new(None));
        let (kept, mut has_raised) = (raised.clone(), false);
        let should_stop = move || {
            if !has_raised && let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
                kept.set(Some(error));
                has_raised = true;
                abort.iter().for_each(AbortHandle::abort);
            }
            has_raised && abort.is_none()
        };
        let result = interruptible(should_stop, call);
        raised.take().map_or(result, |error| Err(error.into()))
    })?;
    warnings::deliver(py)?;
    Ok(result)
}
