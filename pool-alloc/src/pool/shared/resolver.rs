//! The peer's side of a shared pool.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use device_backend::process::Birth;
use shm_core::Segment;

use super::table::{BlockHandle, Table, Writing, check_bounds};
use crate::pool::arena::lock;
use crate::{Error, Result};

/// Turns other processes' [`BlockHandle`]s into views of their blocks.
///
/// A resolver caches the segments that it attaches to, so use one resolver for every handle. Whenever
/// it attaches to a new segment, it drops those that their pools have released or whose pools have
/// died. A segment that was [added](Self::add) stays for as long as the resolver does.
#[derive(Debug)]
pub struct Resolver {
    segments: Mutex<Segments>,
    birth: Birth,
}

/// By their ids, each with whether it was added.
type Segments = HashMap<u128, (Segment, bool)>;

impl Default for Resolver {
    fn default() -> Self {
        Self::new()
    }
}

impl Resolver {
    /// Makes a resolver that has attached to no segment yet.
    pub fn new() -> Self {
        Self { segments: Mutex::default(), birth: Birth::now() }
    }

    /// Locks the segments. In a forked child it returns `None` if the lock stays held, since a thread
    /// of the parent's held it at the fork. The child then attaches anew for each handle.
    pub(in crate::pool) fn known(&self) -> Option<MutexGuard<'_, Segments>> {
        /// Long enough to outwait a thread of the child's own.
        const TRIES: usize = 1000;
        if !self.birth.is_inherited() {
            return Some(lock(&self.segments));
        }
        (0..TRIES).find_map(|_| self.segments.try_lock().map_err(|_| thread::yield_now()).ok())
    }

    /// Adds a segment that was passed to a pool's [`over`](crate::PoolBuilder::over). A handle alone
    /// isn't enough to find such a segment.
    pub fn add(&self, segment: Segment) {
        if let Some(mut known) = self.known() {
            known.insert(segment.id(), (segment, true));
        }
    }

    /// The block that `handle` names, or [`Error::Stale`] if it has been dropped.
    pub fn resolve(&self, handle: BlockHandle) -> Result<SharedView> {
        if handle == BlockHandle::EMPTY {
            return Ok(SharedView { segment: None, handle });
        }
        // A forked child doesn't hold what its parent attached to, so the owner would take its
        // writes for a dead process's. It attaches for itself.
        let segment = match self.known().and_then(|known| known.get(&handle.segment).cloned()) {
            Some((segment, _)) if !segment.is_inherited() => segment,
            Some((added, true)) => {
                attach_again(&added, &handle).inspect(|it| self.add(it.clone()))?
            }
            _ => self.attach(&handle)?,
        };
        let view = SharedView { segment: Some(segment), handle };
        view.confirm().map(|()| view)
    }

    fn attach(&self, handle: &BlockHandle) -> Result<Segment> {
        let is_wanted = |it: &Segment| {
            !it.is_inherited() && Table(it).is_in_use() && it.is_creator_alive().unwrap_or(true)
        };
        if let Some(mut known) = self.known() {
            known.retain(|_, (segment, was_added)| *was_added || is_wanted(segment));
        }
        let segment = match Segment::attach(&format!("{:032x}", handle.segment), Duration::ZERO) {
            Ok(segment) if is_wanted(&segment) => segment,
            Ok(_) | Err(shm_core::Error::NotFound { .. }) => return Err(stale(handle)),
            Err(error) => return Err(error.into()),
        };
        if let Some(mut known) = self.known() {
            known.entry(handle.segment).or_insert_with(|| (segment.clone(), false));
        }
        Ok(segment)
    }
}

fn attach_again(inherited: &Segment, handle: &BlockHandle) -> Result<Segment> {
    inherited.attach_again().map_err(|error| match error {
        shm_core::Error::NotFound { .. } => stale(handle),
        other => other.into(),
    })
}

fn stale(handle: &BlockHandle) -> Error {
    Error::Stale { offset: handle.offset, len: handle.len }
}

/// A view of another process's block. It keeps the memory mapped, but the owner can still drop the
/// block, and the view is then stale.
#[derive(Debug, Clone)]
pub struct SharedView {
    /// `None` for an empty block.
    segment: Option<Segment>,
    handle: BlockHandle,
}

impl SharedView {
    /// The block's length.
    pub fn len(&self) -> usize {
        self.handle.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies the bytes at `offset` into `to`. If the block is dropped before the copy has ended,
    /// this gives [`Error::Stale`], and `to` holds unspecified bytes.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.access(offset, to.len(), |segment, at| segment.read(at, to))
    }

    /// Copies `from` to the bytes at `offset`, unless the block has been dropped.
    ///
    /// If the block is dropped meanwhile, the result is [`Error::Stale`], and its memory gets no new
    /// owner until the copy has ended.
    ///
    /// A forked child should resolve the handle again: each write through an inherited view has to
    /// attach to the segment first.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let _writing = self.begin_write()?;
        self.access(offset, from.len(), |segment, at| segment.write(at, from))
    }

    /// Returns `None` for an empty block. The pool takes a writer for dead unless it holds the segment,
    /// so a forked child also gets a holder, which outlives the write.
    fn begin_write(&self) -> Result<Option<(Writing<'_>, Option<Segment>)>> {
        let (Some(segment), handle) = (&self.segment, &self.handle) else { return Ok(None) };
        let holder = segment.is_inherited().then(|| attach_again(segment, handle)).transpose()?;
        let writing = Table(segment).begin_write(handle).ok_or_else(|| stale(handle))?;
        Ok(Some((writing, holder)))
    }

    /// The segment that the block lies in, and its offset there: for atomics, raw access, and
    /// registering with a device. An empty block has none. The owner must keep the block for as long
    /// as you write to it that way.
    pub fn place(&self) -> Option<(&Segment, usize)> {
        Some((self.segment.as_ref()?, self.handle.offset))
    }

    /// Fails with [`Error::Stale`] once the block has been dropped.
    pub fn confirm(&self) -> Result<()> {
        let is_alive = self.segment.iter().all(|segment| Table(segment).confirms(&self.handle));
        is_alive.then_some(()).ok_or_else(|| stale(&self.handle))
    }

    fn access(
        &self,
        offset: usize,
        len: usize,
        copy: impl FnOnce(&Segment, usize) -> shm_core::Result<()>,
    ) -> Result<()> {
        check_bounds(offset, len, self.len())?;
        self.confirm()?;
        self.place().map_or(Ok(()), |(segment, start)| copy(segment, start + offset))?;
        self.confirm()
    }
}

#[cfg(test)]
mod tests {
    use device_backend::{Device, testing::in_own_process};

    use super::*;
    use crate::{Block, Pool, SharedMemory};

    #[test]
    fn a_block_that_is_dropped_under_a_write_has_no_new_owner_until_that_ends() -> Result<()> {
        let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
        let block = pool.alloc(4096)?;
        let view = Resolver::new().resolve(block.export()?)?;
        let writing = view.begin_write()?;
        assert_eq!(block.export()?, view.handle);
        drop(block);
        assert!(matches!(pool.alloc(1), Err(Error::OutOfMemory { .. })));
        assert!(matches!(view.write(0, &[1]), Err(Error::Stale { .. })));
        drop(writing);
        assert_eq!(pool.alloc(4096)?.len(), 4096);
        Ok(())
    }

    #[test]
    fn a_writer_that_dies_does_not_keep_the_block() -> Result<()> {
        if !in_own_process(|_| {}) {
            return Ok(());
        }
        let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
        let block = pool.alloc(4096)?;
        let (handle, mut status) = (block.export()?, -1);
        // SAFETY: no other thread holds a lock that the child takes.
        unsafe {
            match libc::fork() {
                0 => {
                    let view = Resolver::new().resolve(handle);
                    libc::_exit(
                        view.iter().all(|it| it.begin_write().map(std::mem::forget).is_ok()).into(),
                    )
                }
                child => libc::waitpid(child, &raw mut status, 0),
            }
        };
        drop(block);
        assert_eq!((libc::WEXITSTATUS(status), pool.stats().used()), (1, 4096));
        assert_eq!(pool.alloc(4096)?.len(), 4096);
        Ok(())
    }

    /// Stops a forked child in the middle of a write to the view that `view_of` gives it, and drops
    /// the block, which fills the pool, and `kept`.
    fn assert_a_forked_writer_keeps_the_block<K>(
        pool: &Pool<SharedMemory>,
        block: Block<SharedMemory>,
        kept: K,
        view_of: impl FnOnce(&K) -> Result<SharedView>,
    ) -> Result<()> {
        let (len, mut status) = (block.len(), -1);
        // SAFETY: no other thread holds a lock that the child takes, and `status` is writable.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                if let Ok(view) = view_of(&kept)
                    && let Ok(_writing) = view.begin_write()
                {
                    libc::raise(libc::SIGSTOP);
                }
                libc::_exit(1);
            }
            libc::waitpid(child, &raw mut status, libc::WUNTRACED)
        };
        assert!(child > 0 && libc::WIFSTOPPED(status));
        drop((kept, block));
        let meanwhile = pool.alloc(1).map(drop);
        // SAFETY: the child is ours, and `status` is writable.
        unsafe {
            libc::kill(child, libc::SIGKILL);
            libc::waitpid(child, &raw mut status, 0);
        }
        assert!(matches!(meanwhile, Err(Error::OutOfMemory { .. })));
        assert_eq!(pool.alloc(len)?.len(), len);
        Ok(())
    }

    #[test]
    fn a_forked_writer_keeps_the_block_after_its_parent_has_let_go() -> Result<()> {
        if !in_own_process(|_| {}) {
            return Ok(());
        }
        let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
        let (block, resolver) = (pool.alloc(4096)?, Resolver::new());
        let handle = block.export()?;
        resolver.resolve(handle)?;
        assert_a_forked_writer_keeps_the_block(&pool, block, resolver, |it| it.resolve(handle))
    }

    #[test]
    fn a_forked_writer_keeps_the_block_through_an_inherited_view() -> Result<()> {
        if !in_own_process(|_| {}) {
            return Ok(());
        }
        let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
        let block = pool.alloc(4096)?;
        let view = Resolver::new().resolve(block.export()?)?;
        assert_a_forked_writer_keeps_the_block(&pool, block, view, |it| Ok(it.clone()))
    }

    #[test]
    fn a_forked_writer_keeps_the_block_in_an_anonymous_segment() -> Result<()> {
        if !in_own_process(|_| {}) {
            return Ok(());
        }
        // The pool's table takes the first 512 bytes.
        let (segment, resolver) = (Segment::builder(4608).anonymous().create()?, Resolver::new());
        let pool = Pool::shared(&Device::host()).over(&segment).build()?;
        resolver.add(segment);
        let block = pool.alloc(4096)?;
        let handle = block.export()?;
        assert_a_forked_writer_keeps_the_block(&pool, block, resolver, |it| it.resolve(handle))
    }
}
