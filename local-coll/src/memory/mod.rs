//! The bytes that a call works on. Every way to narrow them stays inside them, so the algorithms are safe
//! code, whatever numbers the peers give them.

pub(crate) mod region;
pub(crate) mod span;

/// A run of bytes, for the CPU or for a stream.
pub(crate) trait Memory: Copy {
    const EMPTY: Self;

    fn len(self) -> usize;

    /// As much of `len` bytes from `offset` as lies inside.
    fn part(self, offset: usize, len: usize) -> Self;

    #[inline(always)]
    fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The run with that number, if it is cut into runs of `len`.
    #[inline(always)]
    fn nth(self, number: usize, len: usize) -> Self {
        self.part(number * len, len)
    }

    /// This, or nothing.
    #[inline(always)]
    fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::EMPTY }
    }
}

/// A call's buffers, without their type.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Buffers<I, O> {
    pub(crate) input: I,
    pub(crate) output: O,
    pub(crate) is_in_place: bool,
}
