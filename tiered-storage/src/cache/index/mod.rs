//! The index: a SQLite database that says where each page lies, and which blocks are free.
//!
//! Nothing that it says is trusted with a page's bytes. Each row has a checksum of its own, and those of
//! its page, so damage here can lose pages and never changes one.

mod fork;
pub(super) mod pages;
pub(super) mod repair;
pub(super) mod space;

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, config::DbConfig};

use self::fork::Guarded;
use super::{deadline::Deadline, directory::Shares};
use crate::Error;

/// The most rows that a transaction changes, which bounds the log.
pub(super) const MOST_ROWS: usize = 1024;
/// Small, since each change of a row sends a few pages to the log.
const PAGE: u64 = 1024;

const SCHEMA: &str = "
    PRAGMA page_size = 1024;
    BEGIN;
    CREATE TABLE pages (
        hash BLOB PRIMARY KEY, namespace INTEGER, reused INTEGER, rank INTEGER,
        len INTEGER, stored INTEGER, record BLOB
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX pages_by_use ON pages (reused, rank);
    CREATE TABLE namespaces (
        id INTEGER PRIMARY KEY, name TEXT, pages INTEGER, len INTEGER, stored INTEGER
    ) STRICT;
    CREATE TABLE disks (number INTEGER PRIMARY KEY, blocks INTEGER) STRICT;
    CREATE TABLE free (address INTEGER PRIMARY KEY, blocks INTEGER) STRICT;
    CREATE INDEX free_by_size ON free (blocks);
    CREATE TABLE claims (id INTEGER PRIMARY KEY, owner INTEGER, extents BLOB) STRICT;
    CREATE TABLE totals (reused_blocks INTEGER, version INTEGER) STRICT;
    INSERT INTO totals VALUES (0, random() & 0x3fffffffffffffff);
    COMMIT;
    PRAGMA journal_mode = WAL;
";

pub(super) type Outcome<T> = Result<T, Fault>;

#[derive(Debug)]
pub(super) enum Fault {
    /// The index must be made anew.
    Damaged(String),
    /// Another connection is in the way.
    Busy,
    Sqlite(rusqlite::Error),
    Other(Error),
}

impl Fault {
    pub(super) fn damaged(why: &str) -> Self {
        Self::Damaged(why.into())
    }

    pub(super) fn into_error(self, path: &Path) -> Error {
        let why = match self {
            Self::Other(error) => return error,
            Self::Sqlite(error) if error.sqlite_error_code() == Some(ErrorCode::DiskFull) => {
                return Error::DiskFull { path: path.into(), asked: PAGE, free: 0 };
            }
            Self::Sqlite(error) => error.to_string(),
            Self::Busy => "another process has it locked".into(),
            Self::Damaged(why) => why,
        };
        Error::io("use the index of", path, io::Error::other(why))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DatabaseBusy | DatabaseLocked | FileLockingProtocolFailed) => Self::Busy,
            // The statements are fixed, so a missing table or a value of another type is damage too.
            None | Some(DatabaseCorrupt | NotADatabase | ConstraintViolation | Unknown) => {
                Self::Damaged(error.to_string())
            }
            // A flipped bit in the header can make it so.
            Some(ReadOnly | TypeMismatch | TooBig) => Self::Damaged(error.to_string()),
            Some(_) => Self::Sqlite(error),
        }
    }
}

pub(super) struct Index {
    /// Apart from the writer, so that a lookup never waits for a disk to sync.
    reader: Guarded,
    writer: Guarded,
    log: PathBuf,
    pub(super) shares: Shares,
    pub(super) timeout: Duration,
}

impl Index {
    /// Fills an empty file.
    pub(super) fn create(path: &Path) -> Outcome<()> {
        Guarded::open(|| {
            let db = connect(path)?;
            db.execute_batch(SCHEMA)?;
            Ok(db)
        })
        .map(drop)
    }

    pub(super) fn open(path: &Path, shares: Shares, timeout: Duration) -> Outcome<Self> {
        let (reader, writer) = (Guarded::open(|| connect(path))?, Guarded::open(|| connect(path))?);
        let this = Self { reader, writer, log: path.with_file_name("index-wal"), shares, timeout };
        // Each opens the log now, while its name is sure to be this index's.
        for connection in [&this.reader, &this.writer] {
            this.patiently(connection, |db| {
                db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16384")?;
                db.execute_batch("PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON")?;
                db.pragma_update(None, "wal_autocheckpoint", 0)?;
                pages::reused_blocks(db)?;
                let mode: String = db.pragma_query_value(None, "journal_mode", |row| row.get(0))?;
                (mode == "wal").then_some(()).ok_or(Fault::damaged("it was never finished"))
            })?;
        }
        this.patiently(&this.writer, |db| this.limit(db))?;
        Ok(this)
    }

    fn limit(&self, db: &Connection) -> Outcome<()> {
        let most = (self.shares.index / PAGE).min(u32::MAX.into());
        Ok(db.pragma_update(None, "max_page_count", most.cast_signed())?)
    }

    pub(super) fn read<T>(&self, mut work: impl FnMut(&Connection) -> Outcome<T>) -> Outcome<T> {
        self.patiently(&self.reader, |db| work(&*db.transaction()?))
    }

    /// Runs `work` in a transaction, which others see once this returns, and a power cut may undo.
    pub(super) fn write<T>(&self, mut work: impl FnMut(&Connection) -> Outcome<T>) -> Outcome<T> {
        self.patiently(&self.writer, |db| self.transact(db, &mut work))
    }

    /// Has SQLite go through all of its own structure. Lookups go on meanwhile.
    pub(super) fn check(&self) -> Outcome<()> {
        self.patiently(&self.writer, |db| {
            let found: String = db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
            if found == "ok" { Ok(()) } else { Err(Fault::Damaged(found)) }
        })
    }

    /// Makes every earlier transaction last, and gives a [`version`] that none of them has.
    pub(super) fn sync(&self) -> Outcome<u64> {
        self.patiently(&self.writer, |db| {
            db.pragma_update(None, "synchronous", "FULL")?;
            let synced = self.transact(db, |db| count_change(db).and_then(|()| version(db)));
            db.pragma_update(None, "synchronous", "NORMAL")?;
            synced
        })
    }

    /// Empties the log unless someone is reading it, which spares the next process its recovery.
    pub(super) fn tidy(&self) {
        let _ = self.writer.with(|db| empty_log(db));
    }

    /// Gives the file's unused pages back.
    fn compact(&self) -> Outcome<()> {
        self.patiently(&self.writer, |db| Ok(db.execute_batch("VACUUM")?))?;
        self.patiently(&self.writer, |db| empty_log(db).and_then(|()| self.limit(db)))
    }

    fn transact<T>(
        &self,
        db: &mut Connection,
        work: impl FnOnce(&Connection) -> Outcome<T>,
    ) -> Outcome<T> {
        let log = || fs::metadata(&self.log).map_or(0, |it| it.len());
        // Emptying the log makes the index grow first, so it can't wait until the disk is full.
        let disk = rustix::fs::statvfs(&self.log).ok().filter(|it| it.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize));
        if log() > self.shares.log.min(free / 2) {
            empty_log(db)?;
        }
        let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if log() > self.shares.log {
            return Err(Fault::Busy);
        }
        let before = transaction.total_changes();
        let value = work(&transaction)?;
        if transaction.total_changes() != before {
            count_change(&transaction)?;
        }
        transaction.commit()?;
        Ok(value)
    }

    fn patiently<T>(
        &self,
        connection: &Guarded,
        mut work: impl FnMut(&mut Connection) -> Outcome<T>,
    ) -> Outcome<T> {
        let deadline = Deadline::after(self.timeout);
        loop {
            match connection.with(&mut work) {
                Err(Fault::Busy) => deadline.pause("another user to let go of the index")?,
                outcome => return outcome,
            }
        }
    }
}

fn connect(path: &Path) -> Outcome<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    // Closing would remove the log by its name, which may be a newer index's by then.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.busy_timeout(Duration::ZERO)?;
    db.set_prepared_statement_cache_capacity(32);
    Ok(db)
}

fn empty_log(db: &Connection) -> Outcome<()> {
    let is_busy: bool = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    if is_busy { Err(Fault::Busy) } else { Ok(()) }
}

/// A number that rises with each transaction. Each index counts from a random one.
pub(super) fn version(db: &Connection) -> Outcome<u64> {
    Ok(db.query_row("SELECT version FROM totals", [], |row| unsigned(row, 0))?)
}

/// Whether both are versions of one index, and the first is the later.
pub(super) fn is_later(one: u64, other: u64) -> bool {
    (1..1 << 32).contains(&one.wrapping_sub(other))
}

fn count_change(db: &Connection) -> Outcome<()> {
    Ok(db.prepare_cached("UPDATE totals SET version = version + 1")?.execute([]).map(drop)?)
}

/// The bytes of the file, and those of them that are in use.
pub(super) fn size(db: &Connection) -> Outcome<(u64, u64)> {
    let count = |name| db.pragma_query_value(None, name, |row| row.get::<_, u32>(0)).map(u64::from);
    let all = count("page_count")?;
    Ok((all * PAGE, all.saturating_sub(count("freelist_count")?) * PAGE))
}

/// SQLite's integers have a sign.
fn unsigned(row: &rusqlite::Row<'_>, column: usize) -> rusqlite::Result<u64> {
    row.get::<_, i64>(column).map(i64::cast_unsigned)
}
