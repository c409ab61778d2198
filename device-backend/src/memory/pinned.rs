//! Host memory that a device reads and writes directly.

use std::{
    fmt,
    ops::{Deref, DerefMut, Range},
    ptr::NonNull,
    slice,
};

use crate::{
    Device, DevicePtr, Failed, HostBuffer, HostBufferMut, Pinner, Result,
    collective::flights,
    driver_lock::{self, Guard},
    memory::mapping::Mapping,
    process::registrations,
};

/// A registered range, and the owner that keeps it mapped.
struct Pin<T> {
    device: Device,
    host: NonNull<u8>,
    len: usize,
    device_ptr: DevicePtr,
    /// From `Box::leak`. Moving a `Box` would invalidate `host`, which may point into it.
    owner: NonNull<T>,
}

// SAFETY: a pin owns its `T` as a box would.
unsafe impl<T: Send> Send for Pin<T> {}
// SAFETY: a shared pin gives access to the bytes only, never to the `T`.
unsafe impl<T> Sync for Pin<T> {}

impl<T: Send + 'static> Pin<T> {
    /// `range` must give memory that stays valid while its argument is left alone, and that is
    /// unused by others if it is ever borrowed.
    fn new(
        device: &Device,
        owner: T,
        range: impl FnOnce(&mut T) -> NonNull<[u8]>,
    ) -> Result<Self, Failed<T>> {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the only pointer to a live box.
        let range = range(unsafe { owner.as_mut() });
        let (host, len) = (range.cast(), range.len());
        let registered = if len == 0 {
            Ok(DevicePtr::new(0))
        } else {
            let _guard = driver_lock::lock();
            // SAFETY: the owner is kept until `undo` has unregistered the range.
            unsafe { device.backend().register(host, len) }
                .inspect(|_| registrations::add(addresses(host, len)))
        };
        match registered {
            Ok(device_ptr) => Ok(Self { device: device.clone(), host, len, device_ptr, owner }),
            // SAFETY: the box from above, whose range is no longer used.
            Err(error) => Err(Failed::new(error, *unsafe { Box::from_raw(owner.as_ptr()) })),
        }
    }

    /// On failure the owner is leaked. The driver may still hold its pages, and would copy to them
    /// in place of whatever is mapped at that address next.
    fn undo(self, guard: Guard) -> Result<T> {
        if self.len > 0 {
            // SAFETY: registered in `new`. A transfer would still own the memory.
            unsafe { self.device.backend().unregister(self.host) }?;
            registrations::remove(addresses(self.host, self.len));
        }
        // The owner's destructor is the user's code.
        drop(guard);
        // SAFETY: the box from `new`, whose range is no longer used.
        Ok(*unsafe { Box::from_raw(self.owner.as_ptr()) })
    }
}

fn addresses(host: NonNull<u8>, len: usize) -> Range<usize> {
    host.addr().get()..host.addr().get() + len
}

/// The caller's host memory, pinned for as long as this value lives. It derefs to the bytes.
///
/// Dropping it may wait for every kernel on the device.
pub struct Registered<T: Send + 'static>(Option<Pin<T>>);

impl Device {
    /// Pins host memory that you have already, such as a `Vec<u8>` or a writable mapping.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(
        &self,
        memory: T,
    ) -> Result<Registered<T>, Failed<T>> {
        Pin::new(self, memory, |memory| memory.as_mut().into()).map(|pin| Registered(Some(pin)))
    }

    /// Pins host memory that others may write to, such as a shared mapping. `owner` is dropped once
    /// it has been unpinned.
    ///
    /// # Safety
    ///
    /// The range must stay mapped and writable for as long as `owner` lives.
    pub unsafe fn register_raw(
        &self,
        range: NonNull<[u8]>,
        owner: impl Send + 'static,
    ) -> Result<Registration> {
        let pin = Pin::<Box<dyn Send>>::new(self, Box::new(owner), |_| range)?;
        Ok(Registration(Registered(Some(pin))))
    }

    /// Allocates zeroed, page-aligned, pinned host memory. Forked children don't inherit it.
    ///
    /// It lies on the device's [NUMA node](Self::numa_node) while that has room, unless the thread
    /// has a memory policy, as under `numactl`. A [`Pinner`] is quicker for several pieces.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if the host, or this process's cgroup, has
    /// too little free, and [`Error::Driver`](crate::Error::Driver) if the driver can't pin it.
    pub fn pinned(&self, len: usize) -> Result<PinnedMemory> {
        Pinner::new(self).start(len)?.finish()
    }
}

impl<T: Send + 'static> Registered<T> {
    fn pin(&self) -> &Pin<T> {
        self.0.as_ref().expect("only a call that consumes the value takes the pin")
    }

    /// The address at which the device's kernels see this memory.
    pub fn device_ptr(&self) -> DevicePtr {
        self.pin().device_ptr
    }

    /// Unpins the memory and hands it back. It waits until no
    /// [`Communicator`](crate::Communicator) has work in flight.
    ///
    /// # Errors
    ///
    /// If the driver refuses, the memory is leaked, because the driver may still use it.
    pub fn into_inner(mut self) -> Result<T> {
        self.0
            .take()
            .expect("only a call that consumes the value takes the pin")
            .undo(flights::wait_to_free())
    }
}

impl<T: Send + 'static> Drop for Registered<T> {
    fn drop(&mut self) {
        if let Some(pin) = self.0.take() {
            flights::free(|guard| {
                if let Err(error) = pin.undo(guard) {
                    tracing::warn!(%error, "host memory could not be unpinned, and is leaked");
                }
            });
        }
    }
}

impl<T: Send + 'static> Deref for Registered<T> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is ours alone, and a transfer that writes to it would own `self`.
        unsafe { slice::from_raw_parts(self.pin().host.as_ptr(), self.pin().len) }
    }
}

impl<T: Send + 'static> DerefMut for Registered<T> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.pin().host.as_ptr(), self.pin().len) }
    }
}

// SAFETY: the owner is boxed and left alone, so the range neither moves nor changes.
unsafe impl<T: Send + 'static> HostBuffer for Registered<T> {
    fn as_ptr(&self) -> *const u8 {
        self.pin().host.as_ptr()
    }

    fn len(&self) -> usize {
        self.pin().len
    }
}

// SAFETY: the range came from an exclusive borrow, and the type isn't `Clone`.
unsafe impl<T: Send + 'static> HostBufferMut for Registered<T> {}

impl<T: Send + 'static> fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pin = self.pin();
        f.debug_struct("Registered").field("ptr", &pin.host).field("len", &pin.len).finish()
    }
}

/// A range that [`Device::register_raw`] has pinned. It gives no access to the bytes.
///
/// Dropping it may wait for every kernel on the device.
#[derive(Debug)]
pub struct Registration(Registered<Box<dyn Send>>);

impl Registration {
    /// The address at which the device's kernels see the range.
    pub fn device_ptr(&self) -> DevicePtr {
        self.0.device_ptr()
    }
}

/// Pinned host memory from [`Device::pinned`]. It derefs to the bytes.
///
/// Dropping it may wait for every kernel on the device. On a hot path, use a pool.
#[derive(Debug)]
pub struct PinnedMemory(Registered<Mapping>);

impl PinnedMemory {
    /// Pins the first `len` bytes of a mapping that has its pages.
    pub(super) fn register(device: &Device, mapping: Mapping, len: usize) -> Result<Self> {
        let pin = Pin::new(device, mapping, |it| NonNull::slice_from_raw_parts(it.base(), len))?;
        Ok(Self(Registered(Some(pin))))
    }

    /// The address at which the device's kernels see this memory.
    pub fn device_ptr(&self) -> DevicePtr {
        self.0.device_ptr()
    }

    /// The first byte's address, without borrowing the bytes: for code that divides the memory
    /// among threads and streams, and keeps them apart itself.
    pub fn host_ptr(&self) -> *mut u8 {
        self.0.pin().host.as_ptr()
    }
}

impl Deref for PinnedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for PinnedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

// SAFETY: forwards to `Registered`.
unsafe impl HostBuffer for PinnedMemory {
    fn as_ptr(&self) -> *const u8 {
        self.host_ptr()
    }

    fn len(&self) -> usize {
        self.0.pin().len
    }
}

// SAFETY: forwards to `Registered`.
unsafe impl HostBufferMut for PinnedMemory {}
