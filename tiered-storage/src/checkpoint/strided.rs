//! Where a strided tensor's elements lie in its buffer, and putting them in row-major order. Pure.

use std::ops::Range;

/// It has a dimension and an element at least, since any other tensor is contiguous.
#[derive(Debug)]
pub(crate) struct Strided {
    pub(super) shape: Vec<usize>,
    /// In elements.
    pub(super) strides: Vec<usize>,
    /// The bytes of an element.
    pub(super) width: usize,
}

impl Strided {
    /// The tensor's size in row-major order.
    pub(super) fn len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.width
    }

    /// The bytes `part` of the tensor in row-major order, from the `span` that its buffer holds.
    pub(super) fn gather(&self, span: &[u8], part: Range<usize>) -> Vec<u8> {
        let elements = part.start / self.width..part.end.div_ceil(self.width);
        let mut bytes = match self.width {
            1 => self.elements::<1>(span, elements),
            2 => self.elements::<2>(span, elements),
            4 => self.elements::<4>(span, elements),
            8 => self.elements::<8>(span, elements),
            16 => self.elements::<16>(span, elements),
            width => unreachable!("no type has {width} bytes"),
        };
        bytes.drain(..part.start % self.width);
        bytes.truncate(part.len());
        bytes
    }

    fn elements<const N: usize>(&self, span: &[u8], wanted: Range<usize>) -> Vec<u8> {
        let (span, last) = (span.as_chunks::<N>().0, self.shape.len() - 1);
        let (row, step) = (self.shape[last], self.strides[last]);
        let mut out = Vec::with_capacity(wanted.len());
        while out.len() < wanted.len() {
            let at = wanted.start + out.len();
            let (first, count) = (self.place(at), (row - at % row).min(wanted.end - at));
            out.extend((0..count).map(|n| span[first + n * step]));
        }
        out.into_flattened()
    }

    /// Where the element with that row-major index lies in the span.
    fn place(&self, mut index: usize) -> usize {
        let mut place = 0;
        for (extent, stride) in self.shape.iter().zip(&self.strides).rev() {
            place += index % extent * stride;
            index /= extent;
        }
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_has_the_bytes_that_indexing_gives() {
        for width in [1, 2, 4, 8, 16] {
            let strided = Strided { shape: vec![2, 2, 3], strides: vec![1, 0, 3], width };
            let span = Vec::from_iter((0..=u8::MAX).take(8 * width));
            let whole = [0, 3, 6, 0, 3, 6, 1, 4, 7, 1, 4, 7].map(|at| &span[at * width..][..width]);
            let whole = whole.concat();
            assert_eq!(strided.len(), whole.len());
            for start in 0..whole.len() {
                for end in (start..=whole.len()).rev().step_by(5) {
                    assert_eq!(strided.gather(&span, start..end), whole[start..end]);
                }
            }
        }
    }
}
