//! Bytes that another process may touch, and so are never behind a reference.

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range, ptr, sync::atomic::AtomicUsize};

use super::{Buffers, Memory};
use crate::{
    MAX_RANKS, Pod,
    kernels::{self, Kernel, Stores},
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Span<'a, const IS_WRITABLE: bool> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

pub(crate) type Source<'a> = Span<'a, false>;
pub(crate) type Target<'a> = Span<'a, true>;
pub(crate) type Slices<'a> = Buffers<Source<'a>, Target<'a>>;

impl<'a, const IS_WRITABLE: bool> Span<'a, IS_WRITABLE> {
    /// # Safety
    ///
    /// For `'a` the bytes are mapped, and behind no reference. Any values are valid for them.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The addresses, for the kernel or a peer to use.
    #[inline(always)]
    pub(crate) fn addresses(self) -> Range<usize> {
        let start = self.start.expose_provenance();
        start..start + self.len
    }

    #[inline(always)]
    pub(crate) fn source(self) -> Source<'a> {
        Span { start: self.start, len: self.len, memory: PhantomData }
    }

    /// Reads the word with that number, once.
    #[inline(always)]
    pub(crate) fn word(self, number: usize) -> usize {
        // SAFETY: the word lies inside.
        unsafe { self.word_at(number).read_volatile() }
    }

    #[inline(always)]
    fn word_at(self, number: usize) -> *mut usize {
        let word = self.start.cast::<usize>().wrapping_add(number);
        assert!(number < self.len / size_of::<usize>() && word.is_aligned());
        word
    }
}

// SAFETY: its bytes are behind no reference, and other processes may touch them at any time too.
unsafe impl<const IS_WRITABLE: bool> Sync for Span<'_, IS_WRITABLE> {}

impl<const IS_WRITABLE: bool> Memory for Span<'_, IS_WRITABLE> {
    const EMPTY: Self = Self { start: ptr::dangling_mut(), len: 0, memory: PhantomData };

    #[inline(always)]
    fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), ..self }
    }
}

impl<'a> Slices<'a> {
    #[inline(always)]
    pub(crate) fn in_place<T: Pod>(data: &'a mut [T]) -> Self {
        let output = Target::new(data);
        Self { input: output.source(), output, is_in_place: true }
    }

    #[inline(always)]
    pub(crate) fn apart<T: Pod>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self { input: Source::new(input), output: Target::new(output), is_in_place: false }
    }
}

impl<'a> Source<'a> {
    #[inline(always)]
    pub(crate) fn new<T: Pod>(slice: &'a [T]) -> Self {
        // SAFETY: a source is only read, and plain data has no padding.
        unsafe { Self::from_raw(slice.as_ptr().cast_mut().cast(), size_of_val(slice)) }
    }
}

impl<'a> Target<'a> {
    #[inline(always)]
    pub(crate) fn new<T: Pod>(slice: &'a mut [T]) -> Self {
        // SAFETY: the slice stays borrowed, and any bytes are valid for plain data.
        unsafe { Self::from_raw(slice.as_mut_ptr().cast(), size_of_val(slice)) }
    }

    #[inline(always)]
    pub(crate) fn set_word(self, number: usize, value: usize) {
        // SAFETY: the word lies inside.
        unsafe { self.word_at(number).write_volatile(value) }
    }

    /// The word with that number, which must only ever be used as an atomic.
    #[inline(always)]
    pub(crate) fn atomic(self, number: usize) -> &'a AtomicUsize {
        // SAFETY: the word lies inside, is aligned, and is mapped for `'a`.
        unsafe { AtomicUsize::from_ptr(self.word_at(number)) }
    }

    /// Copies as many bytes as both have. A span is in place already.
    #[inline(always)]
    pub(crate) fn fill(self, from: Source<'_>, stores: Stores) {
        let len = self.len.min(from.len);
        if len > 0 && self.start != from.start {
            assert!(self.start.addr().abs_diff(from.start.addr()) >= len);
            // SAFETY: both have that length, and they don't overlap.
            unsafe { kernels::copy(from.start, self.start, len, stores) }
        }
    }

    /// Exchanges as many bytes as both have.
    pub(crate) fn swap(self, other: Target<'_>) {
        let mut held = [0u8; 4096];
        let held = Target::new(&mut held);
        for number in 0..self.len.min(other.len).div_ceil(held.len) {
            let (ours, theirs) = (self.nth(number, held.len), other.nth(number, held.len));
            held.fill(theirs.source(), Stores::Cached);
            theirs.fill(ours.source(), Stores::Cached);
            ours.part(0, theirs.len).fill(held.source(), Stores::Cached);
        }
    }
}

/// Reduces the first `len` bytes of the sources, in order, into each target that isn't empty.
#[inline(always)]
pub(crate) fn fold<'a>(
    kernel: Kernel,
    sources: impl Iterator<Item = Source<'a>>,
    targets: impl Iterator<Item = Target<'a>>,
    len: usize,
    stores: Stores,
) {
    if len == 0 {
        return;
    }
    let (mut reads, mut writes) = ([MaybeUninit::uninit(); _], [MaybeUninit::uninit(); _]);
    let sources = list(&mut reads, sources, len, <*mut u8>::cast_const);
    let targets =
        list(&mut writes, targets.filter(|target| !target.is_empty()), len, |start| start);
    assert!(!sources.is_empty() && !targets.is_empty());
    // SAFETY: all have that length.
    unsafe { kernel.run(sources, targets, len, stores) }
}

#[inline(always)]
fn list<'a, 'b, P, const IS_WRITABLE: bool>(
    room: &'a mut [MaybeUninit<P>; MAX_RANKS],
    spans: impl Iterator<Item = Span<'b, IS_WRITABLE>>,
    len: usize,
    pointer: impl Fn(*mut u8) -> P,
) -> &'a [P] {
    let mut count = 0;
    for span in spans {
        assert!(span.len >= len);
        room[count].write(pointer(span.start));
        count += 1;
    }
    // SAFETY: that many were written.
    unsafe { room[..count].assume_init_ref() }
}
