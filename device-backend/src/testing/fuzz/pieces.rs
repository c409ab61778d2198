//! An input as a list of fields or words, and the values that are worth trying in one.
//!
//! mutatis inserts, removes and swaps the pieces. Its own numbers are uniform, so they would never
//! land beside a limit, where a parser's arithmetic goes wrong.

use mutatis::{Candidates, Context, Generate, Mutate, Result, Rng, mutators};

pub(super) type Piece = Vec<u8>;

const PUNCTUATION: [&str; 24] = [
    "", " ", "\n", "\r", "\t", "\0", "\"", "\\", "/", "../", ".", ",", ";", "-", "+", "[", "{",
    "[]", "{}", "null", "1e9", "0.5", "\u{feff}", "\u{e9}",
];

/// Headers keep their counts and lengths this near the start.
const HEADER_LEN: usize = 48;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Binary,
    Text,
}

impl Format {
    /// Text is cut into words, numbers and signs. Each `round` cuts bytes into fields of another width,
    /// and every other one leaves what follows the header in one piece.
    pub(super) fn split(self, input: &[u8], round: usize) -> Vec<Piece> {
        let is_same_word = |a: &u8, b: &u8| {
            [u8::is_ascii_digit, u8::is_ascii_alphabetic].iter().any(|is| is(a) && is(b))
        };
        match self {
            Self::Text => input.chunk_by(is_same_word).map(Piece::from).collect(),
            Self::Binary => {
                let reach = [input.len(), input.len().min(HEADER_LEN)][round % 2];
                let (fields, rest) = input.split_at(reach);
                fields.chunks([8, 1, 4, 8, 2][round % 5]).chain([rest]).map(Piece::from).collect()
            }
        }
    }
}

/// Changes a list of pieces, or cuts it short. `known` are the pieces of the valid inputs.
pub(super) fn mutator(format: Format, known: &[Piece]) -> impl Mutate<Vec<Piece>> {
    mutators::vec(Values { format, known }).or(Cut)
}

struct Cut;

impl Mutate<Vec<Piece>> for Cut {
    fn mutate(&mut self, candidates: &mut Candidates<'_>, pieces: &mut Vec<Piece>) -> Result<()> {
        (0..pieces.len()).try_for_each(|len| {
            candidates.mutation(|_| {
                pieces.truncate(len);
                Ok(())
            })
        })
    }
}

struct Values<'a> {
    format: Format,
    known: &'a [Piece],
}

impl Values<'_> {
    /// The piece's value, if it is a number.
    fn read(&self, piece: &[u8]) -> Option<u128> {
        match self.format {
            Format::Binary => (piece.len() <= 8).then(|| u128::from_le_bytes(super::fitted(piece))),
            Format::Text => str::from_utf8(piece).ok()?.parse().ok(),
        }
    }

    fn write(&self, number: u128, width: usize) -> Piece {
        match self.format {
            Format::Binary => number.to_le_bytes()[..width].into(),
            Format::Text => number.to_string().into(),
        }
    }
}

impl Mutate<Piece> for Values<'_> {
    fn mutate(&mut self, candidates: &mut Candidates<'_>, piece: &mut Piece) -> Result<()> {
        // A failing input is shrunk by removing pieces alone.
        if candidates.shrink() || piece.is_empty() {
            return Ok(());
        }
        candidates
            .mutation_group(2, |context, _| self.generate(context).map(|new| *piece = new))?;
        candidates.mutation(|context| {
            *piece = piece.repeat(pick(context.rng(), &[0, 0, 2, 300 / piece.len()]));
            Ok(())
        })?;
        let Some(old) = self.read(piece) else { return Ok(()) };
        // Most of a parser's checks are on numbers, so they are chosen more often.
        candidates.mutation_group(12, |context, _| {
            *piece = self.write(number_to_try(context.rng(), old), piece.len());
            Ok(())
        })
    }
}

impl Generate<Piece> for Values<'_> {
    fn generate(&mut self, context: &mut Context) -> Result<Piece> {
        let rng = context.rng();
        let start = rng.gen_index(self.known.len()).unwrap_or(0);
        Ok(match rng.gen_u8() % 8 {
            0 => vec![rng.gen_u8()],
            1..4 => pick(rng, &PUNCTUATION).into(),
            4..7 => self.known[start].clone(),
            _ => self.known[start..].iter().take(rng.gen_u8().into()).flatten().copied().collect(),
        })
    }
}

/// One near the old, a small one, or one near a power of two.
fn number_to_try(rng: &mut Rng, old: u128) -> u128 {
    let (small, power) = (rng.gen_u8() % 32, 1 << (rng.gen_u8() % 65));
    let limit = pick(rng, &[0, 1 << 8, 1 << 32, 1 << 61, 1 << 63, 1 << 64]);
    let multiple = old.wrapping_mul(pick(rng, &[2, 8, 1 << 32, 1 << 61]));
    let centre = pick(rng, &[old, old ^ power, multiple, small.into(), power, limit]);
    centre.wrapping_add_signed(pick(rng, &[-8, -1, -1, 0, 0, 0, 1]))
}

fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    *rng.choose(among).expect("no list here is empty")
}
