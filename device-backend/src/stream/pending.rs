//! The handle that every long operation returns.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Condvar, Mutex, PoisonError},
    task::{Context, Poll, Waker},
    time::Duration,
};

use crate::{
    Error,
    process::Birth,
    sync::{lock, wait_while},
};

/// Work that has been submitted. Await it under any executor, or [`wait`](Self::wait) for it.
///
/// The work goes on whether or not it is polled. Dropping or forgetting the handle only detaches
/// it: whatever runs the work owns its buffers, and drops the result when it ends.
#[must_use = "the work goes on, but its result and any error are lost"]
pub struct Pending<T, E = Error>(Arc<ResultCell<T, E>>);

/// Resolves a [`Pending`]. The code that runs the work keeps it.
///
/// Dropping it unused resolves the handle with [`Error::Panicked`], so nobody waits for ever.
pub struct Completer<T, E: From<Error> = Error>(Option<Arc<ResultCell<T, E>>>);

struct ResultCell<T, E> {
    state: Mutex<ResultState<T, E>>,
    finished: Condvar,
    /// A forked child has no thread that would end the work, and may find `state` locked.
    birth: Birth,
}

struct ResultState<T, E> {
    done: bool,
    result: Option<Result<T, E>>,
    waker: Option<Waker>,
    /// Whether a thread has blocked on `finished`. If none has, the system call to notify it is
    /// skipped.
    has_slept: bool,
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Returns a handle and the [`Completer`] that resolves it, for libraries that run long work of
    /// their own.
    pub fn channel() -> (Self, Completer<T, E>) {
        let state = ResultState { done: false, result: None, waker: None, has_slept: false };
        let slot = Arc::new(ResultCell {
            state: Mutex::new(state),
            finished: Condvar::new(),
            birth: Birth::now(),
        });
        (Self(slot.clone()), Completer(Some(slot)))
    }

    /// A handle that has its result already.
    pub fn ready(result: Result<T, E>) -> Self {
        let (pending, completer) = Self::channel();
        completer.complete(result);
        pending
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.0.birth.is_inherited() || lock(&self.0.state).done
    }

    /// Blocks until the work has ended, and returns its result.
    pub fn wait(self) -> Result<T, E> {
        self.check_process()?;
        let mut state = lock(&self.0.state);
        state.has_slept = true;
        wait_while(&self.0.finished, state, |state| !state.done).take()
    }

    /// Blocks until the work has ended or `timeout` has passed, and says whether it has ended.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        if self.0.birth.is_inherited() {
            return true;
        }
        let mut state = lock(&self.0.state);
        state.has_slept = true;
        let waited = self.0.finished.wait_timeout_while(state, timeout, |state| !state.done);
        waited.unwrap_or_else(PoisonError::into_inner).0.done
    }

    fn check_process(&self) -> Result<(), Error> {
        match self.0.birth.is_inherited() {
            true => Err(Error::Invalid("a forked child can't wait for its parent's work".into())),
            false => Ok(()),
        }
    }
}

impl<T, E: From<Error>> ResultState<T, E> {
    fn take(&mut self) -> Result<T, E> {
        self.result.take().unwrap_or_else(|| {
            Err(Error::Invalid("this work's result has been taken already".into()).into())
        })
    }
}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.check_process()?;
        // Cloning and dropping a waker run the executor's code, so neither is under the lock.
        let mut waker = Some(context.waker().clone());
        let mut state = lock(&self.0.state);
        if state.done {
            return Poll::Ready(state.take());
        }
        std::mem::swap(&mut state.waker, &mut waker);
        Poll::Pending
    }
}

impl<T, E: From<Error>> Completer<T, E> {
    /// Resolves the handle. This may run a waker or drop `result`, so hold no lock.
    pub fn complete(mut self, result: Result<T, E>) {
        if let Some(slot) = self.0.take() {
            slot.resolve(result);
        }
    }

    /// Whether the handle has been dropped, so that nobody will see the result.
    pub fn is_detached(&self) -> bool {
        self.0.as_ref().is_none_or(|slot| Arc::strong_count(slot) == 1)
    }
}

impl<T, E> ResultCell<T, E> {
    fn resolve(&self, result: Result<T, E>) {
        let mut state = lock(&self.state);
        (state.done, state.result) = (true, Some(result));
        let (waker, has_slept) = (state.waker.take(), state.has_slept);
        drop(state);
        if has_slept {
            self.finished.notify_all();
        }
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<T, E: From<Error>> Drop for Completer<T, E> {
    fn drop(&mut self) {
        if let Some(slot) = self.0.take() {
            slot.resolve(Err(Error::Panicked.into()));
        }
    }
}

impl<T, E> fmt::Debug for Pending<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done = self.0.birth.is_inherited() || lock(&self.0.state).done;
        f.debug_struct("Pending").field("done", &done).finish()
    }
}

impl<T, E: From<Error>> fmt::Debug for Completer<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completer").field("detached", &self.is_detached()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::SeqCst},
        task::Wake,
    };

    use super::*;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }

    #[test]
    fn only_the_latest_waker_is_woken() {
        let (mut pending, completer) = Pending::<u32>::channel();
        let counts = [Arc::<Count>::default(), Arc::default()];
        let mut poll = |count: &Arc<Count>| {
            Pin::new(&mut pending).poll(&mut Context::from_waker(&count.clone().into()))
        };
        assert!(counts.iter().all(|count| poll(count).is_pending()));
        completer.complete(Ok(7));
        assert_eq!(counts.each_ref().map(|count| count.0.load(SeqCst)), [0, 1]);
        assert_eq!(poll(&counts[1]), Poll::Ready(Ok(7)));
        assert!(matches!(poll(&counts[1]), Poll::Ready(Err(Error::Invalid(_)))));
    }

    #[test]
    fn a_dropped_completer_is_an_error_and_not_a_hang() {
        let (pending, completer) = Pending::<u32>::channel();
        assert!(!pending.wait_timeout(Duration::from_millis(1)));
        std::thread::spawn(|| drop(completer));
        assert_eq!(pending.wait(), Err(Error::Panicked));
    }

    #[test]
    fn a_forked_child_gets_an_error_for_its_parents_work() {
        let (pending, _completer) = Pending::<u32>::channel();
        let mut status = 0;
        // SAFETY: the child only waits, and leaves without running any destructor.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                libc::_exit(i32::from(!matches!(pending.wait(), Err(Error::Invalid(_)))));
            }
            assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
        }
        assert_eq!(status, 0);
    }

    #[test]
    fn a_detached_result_is_dropped() {
        let (pending, completer) = Pending::<Arc<()>>::channel();
        let value = Arc::new(());
        assert!(!completer.is_detached());
        drop(pending);
        assert!(completer.is_detached());
        completer.complete(Ok(value.clone()));
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
