//! Room on the stack for the symbols that escape a block's first level.

use std::{mem::MaybeUninit, slice};

use super::lanes::LINE;
use crate::codec::BLOCK;

#[repr(align(64))]
pub(super) struct Scratch([MaybeUninit<u8>; BLOCK + LINE]);

impl Scratch {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self([MaybeUninit::uninit(); BLOCK + LINE])
    }

    /// Zeros for `count` symbols and a line more, so that a whole line starts at each symbol and at
    /// their end. It is usually an eighth of the room, and the rest stays out of the cache.
    pub(super) fn take(&mut self, count: usize) -> Option<&mut [u8]> {
        let room = self.0.get_mut(..count + LINE)?;
        // SAFETY: the pointer and the length are a slice's, whose bytes are all written first.
        unsafe {
            room.as_mut_ptr().write_bytes(0, room.len());
            Some(slice::from_raw_parts_mut(room.as_mut_ptr().cast(), room.len()))
        }
    }
}
