//! Gigabytes of random data at the cost of a copy: each piece is a window on one random block.

/// The length of a piece.
pub(crate) const PIECE: usize = 64 << 20;

/// A cache line more than a page, so that neighbouring pieces share no page's content.
const STEP: usize = 4096 + 64;
/// Where windows can start. It isn't a multiple of the step, so 266,046 pass before one repeats.
const STARTS: usize = 4093 * STEP + 64;

/// Each pattern has a seed of its own, so memory left by another can't pass for it.
pub(crate) struct Pattern(Vec<u8>);

impl Pattern {
    pub(crate) fn new() -> Self {
        let mut block = vec![0; PIECE + STARTS];
        fastrand::Rng::new().fill(&mut block);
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
