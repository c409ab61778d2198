//! The kernels' arguments, which must match the structs in `kernels/gpu/codec/`.

use std::{
    ffi::{CStr, c_void},
    ops::Range,
    ptr,
};

use crate::{
    DevicePtr,
    codec::{BLOCK, Header, Layout},
};

/// The blocks of one launch: about as many as an [`Expansion`] can place in the 4 KiB of parameters
/// that every driver takes, less the 256 bytes that HIP adds.
pub(super) const MOST_BLOCKS: usize = 1728;
const STARTS_TO_A_BASE: usize = 32;

/// The device memory that the decoder's teams use to order their writes, in bytes, rounded up.
pub(super) const TURNS: usize = 256;

/// A kernel, with its argument.
#[derive(Debug, Clone, Copy)]
#[expect(missing_docs, reason = "each is named for its kernel")]
pub enum CodecCall<'a> {
    Survey(&'a Survey),
    Encode(&'a Encoding),
    Expand(&'a Expansion),
}

impl CodecCall<'_> {
    /// The kernels' names.
    pub const NAMES: [&'static CStr; 3] = [c"codec_survey", c"codec_encode", c"codec_expand"];
    /// The threads of a team.
    pub const THREADS: u32 = 256;

    /// The kernel's place among the [names](Self::NAMES), and its argument.
    pub fn parts(self) -> (usize, *const c_void) {
        match self {
            Self::Survey(argument) => (0, ptr::from_ref(argument).cast()),
            Self::Encode(argument) => (1, ptr::from_ref(argument).cast()),
            Self::Expand(argument) => (2, ptr::from_ref(argument).cast()),
        }
    }
}

/// The argument of the survey kernel, which writes the header of each block.
#[derive(Debug)]
#[repr(C)]
pub struct Survey {
    pub(super) plain: DevicePtr,
    pub(super) headers: DevicePtr,
    pub(super) blocks: usize,
}

/// The bytes of a *piece*: a block to encode. The plain rest counts as one more, which the
/// encoding's length cuts short.
pub(super) const PIECE: usize = 32;

/// Describes a block whose stored bytes start at `start`, for an encoding whose output starts at
/// `from`.
pub(super) fn piece(header: Header, start: usize, from: usize) -> [u8; PIECE] {
    let (ahead, behind): (i32, i32) =
        (narrow(start.saturating_sub(from)), narrow(from.saturating_sub(start)));
    let mut piece = [0; PIECE];
    piece[..Header::LEN].copy_from_slice(&header.to_bytes());
    piece[Header::LEN..][..4].copy_from_slice(&(ahead - behind).to_le_bytes());
    piece
}

/// The argument of the encode kernel, which writes `len` stored bytes, some from each piece. A team
/// takes at most as many pieces as it has threads.
#[derive(Debug)]
#[repr(C)]
pub struct Encoding {
    /// The plain bytes of the first piece.
    pub(super) plain: DevicePtr,
    pub(super) pieces: DevicePtr,
    pub(super) out: DevicePtr,
    pub(super) changed: DevicePtr,
    pub(super) piece_count: u32,
    pub(super) len: u32,
}

/// The argument of the decode kernel, which decodes blocks in place or into other memory. All earlier
/// blocks must have been decoded.
///
/// The blocks' offsets are in the argument itself, since a read of pinned memory would queue behind the
/// uploads.
#[derive(Debug)]
#[repr(C)]
pub struct Expansion {
    pub(super) plain: DevicePtr,
    stored: DevicePtr,
    turns: DevicePtr,
    damaged: DevicePtr,
    blocks: u32,
    /// A block starts at the sum of its base and its start, in units of 16 bytes from `stored`.
    bases: [u32; MOST_BLOCKS / STARTS_TO_A_BASE + 1],
    /// One more than there are blocks, and three that fill the struct up.
    starts: [u16; MOST_BLOCKS + 4],
}

impl Expansion {
    /// `plain` and `stored` are where all of the layout's plain and stored bytes start.
    pub(super) fn new(
        (plain, stored): (DevicePtr, DevicePtr),
        layout: &Layout,
        blocks: Range<usize>,
        turns: DevicePtr,
        damaged: DevicePtr,
    ) -> Self {
        let first = layout.start(blocks.start);
        let units = |block| (layout.start(blocks.start + block) - first) / 16;
        let mut expansion = Self {
            plain: plain.add(blocks.start * BLOCK),
            stored: stored.add(first),
            turns,
            damaged,
            blocks: narrow(blocks.len()),
            bases: [0; _],
            starts: [0; _],
        };
        for block in 0..=blocks.len() {
            let base = units(block - block % STARTS_TO_A_BASE);
            expansion.bases[block / STARTS_TO_A_BASE] = narrow(base);
            expansion.starts[block] = narrow(units(block) - base);
        }
        expansion
    }
}

/// For the counts and offsets within one launch.
pub(super) fn narrow<T: TryFrom<usize>>(number: usize) -> T {
    T::try_from(number).ok().expect("a launch has few enough blocks")
}

#[cfg(test)]
mod tests {
    use super::*;

    const PTX: &str = include_str!("../../kernels/gpu/codec.ptx");

    #[test]
    fn the_embedded_kernels_take_our_arguments() {
        let sizes = [size_of::<Survey>(), size_of::<Encoding>(), size_of::<Expansion>()];
        for (name, size) in CodecCall::NAMES.into_iter().zip(sizes) {
            let parameter = format!("{}_param_0[{size}]", name.to_string_lossy());
            assert!(PTX.contains(&parameter) && size <= 4096 - 256, "{parameter}");
        }
        assert_eq!(PTX.matches(&format!(".maxntid {}, 1, 1", CodecCall::THREADS)).count(), 3);
    }

    /// A load through the cache of read-only data isn't ordered against the writes in place.
    #[test]
    fn the_embedded_kernels_use_neither_the_stack_nor_the_read_only_cache() {
        assert!(!PTX.contains(".local") && !PTX.contains("ld.global.nc"));
    }
}
