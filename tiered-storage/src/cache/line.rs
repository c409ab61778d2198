//! The order among the calls that wait for room on the host. Pure.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// Later calls may pass one that waits for this long.
const PATIENCE: Duration = Duration::from_millis(50);

/// Who asks for room.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Taker {
    Load,
    /// `copying` is the room that it has taken for pages which aren't the writer's yet. It is `None` if
    /// no page is coded, so that the writer needs no room.
    Put {
        copying: Option<u64>,
    },
    /// All others may be waiting for its work, so it gives way to nobody.
    Writer,
}

#[derive(Default)]
pub(super) struct Line {
    next: u64,
    /// By ticket: since when it waits, and whether loads are in its way as well as puts.
    waiting: BTreeMap<u64, (Instant, bool)>,
}

impl Line {
    /// Whether an earlier call has waited so long that this one must let it go first.
    pub(super) fn must_yield(&self, taker: Taker, ticket: Option<u64>, now: Instant) -> bool {
        let mut earlier = self.waiting.range(..ticket.unwrap_or(u64::MAX)).map(|it| it.1);
        taker != Taker::Writer
            && earlier.any(|&(since, lacks_room)| {
                now - since >= PATIENCE && (lacks_room || taker != Taker::Load)
            })
    }

    /// Gives a call a ticket unless it has one, and notes why it waits.
    pub(super) fn wait(&mut self, ticket: &mut Option<u64>, lacks_room: bool, now: Instant) {
        self.next += 1;
        let entry = self.waiting.entry(*ticket.get_or_insert(self.next));
        entry.or_insert((now, lacks_room)).1 = lacks_room;
    }

    pub(super) fn leave(&mut self, ticket: u64) {
        self.waiting.remove(&ticket);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUT: Taker = Taker::Put { copying: None };

    #[test]
    fn later_calls_pass_a_waiting_one_only_for_a_while() {
        let (mut line, mut first, mut second) = (Line::default(), None, None);
        let (start, late) = (Instant::now(), Instant::now() + PATIENCE);
        line.wait(&mut first, false, start);
        assert!(!line.must_yield(PUT, None, start) && line.must_yield(PUT, None, late));
        // A put that only the writer holds up leaves room for loads.
        assert!(!line.must_yield(Taker::Load, None, late));
        line.wait(&mut first, true, late);
        line.wait(&mut second, false, late);
        assert!(line.must_yield(Taker::Load, second, late) && !line.must_yield(PUT, first, late));
        assert!(!line.must_yield(Taker::Writer, None, late));
        line.leave(first.unwrap());
        assert!(!line.must_yield(PUT, second, late));
    }
}
