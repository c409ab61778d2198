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
    call::{Call, Fingerprint},
    error::require,
    network::{Deadline, Fabric, Wire, doze},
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
pub(super) struct Network {
    fabric: Arc<Fabric>,
    wire: Wire,
    pub(super) deadline: Deadline,
    steps: u64,
    /// What each rank said in the last step.
    heard: Vec<u64>,
}

impl Network {
    pub(super) fn connect(fabric: &Arc<Fabric>, deadline: Deadline) -> Result<Self> {
        const INVITATION: &str = "id";
        let _watch = fabric.watch();
        let go_on = || fabric.check().and_then(|()| deadline.check(|| vec![0]));
        let join = |id: &_| {
            let ranks = Vec::from_iter(0..fabric.size);
            let wire = Wire::open(fabric, id, &ranks, Arc::default(), deadline)?;
            let (fabric, heard) = (fabric.clone(), Vec::new());
            let mut network = Self { fabric, wire, deadline, steps: 0, heard };
            // Told before the wire is dropped, which the peers would notice first.
            network.exchange(None, 0, &[]).map_err(|error| network.fabric.fail(error))?;
            Ok(network)
        };
        match fabric.rank {
            0 => fabric.inviting(INVITATION, &go_on, join),
            _ => fabric.await_invitation(INVITATION, &go_on).and_then(|id| join(&id)),
        }
        .map_err(|error| fabric.fail(error))
    }

    /// Waits for the caller's earlier work, with nothing queued behind it.
    pub(super) fn wait_for(&self, call: Call, stream: &Stream) -> Result<()> {
        let Self { fabric, deadline, .. } = self;
        require!(
            *stream.device() == fabric.device,
            "{}: the group reaches other hosts through {}, and the stream is on {}",
            call.name(),
            fabric.device.description(),
            stream.device().description()
        );
        let (event, _watch) = (stream.record(), fabric.watch());
        doze(Duration::from_millis(1), || match event.is_done() {
            true => Ok(Some(event.wait()?)),
            false => {
                fabric.check().and_then(|()| deadline.check(|| vec![fabric.rank])).map(|()| None)
            }
        })
    }

    /// Waits until all ranks are in a call, and checks that it is the same.
    pub(super) fn step(&mut self, call: Fingerprint) -> Result<()> {
        self.step_with(call, false).map(drop)
    }

    /// [`step`](Self::step), which also says whether any rank `stages`.
    fn step_with(&mut self, call: Fingerprint, stages: bool) -> Result<bool> {
        let (rank, ranks) = (self.fabric.rank, 0..self.fabric.size);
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
    pub(super) fn idle(&mut self, leader: usize) -> Result<()> {
        self.deadline = Deadline::after(Duration::MAX);
        loop {
            self.exchange(None, IDLES, &[])?;
            if !self.has(leader, IDLES) {
                return Ok(());
            }
        }
    }

    /// Shows the peers an uneven call's counts, of which ranks in the same call have as many.
    pub(super) fn show(&mut self, call: Fingerprint, counts: &[u64]) -> Result<()> {
        self.step(call)?;
        self.exchange(Some(call), 0, counts)
    }

    pub(super) fn shown(&self, rank: usize, number: usize) -> usize {
        usize::try_from(self.said(rank)[HEAD + number]).unwrap_or(usize::MAX)
    }

    fn said(&self, rank: usize) -> &[u64] {
        let len = self.heard.len() / self.fabric.size;
        &self.heard[rank * len..][..len]
    }

    fn has(&self, rank: usize, flag: u64) -> bool {
        self.said(rank)[3] & flag != 0
    }

    fn exchange(&mut self, call: Option<Fingerprint>, flags: u64, more: &[u64]) -> Result<()> {
        self.steps += 1;
        let (tag, detail) = call.map_or((0, 0), |call| (call.tag.into(), call.detail));
        let mark = self.fabric.mark(self.steps);
        let words = [&[mark, tag, detail, flags], more].concat();
        let (Fabric { rank, size, .. }, len) = (&*self.fabric, words.len() * WORD);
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
            Some(rank) => Err(self.fabric.garbled(rank)),
        }
    }

    /// The part of a round that each rank gets.
    fn part_len(&self) -> usize {
        ROUND / self.fabric.size / ALIGNMENT * ALIGNMENT
    }

    pub(super) fn fail(&self, error: Error) -> Error {
        self.fabric.fail(error)
    }
}
