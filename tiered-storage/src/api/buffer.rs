//! The handle to one buffer.

use std::{fmt, sync::Arc};

use device_backend::Stream;

use crate::{Error, Pending, State, Tier, checkpoint::Strided, runtime::Runtime, state::Goal};

/// Bytes of a fixed length, which the store keeps in whichever tiers it must.
///
/// Clones are cheap and name the same buffer. Its memory goes back once the last clone and the
/// last lease are dropped and its moves have ended. It keeps its store alive.
#[derive(Clone)]
pub struct Buffer {
    handle: Arc<Handle>,
    // Copied from the handle, so that a request for thousands of buffers needn't read each one's
    // handle.
    id: BufferId,
    store: usize,
    /// The layout, if this is the buffer of a strided tensor. A save gets only the buffer, and
    /// needs it.
    pub(crate) strided: Option<Arc<Strided>>,
}

struct Handle {
    runtime: Arc<Runtime>,
    id: BufferId,
    len: usize,
}

/// Identifies a buffer among the live buffers of its store. A dropped buffer's id is given to a
/// later one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub(crate) u32);

impl BufferId {
    /// The id as a small number: it is less than the most buffers that the store has had at once.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buffer {}", self.0)
    }
}

impl Buffer {
    /// Takes over the reference that the scheduler counted for a new entry.
    pub(crate) fn new(runtime: &Arc<Runtime>, id: BufferId, len: usize) -> Self {
        let handle = Arc::new(Handle { runtime: runtime.clone(), id, len });
        Self { handle, id, store: Arc::as_ptr(runtime).addr(), strided: None }
    }

    pub(crate) fn is_of(&self, runtime: &Arc<Runtime>) -> bool {
        self.store == Arc::as_ptr(runtime).addr()
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.handle.runtime
    }

    /// The buffer's identity in its store.
    pub fn id(&self) -> BufferId {
        self.id
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.handle.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes are now, and the move in flight. In a forked child, the state is that of a
    /// buffer with no data.
    pub fn state(&self) -> State {
        self.runtime().lock_if_ours().map(|it| it.state(self.id())).unwrap_or_default()
    }

    /// Makes `tier` the fastest tier that has the bytes, and releases the memory that they move out
    /// of.
    ///
    /// A buffer that is there already, or that holds no data, is left as it is. A checkpoint's file
    /// stays a valid copy. If the move fails, the buffer stays where it was.
    pub fn move_to(&self, tier: Tier) -> Pending<()> {
        self.runtime().request(Goal::MoveTo(tier), [self], None, |_, _| Ok(()))
    }

    /// [`move_to`](Self::move_to), behind the work that is queued on `stream`. A copy between host
    /// and device runs on that stream.
    pub fn move_on(&self, tier: Tier, stream: &Stream) -> Pending<()> {
        self.runtime().request(Goal::MoveTo(tier), [self], Some(stream), |_, _| Ok(()))
    }

    /// Drops the contents and releases their memory in every tier, once the buffer isn't leased.
    /// The buffer then holds no data.
    pub fn discard(&self) -> Pending<()> {
        self.runtime().request(Goal::Discard, [self], None, |_, _| Ok(()))
    }

    /// Exchanges the contents of two equally long buffers, in every tier and with no copy, once
    /// neither is leased or moving. Names, pins and places in plans stay with each buffer.
    ///
    /// Stable buffers are refused, because their bytes would have to move.
    pub fn swap(&self, other: &Self) -> Pending<()> {
        let refusal = if self.len() != other.len() {
            format!("buffers of {} and {} bytes can't be swapped", self.len(), other.len())
        } else if self.stable_ptr().or(other.stable_ptr()).is_some() {
            "a stable buffer can't be swapped, since it keeps its address".into()
        } else {
            return self.runtime().request(Goal::Idle, [self, other], None, |_, _| Ok(()));
        };
        Pending::ready(Err(Error::Invalid(refusal)))
    }

    /// Keeps the buffer from being evicted from `tier`, whenever it is there, while the guard lives.
    ///
    /// A pin doesn't load the buffer. It doesn't prevent a write in another tier or a move that you
    /// ask for, and doesn't cancel an eviction that is already copying.
    pub fn pin(&self, tier: Tier) -> PinGuard {
        self.runtime().update_if_ours(|scheduler| scheduler.pin(self.id(), tier));
        PinGuard { buffer: self.clone(), tier }
    }
}

/// Keeps a buffer from being evicted. See [`Buffer::pin`].
#[derive(Debug)]
#[must_use = "the buffer is unpinned when the guard is dropped"]
pub struct PinGuard {
    buffer: Buffer,
    tier: Tier,
}

impl Drop for PinGuard {
    fn drop(&mut self) {
        self.buffer
            .runtime()
            .update_if_ours(|scheduler| scheduler.unpin(self.buffer.id(), self.tier));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.runtime.update_if_ours(|scheduler| scheduler.release_buffer(self.id));
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("id", &self.id.0).field("len", &self.len()).finish()
    }
}
