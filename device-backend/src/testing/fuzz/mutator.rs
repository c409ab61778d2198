//! Small random changes that keep most of an input's structure.

use std::ops::Range;

use crate::testing::mix;

const LONGEST: usize = 4096;

const ODD_TOKENS: [&str; 24] = [
    "", " ", "\n", "\r", "\t", "\0", "\"", "\\", "/", "../", ".", ",", ";", "-", "+", "[", "{",
    "[]", "{}", "null", "1e9", "0.5", "\u{feff}", "\u{e9}",
];

pub(super) struct Mutator(u64);

impl Mutator {
    pub(super) fn new(seed: u64) -> Self {
        Self(seed)
    }

    #[expect(clippy::cast_possible_truncation, reason = "`usize` has 64 bits")]
    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        mix(self.0) as usize % bound.max(1)
    }

    pub(super) fn pick<'a, T>(&mut self, among: &'a [T]) -> &'a T {
        &among[self.below(among.len())]
    }

    pub(super) fn change_bytes(&mut self, input: &mut Vec<u8>, donor: &[u8]) {
        let width = *self.pick(&[1, 2, 4, 8, 8]);
        // Headers keep their counts and lengths near the start.
        let reach = *self.pick(&[input.len(), input.len().min(48)]);
        let start = self.below(reach) / width * width;
        let field = start..input.len().min(start + width);
        match self.below(12) {
            0 => input.truncate(start),
            1 => replace(input, start..start, &donor[self.span(donor.len(), 16)]),
            2 => replace(input, field, &[]),
            3 | 4 => replace(input, field.clone(), donor.get(field).unwrap_or_default()),
            5 | 6 if !field.is_empty() => {
                input[start + self.below(field.len())] ^= 1 << self.below(8)
            }
            _ => {
                let old = u128::from_le_bytes(super::fitted(&input[field.clone()]));
                replace(input, field.clone(), &self.number(old).to_le_bytes()[..field.len()]);
            }
        }
    }

    pub(super) fn change_text(&mut self, input: &mut Vec<u8>, donor: &[u8]) {
        let (ours, theirs) = (tokens(input), tokens(donor));
        let token = self.tokens(&ours, 1);
        let numbers: Vec<_> = ours.iter().filter(|it| input[it.start].is_ascii_digit()).collect();
        match self.below(12) {
            0 => self.change_bytes(input, donor),
            1 => replace(input, self.tokens(&ours, 8), &[]),
            2 => replace(input, token, &donor[self.tokens(&theirs, 1)]),
            3 => replace(input, token.start..token.start, &donor[self.tokens(&theirs, 48)]),
            4 => {
                let repeated = input[self.tokens(&ours, 4)].repeat(*self.pick(&[1, 2, 30, 300]));
                replace(input, token.end..token.end, &repeated);
            }
            5 => replace(input, token.start..token.start, self.pick(&ODD_TOKENS).as_bytes()),
            6.. if self.below(6) > 0 && !numbers.is_empty() => {
                let digits = (*self.pick(&numbers)).clone();
                let old = String::from_utf8_lossy(&input[digits.clone()]).parse().unwrap_or(0);
                replace(input, digits, self.number(old).to_string().as_bytes());
            }
            _ => replace(input, token, self.pick(&ODD_TOKENS).as_bytes()),
        }
    }

    /// One near the old, a small one, or one near a limit, where arithmetic goes wrong.
    fn number(&mut self, old: u128) -> u128 {
        let centre = match self.below(5) {
            0 => old,
            1 => old.wrapping_mul(*self.pick(&[2, 8, 1 << 32, 1 << 61])),
            2 => self.below(32) as u128,
            3 => 1 << self.below(65),
            _ => *self.pick(&[0, 1 << 8, 1 << 32, 1 << 61, 1 << 63, 1 << 64]),
        };
        centre.wrapping_add_signed(*self.pick(&[-8, -1, -1, 0, 0, 0, 1]))
    }

    fn span(&mut self, len: usize, longest: usize) -> Range<usize> {
        let start = self.below(len);
        start..len.min(start + 1 + self.below(longest))
    }

    /// The bytes of a run of tokens.
    fn tokens(&mut self, tokens: &[Range<usize>], longest: usize) -> Range<usize> {
        let run = &tokens[self.span(tokens.len(), longest)];
        run.first().zip(run.last()).map_or(0..0, |(first, last)| first.start..last.end)
    }
}

/// Runs of digits, runs of letters, and single other bytes.
fn tokens(text: &[u8]) -> Vec<Range<usize>> {
    let is_same = |a: &u8, b: &u8| {
        [u8::is_ascii_digit, u8::is_ascii_alphabetic].iter().any(|is| is(a) && is(b))
    };
    let mut end = 0;
    let range = |token: &[u8]| {
        end += token.len();
        end - token.len()..end
    };
    text.chunk_by(is_same).map(range).collect()
}

fn replace(input: &mut Vec<u8>, range: Range<usize>, with: &[u8]) {
    input.splice(range, with.iter().copied());
    input.truncate(LONGEST);
}
