//! One process-wide lock around the driver calls that can deadlock against a running collective.
//!
//! Freeing device memory or unregistering host memory waits for every running kernel, and holds up
//! other threads' launches meanwhile. If one of those kernels is a collective that needs another
//! launch to finish, neither ends. memlane takes this lock around every allocation, free,
//! registration and unregistration. An application that launches collectives takes it around its
//! own calls with [`lock`], or, if it has such a lock already, hands that over with [`install`].
//!
//! Creating a [`Communicator`](crate::Communicator), launching on it and destroying it take the lock.
//! Aborting it doesn't. While a communicator has work in flight, memlane defers its own frees and
//! unregistrations. It can't defer the application's: if one of those holds the lock while it waits for
//! that work, no further launch can start.
//!
//! ```
//! let guard = device_backend::driver_lock::lock();
//! // Launch a collective. The lock is re-entrant, so this thread may still allocate:
//! let _memory = device_backend::Device::host().alloc(4096)?;
//! drop(guard);
//! # Ok::<(), device_backend::Error>(())
//! ```

use std::{
    marker::PhantomData,
    sync::{Condvar, Mutex, MutexGuard, OnceLock},
};

use crate::{Error, Result, process::fork, sync};

/// A re-entrant lock of the application's own.
///
/// # Safety
///
/// No two threads may hold it at once: pools rely on that to grow. Neither method may unwind.
pub unsafe trait DriverLock: Send + Sync + 'static {
    /// Blocks until this thread holds the lock. The thread may hold it already.
    fn lock(&self);

    /// Undoes one [`lock`](Self::lock).
    ///
    /// # Safety
    ///
    /// This thread must hold the lock.
    unsafe fn unlock(&self);
}

static LOCK: OnceLock<Box<dyn DriverLock>> = OnceLock::new();

/// Makes `lock` the driver lock of this process.
///
/// # Errors
///
/// Fails once a lock has been installed or taken, as the first allocation takes it.
pub fn install(lock: impl DriverLock) -> Result<()> {
    LOCK.set(Box::new(lock)).map_err(|_| {
        Error::Invalid(
            "the driver lock is already in use; install yours once, before the first allocation"
                .into(),
        )
    })
}

/// Takes the driver lock, until the guard is dropped.
pub fn lock() -> Guard {
    fork::watch();
    LOCK.get_or_init(|| Box::new(Reentrant)).lock();
    Guard { on_this_thread: PhantomData }
}

/// Holds the driver lock.
#[derive(Debug)]
#[must_use = "the lock is released when the guard is dropped"]
pub struct Guard {
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Some(lock) = LOCK.get() {
            // SAFETY: a guard is made only after locking, and can't leave its thread.
            unsafe { lock.unlock() }
        }
    }
}

/// The lock of a process that installs none.
struct Reentrant;

static HOLDER: Mutex<Holder> = Mutex::new(Holder { thread: 0, depth: 0 });
static RELEASED: Condvar = Condvar::new();

pub(crate) struct Holder {
    thread: libc::pthread_t,
    depth: usize,
}

pub(crate) fn holder() -> MutexGuard<'static, Holder> {
    sync::lock(&HOLDER)
}

impl Holder {
    /// Releases the lock in a forked child, unless the thread that forked was holding it.
    pub(crate) fn forget_other_threads(&mut self) {
        // SAFETY: always safe.
        if self.thread != unsafe { libc::pthread_self() } {
            self.depth = 0;
        }
    }
}

// SAFETY: `HOLDER` names the one thread that holds it.
unsafe impl DriverLock for Reentrant {
    fn lock(&self) {
        // SAFETY: always safe. Unlike `thread::current`, it works in thread-local destructors.
        let thread = unsafe { libc::pthread_self() };
        let mut holder = sync::wait_while(&RELEASED, holder(), |holder| {
            holder.depth > 0 && holder.thread != thread
        });
        *holder = Holder { thread, depth: holder.depth + 1 };
    }

    unsafe fn unlock(&self) {
        let mut holder = holder();
        holder.depth -= 1;
        if holder.depth == 0 {
            RELEASED.notify_one();
        }
    }
}
