//! The thread that keeps the disk and both directions of the device's link busy.
//!
//! ```text
//! load:   begin -> read     -> ready -> verify -> upload -> end
//! spill:  begin -> download -> ready -> pack   -> write  -> end
//! ```

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use device_backend::{Device, Stream};

use super::{
    CHUNK, DEPTH, Done, FileCopy, MAX_DEPTH, Memory, PER_FENCE, TargetFile, UPLOADING,
    depth::Depth,
    direct::Workers,
    engine::{Completion, Direction, Engine, Step},
    job::{Flight, Job, JobId},
    mailbox::Mailbox,
    ring::Ring,
    spill::Spill,
    urgency::{Urgency, UrgencyQueue},
};
use crate::Result;

pub(super) enum Message {
    Load(Vec<(FileCopy, Memory)>, Urgency, Done<()>),
    Spill(Vec<Memory>, Urgency, Done<Vec<FileCopy>>),
    Write(Vec<Memory>, TargetFile, u64, Done<()>),
    /// The device has made a job's calls itself, and says whether they all succeeded.
    Direct(JobId, Urgency, bool),
    /// A stream has passed the copies of these chunks.
    Copied(Vec<Flight>, device_backend::Result<()>),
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
            jobs: BTreeMap::new(),
            next_id: 0,
            waiting: UrgencyQueue::default(),
            ready: VecDeque::new(),
            disk_bound: 0,
            closed: false,
        })
    }

    pub(super) fn run(mut self) {
        let (mut messages, mut ended) = (Vec::new(), Vec::new());
        loop {
            self.mailbox.take(&mut messages);
            for message in messages.drain(..) {
                self.receive(message);
            }
            self.begin_chunks();
            if self.closed && self.jobs.is_empty() {
                return;
            }
            let wait = self.ready.is_empty() && self.mailbox.may_sleep();
            self.engine.poll(wait, &mut ended);
            // Refilling the disk's queue comes before checksums, which then run while it works.
            if ended.is_empty() {
                self.serve_ready();
            }
            self.time_disk(&ended);
            for completion in ended.drain(..) {
                self.complete(completion);
            }
        }
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Load(items, urgency, done) => self.admit(Job::load(items, done), urgency),
            Message::Spill(items, urgency, done) => {
                self.admit(Job::spill(items, &self.spill, done), urgency);
            }
            Message::Write(items, file, offset, done) => {
                self.admit(Job::write(items, file, offset, done), Urgency::background());
            }
            Message::Direct(id, _, true) => {
                self.jobs.remove(&id).into_iter().for_each(Job::finish_directly)
            }
            Message::Direct(id, urgency, false) => self.waiting.push(id, urgency),
            Message::Copied(flights, result) => {
                for flight in flights {
                    let job = job_of(&mut self.jobs, &flight);
                    if let Err(error) = &result {
                        job.fail(error.clone().into());
                    }
                    match job.direction() {
                        Direction::Read => self.end(flight),
                        Direction::Write => self.ready.push_back(flight),
                    }
                }
            }
            Message::Close => self.closed = true,
        }
    }

    fn admit(&mut self, job: Job, urgency: Urgency) {
        if job.is_over() {
            return job.finish();
        }
        match self.direct.is_on().then(|| job.direct_tasks()).flatten() {
            Some(tasks) => self.direct.push(self.next_id, tasks, urgency),
            None => self.waiting.push(self.next_id, urgency),
        }
        self.jobs.insert(self.next_id, job);
        self.next_id += 1;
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
            let Some(flight) = job.begin(id, &mut self.ring, depth.fits_cache()) else { break };
            (self.disk_bound, self.disk_bytes) =
                (self.disk_bound + 1, self.disk_bytes + flight.len);
            if job.direction() == Direction::Read {
                self.engine.push(job.op(flight));
            } else if job.queue_copies(&flight, &self.down.stream) {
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

    fn leave_disk(&mut self, flight: &Flight) {
        (self.disk_bound, self.disk_bytes) = (self.disk_bound - 1, self.disk_bytes - flight.len);
    }

    fn complete(&mut self, (mut op, result): Completion) {
        let Step::Ended(result) = op.advance(result) else { return self.engine.push(op) };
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
        let Some(flight) = self.ready.pop_front() else { return };
        let job = job_of(&mut self.jobs, &flight);
        let direction = job.direction();
        match direction {
            Direction::Read => {
                job.unpack(&flight);
                if !job.has_failed() && job.queue_copies(&flight, &self.up.stream) {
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
                self.engine.push(job.op(flight));
            }
        }
        if self.ready.is_empty() || direction == Direction::Write {
            self.up.fence(&self.mailbox);
        }
    }

    fn end(&mut self, flight: Flight) {
        let id = flight.job;
        let job = job_of(&mut self.jobs, &flight);
        job.end(flight, &mut self.ring);
        if job.is_over()
            && let Some(job) = self.jobs.remove(&id)
        {
            job.finish();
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
