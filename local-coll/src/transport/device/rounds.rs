//! The algorithms. A rank fills a half again two rounds later, after a step before which every peer
//! has finished reading it.

use device_backend::Stream;

use super::{blocks::Blocks, work::Work};
use crate::{
    Result,
    call::{self, Kind},
    kernels::Stores,
    memory::{
        Memory,
        region::{Readable, Writable},
        span,
    },
    transport::shm::Link,
};

/// What the pieces of a half are aligned to.
const ALIGNMENT: usize = 256;

/// From here up an allreduce is worth a second step, with which each rank reads twice the data
/// instead of once for every rank.
const SLICED_FROM: usize = 1 << 20;

type Move<'p, 'a> = call::Move<'p, Readable<'a>, Writable<'a>>;
type Reduction<'a> = call::Reduction<Readable<'a>, Writable<'a>>;

pub(super) struct Rounds<'a> {
    link: &'a mut Link,
    blocks: &'a Blocks,
    work: Work<'a>,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(link: &'a mut Link, stream: &'a Stream, blocks: &'a Blocks) -> Self {
        Self { link, blocks, work: Work::new(stream) }
    }

    /// Ends the call with a step, so that no rank leaves it while its block is read. A failure is
    /// told to the peers at once, and then waits for the work that is queued.
    pub(super) fn close(mut self, result: Result<()>) -> Result<()> {
        result.and_then(|()| self.step()).map_err(|error| self.link.fail(error))
    }

    /// Takes a step once the queued work has ended.
    fn step(&mut self) -> Result<()> {
        self.work.finish(self.link)?;
        // A peer that has announced this step and died would pass it, but its block went with it.
        self.link.check_trouble()?;
        self.link.step()
    }

    /// The part of a half that each rank gets, where they all get one.
    fn part_len(&self) -> usize {
        self.blocks.half_len() / self.link.size() / ALIGNMENT * ALIGNMENT
    }

    pub(super) fn carry(&mut self, plan: &Move<'_, 'a>) -> Result<()> {
        let (longest, common) = (plan.longest, (!plan.is_personal()).then_some(plan.sent));
        let (rank, size, blocks) = (self.link.rank, self.link.size(), self.blocks);
        let (width, part_index) = match common {
            Some(_) => (blocks.half_len(), 0),
            None => (self.part_len(), rank),
        };
        for round in 0..longest.div_ceil(width) {
            let own = blocks.half(rank, round);
            match common {
                Some(piece) => self.work.copy([(own, piece.nth(round, width).only_if(size > 1))]),
                None => self.work.copy(
                    self.link
                        .peers()
                        .map(|to| (own.nth(to, width), plan.outgoing(to).nth(round, width))),
                ),
            }?;
            self.step()?;
            self.work.copy((0..size).map(|from| {
                let piece = match from == rank {
                    true => plan.outgoing(rank).nth(round, width),
                    false => blocks.half(from, round).nth(part_index, width).readable(),
                };
                (plan.incoming(from).nth(round, width), piece)
            }))?;
        }
        Ok(())
    }

    pub(super) fn reduce(&mut self, work: Reduction<'a>) -> Result<()> {
        match work.call.kind {
            Kind::AllReduce => self.all_reduce(work),
            Kind::Reduce => self.reduce_whole(work),
            _ => self.reduce_scatter(work),
        }
    }

    /// Every rank with an `output` reduces all of the inputs.
    fn reduce_whole(&mut self, work: Reduction<'a>) -> Result<()> {
        let Reduction { input, output, .. } = work;
        let width = self.blocks.half_len();
        for round in 0..input.len().div_ceil(width) {
            self.work.copy([(self.blocks.half(self.link.rank, round), input.nth(round, width))])?;
            self.step()?;
            self.fold(work, round, 0, output.nth(round, width))?;
        }
        Ok(())
    }

    fn reduce_scatter(&mut self, work: Reduction<'a>) -> Result<()> {
        let Reduction { input, output, .. } = work;
        let (rank, size, width) = (self.link.rank, self.link.size(), self.part_len());
        for round in 0..output.len().div_ceil(width) {
            let own = self.blocks.half(rank, round);
            let piece = |to| input.nth(to, output.len()).nth(round, width);
            self.work.copy((0..size).map(|to| (own.nth(to, width), piece(to))))?;
            self.step()?;
            self.fold(work, round, rank * width, output.nth(round, width))?;
        }
        Ok(())
    }

    fn all_reduce(&mut self, work: Reduction<'a>) -> Result<()> {
        let Reduction { input, output, .. } = work;
        let (rank, size, blocks) = (self.link.rank, self.link.size(), self.blocks);
        if !blocks.is_on_host() && (size <= 2 || input.len() < SLICED_FROM) {
            return self.reduce_whole(work);
        }
        // Each rank reduces one slice where it has staged it, and then all gather the slices.
        let width = blocks.half_len();
        for round in 0..input.len().div_ceil(width) {
            let output = output.nth(round, width);
            let slice = output.len().div_ceil(size).next_multiple_of(ALIGNMENT);
            let staged = |rank| blocks.half(rank, round).part(0, output.len());
            self.work.copy([(staged(rank), input.nth(round, width))])?;
            self.step()?;
            self.fold(work, round, rank * slice, staged(rank).nth(rank, slice))?;
            self.step()?;
            let gathered =
                |from| (output.nth(from, slice), staged(from).nth(from, slice).readable());
            self.work.copy((0..size).map(gathered))?;
        }
        Ok(())
    }

    /// Reduces what all ranks have staged at `offset` into `target`. The CPU's result passes
    /// through this rank's own bytes there, so on that route no peer may be reading them.
    fn fold(
        &mut self,
        work: Reduction<'a>,
        round: usize,
        offset: usize,
        target: Writable<'a>,
    ) -> Result<()> {
        let (blocks, len) = (self.blocks, target.len());
        let staged = |rank| blocks.half(rank, round).part(offset, len);
        let (sources, own) = ((0..self.link.size()).map(staged), staged(self.link.rank));
        if !blocks.is_on_host() {
            return self.work.reduce(
                target,
                sources.map(Writable::readable),
                work.dtype,
                work.call.op,
            );
        }
        let sources = sources.map(|source| source.span().source());
        span::fold(work.kernel, sources, [own.span()].into_iter(), len, Stores::Cached);
        self.work.copy([(target, own.readable())])
    }
}
