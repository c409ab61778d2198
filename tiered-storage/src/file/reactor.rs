//! The thread that keeps the disk and both directions of the device's link busy.
//!
//! ```text
//! load:   begin -> read     -> ready -> verify -> upload -> end
//! spill:  begin -> download -> ready -> pack   -> write  -> end
//! ```

use std::{
    collections::{BTreeMap, VecDeque, btree_map::Entry},
    mem,
    sync::Arc,
    time::Instant,
};

use device_backend::{Device, PinnedMemory, Stream};

use super::{
    CHUNK, DEPTH, Done, MAX_DEPTH, Memory, PER_FENCE, TargetFile, UPLOADING,
    depth::Depth,
    direct::Workers,
    engine::{Completion, Direction, Engine, Op, Step},
    job::{Flight, Job, JobId},
    mailbox::{Mailbox, Sleep},
    request::{self, Request},
    ring::Ring,
    spill::Spill,
    urgency::{Urgency, UrgencyQueue},
};
use crate::{Error, Result};

/// With this many operations at the disk, small requests are left to gather until one has ended.
const BUSY: usize = 4;

pub(super) enum Message {
    Load(request::Load),
    Spill(request::Spill),
    Write(Vec<Memory>, TargetFile, u64, Done<()>),
    /// The device has made a job's calls itself, and says whether they all succeeded.
    Direct(JobId, Urgency, bool),
    /// A stream has passed the copies of these chunks.
    Copied(Vec<Flight>, device_backend::Result<()>),
    /// Jobs will come that need the ring.
    Prepare,
    /// A segment of the ring.
    Pinned(Result<PinnedMemory>),
    /// The ring is to be given back.
    Trim,
    /// No more jobs will come.
    Close,
}

/// A stream, and the chunks that have copies on it but no fence behind them yet.
struct CopyStream {
    stream: Stream,
    unfenced: Vec<Flight>,
}

impl CopyStream {
    fn add(&mut self, flight: Flight, mailbox: &Arc<Mailbox<Message>>) {
        self.unfenced.push(flight);
        if self.unfenced.len() >= PER_FENCE {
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
    mailbox: Arc<Mailbox<Message>>,
    up: CopyStream,
    down: CopyStream,
    ring: Ring,
    spill: Arc<Spill>,
    direct: Workers,
    /// Small requests that are yet to be merged into jobs.
    small_loads: Vec<request::Load>,
    small_spills: Vec<request::Spill>,
    jobs: BTreeMap<JobId, Job>,
    next_id: JobId,
    /// The jobs that may have chunks to begin.
    waiting: UrgencyQueue<JobId>,
    /// The chunks that are between their two hops, and need this thread.
    ready: VecDeque<Flight>,
    /// How many chunks have begun and not finished their I/O, and their bytes.
    disk_bound: usize,
    disk_bytes: usize,
    /// The limit on those chunks, and by direction that on their bytes.
    most: usize,
    depths: [Depth; 2],
    /// How many operations the engine has.
    in_engine: usize,
    wants_trim: bool,
    closed: bool,
}

impl Reactor {
    pub(super) fn new(
        device: &Device,
        engine: Box<dyn Engine>,
        ring: Ring,
        spill: Arc<Spill>,
        direct: Workers,
        mailbox: Arc<Mailbox<Message>>,
    ) -> Result<Self> {
        let most = (ring.bytes() / CHUNK).saturating_sub(UPLOADING).clamp(DEPTH, MAX_DEPTH);
        let stream = || device.stream().map(|stream| CopyStream { stream, unfenced: Vec::new() });
        Ok(Self {
            engine,
            mailbox,
            up: stream()?,
            down: stream()?,
            most,
            depths: [Depth::new(most), Depth::new(most)],
            disk_bytes: 0,
            ring,
            spill,
            direct,
            small_loads: Vec::new(),
            small_spills: Vec::new(),
            jobs: BTreeMap::new(),
            next_id: 0,
            waiting: UrgencyQueue::default(),
            ready: VecDeque::new(),
            disk_bound: 0,
            in_engine: 0,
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
            if has_ended || self.in_engine < BUSY {
                self.admit_small();
            }
            self.begin_chunks();
            if self.jobs.is_empty() {
                if self.closed && self.mailbox.is_empty() {
                    return;
                }
                if self.wants_trim && !self.ring.is_pinning() {
                    self.ring.release();
                }
            }
            let sleep = if self.in_engine < BUSY { Sleep::Long } else { Sleep::Short };
            let wait = self.ready.is_empty() && self.mailbox.may_sleep(sleep);
            self.engine.poll(wait, &mut ended);
            self.in_engine -= ended.len();
            has_ended = !ended.is_empty();
            // Refilling the disk's queue comes before checksums, which then run while it works.
            if !has_ended {
                self.serve_ready();
            }
            self.time_disk(&ended);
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
            Message::Direct(id, _, true) => {
                self.jobs.remove(&id).into_iter().for_each(Job::finish_directly)
            }
            Message::Direct(id, urgency, false) => self.waiting.push(id, urgency),
            Message::Copied(flights, result) => {
                for mut flight in flights {
                    let job = job_of(&mut self.jobs, &flight);
                    if let Err(error) = &result {
                        job.fail(error.clone().into());
                    }
                    job.check_queued(&mut flight);
                    match job.direction() {
                        Direction::Read => self.end(flight),
                        Direction::Write => self.ready.push_back(flight),
                    }
                }
            }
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

    fn admit_spill(&mut self, Request { items, urgencies, done, .. }: request::Spill) {
        self.admit(Job::spill(items, &self.spill, done), &urgencies);
    }

    /// The job stands in line once for each urgency, so that raising any of them brings it forward.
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

    /// Begins as many chunks as there is room for, running on from one job into the next.
    fn begin_chunks(&mut self) {
        // Reads in place take no slot, so only the second bound stops them outrunning checksums.
        while self.disk_bound < self.most && self.ready.len() < 2 * self.most {
            let Some(id) = self.waiting.front() else {
                self.depths.iter_mut().for_each(Depth::interrupt);
                break;
            };
            let Some(job) = self.jobs.get_mut(&id).filter(|job| job.has_more()) else {
                self.waiting.pop();
                continue;
            };
            let depth = &self.depths[job.direction() as usize];
            if self.disk_bytes >= depth.bytes() {
                break;
            }
            let Some(mut flight) = job.begin(id, &mut self.ring, depth.fits_cache()) else { break };
            (self.disk_bound, self.disk_bytes) =
                (self.disk_bound + 1, self.disk_bytes + flight.len);
            if job.direction() == Direction::Read {
                let op = job.op(flight);
                self.submit(op);
            } else if job.queue_copies(&mut flight, &self.down.stream) {
                self.down.add(flight, &self.mailbox);
            } else {
                self.ready.push_back(flight);
            }
        }
        self.down.fence(&self.mailbox);
    }

    /// Only large chunks that all go one way say what a depth is worth.
    fn time_disk(&mut self, ended: &[Completion]) {
        let Some((first, _)) = ended.first() else { return };
        let (direction, bytes) = (first.direction, ended.iter().map(|(op, _)| op.flight.len).sum());
        let is_plain = self.disk_bytes >= self.disk_bound * CHUNK / 2
            && ended.iter().all(|(op, _)| op.direction == direction);
        for (index, depth) in self.depths.iter_mut().enumerate() {
            if is_plain && index == direction as usize {
                depth.ended(bytes, Instant::now())
            } else {
                depth.interrupt()
            }
        }
    }

    fn submit(&mut self, op: Op) {
        self.in_engine += 1;
        self.engine.push(op);
    }

    fn leave_disk(&mut self, flight: &Flight) {
        (self.disk_bound, self.disk_bytes) = (self.disk_bound - 1, self.disk_bytes - flight.len);
    }

    fn complete(&mut self, (mut op, result): Completion) {
        let Step::Ended(result) = op.advance(result) else { return self.submit(op) };
        self.leave_disk(&op.flight);
        match result {
            Ok(()) if op.direction == Direction::Read => self.ready.push_back(op.flight),
            Ok(()) => self.end(op.flight),
            Err(error) => {
                job_of(&mut self.jobs, &op.flight).fail_io(&op.flight, error);
                self.end(op.flight);
            }
        }
    }

    /// Sends one chunk on its second hop. A shallow disk queue would run dry during several.
    fn serve_ready(&mut self) {
        let Some(mut flight) = self.ready.pop_front() else { return };
        let job = job_of(&mut self.jobs, &flight);
        let direction = job.direction();
        match direction {
            Direction::Read => {
                job.unpack(&flight);
                if !job.has_failed() && job.queue_copies(&mut flight, &self.up.stream) {
                    self.up.add(flight, &self.mailbox);
                } else {
                    self.end(flight);
                    self.up.fence(&self.mailbox);
                }
            }
            Direction::Write if job.has_failed() => {
                self.leave_disk(&flight);
                self.end(flight);
            }
            Direction::Write => {
                job.pack(&flight);
                let op = job.op(flight);
                self.submit(op);
            }
        }
        if self.ready.is_empty() || direction == Direction::Write {
            self.up.fence(&self.mailbox);
        }
    }

    fn end(&mut self, flight: Flight) {
        let id = flight.job;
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
