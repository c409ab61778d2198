//! One process of the soak: rounds of work alone and with its peers, until its input is closed.

mod blocks;
mod budget;
mod buffers;
mod channels;
mod collectives;
mod contents;
mod faults;
mod model;
mod pages;
mod regions;
mod sharing;
mod stash;

use std::{
    io, panic, process,
    thread::{self, JoinHandle},
    time::Duration,
};

use device_backend::{Device, Stream};
use fastrand::Rng;
use local_coll::Group;

use crate::{Result, footprint::Footprint, options::Assignment, report::Report, work::Work};
use blocks::Blocks;
use buffers::Buffers;
use faults::Injector;
use model::Model;
use pages::Pages;
use regions::Sleeper;
use sharing::Sharing;

/// No call should time out: a wait that long is a hang, which the supervisor is to see.
const FOREVER: Duration = Duration::MAX;

pub(crate) fn run(assignment: &Assignment, seed: u64) -> Result {
    // The libraries catch panics on their own threads, and none is expected here.
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        print(info);
        process::exit(101);
    }));
    let input = thread::spawn(|| _ = io::copy(&mut io::stdin(), &mut io::sink()));

    let mut rng = Rng::with_seed(seed);
    let (device, mut injector) = Injector::wrap(&Device::auto()?);
    report_skipped(&device);
    let model = Model::new(&device, assignment, &injector)?;
    let mut worker = Worker {
        assignment,
        streams: [device.stream()?, device.stream()?],
        buffers: Buffers::new(&device, assignment, &injector, &mut rng)?,
        sleeper: Sleeper::new(&model.store)?,
        model,
        pages: Pages::new(&device, assignment, &injector)?,
        blocks: Blocks::new(&device)?,
        sharing: Sharing::new(&device, assignment)?,
        group: None,
        rng,
    };
    while !input.is_finished() {
        worker.sometimes_replace_a_part(&device, &injector)?;
        let is_faulty = injector.begin_round(&mut worker.rng);
        let is_whole = worker.round(&injector, is_faulty, &input)?;
        let (faults, verified) = (injector.end_round(), contents::take_verified());
        Report::Round { is_whole, faults, verified, done: Work::take_done() }.send();
        if worker.group.is_none() {
            Report::Resting(Footprint::now()?).send();
        }
    }
    Ok(())
}

/// Tells the supervisor which kinds of work the device can't do.
fn report_skipped(device: &Device) {
    for (work, ability) in [
        (Work::CodedReads, device.coder().map(drop)),
        (Work::GraphReplays, device.check_graphs()),
        (Work::CapturedGathers, device.check_graphs().and(device.check_kernels())),
    ] {
        if let Err(error) = ability {
            Report::Skips(work, error.to_string()).send();
        }
    }
}

struct Worker<'a> {
    assignment: &'a Assignment,
    streams: [Stream; 2],
    buffers: Buffers,
    model: Model,
    sleeper: Sleeper,
    pages: Pages,
    blocks: Blocks,
    sharing: Sharing,
    group: Option<Group>,
    rng: Rng,
}

impl Worker<'_> {
    /// Dropping a store, a cache or a pool must give back all that it took.
    fn sometimes_replace_a_part(&mut self, device: &Device, injector: &Injector) -> Result {
        match self.rng.u32(..200) {
            0 => self.buffers = Buffers::new(device, self.assignment, injector, &mut self.rng)?,
            1 => self.sharing.replace_pool()?,
            2 => self.pages = Pages::new(device, self.assignment, injector)?,
            3 => {
                self.model = Model::new(device, self.assignment, injector)?;
                self.sleeper = Sleeper::new(&self.model.store)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Says whether every call succeeded.
    fn round(
        &mut self,
        injector: &Injector,
        is_faulty: bool,
        input: &JoinHandle<()>,
    ) -> Result<bool> {
        let mut is_whole = true;
        for _ in 0..8 {
            let (stream, rng) = (&self.streams[self.rng.usize(..2)], &mut self.rng);
            let stored = self.buffers.step(stream, is_faulty, rng);
            is_whole &= injector.judge("the store", stored.map(|()| Work::StoreSteps.count()))?;
            let pooled = self.blocks.step(stream, rng);
            is_whole &= injector.judge("the pool", pooled.map(|()| Work::PoolSteps.count()))?;
        }
        for stream in &self.streams {
            let cached = self.pages.step(&self.blocks, stream, is_faulty, &mut self.rng);
            is_whole &= injector.judge("the cache", cached)?;
        }
        let (what, outcome) = self.long_step(is_faulty);
        is_whole &= injector.judge(what, outcome)?;
        Ok(injector.judge("the group", self.with_peers(is_faulty, input))? && is_whole)
    }

    /// Does one of the steps that take too long for every round, and returns its name and outcome.
    fn long_step(&mut self, is_faulty: bool) -> (&'static str, Result) {
        let Self { streams, buffers, model, sleeper, blocks, rng, .. } = self;
        let stream = &streams[rng.usize(..2)];
        match rng.u32(..7) {
            0 => ("a derived buffer", model.derive(stream, rng)),
            1 => ("a buffer that stays", model.keep(stream, is_faulty, rng)),
            2 => ("the row cache", model.gather(blocks, streams, is_faulty, rng)),
            3 => ("the region", sleeper.step(stream, rng)),
            4 => {
                let outcome = stash::step(&buffers.store, blocks, stream, rng);
                ("the stash", faults::excuse_empty(outcome, is_faulty))
            }
            5 if stream.device().check_graphs().is_ok() => {
                ("a graph", model.replay(streams, is_faulty, rng))
            }
            _ => ("a learned plan", model.learn(stream, is_faulty, rng)),
        }
    }

    /// A failure drops the group, which tells the peers, and the next round joins a new one.
    fn with_peers(&mut self, is_faulty: bool, input: &JoinHandle<()>) -> Result {
        let (assignment, stream) = (self.assignment, &self.streams[self.rng.usize(..2)]);
        let mut group = match self.group.take() {
            Some(group) => group,
            None => {
                let builder = Group::builder(assignment.job(), assignment.rank, assignment.size);
                // The default would give each rank of a small host one thread. Ranks needn't agree.
                let builder = builder.threads(self.rng.usize(1..=4));
                let joining = builder.timeout(FOREVER).join_timeout(FOREVER).join_async();
                while !joining.wait_timeout(Duration::from_millis(50)) {
                    if input.is_finished() {
                        return Ok(());
                    }
                }
                joining.wait()?
            }
        };
        let mut seeds = vec![self.rng.u64(..); assignment.size];
        group.all_gather(&mut seeds)?;
        // It gives the same numbers on every rank.
        let mut agreed = Rng::with_seed(seeds.iter().fold(0, |all, seed| all ^ seed));

        collectives::on_host(&mut group, &mut agreed)?;
        collectives::on_device(&mut group, &self.blocks, stream, &mut agreed)?;
        self.sharing.exchange(&mut group, assignment, &mut self.rng)?;
        Work::SharedBlocks.count();
        let key = format!("key {}", agreed.u16(..));
        let ends = channels::Ends::new(&group, assignment, &key)?;
        let passed = ends.pass(&mut self.buffers, &self.blocks, stream, is_faulty, &mut self.rng);
        // A send that is still in flight would keep this rank in the group.
        passed.inspect_err(|_| group.abort_handle().abort())?;
        Work::Messages.count();
        self.group = Some(group).filter(|_| agreed.u32(..20) != 0);
        Ok(())
    }
}
