//! One process of the soak: rounds of work alone and with its peers, until its input is closed.

mod blocks;
mod buffers;
mod channels;
mod collectives;
mod contents;
mod faults;
mod sharing;

use std::{
    io, panic, process,
    thread::{self, JoinHandle},
    time::Duration,
};

use device_backend::{Device, Stream};
use fastrand::Rng;
use local_coll::Group;

use crate::{Result, footprint::Footprint, options::Assignment, report::Report};
use blocks::Blocks;
use buffers::Buffers;
use faults::Injector;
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
    let mut worker = Worker {
        assignment,
        streams: [device.stream()?, device.stream()?],
        buffers: Buffers::new(&device, assignment, &injector, &mut rng)?,
        blocks: Blocks::new(&device)?,
        sharing: Sharing::new(&device, assignment)?,
        group: None,
        rng,
    };
    while !input.is_finished() {
        if worker.rng.u32(..200) == 0 {
            worker.buffers = Buffers::new(&device, assignment, &injector, &mut worker.rng)?;
            worker.sharing.replace_pool()?;
        }
        let is_faulty = injector.begin_round(&mut worker.rng);
        let is_whole = worker.round(&injector, is_faulty, &input)?;
        let (faults, verified) = (injector.end_round(), contents::take_verified());
        Report::Round { is_whole, faults, verified }.send();
        if worker.group.is_none() {
            Report::Resting(Footprint::now()?).send();
        }
    }
    Ok(())
}

struct Worker<'a> {
    assignment: &'a Assignment,
    streams: [Stream; 2],
    buffers: Buffers,
    blocks: Blocks,
    sharing: Sharing,
    group: Option<Group>,
    rng: Rng,
}

impl Worker<'_> {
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
            is_whole &= injector.judge("the store", self.buffers.step(stream, is_faulty, rng))?;
            is_whole &= injector.judge("the pool", self.blocks.step(stream, rng))?;
        }
        Ok(injector.judge("the group", self.with_peers(input))? && is_whole)
    }

    /// A failure drops the group, which tells the peers, and the next round joins a new one.
    fn with_peers(&mut self, input: &JoinHandle<()>) -> Result {
        let (assignment, stream) = (self.assignment, &self.streams[self.rng.usize(..2)]);
        let mut group = match self.group.take() {
            Some(group) => group,
            None => {
                let builder = Group::builder(assignment.job(), assignment.rank, assignment.size);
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
        let key = format!("key {}", agreed.u16(..));
        let ends = channels::Ends::new(&group, assignment, &key)?;
        let passed = ends.pass(&mut self.buffers, &self.blocks, stream, &mut self.rng);
        // A send that is still in flight would keep this rank in the group.
        passed.inspect_err(|_| group.abort_handle().abort())?;
        self.group = Some(group).filter(|_| agreed.u32(..20) != 0);
        Ok(())
    }
}
