//! One block on the CPU.
//!
//! The survey, the encoder and the decoder are each written once, in safe code over the operations
//! in `lanes/`. Tests hold them against `reference.rs`.

mod decode;
mod encode;
mod group;
mod lanes;
#[cfg(test)]
pub(super) mod reference;
mod sample;
mod scratch;
mod survey;
#[cfg(test)]
mod tests;

use self::lanes::{Isa, LINE};
use super::{BLOCK, Header};
use crate::Result;

/// Whether this CPU has vector code for the blocks. Without it, coding is slower than a disk.
pub fn is_vectorised() -> bool {
    Isa::chosen() != Isa::Portable
}

/// Chooses a block's header. `before` is the previous block's header, which is tried first to save
/// time.
///
/// A block stays plain unless its code is at least a thirty-second shorter.
pub fn survey_block(plain: &[u8; BLOCK], before: &Header) -> Header {
    survey::survey(Isa::chosen(), plain, before)
}

/// Writes a block's stored bytes. `out` must have the header's [length](Header::stored_len).
///
/// # Errors
///
/// [`Error::Changed`](crate::Error::Changed) if the header doesn't match the bytes.
pub fn encode_block(plain: &[u8; BLOCK], header: &Header, out: &mut [u8]) -> Result<()> {
    encode::encode(Isa::chosen(), plain, header, out)
}

/// Decodes a block from exactly its stored bytes. They need not be trusted.
///
/// # Errors
///
/// [`Error::Damaged`](crate::Error::Damaged) if the bytes don't match their header or their length.
pub fn decode_block(stored: &[u8], plain: &mut [u8; BLOCK]) -> Result<()> {
    decode::decode(Isa::chosen(), stored, plain)
}

fn is_zeros(plain: &[u8; BLOCK]) -> bool {
    // The C library's comparison is vector code in any build, and stops at the first difference.
    plain[..LINE] == [0; LINE] && plain[LINE..] == plain[..BLOCK - LINE]
}
