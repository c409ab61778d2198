//! Which tensors each rank streams: a run of neighbours, as a stage of a pipeline has.

use std::ops::Range;

use tiered_storage::{Checkpoint, Tensor};

/// One share for each rank, in order and of about equal bytes. Some may be empty.
pub(crate) fn of(model: &Checkpoint, ranks: usize) -> Vec<&[Tensor]> {
    let lens: Vec<_> = model.buffers().map(|buffer| buffer.len() as u64).collect();
    split(&lens, ranks).map(|share| &model.tensors()[share]).collect()
}

pub(crate) fn bytes(share: &[Tensor]) -> u64 {
    share.iter().map(|tensor| tensor.buffer().len() as u64).sum()
}

/// The bytes of the largest share.
pub(crate) fn most_bytes(model: &Checkpoint, ranks: usize) -> u64 {
    of(model, ranks).into_iter().map(bytes).max().unwrap_or(0)
}

/// A tensor goes to the rank in whose part of the bytes its middle lies.
fn split(lens: &[u64], ranks: usize) -> impl Iterator<Item = Range<usize>> {
    let total: u64 = lens.iter().sum();
    let (mut end, mut passed) = (0, 0);
    (1..=ranks).map(move |filled| {
        let (start, limit) = (end, total - total / ranks as u64 * (ranks - filled) as u64);
        while let Some(len) = lens.get(end).filter(|&len| passed + len / 2 <= limit) {
            (end, passed) = (end + 1, passed + len);
        }
        start..end
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tensor_is_in_one_share_and_no_share_is_a_tensor_over_its_part() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let (ranks, largest) = (random.usize(1..10), 1 << random.u32(..30));
            let lens: Vec<_> = (0..random.usize(..30)).map(|_| random.u64(..largest)).collect();
            assert!(split(&lens, ranks).flatten().eq(0..lens.len()), "{lens:?} {ranks}");
            let most = lens.iter().sum::<u64>() / ranks as u64 + ranks as u64 + largest;
            assert!(split(&lens, ranks).all(|share| lens[share].iter().sum::<u64>() <= most));
        }
    }
}
