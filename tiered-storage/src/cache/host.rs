//! The pages in host memory, which is a store's.
//!
//! A page here is valid until it has been written, and from then on while the index has its stamp. So
//! what another process replaces or removes is never served from here.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    mem,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use super::{
    deadline::Deadline,
    key::Hash,
    line::{Line, Taker},
    policy::{self, Rank, Use},
    record::{BLOCK, blocks_for},
};
use crate::{
    Error, Result, Store, Tier, copy::BufferCopy, lock, scheduler::Via, space::in_memory,
    state::Goal, transfer::hold::HostHold,
};

/// Pages that the budget has no room for at all may take this much on their way to or from disk.
pub(super) const PASSING: u64 = 32 << 20;
/// The most that the coded forms of pages on their way to disk take.
const CODED: u64 = 160 << 20;
/// Until the host has this much, it keeps a page from the first time that it is read from disk.
const EAGER: u64 = 256 << 20;
/// How many pages that were read from disk and not kept are remembered, at least.
const REMEMBERED: usize = 64 << 10;

/// Memory for one page, or for its coded form. It holds whatever was there before.
pub(super) struct Room {
    pub(super) copy: BufferCopy,
    // Dropped in this order, so that the store has the memory back before it is counted as free.
    _hold: HostHold,
    charge: Charge,
}

struct Charge(u64, Arc<AtomicU64>);

impl Drop for Charge {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, SeqCst);
    }
}

/// Nothing writes to its room any more.
pub(super) struct HostPage {
    pub(super) hash: Hash,
    pub(super) stamp: u64,
    pub(super) label: Arc<[u8]>,
    pub(super) room: Room,
}

struct Entry {
    page: Arc<HostPage>,
    used: Use,
    is_written: bool,
}

#[derive(Default)]
struct State {
    pages: HashMap<Hash, Entry>,
    /// The written pages by age: the new ones, and the reused ones.
    order: [BTreeSet<(Rank, Hash)>; 2],
    /// The memory of each of these.
    bytes: [u64; 2],
    /// The memory of the other pages.
    unwritten: u64,
    /// Pages that were read from disk and not kept: lately, and before that.
    passed: [HashSet<Hash>; 2],
    peak: u64,
    line: Line,
}

pub(super) struct Host {
    store: Store,
    budget: u64,
    used: Arc<AtomicU64>,
    state: Mutex<State>,
    changed: Condvar,
}

pub(super) fn charge(len: usize) -> u64 {
    blocks_for(len).saturating_mul(BLOCK)
}

impl Host {
    pub(super) fn new(store: &Store, budget: u64) -> Self {
        let (used, state, changed) = Default::default();
        Self { store: store.clone(), budget, used, state, changed }
    }

    /// The bytes in use, and their peak.
    pub(super) fn usage(&self) -> (u64, u64) {
        (self.used.load(SeqCst), lock(&self.state).peak)
    }

    /// How much a call asks for at once.
    pub(super) fn batch(&self) -> u64 {
        (if self.budget < BLOCK { PASSING } else { self.budget } / 4).min(8 << 20)
    }

    pub(super) fn check_len(&self, len: usize) -> Result<()> {
        if charge(len) <= self.budget.max(PASSING) {
            return Ok(());
        }
        let (what, asked, budget) = ("a page".into(), len as u64, self.budget);
        Err(Error::TooLarge { what, tier: Tier::Host, asked, budget, setting: "host_budget" })
    }

    /// Rooms of these lengths, which must be a batch or a single page. With no deadline, it gives `None`
    /// rather than wait. A caller that gives one must have no room of its own in use.
    pub(super) fn take(
        &self,
        taker: Taker,
        lens: &[usize],
        wait: Option<Deadline>,
    ) -> Result<Option<Vec<Room>>> {
        let mut ticket = None;
        let rooms = self.take_in_turn(taker, lens, wait, &mut ticket);
        ticket.into_iter().for_each(|it| lock(&self.state).line.leave(it));
        rooms
    }

    fn take_in_turn(
        &self,
        taker: Taker,
        lens: &[usize],
        wait: Option<Deadline>,
        ticket: &mut Option<u64>,
    ) -> Result<Option<Vec<Room>>> {
        let asked: u64 = lens.iter().map(|&len| charge(len)).sum();
        let limit = if asked <= self.budget { self.budget } else { self.budget.max(PASSING) };
        let mut state = lock(&self.state);
        loop {
            let is_its_turn = !state.line.must_yield(taker, *ticket, Instant::now())
                && self.leaves_room_to_code(&state, taker, asked, limit);
            let used = self.used.load(SeqCst);
            if is_its_turn && used + asked <= limit {
                self.used.fetch_add(asked, SeqCst);
                state.peak = state.peak.max(used + asked);
                drop(state);
                match self.allocate(lens) {
                    // The store's free memory lies in too many pieces.
                    Err(Error::NoRoom { .. } | Error::NoSpillDir { .. }) => {}
                    rooms => return rooms.map(Some),
                }
                state = lock(&self.state);
            }
            if is_its_turn && self.evict(&mut state) {
                continue;
            }
            let Some(deadline) = wait else { return Ok(None) };
            deadline.check("room on the host, which pages on their way to disk take up")?;
            state.line.wait(ticket, is_its_turn, Instant::now());
            // A room's last holder may be the disk's thread, which tells nobody.
            let woken = self.changed.wait_timeout(state, Duration::from_millis(1));
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Whether the writer would still find room for the coded forms, beside the reused pages that stay.
    fn leaves_room_to_code(&self, state: &State, taker: Taker, asked: u64, limit: u64) -> bool {
        let Taker::Put { copying: Some(copying) } = taker else { return true };
        let (ahead, free) =
            (state.unwritten + copying, limit - state.bytes[1].min(self.budget / 2));
        ahead == 0 || ahead + asked <= free - CODED.min(free / 2)
    }

    /// They have been counted as used.
    fn allocate(&self, lens: &[usize]) -> Result<Vec<Room>> {
        let charges: Vec<_> =
            lens.iter().map(|&it| Charge(charge(it), self.used.clone())).collect();
        let buffer = |it: &Charge| self.store.buffer(in_memory(it.0));
        let buffers = charges.iter().map(buffer).collect::<Result<Vec<_>>>()?;
        let (goal, via) = (Goal::Fill(Tier::Host), Some(Via::Nothing));
        self.store.runtime().submit(goal, &buffers, via, |_, _| Ok(())).wait()?;
        let holds: Vec<_> = buffers.into_iter().map(|it| it.hold_on_host()).collect();
        let holds = holds.into_iter().map(|it| it.wait()).collect::<Result<Vec<_>>>()?;
        let room = |((hold, charge), &len): ((HostHold, _), _)| Room {
            copy: hold.copy().part(0..len),
            _hold: hold,
            charge,
        };
        Ok(holds.into_iter().zip(charges).zip(lens).map(room).collect())
    }

    /// Drops the least useful page that nothing uses, unless it is better to wait for others.
    fn evict(&self, state: &mut State) -> bool {
        let is_idle = |it: &&(Rank, Hash)| Arc::strong_count(&state.pages[&it.1].page) == 1;
        let [new, reused] = [0, 1].map(|kind| state.order[kind].iter().find(is_idle).copied());
        let (ranks, held) = ([new, reused].map(|it| it.map(|it| it.0)), state.bytes[1]);
        let has_only_reused = self.used.load(SeqCst) == held;
        let takes_reused = policy::takes_reused(ranks[0], ranks[1], held, self.budget);
        let victim = if takes_reused || has_only_reused { reused } else { new };
        victim.and_then(|(_, hash)| state.remove(&hash)).is_some()
    }

    /// Keeps to a budget that pages in passing have exceeded, and wakes those who wait for room.
    pub(super) fn settle(&self) {
        let mut state = lock(&self.state);
        while state.bytes[0] + state.bytes[1] > self.budget {
            let oldest = state.order.iter().find_map(|it| it.first().copied());
            state.remove(&oldest.expect("the bytes are those of pages").1);
        }
        self.changed.notify_all();
    }

    /// The page of each key, and whether it has been written.
    pub(super) fn find(&self, hashes: &[Hash]) -> Vec<Option<(Arc<HostPage>, bool)>> {
        let state = lock(&self.state);
        let find = |hash| state.pages.get(hash).map(|it| (it.page.clone(), it.is_written));
        hashes.iter().map(find).collect()
    }

    /// Adds pages that are yet to be written. No other call adds any until `queue` has returned.
    pub(super) fn add(&self, pages: Vec<(Arc<HostPage>, Use)>, queue: impl FnOnce()) {
        let mut state = lock(&self.state);
        for (page, used) in pages {
            let used = state.remove(&page.hash).map_or(used, |old| used.and(old.used));
            state.insert(Entry { page, used, is_written: false });
        }
        queue();
    }

    /// Keeps a page that was read from disk if there is room to spare, or it was read before.
    pub(super) fn offer(&self, page: &Arc<HostPage>, used: Use) {
        let mut state = lock(&self.state);
        let was_read = state.passed.iter_mut().any(|it| it.remove(&page.hash));
        if !was_read && self.used.load(SeqCst) > EAGER.min(self.budget / 2) {
            if state.passed[0].len() >= REMEMBERED {
                state.passed[1] = mem::take(&mut state.passed[0]);
            }
            state.passed[0].insert(page.hash);
        } else if !state.pages.contains_key(&page.hash) {
            state.insert(Entry { page: page.clone(), used, is_written: true });
        }
    }

    pub(super) fn touch(&self, uses: &[(Hash, Use)]) {
        let mut state = lock(&self.state);
        for (hash, used) in uses {
            if let Some(entry) = state.remove(hash) {
                state.insert(Entry { used: entry.used.and(*used), ..entry });
            }
        }
    }

    /// How the key of a page that is yet to be written has been used since it was put.
    pub(super) fn use_of(&self, hash: &Hash) -> Option<Use> {
        lock(&self.state).pages.get(hash).map(|it| it.used)
    }

    /// The index has the page now, or never will.
    pub(super) fn written(&self, page: &Arc<HostPage>, is_on_disk: bool) {
        let mut state = lock(&self.state);
        if let Some(entry) = state.remove_if_current(page).filter(|_| is_on_disk) {
            state.insert(Entry { is_written: true, ..entry });
        }
    }

    /// Frees the memory of written pages that the index may no longer have.
    pub(super) fn forget(&self, hashes: Option<&[Hash]>) {
        let mut state = lock(&self.state);
        for hash in hashes.map_or_else(|| state.pages.keys().copied().collect(), <[_]>::to_vec) {
            if state.pages.get(&hash).is_some_and(|it| it.is_written) {
                state.remove(&hash);
            }
        }
    }
}

impl State {
    fn insert(&mut self, entry: Entry) {
        if entry.is_written {
            let kind = usize::from(entry.used.is_reused);
            self.order[kind].insert((entry.used.rank, entry.page.hash));
            self.bytes[kind] += entry.page.room.charge.0;
        } else {
            self.unwritten += entry.page.room.charge.0;
        }
        self.pages.insert(entry.page.hash, entry);
    }

    fn remove(&mut self, hash: &Hash) -> Option<Entry> {
        let entry = self.pages.remove(hash)?;
        if entry.is_written {
            let kind = usize::from(entry.used.is_reused);
            self.order[kind].remove(&(entry.used.rank, *hash));
            self.bytes[kind] -= entry.page.room.charge.0;
        } else {
            self.unwritten -= entry.page.room.charge.0;
        }
        Some(entry)
    }

    fn remove_if_current(&mut self, page: &Arc<HostPage>) -> Option<Entry> {
        Arc::ptr_eq(&self.pages.get(&page.hash)?.page, page).then(|| self.remove(&page.hash))?
    }
}

/// Cuts `items` into runs that take at most `most` bytes on the host, or are one page.
pub(super) fn batches<T>(items: Vec<T>, most: u64, len: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), 0);
    for item in items {
        bytes += charge(len(&item));
        match batches.last_mut() {
            Some(last) if bytes <= most => last.push(item),
            _ => {
                bytes = charge(len(&item));
                batches.push(vec![item]);
            }
        }
    }
    batches
}
