//! Keeps a forked child, such as a DataLoader's worker, away from its parent's objects.
//!
//! The child has none of their threads, may find their locks held, and may not call the driver.

use std::{any::Any, cell::RefCell, mem::ManuallyDrop, sync::Once};

use device_backend::process::Birth;

use crate::{
    error::{Result, invalid},
    region::allocator,
    warnings,
};

thread_local! {
    /// The guards of the global locks, while this thread forks.
    static FORKING: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// Has the global locks held across each fork, so that a child never finds one locked by a thread that
/// it doesn't have.
pub(crate) fn watch_forks() {
    extern "C" fn before() {
        let _ = FORKING
            .try_with(|it| it.replace(Some(Box::new((allocator::pause(), warnings::pause())))));
    }
    extern "C" fn after() {
        let _ = FORKING.try_with(RefCell::take);
    }
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        // SAFETY: Python never unloads an extension.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    });
}

/// A value that a forked child can't use, and doesn't drop.
pub(crate) struct Local<T> {
    value: ManuallyDrop<T>,
    birth: Birth,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), birth: Birth::now() }
    }

    pub(crate) fn get(&self) -> Result<&T> {
        if !self.birth.is_inherited() {
            return Ok(&self.value);
        }
        Err(invalid("a forked child can't use its parent's memlane objects; make its own"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // SAFETY: it is never used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
