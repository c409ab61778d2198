//! Our side of `kv-pages`: pages of a server's own tensors go to the host, and back to other slots.

use std::mem;

use device_backend::DeviceMemory;
use tiered_storage::{Buffer, Tier};

use super::rig::{Budgets, Rig};
use crate::{
    Result,
    harness::{Settings, Side},
    pattern::Pattern,
};

const TENSORS: usize = 32;
/// The keys and the values in each tensor.
const PIECES: usize = 2 * TENSORS;
/// Sixteen tokens of 8 heads of 128 half floats.
pub(super) const PIECE_LEN: usize = 32 << 10;
pub(super) const PAGE_LEN: usize = PIECES * PIECE_LEN;

fn pages(settings: &Settings) -> usize {
    (settings.size / 2 / PAGE_LEN).min(128)
}

/// How many pieces go each way.
pub(super) fn pieces(settings: &Settings) -> usize {
    pages(settings) * PIECES
}

/// A page's place in the tensors.
type Slot = Vec<DeviceMemory>;

pub(super) struct KvPages {
    pages: Vec<Buffer>,
    full: Vec<Slot>,
    free: Vec<Slot>,
    rig: Rig,
    /// Of each piece in the full slots, in order.
    checksums: Vec<u32>,
}

impl KvPages {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let count = pages(settings);
        let budgets = Budgets { host: count * PAGE_LEN, ..Budgets::default() };
        let rig = Rig::with(settings, budgets, |builder| builder)?;
        let (pattern, mut slots) = (Pattern::new(), Vec::new());
        slots.resize_with(2 * count, || (Slot::new(), Vec::new()));
        for number in 0..TENSORS {
            let bytes = &pattern.piece(number)[..2 * slots.len() * PIECE_LEN];
            let mut tensor = settings.device.alloc(bytes.len())?;
            rig.stream.write(&mut tensor, bytes)?;
            let pieces = tensor.split(PIECE_LEN)?.into_iter().zip(bytes.chunks(PIECE_LEN));
            for (index, (piece, bytes)) in pieces.enumerate() {
                let (slot, checksums) = &mut slots[index % (2 * count)];
                slot.push(piece);
                checksums.push(crc32fast::hash(bytes));
            }
        }
        fastrand::shuffle(&mut slots);
        let (mut full, checksums): (Vec<_>, Vec<_>) = slots.into_iter().unzip();
        let (free, checksums) = (full.split_off(count), checksums[..count].concat());
        Ok(Self { pages: rig.buffers(count, PAGE_LEN)?, full, free, rig, checksums })
    }
}

impl Side for KvPages {
    fn round(&mut self) -> Result<f64> {
        let Self { pages, full, free, rig, .. } = self;
        for piece in free.iter().flatten() {
            // SAFETY: the piece is ours, and stays so until the wait below.
            unsafe { rig.stream.fill_raw(piece.ptr(), 0, piece.len()) }?;
        }
        rig.stream.synchronize()?;
        let routes = [(Tier::Device, Tier::Host), (Tier::Host, Tier::Device)];
        rig.time(&routes, pages.len() * PAGE_LEN, || {
            let left = rig.store.gather(&*pages, mem::take(full), &rig.stream).wait()?;
            *full = rig.store.scatter(&*pages, mem::replace(free, left), &rig.stream).wait()?;
            Ok(())
        })
    }

    fn verify(&mut self) -> Result {
        let mut found = self.rig.stream.device().pinned(PIECE_LEN)?;
        for (index, (piece, crc)) in self.full.iter().flatten().zip(&self.checksums).enumerate() {
            self.rig.stream.read(piece, &mut found)?;
            if crc32fast::hash(&found) != *crc {
                return Err(format!("page {} holds the wrong bytes", index / PIECES).into());
            }
        }
        Ok(())
    }
}
