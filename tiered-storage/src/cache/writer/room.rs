//! Finding blocks for pages: free ones, then new ones, then those of the least useful pages.

use rusqlite::Connection;

use crate::cache::{
    directory::{Files, Locks},
    index::{
        self, Fault, MOST_ROWS, Outcome, pages, repair,
        space::{self, Claim, Extents},
    },
    key::Hash,
    policy::{self, Rank},
    record::{BLOCK, Extent},
};

/// A file grows by at least this many blocks, and then it is the next disk's turn.
const STEP: u64 = (8 << 20) / BLOCK;
/// About the most that a page's row takes in the index.
pub(super) const ROW: u64 = 512;

/// One transaction's search for room.
pub(super) struct Search<'a> {
    db: &'a Connection,
    files: &'a Files,
    locks: &'a Locks,
    sizes: Vec<u64>,
    can_grow: bool,
    /// For new pages and reused ones, the rank before which all are held.
    from: [Rank; 2],
    pub(super) evicted: Vec<Hash>,
}

pub(super) enum Answer {
    Room(Extents),
    /// Every page is held, or more useful.
    NoRoom,
    /// This transaction has changed as much as one may.
    Later,
}

impl<'a> Search<'a> {
    /// Frees what dead processes had claimed, and our own claims but for `ours`.
    pub(super) fn new(
        db: &'a Connection,
        files: &'a Files,
        locks: &'a Locks,
        ours: &[i64],
    ) -> Outcome<Self> {
        for Claim { id, owner } in space::claims(db)? {
            if !if owner == locks.owner { ours.contains(&id) } else { locks.is_alive(owner)? } {
                space::release(db, id)?;
            }
        }
        if space::take_lost(db)? {
            repair::recount(db)?;
        }
        let (sizes, from) = (space::sizes(db)?, [Rank::MIN; 2]);
        Ok(Self { db, files, locks, sizes, can_grow: true, from, evicted: Vec::new() })
    }

    /// Evicts until the index has room for more rows. Small pages fill it before the disks.
    pub(super) fn make_rows(&mut self, count: usize) -> Outcome<()> {
        let most = self.files.index.shares.index / 4 * 3;
        for _ in 0..(4 * count).min(MOST_ROWS / 2) {
            if index::size(self.db)?.1 + count as u64 * ROW <= most || !self.evict(Rank::MAX)? {
                break;
            }
        }
        Ok(())
    }

    /// Room for a new page of this rank.
    pub(super) fn take(&mut self, blocks: u64, rank: Rank) -> Outcome<Answer> {
        loop {
            let found = match space::take_whole(self.db, blocks)? {
                None if self.grow(blocks)? => continue,
                None => space::take_pieces(self.db, blocks)?,
                found => found,
            };
            match found {
                Some(found) if found.iter().all(|it| it.is_within(&self.sizes)) => {
                    return Ok(Answer::Room(found));
                }
                Some(_) => return Err(Fault::damaged("a free extent lies outside the files")),
                None if self.evicted.len() >= MOST_ROWS => return Ok(Answer::Later),
                None if !self.evict(rank)? => return Ok(Answer::NoRoom),
                None => {}
            }
        }
    }

    /// Extends the shortest file whose disk has room.
    fn grow(&mut self, blocks: u64) -> Outcome<bool> {
        let shares = self.files.index.shares;
        let left = shares.blocks.saturating_sub(self.sizes.iter().sum());
        let mut disks: Vec<_> =
            self.files.disks.iter().zip(self.sizes.clone()).enumerate().collect();
        disks.sort_by_key(|(_, (_, size))| *size);
        for (number, (disk, size)) in disks.into_iter().filter(|_| self.can_grow && left > 0) {
            // A disk that fills up must still take the index and its log.
            let free = disk.room(size * BLOCK);
            let spare = (3 * shares.index).min(64 << 20).min(free.saturating_add(size * BLOCK) / 4);
            let room = free.saturating_sub(spare) / BLOCK;
            let step = blocks.max(STEP.min(room / 2)).min(left).min(room);
            if step > 0 && disk.extend(size * BLOCK, step * BLOCK).is_ok() {
                self.sizes[number] += step;
                space::set_size(self.db, number, size + step)?;
                space::free(self.db, Extent::on(number, size, step))?;
                return Ok(true);
            }
        }
        self.can_grow = false;
        Ok(false)
    }

    /// Drops the least useful page that isn't held, unless that is a new one of a later rank.
    fn evict(&mut self, rank: Rank) -> Outcome<bool> {
        let mut oldest = |is_reused: bool| {
            let from = &mut self.from[usize::from(is_reused)];
            let row = pages::oldest(self.db, is_reused, *from, |it| self.locks.is_held(it))?;
            *from = row.as_ref().map_or(Rank::MAX, |it| it.used.rank);
            Ok::<_, Fault>(row)
        };
        let (new, reused) = (oldest(false)?, oldest(true)?);
        let [new_rank, reused_rank] = [&new, &reused].map(|it| it.as_ref().map(|it| it.used.rank));
        let (held, size) = (pages::reused_blocks(self.db)?, self.sizes.iter().sum());
        let victim = match new {
            _ if policy::takes_reused(new_rank, reused_rank, held, size) => reused,
            // A rank from the future is a wrong clock's, and protects nothing.
            Some(new) => Some(new).filter(|it| !(rank..=policy::soon()).contains(&it.used.rank)),
            None => reused,
        };
        let Some(row) = victim else { return Ok(false) };
        pages::delete(self.db, &row)?;
        self.evicted.push(row.hash);
        Ok(true)
    }
}
