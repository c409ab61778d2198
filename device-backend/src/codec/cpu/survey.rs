//! The choice of a block's header. Samples choose the kind and the symbols, and a pass over the
//! whole block counts them. So a sample that misleads costs room, and never makes a wrong header.

use std::cmp::Reverse;

use super::{
    group::Group,
    is_zeros,
    lanes::{Isa, Job, LINE, Lanes},
    sample,
};
use crate::codec::header::{BLOCK, Header, LEVELS, SHAPES, Shape};

/// The symbols of a header.
pub(super) const SYMBOLS: usize = 3 * LEVELS;

/// A block that would be longer than this isn't worth the time to code it.
const LONGEST: usize = BLOCK - BLOCK / 32;

/// Symbols, each with the number of a block's values that have it.
pub(super) type Counts = [(u8, usize); SYMBOLS];

pub(super) fn survey(isa: Isa, plain: &[u8; BLOCK], before: &Header) -> Header {
    if is_zeros(plain) {
        return Header::ZEROS;
    }
    let glance = sample::Glance::at(plain);
    let mut best = Header::PLAIN;
    // A kind whose best symbols are known.
    let mut settled = None;
    if let Some(shape) = before.shape().filter(|&shape| glance.suggests(shape)) {
        let counts = count(isa, plain, before, shape);
        best = header(before.kind, shape, counts);
        settled = leaves_little(shape, &counts).then_some(before.kind);
    }

    let (mut guess, mut limit) =
        (None, settled.map_or(LONGEST, |_| best.stored_len().min(LONGEST)));
    for (kind, shape) in (1..).zip(SHAPES) {
        if settled != Some(kind) && shape.shortest() < limit && glance.suggests(shape) {
            let estimate = header(kind, shape, sample::commonest(plain, shape));
            if estimate.stored_len() < limit {
                (guess, limit) = (Some((estimate, shape)), estimate.stored_len());
            }
        }
    }
    if let Some((guess, shape)) = guess.filter(|(guess, _)| adds_to(guess, &best)) {
        let counted = header(guess.kind, shape, count(isa, plain, &guess, shape));
        best = std::cmp::min_by_key(best, counted, Header::stored_len);
    }
    if best.stored_len() <= LONGEST { best } else { Header::PLAIN }
}

/// Whether other symbols could gain much. Each smaller exponent of real weights is half as common
/// as the one before, so all that the best nine leave out are about as many as the ninth has.
fn leaves_little(shape: Shape, counts: &Counts) -> bool {
    let counts = counts.map(|(_, count)| count);
    let rarest = counts.into_iter().min().unwrap_or(0);
    shape.values() - counts.into_iter().sum::<usize>() <= 2 * rarest + shape.values() / 256
}

/// Whether counting the symbols of `guess` would tell anything that `counted` doesn't.
fn adds_to(guess: &Header, counted: &Header) -> bool {
    let known = counted.symbols.as_flattened();
    guess.kind != counted.kind || guess.symbols.as_flattened().iter().any(|it| !known.contains(it))
}

/// The header that gives the commonest symbols the shortest codes.
fn header(kind: u8, shape: Shape, mut counts: Counts) -> Header {
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let (mut header, mut left) = (Header { kind, ..Header::ZEROS }, shape.values());
    for (level, counts) in counts.as_chunks::<3>().0.iter().enumerate() {
        left -= counts.iter().map(|it| it.1).sum::<usize>();
        header.symbols[level] = counts.map(|it| it.0);
        header.escapes[level] = u16::try_from(left).expect("a block has at most 2^15 values");
    }
    header
}

/// Counts a header's symbols exactly.
fn count(isa: Isa, plain: &[u8; BLOCK], header: &Header, shape: Shape) -> Counts {
    let symbols = std::array::from_fn(|at| header.symbols.as_flattened()[at]);
    let totals = isa.run(shape, Count { plain, symbols });
    // A kernel's header may have a symbol twice.
    let is_repeat = |at: usize| symbols[..at].iter().any(|&it| it == symbols[at]);
    std::array::from_fn(|at| (symbols[at], if is_repeat(at) { 0 } else { totals[at] }))
}

struct Count<'a> {
    plain: &'a [u8; BLOCK],
    symbols: [u8; SYMBOLS],
}

impl Job for Count<'_> {
    type Output = [usize; SYMBOLS];

    #[inline(always)]
    fn run<L: Lanes, const WIDTH: usize, const EXTRA: usize>(self, lanes: L) -> Self::Output {
        let mut totals = [0; SYMBOLS];
        for groups in self.plain.as_chunks::<LINE>().0.as_chunks().0.chunks(L::TALLY_LINES) {
            let mut tallies = [L::NO_TALLY; SYMBOLS];
            for values in groups {
                let line = Group::<L, EXTRA>::split::<WIDTH>(lanes, values).symbols;
                for (tally, &symbol) in tallies.iter_mut().zip(&self.symbols) {
                    *tally = lanes.tally(*tally, line, symbol);
                }
            }
            for at in 0..SYMBOLS {
                totals[at] += lanes.total(tallies[at]);
            }
        }
        totals
    }
}
