//! A gather with no kernels of its own: the CPU waits for the indices, and reads the missing rows
//! from wherever the table lies.

use device_backend::{
    Address, DevicePtr, SpanCopy, Stream,
    rows::{Gather, Lru, Mishap, Mishaps, Miss, Plan, Slots, Source},
};

use super::parts::Parts;
use crate::Result;

/// So many bytes of rows pass through the host at a time, or else one row.
const WINDOW: usize = 16 << 20;

/// # Safety
///
/// As for [`Fetcher::gather`](device_backend::rows::Fetcher::gather).
pub(super) unsafe fn gather(
    parts: &Parts,
    lru: &mut Lru,
    slots: Slots,
    gather: &Gather,
    stream: &Stream,
    mishaps: &Mishaps,
) -> Result<()> {
    if gather.count == 0 {
        return Ok(());
    }
    let mut indices = vec![0; gather.count * gather.index_type.size()];
    let (to, from) = (Address::Host(indices.as_mut_ptr()), Address::Device(gather.indices));
    // SAFETY: the caller vouches for the indices, and the vector outlives the wait.
    unsafe { stream.copy_raw(to, from, indices.len()) }?;
    stream.synchronize()?;

    let plan =
        lru.plan(parts.shape, slots, &gather.index_type.parse(&indices), gather.skip_negative);
    let len = parts.shape.row_len();
    // SAFETY: the caller's promise.
    let done = unsafe {
        (plan.misses.chunks((WINDOW / len).max(1)))
            .try_for_each(|misses| fetch(parts, misses, gather.out, stream))
            .and_then(|()| spread(parts, &plan, slots, gather.out, stream))
    };
    done.inspect_err(|_| lru.forget())?;
    plan.bad_index.into_iter().for_each(|it| mishaps.note(Mishap::BadIndex(it)));
    parts.tally.count(plan.hits, plan.misses.len(), plan.misses.len() * len);
    Ok(())
}

/// Brings rows to their places in the output.
///
/// # Safety
///
/// As for [`gather`].
unsafe fn fetch(parts: &Parts, misses: &[Miss], out: DevicePtr, stream: &Stream) -> Result<()> {
    let len = parts.shape.row_len();
    let mut rows = vec![0; misses.len() * len];
    parts.table.read_rows_into(&Vec::from_iter(misses.iter().map(|it| it.row * len)), &mut rows)?;
    let mut from = rows.as_mut_ptr();
    let queued = misses.chunk_by(|a, b| a.position + 1 == b.position).try_for_each(|run| {
        let (to, len) = (Address::Device(out.add(run[0].position * len)), run.len() * len);
        let source = Address::Host(from);
        from = from.wrapping_add(len);
        // SAFETY: the caller vouches for the output, and the vector outlives the wait.
        unsafe { stream.copy_raw(to, source, len) }
    });
    Ok(stream.synchronize().and(queued)?)
}

/// Fills the misses' slots, and the other rows of the output.
///
/// # Safety
///
/// As for [`gather`].
unsafe fn spread(
    parts: &Parts,
    plan: &Plan,
    slots: Slots,
    out: DevicePtr,
    stream: &Stream,
) -> Result<()> {
    let len = parts.shape.row_len();
    let (row, slot) = (|position| out.add(position * len), |it| slots.at(it, parts.shape));
    let span = |dst, src| SpanCopy { dst: Address::Device(dst), src: Address::Device(src), len };
    let kept = plan.misses.iter().filter_map(|it| Some(span(slot(it.slot?), row(it.position))));
    let mut spans: Vec<_> = kept.collect();
    for &(position, source) in &plan.copies {
        match source {
            Source::Slot(it) => spans.push(span(row(position), slot(it))),
            Source::Position(it) => spans.push(span(row(position), row(it))),
            // SAFETY: the caller vouches for the output.
            Source::Zeros => unsafe { stream.fill_raw(row(position), 0, len) }?,
        }
    }
    // SAFETY: the caller vouches for the memory. A plan writes to nothing that it reads.
    Ok(unsafe { stream.copy_spans_raw(&spans) }?)
}
