//! A group of 64 values, taken apart and put together.

use super::lanes::{LINE, Lanes, fetch_ahead};

/// The parts of a group, in the order in which a block stores them.
pub(super) struct Group<L: Lanes, const EXTRA: usize> {
    /// Each byte of the rotated values but the top one. A narrow type leaves some unused.
    pub(super) low: [L::Line; 3],
    pub(super) extra: [u64; EXTRA],
    pub(super) symbols: L::Line,
}

impl<L: Lanes, const EXTRA: usize> Group<L, EXTRA> {
    #[inline(always)]
    pub(super) fn split<const WIDTH: usize>(lanes: L, values: &[[u8; LINE]; WIDTH]) -> Self {
        let mut lines = [lanes.load(&values[0]); 4];
        for at in 0..WIDTH {
            fetch_ahead(&values[at]);
            lines[at] = lanes.rotate::<WIDTH>(lanes.load(&values[at]), 1);
        }
        let [a, b, c, d] = lines;
        let (low, mut symbols) = match WIDTH {
            1 => ([a; 3], a),
            2 => {
                let [low, top] = lanes.unzip(a, b);
                ([low; 3], top)
            }
            _ => {
                let (front, back) = (lanes.unzip(a, b), lanes.unzip(c, d));
                let [first, third] = lanes.unzip(front[0], back[0]);
                let [second, top] = lanes.unzip(front[1], back[1]);
                ([first, second, third], top)
            }
        };
        let mut extra = [0; EXTRA];
        for bits in &mut extra {
            (symbols, *bits) = lanes.pop_bits(symbols);
        }
        Self { low, extra, symbols }
    }

    #[inline(always)]
    pub(super) fn join<const WIDTH: usize>(self, lanes: L, values: &mut [[u8; LINE]; WIDTH]) {
        let (mut top, [first, second, third]) = (self.symbols, self.low);
        for bit in (0..EXTRA).rev() {
            top = lanes.push_bits(top, self.extra[bit]);
        }
        let lines = match WIDTH {
            1 => [top; 4],
            2 => {
                let [a, b] = lanes.zip(first, top);
                [a, b, a, b]
            }
            _ => {
                let (even, odd) = (lanes.zip(first, third), lanes.zip(second, top));
                let ([a, b], [c, d]) = (lanes.zip(even[0], odd[0]), lanes.zip(even[1], odd[1]));
                [a, b, c, d]
            }
        };
        for at in 0..WIDTH {
            fetch_ahead(&values[at]);
            lanes.store(lanes.rotate::<WIDTH>(lines[at], 8 * WIDTH - 1), &mut values[at]);
        }
    }
}

/// A bit for each value that a group has, if `left` values remain from its start. It has some.
#[inline(always)]
pub(super) fn present(left: usize) -> u64 {
    u64::MAX >> LINE.saturating_sub(left)
}
