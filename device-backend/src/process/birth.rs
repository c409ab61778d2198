//! Tells a forked child from the process that made something.

use std::sync::{
    Once,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// How many forks lie between the first process and this one. Unlike a process id, it tells parent
/// from child across PID namespaces too.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// The process that something was made in.
///
/// A forked child has none of its parent's threads, may find their locks held, and may not call a GPU's
/// driver. Keep a `Birth` beside such state, and neither use nor drop the state once it is inherited.
#[derive(Debug, Clone, Copy)]
pub struct Birth(u64);

impl Birth {
    /// This process.
    pub fn now() -> Self {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Relaxed);
        }
        static COUNTING: Once = Once::new();
        COUNTING.call_once(|| {
            // SAFETY: the handler lives as long as this code is loaded, and libc forgets it after that.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(GENERATION.load(Relaxed))
    }

    /// A number that is greater in a forked child than in its parent, to keep in a key or an atomic.
    pub fn generation(self) -> u64 {
        self.0
    }

    /// Whether this is a forked child of that process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}
