//! The format of one block.

/// The plain bytes of a block.
pub const BLOCK: usize = 32 << 10;

/// How many times a symbol can escape to a further level.
pub(super) const LEVELS: usize = 3;

/// The first 16 bytes of a stored block, which decide the length of the rest.
///
/// Each value is rotated left by one bit, which brings its exponent to the top. The top byte, less
/// the kind's *extra* low bits, is the value's *symbol*.
///
/// | Bytes | Hold |
/// |---|---|
/// | 0 | The kind: 0 zeros, 1 bf16, 2 f32, 3 f16, 4 FP8 e4m3, 5 FP8 e5m2, 255 plain |
/// | 1 to 9 | Three symbols for each of three levels |
/// | 10 to 15 | How many values escape each level, as little-endian `u16`s |
///
/// A block of zeros is its header alone. A plain block is its [`BLOCK`] bytes, with no header. Any
/// other is shorter than that, and its header is followed by:
///
/// 1. For each byte of a rotated value but the top one, lowest first: that byte of every value.
/// 2. For each extra bit, lowest first: that bit of every value, from bit 0 of a byte up.
/// 3. The levels. The first has every value, and each other those that escaped the one before, in
///    order. A value's code is the first place of its symbol among the level's three, or 3 to
///    escape. Each 64 values take two little-endian `u64`s: their codes' low bits, then the high.
/// 4. The symbol of each value that escaped the last level, in a byte.
///
/// Zeros fill each level and the last part up to a multiple of 16 bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Header {
    pub(super) kind: u8,
    pub(super) symbols: [[u8; 3]; LEVELS],
    pub(super) escapes: [u16; LEVELS],
}

/// How the values of a kind are split.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    /// A value's bytes.
    pub(super) width: usize,
    /// The low bits of the top byte that aren't part of the symbol.
    pub(super) extra: usize,
}

/// The shape of each kind, from kind 1 on.
pub(super) const SHAPES: [Shape; 5] = [
    Shape { width: 2, extra: 0 },
    Shape { width: 4, extra: 0 },
    Shape { width: 2, extra: 3 },
    Shape { width: 1, extra: 4 },
    Shape { width: 1, extra: 3 },
];

impl Shape {
    pub(super) fn values(self) -> usize {
        BLOCK / self.width
    }

    /// The bytes before the first level.
    pub(super) fn levels_at(self) -> usize {
        Header::LEN + self.values() * (self.width - 1) + self.values() / 8 * self.extra
    }

    /// The length of a block in which no value escapes.
    pub(super) fn shortest(self) -> usize {
        self.levels_at() + level_len(self.values())
    }
}

/// The bytes of a level that has `count` values.
pub(super) fn level_len(count: usize) -> usize {
    count.div_ceil(64) * 16
}

impl Header {
    /// The header of a block that doesn't shrink, and is stored as it is.
    pub const PLAIN: Self = Self { kind: u8::MAX, ..Self::ZEROS };
    pub(super) const ZEROS: Self =
        Self { kind: 0, symbols: [[0; 3]; LEVELS], escapes: [0; LEVELS] };
    /// The length of a stored header, with which every coded block starts.
    pub const LEN: usize = 16;

    /// The length of the block as it is stored: a multiple of 16, and at most [`BLOCK`].
    pub fn stored_len(&self) -> usize {
        match self.shape() {
            Some(shape) => self.coded_len(shape).min(BLOCK),
            None if self.kind == Self::ZEROS.kind => Self::LEN,
            None => BLOCK,
        }
    }

    pub(super) fn shape(&self) -> Option<Shape> {
        SHAPES.get(usize::from(self.kind).checked_sub(1)?).copied()
    }

    fn coded_len(&self, shape: Shape) -> usize {
        let [second, third, last] = self.escapes.map(usize::from);
        shape.shortest() + level_len(second) + level_len(third) + last.next_multiple_of(16)
    }

    /// Parses the bytes that [`to_bytes`](Self::to_bytes) returns.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Self {
        let symbols = [1, 4, 7].map(|at| [bytes[at], bytes[at + 1], bytes[at + 2]]);
        let escapes = [10, 12, 14].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        Self { kind: bytes[0], symbols, escapes }
    }

    /// Returns the header as it is stored.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [self.kind; Self::LEN];
        bytes[1..10].copy_from_slice(self.symbols.as_flattened());
        bytes[10..].copy_from_slice(self.escapes.map(u16::to_le_bytes).as_flattened());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BF16: Header =
        Header { kind: 1, symbols: [[1, 2, 3], [4, 5, 6], [7, 8, 9]], escapes: [4097, 576, 17] };

    #[test]
    fn a_header_is_stored_as_documented() {
        let bytes = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 16, 64, 2, 17, 0];
        assert_eq!((BF16.to_bytes(), Header::from_bytes(&bytes)), (bytes, BF16));
        assert_eq!(BF16.stored_len(), 16 + 16_384 + 4096 + 65 * 16 + 9 * 16 + 32);
    }

    #[test]
    fn no_header_is_longer_than_its_plain_bytes() {
        for kind in 0..=u8::MAX {
            let len = Header { kind, escapes: [u16::MAX; 3], ..BF16 }.stored_len();
            assert_eq!(len, if kind == 0 { Header::LEN } else { BLOCK });
        }
    }
}
