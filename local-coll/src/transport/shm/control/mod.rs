//! The memory that a group's ranks signal and stage through, and its layout.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | The magic number with the version, and the group's size |
//! | 128 | The bell and the verdict |
//! | 256 | A [`RankRecord`] for each rank |
//! | next | Two [`Line`]s for each rank |
//! | next page | Each rank's [staging](AreaLayout), for calls on one thread |

mod area;
mod futex;
mod liveness;
mod numa;
mod patience;
mod protocol;

/// The atomics that `protocol.rs` uses. Its model check substitutes loom's.
mod sync {
    pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};
}

use std::{
    cell::UnsafeCell,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{
        AtomicU32, AtomicU64, AtomicUsize,
        Ordering::{Acquire, Relaxed},
    },
    time::Duration,
};

pub(crate) use area::AreaLayout;
pub(crate) use futex::Doorbell;
pub(crate) use liveness::Liveness;
pub(crate) use patience::Patience;
pub(crate) use protocol::{Bell, Cause, Pace, Pause, Peers, Protocol, Stop, WAITER};
use shm_core::Segment;

use crate::{
    Error, Result,
    memory::{Memory, span::Target},
    threads::SharedCores,
};

/// `mlcoll`, then the version of this layout and of everything that is written in it.
const MAGIC: u64 = u64::from_le_bytes(*b"mlcoll\x02\0");

/// The bytes of data that fit in a flag line.
pub(crate) const PAYLOAD: usize = 112;

/// The bytes that a rank can stage in one step, in a slot or over all its mailboxes. What a step
/// reads and writes should fit in a core's second-level cache.
const SLOT: usize = 256 << 10;

const PAGE: usize = 4096;

/// Processors fetch cache lines in pairs, so data that different ranks write is kept this far apart.
const LINE_PAIR: usize = 128;

#[repr(C)]
struct Header {
    magic: AtomicU64,
    size: AtomicUsize,
    _apart: [AtomicU64; 14],
    bell: AtomicU32,
    verdict: AtomicU64,
    /// Zero, or one more than the rank that aborted. Only an abort ends the channels; other verdicts
    /// don't.
    aborter: AtomicUsize,
}

const RECORDS: usize = 2 * LINE_PAIR;

/// The information that a rank publishes about itself.
#[repr(C)]
pub(crate) struct RankRecord {
    life: AtomicU32,
    /// The futex word on which the rank's channels sleep.
    doorbell: AtomicU32,
    pub(crate) pid: AtomicU32,
    /// The inode of its PID namespace.
    pub(crate) namespace: AtomicU64,
    /// The address of a token in its private memory, made from the group's id, for testing single-copy reads.
    pub(crate) token: AtomicUsize,
    /// The rank's timeout in microseconds, if it expired.
    pub(crate) waited_us: AtomicU64,
    pub(crate) cores: SharedCores,
}

/// The flag line in which a rank announces a step. Its second cache line moves between cores only if the
/// payload extends into it.
#[repr(C, align(128))]
struct Line {
    head: AtomicU64,
    detail: AtomicU64,
    payload: UnsafeCell<[u8; PAYLOAD]>,
}

/// One rank's view of the control memory.
#[derive(Debug, Clone)]
pub(crate) struct Control {
    segment: Segment,
    start: *mut u8,
    rank: usize,
    size: usize,
    layout: Layout,
}

// SAFETY: the pointer is the segment's, whose memory is only used through atomics and spans.
unsafe impl Send for Control {}
// SAFETY: as above.
unsafe impl Sync for Control {}

/// Offsets and lengths in bytes.
#[derive(Debug, Clone, Copy)]
struct Layout {
    lines: usize,
    areas: usize,
    area: AreaLayout,
    len: usize,
}

impl Layout {
    fn new(size: usize) -> Self {
        let lines = (RECORDS + size * size_of::<RankRecord>()).next_multiple_of(LINE_PAIR);
        let areas = (lines + 2 * size * size_of::<Line>()).next_multiple_of(PAGE);
        let area = AreaLayout::new(size, SLOT);
        Self { lines, areas, area, len: areas + size * area.len }
    }
}

impl Control {
    pub(crate) fn create(rank: usize, size: usize) -> Result<Self> {
        let builder = Segment::builder(Layout::new(size).len).anonymous().huge_pages(size > 1);
        let control = Self::over(builder.create()?, rank, size)?;
        control.header().magic.store(MAGIC, Relaxed);
        control.header().size.store(size, Relaxed);
        Ok(control)
    }

    pub(crate) fn open(fd: OwnedFd, rank: usize, size: usize) -> Result<Self> {
        let control = Self::over(Segment::from_fd(fd)?, rank, size)?;
        let found = (control.header().magic.load(Relaxed), control.header().size.load(Relaxed));
        if found != (MAGIC, size) {
            return Err(Error::Corrupt {
                reason: format!(
                    "the group's memory starts with {found:x?}, and not with {:x?}",
                    (MAGIC, size)
                ),
            });
        }
        Ok(control)
    }

    fn over(segment: Segment, rank: usize, size: usize) -> Result<Self> {
        let layout @ Layout { len, .. } = Layout::new(size);
        if segment.len() != len {
            let found = segment.len();
            return Err(Error::Corrupt {
                reason: format!("the group's memory has {found} bytes, not {len}"),
            });
        }
        Ok(Self { start: segment.host_ptr(), segment, rank, size, layout })
    }

    /// A random number that no other group has.
    pub(crate) fn id(&self) -> u128 {
        self.segment.id()
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.segment.is_inherited()
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: it is mapped and aligned, and all atomics.
        unsafe { &*self.start.cast() }
    }

    #[inline]
    pub(crate) fn record(&self, rank: usize) -> &RankRecord {
        assert!(rank < self.size);
        // SAFETY: as for the header.
        unsafe { &*self.start.add(RECORDS).cast::<RankRecord>().add(rank) }
    }

    #[inline]
    fn line(&self, number: usize) -> &Line {
        assert!(number < 2 * self.size);
        // SAFETY: it is mapped and aligned, and all atomics and cells.
        unsafe { &*self.start.add(self.layout.lines).cast::<Line>().add(number) }
    }

    /// The part of a call's fingerprint that doesn't fit in the tag.
    #[inline]
    pub(crate) fn detail(&self, step: u32, rank: usize) -> &AtomicU64 {
        &self.line(self.line_of(step, rank)).detail
    }

    #[inline]
    pub(crate) fn payload(&self, step: u32, rank: usize) -> Target<'_> {
        let payload = self.line(self.line_of(step, rank)).payload.get();
        // SAFETY: it is mapped while the control memory lives.
        unsafe { Target::from_raw(payload.cast(), PAYLOAD) }
    }

    #[inline(always)]
    pub(crate) fn staging(&self) -> AreaLayout {
        self.layout.area
    }

    #[inline(always)]
    pub(crate) fn area(&self, rank: usize) -> Target<'_> {
        let Layout { areas, area, .. } = self.layout;
        self.whole().part(areas + rank * area.len, area.len)
    }

    /// Moves this rank's staging to its NUMA node. No rank may have staged anything yet.
    pub(crate) fn bring_staging_near(&self) {
        numa::bring_near(self.area(self.rank));
    }

    #[inline]
    fn whole(&self) -> Target<'_> {
        // SAFETY: it is mapped while the control memory lives, and callers use only parts that no reference
        // covers.
        unsafe { Target::from_raw(self.start, self.layout.len) }
    }

    #[inline]
    pub(crate) fn doorbell(&self, rank: usize) -> Doorbell<'_> {
        Doorbell(&self.record(rank).doorbell)
    }

    /// Wakes every thread that sleeps in a collective or on a channel.
    pub(crate) fn alarm(&self) {
        self.ring();
        (0..self.size).for_each(|rank| self.doorbell(rank).ring_if(WAITER));
    }

    /// Fails every channel, and the collectives from that step on.
    pub(crate) fn abort(&self, step: u32) {
        self.header().aborter.store(self.rank + 1, Relaxed);
        self.publish(step, Cause::Aborted(byte(self.rank)));
        self.alarm();
    }

    #[inline]
    pub(crate) fn aborter(&self) -> Option<usize> {
        self.header().aborter.load(Relaxed).checked_sub(1)
    }

    #[inline]
    pub(crate) fn has_gone(&self, rank: usize) -> bool {
        matches!(self.life(rank).load(Acquire), protocol::DIED | protocol::LEFT)
    }

    pub(crate) fn has_come(&self, rank: usize) -> bool {
        self.life(rank).load(Acquire) != 0
    }

    pub(crate) fn is_alive(&self, rank: usize) -> bool {
        !matches!(self.life(rank).load(Acquire), 0 | protocol::DIED | protocol::LEFT)
    }

    pub(crate) fn has_died(&self, rank: usize) -> bool {
        self.life(rank).load(Acquire) == protocol::DIED
    }
}

/// Converts a rank to the byte that a [`Cause`] stores.
pub(crate) fn byte(rank: usize) -> u8 {
    u8::try_from(rank).unwrap_or(u8::MAX)
}

impl Protocol for Control {
    #[inline]
    fn size(&self) -> usize {
        self.size
    }

    #[inline]
    fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    fn head(&self, line: usize) -> &AtomicU64 {
        &self.line(line).head
    }

    #[inline]
    fn life(&self, rank: usize) -> &AtomicU32 {
        &self.record(rank).life
    }

    #[inline]
    fn verdict(&self) -> &AtomicU64 {
        &self.header().verdict
    }
}

impl Bell for Control {
    #[inline]
    fn bell(&self) -> &AtomicU32 {
        &self.header().bell
    }

    fn sleep(&self, bell: u32, limit: Duration) {
        Doorbell(self.bell()).sleep(bell, limit);
    }

    fn wake(&self) {
        Doorbell(self.bell()).wake();
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.segment.as_fd()
    }
}
