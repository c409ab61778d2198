//! SQLite and `fork`. SQLite keeps one record of its locks on each file for the whole process, which a
//! child inherits without the locks. So a fork waits until no thread is in SQLite, and a child closes
//! its parent's connections before it opens one.

use std::sync::{
    Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError,
    TryLockResult, Weak,
};

use device_backend::process::{Birth, hold_across_forks};
use rusqlite::Connection;

use super::{Fault, Outcome};
use crate::{Error, lock};

type Slot = Mutex<Option<Connection>>;

static IN_SQLITE: RwLock<()> = RwLock::new(());
static OPEN: Mutex<Vec<(Birth, Weak<Slot>)>> = Mutex::new(Vec::new());

fn keep_out() -> RwLockWriteGuard<'static, ()> {
    IN_SQLITE.write().unwrap_or_else(PoisonError::into_inner)
}

fn enter() -> RwLockReadGuard<'static, ()> {
    IN_SQLITE.read().unwrap_or_else(PoisonError::into_inner)
}

fn at_once<T>(guard: TryLockResult<T>) -> Outcome<T> {
    match guard {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(it)) => Ok(it.into_inner()),
        Err(TryLockError::WouldBlock) => Err(Fault::Busy),
    }
}

/// A connection that no fork finds in use. What uses one must not use another meanwhile.
pub(super) struct Guarded(Arc<Slot>);

impl Guarded {
    pub(super) fn open(open: impl FnOnce() -> Outcome<Connection>) -> Outcome<Self> {
        hold_across_forks!(RwLockWriteGuard<'static, ()> = keep_out());
        let (birth, _entered) = (Birth::now(), enter());
        let mut all = lock(&OPEN);
        for (_, slot) in all.extract_if(.., |it| it.0.is_inherited() || it.1.strong_count() == 0) {
            slot.upgrade().inspect(|slot| drop(lock(slot).take()));
        }
        let slot = Arc::new(Mutex::new(Some(open()?)));
        all.push((birth, Arc::downgrade(&slot)));
        Ok(Self(slot))
    }

    /// Runs `work` on the connection. It returns `Fault::Busy` instead of waiting for it.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Connection) -> Outcome<T>) -> Outcome<T> {
        // A fork or another user may be waiting for a disk.
        let (_entered, mut slot) = (at_once(IN_SQLITE.try_read())?, at_once(self.0.try_lock())?);
        let inherited = || Error::Invalid("a forked child can't use its parent's cache".into());
        work(slot.as_mut().ok_or_else(inherited)?)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let _entered = enter();
        lock(&self.0).take();
    }
}
