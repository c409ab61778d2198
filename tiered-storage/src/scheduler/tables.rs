//! The buffers that row caches keep rows of. A change would leave those stale, so it is refused.

use super::{Request, Scheduler};
use crate::{
    BufferId, Error, Result,
    state::{Access, Goal},
};

impl Scheduler {
    /// The buffer must be borrowed, so that no write is under way.
    pub(crate) fn add_row_cache(&mut self, id: BufferId) {
        *self.row_caches.entry(id).or_default() += 1;
    }

    pub(crate) fn remove_row_cache(&mut self, id: BufferId) {
        let others = self.row_caches.remove(&id).map(|count| count - 1);
        self.row_caches.extend(others.filter(|&it| it > 0).map(|count| (id, count)));
    }

    /// A request is asked at each of its steps, since it may have waited from before the cache.
    #[inline]
    pub(super) fn check_tables(&self, request: &Request) -> Result<()> {
        let changes = matches!(
            request.command.goal,
            Goal::Lease(_, Access::Write) | Goal::Fill(_) | Goal::Discard | Goal::Idle
        );
        if !changes || self.row_caches.is_empty() {
            return Ok(());
        }
        match request.members.iter().find(|id| self.row_caches.contains_key(id)) {
            Some(&id) => Err(Error::Cached { buffer: self.entries[id].describe(id) }),
            None => Ok(()),
        }
    }
}
