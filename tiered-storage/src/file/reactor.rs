//! The thread that keeps the disk, the cores and both directions of the device's link busy.
//!
//! ```text
//! load:   begin -> read     -> ready -> unpack -> upload -> end
//! spill:  begin -> download -> ready -> pack   -> write  -> end
//! ```
//!
//! Unless a flight is tiny, a core packs or unpacks it. A read from the page cache unpacks as it goes.

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    mem,
    sync::Arc,
    time::Instant,
};

use device_backend::{Device, PinnedMemory, Stream};

use super::{
    CHUNK, Done, Memory, TargetFile,
    direct::Workers,
    engine::{Completion, Direction, Engine, Op, Step},
    flight::Flight,
    job::{Job, JobId},
    mailbox::{Mailbox, Sleep},
    pace::{Pace, RUN, Stage},
    request::{self, Request},
    ring::Ring,
    spill::{Spill, Stripes},
    urgency::{Urgency, UrgencyQueue},
};
use crate::{Error, Result, cores::Cores, error::contained};

/// With this many operations at the disk, small requests are left to gather until one has ended.
const BUSY: usize = 4;

pub(super) enum Message {
    Load(request::Load),
    Spill(request::Spill),
    Write(Vec<Memory>, TargetFile, u64, Done<()>),
    #[cfg(feature = "cache")]
    Overwrite(Vec<(super::FileCopy, Memory)>, Done<Vec<super::Checksums>>),
    /// A core has taken room for the first spill that lacks it.
    Reserved(Result<Vec<Stripes>>),
    /// The device has made a job's calls itself, and says whether they all succeeded.
    Direct(JobId, Urgency, bool),
    /// A stream has passed the copies of these flights.
    Copied(Vec<Flight>, device_backend::Result<()>),
    /// A core has packed or unpacked it.
    Processed(Flight),
    /// Jobs will come that need the ring.
    Prepare,
    /// A segment of the ring.
    Pinned(Result<PinnedMemory>),
    /// The ring is to be given back.
    Trim,
    /// No more jobs will come.
    Close,
}

/// A stream, and the flights that have copies on it but no fence behind them yet.
struct CopyStream {
    stream: Stream,
    unfenced: Vec<Flight>,
}

impl CopyStream {
    fn add(&mut self, flight: Flight, mailbox: &Arc<Mailbox<Message>>) {
        self.unfenced.push(flight);
        if self.unfenced.iter().map(|it| it.len).sum::<usize>() >= RUN * CHUNK {
            self.fence(mailbox);
        }
    }

    fn fence(&mut self, mailbox: &Arc<Mailbox<Message>>) {
        if !self.unfenced.is_empty() {
            let (flights, mailbox) = (mem::take(&mut self.unfenced), Arc::clone(mailbox));
            self.stream.after(move |result| mailbox.post(Message::Copied(flights, result)));
        }
    }
}

pub(super) struct Reactor {
    engine: Box<dyn Engine>,
    cores: Arc<Cores>,
    mailbox: Arc<Mailbox<Message>>,
    up: CopyStream,
    down: CopyStream,
    ring: Ring,
    spill: Arc<Spill>,
    direct: Workers,
    /// Small requests that are yet to be merged into jobs.
    small_loads: Vec<request::Load>,
    small_spills: Vec<request::Spill>,
    /// The spills that wait for room, in order. A core is taking the first one's.
    roomless: VecDeque<request::Spill>,
    jobs: BTreeMap<JobId, Job>,
    next_id: JobId,
    /// The jobs that may have chunks to begin.
    waiting: UrgencyQueue<JobId>,
    /// The flights that are between their two hops, and need this thread.
    ready: VecDeque<Flight>,
    /// The writes that wait for room in the engine.
    packed: VecDeque<Flight>,
    pace: Pace,
    wants_trim: bool,
    closed: bool,
}

impl Reactor {
    pub(super) fn new(
        device: &Device,
        engine: Box<dyn Engine>,
        cores: &Arc<Cores>,
        ring: Ring,
        spill: &Arc<Spill>,
        direct: Workers,
        mailbox: &Arc<Mailbox<Message>>,
    ) -> Result<Self> {
        let stream = || device.stream().map(|stream| CopyStream { stream, unfenced: Vec::new() });
        Ok(Self {
            engine,
            cores: Arc::clone(cores),
            mailbox: Arc::clone(mailbox),
            up: stream()?,
            down: stream()?,
            pace: Pace::new(ring.bytes(), cores.count()),
            ring,
            spill: Arc::clone(spill),
            direct,
            small_loads: Vec::new(),
            small_spills: Vec::new(),
            roomless: VecDeque::new(),
            jobs: BTreeMap::new(),
            next_id: 0,
            waiting: UrgencyQueue::default(),
            ready: VecDeque::new(),
            packed: VecDeque::new(),
            wants_trim: false,
            closed: false,
        })
    }

    pub(super) fn run(mut self) {
        let (mut messages, mut ended, mut has_ended) = (Vec::new(), Vec::new(), false);
        loop {
            self.mailbox.take(&mut messages);
            for message in messages.drain(..) {
                self.receive(message);
            }
            if has_ended || self.pace.in_engine() < BUSY {
                self.admit_small();
            }
            self.begin_flights();
            self.write_packed();
            if self.jobs.is_empty() && self.roomless.is_empty() {
                if self.closed && self.mailbox.is_empty() {
                    return;
                }
                if self.wants_trim && !self.ring.is_pinning() {
                    self.ring.release();
                }
            }
            let sleep = if self.pace.in_engine() < BUSY { Sleep::Long } else { Sleep::Short };
            let wait = self.ready.is_empty() && self.mailbox.may_sleep(sleep);
            self.engine.poll(wait, &mut ended);
            has_ended = !ended.is_empty();
            // What has ended only now waits for the next turn, which first refills the disk's queue.
            self.serve_ready();
            if has_ended {
                let bytes = ended.iter().map(|(op, _)| op.flight.len).sum();
                self.pace.time_disk(bytes, Instant::now());
            }
            for completion in ended.drain(..) {
                self.complete(completion);
            }
        }
    }

    fn receive(&mut self, message: Message) {
        // The device's own calls move one buffer each, so merging would save nothing.
        let merges = !self.direct.is_on();
        match message {
            Message::Load(load) if merges && load.is_small() => self.small_loads.push(load),
            Message::Spill(spill) if merges && spill.is_small() => self.small_spills.push(spill),
            Message::Load(load) => {
                self.admit_small();
                self.admit_load(load);
            }
            Message::Spill(spill) => {
                self.admit_small();
                self.admit_spill(spill);
            }
            Message::Write(items, file, offset, done) => {
                self.admit_small();
                self.admit(Job::write(items, file, offset, done), &[Urgency::background()]);
            }
            #[cfg(feature = "cache")]
            Message::Overwrite(items, done) => {
                self.admit_small();
                self.admit(Job::overwrite(items, done), &[Urgency::background()]);
            }
            Message::Reserved(rooms) => {
                self.admit_with_room(rooms);
                self.reserve();
            }
            Message::Direct(id, _, true) => {
                self.jobs.remove(&id).into_iter().for_each(Job::finish_directly)
            }
            Message::Direct(id, urgency, false) => self.waiting.push(id, urgency),
            Message::Copied(flights, result) => {
                for mut flight in flights {
                    let job = job_of(&mut self.jobs, &flight);
                    if let Err(error) =
                        result.clone().map_err(Error::from).and(flight.check_queued())
                    {
                        job.fail(error);
                    }
                    match job.direction() {
                        Direction::Read => self.end(flight),
                        Direction::Write => self.ready.push_back(flight),
                    }
                }
            }
            Message::Processed(flight) => self.ready.push_back(flight),
            Message::Prepare => {
                self.wants_trim = false;
                // With the device making the calls, the ring may never be needed.
                if !self.direct.is_on() {
                    self.ring.pin();
                }
            }
            Message::Pinned(segment) => {
                if let Err(error) = self.ring.receive(segment) {
                    self.fail_waiting(&error);
                }
            }
            Message::Trim => {
                self.admit_small();
                self.wants_trim = true;
            }
            Message::Close => self.closed = true,
        }
    }

    fn admit_small(&mut self) {
        if !self.small_loads.is_empty() {
            let (loads, mailbox) = (mem::take(&mut self.small_loads), Arc::clone(&self.mailbox));
            for load in request::merge(loads, move |it| mailbox.post(Message::Load(it))) {
                self.admit_load(load);
            }
        }
        if !self.small_spills.is_empty() {
            let (spills, mailbox) = (mem::take(&mut self.small_spills), Arc::clone(&self.mailbox));
            for spill in request::merge(spills, move |it| mailbox.post(Message::Spill(it))) {
                self.admit_spill(spill);
            }
        }
    }

    fn admit_load(&mut self, Request { items, urgencies, done, .. }: request::Load) {
        self.admit(Job::load(items, done), &urgencies);
    }

    fn admit_spill(&mut self, spill: request::Spill) {
        self.roomless.push_back(spill);
        self.wants_trim = false;
        if self.roomless.len() == 1 {
            self.reserve();
        }
    }

    /// Takes room for each spill in turn, until one is better left to a core.
    fn reserve(&mut self) {
        while let Some(first) = self.roomless.front() {
            let lens: Vec<_> = first.items.iter().map(Memory::len).collect();
            if self.spill.is_slow_to_reserve(&lens) {
                let (spill, mailbox) = (Arc::clone(&self.spill), Arc::clone(&self.mailbox));
                return self.cores.spawn_first(move || {
                    mailbox.post(Message::Reserved(contained(|| spill.reserve(&lens))));
                });
            }
            self.admit_with_room(self.spill.reserve(&lens));
        }
    }

    fn admit_with_room(&mut self, rooms: Result<Vec<Stripes>>) {
        let Request { items, urgencies, done, .. } =
            self.roomless.pop_front().expect("room is taken for a spill that waits");
        // A trim that came after the spill still holds.
        let wants_trim = self.wants_trim;
        self.admit(Job::spill(items, rooms, done), &urgencies);
        self.wants_trim = wants_trim;
    }

    /// The job is queued once for each urgency, so that raising any of them brings it forward.
    fn admit(&mut self, job: Job, urgencies: &[Urgency]) {
        if job.is_over() {
            return job.finish();
        }
        match self.direct.is_on().then(|| job.direct_tasks()).flatten() {
            Some(tasks) => self.direct.push(self.next_id, tasks, urgencies[0].clone()),
            None => urgencies.iter().for_each(|it| self.waiting.push(self.next_id, it.clone())),
        }
        self.jobs.insert(self.next_id, job);
        self.next_id += 1;
        self.wants_trim = false;
    }

    /// There is no ring. Jobs that can do without one go on.
    fn fail_waiting(&mut self, error: &Error) {
        for id in self.waiting.all() {
            let Some(job) = self.jobs.get_mut(&id).filter(|job| job.needs_ring()) else { continue };
            job.fail(error.clone());
            self.finish_if_over(id);
        }
    }

    /// Begins as many flights as there is room for, running on from one job into the next.
    fn begin_flights(&mut self) {
        loop {
            let Some(id) = self.waiting.front() else {
                self.pace.run_dry();
                break;
            };
            let Some(job) = self.jobs.get_mut(&id).filter(|job| job.has_more()) else {
                self.waiting.pop();
                continue;
            };
            let (direction, way) = (job.direction(), job.next_way());
            let Some(start) = self.pace.start(direction, way) else { break };
            let Some(mut flight) = job.begin(id, &mut self.ring, start) else { break };
            self.pace.enter(flight.stage, flight.len);
            if direction == Direction::Read {
                self.engine.push(Op::new(flight, way));
            } else if let Some(queued) = flight.queue_copies(&self.down.stream) {
                queued.unwrap_or_else(|error| job.fail(error));
                self.down.add(flight, &self.mailbox);
            } else {
                self.ready.push_back(flight);
            }
        }
        self.down.fence(&self.mailbox);
    }

    fn write_packed(&mut self) {
        while let Some(flight) = self.packed.front() {
            let range = flight.offset()..flight.offset() + flight.len as u64;
            let way = flight.file().way(Direction::Write, range);
            let has_room = self.pace.has_room(Stage::in_engine(Direction::Write, way));
            let Some(flight) = self.packed.pop_front_if(|_| has_room) else { break };
            self.submit(Op::new(flight, way));
        }
    }

    fn submit(&mut self, mut op: Op) {
        self.pass(&mut op.flight, Stage::in_engine(op.direction, op.way));
        self.engine.push(op);
    }

    fn pass(&mut self, flight: &mut Flight, to: Stage) {
        self.pace.leave(mem::replace(&mut flight.stage, to), flight.len);
        self.pace.enter(to, flight.len);
    }

    fn complete(&mut self, (mut op, result): Completion) {
        let Step::Ended(result) = op.advance(result) else { return self.submit(op) };
        match result {
            Ok(()) if op.direction == Direction::Read => {
                self.pass(&mut op.flight, Stage::Finishing);
                self.ready.push_back(op.flight);
            }
            Ok(()) => self.end(op.flight),
            Err(error) => {
                job_of(&mut self.jobs, &op.flight).fail_io(&op.flight, error);
                self.end(op.flight);
            }
        }
    }

    /// Sends each flight to a core, or on its second hop.
    fn serve_ready(&mut self) {
        while let Some(mut flight) = self.ready.pop_front() {
            let job = job_of(&mut self.jobs, &flight);
            if flight.outcome.is_none() && !job.has_failed() {
                if flight.needs_core() {
                    let mailbox = Arc::clone(&self.mailbox);
                    self.cores.spawn_first(move || {
                        flight.process();
                        mailbox.post(Message::Processed(flight));
                    });
                    continue;
                }
                flight.process();
            }
            if let Some(Err(error)) = flight.outcome.take() {
                job.fail(error);
            }
            if job.has_failed() {
                self.end(flight);
            } else if job.direction() == Direction::Write {
                self.packed.push_back(flight);
            } else if let Some(queued) = flight.queue_copies(&self.up.stream) {
                queued.unwrap_or_else(|error| job.fail(error));
                self.up.add(flight, &self.mailbox);
            } else {
                self.end(flight);
            }
        }
        self.up.fence(&self.mailbox);
    }

    fn end(&mut self, flight: Flight) {
        let id = flight.job;
        self.pace.leave(flight.stage, flight.len);
        job_of(&mut self.jobs, &flight).end(flight, &mut self.ring);
        self.finish_if_over(id);
    }

    fn finish_if_over(&mut self, id: JobId) {
        if let Entry::Occupied(job) = self.jobs.entry(id)
            && job.get().is_over()
        {
            job.remove().finish();
        }
    }
}

impl Drop for Reactor {
    /// Jobs are left only after a panic. Their callbacks may own memory that is still under I/O,
    /// and the ring may be under a copy, so both are leaked.
    fn drop(&mut self) {
        if !self.jobs.is_empty() {
            mem::forget(mem::take(&mut self.jobs));
            self.ring.leak();
        }
    }
}

fn job_of<'a>(jobs: &'a mut BTreeMap<JobId, Job>, flight: &Flight) -> &'a mut Job {
    jobs.get_mut(&flight.job).expect("a job outlives its flights")
}
