//! The rows of pages, and the totals that are kept in step with them.

use rusqlite::{Connection, OptionalExtension, params};

use super::{Fault, Outcome, space, unsigned};
use crate::{
    cache::{
        key::{Hash, Namespace},
        policy::{Rank, Use},
        record::{Record, blocks_for},
        reports::NamespaceContents,
    },
    space::in_memory,
};

macro_rules! select {
    ($rest:literal) => {
        concat!("SELECT hash, namespace, reused, rank, len, stored, record FROM pages ", $rest)
    };
}

#[derive(Debug)]
pub(in crate::cache) struct Row {
    pub(in crate::cache) hash: Hash,
    pub(in crate::cache) namespace: i64,
    pub(in crate::cache) used: Use,
    len: usize,
    stored: usize,
    /// `None` if it is damaged.
    pub(in crate::cache) record: Option<Record>,
}

impl Row {
    fn read(row: &rusqlite::Row<'_>) -> rusqlite::Result<Self> {
        let (hash, len, stored) =
            (row.get(0)?, in_memory(unsigned(row, 4)?), in_memory(unsigned(row, 5)?));
        let record = Record::from_bytes(&hash, len, stored, row.get_ref(6)?.as_blob()?);
        let used = Use { is_reused: row.get(2)?, rank: row.get(3)? };
        Ok(Self { hash, namespace: row.get(1)?, used, len, stored, record })
    }

    pub(in crate::cache) fn stamp(&self) -> Option<u64> {
        self.record.as_ref().map(|it| it.stamp)
    }
}

pub(in crate::cache) fn find(db: &Connection, hash: &Hash) -> Outcome<Option<Row>> {
    let mut query = db.prepare_cached(select!("WHERE hash = ?"))?;
    match query.query_row([hash], Row::read).optional()? {
        Some(row) if row.hash != *hash => Err(Fault::damaged("a key leads to another's row")),
        row => Ok(row),
    }
}

/// The next rows in the order of their hashes.
pub(in crate::cache) fn after(
    db: &Connection,
    last: Option<Hash>,
    most: usize,
) -> Outcome<Vec<Row>> {
    let mut query = db.prepare_cached(select!("WHERE hash > ? ORDER BY hash"))?;
    let start = last.as_ref().map_or(&[][..], |it| it);
    let rows: Vec<_> = query.query_map([start], Row::read)?.take(most).collect::<Result<_, _>>()?;
    let is_sorted = last.iter().chain(rows.iter().map(|it| &it.hash)).is_sorted_by(|a, b| a < b);
    is_sorted.then_some(rows).ok_or(Fault::damaged("its rows are out of order"))
}

/// The least recently used page of a kind from `rank` on, but for those that `is_spared` names.
pub(in crate::cache) fn oldest(
    db: &Connection,
    is_reused: bool,
    rank: Rank,
    mut is_spared: impl FnMut(&Hash) -> crate::Result<bool>,
) -> Outcome<Option<Row>> {
    let mut query = db.prepare_cached(select!("WHERE reused = ? AND rank >= ? ORDER BY rank"))?;
    for row in query.query_map(params![is_reused, rank], Row::read)? {
        let row = row?;
        if !is_spared(&row.hash)? {
            return Ok(Some(row));
        }
    }
    Ok(None)
}

/// The key must have no row.
pub(in crate::cache) fn insert(
    db: &Connection,
    (hash, namespace): (&Hash, &Namespace),
    used: Use,
    record: &Record,
) -> Outcome<()> {
    let (id, len, stored) = (namespace.id, signed(record.len), signed(record.stored));
    db.prepare_cached("INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        hash,
        id,
        used.is_reused,
        used.rank,
        len,
        stored,
        record.to_bytes(hash)
    ])?;
    db.prepare_cached(
        "INSERT INTO namespaces VALUES (?1, ?2, 1, ?3, ?4) ON CONFLICT (id)
         DO UPDATE SET pages = pages + 1, len = len + ?3, stored = stored + ?4",
    )?
    .execute(params![id, &*namespace.name, len, stored])?;
    count_reused(db, record.stored, used.is_reused.into())
}

/// Frees its blocks too. Those of a damaged row are lost until [`repair`](super::repair) counts them.
pub(in crate::cache) fn delete(db: &Connection, row: &Row) -> Outcome<()> {
    if db.prepare_cached("DELETE FROM pages WHERE hash = ?")?.execute([row.hash])? != 1 {
        return Err(Fault::damaged("a row can't be found by its key"));
    }
    db.prepare_cached(
        "UPDATE namespaces SET pages = pages - 1, len = len - ?, stored = stored - ? WHERE id = ?",
    )?
    .execute([signed(row.len), signed(row.stored), row.namespace])?;
    db.prepare_cached("DELETE FROM namespaces WHERE id = ? AND pages <= 0")?
        .execute([row.namespace])?;
    count_reused(db, row.stored, -i64::from(row.used.is_reused))?;
    match &row.record {
        Some(record) => record.extents.iter().try_for_each(|&it| space::free(db, it)),
        None => space::note_lost(db),
    }
}

/// Deletes the key's row, and gives it.
pub(in crate::cache) fn remove(db: &Connection, hash: &Hash) -> Outcome<Option<Row>> {
    find(db, hash)?.map(|row| delete(db, &row).map(|()| row)).transpose()
}

pub(in crate::cache) fn touch(db: &Connection, hash: &Hash, used: Use) -> Outcome<()> {
    let Some(row) = find(db, hash)? else { return Ok(()) };
    let used = used.and(row.used);
    db.prepare_cached("UPDATE pages SET reused = ?, rank = ? WHERE hash = ?")?.execute(params![
        used.is_reused,
        used.rank,
        hash
    ])?;
    count_reused(db, row.stored, (used.is_reused != row.used.is_reused).into())
}

pub(in crate::cache) fn reused_blocks(db: &Connection) -> Outcome<u64> {
    let mut query = db.prepare_cached("SELECT max(reused_blocks, 0) FROM totals")?;
    Ok(query.query_row([], |row| unsigned(row, 0))?)
}

pub(in crate::cache) fn namespaces(db: &Connection) -> Outcome<Vec<NamespaceContents>> {
    let mut query = db.prepare("SELECT name, pages, len, stored FROM namespaces ORDER BY name")?;
    let rows = query.query_map([], |row| {
        let (pages, bytes, stored_bytes) =
            (unsigned(row, 1)?, unsigned(row, 2)?, unsigned(row, 3)?);
        Ok(NamespaceContents { name: row.get(0)?, pages, bytes, stored_bytes })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}

fn count_reused(db: &Connection, stored: usize, pages: i64) -> Outcome<()> {
    if pages != 0 {
        db.prepare_cached("UPDATE totals SET reused_blocks = reused_blocks + ?")?
            .execute([blocks_for(stored).cast_signed() * pages])?;
    }
    Ok(())
}

fn signed(len: usize) -> i64 {
    (len as u64).cast_signed()
}
