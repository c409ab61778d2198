//! The algorithms. A rank fills a half again two rounds later, after a step before which every peer
//! has finished reading it.

use device_backend::Stream;

use super::{super::Link, blocks::Blocks, work::Work};
use crate::{
    DType, Op, Result,
    device::{Readable, Writable},
    kernels::{Kernel, Stores},
    span,
};

/// What the pieces of a half are aligned to.
const ALIGNMENT: usize = 256;

/// From here up an allreduce is worth a second step, with which each rank reads twice the data
/// instead of once for every rank.
const SLICED_FROM: usize = 1 << 20;

pub(in crate::engine) struct Move<'a, 'b> {
    pub(in crate::engine) is_in_place: bool,
    /// The longest piece between any two ranks.
    pub(in crate::engine) longest: usize,
    /// What all peers read, in a call that doesn't send each another piece.
    pub(in crate::engine) common: Option<Readable<'a>>,
    pub(in crate::engine) outgoing: &'b dyn Fn(usize) -> Readable<'a>,
    pub(in crate::engine) incoming: &'b dyn Fn(usize) -> Writable<'a>,
}

/// One operation on one type, for the CPU and for a device.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Fold {
    pub(in crate::engine) kernel: Kernel,
    pub(in crate::engine) dtype: DType,
    pub(in crate::engine) op: Op,
}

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
        // A peer that has posted this step and died would pass it, but its block went with it.
        self.link.check_trouble()?;
        self.link.step()
    }

    /// The part of a half that each rank gets, where they all get one.
    fn part_len(&self) -> usize {
        self.blocks.half_len() / self.link.size() / ALIGNMENT * ALIGNMENT
    }

    pub(super) fn carry(&mut self, plan: &Move<'a, '_>) -> Result<()> {
        let Move { longest, common, outgoing, incoming, .. } = *plan;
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
                        .map(|to| (own.nth(to, width), outgoing(to).nth(round, width))),
                ),
            }?;
            self.step()?;
            self.work.copy((0..size).map(|from| {
                let piece = match from == rank {
                    true => outgoing(rank).nth(round, width),
                    false => blocks.half(from, round).nth(part_index, width).readable(),
                };
                (incoming(from).nth(round, width), piece)
            }))?;
        }
        Ok(())
    }

    /// Every rank with an `output` reduces all of the inputs.
    pub(super) fn reduce_whole(
        &mut self,
        fold: Fold,
        input: Readable<'a>,
        output: Writable<'a>,
    ) -> Result<()> {
        let width = self.blocks.half_len();
        for round in 0..input.len().div_ceil(width) {
            self.work.copy([(self.blocks.half(self.link.rank, round), input.nth(round, width))])?;
            self.step()?;
            self.fold(fold, round, 0, output.nth(round, width))?;
        }
        Ok(())
    }

    pub(super) fn reduce_scatter(
        &mut self,
        fold: Fold,
        input: Readable<'a>,
        output: Writable<'a>,
    ) -> Result<()> {
        let (rank, size, width) = (self.link.rank, self.link.size(), self.part_len());
        for round in 0..output.len().div_ceil(width) {
            let own = self.blocks.half(rank, round);
            let piece = |to| input.nth(to, output.len()).nth(round, width);
            self.work.copy((0..size).map(|to| (own.nth(to, width), piece(to))))?;
            self.step()?;
            self.fold(fold, round, rank * width, output.nth(round, width))?;
        }
        Ok(())
    }

    pub(super) fn all_reduce(
        &mut self,
        fold: Fold,
        input: Readable<'a>,
        output: Writable<'a>,
    ) -> Result<()> {
        let (rank, size, blocks) = (self.link.rank, self.link.size(), self.blocks);
        if !blocks.is_on_host() && (size <= 2 || input.len() < SLICED_FROM) {
            return self.reduce_whole(fold, input, output);
        }
        // Each rank reduces one slice where it has staged it, and then all gather the slices.
        let width = blocks.half_len();
        for round in 0..input.len().div_ceil(width) {
            let output = output.nth(round, width);
            let slice = output.len().div_ceil(size).next_multiple_of(ALIGNMENT);
            let staged = |rank| blocks.half(rank, round).part(0, output.len());
            self.work.copy([(staged(rank), input.nth(round, width))])?;
            self.step()?;
            self.fold(fold, round, rank * slice, staged(rank).nth(rank, slice))?;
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
        fold: Fold,
        round: usize,
        offset: usize,
        target: Writable<'a>,
    ) -> Result<()> {
        let (blocks, len) = (self.blocks, target.len());
        let staged = |rank| blocks.half(rank, round).part(offset, len);
        let (sources, own) = ((0..self.link.size()).map(staged), staged(self.link.rank));
        if !blocks.is_on_host() {
            return self.work.reduce(target, sources.map(Writable::readable), fold.dtype, fold.op);
        }
        let sources = sources.map(|source| source.span().source());
        span::fold(fold.kernel, sources, [own.span()].into_iter(), len, Stores::Cached);
        self.work.copy([(target, own.readable())])
    }
}
