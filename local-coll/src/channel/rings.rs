//! Where a rank keeps the rings of the channels that it sends on, and how a receiver finds one.
//!
//! A rank's share starts with a table, which has a word for each ring: zero, or a hash of the
//! channel's name. A receiver marks the word while it uses the ring, and only a ring that is empty
//! and unmarked is taken back. So neither end waits for the other in order to connect.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{
            AtomicUsize,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

use super::{
    devices::Devices,
    lock,
    ring::{self, Ring},
};
use crate::{
    Error, Result, kernels,
    memory::Memory,
    transport::shm::{
        HostMember,
        control::{Bell, Liveness, Protocol, WAITER},
        heap::Mapping,
    },
};

const MAX_RINGS: usize = 16 << 10;

/// The table's first words count the rings that were opened, and the entries ever used.
const OPENED: usize = 0;
const ENTRIES: usize = 1;
const FIRST_ENTRY: usize = 16;
const TABLE_LEN: usize =
    ((FIRST_ENTRY + MAX_RINGS) * size_of::<usize>()).next_multiple_of(STRIDE_UNIT);

/// No page is larger.
const STRIDE_UNIT: usize = 64 << 10;
const STRIDE: usize = ring::LEN.next_multiple_of(STRIDE_UNIT);

const IN_USE: usize = 1;

/// Names a ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct RingId {
    sender: usize,
    number: usize,
}

impl RingId {
    fn bytes(self) -> Range<usize> {
        let start = TABLE_LEN + self.number * STRIDE;
        start..start + STRIDE
    }
}

/// One rank's access to all ranks' rings.
#[derive(Debug)]
pub(super) struct Rings {
    pub(super) member: Arc<HostMember>,
    /// The whole group's number for each of the host's ranks, where they differ.
    pub(super) ranks: Option<Vec<usize>>,
    pub(super) devices: Devices,
    pub(super) is_amd: bool,
    /// Each rank's share, once it has been needed.
    shares: Vec<OnceLock<Mapping>>,
    rings: usize,
    /// The entries that were taken back, and the first that was never used.
    free: Mutex<(Vec<usize>, usize)>,
    _liveness: Arc<Liveness>,
}

/// FNV-1a, made nonzero and unmarked.
fn hash(name: &[u8]) -> usize {
    let mix = |hash: usize, &byte| (hash ^ usize::from(byte)).wrapping_mul(0x100_0000_01b3);
    name.iter().fold(0xcbf2_9ce4_8422_2325, mix) << 2 | 2
}

impl Rings {
    pub(super) fn new(
        member: Arc<HostMember>,
        ranks: Option<Vec<usize>>,
        _liveness: Arc<Liveness>,
    ) -> Self {
        let room = usize::try_from(member.heap.rings_len()).unwrap_or(usize::MAX);
        Self {
            shares: (0..member.control.size()).map(|_| OnceLock::new()).collect(),
            rings: MAX_RINGS.min(room.saturating_sub(TABLE_LEN) / STRIDE),
            devices: Devices::new(member.settings.device_ipc),
            is_amd: kernels::is_amd(),
            free: Mutex::default(),
            member,
            ranks,
            _liveness,
        }
    }

    fn share(&self, rank: usize) -> Result<&Mapping> {
        if let Some(share) = self.shares[rank].get() {
            return Ok(share);
        }
        if self.rings == 0 {
            return Err(Error::Invalid("`ulimit -f` leaves no room for a channel".into()));
        }
        let share = self.member.heap.map_rings(rank, 0..TABLE_LEN + self.rings * STRIDE)?;
        Ok(self.shares[rank].get_or_init(|| share))
    }

    /// An id is only made once its share is mapped.
    #[inline]
    fn mapped(&self, ring_id: RingId) -> &Mapping {
        self.shares[ring_id.sender].get().expect("its share is mapped")
    }

    #[inline]
    pub(super) fn ring(&self, ring_id: RingId) -> Ring<'_> {
        Ring(self.mapped(ring_id).span().part(ring_id.bytes().start, ring::LEN))
    }

    /// The ring at another address, which can be registered with a device.
    pub(super) fn map_again(&self, ring_id: RingId) -> Result<Mapping> {
        self.member.heap.map_rings(ring_id.sender, ring_id.bytes())
    }

    fn word(&self, ring_id: RingId) -> &AtomicUsize {
        self.mapped(ring_id).span().atomic(FIRST_ENTRY + ring_id.number)
    }

    /// Makes a ring to send on.
    pub(super) fn open(&self, name: &[u8]) -> Result<RingId> {
        let (sender, limit) = (self.member.rank, self.rings);
        let (table, mut free) = (self.share(sender)?.span(), lock(&self.free));
        let number = free.0.pop().unwrap_or(free.1);
        if number == limit {
            return Err(Error::Invalid(format!(
                "a rank sends on at most {limit} keys at once; drop endpoints, or receive their messages"
            )));
        }
        free.1 = free.1.max(number + 1);
        let ring_id = RingId { sender, number };
        self.ring(ring_id).set_name(name);
        self.word(ring_id).store(hash(name), Release);
        table.atomic(ENTRIES).store(free.1, Release);
        table.atomic(OPENED).fetch_add(1, Release);
        Ok(ring_id)
    }

    pub(super) fn is_full(&self) -> bool {
        let free = lock(&self.free);
        free.0.is_empty() && free.1 == self.rings
    }

    /// Takes back a ring of this rank's, unless a receiver that is still there uses it.
    ///
    /// Its pages stay, since either end may have pinned them.
    pub(super) fn close(&self, ring_id: RingId, name: &[u8], receiver: usize) -> bool {
        if self.member.control.has_gone(receiver) {
            self.word(ring_id).store(0, Release);
        } else if self.word(ring_id).compare_exchange(hash(name), 0, AcqRel, Acquire).is_err() {
            return false;
        }
        self.ring(ring_id).clear();
        lock(&self.free).0.push(ring_id.number);
        true
    }

    /// Finds a ring to receive from. `seen` spares the search while none has been opened.
    pub(super) fn attach(
        &self,
        sender: usize,
        name: &[u8],
        seen: &mut usize,
    ) -> Result<Option<RingId>> {
        let table = self.share(sender)?.span();
        let opened = table.atomic(OPENED).load(Acquire);
        if std::mem::replace(seen, opened) == opened {
            return Ok(None);
        }
        let (hash, entries) = (hash(name), table.atomic(ENTRIES).load(Acquire).min(self.rings));
        Ok((0..entries).map(|number| RingId { sender, number }).find(|&ring_id| {
            let word = self.word(ring_id);
            word.load(Acquire) == hash
                && self.ring(ring_id).has_name(name)
                && word.compare_exchange(hash, hash | IN_USE, AcqRel, Acquire).is_ok()
        }))
    }

    pub(super) fn detach(&self, ring_id: RingId) {
        self.word(ring_id).fetch_and(!IN_USE, Release);
    }

    /// Wakes that rank's channels, if they sleep.
    #[inline]
    pub(super) fn notify(&self, rank: usize) {
        self.member.control.doorbell(rank).ring_if(WAITER);
    }

    /// The error for a peer that has gone.
    #[cold]
    pub(super) fn farewell(&self, rank: usize) -> Error {
        self.devices.drop_imports(self);
        if self.member.control.has_died(rank) { Error::Died { rank } } else { Error::Left { rank } }
    }
}
