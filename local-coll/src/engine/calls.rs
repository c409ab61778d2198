//! Each collective's arguments, checked and turned into a move or a reduction.
//!
//! A tiny call takes little more than one cache miss, and passing its arguments through memory would
//! add a third to that. So the way from here to the step is all inlined.

use std::mem;

use super::{
    Engine,
    moves::{Move, Pattern},
    reductions::{Receivers, Reduction},
    tuning,
};
use crate::{
    DType, Error, Op, Pod, Result,
    call::Call,
    kernels::Kernel,
    span::{Source, Target},
};

/// A call's slices, without their type.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slices<'a> {
    pub(super) input: Source<'a>,
    pub(super) output: Target<'a>,
    pub(super) is_in_place: bool,
}

impl<'a> Slices<'a> {
    #[inline(always)]
    pub(crate) fn in_place<T: Pod>(data: &'a mut [T]) -> Self {
        let output = Target::new(data);
        Self { input: output.source(), output, is_in_place: true }
    }

    #[inline(always)]
    pub(crate) fn apart<T: Pod>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self { input: Source::new(input), output: Target::new(output), is_in_place: false }
    }
}

/// Checks that the slice which the caller knows as `name` has `needed` bytes.
#[inline(always)]
pub(super) fn check_len(call: Call, name: &str, len: usize, needed: usize) -> Result<()> {
    #[cold]
    fn wrong(call: Call, name: &str, len: usize, needed: usize) -> Error {
        let [has, needs] = [len, needed].map(|bytes| call.element.count(bytes));
        Error::Invalid(format!("{}: `{name}` has {has} elements, and needs {needs}", call.name()))
    }
    if len == needed { Ok(()) } else { Err(wrong(call, name, len, needed)) }
}

/// The CPU's kernel for a reduction, and the type that it takes.
#[inline(always)]
pub(super) fn kernel_of(call: Call) -> Result<(Kernel, DType)> {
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

impl Engine {
    /// The length of one part of `whole` bytes.
    #[inline(always)]
    pub(super) fn part_of(&self, call: Call, whole: usize) -> Result<usize> {
        let (size, count) = (self.size, call.element.count(whole));
        if count.is_multiple_of(size) {
            return Ok(whole / size);
        }
        let name = call.name();
        Err(Error::Invalid(format!("{name}: {count} elements don't make {size} equal parts")))
    }

    /// Starts a call whose ranks must agree on `bytes`.
    #[inline(always)]
    pub(super) fn begin(&mut self, call: Call, bytes: usize) -> Result<()> {
        let (size, root) = (self.size, call.root);
        if root >= size {
            let name = call.name();
            return Err(Error::Invalid(format!("{name}: a group of {size} has no root {root}")));
        }
        self.link.begin(Call { bytes, ..call });
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn broadcast(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        let (data, is_root) = (slices.output, self.link.rank == call.root);
        self.begin(call, data.len())?;
        let output = data.only_if(!is_root);
        // Two ranks that take turns can write to the mailboxes that they have just read, if it all fits.
        let has_turned = mem::replace(&mut self.last_root, call.root) != call.root;
        let is_reply =
            has_turned && self.link.size() == 2 && data.len() <= 2 * self.link.board.mailbox_len();
        self.carry(&Move {
            pattern: if is_reply { Pattern::Reply } else { Pattern::Broadcast },
            longest: data.len(),
            input: data.source().only_if(is_root),
            output,
            outgoing: |_| Source::EMPTY,
            incoming: |from| (0, output.only_if(from == call.root)),
        })
    }

    #[inline(always)]
    pub(crate) fn all_gather(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        let own = self.own_part(call, slices)?;
        self.collect(call, Pattern::AllGather, own, own, slices.output)
    }

    #[inline(always)]
    pub(crate) fn gather(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        if self.link.rank == call.root {
            self.collect(
                call,
                Pattern::Gather,
                self.own_part(call, slices)?,
                Source::EMPTY,
                slices.output,
            )
        } else {
            self.collect(call, Pattern::Gather, slices.input, slices.input, Target::EMPTY)
        }
    }

    /// This rank's contribution to an output that has all parts.
    #[inline(always)]
    fn own_part<'a>(&self, call: Call, slices: Slices<'a>) -> Result<Source<'a>> {
        let Slices { input, output, is_in_place } = slices;
        if is_in_place {
            return Ok(input.nth(self.link.rank, self.part_of(call, input.len())?));
        }
        check_len(call, "output", output.len(), input.len().saturating_mul(self.link.size()))?;
        Ok(input)
    }

    #[inline(always)]
    fn collect<'a>(
        &mut self,
        call: Call,
        pattern: Pattern,
        own: Source<'a>,
        sent: Source<'a>,
        output: Target<'a>,
    ) -> Result<()> {
        self.begin(call, own.len())?;
        self.carry(&Move {
            pattern,
            longest: own.len(),
            input: sent,
            output,
            outgoing: |_| own,
            incoming: |from| (0, output.nth(from, own.len())),
        })
    }

    #[inline(always)]
    pub(crate) fn scatter(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        let (rank, size) = (self.link.rank, self.link.size());
        let (input, mut output) = (slices.input.only_if(rank == call.root), slices.output);
        if rank == call.root && slices.is_in_place {
            output = output.nth(rank, self.part_of(call, input.len())?);
        } else if rank == call.root {
            check_len(call, "input", input.len(), output.len().saturating_mul(size))?;
        }
        let len = output.len();
        self.begin(call, len)?;
        self.carry(&Move {
            pattern: Pattern::Scatter,
            longest: len,
            input,
            output,
            outgoing: |to| input.nth(to, len),
            incoming: |from| (rank * len, output.only_if(from == call.root)),
        })
    }

    #[inline(always)]
    pub(crate) fn all_to_all(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        let Slices { input, output, is_in_place } = slices;
        let (rank, len) = (self.link.rank, self.part_of(call, input.len())?);
        check_len(call, "output", output.len(), input.len())?;
        self.begin(call, len)?;
        self.carry(&Move {
            pattern: if is_in_place { Pattern::Swap } else { Pattern::AllToAll },
            longest: len,
            input,
            output,
            outgoing: |to| input.nth(to, len),
            incoming: |from| (rank * len, output.nth(from, len)),
        })
    }

    #[inline(always)]
    pub(crate) fn all_reduce(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        check_len(call, "output", slices.output.len(), slices.input.len())?;
        self.begin(call, slices.input.len())?;
        self.reduce_for(Receivers::All, call, slices)
    }

    #[inline(always)]
    pub(crate) fn reduce(&mut self, call: Call, mut slices: Slices<'_>) -> Result<()> {
        if self.link.rank == call.root {
            check_len(call, "output", slices.output.len(), slices.input.len())?;
        } else {
            slices.output = Target::EMPTY;
        }
        self.begin(call, slices.input.len())?;
        self.reduce_for(Receivers::Root(call.root), call, slices)
    }

    #[inline(always)]
    pub(crate) fn reduce_scatter(&mut self, call: Call, mut slices: Slices<'_>) -> Result<()> {
        let len = self.part_of(call, slices.input.len())?;
        if slices.is_in_place {
            slices.output = slices.output.nth(self.link.rank, len);
        }
        check_len(call, "output", slices.output.len(), len)?;
        self.begin(call, len)?;
        self.reduce_for(Receivers::Owners, call, slices)
    }

    #[inline(always)]
    fn reduce_for(&mut self, receivers: Receivers, call: Call, slices: Slices<'_>) -> Result<()> {
        let (kernel, _) = kernel_of(call)?;
        let Slices { input, output, is_in_place } = slices;
        let stores = tuning::stores(input.len(), is_in_place);
        self.combine(Reduction { kernel, receivers, input, output, stores })
    }
}
