//! The store's own reading of buffers, wherever they are, for a scatter or a save.

use std::sync::Arc;

use crate::{
    BufferId, Result,
    place::Place,
    scheduler::{Grant, Via, Wish},
    shared::{Shared, reply_to},
    state::Goal,
};

/// Keeps each buffer's fastest copy where it is, and unchanged.
///
/// Unlike a lease it must end by itself, since others wait for it with no deadline.
pub(crate) struct Borrowed {
    shared: Arc<Shared>,
    buffers: Vec<BufferId>,
    /// Each copy and its length, in the order in which the buffers were named.
    pub(crate) places: Vec<(Place, usize)>,
    returned: usize,
}

impl Shared {
    /// Calls `then`, with no lock held, once every buffer can be read.
    pub(crate) fn borrow(
        self: &Arc<Self>,
        buffers: Vec<BufferId>,
        via: Option<Via>,
        then: impl FnOnce(Result<Borrowed>) + Send + 'static,
    ) {
        let reply = reply_to(|shared, outcome| {
            then(outcome.map(|Grant { buffers, places, .. }| Borrowed {
                shared: shared.clone(),
                buffers,
                places,
                returned: 0,
            }));
        });
        self.update(|scheduler| scheduler.submit(Wish { goal: Goal::Borrow, buffers, via, reply }));
    }
}

impl Borrowed {
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Lets go of the first `count` buffers, whose places must not be used again.
    pub(crate) fn return_first(&mut self, count: usize) {
        if count > self.returned {
            self.shared.update(|it| it.buffers_returned(&self.buffers[self.returned..count]));
            self.returned = count;
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.shared.update(|scheduler| scheduler.buffers_returned(&self.buffers[self.returned..]));
    }
}
