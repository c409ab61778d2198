//! Seeded floating-point data, for the tests of the lossless code and of what uses it.

use std::{f32::consts::TAU, sync::OnceLock};

use half::{bf16, f16};

use super::{mix, pattern};
use crate::codec::BLOCK;

/// A type that the code knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Float {
    /// 8 bits of exponent, and 7 of mantissa.
    Bf16,
    /// 8 and 23.
    F32,
    /// 5 and 10.
    F16,
    /// 4 and 3.
    E4m3,
    /// 5 and 2.
    E5m2,
}

impl Float {
    /// In the order of a header's kinds, from 1 on.
    pub const ALL: [Self; 5] = [Self::Bf16, Self::F32, Self::F16, Self::E4m3, Self::E5m2];

    /// A value's bytes.
    pub fn width(self) -> usize {
        [2, 4, 2, 1, 1][self as usize]
    }

    /// The bits below the exponent.
    pub fn mantissa(self) -> usize {
        [7, 23, 10, 3, 2][self as usize]
    }

    /// Bit patterns that a round trip must keep: all that there are, but for f32. That has each
    /// sign and exponent with the mantissas that make zeros, subnormals, infinities and both NaNs.
    pub fn patterns(self) -> Vec<u32> {
        if self != Self::F32 {
            return (0..1 << (8 * self.width())).collect();
        }
        let mantissas = [0, 1, 0x7fff, 0x8000, 0x3f_ffff, 0x40_0000, 0x40_0001, 0x7f_ffff];
        (0..512).flat_map(|top| mantissas.map(|mantissa| top << 23 | mantissa)).collect()
    }

    /// Normal values to draw from, since making each anew is slow. An f32 has its top half here.
    fn population(self) -> &'static [u16] {
        static MADE: [OnceLock<Vec<u16>>; 5] = [const { OnceLock::new() }; 5];
        let value = |index| {
            let [radius, angle, ..] = quarters(mix(index)).map(|it| (f32::from(it) + 0.5) / 65536.);
            let normal = (-2. * radius.ln()).sqrt() * (TAU * angle).cos();
            match self {
                Self::Bf16 | Self::F32 => bf16::from_f32(normal * 0.02).to_bits(),
                Self::F16 => f16::from_f32(normal * 0.02).to_bits(),
                // FP8 weights are scaled to fill their range. Both types are cut from an f16.
                Self::E4m3 => {
                    let bits = f16::from_f32(normal * 0.3).to_bits();
                    bits >> 8 & 0x80 | bits >> 7 & 0x7f
                }
                Self::E5m2 => f16::from_f32(normal * 80.).to_bits() >> 8,
            }
        };
        MADE[self as usize].get_or_init(|| (0..1 << 16).map(value).collect())
    }
}

#[expect(clippy::cast_possible_truncation, reason = "each takes 16 of the bits")]
#[inline]
fn quarters(word: u64) -> [u16; 4] {
    [word as u16, (word >> 16) as u16, (word >> 32) as u16, (word >> 48) as u16]
}

/// `len` bytes of weights from a normal distribution. The last value may be cut short.
pub fn normal(float: Float, len: usize, seed: u64) -> Vec<u8> {
    let population: &[u16; 1 << 16] = float.population().try_into().expect("that is its length");
    let draw = |random: u16| u64::from(population[usize::from(random)]);
    let mut words = vec![[0; 8]; len.div_ceil(8)];
    for (word, index) in words.iter_mut().zip(mix(seed) >> 1..) {
        let random = mix(index);
        let [a, b, c, d] = quarters(random);
        let four = draw(a) | draw(b) << 16 | draw(c) << 32 | draw(d) << 48;
        let values = match float {
            Float::Bf16 | Float::F16 => four,
            Float::F32 => four & 0xffff_0000_ffff_0000 | random & 0x0000_ffff_0000_ffff,
            Float::E4m3 | Float::E5m2 => {
                let [a, b, c, d] = quarters(mix(random));
                four | draw(a) << 8 | draw(b) << 24 | draw(c) << 40 | draw(d) << 56
            }
        };
        *word = values.to_le_bytes();
    }
    let mut bytes = words.into_flattened();
    bytes.truncate(len);
    bytes
}

/// Whole blocks of weights with each of the type's [patterns](Float::patterns) among them, so thinly
/// that every block still shrinks. It is about 2 MiB for the 16-bit types, and less for the others.
pub fn every_pattern(float: Float, seed: u64) -> Vec<u8> {
    // Odd, so that patterns fall on every lane.
    const STRIDE: usize = 17;
    let (patterns, width) = (float.patterns(), float.width());
    let mut bytes = normal(float, (patterns.len() * STRIDE * width).next_multiple_of(BLOCK), seed);
    for (values, bits) in bytes.chunks_exact_mut(STRIDE * width).zip(patterns.iter().cycle()) {
        values[..width].copy_from_slice(&bits.to_le_bytes()[..width]);
    }
    bytes
}

/// `len` bytes as a region might hold them: stretches of weights of any type, at other scales, with
/// a wider spread or pruned, and of zeros, noise, integers and one repeated value. A stretch is up
/// to four blocks long, and starts anywhere in a block.
pub fn mixture(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len + 4 * BLOCK);
    while bytes.len() < len {
        let seed = mix(mix(seed) ^ bytes.len() as u64);
        let [sort, float, words, _] = quarters(seed).map(usize::from);
        let (float, len) = (Float::ALL[float % 5], (words % (BLOCK / 2) + 1) * 8);
        let mantissa = float.mantissa();
        bytes.extend(match sort % 12 {
            0 | 1 => normal(Float::Bf16, len, seed),
            2 | 3 => normal(float, len, seed),
            4 => altered(float, len, seed, |bits, _| bits.wrapping_add(seed << mantissa)),
            5 => altered(float, len, seed, |bits, it| bits.wrapping_sub((it % 6) << mantissa)),
            6 => altered(float, len, seed, |bits, it| bits * (it % 2)),
            7 => altered(float, len, seed, |_, it| it % (2 << (seed % 15))),
            8 => altered(float, len, seed, |_, _| seed),
            9 => pattern(len, seed),
            _ => vec![0; len],
        });
    }
    bytes.truncate(len);
    bytes
}

/// Normal weights, each replaced by what `alter` makes of its bits and a random number.
fn altered(float: Float, len: usize, seed: u64, alter: impl Fn(u64, u64) -> u64) -> Vec<u8> {
    let (mut bytes, bits) = (normal(float, len, seed), 8 * float.width());
    let mask = (1 << bits) - 1;
    for (word, index) in bytes.as_chunks_mut().0.iter_mut().zip(seed >> 1..) {
        let (old, random, mut new) = (u64::from_le_bytes(*word), mix(index), 0);
        for at in (0..64).step_by(bits) {
            new |= (alter(old >> at & mask, random >> at & mask) & mask) << at;
        }
        *word = new.to_le_bytes();
    }
    bytes
}
