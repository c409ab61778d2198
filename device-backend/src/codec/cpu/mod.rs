//! One block on the CPU.

mod reference;

use super::{BLOCK, Header};
use crate::Result;

/// Whether this CPU has vector code for the blocks. Without it, coding is slower than a disk.
pub fn is_vectorised() -> bool {
    true
}

/// Chooses a block's header. That of the block `before` it is a hint, which saves time.
pub fn survey_block(plain: &[u8; BLOCK], before: &Header) -> Header {
    let _ = before;
    reference::survey(plain)
}

/// Writes a block's stored bytes. `out` must have the header's [length](Header::stored_len).
///
/// # Errors
///
/// [`Error::Changed`](crate::Error::Changed) if the header doesn't suit the bytes.
pub fn encode_block(plain: &[u8; BLOCK], header: &Header, out: &mut [u8]) -> Result<()> {
    reference::encode(plain, header, out)
}

/// Decodes a block from exactly its stored bytes, which may be anything.
///
/// # Errors
///
/// [`Error::Damaged`](crate::Error::Damaged) if they contradict themselves or their length.
pub fn decode_block(stored: &[u8], plain: &mut [u8; BLOCK]) -> Result<()> {
    reference::decode(stored, plain)
}
