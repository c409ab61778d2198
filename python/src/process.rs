//! Keeps a forked child, such as a DataLoader's worker, away from its parent's objects.
//!
//! The child has none of their threads, may find their locks held, and may not call the driver.

use std::mem::ManuallyDrop;

use device_backend::process::Birth;

use crate::error::{Result, invalid};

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
