//! A caller's policy, held to the contract that the scheduler relies on.

use std::{cell::Cell, collections::HashSet, sync::Arc};

use super::{Policy, ReuseDistance};
use crate::{BufferId, FallbackKind, fallback::Fallbacks};

/// The default policy runs beside the caller's, to fill its gaps and to succeed it.
pub(crate) struct Guarded {
    theirs: Box<dyn Policy>,
    default: ReuseDistance,
    /// How many buffers are in the tier.
    count: usize,
    fuse: Fuse,
}

struct Fuse {
    is_blown: Cell<bool>,
    fallbacks: Arc<Fallbacks>,
}

impl Fuse {
    /// `None` from the first panic on.
    fn run<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        if self.is_blown.get() { None } else { self.run_anyway(call) }
    }

    fn run_anyway<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let outcome = device_backend::process::contain(call);
        if outcome.is_none() {
            self.is_blown.set(true);
            self.fallbacks.note(FallbackKind::DefaultPolicy, "the given one panicked".into());
        }
        outcome
    }
}

/// The caller's list of victims. Its destructor is the caller's code too.
struct Listed<'a> {
    list: Option<Box<dyn Iterator<Item = BufferId> + 'a>>,
    fuse: &'a Fuse,
}

impl Iterator for Listed<'_> {
    type Item = BufferId;

    fn next(&mut self) -> Option<BufferId> {
        self.fuse.run(|| self.list.as_mut()?.next())?
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.fuse.run_anyway(|| drop(self.list.take()));
    }
}

impl Guarded {
    pub(crate) fn new(theirs: Box<dyn Policy>, budget: u64, fallbacks: &Arc<Fallbacks>) -> Self {
        let fuse = Fuse { is_blown: false.into(), fallbacks: fallbacks.clone() };
        Self { theirs, default: ReuseDistance::new(budget), count: 0, fuse }
    }

    fn tell(&mut self, news: impl Fn(&mut dyn Policy)) {
        news(&mut self.default);
        self.fuse.run(|| news(&mut *self.theirs));
    }
}

impl Policy for Guarded {
    fn used(&mut self, id: BufferId) {
        self.tell(|policy| policy.used(id));
    }

    fn entered(&mut self, id: BufferId, len: usize) {
        self.count += 1;
        self.tell(|policy| policy.entered(id, len));
    }

    fn left(&mut self, id: BufferId) {
        self.count -= 1;
        self.tell(|policy| policy.left(id));
    }

    fn forget(&mut self, id: BufferId) {
        self.tell(|policy| policy.forget(id));
    }

    fn resized(&mut self, budget: u64) {
        self.tell(|policy| policy.resized(budget));
    }

    fn new_turn(&mut self) {
        self.tell(|policy| policy.new_turn());
    }

    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
        let theirs = Listed { list: self.fuse.run(|| self.theirs.victims()), fuse: &self.fuse };
        // The list may never end, and may name a buffer twice, or one that isn't here.
        let (all, mut seen) =
            (theirs.take(2 * self.count).chain(self.default.victims()), HashSet::new());
        Box::new(all.filter(move |&id| self.default.ranks(id) && seen.insert(id)))
    }

    fn is_hot(&self, id: BufferId) -> bool {
        self.fuse.run(|| self.theirs.is_hot(id)).unwrap_or_else(|| self.default.is_hot(id))
    }
}
