//! The threads on which calls wait, so that their callers needn't.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::Duration,
};

use device_backend::process::contain;

use crate::lock;

const MOST_THREADS: usize = 32;
const IDLE: Duration = Duration::from_secs(1);

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    calls: VecDeque<Call>,
    threads: usize,
    idle: usize,
    is_closed: bool,
}

/// Its threads come with the calls, and end when there have been none for a while.
#[derive(Default)]
pub(super) struct Calls(Arc<(Mutex<State>, Condvar)>);

impl Calls {
    pub(super) fn run(&self, call: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.0);
        state.calls.push_back(Box::new(call));
        self.0.1.notify_one();
        if state.calls.len() > state.idle && state.threads < MOST_THREADS {
            let shared = self.0.clone();
            let started = thread::Builder::new().name("memlane-cache".into());
            state.threads +=
                usize::from(started.spawn(move || serve(&shared.0, &shared.1)).is_ok());
        }
        if state.threads == 0 {
            let call = state.calls.pop_back();
            drop(state);
            call.into_iter().for_each(|call| call());
        }
    }
}

impl Drop for Calls {
    fn drop(&mut self) {
        lock(&self.0.0).is_closed = true;
        self.0.1.notify_all();
    }
}

fn serve(mutex: &Mutex<State>, arrived: &Condvar) {
    loop {
        let mut state = lock(mutex);
        state.idle += 1;
        let woken =
            arrived.wait_timeout_while(state, IDLE, |it| it.calls.is_empty() && !it.is_closed);
        state = woken.unwrap_or_else(PoisonError::into_inner).0;
        state.idle -= 1;
        let Some(call) = state.calls.pop_front() else {
            state.threads -= 1;
            return;
        };
        drop(state);
        contain(call);
    }
}
