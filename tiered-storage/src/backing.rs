//! The memory behind the device's budget.
//!
//! It is one range of addresses, mapped in pieces, so that it grows and shrinks at its end while
//! buffers stay where they are. On a device that can't join pieces it is one allocation.

use std::{collections::BTreeMap, ops::Range};

use device_backend::{ByteSize, Device, DeviceMemory, Reservation};

use crate::{DeviceError, Result, space::in_memory};

/// A piece is an eighth of what lies before it, up to this. It goes back only as a whole, and a few
/// large ones map faster than many small ones.
const LONGEST_PIECE: usize = 64 << 20;

pub(crate) enum Backing {
    Nothing,
    Whole(DeviceMemory),
    /// With the end of each mapped piece, by its start.
    Pieces(Reservation, BTreeMap<usize, usize>),
}

impl Backing {
    pub(crate) fn base(&self) -> u64 {
        match self {
            Self::Nothing => 0,
            Self::Whole(memory) => memory.ptr().addr(),
            Self::Pieces(addresses, _) => addresses.ptr().addr(),
        }
    }

    /// The length of the one allocation, if it is one.
    pub(crate) fn whole_len(&self) -> Option<u64> {
        if let Self::Whole(memory) = self { Some(memory.len() as u64) } else { None }
    }

    /// The bytes that the driver has given.
    pub(crate) fn len(&self) -> u64 {
        match self {
            Self::Pieces(addresses, _) => addresses.mapped() as u64,
            _ => self.whole_len().unwrap_or(0),
        }
    }

    /// Maps memory for the first `len` bytes. After a failure, a part of that may be mapped.
    pub(crate) fn cover(&mut self, device: &Device, len: u64) -> Result<()> {
        let len = in_memory(len);
        if matches!(self, Self::Nothing) && len > 0 {
            *self = match device.joins_pieces() {
                true => Self::Pieces(reserve(device, len)?, BTreeMap::new()),
                false => Self::Whole(device.alloc(len)?),
            };
        }
        match (self, device.page_size()) {
            (Self::Pieces(addresses, pieces), Some(page)) => map(addresses, pieces, page, len),
            (Self::Whole(memory), _) if memory.len() < len => {
                let reason = format!(
                    "the device budget of {} is one allocation, which can't grow while a buffer \
                     in it is leased or pinned",
                    ByteSize(memory.len() as u64)
                );
                Err(DeviceError::Unsupported { ability: "virtual memory", reason }.into())
            }
            _ => Ok(()),
        }
    }

    /// Gives back each piece that has no byte in the first `len`, nor in `others`, which is sorted.
    ///
    /// # Safety
    ///
    /// Nothing may touch any other byte until it has been [covered](Self::cover) again.
    pub(crate) unsafe fn keep_only(&mut self, len: u64, others: &[Range<u64>]) {
        match self {
            Self::Whole(_) if len == 0 && others.is_empty() => *self = Self::Nothing,
            Self::Pieces(addresses, pieces) => pieces.retain(|&start, &mut end| {
                let next = others.get(others.partition_point(|it| it.end <= start as u64));
                if (start as u64) < len || next.is_some_and(|it| it.start < end as u64) {
                    return true;
                }
                // SAFETY: the caller's promise.
                let unmapped = unsafe { addresses.unmap(start..end) };
                unmapped
                    .inspect_err(|error| tracing::warn!(%error, "couldn't free device memory"))
                    .is_err()
            }),
            _ => {}
        }
    }
}

/// Addresses for all of the device's memory, or as few as `len` where they are limited.
fn reserve(device: &Device, len: usize) -> Result<Reservation> {
    let total = device.memory_info().map_or(len, |it| in_memory(it.total));
    Ok(device.reserve(total).or_else(|_| device.reserve(len))?)
}

fn map(
    addresses: &Reservation,
    pieces: &mut BTreeMap<usize, usize>,
    page: usize,
    len: usize,
) -> Result<()> {
    let (device, before) = (addresses.device(), addresses.mapped());
    let free = || device.memory_info().ok().map(|it| it.free);
    let refusal = |free| {
        let kind = if device.is_host() { "host" } else { "device" };
        DeviceError::OutOfMemory { kind, asked: len.saturating_sub(before) as u64, free }
    };
    // What can't fit is refused before it has taken all that others could use.
    let missing = len.saturating_sub(before) as u64;
    if len > addresses.len() || (missing > 0 && free().is_some_and(|free| free < missing)) {
        return Err(refusal(free()).into());
    }
    let (mut at, end) = (0, len.next_multiple_of(page));
    while at < end {
        let next = pieces.range(at..).next().map(|(&start, &end)| start..end);
        if let Some(piece) = next.as_ref().filter(|it| it.start == at) {
            at = piece.end;
            continue;
        }
        let step = (at / 8).clamp(1, LONGEST_PIECE).next_multiple_of(page);
        let until = (at + step).min(next.map_or(end, |it| it.start.min(end)));
        addresses.map(at..until).map_err(|error| match error {
            DeviceError::OutOfMemory { .. } => {
                refusal(free().map(|it| it + (addresses.mapped() - before) as u64))
            }
            other => other,
        })?;
        pieces.insert(at, until);
        at = until;
    }
    Ok(())
}
