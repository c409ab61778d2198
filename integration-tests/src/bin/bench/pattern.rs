//! Gigabytes of random data at the cost of a copy: each piece is a window on one random block.

/// The length of a piece.
pub(crate) const PIECE: usize = 64 << 20;

/// How many pieces pass before one repeats.
const WINDOWS: usize = 4093;
/// A cache line more than a page, so that neighbouring pieces share no page's content.
const STEP: usize = 4096 + 64;

/// Each pattern has a seed of its own, so memory left by another can't pass for it.
pub(crate) struct Pattern(Vec<u8>);

impl Pattern {
    pub(crate) fn new() -> Self {
        let mut block = vec![0; PIECE + WINDOWS * STEP];
        fastrand::Rng::new().fill(&mut block);
        Self(block)
    }

    pub(crate) fn piece(&self, number: usize) -> &[u8] {
        &self.0[number % WINDOWS * STEP..][..PIECE]
    }

    pub(crate) fn fill(&self, bytes: &mut [u8]) {
        for (number, piece) in bytes.chunks_mut(PIECE).enumerate() {
            piece.copy_from_slice(&self.piece(number)[..piece.len()]);
        }
    }

    pub(crate) fn matches(&self, bytes: &[u8]) -> bool {
        bytes.chunks(PIECE).enumerate().all(|(number, piece)| self.piece(number).starts_with(piece))
    }
}
