//! The store's own reading of buffers, wherever they are, for a scatter or a save.

use std::sync::Arc;

use crate::{
    Buffer, BufferId, Pending, Result,
    copy::BufferCopy,
    runtime::{Runtime, reply_to},
    scheduler::{Command, Grant, Via},
    state::Goal,
};

/// Keeps each buffer's fastest copy where it is, and unchanged.
///
/// Unlike a lease it must end by itself, since others wait for it with no deadline.
pub(crate) struct Borrowed {
    runtime: Arc<Runtime>,
    buffers: Vec<BufferId>,
    /// In the order in which the buffers were named.
    pub(crate) copies: Vec<BufferCopy>,
    returned: usize,
}

impl Runtime {
    /// Calls `then`, with no lock held, once every buffer can be read.
    pub(crate) fn borrow(
        self: &Arc<Self>,
        buffers: Vec<BufferId>,
        via: Option<Via>,
        then: impl FnOnce(Result<Borrowed>) + Send + 'static,
    ) {
        let reply = reply_to(|runtime, outcome| {
            then(outcome.map(|Grant { buffers, copies, .. }| Borrowed {
                runtime: runtime.clone(),
                buffers,
                copies,
                returned: 0,
            }));
        });
        self.update(|scheduler| {
            scheduler.submit(Command { goal: Goal::Borrow, buffers, via, reply })
        });
    }
}

impl Buffer {
    /// Borrows this buffer alone, and blocks until it can be read.
    pub(crate) fn wait_to_borrow(&self) -> Result<Borrowed> {
        let (runtime, (pending, completer)) = (self.runtime(), Pending::channel());
        runtime.borrow(runtime.ids([self])?, None, |borrowed| completer.complete(borrowed));
        pending.wait()
    }
}

impl Borrowed {
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.runtime
    }

    /// Lets go of the first `count` buffers, whose copies must not be used again.
    pub(crate) fn return_first(&mut self, count: usize) {
        if count > self.returned {
            self.runtime.update(|it| it.buffers_returned(&self.buffers[self.returned..count]));
            self.returned = count;
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.runtime.update(|scheduler| scheduler.buffers_returned(&self.buffers[self.returned..]));
    }
}
