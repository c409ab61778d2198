//! The blocks of the files of pages. Each is free, a page's, or claimed by a process that is writing it.

use rusqlite::{Connection, OptionalExtension, params};
use smallvec::SmallVec;

use super::{Fault, Outcome, unsigned};
use crate::cache::record::Extent;

/// The most pieces that a page is cut into.
const MOST_EXTENTS: usize = 16;
/// The claim that stands for blocks which nothing accounts for.
const LOST: i64 = -1;

pub(in crate::cache) type Extents = SmallVec<[Extent; 1]>;

pub(in crate::cache) struct Claim {
    pub(in crate::cache) id: i64,
    pub(in crate::cache) owner: i64,
}

fn extent(row: &rusqlite::Row<'_>) -> rusqlite::Result<Extent> {
    Ok(Extent { address: unsigned(row, 0)?, blocks: unsigned(row, 1)? })
}

/// How many blocks each disk's file has.
pub(in crate::cache) fn sizes(db: &Connection) -> Outcome<Vec<u64>> {
    let mut query = db.prepare_cached("SELECT blocks FROM disks ORDER BY number")?;
    let sizes: Vec<_> = query.query_map([], |row| unsigned(row, 0))?.collect::<Result<_, _>>()?;
    let is_sane = sizes.iter().all(|&it| it < 1 << 48);
    is_sane.then_some(sizes).ok_or(Fault::damaged("a file's size is impossible"))
}

pub(in crate::cache) fn set_size(db: &Connection, disk: usize, blocks: u64) -> Outcome<()> {
    db.prepare_cached("INSERT OR REPLACE INTO disks VALUES (?, ?)")?
        .execute([(disk as u64).cast_signed(), blocks.cast_signed()])?;
    Ok(())
}

/// Takes the blocks from the smallest free extent that has them all.
pub(in crate::cache) fn take_whole(db: &Connection, blocks: u64) -> Outcome<Option<Extents>> {
    let sql = "SELECT address, blocks FROM free WHERE blocks >= ? ORDER BY blocks LIMIT 1";
    let found = db.prepare_cached(sql)?.query_row([blocks.cast_signed()], extent).optional()?;
    found.map(|it| take(db, [it].into(), blocks)).transpose()
}

/// Takes them from the largest free extents.
pub(in crate::cache) fn take_pieces(db: &Connection, blocks: u64) -> Outcome<Option<Extents>> {
    let mut query = db.prepare_cached("SELECT address, blocks FROM free ORDER BY blocks DESC")?;
    let (mut found, mut left) = (Extents::new(), blocks);
    for next in query.query_map([], extent)?.take(MOST_EXTENTS) {
        let next = next?;
        found.push(next);
        left = left.saturating_sub(next.blocks);
        if left == 0 {
            break;
        }
    }
    (left == 0).then(|| take(db, found, blocks)).transpose()
}

fn take(db: &Connection, mut extents: Extents, mut left: u64) -> Outcome<Extents> {
    for it in &mut extents {
        unlist(db, *it)?;
        if it.blocks > left {
            list(db, Extent { address: it.address.wrapping_add(left), blocks: it.blocks - left })?;
            it.blocks = left;
        }
        left -= it.blocks;
    }
    (left == 0).then_some(extents).ok_or(Fault::damaged("its free extents are out of order"))
}

/// Joins the extent to its free neighbours.
pub(in crate::cache) fn free(db: &Connection, mut freed: Extent) -> Outcome<()> {
    let sql = "SELECT address, blocks FROM free WHERE address <= ? ORDER BY address DESC LIMIT 2";
    let mut query = db.prepare_cached(sql)?;
    let near: SmallVec<[_; 2]> =
        query.query_map([freed.end().cast_signed()], extent)?.collect::<Result<_, _>>()?;
    for it in near {
        if it.address == freed.end() || it.end() == freed.address {
            unlist(db, it)?;
            let blocks = it.blocks.saturating_add(freed.blocks);
            freed = Extent { address: it.address.min(freed.address), blocks };
        } else if it.end() > freed.address {
            return Err(Fault::damaged("a page's blocks are free"));
        }
    }
    list(db, freed)
}

fn list(db: &Connection, it: Extent) -> Outcome<()> {
    let values = [it.address.cast_signed(), it.blocks.cast_signed()];
    Ok(db.prepare_cached("INSERT INTO free VALUES (?, ?)")?.execute(values).map(drop)?)
}

fn unlist(db: &Connection, it: Extent) -> Outcome<()> {
    let mut delete = db.prepare_cached("DELETE FROM free WHERE address = ? AND blocks = ?")?;
    let count = delete.execute([it.address.cast_signed(), it.blocks.cast_signed()])?;
    (count == 1).then_some(()).ok_or(Fault::damaged("a free extent can't be found"))
}

pub(in crate::cache) fn claim<'a>(
    db: &Connection,
    Claim { id, owner }: Claim,
    extents: impl Iterator<Item = &'a Extent>,
) -> Outcome<()> {
    let mut bytes = Vec::new();
    extents.for_each(|it| it.write(&mut bytes));
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    db.prepare_cached("INSERT INTO claims VALUES (?, ?, ?)")?.execute(params![id, owner, bytes])?;
    Ok(())
}

pub(in crate::cache) fn claims(db: &Connection) -> Outcome<Vec<Claim>> {
    let mut query = db.prepare_cached("SELECT id, owner FROM claims WHERE id >= 0")?;
    let rows = query.query_map([], |row| Ok(Claim { id: row.get(0)?, owner: row.get(1)? }))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

pub(super) fn claimed(db: &Connection, id: i64) -> Outcome<Vec<Extent>> {
    let mut query = db.prepare_cached("SELECT extents FROM claims WHERE id = ?")?;
    let bytes: Vec<u8> = query.query_row([id], |row| row.get(0))?;
    match bytes.split_last_chunk() {
        Some((mut rest, &sum)) if crc32fast::hash(rest) == u32::from_le_bytes(sum) => {
            Ok(std::iter::from_fn(|| Extent::read(&mut rest)).collect())
        }
        _ => Err(Fault::damaged("a claim's checksum is wrong")),
    }
}

/// Ends a claim whose blocks are about to become pages. Says whether it still stood.
pub(in crate::cache) fn settle(db: &Connection, id: i64) -> Outcome<bool> {
    Ok(db.prepare_cached("DELETE FROM claims WHERE id = ?")?.execute([id])? == 1)
}

/// Ends a claim, and frees its blocks.
pub(in crate::cache) fn release(db: &Connection, id: i64) -> Outcome<()> {
    claimed(db, id)?.into_iter().try_for_each(|it| free(db, it))?;
    settle(db, id).map(drop)
}

pub(super) fn note_lost(db: &Connection) -> Outcome<()> {
    Ok(db.execute("INSERT OR IGNORE INTO claims VALUES (?, 0, x'')", [LOST]).map(drop)?)
}

/// Whether blocks have been lost since this was last asked.
pub(in crate::cache) fn take_lost(db: &Connection) -> Outcome<bool> {
    settle(db, LOST)
}
