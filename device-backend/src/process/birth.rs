//! Detects that a value was made before a fork, in the parent of the current process.

use std::sync::{
    Once,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// How many forks lie between the first process and this one. Process ids aren't used, since a parent
/// and its child can have the same id in different PID namespaces.
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Remembers which process a value was made in.
///
/// A forked child has none of its parent's threads, may find their locks held, and may not call a GPU's
/// driver. Store a `Birth` with any state that depends on those. If it
/// [`is_inherited`](Self::is_inherited), neither use nor drop that state.
#[derive(Debug, Clone, Copy)]
pub struct Birth(u64);

impl Birth {
    /// Remembers the current process.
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

    /// A number that is greater in a forked child than in its parent. Unlike a `Birth`, it can be
    /// stored in an atomic or used as a key.
    pub fn generation(self) -> u64 {
        self.0
    }

    /// Whether the current process was forked from the one that called [`now`](Self::now).
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}
