//! One group's records in a rendezvous, through calls that block and can be given up.

use std::{fmt, io, sync::Arc, time::Duration};

use super::{Deadline, Rendezvous, doze};
use crate::{Error, Pending, Result, error::failed, names::digest};

pub(super) const MAX_VALUE: u64 = 64 << 10;

/// Starts every record, with the version of the records and of what the wires carry.
pub(super) const MAGIC: &str = "memlane 1\n";

/// How often a wait for the store asks whether to go on.
const TICK: Duration = Duration::from_millis(10);
const LONGEST_NAP: Duration = Duration::from_millis(200);

/// The timeout for a call to the store whose result nothing depends on.
const BRIEF: Duration = Duration::from_secs(1);

/// Fails once a wait should end.
pub(super) type GoOn<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone)]
pub(crate) struct Store {
    rendezvous: Arc<dyn Rendezvous>,
    prefix: String,
}

impl Store {
    pub(crate) fn new(rendezvous: impl Rendezvous) -> Self {
        Self { rendezvous: Arc::new(rendezvous), prefix: String::new() }
    }

    pub(crate) fn of_group(&self, name: &str) -> Self {
        Self { rendezvous: self.rendezvous.clone(), prefix: digest(name) }
    }

    pub(super) fn set(&self, key: &str, record: &str, go_on: GoOn<'_>) -> Result<()> {
        let ((store, key), value) = (self.at(key), [MAGIC, record].concat());
        self.ask(async move { store.set(&key, value.as_bytes()).await }, go_on)
    }

    /// A value that is no record of this version counts as absent.
    pub(super) fn get(&self, key: &str, go_on: GoOn<'_>) -> Result<Option<String>> {
        let (store, key) = self.at(key);
        let value = self.ask(async move { store.get(&key).await }, go_on)?;
        Ok(value.and_then(|value| Some(str::from_utf8(&value).ok()?.strip_prefix(MAGIC)?.into())))
    }

    /// Tries to remove a key. A key that remains is harmless.
    pub(super) fn remove(&self, key: &str) {
        let (store, key) = self.at(key);
        let _ = self.ask(async move { store.remove(&key).await }, &briefly());
    }

    fn at(&self, key: &str) -> (Arc<dyn Rendezvous>, String) {
        (self.rendezvous.clone(), format!("{}-{key}", self.prefix))
    }

    fn ask<T: Send + 'static>(
        &self,
        call: impl Future<Output = io::Result<T>> + Send + 'static,
        go_on: GoOn<'_>,
    ) -> Result<T> {
        let (answer, completer) = Pending::<_, Error>::channel();
        let task = Box::pin(async move { completer.complete(Ok(call.await)) });
        device_backend::process::contain(|| self.rendezvous.spawn(task));
        while !answer.wait_timeout(TICK) {
            go_on()?;
        }
        let answer = answer.wait().unwrap_or_else(|_| {
            Err(io::Error::other(
                "its task panicked or was dropped; a store that needs a runtime must implement \
                 `Rendezvous::spawn` with a handle to one that runs",
            ))
        });
        answer.map_err(failed("use the rendezvous"))
    }
}

/// Polls a store until `look` returns a value.
pub(super) fn poll<T>(go_on: GoOn<'_>, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    doze(LONGEST_NAP, || match look()? {
        None => go_on().map(|()| None),
        found => Ok(found),
    })
}

pub(super) fn briefly() -> impl Fn() -> Result<()> {
    let deadline = Deadline::after(BRIEF);
    move || deadline.check(Vec::new)
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
