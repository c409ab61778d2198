//! The scheduler's lock, and the threads and streams that carry out what it decides.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex, MutexGuard, Weak, atomic::AtomicU64},
    time::Instant,
};

use device_backend::{
    Completer, Device, Pinner, Stream, in_host_function,
    process::{Birth, contain},
};

use crate::{
    Buffer, BufferId, Error, Pending, Result, Tier,
    backing::Backing,
    file::Disk,
    graph::Stage,
    row_cache::traffic::Traffic,
    scheduler::{Batch, Clock, Command, Effect, Grant, Mover, Reply, Scheduler, Via},
    state::Goal,
    transfer::{on_device::Coders, run::Streams},
    worker::Worker,
};

/// Every lease and every batch holds this, so the memory outlives whatever can touch it.
pub(crate) struct Runtime {
    pub(crate) device: Device,
    pub(crate) streams: Streams,
    /// `None` if no copy is ever coded.
    pub(crate) coders: Option<Coders>,
    pub(crate) disk: Disk,
    /// It keeps the memory of the host's slabs.
    pub(crate) scheduler: Mutex<Scheduler>,
    /// Only the thread that pins locks it.
    pub(crate) backing: Mutex<Backing>,
    /// The budgets asked for on a device that can't join pieces. The first is being applied.
    pub(crate) whole_changes: Mutex<VecDeque<(u64, Box<dyn Reply>)>>,
    /// The bytes of device memory that the backing has.
    pub(crate) reserved: AtomicU64,
    pub(crate) worker: Worker,
    /// Pinning takes long, so it has a thread of its own if the host tier can grow.
    pub(crate) pin_thread: Option<Worker>,
    pub(crate) pinner: Pinner,
    pub(crate) host_budget: u64,
    /// What the live recordings of graphs have in common.
    pub(crate) stage: Mutex<Weak<Stage>>,
    pub(crate) row_traffic: Mutex<Traffic>,
    pub(crate) birth: Birth,
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }
}

impl Mover for Weak<Runtime> {
    fn launch_early(&self, batch: Batch) {
        // The scheduler runs only under a handle to the store, so the upgrade succeeds.
        if let Some(runtime) = self.upgrade() {
            runtime.clone().worker.run(move || runtime.launch(batch));
        }
    }
}

impl Runtime {
    pub(crate) fn coders(&self) -> &Coders {
        self.coders.as_ref().expect("only a store with a coder has surveys and coded copies")
    }

    /// Locks the scheduler without running it. A change that may give it work goes through
    /// [`update`](Self::update).
    pub(crate) fn lock(&self) -> MutexGuard<'_, Scheduler> {
        crate::lock(&self.scheduler)
    }

    /// [`lock`](Self::lock) for a call that can't fail. It returns `None` in a forked child, where
    /// the lock may be held by a thread that doesn't exist.
    pub(crate) fn lock_if_ours(&self) -> Option<MutexGuard<'_, Scheduler>> {
        (!self.birth.is_inherited()).then(|| self.lock())
    }

    /// Changes the scheduler, lets it run, and carries out its effects once it is unlocked.
    pub(crate) fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let (result, effects) = self.decide(change);
        self.dispatch(effects);
        result
    }

    /// The part of [`update`](Self::update) that runs under the lock.
    fn decide<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> (T, Vec<Effect>) {
        let mut scheduler = self.lock();
        (change(&mut scheduler), scheduler.run())
    }

    /// Carries out the effects, on the worker if this thread may not call the driver.
    fn dispatch(self: &Arc<Self>, effects: Vec<Effect>) {
        if !effects.is_empty() && in_host_function() {
            let this = self.clone();
            self.worker.run(move || this.carry_out(effects));
        } else {
            self.carry_out(effects);
        }
    }

    /// [`update`](Self::update) for a change that can't fail, which a forked child leaves out.
    pub(crate) fn update_if_ours(self: &Arc<Self>, change: impl FnOnce(&mut Scheduler)) {
        if !self.leak_if_inherited() {
            self.update(change);
        }
    }

    /// In a forked child, leaks the store and returns true. Every handle's drop calls this, since a
    /// child would wait for threads that it doesn't have, and free space in files that its parent
    /// still uses.
    pub(crate) fn leak_if_inherited(self: &Arc<Self>) -> bool {
        self.birth.is_inherited().then(|| mem::forget(self.clone())).is_some()
    }

    /// In a forked child nothing would run a request, or even its deadline.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.birth.is_inherited() {
            return Err(Error::Invalid("a forked child can't use its parent's store".into()));
        }
        Ok(())
    }

    fn carry_out(self: &Arc<Self>, mut effects: Vec<Effect>) {
        // Transfers start first, so that they don't wait for a user's waker.
        effects.sort_by_key(|effect| match effect {
            Effect::Launch(_) | Effect::Alarm(_) | Effect::Unpin(_) | Effect::Pin(..) => 0,
            Effect::Survey(_) => 0,
            Effect::CatchUp => 2,
            _ => 1,
        });
        for effect in effects {
            // One user's panicking waker or destructor must not strand the others' leases.
            contain(|| match effect {
                Effect::Launch(batch) => self.launch(batch),
                Effect::Survey(survey) => self.survey(survey),
                Effect::Recode(item) => self.recode(item),
                Effect::Alarm(at) => self.worker.alarm(at),
                Effect::Reply(reply, outcome) => reply.send(self, outcome),
                Effect::ReplyUnmapped(reply, outcome) => {
                    let this = self.clone();
                    self.worker.run(move || {
                        this.unmap_retired();
                        reply.send(&this, outcome);
                    });
                }
                Effect::CatchUp => {
                    let this = self.clone();
                    self.worker.run(move || this.lock().catch_up());
                }
                Effect::Unmap => {
                    let this = self.clone();
                    self.worker.run(move || this.unmap_retired());
                }
                Effect::Shrink => {
                    let this = self.clone();
                    self.pin_thread().run(move || this.shrink());
                }
                Effect::Pin(slabs) => self.pin(slabs),
                Effect::Unpin(slabs) => self.pin_thread().run(move || drop(slabs)),
                Effect::Drop(value) => drop(value),
            });
        }
    }

    /// Submits a request. `finish` turns what is granted into the result.
    pub(crate) fn request<'a, T: Send + 'static>(
        self: &Arc<Self>,
        goal: Goal,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        stream: Option<&Stream>,
        finish: impl FnOnce(&Arc<Self>, Grant) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        match stream.map(|stream| self.check_stream(stream)) {
            Some(Err(error)) => Pending::ready(Err(error)),
            _ => self.submit(goal, buffers, stream.cloned().map(Via::Stream), finish),
        }
    }

    /// Like [`request`](Self::request), but `via` may also be the caller's spans, and isn't
    /// checked.
    pub(crate) fn submit<'a, T: Send + 'static>(
        self: &Arc<Self>,
        goal: Goal,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        via: Option<Via>,
        finish: impl FnOnce(&Arc<Self>, Grant) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let buffers = match self.ids(buffers) {
            Ok(buffers) => buffers,
            Err(error) => return Pending::ready(Err(error)),
        };
        let (pending, reply) = reply_with(finish);
        let command = Command { goal, buffers, via, reply };
        let ((), mut effects) = self.decide(|scheduler| scheduler.submit(command));
        let is_long = |it: &mut Effect| matches!(it, Effect::Launch(it) if it.is_long_prefetch());
        let ahead: Vec<_> = effects.extract_if(.., is_long).collect();
        if !ahead.is_empty() {
            // Queueing one takes a tenth of a millisecond, in which the caller could launch kernels.
            let this = self.clone();
            self.worker.run(move || this.carry_out(ahead));
        }
        self.dispatch(effects);
        pending
    }

    /// Drops the copies in `tier` of buffers that are on the device, and were written there with no
    /// write lease. Unlike such a lease, this doesn't wait for readers on the device or call the driver.
    pub(crate) fn drop_copies<'a>(
        self: &Arc<Self>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
        tier: Tier,
    ) -> Pending<()> {
        self.request(Goal::Evict { tier, to: Tier::Device }, buffers, None, |_, _| Ok(()))
    }

    /// The buffers' ids, which are valid while the buffers live. Fails for a buffer of another store.
    pub(crate) fn ids<'a>(
        self: &Arc<Self>,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<Vec<BufferId>> {
        self.check_process()?;
        let buffers = buffers.into_iter();
        let mut ids = Vec::with_capacity(buffers.size_hint().0);
        for buffer in buffers {
            if !buffer.is_of(self) {
                return Err(Error::Invalid(format!("{} belongs to another store", buffer.id())));
            }
            ids.push(buffer.id());
        }
        Ok(ids)
    }

    /// Checks a stream that is to run work now. A capturing one is refused, since its graph would
    /// keep an address after the lease has ended.
    pub(crate) fn check_stream(&self, stream: &Stream) -> Result<()> {
        self.check_process()?;
        self.check_device(stream.device(), "the stream")?;
        if stream.is_capturing() {
            let reason = "the stream is capturing a graph, which can hold no lease, move or replay; \
                          load buffers into it through `Store::capture`";
            return Err(Error::Invalid(reason.into()));
        }
        Ok(())
    }

    pub(crate) fn check_device(&self, device: &Device, what: &str) -> Result<()> {
        if *device == self.device {
            return Ok(());
        }
        let (theirs, ours) = (device.description(), self.device.description());
        Err(Error::Invalid(format!("{what} is on {theirs}, but the store is on {ours}")))
    }
}

/// A reply for the store's own work, which always has a listener.
pub(crate) fn reply_to(
    then: impl FnOnce(&Arc<Runtime>, Result<Grant>) + Send + 'static,
) -> Box<dyn Reply> {
    struct Call<F>(F);

    impl<F: FnOnce(&Arc<Runtime>, Result<Grant>) + Send> Reply for Call<F> {
        fn send(self: Box<Self>, runtime: &Arc<Runtime>, outcome: Result<Grant>) {
            self.0(runtime, outcome);
        }

        fn is_detached(&self) -> bool {
            false
        }
    }

    Box::new(Call(then))
}

/// A handle, and the reply that resolves it through `finish`.
pub(crate) fn reply_with<T: Send + 'static>(
    finish: impl FnOnce(&Arc<Runtime>, Grant) -> Result<T> + Send + 'static,
) -> (Pending<T>, Box<dyn Reply>) {
    struct Resolver<T, F>(Completer<T, Error>, F);

    impl<T: Send + 'static, F: FnOnce(&Arc<Runtime>, Grant) -> Result<T> + Send + 'static> Reply
        for Resolver<T, F>
    {
        fn send(self: Box<Self>, runtime: &Arc<Runtime>, outcome: Result<Grant>) {
            let mut arrivals = outcome.iter().flat_map(|grant| &grant.arrivals);
            if let Some(unqueued) = arrivals.rfind(|it| it.queued.outcome().is_none()).cloned() {
                let runtime = runtime.clone();
                return unqueued.queued.when_open(move |_| self.send(&runtime, outcome));
            }
            let Self(completer, finish) = *self;
            completer.complete(outcome.and_then(|grant| finish(runtime, grant)));
        }

        fn is_detached(&self) -> bool {
            self.0.is_detached()
        }
    }

    let (pending, completer) = Pending::channel();
    (pending, Box::new(Resolver(completer, finish)))
}
