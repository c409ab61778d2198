//! Gigabytes of random data at the cost of a copy: each piece is a window on one random block.

use std::{f32::consts::TAU, num::NonZero, thread};

use half::bf16;

/// The length of a piece.
pub(crate) const PIECE: usize = 64 << 20;

/// A cache line more than a page, so that neighbouring pieces share no page's content.
const STEP: usize = 4096 + 64;
/// Where windows can start. It isn't a multiple of the step, so 266,046 pass before one repeats.
const STARTS: usize = 4093 * STEP + 64;

/// Each pattern has a seed of its own, so memory left by another can't pass for it.
pub(crate) struct Pattern(Vec<u8>);

impl Pattern {
    /// Random bytes, which no code shrinks.
    pub(crate) fn new() -> Self {
        let mut block = vec![0; PIECE + STARTS];
        fastrand::Rng::new().fill(&mut block);
        Self(block)
    }

    /// A model's weights: bf16 values from a normal distribution, drawn on every core.
    pub(crate) fn weights() -> Self {
        let mut block = vec![0; PIECE + STARTS];
        let pairs = block.as_chunks_mut::<4>().0;
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        thread::scope(|scope| {
            for share in pairs.chunks_mut(pairs.len().div_ceil(cores)) {
                let mut random = fastrand::Rng::new();
                scope.spawn(move || share.fill_with(|| two_weights(&mut random)));
            }
        });
        Self(block)
    }

    /// The block that every piece is a window on.
    pub(crate) fn block(&self) -> &[u8] {
        &self.0
    }

    /// Where a piece starts in the block.
    pub(crate) fn start(number: usize) -> usize {
        number * STEP % STARTS
    }

    pub(crate) fn piece(&self, number: usize) -> &[u8] {
        &self.0[Self::start(number)..][..PIECE]
    }

    pub(crate) fn fill(&self, bytes: &mut [u8]) {
        for (number, piece) in bytes.chunks_mut(PIECE).enumerate() {
            piece.copy_from_slice(&self.piece(number)[..piece.len()]);
        }
    }

    /// Whether `bytes` are what [`fill`](Self::fill) puts at `offset`.
    pub(crate) fn has_at(&self, offset: usize, bytes: &[u8]) -> bool {
        let (number, within) = (offset / PIECE, offset % PIECE);
        let (head, rest) = bytes.split_at(bytes.len().min(PIECE - within));
        self.piece(number)[within..].starts_with(head)
            && rest.chunks(PIECE).zip(number + 1..).all(|(it, n)| self.piece(n).starts_with(it))
    }
}

/// Box and Muller's transform, at the deviation with which `transformers` initialises a Llama.
fn two_weights(random: &mut fastrand::Rng) -> [u8; 4] {
    const DEVIATION: f32 = 0.02;
    let radius = DEVIATION * (-2.0 * (1.0 - random.f32()).ln()).sqrt();
    let (sine, cosine) = (TAU * random.f32()).sin_cos();
    let [[a, b], [c, d]] = [sine, cosine].map(|it| bf16::from_f32(radius * it).to_le_bytes());
    [a, b, c, d]
}

#[cfg(test)]
mod tests {
    use device_backend::codec::Recipe;

    use super::*;

    const SAMPLE: usize = 1 << 20;

    #[test]
    fn random_bytes_do_not_shrink() {
        assert_eq!(Recipe::survey(&Pattern::new().piece(7)[..SAMPLE]).layout().saved(), 0);
    }

    #[test]
    fn weights_are_normal_in_every_piece() {
        let pattern = Pattern::weights();
        for sample in [&pattern.piece(1)[..SAMPLE], &pattern.piece(4092)[PIECE - SAMPLE..]] {
            let values = sample.as_chunks().0.iter().map(|it| bf16::from_le_bytes(*it).to_f64());
            let moment = |n| values.clone().map(|it| (it / 0.02).powi(n)).sum::<f64>();
            for (n, normal) in [(1, 0.0), (2, 1.0), (3, 0.0), (4, 3.0)] {
                let found = moment(n) / values.len() as f64;
                assert!((found - normal).abs() < 0.1, "moment {n} is {found}");
            }
        }
    }
}
