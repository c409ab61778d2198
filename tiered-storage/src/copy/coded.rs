//! Surveying, encoding and decoding on the CPU, for copies that may lie in pieces.

use std::{ops::Range, slice};

use device_backend::codec::{
    BLOCK, Header, Layout, Recipe, decode_block, encode_block, survey_block,
};

use super::{BufferCopy, Extent};
use crate::Result;

/// One of the two ways in which a buffer's bytes can be laid out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Plain,
    Stored,
}

impl Form {
    pub(crate) fn other(self) -> Self {
        if self == Self::Plain { Self::Stored } else { Self::Plain }
    }

    /// The bytes of a run of blocks. What follows the last whole block counts as one more.
    pub(crate) fn bytes(self, layout: &Layout, blocks: Range<usize>) -> Range<usize> {
        let start = |block| match self {
            Self::Plain => layout.plain_len().min(block * BLOCK),
            Self::Stored if block > layout.blocks() => layout.stored_len(),
            Self::Stored => layout.start(block),
        };
        start(blocks.start)..start(blocks.end)
    }

    /// The blocks that some bytes touch, counted as for [`bytes`](Self::bytes).
    pub(crate) fn blocks(self, layout: &Layout, bytes: &Range<usize>) -> Range<usize> {
        match self {
            Self::Plain => bytes.start / BLOCK..bytes.end.div_ceil(BLOCK),
            Self::Stored => {
                let whole = layout.blocks_in(bytes);
                whole.start..whole.end + usize::from(bytes.end > layout.start(layout.blocks()))
            }
        }
    }

    /// The bytes of the other form that it takes to make `part` of this one.
    pub(crate) fn source_of(self, layout: &Layout, part: &Range<usize>) -> Range<usize> {
        self.other().bytes(layout, self.blocks(layout, part))
    }
}

/// Chooses the headers of the whole blocks in `plain`.
///
/// # Safety
///
/// It must be valid host memory, which nothing writes to.
pub(crate) unsafe fn survey(plain: &BufferCopy) -> Vec<Header> {
    let (mut source, mut before) = (Cursor::new(plain), Header::PLAIN);
    let next = |_| {
        // SAFETY: the caller's promise.
        before = survey_block(whole(unsafe { source.read(BLOCK) }), &before);
        before
    };
    (0..plain.stored_len / BLOCK).map(next).collect()
}

/// Writes `part` of a buffer's bytes in `form` to `target`. `source` holds
/// [what that takes](Form::source_of).
///
/// # Safety
///
/// Both must be valid host memory. Nothing may write to the source, or else touch the target.
pub(crate) unsafe fn convert(
    recipe: &Recipe,
    form: Form,
    part: Range<usize>,
    source: &BufferCopy,
    target: &BufferCopy,
) -> Result<()> {
    let layout = recipe.layout();
    assert_eq!(source.stored_len, form.source_of(layout, &part).len());
    assert_eq!(target.stored_len, part.len());
    let (mut source, mut target) = (Cursor::new(source), Cursor::new(target));
    for block in form.blocks(layout, &part) {
        let [from, to] = [form.other(), form].map(|it| it.bytes(layout, block..block + 1));
        let wanted = to.start.max(part.start) - to.start..to.end.min(part.end) - to.start;
        // SAFETY: the caller's promise.
        let bytes = unsafe { source.read(from.len()) };
        let make = |out: &mut [u8]| match (recipe.headers().get(block), form) {
            (Some(header), Form::Stored) => encode_block(whole(bytes), header, out),
            (Some(_), Form::Plain) => decode_block(bytes, out.try_into().expect("it is whole")),
            (None, _) => {
                out.copy_from_slice(bytes);
                Ok(())
            }
        };
        // SAFETY: as above.
        unsafe { target.write(to.len(), wanted, make) }?;
    }
    Ok(())
}

fn whole(bytes: &[u8]) -> &[u8; BLOCK] {
    bytes.try_into().expect("it is a whole block")
}

/// Walks through a copy's extents. Bytes that don't lie in one of them pass through `spare`.
struct Cursor<'a> {
    extents: &'a [Extent],
    /// How many bytes of the first have been passed.
    passed: usize,
    spare: Vec<u8>,
}

impl<'a> Cursor<'a> {
    fn new(copy: &'a BufferCopy) -> Self {
        Self { extents: &copy.extents, passed: 0, spare: Vec::new() }
    }

    /// Passes `len` bytes, or fewer if their extent ends.
    fn pass(&mut self, len: usize) -> (*mut u8, usize) {
        while self.passed == self.extents[0].len {
            (self.extents, self.passed) = (&self.extents[1..], 0);
        }
        let (ptr, left) = (self.extents[0].host_ptr(), self.extents[0].len - self.passed);
        let run = (ptr.wrapping_add(self.passed), len.min(left));
        self.passed += run.1;
        run
    }

    /// # Safety
    ///
    /// The copy must be valid, and written by nothing.
    unsafe fn read(&mut self, len: usize) -> &[u8] {
        self.spare.clear();
        while self.spare.len() < len {
            let (ptr, run) = self.pass(len - self.spare.len());
            // SAFETY: the caller's promise, and the run lies in an extent.
            let bytes = unsafe { slice::from_raw_parts(ptr, run) };
            if run == len {
                return bytes;
            }
            self.spare.extend_from_slice(bytes);
        }
        &self.spare
    }

    /// Has `make` write `len` bytes, and keeps those that are `wanted`.
    ///
    /// # Safety
    ///
    /// The copy must be valid, and touched by nothing else.
    unsafe fn write<E>(
        &mut self,
        len: usize,
        mut wanted: Range<usize>,
        make: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut make = Some(make);
        while !wanted.is_empty() {
            let (ptr, run) = self.pass(wanted.len());
            // SAFETY: the caller's promise, and the run lies in an extent.
            let out = unsafe { slice::from_raw_parts_mut(ptr, run) };
            match make.take() {
                Some(make) if run == len => return make(out),
                Some(make) => {
                    self.spare.resize(len, 0);
                    make(&mut self.spare)?;
                }
                None => {}
            }
            out.copy_from_slice(&self.spare[wanted.start..][..run]);
            wanted.start += run;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::copy::{Space, address_of};

    /// The memory as extents of random lengths.
    fn in_pieces(memory: &mut [u8], random: &mut Rng) -> BufferCopy {
        let mut cuts: Vec<_> = (0..random.u8(..6)).map(|_| random.usize(..=memory.len())).collect();
        cuts.extend([0, memory.len()]);
        cuts.sort_unstable();
        let start = address_of(memory.as_mut_ptr());
        let extent = |it: &[usize]| Extent { start: start + it[0] as u64, len: it[1] - it[0] };
        BufferCopy::in_pieces(Space::LentHost, cuts.windows(2).map(extent))
    }

    #[test]
    fn any_part_of_either_form_is_made_from_any_pieces() {
        let mut random = Rng::with_seed(1);
        let weight = |it: u32| (f64::from(it).sin().to_bits() >> 48).to_le_bytes();
        let mut plain: Vec<u8> =
            (0..70_001).flat_map(|it| [weight(it)[0], weight(it)[1]]).collect();
        plain[BLOCK..2 * BLOCK].fill(0);
        random.fill(&mut plain[2 * BLOCK..3 * BLOCK]);
        for len in [4 * BLOCK, plain.len() - 1] {
            let mut plain = plain[..len].to_vec();
            // SAFETY: the memory is this test's.
            let recipe = Recipe::new(len, unsafe { survey(&in_pieces(&mut plain, &mut random)) });
            let mut stored = vec![0; recipe.layout().stored_len()];
            recipe.encode(&plain, 0..stored.len(), &mut stored).unwrap();
            assert!(stored.len() < len - BLOCK);
            for form in [Form::Plain, Form::Stored].repeat(100) {
                let (from, to) = match form {
                    Form::Plain => (&mut stored, &plain),
                    Form::Stored => (&mut plain, &stored),
                };
                let start = random.usize(..to.len());
                let part =
                    start..if random.bool() { to.len() } else { random.usize(start..to.len()) + 1 };
                let source =
                    in_pieces(&mut from[form.source_of(recipe.layout(), &part)], &mut random);
                let mut out = vec![1; part.len()];
                let target = in_pieces(&mut out, &mut random);
                // SAFETY: as above.
                unsafe { convert(&recipe, form, part.clone(), &source, &target) }.unwrap();
                assert!(out == to[part.clone()], "{form:?} {part:?}");
            }
        }
    }
}
