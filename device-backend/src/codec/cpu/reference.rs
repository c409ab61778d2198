//! The format, a value at a time. It is slow and plain to read, and tests hold the rest against it.

use crate::{
    Error, Result,
    codec::header::{BLOCK, Header, LEVELS, SHAPES, Shape, level_len},
};

/// A value's bytes, rotated. Any beyond its width mean nothing.
#[inline]
fn rotated(bytes: &[u8]) -> [u8; 4] {
    let mut value = 0;
    for &byte in bytes.iter().rev() {
        value = value << 8 | u32::from(byte);
    }
    (value << 1 | value >> (8 * bytes.len() - 1)).to_le_bytes()
}

fn symbols(plain: &[u8], Shape { width, extra }: Shape) -> impl Iterator<Item = u8> {
    plain.chunks(width).map(move |value| rotated(value)[width - 1] >> extra)
}

/// The shortest header that there is.
pub(crate) fn survey(plain: &[u8; BLOCK]) -> Header {
    if plain.iter().all(|&byte| byte == 0) {
        return Header::ZEROS;
    }
    let best = |kind| best_of_kind(plain, kind);
    let headers = [Header::PLAIN].into_iter().chain((1..).zip(SHAPES).map(best));
    headers.min_by_key(Header::stored_len).expect("there is the plain one")
}

pub(super) fn best_of_kind(plain: &[u8; BLOCK], (kind, shape): (u8, Shape)) -> Header {
    let mut counts: Vec<_> = (0..=u8::MAX).map(|symbol| (symbol, 0u16)).collect();
    symbols(plain, shape).for_each(|symbol| counts[usize::from(symbol)].1 += 1);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    let symbols = [0, 3, 6].map(|at| [0, 1, 2].map(|place| counts[at + place].0));
    let escapes = [3, 6, 9].map(|at| counts[at..].iter().map(|it| it.1).sum());
    Header { kind, symbols, escapes }
}

pub(crate) fn encode(plain: &[u8; BLOCK], header: &Header, out: &mut [u8]) -> Result<()> {
    if header.stored_len() != out.len() {
        return Err(Error::LengthMismatch { from: header.stored_len(), to: out.len() });
    }
    if out.len() == BLOCK {
        out.copy_from_slice(plain);
        return Ok(());
    }
    out.fill(0);
    out[..Header::LEN].copy_from_slice(&header.to_bytes());
    let Some(shape @ Shape { width, extra }) = header.shape() else {
        return plain.iter().all(|&byte| byte == 0).then_some(()).ok_or(Error::Changed);
    };
    let values = shape.values();
    let (low, bits) = out[Header::LEN..].split_at_mut(values * (width - 1));
    for (at, value) in plain.chunks(width).map(rotated).enumerate() {
        (0..width - 1).for_each(|byte| low[byte * values + at] = value[byte]);
        (0..extra).for_each(|bit| set(bits, bit * values + at, value[width - 1] >> bit & 1));
    }
    let (mut left, mut out): (Vec<_>, _) =
        (symbols(plain, shape).collect(), &mut out[shape.levels_at()..]);
    for (table, escapes) in header.symbols.iter().zip(header.escapes) {
        let level;
        (level, out) = out.split_at_mut(level_len(left.len()));
        for (at, symbol) in left.iter().enumerate() {
            let code = (0..3).find(|&code| table[usize::from(code)] == *symbol).unwrap_or(3u8);
            set(level, at / 64 * 128 + at % 64, code & 1);
            set(level, at / 64 * 128 + 64 + at % 64, code >> 1);
        }
        left.retain(|symbol| !table.contains(symbol));
        if left.len() != usize::from(escapes) {
            return Err(Error::Changed);
        }
    }
    out[..left.len()].copy_from_slice(&left);
    Ok(())
}

pub(crate) fn decode(stored: &[u8], plain: &mut [u8; BLOCK]) -> Result<()> {
    if stored.len() == BLOCK {
        plain.copy_from_slice(stored);
        return Ok(());
    }
    let header = Header::from_bytes(stored.first_chunk().ok_or(Error::Damaged)?);
    if header.stored_len() != stored.len() {
        return Err(Error::Damaged);
    }
    let Some(shape @ Shape { width, extra }) = header.shape() else {
        plain.fill(0);
        return Ok(());
    };
    let values = shape.values();
    let [second, third, last] = header.escapes.map(usize::from);
    let (counts, mut end) = ([values, second, third], stored.len() - last.next_multiple_of(16));
    let mut symbols = stored[end..][..last].to_vec();
    for level in (0..LEVELS).rev() {
        end -= level_len(counts[level]);
        let (codes, mut escaped) = (&stored[end..], symbols.iter());
        let symbol = |at: usize| {
            let bit = |plane: usize| get(codes, at / 64 * 128 + plane * 64 + at % 64);
            let code = usize::from(bit(0) | bit(1) << 1);
            header.symbols[level].get(code).or_else(|| escaped.next()).copied()
        };
        let found = (0..counts[level]).map(symbol).collect::<Option<Vec<_>>>();
        symbols = found.filter(|_| escaped.len() == 0).ok_or(Error::Damaged)?;
    }
    let (low, bits) = stored[Header::LEN..].split_at(values * (width - 1));
    for (at, value) in plain.chunks_mut(width).enumerate() {
        let mut bytes = [0; 4];
        (0..width - 1).for_each(|byte| bytes[byte] = low[byte * values + at]);
        bytes[width - 1] = symbols[at] << extra;
        (0..extra).for_each(|bit| bytes[width - 1] |= get(bits, bit * values + at) << bit);
        let rotated = u32::from_le_bytes(bytes);
        let bytes = (rotated >> 1 | rotated << (8 * width - 1)).to_le_bytes();
        (0..width).for_each(|byte| value[byte] = bytes[byte]);
    }
    Ok(())
}

#[inline]
fn set(bits: &mut [u8], at: usize, bit: u8) {
    bits[at / 8] |= bit << (at % 8);
}

#[inline]
fn get(bits: &[u8], at: usize) -> u8 {
    bits[at / 8] >> (at % 8) & 1
}
