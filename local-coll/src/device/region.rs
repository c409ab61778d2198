//! Bytes that a stream works on. As with a span, every way to narrow a region stays inside it.

use std::marker::PhantomData;

use device_backend::{Address, DeviceBuffer, DeviceBufferMut, DevicePtr, Stream};

use crate::{
    Result,
    call::Call,
    error::require,
    span::{Source, Span, Target},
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
    pub(crate) const EMPTY: Self =
        Self { start: Address::Device(DevicePtr::new(0)), len: 0, memory: PhantomData };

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

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// As much of `len` bytes from `offset` as lies inside.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        let start = match self.start {
            Address::Host(ptr) => Address::Host(ptr.wrapping_add(offset)),
            Address::Device(ptr) => Address::Device(ptr.add(offset)),
        };
        Self { start, len: len.min(self.len - offset), ..self }
    }

    /// The run with that number, if it is cut into runs of `len`.
    pub(crate) fn nth(self, number: usize, len: usize) -> Self {
        self.part(number * len, len)
    }

    /// This, or nothing.
    pub(crate) fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::EMPTY }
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

/// A call's buffers. They may be used once the work queued on the caller's stream has ended.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Regions<'a> {
    pub(crate) input: Readable<'a>,
    pub(crate) output: Writable<'a>,
    pub(crate) is_in_place: bool,
}

impl<'a> Regions<'a> {
    pub(crate) fn of_host(input: Source<'a>, output: Target<'a>, is_in_place: bool) -> Self {
        Self { input: Region::of_host(input), output: Region::of_host(output), is_in_place }
    }

    pub(super) fn in_place(
        call: Call,
        stream: &Stream,
        data: &'a mut impl DeviceBufferMut,
    ) -> Result<Self> {
        // SAFETY: the buffer is borrowed exclusively, and may be written.
        let output: Writable<'a> = unsafe { admit(call, stream, "data", data) }?;
        Ok(Self { input: output.readable(), output, is_in_place: true })
    }

    pub(super) fn apart(
        call: Call,
        stream: &Stream,
        input: &'a impl DeviceBuffer,
        output: &'a mut impl DeviceBufferMut,
    ) -> Result<Self> {
        // SAFETY: only the output is writable, and it is borrowed exclusively.
        let (input, output) = unsafe {
            (admit(call, stream, "input", input)?, admit(call, stream, "output", output)?)
        };
        Ok(Self { input, output, is_in_place: false })
    }
}

/// Checks the buffer that the caller knows as `name`, and has `stream` wait for earlier work on it.
///
/// # Safety
///
/// If the region is writable, the buffer is a [`DeviceBufferMut`] that is borrowed exclusively.
unsafe fn admit<'a, const IS_WRITABLE: bool>(
    call: Call,
    stream: &Stream,
    name: &str,
    buffer: &'a impl DeviceBuffer,
) -> Result<Region<'a, IS_WRITABLE>> {
    let (what, element, ptr, len) = (call.name(), call.element, buffer.ptr(), buffer.len());
    require!(
        buffer.device() == stream.device(),
        "{what}: `{name}` is on {}, and the stream on {}",
        buffer.device().description(),
        stream.device().description()
    );
    require!(
        len.is_multiple_of(element.size),
        "{what}: `{name}` has {len} bytes, which are no whole number of {element}"
    );
    require!(
        !call.reduces() || len == 0 || ptr.addr().is_multiple_of(element.size as u64),
        "{what}: `{name}` is at {ptr:?}, which isn't aligned for {element}"
    );
    buffer.order_on(stream)?;
    // SAFETY: the buffer's traits vouch for the range. The engine refuses a stream of another
    // device than the group's.
    Ok(unsafe { Region::from_raw(Address::Device(ptr), len) })
}
