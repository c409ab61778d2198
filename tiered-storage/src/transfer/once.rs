//! An outcome that is set once, and the callbacks that wait for it.

use std::{mem, sync::Mutex};

use crate::{Result, lock};

type Waiter<T> = Box<dyn FnOnce(Result<T>) + Send>;

pub(crate) struct OnceResult<T>(Mutex<State<T>>);

enum State<T> {
    Closed(Vec<Waiter<T>>),
    Open(Result<T>),
}

impl<T: Clone> OnceResult<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State::Closed(Vec::new())))
    }

    pub(crate) fn outcome(&self) -> Option<Result<T>> {
        match &*lock(&self.0) {
            State::Closed(_) => None,
            State::Open(outcome) => Some(outcome.clone()),
        }
    }

    /// Calls `then`, at once or on the thread that sets the outcome.
    pub(crate) fn when_open(&self, then: impl FnOnce(Result<T>) + Send + 'static) {
        let outcome = match &mut *lock(&self.0) {
            State::Closed(waiters) => return waiters.push(Box::new(then)),
            State::Open(outcome) => outcome.clone(),
        };
        then(outcome);
    }

    /// Only the first call counts. It may run wakers, so hold no lock.
    pub(crate) fn open(&self, outcome: Result<T>) {
        let mut state = lock(&self.0);
        let State::Closed(waiters) = &mut *state else { return };
        let waiters = mem::take(waiters);
        *state = State::Open(outcome.clone());
        drop(state);
        for waiter in waiters {
            // One user's panicking waker must not strand the others.
            device_backend::process::contain(|| waiter(outcome.clone()));
        }
    }
}
