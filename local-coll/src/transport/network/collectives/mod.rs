//! The collectives between hosts.
//!
//! The library checks nothing: ranks that disagree get wrong bytes or hang, and a rank that aborts
//! can feed its peers garbage. So a call opens with a *step*, a small allgather in which the ranks
//! compare their calls, and closes with another, which only a rank whose work was sound takes.

mod moves;
mod reductions;

use std::{sync::Arc, time::Duration};

use device_backend::Operation;

use crate::{
    Error, Result, Stream,
    call::{Call, Fingerprint, Kind, Plan, Steps},
    error::require,
    memory::region::{Readable, Writable},
    stats::Counters,
    transport::network::{Deadline, NetworkGroup, Wire, doze},
};

const WORD: usize = size_of::<u64>();

/// What a rank says in a step: the step's number, the two words of its call, and its flags.
const HEAD: usize = 4;
const IDLES: u64 = 1;
const STAGES: u64 = 2;

/// What a rank stages in one round, for all ranks together and in each direction.
const ROUND: usize = 16 << 20;

/// Of the pieces in the staging.
const ALIGNMENT: usize = 256;

#[derive(Debug)]
pub(crate) struct Collectives {
    network: Arc<NetworkGroup>,
    wire: Wire,
    deadline: Deadline,
    /// The call that the steps belong to, and how many came before it.
    call: Call,
    number: u64,
    steps: u64,
    /// What each rank said in the last step.
    heard: Vec<u64>,
}

impl Collectives {
    pub(crate) fn connect(network: &Arc<NetworkGroup>, deadline: Deadline) -> Result<Self> {
        const INVITATION: &str = "id";
        let _watch = network.watch();
        let go_on = || network.check().and_then(|()| deadline.check(|| vec![0]));
        let join = |id: &_| {
            let ranks = Vec::from_iter(0..network.size);
            let wire = Wire::open(network, id, &ranks, Arc::default(), deadline)?;
            let (network, heard) = (network.clone(), Vec::new());
            let call = Call::plain(Kind::Join);
            let mut this = Self { network, wire, deadline, call, number: 0, steps: 0, heard };
            // Told before the wire is dropped, which the peers would notice first.
            this.exchange(None, 0, &[]).map_err(|error| this.network.fail(error))?;
            Ok(this)
        };
        match network.rank {
            0 => network.inviting(INVITATION, &go_on, join),
            _ => network.await_invitation(INVITATION, &go_on).and_then(|id| join(&id)),
        }
        .map_err(|error| network.fail(error))
    }

    /// Gives the rest of a call that long. `number` counts the calls before it.
    pub(crate) fn allow(&mut self, timeout: Duration, number: u64) {
        (self.deadline, self.number) = (Deadline::after(timeout), number);
    }

    /// Runs a call that has begun, after the work on `stream`. Host memory has none.
    pub(crate) fn run<'a>(
        &mut self,
        plan: Plan<'_, Readable<'a>, Writable<'a>>,
        stream: Option<&Stream>,
        counters: &Counters,
    ) -> Result<()> {
        self.wait_for(stream)?;
        match plan {
            Plan::Move(work) => self.carry(&work),
            Plan::Reduction(work) => self.reduce(work, counters),
        }
    }

    /// Waits for the caller's earlier work, with nothing queued behind it.
    pub(crate) fn wait_for(&self, stream: Option<&Stream>) -> Result<()> {
        let (Self { network, deadline, call, .. }, Some(stream)) = (self, stream) else {
            return Ok(());
        };
        require!(
            *stream.device() == network.device,
            "{}: the group reaches other hosts through {}, and the stream is on {}",
            call.name(),
            network.device.description(),
            stream.device().description()
        );
        let (event, _watch) = (stream.record(), network.watch());
        doze(Duration::from_millis(1), || match event.is_done() {
            true => Ok(Some(event.wait()?)),
            false => {
                network.check().and_then(|()| deadline.check(|| vec![network.rank])).map(|()| None)
            }
        })
    }

    /// Waits until all ranks are in a call, and checks that it is the same.
    pub(crate) fn step(&mut self) -> Result<()> {
        self.step_with(false).map(drop)
    }

    /// [`step`](Self::step), which also says whether any rank `stages`.
    fn step_with(&mut self, stages: bool) -> Result<bool> {
        let call = self.call.fingerprint(self.number);
        let (rank, ranks) = (self.network.rank, 0..self.network.size);
        loop {
            self.exchange(Some(call), if stages { STAGES } else { 0 }, &[])?;
            if !ranks.clone().any(|rank| self.has(rank, IDLES)) {
                break;
            }
        }
        for other_rank in ranks.clone() {
            let said = self.said(other_rank);
            let tag = u32::try_from(said[1]).unwrap_or(u32::MAX);
            call.compare(rank, Fingerprint { tag, detail: said[2] }, other_rank)?;
        }
        Ok(ranks.into_iter().any(|rank| self.has(rank, STAGES)))
    }

    /// The others take their step again until this rank is in the call too.
    pub(crate) fn idle(&mut self, leader: usize) -> Result<()> {
        self.deadline = Deadline::after(Duration::MAX);
        loop {
            self.exchange(None, IDLES, &[])?;
            if !self.has(leader, IDLES) {
                return Ok(());
            }
        }
    }

    fn said(&self, rank: usize) -> &[u64] {
        let len = self.heard.len() / self.network.size;
        &self.heard[rank * len..][..len]
    }

    fn has(&self, rank: usize, flag: u64) -> bool {
        self.said(rank)[3] & flag != 0
    }

    fn exchange(&mut self, call: Option<Fingerprint>, flags: u64, more: &[u64]) -> Result<()> {
        self.steps += 1;
        let (tag, detail) = call.map_or((0, 0), |call| (call.tag.into(), call.detail));
        let mark = self.network.mark(self.steps);
        let words = [&[mark, tag, detail, flags], more].concat();
        let (NetworkGroup { rank, size, .. }, len) = (&*self.network, words.len() * WORD);
        let (own, all) = (rank * len..(rank + 1) * len, 0..size * len);
        self.wire.reserve(all.end)?;
        self.wire.host()[own.clone()].copy_from_slice(bytemuck::cast_slice(&words));
        let (src, dst) = (self.wire.upload(own)?, self.wire.staged(&all));
        // SAFETY: it is all staging. Ranks say as much as each other: a head, until they have
        // found themselves in the same call.
        unsafe { self.wire.run(&[Operation::AllGather { src, dst, len }], self.deadline) }?;
        self.heard.clear();
        self.heard.extend_from_slice(bytemuck::cast_slice(self.wire.download(all)?));
        match (0..*size).find(|&rank| self.said(rank)[0] != mark) {
            None => Ok(()),
            Some(rank) => Err(self.network.garbled(rank)),
        }
    }

    /// The part of a round that each rank gets.
    fn part_len(&self) -> usize {
        ROUND / self.network.size / ALIGNMENT * ALIGNMENT
    }

    pub(crate) fn fail(&self, error: Error) -> Error {
        self.network.fail(error)
    }
}

impl Steps for Collectives {
    fn begin(&mut self, call: Call) {
        self.call = call;
    }

    /// Ranks in the same call have as many counts.
    fn show(&mut self, counts: &mut dyn Iterator<Item = &usize>) -> Result<()> {
        self.step()?;
        let counts = Vec::from_iter(counts.map(|&count| count as u64));
        self.exchange(Some(self.call.fingerprint(self.number)), 0, &counts)
    }

    fn shown(&self, rank: usize, number: usize) -> usize {
        usize::try_from(self.said(rank)[HEAD + number]).unwrap_or(usize::MAX)
    }
}
