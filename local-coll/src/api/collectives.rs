//! The collectives as users call them.

use crate::{
    Element, Group, Op, Pod, Result,
    call::{Call, Counts, Kind, Type},
    engine::Engine,
    memory::span::Slices,
};

/// The collectives on host memory. A slice that holds data of all ranks is divided into
/// [`size`](Self::size) equal *parts*, and part `r` belongs to rank `r`.
impl Group {
    /// Returns when every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.call(|engine| engine.meet(Kind::Barrier, None))
    }

    /// Copies the root's `data` into every other rank's.
    pub fn broadcast<T: Pod>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.even(moving::<T>(Kind::Broadcast, root), Slices::in_place(data))
    }

    /// Each rank passes `data` with its own part filled in, and receives the other ranks' parts.
    pub fn all_gather<T: Pod>(&mut self, data: &mut [T]) -> Result<()> {
        self.even(moving::<T>(Kind::AllGather, 0), Slices::in_place(data))
    }

    /// Each rank's `input` becomes its part of every rank's `output`.
    pub fn all_gather_into<T: Pod>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.even(moving::<T>(Kind::AllGather, 0), Slices::apart(input, output))
    }

    /// [`all_gather`](Self::all_gather), where rank `r`'s part has `counts[r]` elements.
    pub fn all_gather_uneven<T: Pod>(&mut self, data: &mut [T], counts: &[usize]) -> Result<()> {
        let (call, slices) = (moving::<T>(Kind::AllGatherUneven, 0), Slices::in_place(data));
        self.uneven(call, slices, Counts { sent: counts, received: counts })
    }

    /// [`all_gather_into`](Self::all_gather_into), where rank `r` gives `counts[r]` elements.
    pub fn all_gather_uneven_into<T: Pod>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let (call, slices) = (moving::<T>(Kind::AllGatherUneven, 0), Slices::apart(input, output));
        self.uneven(call, slices, Counts { sent: counts, received: counts })
    }

    /// Collects every rank's part in the root's `data`. The root passes room for all parts, with its
    /// own filled in. Every other rank passes only its own part.
    pub fn gather<T: Pod>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.even(moving::<T>(Kind::Gather, root), Slices::in_place(data))
    }

    /// Each rank's `input` becomes its part of the root's `output`. The others' `output` is unused,
    /// and may be empty.
    pub fn gather_into<T: Pod>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.even(moving::<T>(Kind::Gather, root), Slices::apart(input, output))
    }

    /// Sends each rank its part of the root's `data`, which is not changed. Every other rank passes
    /// room for one part.
    pub fn scatter<T: Pod>(&mut self, data: &mut [T], root: usize) -> Result<()> {
        self.even(moving::<T>(Kind::Scatter, root), Slices::in_place(data))
    }

    /// Each rank's `output` gets its part of the root's `input`. The others' `input` is unused, and
    /// may be empty.
    pub fn scatter_into<T: Pod>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<()> {
        self.even(moving::<T>(Kind::Scatter, root), Slices::apart(input, output))
    }

    /// Part `r` of `data` goes to rank `r`, and is replaced by what that rank sends to this one.
    pub fn all_to_all<T: Pod>(&mut self, data: &mut [T]) -> Result<()> {
        self.even(moving::<T>(Kind::AllToAll, 0), Slices::in_place(data))
    }

    /// Part `r` of `input` goes to rank `r`, and part `r` of `output` comes from it.
    pub fn all_to_all_into<T: Pod>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.even(moving::<T>(Kind::AllToAll, 0), Slices::apart(input, output))
    }

    /// [`all_to_all`](Self::all_to_all), where `counts[r]` elements go to rank `r` and as many come
    /// back.
    pub fn all_to_all_uneven<T: Pod>(&mut self, data: &mut [T], counts: &[usize]) -> Result<()> {
        let (call, slices) = (moving::<T>(Kind::AllToAllUneven, 0), Slices::in_place(data));
        self.uneven(call, slices, Counts { sent: counts, received: counts })
    }

    /// [`all_to_all_into`](Self::all_to_all_into), where `send_counts[r]` elements go to rank `r`
    /// and `receive_counts[r]` come from it.
    pub fn all_to_all_uneven_into<T: Pod>(
        &mut self,
        input: &[T],
        output: &mut [T],
        send_counts: &[usize],
        receive_counts: &[usize],
    ) -> Result<()> {
        let (call, slices) = (moving::<T>(Kind::AllToAllUneven, 0), Slices::apart(input, output));
        self.uneven(call, slices, Counts { sent: send_counts, received: receive_counts })
    }

    /// Replaces the root's `data` with the reduction of all ranks'. The other ranks' `data` is not
    /// changed.
    pub fn reduce<T: Element>(&mut self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        self.even(reducing::<T>(Kind::Reduce, op, root), Slices::in_place(data))
    }

    /// The root's `output` gets the reduction of all ranks' `input`. The others' `output` is unused,
    /// and may be empty.
    pub fn reduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.even(reducing::<T>(Kind::Reduce, op, root), Slices::apart(input, output))
    }

    /// Replaces every rank's `data` with the reduction of all ranks'.
    pub fn all_reduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.even(reducing::<T>(Kind::AllReduce, op, 0), Slices::in_place(data))
    }

    /// Every rank's `output` gets the reduction of all ranks' `input`.
    pub fn all_reduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.even(reducing::<T>(Kind::AllReduce, op, 0), Slices::apart(input, output))
    }

    /// Replaces each rank's own part of `data` with the reduction of that part over all ranks. The
    /// other parts stay as they are.
    pub fn reduce_scatter<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<()> {
        self.even(reducing::<T>(Kind::ReduceScatter, op, 0), Slices::in_place(data))
    }

    /// Each rank's `output` gets the reduction of its part of all ranks' `input`.
    pub fn reduce_scatter_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<()> {
        self.even(reducing::<T>(Kind::ReduceScatter, op, 0), Slices::apart(input, output))
    }

    #[inline(always)]
    fn even(&mut self, call: Call, slices: Slices<'_>) -> Result<()> {
        self.call(
            #[inline(always)]
            |engine| engine.on_host(call, slices, Counts::default()),
        )
    }

    fn uneven(&mut self, call: Call, slices: Slices<'_>, counts: Counts<'_>) -> Result<()> {
        self.call(|engine| engine.on_host(call, slices, counts))
    }

    #[inline(always)]
    pub(super) fn call<R>(&mut self, run: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let timeout = self.timeout();
        self.engine()?.run(timeout, run)
    }
}

#[inline(always)]
fn moving<T: Pod>(kind: Kind, root: usize) -> Call {
    Call { element: Type::of::<T>(), root, ..Call::plain(kind) }
}

#[inline(always)]
fn reducing<T: Element>(kind: Kind, op: Op, root: usize) -> Call {
    Call { op, ..moving::<T>(kind, root) }
}
