//! The store's threads for work on bytes: copies, checksums and coding.

use std::{
    collections::VecDeque,
    fmt, io,
    num::NonZero,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
};

use device_backend::{
    Device,
    process::{Birth, contain},
};

use crate::lock;

/// More than this many would outrun any link, and most hosts' memory.
const MOST: usize = 16;

type Task = Box<dyn FnOnce() + Send>;

/// A pool that starts a thread only for a task that finds none idle.
///
/// Dropping it never waits. Its threads finish every task, and then end.
pub(crate) struct Cores(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    called: Condvar,
    most: usize,
    /// The threads run on its NUMA node.
    near: Device,
    birth: Birth,
}

#[derive(Default)]
struct State {
    first: VecDeque<Task>,
    later: VecDeque<Task>,
    threads: usize,
    /// The sleeping threads that no wake-up is meant for yet.
    idle: usize,
    /// The wake-ups that no sleeping thread has taken yet.
    calls: usize,
    closed: bool,
}

impl Cores {
    /// Up to one thread for each core that the process may use, less one in eight. The threads that
    /// hand out the work and queue its copies would otherwise wait a time slice for a core.
    pub(crate) fn new(near: &Device) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self::on(near, (cores - cores / 8).min(MOST))
    }

    fn on(near: &Device, most: usize) -> Self {
        let (state, called, near) = (Mutex::default(), Condvar::new(), near.clone());
        Self(Arc::new(Shared { state, called, most, near, birth: Birth::now() }))
    }

    /// How many tasks can run at once.
    pub(crate) fn count(&self) -> usize {
        self.0.most
    }

    /// Tasks start in order, and must not wait for each other. Where the system refuses even one
    /// thread, the task runs inside this call, so the caller must hold no lock that it takes.
    pub(crate) fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.state);
        state.later.push_back(Box::new(task));
        self.find_thread(state, Self::start_thread);
    }

    /// Like [`spawn`](Self::spawn), but the task goes ahead of all waiting tasks from `spawn`.
    pub(crate) fn spawn_first(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0.state);
        state.first.push_back(Box::new(task));
        self.find_thread(state, Self::start_thread);
    }

    fn find_thread(&self, mut state: MutexGuard<'_, State>, start: fn(&Self) -> io::Result<()>) {
        if state.idle > 0 {
            (state.idle, state.calls) = (state.idle - 1, state.calls + 1);
            drop(state);
            self.0.called.notify_one();
        } else if state.threads < self.0.most {
            state.threads += 1;
            drop(state);
            if let Err(error) = start(self) {
                tracing::debug!(%error, "a thread for copies and checksums could not be started");
                self.do_without_thread();
            }
        }
    }

    /// Every thread of the pool starts here.
    fn start_thread(&self) -> io::Result<()> {
        let shared = Arc::clone(&self.0);
        thread::Builder::new().name("memlane-core".into()).spawn(move || shared.work()).map(drop)
    }

    /// Others may have left their tasks to the thread that didn't start, so this runs those too.
    fn do_without_thread(&self) {
        let mut state = lock(&self.0.state);
        state.threads -= 1;
        while state.threads == 0
            && let Some(task) = state.next()
        {
            drop(state);
            contain(task);
            state = lock(&self.0.state);
        }
    }
}

impl State {
    fn next(&mut self) -> Option<Task> {
        self.first.pop_front().or_else(|| self.later.pop_front())
    }
}

impl Shared {
    fn work(&self) {
        self.near.keep_thread_near();
        let mut state = lock(&self.state);
        loop {
            if let Some(task) = state.next() {
                drop(state);
                contain(task);
                state = lock(&self.state);
            } else if state.closed {
                return;
            } else {
                state.idle += 1;
                state = (self.called.wait_while(state, |it| it.calls == 0 && !it.closed))
                    .unwrap_or_else(PoisonError::into_inner);
                state.calls = state.calls.saturating_sub(1);
            }
        }
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        // A forked child has none of the threads, and one of them may have held the lock.
        if !self.0.birth.is_inherited() {
            lock(&self.0.state).closed = true;
            self.0.called.notify_all();
        }
    }
}

impl fmt::Debug for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cores").field("count", &self.count()).finish_non_exhaustive()
    }
}

#[cfg(test)]
impl Cores {
    pub(crate) fn with_count(most: usize) -> Self {
        Self::on(&Device::host(), most)
    }

    /// How many threads there are, and how many of them are awake.
    pub(crate) fn threads(&self) -> (usize, usize) {
        let state = lock(&self.0.state);
        (state.threads, state.threads - state.idle)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn threads_start_only_for_tasks_that_find_none_idle() {
        let cores = Cores::with_count(3);
        assert_eq!(cores.threads(), (0, 0));
        for _ in 0..5 {
            cores.spawn(|| ());
            while cores.threads().1 > 0 {
                thread::yield_now();
            }
        }
        assert_eq!(cores.threads(), (1, 0));

        let all = Arc::new(Barrier::new(4));
        for all in [all.clone(), all.clone(), all.clone()] {
            cores.spawn(move || _ = all.wait());
        }
        cores.spawn(|| ());
        assert_eq!(cores.threads(), (3, 3));
        all.wait();
    }

    #[test]
    fn first_tasks_overtake_and_all_run_after_a_panic_and_a_drop() {
        let (cores, (open, gate)) = (Cores::with_count(1), mpsc::channel::<()>());
        let (sender, order) = mpsc::channel();
        let say = |number: u8| {
            let sender = sender.clone();
            move || sender.send(number).unwrap()
        };
        cores.spawn_first(move || gate.recv().expect("this panic is planned"));
        cores.spawn(say(3));
        cores.spawn_first(say(1));
        cores.spawn(say(4));
        cores.spawn_first(say(2));
        let shared = Arc::downgrade(&cores.0);
        drop((cores, open, sender));
        assert_eq!(order.iter().collect::<Vec<_>>(), [1, 2, 3, 4]);
        while shared.strong_count() > 0 {
            thread::yield_now();
        }
    }

    #[test]
    fn the_caller_does_the_work_if_no_thread_starts() {
        let (cores, (sender, ran_on)) = (Cores::with_count(2), mpsc::channel());
        let mut state = lock(&cores.0.state);
        state.later.push_back(Box::new(move || sender.send(thread::current().id()).unwrap()));
        cores.find_thread(state, |_| Err(io::ErrorKind::WouldBlock.into()));
        assert_eq!((ran_on.try_recv(), cores.threads()), (Ok(thread::current().id()), (0, 0)));
    }
}
