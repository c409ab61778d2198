//! The arithmetic of a fingerprint.
//!
//! Each word gives a term that depends on its place, and the terms are added. So the parts of a
//! range can be summed in any order, by any number of threads.

const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// A 64-bit hash for detecting that bytes have changed.
/// [`Stream::fingerprint`](crate::Stream::fingerprint) returns the same number for the same bytes, on
/// any device.
///
/// A change within one word of 8 bytes is always detected. Any other change, such as swapped rows, is
/// missed about once in 2<sup>64</sup> times. The hash isn't cryptographic. A later release may compute
/// it differently, so don't store it.
///
/// ```
/// use device_backend::fingerprint;
///
/// assert_ne!(fingerprint(b"one row.another."), fingerprint(b"another.one row."));
/// ```
pub fn fingerprint(bytes: &[u8]) -> u64 {
    finish(sum(bytes, 0), bytes.len())
}

/// The sum of the terms of a part that starts `offset` bytes, a multiple of 8, into its range.
pub(super) fn sum(part: &[u8], offset: usize) -> u64 {
    let (mut key, mut sum) = ((offset as u64 / 8).wrapping_mul(STEP), 0u64);
    let mut add = |word: [u8; 8]| {
        key = key.wrapping_add(STEP);
        sum = sum.wrapping_add(mix(u64::from_le_bytes(word).wrapping_add(key)));
    };
    let mut rest = part;
    while let Some((word, after)) = rest.split_first_chunk() {
        add(*word);
        rest = after;
    }
    if !rest.is_empty() {
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        add(last);
    }
    sum
}

/// Mixes in the length, so that trailing zeros differ from the padding of the last word.
pub(super) fn finish(sum: u64, len: usize) -> u64 {
    sum.wrapping_add(mix(len as u64))
}

/// The finaliser of `SplitMix64`: one to one, and each bit of the input flips half of the output.
fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::testing::pattern;

    #[test]
    fn every_flip_of_one_or_two_bits_gives_another_fingerprint() {
        for mut bytes in [vec![0; 43], vec![0xff; 43], pattern(43, 1)] {
            let mut seen = HashSet::from([fingerprint(&bytes)]);
            for high in 0..bytes.len() * 8 {
                for low in 0..=high {
                    let bits = HashSet::from([low, high]);
                    let flip = |bytes: &mut [u8]| {
                        bits.iter().for_each(|bit| bytes[bit / 8] ^= 1 << (bit % 8));
                    };
                    flip(&mut bytes);
                    assert!(seen.insert(fingerprint(&bytes)), "bits {low} and {high}");
                    flip(&mut bytes);
                }
            }
        }
    }

    #[test]
    fn places_and_lengths_count() {
        let bytes = pattern(1024, 2);
        let turned = (0..1024).map(|by| fingerprint(&[&bytes[by..], &bytes[..by]].concat()));
        assert_eq!(turned.collect::<HashSet<_>>().len(), 1024);
        let zeros = (0..100).map(|len| fingerprint(&vec![0; len]));
        assert_eq!(zeros.collect::<HashSet<_>>().len(), 100);
    }

    #[test]
    fn zeros_give_the_published_outputs_of_splitmix64() {
        assert_eq!(sum(&[0; 8], 0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(sum(&[0; 8], 8), 0x6e78_9e6a_a1b9_65f4);
    }
}
