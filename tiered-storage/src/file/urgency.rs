//! Who waits for a job, and the queue that serves those jobs first.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

/// Counts raises, so that a queue looks through its background jobs only after one.
static RAISES: AtomicU64 = AtomicU64::new(0);

/// Whether someone waits for a job. Clones share the answer.
#[derive(Debug, Clone)]
pub(crate) struct Urgency(Arc<AtomicBool>);

impl Urgency {
    /// Someone waits.
    pub(crate) fn demand() -> Self {
        Self(Arc::new(AtomicBool::new(true)))
    }

    /// No one waits yet: a prefetch or a write-back.
    pub(crate) fn background() -> Self {
        Self(Arc::new(AtomicBool::new(false)))
    }

    /// Someone now waits. This wakes no one: a job is only ever queued behind work in flight, and
    /// the end of that work is the first moment at which the order matters.
    pub(crate) fn raise(&self) {
        if !self.0.swap(true, Ordering::AcqRel) {
            RAISES.fetch_add(1, Ordering::Release);
        }
    }

    pub(crate) fn is_demand(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

/// Demand before background, and each in order of arrival.
#[derive(Debug, Default)]
pub(super) struct UrgencyQueue<T> {
    demand: VecDeque<T>,
    background: VecDeque<(T, Urgency)>,
    raises_seen: u64,
}

impl<T: Copy> UrgencyQueue<T> {
    pub(super) fn push(&mut self, value: T, urgency: Urgency) {
        if urgency.is_demand() {
            self.promote_raised();
            self.demand.push_back(value);
        } else {
            self.background.push_back((value, urgency));
        }
    }

    pub(super) fn front(&mut self) -> Option<T> {
        self.promote_raised();
        self.demand.front().or(self.background.front().map(|(value, _)| value)).copied()
    }

    pub(super) fn all(&self) -> Vec<T> {
        self.demand.iter().chain(self.background.iter().map(|(value, _)| value)).copied().collect()
    }

    /// Removes what `front` last returned.
    pub(super) fn pop(&mut self) {
        if self.demand.pop_front().is_none() {
            self.background.pop_front();
        }
    }

    fn promote_raised(&mut self) {
        let raises = RAISES.load(Ordering::Acquire);
        if raises != self.raises_seen {
            self.raises_seen = raises;
            self.background.retain(|(value, urgency)| {
                let raised = urgency.is_demand();
                if raised {
                    self.demand.push_back(*value);
                }
                !raised
            });
        }
    }
}
