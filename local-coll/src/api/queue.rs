//! Calls that don't block: a thread that borrows the engine and runs them in order.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
};

use device_backend::freeing_later;

use crate::{
    DeviceError, Failed, Group, Pending, Result, engine::Engine, error::failed, member::Member,
    sync::lock,
};

/// Runs a submission, and returns the function that resolves its handle. That is called once the engine
/// is free again.
type Submission = Box<dyn FnOnce(&mut Group) -> Box<dyn FnOnce()> + Send>;

#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    submissions: VecDeque<Submission>,
    /// The engine is kept here between submissions, until a blocking call takes it back.
    engine: Option<Box<Engine>>,
    is_closed: bool,
    /// Whether the thread has exited and dropped the engine.
    is_lost: bool,
}

/// The group's side of the thread. Once this is dropped the thread runs what is queued, and ends.
pub(super) struct Worker {
    queue: Arc<Queue>,
    member: Arc<Member>,
}

impl Group {
    /// Runs `calls` on a background thread of the group, and returns at once. The thread owns `buffers`
    /// until `calls` has finished, and the handle then returns them.
    ///
    /// Submissions and blocking calls run in the order in which they were made. Dropping the handle, or
    /// the group, doesn't cancel what was submitted. A panic in `calls` ends the group.
    ///
    /// ```
    /// # use local_coll::{Group, Op};
    /// # let mut group = Group::builder(format!("submit-{}", std::process::id()), 0, 1).join()?;
    /// let pending = group.submit(vec![1.0f32; 1024], |group, data| group.all_reduce(data, Op::Sum));
    /// // Other work, and then `pending.await?` or:
    /// let data = pending.wait()?;
    /// # assert_eq!(data[0], 1.0);
    /// # Ok::<(), local_coll::Error>(())
    /// ```
    pub fn submit<B: Send + 'static>(
        &mut self,
        mut buffers: B,
        calls: impl FnOnce(&mut Group, &mut B) -> Result<()> + Send + 'static,
    ) -> Pending<B, Failed<B>> {
        let queue = match self.queue() {
            Ok(queue) => queue,
            Err(error) => return Pending::ready(Err(Failed::new(error, buffers))),
        };
        let ((pending, completer), timeouts) = (Pending::channel(), (self.timeout, self.within));
        let submission: Submission = Box::new(move |group| {
            (group.timeout, group.within) = timeouts;
            let result = device_backend::process::contain(|| calls(group, &mut buffers))
                .unwrap_or_else(|| {
                    let _: Result<()> = group.call(|_| Err(DeviceError::Panicked.into()));
                    Err(DeviceError::Panicked.into())
                });
            Box::new(move || match result {
                Ok(()) => completer.complete(Ok(buffers)),
                Err(error) => completer.complete(Err(Failed::new(error, buffers))),
            })
        });
        let mut state = queue.lock();
        if !state.is_lost {
            state.engine = self.engine.take().or(state.engine.take());
            state.submissions.push_back(submission);
            queue.changed.notify_all();
        }
        drop(state);
        pending
    }

    fn queue(&mut self) -> Result<Arc<Queue>> {
        self.member.host.check_process()?;
        if let Some(worker) = &self.worker {
            return Ok(worker.queue.clone());
        }
        let queue = Arc::<Queue>::default();
        let served = Served(queue.clone());
        let thread = thread::Builder::new().name("memlane-coll".into());
        if let Err(error) = thread.spawn(move || freeing_later(|| served.serve())) {
            // The peers would wait for the calls that won't be made.
            return self.call(|_| Err(failed("start a thread")(error)));
        }
        self.worker = Some(Worker { queue: queue.clone(), member: self.member.clone() });
        Ok(queue)
    }

    /// The engine, once all that was submitted has run.
    #[inline]
    pub(super) fn engine(&mut self) -> Result<&mut Engine> {
        if self.engine.is_none() {
            self.take_engine_back()?;
        }
        self.engine.as_deref_mut().ok_or_else(|| DeviceError::Panicked.into())
    }

    #[cold]
    fn take_engine_back(&mut self) -> Result<()> {
        self.member.host.check_process()?;
        if let Some(Worker { queue, .. }) = &self.worker {
            let is_free =
                |state: &QueueState| state.submissions.is_empty() && state.engine.is_some();
            self.engine = queue.wait_until(|state| is_free(state) || state.is_lost).engine.take();
        }
        // A submission may have put another group in this one's place.
        if let Some(engine) = &self.engine {
            self.member = engine.member().clone();
        }
        Ok(())
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        lock(&self.state)
    }

    fn wait_until(&self, is_ready: impl Fn(&QueueState) -> bool) -> MutexGuard<'_, QueueState> {
        let waited = self.changed.wait_while(self.lock(), |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

/// The thread's side.
struct Served(Arc<Queue>);

impl Served {
    fn serve(self) -> Option<()> {
        loop {
            let mut state =
                self.0.wait_until(|state| state.is_closed || !state.submissions.is_empty());
            let (submission, engine) = (state.submissions.pop_front()?, state.engine.take()?);
            drop(state);

            let mut group = Group::new(engine, Default::default());
            let resolve = submission(&mut group);
            // The submission may have submitted calls of its own.
            group.engine().ok()?;
            self.0.lock().engine = group.engine.take();
            self.0.changed.notify_all();
            resolve();
        }
    }
}

impl Drop for Served {
    /// This also runs after a panic in a waker or a buffer's destructor, so that no caller waits for
    /// ever.
    fn drop(&mut self) {
        let rest = std::mem::replace(
            &mut *self.0.lock(),
            QueueState { is_lost: true, ..QueueState::default() },
        );
        self.0.changed.notify_all();
        drop(rest);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A forked child has no such thread, and may find the lock held.
        if self.member.host.is_inherited() {
            return;
        }
        let mut state = self.queue.lock();
        state.is_closed = true;
        // With nothing left to run, the rank has left by the time that the drop returns.
        let idle_engine = if state.submissions.is_empty() { state.engine.take() } else { None };
        drop(state);
        self.queue.changed.notify_all();
        drop(idle_engine);
    }
}
