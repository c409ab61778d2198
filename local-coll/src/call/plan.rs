//! Each collective's arguments, checked and turned into a move or a reduction. Every transport takes these.
//!
//! A tiny call takes little more than one cache miss, and passing its arguments through memory would
//! add a third to that. So the way from here to the step is all inlined.

use super::{Call, Kind, Piece};
use crate::{
    DType, Error, Op, Result,
    kernels::Kernel,
    memory::{Buffers, Memory},
};

pub(crate) enum Plan<'p, I, O> {
    Move(Move<'p, I, O>),
    Reduction(Reduction<I, O>),
}

/// One rank's side of a call that only moves bytes.
#[derive(Clone, Copy)]
pub(crate) struct Move<'p, I, O> {
    pub(crate) call: Call,
    pub(crate) is_in_place: bool,
    /// The longest piece between any two ranks.
    pub(crate) longest: usize,
    /// What the pieces for the peers are cut from. Empty if this rank sends none.
    pub(crate) sent: I,
    /// What the pieces that it receives go to.
    pub(crate) output: O,
    /// Its one piece, which it may only give to itself.
    own: I,
    rank: usize,
    /// Those of an uneven call.
    pieces: &'p [Piece],
}

/// One rank's side of a reduction.
#[derive(Clone, Copy)]
pub(crate) struct Reduction<I, O> {
    /// Its `bytes` are the result's length.
    pub(crate) call: Call,
    pub(crate) is_in_place: bool,
    /// The CPU's.
    pub(crate) kernel: Kernel,
    pub(crate) dtype: DType,
    pub(crate) input: I,
    /// Empty on a rank that gets nothing.
    pub(crate) output: O,
}

impl<'p, I: Memory, O: Memory> Plan<'p, I, O> {
    /// For a call whose parts are equal, on that rank of so many.
    #[inline(always)]
    pub(crate) fn even(
        mut call: Call,
        (rank, size): (usize, usize),
        Buffers { mut input, mut output, is_in_place }: Buffers<I, O>,
    ) -> Result<Self> {
        use Kind::*;
        let is_root = rank == call.root;
        let check_all_parts =
            |name, all: usize, one: usize| check_len(call, name, all, one.saturating_mul(size));
        call.bytes = match call.kind {
            Broadcast | Gather | Reduce if is_root == (call.kind == Broadcast) => {
                output = O::EMPTY;
                input.len()
            }
            Broadcast | Scatter if !is_root => {
                input = I::EMPTY;
                output.len()
            }
            Gather | AllGather | Split if is_in_place => {
                input = input.nth(rank, part_of(call, size, input.len())?);
                input.len()
            }
            Gather | AllGather | Split => {
                check_all_parts("output", output.len(), input.len())?;
                input.len()
            }
            Scatter | ReduceScatter if is_in_place => {
                output = output.nth(rank, part_of(call, size, input.len())?);
                output.len()
            }
            Scatter => {
                check_all_parts("input", input.len(), output.len())?;
                output.len()
            }
            ReduceScatter => {
                check_len(call, "output", output.len(), part_of(call, size, input.len())?)?;
                output.len()
            }
            AllToAll => {
                let len = part_of(call, size, input.len())?;
                check_len(call, "output", output.len(), input.len())?;
                len
            }
            _ => {
                check_len(call, "output", output.len(), input.len())?;
                input.len()
            }
        };
        if call.root >= size {
            return Err(no_root(call, size));
        }
        if call.reduces() {
            let (kernel, dtype) = kernel_of(call)?;
            return Ok(Self::Reduction(Reduction {
                call,
                is_in_place,
                kernel,
                dtype,
                input,
                output,
            }));
        }
        let (sent, longest) = (input.only_if(call.kind != Gather || !is_root), call.bytes);
        Ok(Self::Move(Move {
            call,
            is_in_place,
            longest,
            sent,
            output,
            own: input,
            rank,
            pieces: &[],
        }))
    }

    /// For a call whose pieces the ranks have agreed on.
    pub(super) fn uneven(
        call: Call,
        rank: usize,
        Buffers { input, output, is_in_place }: Buffers<I, O>,
        (pieces, longest): (&'p [Piece], usize),
    ) -> Self {
        let (start, len) = pieces[rank].received;
        let is_part = is_in_place && call.kind == Kind::AllGatherUneven;
        let sent = if is_part { input.part(start, len) } else { input };
        Self::Move(Move { call, is_in_place, longest, sent, output, own: sent, rank, pieces })
    }
}

impl<I, O> Plan<'_, I, O> {
    #[inline(always)]
    pub(crate) fn call(&self) -> Call {
        match self {
            Self::Move(it) => it.call,
            Self::Reduction(it) => it.call,
        }
    }
}

impl<I: Memory, O: Memory> Move<'_, I, O> {
    /// Whether each peer gets another piece. Otherwise all get `sent`.
    #[inline(always)]
    pub(crate) fn is_personal(&self) -> bool {
        matches!(self.call.kind, Kind::Scatter | Kind::AllToAll | Kind::AllToAllUneven)
    }

    /// Whether each piece is replaced by the one that comes back.
    #[inline(always)]
    pub(crate) fn swaps(&self) -> bool {
        self.is_in_place && matches!(self.call.kind, Kind::AllToAll | Kind::AllToAllUneven)
    }

    /// The piece for a rank, which may be this one.
    #[inline(always)]
    pub(crate) fn outgoing(&self, to: usize) -> I {
        match self.call.kind {
            Kind::Scatter | Kind::AllToAll => self.sent.nth(to, self.longest),
            Kind::AllToAllUneven => self.sent.part(self.pieces[to].sent.0, self.pieces[to].sent.1),
            Kind::Gather => self.own.only_if(to == self.call.root),
            _ => self.own,
        }
    }

    /// Where the piece from a rank goes, which may be this one.
    #[inline(always)]
    pub(crate) fn incoming(&self, from: usize) -> O {
        match self.call.kind {
            Kind::Broadcast | Kind::Scatter => self.output.only_if(from == self.call.root),
            Kind::AllGatherUneven | Kind::AllToAllUneven => {
                let (start, len) = self.pieces[from].received;
                self.output.part(start, len)
            }
            _ => self.output.nth(from, self.longest),
        }
    }

    /// Where that piece starts in what the rank sends.
    pub(crate) fn origin(&self, from: usize) -> usize {
        match self.call.kind {
            Kind::Scatter | Kind::AllToAll => self.rank * self.longest,
            Kind::AllToAllUneven => self.pieces[from].origin,
            _ => 0,
        }
    }
}

impl<I: Memory, O: Memory> Reduction<I, O> {
    /// Whether that rank gets the reduction of all of the inputs.
    #[inline(always)]
    pub(crate) fn is_all_for(&self, rank: usize) -> bool {
        self.call.kind == Kind::AllReduce
            || self.call.kind == Kind::Reduce && rank == self.call.root
    }

    /// What this rank adds to the result of rank `to`.
    #[inline(always)]
    pub(crate) fn share(&self, to: usize) -> I {
        match self.call.kind {
            Kind::ReduceScatter => self.input.nth(to, self.call.bytes),
            _ => self.input.only_if(self.is_all_for(to)),
        }
    }
}

/// Checks that the buffer which the caller knows as `name` has `needed` bytes.
#[inline(always)]
pub(super) fn check_len(call: Call, name: &str, len: usize, needed: usize) -> Result<()> {
    #[cold]
    fn wrong(call: Call, name: &str, len: usize, needed: usize) -> Error {
        let [has, needs] = [len, needed].map(|bytes| call.element.count(bytes));
        Error::Invalid(format!("{}: `{name}` has {has} elements, and needs {needs}", call.name()))
    }
    if len == needed { Ok(()) } else { Err(wrong(call, name, len, needed)) }
}

/// The length of one of the `size` parts of `whole` bytes.
#[inline(always)]
fn part_of(call: Call, size: usize, whole: usize) -> Result<usize> {
    #[cold]
    fn unequal(name: &str, count: usize, size: usize) -> Error {
        Error::Invalid(format!("{name}: {count} elements don't make {size} equal parts"))
    }
    let count = call.element.count(whole);
    if count.is_multiple_of(size) {
        Ok(whole / size)
    } else {
        Err(unequal(call.name(), count, size))
    }
}

#[cold]
fn no_root(call: Call, size: usize) -> Error {
    Error::Invalid(format!("{}: a group of {size} has no root {}", call.name(), call.root))
}

#[inline(always)]
fn kernel_of(call: Call) -> Result<(Kernel, DType)> {
    #[cold]
    fn undefined(call: Call) -> Error {
        let (Call { op, element, .. }, name) = (call, call.name());
        Error::Invalid(match element.dtype().and_then(|dtype| Kernel::find(dtype, Op::Sum)) {
            Some(_) => format!("{name}: {op} takes integers, and not {element}"),
            None => format!("{name}: {element} can be moved, but not reduced"),
        })
    }
    let found = call.element.dtype().and_then(|dtype| Some((Kernel::find(dtype, call.op)?, dtype)));
    found.ok_or_else(|| undefined(call))
}
