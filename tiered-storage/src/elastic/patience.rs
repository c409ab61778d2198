//! Decides when a budget that had to shrink may grow again. It counts passes, and reads no clock.

/// How many passes it waits at first, and at most.
const LEAST: u32 = 2;
const MOST: u32 = 128;

/// What may be done as a pass begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Chance {
    /// The memory was needed too recently.
    None,
    /// Take what is free.
    Free,
    /// Have the program give up what it only keeps in a cache, and then take what is free.
    Cached,
}

pub(super) struct Patience {
    /// How many passes must begin before it grows.
    wait: u32,
    /// How many have begun since it last gave way, and since it grew after that.
    since_squeeze: u32,
    since_growth: Option<u32>,
    /// When the cache is next worth emptying, in passes since it gave way.
    next_cached: u32,
}

impl Patience {
    pub(super) fn new() -> Self {
        Self { wait: LEAST, since_squeeze: MOST, since_growth: None, next_cached: 0 }
    }

    /// The budget had to shrink. If it had only just grown, every pass needs that memory, so it
    /// waits longer before it grows again.
    pub(super) fn gave_way(&mut self) {
        self.wait = match self.since_growth.take() {
            Some(passes) if passes <= LEAST => (self.wait * 4).min(MOST),
            Some(_) => LEAST,
            None => self.wait,
        };
        (self.since_squeeze, self.next_cached) = (0, self.wait);
    }

    pub(super) fn grew(&mut self) {
        self.since_growth.get_or_insert(0);
    }

    /// `is_squeezed` says that it has less than it once had.
    pub(super) fn begin_pass(&mut self, is_squeezed: bool) -> Chance {
        self.since_squeeze = self.since_squeeze.saturating_add(1);
        self.since_growth = self.since_growth.map(|it| it.saturating_add(1));
        if self.since_squeeze < self.wait {
            return Chance::None;
        }
        if !is_squeezed || self.since_squeeze < self.next_cached {
            return Chance::Free;
        }
        self.next_cached = self.since_squeeze.saturating_add(self.since_squeeze.min(MOST));
        Chance::Cached
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The passes at which the cache is emptied, if each try goes as `then` has it.
    fn tries(passes: u32, then: fn(&mut Patience)) -> Vec<u32> {
        let mut patience = Patience::new();
        patience.gave_way();
        let is_try = |_: &u32| {
            (patience.begin_pass(true) == Chance::Cached).then(|| then(&mut patience)).is_some()
        };
        (1..=passes).filter(is_try).collect()
    }

    #[test]
    fn memory_that_every_pass_needs_is_tried_ever_more_rarely() {
        let in_vain = |it: &mut Patience| {
            it.grew();
            it.gave_way();
        };
        assert_eq!(tries(300, in_vain), [2, 10, 42, 170, 298]);
    }

    #[test]
    fn so_is_a_cache_that_had_nothing_to_give() {
        assert_eq!(tries(400, |_| {}), [2, 4, 8, 16, 32, 64, 128, 256, 384]);
    }

    #[test]
    fn growth_that_lasts_restores_the_short_wait() {
        let mut patience = Patience { wait: MOST, ..Patience::new() };
        patience.grew();
        (0..10).for_each(|_| assert_eq!(patience.begin_pass(false), Chance::Free));
        patience.gave_way();
        assert_eq!([(); 2].map(|()| patience.begin_pass(true)), [Chance::None, Chance::Cached]);
    }
}
