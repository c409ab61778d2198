//! Host functions on a stream, and what their panics do to the work behind them.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use crate::{Error, Result, Stream, memory::reclaim, process::contain};

thread_local! {
    static RUNNING: Cell<bool> = const { Cell::new(false) };
    /// Whether a function has panicked in the graph that this thread has just run.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a [`Stream::call`], where the driver may not be called. A
/// destructor that needs the driver checks this, and leaves its work to another thread.
pub fn in_host_function() -> bool {
    RUNNING.get()
}

/// Which of a stream's host functions have failed. They are numbered from 0 as they are queued.
pub(crate) struct Poison {
    queued: AtomicU64,
    ended: AtomicU64,
    first_failed: AtomicU64,
}

impl Poison {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { queued: 0.into(), ended: 0.into(), first_failed: u64::MAX.into() })
    }

    pub(crate) fn queued(&self) -> u64 {
        self.queued.load(SeqCst)
    }

    /// Fails if one of the first `count` host functions has failed.
    pub(crate) fn check(&self, count: u64) -> Result<()> {
        if self.first_failed.load(SeqCst) < count { Err(Error::Panicked) } else { Ok(()) }
    }

    /// Makes later waits for `stream` fail if one of the first `count` host functions does. `stream`
    /// has just been told to wait for them.
    pub(crate) fn pass_on(self: &Arc<Self>, count: u64, stream: &Stream) -> Result<()> {
        // In this order, equal counts mean that there was a moment with none outstanding.
        if self.ended.load(SeqCst) == self.queued() {
            return self.check(count);
        }
        // A graph would run the function at every launch, and it can run only once.
        stream.check_not_capturing("wait for an event from outside the capture")?;
        let this = self.clone();
        stream.queue_host_fn(move || this.check(count).is_ok())
    }
}

/// A user's function in a graph. The stream's thread drops it if a launch outlives the graph, so a
/// panic in its destructor must be caught too.
struct Repeated<F: Fn()>(Option<F>);

impl<F: Fn()> Repeated<F> {
    /// Returns `None` if the function panics.
    fn run(&self) -> Option<()> {
        self.0.as_ref().and_then(contain)
    }
}

impl<F: Fn()> Drop for Repeated<F> {
    fn drop(&mut self) {
        contain(|| drop(self.0.take()));
    }
}

impl Stream {
    /// Queues a host function, which later work on the stream waits for. On the host backend this
    /// is how a kernel is launched.
    ///
    /// The function must not call the driver or wait for other queued work, though it may drop
    /// memory and leases. If it panics, every wait for work behind it, on any stream, fails with
    /// [`Error::Panicked`]. A stream that is capturing refuses it.
    pub fn call(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        self.check_not_capturing("queue a function that runs only once")?;
        self.queue_host_fn(|| contain(function).is_some())
    }

    /// Like [`call`](Self::call), but the function can be captured, and then runs at each launch of the
    /// graph. On the host backend this is how a kernel is added to a graph.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the stream is a GPU's, and is capturing.
    pub fn call_repeatedly(&self, function: impl Fn() + Send + Sync + 'static) -> Result<()> {
        if !self.is_capturing() {
            return self.call(function);
        }
        let function = Repeated(Some(function));
        let repeated = move || {
            RUNNING.set(true);
            if reclaim::freeing_later(|| function.run()).is_none() {
                HAS_PANICKED.set(true);
            }
            RUNNING.set(false);
        };
        // SAFETY: the stream is alive.
        unsafe { self.device().graphs()?.capture_call(self.raw(), Box::new(repeated)) }
    }

    /// Makes a panic in the graph that has just been launched fail the waits behind it.
    pub(crate) fn report_repeated_calls(&self) {
        // The host backend fails this call only when its waits fail too, so no error is lost.
        let _ = self.queue_host_fn(|| !HAS_PANICKED.take());
    }

    /// `succeeds` must not unwind.
    fn queue_host_fn(&self, succeeds: impl FnOnce() -> bool + Send + 'static) -> Result<()> {
        let poison = self.poison().clone();
        let number = poison.queued.fetch_add(1, SeqCst);
        let function = Box::new(move || {
            RUNNING.set(true);
            reclaim::freeing_later(|| {
                if !succeeds() {
                    poison.first_failed.fetch_min(number, SeqCst);
                }
            });
            RUNNING.set(false);
            poison.ended.fetch_add(1, SeqCst);
        });
        // SAFETY: the stream is alive.
        let queued = unsafe { self.device().backend().call(self.raw(), function) };
        queued.inspect_err(|_| _ = self.poison().ended.fetch_add(1, SeqCst))
    }
}
