//! The events that haven't been passed to a policy yet.
//!
//! Ranking a buffer chases pointers, and for a set of thousands takes as long as the rest of its
//! lease. Only a search for victims needs the ranking, so the news can wait until the caller has
//! been answered.

use super::Policy;
use crate::BufferId;

#[derive(Clone, Copy)]
pub(crate) enum News {
    Used(BufferId),
    Entered(BufferId, usize),
    Left(BufferId),
    Forgotten(BufferId),
    NewTurn,
}

pub(crate) struct Journal {
    policy: Box<dyn Policy>,
    news: Vec<News>,
}

impl Journal {
    pub(crate) fn new(policy: Box<dyn Policy>) -> Self {
        Self { policy, news: Vec::new() }
    }

    #[inline]
    pub(crate) fn note(&mut self, news: News) {
        self.news.push(news);
    }

    pub(crate) fn backlog(&self) -> usize {
        self.news.len()
    }

    pub(crate) fn catch_up(&mut self) {
        for news in self.news.drain(..) {
            match news {
                News::Used(id) => self.policy.used(id),
                News::Entered(id, len) => self.policy.entered(id, len),
                News::Left(id) => self.policy.left(id),
                News::Forgotten(id) => self.policy.forget(id),
                News::NewTurn => self.policy.new_turn(),
            }
        }
    }

    pub(crate) fn resize(&mut self, budget: u64) {
        self.catch_up();
        self.policy.resized(budget);
    }

    /// It must have caught up.
    pub(crate) fn policy(&self) -> &dyn Policy {
        debug_assert!(self.news.is_empty());
        &*self.policy
    }
}
