//! One channel's shared memory, in which a message travels as a series of *frames*.
//!
//! | Offset | Holds | Written by |
//! |---|---|---|
//! | 0 | Which ends have given up in mid-message | Either |
//! | 128 | The frames and the bytes that have been taken, and the answer to an offer | The receiver |
//! | 256 | The IPC handle of an offer, and then the channel's name | The sender |
//! | 4 KiB | 144 descriptors, each with its frame's number | The sender |
//! | 40 KiB | The frames' data | The sender |

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    fence,
};

use crate::{
    Error, Result, TensorSpec,
    kernels::Stores,
    memory::{
        Memory,
        span::{Source, Target},
    },
    message::MAX_DIMS,
    transport::device::packed_handle::PackedHandle,
};

/// Enough for 64 messages that fill the data, however they are cut.
pub(super) const FRAMES: usize = 144;
pub(super) const DATA_LEN: usize = 512 << 10;
pub(super) const LEN: usize = DATA + DATA_LEN;

const WORD: usize = size_of::<usize>();
const IS_BROKEN: usize = 0;
const BY_RECEIVER: usize = 2;
const TAKEN_FRAMES: usize = 128 / WORD;
const TAKEN_BYTES: usize = TAKEN_FRAMES + 1;
const WANTS_IPC: usize = TAKEN_FRAMES + 2;
const HANDLE: usize = 256;
const NAME_LEN: usize = 512 / WORD;
const NAME: usize = 512 + WORD;
const DESCRIPTORS: usize = 4096;
const DESCRIPTOR_LEN: usize = 256;
const DATA: usize = DESCRIPTORS + FRAMES * DESCRIPTOR_LEN;

/// A descriptor's words: its number, its kind with the type and the number of dimensions, its
/// length, and then the shape or an offset.
const SHAPE: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Frame {
    /// A whole message, which follows its shape in the descriptor.
    Inline,
    /// That many bytes, which come next in the data.
    Data(usize),
    /// A large message in device memory. The receiver answers which way it wants it.
    Offer,
    /// Bytes in the sender's exported memory.
    Ipc { offset: usize, len: usize },
}

/// How far one end has come. Both counts only grow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Cursor {
    pub(super) frames: usize,
    pub(super) bytes: usize,
}

impl Cursor {
    /// Where the next data starts in the ring, and how much can follow before the ring's end.
    #[inline]
    pub(super) fn next_data(self) -> (usize, usize) {
        let start = self.bytes % DATA_LEN;
        (DATA + start, DATA_LEN - start)
    }

    /// Where the bytes of an inline message with that many dimensions start, and their room.
    #[inline]
    pub(super) fn next_inline(self, dims: usize) -> (usize, usize) {
        let start = (SHAPE + dims) * WORD;
        (self.descriptor() + start, DESCRIPTOR_LEN - start)
    }

    #[inline]
    fn descriptor(self) -> usize {
        DESCRIPTORS + self.frames % FRAMES * DESCRIPTOR_LEN
    }

    /// Each frame's data starts on a cache line.
    #[inline]
    pub(super) fn after(self, frame: Frame) -> Self {
        let len = if let Frame::Data(len) = frame { len.next_multiple_of(64) } else { 0 };
        Self { frames: self.frames.wrapping_add(1), bytes: self.bytes.wrapping_add(len) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Ring<'a>(pub(super) Target<'a>);

impl Ring<'_> {
    /// Resets the ring. It touches only the parts that have been written.
    pub(super) fn clear(self) {
        let numbers =
            (DESCRIPTORS..DATA).step_by(DESCRIPTOR_LEN).map(|offset| self.0.atomic(offset / WORD));
        let used = numbers.take_while(|number| number.load(Relaxed) != 0);
        let header = [IS_BROKEN, TAKEN_FRAMES, TAKEN_BYTES].map(|word| self.0.atomic(word));
        used.chain(header).for_each(|word| word.store(0, Relaxed));
    }

    pub(super) fn set_name(self, name: &[u8]) {
        self.0.set_word(NAME_LEN, name.len());
        self.0.part(NAME, name.len()).fill(Source::new(name), Stores::Cached);
    }

    pub(super) fn has_name(self, name: &[u8]) -> bool {
        let mut found = vec![0u8; name.len()];
        Target::new(&mut found).fill(self.0.part(NAME, name.len()).source(), Stores::Cached);
        self.0.word(NAME_LEN) == name.len() && found == name
    }

    /// Marks this end as broken. The other end ignores whatever this end writes afterwards.
    pub(super) fn mark_broken(self, is_receiver: bool) {
        self.0.atomic(IS_BROKEN).fetch_or(if is_receiver { BY_RECEIVER } else { 1 }, Release);
        fence(SeqCst);
    }

    /// Whether the receiver has given up, after which it never looks at the ring again.
    pub(super) fn is_given_up(self) -> bool {
        self.0.atomic(IS_BROKEN).load(Acquire) & BY_RECEIVER != 0
    }

    #[inline]
    pub(super) fn is_broken(self) -> bool {
        self.0.atomic(IS_BROKEN).load(Acquire) != 0
    }

    #[inline]
    pub(super) fn taken(self) -> Cursor {
        let [frames, bytes] = [TAKEN_FRAMES, TAKEN_BYTES].map(|at| self.0.atomic(at).load(Acquire));
        Cursor { frames, bytes }
    }

    #[inline]
    pub(super) fn set_taken(self, cursor: Cursor) {
        self.0.atomic(TAKEN_BYTES).store(cursor.bytes, Release);
        self.0.atomic(TAKEN_FRAMES).store(cursor.frames, Release);
    }

    /// It is seen once the offer has been taken.
    pub(super) fn answer(self, wants_ipc: bool) {
        self.0.atomic(WANTS_IPC).store(wants_ipc.into(), Relaxed);
    }

    pub(super) fn wants_ipc(self) -> bool {
        self.0.atomic(WANTS_IPC).load(Relaxed) != 0
    }

    pub(super) fn set_handle(self, handle: &PackedHandle) {
        handle.write(self.0.part(HANDLE, PackedHandle::LEN));
    }

    pub(super) fn handle(self) -> PackedHandle {
        PackedHandle::read(self.0.part(HANDLE, PackedHandle::LEN).source())
    }

    /// A message's first frame has its `spec`, and is no [`Frame::Ipc`].
    #[inline]
    pub(super) fn push(self, at: Cursor, frame: Frame, spec: Option<&TensorSpec>) {
        let descriptor = self.0.part(at.descriptor(), DESCRIPTOR_LEN);
        let (mut kind, len) = match frame {
            Frame::Inline => (0, 0),
            Frame::Data(len) => (1, len),
            Frame::Offer => (2, 0),
            Frame::Ipc { offset, len } => {
                descriptor.set_word(SHAPE, offset);
                (3, len)
            }
        };
        if let Some(spec) = spec {
            kind |= 1 << 8 | usize::from(spec.code()) << 16 | spec.shape().len() << 24;
            for (number, &len) in spec.shape().iter().enumerate() {
                descriptor.set_word(SHAPE + number, len);
            }
        }
        descriptor.set_word(1, kind);
        descriptor.set_word(2, len);
        descriptor.atomic(0).store(at.frames.wrapping_add(1), Release);
    }

    /// The frame at `at`, if it has been pushed. Its data lies inside the ring.
    #[inline]
    pub(super) fn frame(self, at: Cursor) -> Result<Option<(Frame, Option<TensorSpec>)>> {
        let descriptor = self.0.part(at.descriptor(), DESCRIPTOR_LEN);
        if descriptor.atomic(0).load(Acquire) != at.frames.wrapping_add(1) {
            return Ok(None);
        }
        let ([kind, is_first, code, dims, ..], len) =
            (descriptor.word(1).to_le_bytes(), descriptor.word(2));
        let frame = match kind {
            0 => Frame::Inline,
            1 if len <= at.next_data().1 => Frame::Data(len),
            2 => Frame::Offer,
            3 => Frame::Ipc { offset: descriptor.word(SHAPE), len },
            _ => return Err(nonsense()),
        };
        if is_first == 0 {
            return Ok(Some((frame, None)));
        }
        if usize::from(dims) > MAX_DIMS {
            return Err(nonsense());
        }
        let shape = (0..dims.into()).map(|number: usize| descriptor.word(SHAPE + number)).collect();
        Ok(Some((frame, Some(TensorSpec::from_code(code, shape).ok_or_else(nonsense)?))))
    }
}

#[cold]
pub(super) fn nonsense() -> Error {
    Error::Corrupt { reason: "a channel holds an invalid frame".into() }
}

#[cfg(test)]
mod tests {
    use device_backend::testing::fuzz;

    use super::*;
    use crate::DType;

    #[test]
    fn a_mutated_descriptor_is_refused_or_is_a_frame_inside_the_ring() {
        let mut memory = vec![0usize; LEN / WORD];
        let ring = Ring(Target::new(&mut memory));
        let at = Cursor { frames: 2 * FRAMES - 1, bytes: 2 * DATA_LEN - 4096 };
        let descriptor = ring.0.part(at.descriptor(), DESCRIPTOR_LEN);
        let spec = |shape: &[usize]| Some(TensorSpec::new(DType::F4, shape).unwrap());
        let samples = [
            (Frame::Inline, spec(&[])),
            (Frame::Inline, spec(&[1; MAX_DIMS])),
            (Frame::Data(4096), spec(&[3, 1 << 20])),
            (Frame::Data(1), None),
            (Frame::Offer, spec(&[1 << 30])),
            (Frame::Ipc { offset: 512, len: 1 << 20 }, None),
        ]
        .map(|(frame, spec)| {
            ring.push(at, frame, spec.as_ref());
            assert_eq!(ring.frame(at).unwrap(), Some((frame, spec)));
            let mut bytes = [0u8; DESCRIPTOR_LEN];
            Target::new(&mut bytes).fill(descriptor.source(), Stores::Cached);
            bytes
        });
        fuzz::bytes(&samples, |bytes| {
            descriptor.fill(Source::new(&fuzz::fitted::<DESCRIPTOR_LEN>(bytes)), Stores::Cached);
            let Ok(Some((frame, spec))) = ring.frame(at) else { return false };
            if let Frame::Data(len) = frame {
                assert!(at.next_data().0 + len <= LEN);
            }
            if let Some(spec) = &spec {
                assert_eq!(&TensorSpec::new(spec.dtype(), spec.shape()).unwrap(), spec);
                let (start, room) = at.next_inline(spec.shape().len());
                assert!(start + room <= DATA);
            }
            ring.push(at, frame, spec.as_ref());
            assert_eq!(ring.frame(at).unwrap(), Some((frame, spec)));
            true
        });
    }
}
