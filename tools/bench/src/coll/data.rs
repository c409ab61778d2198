//! Random inputs whose results are known. Writing an input is a `memcpy` and checking a result is
//! a `memcmp`, here as in `mpi_rank.c`, so both sides leave the caches alike.

use std::slice;

use memmap2::MmapMut;

use crate::Result;

/// The data repeats after this many elements. It is prime, so a misplaced chunk shows.
const PERIOD: usize = 4093;
const RANK_STEP: usize = 251;
const CALL_STEP: usize = 31;

pub(crate) struct Data {
    /// Two periods, so that one starts at every offset.
    values: Vec<f32>,
    sums: Vec<f32>,
    turn: usize,
}

impl Data {
    /// Values have 16 bits, so their sums are exact in any order.
    pub(crate) fn new(ranks: usize) -> Self {
        let mut state = 1_u32;
        let next = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((state >> 16) + 1) as f32 / 1024.0
        };
        let values = (0..PERIOD).map(next).collect::<Vec<_>>().repeat(2);
        let sum = |i| (0..ranks).map(|rank| values[(i + rank * RANK_STEP) % PERIOD]).sum();
        Self { sums: (0..2 * PERIOD).map(sum).collect(), values, turn: 0 }
    }

    /// Changes every input, so that an old result can't pass. Returns how often it has.
    pub(crate) fn next_turn(&mut self) -> usize {
        self.turn += 1;
        self.turn
    }

    pub(crate) fn fill(&self, rank: usize, input: &mut [f32]) {
        let period = self.input(rank, 0);
        for piece in input.chunks_mut(PERIOD) {
            piece.copy_from_slice(&period[..piece.len()]);
        }
    }

    /// A period of the input of `rank`, from `offset` on.
    pub(crate) fn input(&self, rank: usize, offset: usize) -> &[f32] {
        &self.values[self.start(rank * RANK_STEP + offset)..][..PERIOD]
    }

    /// A period of the sum of all inputs, from `offset` on.
    pub(crate) fn sum(&self, offset: usize) -> &[f32] {
        &self.sums[self.start(offset)..][..PERIOD]
    }

    fn start(&self, offset: usize) -> usize {
        (self.turn * CALL_STEP + offset) % PERIOD
    }
}

/// Checks that `found` repeats `period`.
pub(crate) fn expect(found: &[f32], period: &[f32]) -> Result {
    if found.chunks(PERIOD).all(|piece| bits(period).starts_with(bits(piece))) {
        return Ok(());
    }
    let pairs = found.iter().zip(period.iter().cycle());
    Err(match pairs.enumerate().find(|(_, (a, b))| a.to_bits() != b.to_bits()) {
        Some((at, (a, b))) => format!("element {at} of {} is {a}, not {b}", found.len()).into(),
        None => "the result changed after the call had returned".into(),
    })
}

pub(crate) fn floats(map: &mut MmapMut) -> &mut [f32] {
    // SAFETY: a mapping starts on a page, any bits are an `f32`, and the borrow is handed on.
    unsafe { slice::from_raw_parts_mut(map.as_mut_ptr().cast(), map.len() / size_of::<f32>()) }
}

fn bits(values: &[f32]) -> &[u32] {
    // SAFETY: the two types have one layout, and any bits are a `u32`.
    unsafe { slice::from_raw_parts(values.as_ptr().cast(), values.len()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_right_sum_passes_and_a_stale_or_damaged_one_does_not() {
        let mut data = Data::new(3);
        let (mut sum, mut input) = (vec![0.0; 10_000], vec![0.0; 10_000]);
        for rank in [2, 0, 1] {
            data.fill(rank, &mut input);
            sum.iter_mut().zip(&input).for_each(|(sum, value)| *sum += value);
        }
        expect(&sum, data.sum(0)).unwrap();
        expect(&sum[5000..], data.sum(5000)).unwrap();
        sum[9999] += 1.0;
        assert!(expect(&sum, data.sum(0)).unwrap_err().to_string().contains("element 9999"));
        data.next_turn();
        assert!(expect(&sum[..2], data.sum(0)).is_err());
    }
}
