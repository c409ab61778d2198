//! Which of a pass's buffers stay on the device, and which stream.

/// The overhead of one lease, as the bytes that could be uploaded in that time.
const LEASE: u64 = 20 << 20;
/// The window holds one item that is in use and three on their way, unless the budget is tight.
const WINDOWS: [u64; 2] = [4, 2];
/// An item that is so many times shorter than the longest that streams isn't worth its lease.
const SMALL: u64 = 8;

/// Buffers that a pass leases together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Item {
    /// The room that they take.
    pub len: u64,
    /// How often a pass leases them.
    pub uses: u32,
}

/// A division of a device budget between the items that stay, and a window for the rest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    /// For each item, whether it stays on the device.
    pub stays: Vec<bool>,
    /// The bytes of the budget through which the other items stream.
    pub window: u64,
}

impl Choice {
    /// Chooses which items stay within `budget`. Give the items in their order of use.
    ///
    /// The items that stream are spread evenly over the pass, so that uploads run all the time.
    /// Short items are preferred, since they need a smaller window, unless they are so short that
    /// the overhead of their leases outweighs that. Items that are used several times stay if they
    /// can.
    ///
    /// ```
    /// # use tiered_storage::{Choice, Item};
    /// let layer = [32 << 20, 112 << 20].map(|len| Item { len, uses: 1 });
    /// let choice = Choice::new(&layer.repeat(32), 4400 << 20);
    /// assert_eq!(choice.window, 4 * (32 << 20));
    /// assert!(choice.stays.chunks(2).all(|layer| layer[1]));
    /// ```
    pub fn new(items: &[Item], budget: u64) -> Self {
        let total = items.iter().fold(0, |sum, it| it.len.saturating_add(sum));
        if total <= budget {
            return Self { stays: vec![true; items.len()], window: 0 };
        }
        let mut lens: Vec<_> = items.iter().map(|it| it.len).collect();
        lens.sort_unstable();
        // Lengths that are nearly the same would give nearly the same choice.
        lens.reverse();
        lens.dedup_by(|shorter, longer| *shorter >= *longer - *longer / 16);
        let pools = [(2, 1), (SMALL, 1), (SMALL, u32::MAX), (u64::MAX, u32::MAX)];
        let best_with = |depth: u64| {
            let choices = lens.iter().flat_map(|&longest| {
                pools.into_iter().filter_map(move |(small, uses)| {
                    let may_stream = |it: &Item| {
                        it.uses <= uses && (longest / small..=longest).contains(&it.len)
                    };
                    Self::spread(items, total, budget, longest.checked_mul(depth)?, may_stream)
                })
            });
            choices.min_by_key(|it| it.cost(items))
        };
        let nothing_stays = || Self { stays: vec![false; items.len()], window: budget };
        WINDOWS.into_iter().find_map(best_with).unwrap_or_else(nothing_stays)
    }

    /// `None` if the items that may stream aren't enough.
    fn spread(
        items: &[Item],
        total: u64,
        budget: u64,
        window: u64,
        may_stream: impl Fn(&Item) -> bool,
    ) -> Option<Self> {
        let needed = total - budget.checked_sub(window)?;
        let mut pool: u64 = items.iter().filter(|it| may_stream(it)).map(|it| it.len).sum();
        (pool >= needed).then_some(())?;
        // An item's time is taken to go with its length.
        let (mut passed, mut streamed) = (0, 0);
        let stays = |item: &Item| {
            passed += item.len;
            if !may_stream(item) {
                return true;
            }
            pool -= item.len;
            let due = u128::from(needed) * u128::from(passed) / u128::from(total);
            let is_due = u128::from(streamed + item.len / 2) <= due;
            let streams = streamed < needed && (is_due || streamed + pool < needed);
            streamed += if streams { item.len } else { 0 };
            !streams
        };
        Some(Self { stays: items.iter().map(stays).collect(), window })
    }

    fn cost(&self, items: &[Item]) -> u64 {
        let streamed = items.iter().zip(&self.stays).filter(|(_, stays)| !**stays);
        let cost = |it: &Item| it.len.saturating_add(LEASE).saturating_mul(it.uses.max(1).into());
        streamed.fold(0, |sum, (it, _)| cost(it).saturating_add(sum))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn llama() -> Vec<Item> {
        let layer = [0, 32, 8, 8, 32, 0, 112, 112, 112].map(|it| it * MIB + 8192);
        layer.repeat(32).into_iter().chain([250 * MIB]).map(|len| Item { len, uses: 1 }).collect()
    }

    fn streamed(items: &[Item], stays: &[bool]) -> u64 {
        items.iter().zip(stays).filter(|it| !it.1).map(|it| it.0.len).sum()
    }

    #[test]
    fn a_model_that_nearly_fits_streams_little_more_than_is_missing_from_every_quarter() {
        let items = llama();
        let total: u64 = items.iter().map(|it| it.len).sum();
        for percent in [97, 90, 50, 15] {
            let budget = total / 100 * percent;
            let Choice { stays, window } = Choice::new(&items, budget);
            let moved = streamed(&items, &stays);
            assert!(moved < total - budget + window + 120 * MIB, "{percent}");
            assert!(window < if percent < 97 { 450 } else { 130 } * MIB, "{percent}");
            for (items, stays) in items.chunks_exact(72).zip(stays.chunks_exact(72)) {
                assert!(
                    streamed(items, stays).abs_diff(moved / 4) <= (moved / 12).max(120 * MIB),
                    "{percent}"
                );
            }
        }
    }

    #[test]
    fn an_item_that_is_used_twice_stays() {
        let mut items = vec![Item { len: MIB, uses: 1 }; 40];
        items[7].uses = 2;
        assert!((6..40).all(|budget| Choice::new(&items, budget * MIB).stays[7]));
    }

    #[test]
    fn what_stays_leaves_a_window_for_two_of_whatever_streams() {
        let mut random = fastrand::Rng::with_seed(20);
        for _ in 0..2000 {
            let item = |_| Item { len: 512 << random.u32(0..12), uses: random.u32(1..3) };
            let items: Vec<_> = (0..30).map(item).collect();
            let total: u64 = items.iter().map(|it| it.len).sum();
            let budget = random.u64(0..total * 5 / 4);
            let Choice { stays, window } = Choice::new(&items, budget);
            assert!(total - streamed(&items, &stays) + window <= budget);
            let fits = |(it, &stays): (&Item, _)| stays || 2 * it.len <= window;
            assert!(window == budget || items.iter().zip(&stays).all(fits));
        }
    }
}
