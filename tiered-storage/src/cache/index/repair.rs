//! Work on the whole index: finding lost blocks, and fitting it to changed settings.

use rusqlite::Connection;

use super::{Fault, Index, MOST_ROWS, Outcome, pages, size, space};
use crate::{
    Error,
    cache::{
        policy::Rank,
        record::{BLOCK, Extent, blocks_for},
    },
    file::PlacedFile,
};

/// Makes every block free that is neither a page's nor claimed.
pub(in crate::cache) fn recount(db: &Connection) -> Outcome<()> {
    let (mut taken, mut reused, mut last) = (Vec::new(), 0, None);
    for claim in space::claims(db)? {
        taken.extend(space::claimed(db, claim.id)?);
    }
    while let rows @ [.., end] = &pages::after(db, last, MOST_ROWS)?[..] {
        last = Some(end.hash);
        for (row, record) in rows.iter().filter_map(|it| Some((it, it.record.as_ref()?))) {
            taken.extend(&record.extents);
            reused += u64::from(row.used.is_reused) * blocks_for(record.stored);
        }
    }
    db.execute("UPDATE totals SET reused_blocks = ?", [reused.cast_signed()])?;
    db.execute("DELETE FROM free", [])?;
    taken.sort_unstable();
    for (disk, blocks) in space::sizes(db)?.into_iter().enumerate() {
        let mut address = Extent::on(disk, 0, 0).address;
        let here = taken.iter().copied().filter(|it| it.disk() == disk);
        for next in here.chain([Extent::on(disk, blocks, 0)]) {
            match next.address.checked_sub(address) {
                None => return Err(Fault::damaged("two pages share a block")),
                Some(0) => {}
                Some(blocks) => space::free(db, Extent { address, blocks })?,
            }
            address = next.end();
        }
    }
    Ok(())
}

/// Deletes the rows that `goes` names, a transaction at a time.
pub(in crate::cache) fn delete_where(
    index: &Index,
    goes: impl Fn(&pages::Row) -> bool,
    progress: impl Fn(),
) -> Outcome<()> {
    let mut last = None;
    loop {
        last = index.write(|db| {
            let rows = pages::after(db, last, MOST_ROWS)?;
            rows.iter().filter(|it| goes(it)).try_for_each(|it| pages::delete(db, it))?;
            Ok(rows.last().map(|it| it.hash))
        })?;
        progress();
        if last.is_none() {
            return Ok(());
        }
    }
}

/// Brings the index and the files of pages into line with the settings, and with each other.
pub(in crate::cache) fn fit(index: &Index, disks: &[PlacedFile]) -> Outcome<()> {
    fit_index(index, disks.len())?;
    let overlong = |db: &Connection| -> Outcome<Vec<_>> {
        let lens = disks.iter().zip(space::sizes(db)?).map(|(disk, blocks)| (disk, blocks * BLOCK));
        Ok(lens
            .filter(|(disk, len)| disk.file().metadata().is_ok_and(|it| it.len() > *len))
            .collect())
    };
    if index.read(overlong)?.is_empty() {
        return Ok(());
    }
    // Files grow only in a transaction.
    index.write(|db| {
        for (disk, len) in overlong(db)? {
            disk.file().set_len(len).map_err(|error| Error::io("shorten", disk.path(), error))?;
        }
        Ok(())
    })
}

/// Gives it that many disks, and drops what its shares have no room for.
fn fit_index(index: &Index, disks: usize) -> Outcome<()> {
    let (mut sizes, (len, _)) = index.read(|db| Ok((space::sizes(db)?, size(db)?)))?;
    let (total, shares) = (sizes.iter().sum::<u64>(), index.shares);
    if sizes.len() > disks {
        return Err(Fault::damaged("it has disks that the settings lack"));
    }
    if sizes.len() < disks {
        index.write(|db| (sizes.len()..disks).try_for_each(|it| space::set_size(db, it, 0)))?;
    }
    if total <= shares.blocks && len <= shares.index {
        return Ok(());
    }
    // The budget has been lowered, which happens only while no other process has the cache open.
    while sizes.iter().sum::<u64>() > shares.blocks {
        let excess = sizes.iter().sum::<u64>() - shares.blocks;
        let largest = sizes.iter_mut().max().expect("there is a disk");
        *largest -= excess.div_ceil(disks as u64).min(*largest);
    }
    let is_within = |it: &Extent| it.is_within(&sizes);
    let stays =
        |row: &pages::Row| row.record.as_ref().is_some_and(|it| it.extents.iter().all(is_within));
    delete_where(index, |row| !stays(row), || ())?;
    index.write(|db| {
        db.execute("DELETE FROM claims", [])?;
        sizes.iter().enumerate().try_for_each(|(disk, &it)| space::set_size(db, disk, it))?;
        recount(db)
    })?;
    let oldest =
        |db: &Connection, is_reused| pages::oldest(db, is_reused, Rank::MIN, |_| Ok(false));
    while index.write(|db| {
        for _ in 0..MOST_ROWS {
            match oldest(db, false)?.or(oldest(db, true)?) {
                Some(row) if size(db)?.1 > shares.index / 4 * 3 => pages::delete(db, &row)?,
                _ => return Ok(false),
            }
        }
        Ok(true)
    })? {}
    index.compact()
}
