//! The ceiling of a disk: io_uring with direct I/O, at the best of several depths and block sizes.

use std::{
    fs::{File, OpenOptions},
    io,
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::Path,
};

use io_uring::{IoUring, opcode, squeue, types::Fd};

use super::huge_pages::HugePages;
use crate::{
    Result,
    harness::{Side, gb_per_second},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// How much is in flight: `depth` blocks of `block` bytes.
#[derive(Clone, Copy)]
struct Shape {
    block: usize,
    depth: usize,
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SHAPES: [Shape; 8] = [
    Shape { block: MIB, depth: 32 },
    Shape { block: 256 * KIB, depth: 16 },
    Shape { block: 256 * KIB, depth: 128 },
    Shape { block: MIB, depth: 8 },
    Shape { block: MIB, depth: 128 },
    Shape { block: 4 * MIB, depth: 4 },
    Shape { block: 4 * MIB, depth: 16 },
    Shape { block: 16 * MIB, depth: 8 },
];
/// The most that any shape has in flight, in bytes and in blocks.
const MEMORY: usize = 128 * MIB;
const ENTRIES: u32 = 128;

/// Passes over one whole file, through buffers that are used again and again.
pub(crate) struct DirectIo {
    ring: IoUring,
    memory: HugePages,
    /// False where the limit on locked memory forbids it.
    is_registered: bool,
    direct: File,
    /// The same file through the page cache, to verify with.
    buffered: File,
    len: usize,
    access: Access,
    /// Whether a round ends only once its writes are durable.
    syncs: bool,
    shape: Shape,
    /// The part of the file that each slot of `memory` was last used for.
    slots: Vec<Range<usize>>,
}

impl DirectIo {
    /// Reads `file`, which has been synced.
    pub(crate) fn reading(file: &File, quick: bool) -> Result<Self> {
        Self::new(file, Access::Read)?.at_its_best(quick)
    }

    /// Reads or overwrites a nameless file in `dir`, whose blocks are all allocated and written.
    pub(crate) fn scratch(dir: &Path, len: usize, access: Access, quick: bool) -> Result<Self> {
        let file = tempfile::tempfile_in(dir)
            .map_err(|error| format!("can't create a file in {}: {error}", dir.display()))?;
        file.set_len(len as u64)?;
        // SAFETY: a plain call on an open file. If it fails, the writes below allocate or fail.
        unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, len.try_into()?) };
        let mut this = Self::new(&file, Access::Write)?;
        this.pass(0..len)?;
        file.sync_all()?;
        // Otherwise a read that did nothing would find its bytes already in place.
        fastrand::Rng::new().fill(&mut this.memory);
        Self { access, ..this }.at_its_best(quick)
    }

    pub(crate) fn durable(self) -> Self {
        Self { syncs: true, ..self }
    }

    pub(crate) fn name(&self) -> String {
        let Shape { block, depth } = self.shape;
        let access = if self.access == Access::Read { "reads" } else { "overwrites" };
        let then = if self.syncs { ", then fsync" } else { "" };
        format!("io_uring direct {access}, {depth} x {} KiB{then}", block / KIB)
    }

    fn new(file: &File, access: Access) -> Result<Self> {
        let direct = OpenOptions::new()
            .read(true)
            .write(access == Access::Write)
            .custom_flags(libc::O_DIRECT)
            .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
            .map_err(|error| format!("the peer needs direct I/O: {error}"))?;
        // The first form spares interrupts, and needs Linux 6.1.
        let ring = (IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(ENTRIES))
            .or_else(|_| IoUring::new(ENTRIES))
            .map_err(|error| format!("the peer needs io_uring: {error}"))?;
        let mut memory = HugePages::new(MEMORY)?;
        fastrand::Rng::new().fill(&mut memory);
        let whole = libc::iovec { iov_base: memory.as_mut_ptr().cast(), iov_len: MEMORY };
        // SAFETY: the memory outlives the ring, whose field is dropped first.
        let is_registered = unsafe { ring.submitter().register_buffers(&[whole]) }.is_ok();
        let (buffered, len) = (file.try_clone()?, file.metadata()?.len().try_into()?);
        let (shape, slots) = (SHAPES[0], Vec::new());
        Ok(Self {
            ring,
            memory,
            is_registered,
            direct,
            buffered,
            len,
            access,
            syncs: false,
            shape,
            slots,
        })
    }

    /// Tries each shape on its own part of the file, then the first three again, since one short
    /// trial can be lucky.
    fn at_its_best(mut self, quick: bool) -> Result<Self> {
        drop_from_cache(&self.buffered)?;
        let trial = self.len.min(if quick { 256 * MIB } else { 512 * MIB });
        let mut starts = (0..self.len / trial).map(|part| part * trial).cycle();
        let mut ranking = SHAPES.map(|shape| (0.0, shape));
        for contenders in [SHAPES.len(), 3] {
            for ((score, shape), start) in ranking[..contenders].iter_mut().zip(&mut starts) {
                self.shape = *shape;
                *score += gb_per_second(trial, || self.pass(start..start + trial))?;
            }
            ranking.sort_by(|a, b| f64::total_cmp(&b.0, &a.0));
        }
        Ok(Self { shape: ranking[0].1, ..self })
    }

    /// Moves `range`, keeping the queue full. Even after a failure it waits for all that it started.
    fn pass(&mut self, range: Range<usize>) -> Result {
        let Shape { block, depth } = self.shape;
        let mut blocks = range.clone().step_by(block).map(|at| at..range.end.min(at + block));
        let mut free: Vec<_> = (0..depth).collect();
        let mut failure = None;
        self.slots = vec![0..0; depth];
        loop {
            while failure.is_none()
                && let Some(&slot) = free.last()
                && let Some(part) = blocks.next()
            {
                free.pop();
                self.slots[slot] = part;
                let entry = self.entry(slot)?;
                // SAFETY: the slot lies in `memory`, and is not used again until this completes.
                unsafe { self.ring.submission().push(&entry) }?;
            }
            if free.len() == depth {
                return failure.map_or(Ok(()), |failure: String| Err(failure.into()));
            }
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return Err(error.into());
                }
                _ => {}
            }
            for completion in self.ring.completion() {
                let slot = usize::try_from(completion.user_data())?;
                let part = &self.slots[slot];
                let cause = match usize::try_from(completion.result()) {
                    Ok(moved) if moved == part.len() => None,
                    Ok(moved) => Some(format!("only {moved} bytes moved")),
                    Err(_) => Some(io::Error::from_raw_os_error(-completion.result()).to_string()),
                };
                failure = failure.or(cause.map(|cause| format!("direct I/O at {part:?}: {cause}")));
                free.push(slot);
            }
        }
    }

    /// Always asks for a whole block, since the file's end needn't be aligned.
    fn entry(&mut self, slot: usize) -> Result<squeue::Entry> {
        let (file, at) = (Fd(self.direct.as_raw_fd()), self.slots[slot].start as u64);
        let len = u32::try_from(self.shape.block)?;
        let ptr = self.memory[slot * self.shape.block..][..self.shape.block].as_mut_ptr();
        let entry = match (self.access, self.is_registered) {
            (Access::Read, true) => opcode::ReadFixed::new(file, ptr, len, 0).offset(at).build(),
            (Access::Read, false) => opcode::Read::new(file, ptr, len).offset(at).build(),
            (Access::Write, true) => opcode::WriteFixed::new(file, ptr, len, 0).offset(at).build(),
            (Access::Write, false) => opcode::Write::new(file, ptr, len).offset(at).build(),
        };
        Ok(entry.user_data(slot as u64))
    }
}

impl Side for DirectIo {
    fn round(&mut self) -> Result<f64> {
        drop_from_cache(&self.buffered)?;
        gb_per_second(self.len, || {
            self.pass(0..self.len)?;
            if self.syncs { Ok(self.direct.sync_all()?) } else { Ok(()) }
        })
    }

    /// Every block's length was checked as it completed. This compares those still in memory.
    fn verify(&mut self) -> Result {
        for (part, held) in self.slots.iter().zip(self.memory.chunks(self.shape.block)) {
            let mut on_disk = vec![0; part.len()];
            self.buffered.read_exact_at(&mut on_disk, part.start as u64)?;
            if !held.starts_with(&on_disk) {
                return Err(format!("the file differs from memory at {part:?}").into());
            }
        }
        Ok(())
    }
}

/// Makes a synced file cold.
pub(crate) fn drop_from_cache(file: &File) -> Result {
    // SAFETY: a plain call on an open file.
    match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
        0 => Ok(()),
        code => {
            Err(format!("can't drop the page cache: {}", io::Error::from_raw_os_error(code)).into())
        }
    }
}
