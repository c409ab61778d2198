//! What a transfer needs to know of the memory that it takes.
//!
//! No reference is a buffer: a transfer must own its memory, since its handle can be forgotten.

use std::sync::Arc;

use crate::{Device, DevicePtr, Result, Stream};

/// Device memory that a stream may read.
///
/// # Safety
///
/// While the value lives, wherever it is moved, [`ptr`](Self::ptr) and [`len`](Self::len) must
/// keep naming the same valid range on [`device`](Self::device). Nothing may write to the range
/// meanwhile except through `&mut Self`, or in work that [`order_on`](Self::order_on) waits for.
pub unsafe trait DeviceBuffer {
    /// The device that has the memory.
    fn device(&self) -> &Device;

    /// The first byte's address.
    fn ptr(&self) -> DevicePtr;

    /// The length in bytes.
    fn len(&self) -> usize;

    /// Whether the length is zero.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes `stream` wait for earlier work on this memory. Transfers call it before they queue
    /// anything, and keep the buffer until their work has ended.
    fn order_on(&self, stream: &Stream) -> Result<()> {
        let _ = stream;
        Ok(())
    }
}

/// Device memory that a stream may write.
///
/// # Safety
///
/// Nothing may read or write the range except through this value, or in work that
/// [`order_on`](DeviceBuffer::order_on) waits for.
pub unsafe trait DeviceBufferMut: DeviceBuffer {}

/// Pinned host memory that a stream may read.
///
/// # Safety
///
/// While the value lives, wherever it is moved, [`as_ptr`](Self::as_ptr) and [`len`](Self::len)
/// must keep naming the same initialised range. Nothing may write to the range meanwhile except
/// through `&mut Self`.
pub unsafe trait HostBuffer {
    /// The first byte's address.
    fn as_ptr(&self) -> *const u8;

    /// The length in bytes.
    fn len(&self) -> usize;

    /// Whether the length is zero.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// Pinned host memory that a stream may write.
///
/// # Safety
///
/// Writing through [`as_ptr`](HostBuffer::as_ptr) must be allowed, and nothing may read or write
/// the range except through this value.
pub unsafe trait HostBufferMut: HostBuffer {}

// SAFETY: forwards to `T`, to which nobody has `&mut` while this handle lives.
unsafe impl<T: DeviceBuffer + ?Sized> DeviceBuffer for Arc<T> {
    fn device(&self) -> &Device {
        T::device(self)
    }

    fn ptr(&self) -> DevicePtr {
        T::ptr(self)
    }

    fn len(&self) -> usize {
        T::len(self)
    }

    fn order_on(&self, stream: &Stream) -> Result<()> {
        T::order_on(self, stream)
    }
}

// SAFETY: as above.
unsafe impl<T: HostBuffer + ?Sized> HostBuffer for Arc<T> {
    fn as_ptr(&self) -> *const u8 {
        T::as_ptr(self)
    }

    fn len(&self) -> usize {
        T::len(self)
    }
}

// SAFETY: forwards to `T`, which the box owns.
unsafe impl<T: DeviceBuffer + ?Sized> DeviceBuffer for Box<T> {
    fn device(&self) -> &Device {
        T::device(self)
    }

    fn ptr(&self) -> DevicePtr {
        T::ptr(self)
    }

    fn len(&self) -> usize {
        T::len(self)
    }

    fn order_on(&self, stream: &Stream) -> Result<()> {
        T::order_on(self, stream)
    }
}

// SAFETY: as above.
unsafe impl<T: DeviceBufferMut + ?Sized> DeviceBufferMut for Box<T> {}

// SAFETY: as above.
unsafe impl<T: HostBuffer + ?Sized> HostBuffer for Box<T> {
    fn as_ptr(&self) -> *const u8 {
        T::as_ptr(self)
    }

    fn len(&self) -> usize {
        T::len(self)
    }
}

// SAFETY: as above.
unsafe impl<T: HostBufferMut + ?Sized> HostBufferMut for Box<T> {}
