//! The handle to one buffer.

use std::{fmt, sync::Arc};

use device_backend::Stream;

use crate::{Pending, State, Tier, shared::Shared, state::Goal};

/// Bytes of a fixed length, which the store keeps in whichever tiers it must.
///
/// Clones are cheap and name the same buffer. Its memory goes back once the last clone and the
/// last lease are dropped and its moves have ended. It keeps its store alive.
#[derive(Clone)]
pub struct Buffer(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    id: BufferId,
    len: usize,
}

/// Tells a store's live buffers apart. A dropped buffer's id is given to a later one.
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
    pub(crate) fn new(shared: &Arc<Shared>, id: BufferId, len: usize) -> Self {
        Self(Arc::new(Handle { shared: shared.clone(), id, len }))
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// The buffer's identity in its store.
    pub fn id(&self) -> BufferId {
        self.0.id
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes are now, and the move in flight.
    pub fn state(&self) -> State {
        self.shared().lock().state(self.id())
    }

    /// Makes `tier` the fastest tier that has the bytes, and releases the memory that they leave.
    ///
    /// A buffer that is there already, or that holds no data, is left as it is. A checkpoint's file
    /// stays a valid copy. If the move fails, the buffer stays where it was.
    pub fn move_to(&self, tier: Tier) -> Pending<()> {
        self.shared().request(Goal::MoveTo(tier), [self], None, |_, _| Ok(()))
    }

    /// [`move_to`](Self::move_to), behind the work that is queued on `stream`. A copy between host
    /// and device runs on that stream.
    pub fn move_on(&self, tier: Tier, stream: &Stream) -> Pending<()> {
        self.shared().request(Goal::MoveTo(tier), [self], Some(stream), |_, _| Ok(()))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.update(|scheduler| scheduler.release_buffer(self.id));
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("id", &self.0.id.0).field("len", &self.len()).finish()
    }
}
