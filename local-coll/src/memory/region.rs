//! Bytes that a stream works on.

use std::marker::PhantomData;

use device_backend::{Address, DevicePtr};

use super::{
    Buffers, Memory,
    span::{Slices, Span},
};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Region<'a, const IS_WRITABLE: bool> {
    start: Address,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

pub(crate) type Readable<'a> = Region<'a, false>;
pub(crate) type Writable<'a> = Region<'a, true>;

impl<'a, const IS_WRITABLE: bool> Region<'a, IS_WRITABLE> {
    /// # Safety
    ///
    /// For `'a` the bytes are the group's device's, or are mapped and behind no reference. Any
    /// values are valid for them.
    pub(crate) unsafe fn from_raw(start: Address, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    pub(crate) fn start(self) -> Address {
        self.start
    }

    pub(crate) fn readable(self) -> Readable<'a> {
        Region { start: self.start, len: self.len, memory: PhantomData }
    }

    /// The address, if this is device memory.
    pub(crate) fn device_ptr(self) -> Option<DevicePtr> {
        match self.start {
            Address::Device(ptr) => Some(ptr),
            Address::Host(_) => None,
        }
    }

    /// The same bytes for the CPU. Device memory gives none.
    pub(crate) fn span(self) -> Span<'a, IS_WRITABLE> {
        match self.start {
            // SAFETY: `from_raw`'s promise.
            Address::Host(start) => unsafe { Span::from_raw(start, self.len) },
            Address::Device(_) => Span::EMPTY,
        }
    }

    fn of_host(span: Span<'a, IS_WRITABLE>) -> Self {
        // SAFETY: a span promises the same.
        unsafe { Self::from_raw(Address::Host(span.as_ptr()), span.len()) }
    }
}

impl<const IS_WRITABLE: bool> Memory for Region<'_, IS_WRITABLE> {
    const EMPTY: Self =
        Self { start: Address::Device(DevicePtr::new(0)), len: 0, memory: PhantomData };

    fn len(self) -> usize {
        self.len
    }

    fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        let start = match self.start {
            Address::Host(ptr) => Address::Host(ptr.wrapping_add(offset)),
            Address::Device(ptr) => Address::Device(ptr.add(offset)),
        };
        Self { start, len: len.min(self.len - offset), ..self }
    }
}

/// A call's buffers. They may be used once the work queued on the caller's stream has ended.
pub(crate) type Regions<'a> = Buffers<Readable<'a>, Writable<'a>>;

impl<'a> Regions<'a> {
    pub(crate) fn of_host(Slices { input, output, is_in_place }: Slices<'a>) -> Self {
        Self { input: Region::of_host(input), output: Region::of_host(output), is_in_place }
    }
}
