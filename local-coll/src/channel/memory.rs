//! The caller's side of a transfer: a slice, a new vector, or device memory.

use std::{marker::PhantomData, ops::Range, sync::Arc};

use device_backend::{Address, Completer, DevicePtr, Event};

use super::{TensorSpec, devices::Copier, rings::Rings};
use crate::{
    DType, Device, DeviceBuffer, Error, Pod, Result, Stream,
    call::Type,
    error::require,
    memory::span::{Source, Target},
    message::{self, DeviceBytes},
};

pub(super) type Bytes<'a, const IS_WRITABLE: bool> = message::Bytes<'a, OnDevice, IS_WRITABLE>;

pub(super) trait Outgoing {
    fn bytes(&mut self) -> Bytes<'_, false>;
}

pub(super) trait Incoming {
    /// Prepares for a message of that type and shape. The inner error describes what this memory could
    /// accept instead.
    fn make_room(&mut self, spec: &TensorSpec) -> Result<Result<(), String>>;
    /// `None` if the message is to stay in the channel.
    fn bytes(&mut self) -> Option<Bytes<'_, true>>;

    /// Whether the transfer would do nothing that anybody sees.
    fn is_pointless(&self) -> bool {
        false
    }
}

/// Bytes stand for any type, and so does a type that isn't a number.
#[inline]
fn other_dtype<T: Pod>(spec: &TensorSpec) -> Option<DType> {
    Type::of::<T>().dtype().filter(|&dtype| dtype != DType::U8 && dtype != spec.dtype())
}

fn check_len(spec: &TensorSpec, len: usize) -> Result<()> {
    require!(len == spec.bytes(), "{spec} has {} bytes, and the data {len}", spec.bytes());
    Ok(())
}

fn check_room(spec: &TensorSpec, len: usize) -> Result<(), String> {
    if spec.bytes() <= len { Ok(()) } else { Err(format!("at most {len} bytes")) }
}

/// Whatever holds a slice of `T`.
pub(super) struct Slice<B, T>(pub(super) B, PhantomData<fn() -> T>);

impl<B, T: Pod> Slice<B, T> {
    #[inline]
    pub(super) fn new(holder: B) -> Self {
        Self(holder, PhantomData)
    }
}

impl<B: AsRef<[T]>, T: Pod> Slice<B, T> {
    #[inline]
    pub(super) fn check(&self, spec: &TensorSpec) -> Result<()> {
        if let Some(dtype) = other_dtype::<T>(spec) {
            return Err(Error::Invalid(format!("a slice of {dtype} can't be sent as {spec}")));
        }
        check_len(spec, size_of_val(self.0.as_ref()))
    }
}

impl<B: AsRef<[T]>, T: Pod> Outgoing for Slice<B, T> {
    #[inline]
    fn bytes(&mut self) -> Bytes<'_, false> {
        Bytes::Host(Source::new(self.0.as_ref()))
    }
}

impl<B: AsMut<[T]>, T: Pod> Incoming for Slice<B, T> {
    #[inline]
    fn make_room(&mut self, spec: &TensorSpec) -> Result<Result<(), String>> {
        Ok(match other_dtype::<T>(spec) {
            Some(dtype) => Err(dtype.to_string()),
            None => check_room(spec, size_of_val(self.0.as_mut())),
        })
    }

    #[inline]
    fn bytes(&mut self) -> Option<Bytes<'_, true>> {
        Some(Bytes::Host(Target::new(self.0.as_mut())))
    }
}

impl<T: Pod> Incoming for Vec<T> {
    fn make_room(&mut self, spec: &TensorSpec) -> Result<Result<(), String>> {
        let (bytes, element) = (spec.bytes(), Type::of::<T>());
        if other_dtype::<T>(spec).is_some() || !bytes.is_multiple_of(element.size) {
            return Ok(Err(element.to_string()));
        }
        *self = bytemuck::try_zeroed_vec(element.count(bytes)).map_err(|()| {
            let free = Device::host().memory_info().map_or(0, |memory| memory.free);
            Error::OutOfMemory { asked: bytes as u64, place: "the host's memory", free }
        })?;
        Ok(Ok(()))
    }

    fn bytes(&mut self) -> Option<Bytes<'_, true>> {
        Some(Bytes::Host(Target::new(self)))
    }
}

/// Only looks at the next message, for a handle or for a blocking call.
pub(super) struct Nowhere(pub(super) Option<Completer<TensorSpec, Error>>);

impl Incoming for Nowhere {
    fn make_room(&mut self, _: &TensorSpec) -> Result<Result<(), String>> {
        Ok(Ok(()))
    }

    fn bytes(&mut self) -> Option<Bytes<'_, true>> {
        None
    }

    fn is_pointless(&self) -> bool {
        self.0.as_ref().is_some_and(Completer::is_detached)
    }
}

/// Device memory that the transfer's caller keeps alive, and to itself, until this is dropped.
pub(super) struct OnDevice {
    device: Device,
    start: DevicePtr,
    len: usize,
    /// The end of the caller's earlier work. That work may take long, so it is polled, and no copy is
    /// queued behind it.
    gate: Option<Event>,
    copy: Option<Event>,
    copier: Option<Arc<Copier>>,
}

impl OnDevice {
    /// # Safety
    ///
    /// `buffer` outlives the result. If that is received into, nothing else uses the buffer.
    pub(super) unsafe fn new(
        buffer: &(impl DeviceBuffer + ?Sized),
        stream: &Stream,
    ) -> Result<Self> {
        let device = buffer.device().clone();
        require!(
            device == *stream.device(),
            "memory of {device:?} can't be used on a stream of {:?}",
            stream.device()
        );
        buffer.order_on(stream)?;
        let (start, len, gate) = (buffer.ptr(), buffer.len(), Some(stream.record()));
        Ok(Self { device, start, len, gate, copy: None, copier: None })
    }

    pub(super) fn check(&self, spec: &TensorSpec) -> Result<()> {
        check_len(spec, self.len)
    }

    pub(super) fn copier(&mut self, rings: &Rings) -> Result<Arc<Copier>> {
        let copier = self.copier.take().map_or_else(|| rings.devices.copier(&self.device), Ok)?;
        Ok(self.copier.insert(copier).clone())
    }

    /// Starts a copy between `len` bytes at `offset` in this memory, and `other`.
    ///
    /// # Safety
    ///
    /// This is [idle](Self::is_idle), and `other` has that length and stays until it is again or
    /// has been [settled](Self::settle).
    pub(super) unsafe fn start_copy(
        &mut self,
        rings: &Rings,
        is_inward: bool,
        offset: usize,
        other: Address,
        len: usize,
    ) -> Result<()> {
        let (copier, own) =
            (self.copier(rings)?, Address::Device(self.at(&(offset..offset + len))));
        let (to, from) = if is_inward { (own, other) } else { (other, own) };
        // SAFETY: the range lies inside the buffer, and the caller vouches for the other.
        unsafe { copier.stream.copy_raw(to, from, len) }?;
        self.copy = Some(copier.stream.record());
        Ok(())
    }

    /// Waits for a copy that is under way, which is brief.
    pub(super) fn settle(&mut self) {
        let _ = self.copy.take().map(|copy| copy.wait());
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        self.settle();
    }
}

impl Outgoing for OnDevice {
    fn bytes(&mut self) -> Bytes<'_, false> {
        Bytes::Device(self)
    }
}

impl Incoming for OnDevice {
    fn make_room(&mut self, spec: &TensorSpec) -> Result<Result<(), String>> {
        Ok(check_room(spec, self.len))
    }

    fn bytes(&mut self) -> Option<Bytes<'_, true>> {
        Some(Bytes::Device(self))
    }
}

impl DeviceBytes for OnDevice {
    fn device(&self) -> &Device {
        &self.device
    }

    fn at(&self, range: &Range<usize>) -> DevicePtr {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.add(range.start)
    }

    fn is_idle(&mut self) -> Result<bool> {
        for slot in [&mut self.gate, &mut self.copy] {
            if slot.as_ref().is_some_and(|event| !event.is_done()) {
                return Ok(false);
            }
            slot.take().map_or(Ok(()), |event| event.wait())?;
        }
        Ok(true)
    }
}
