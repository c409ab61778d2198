//! Leases on several buffers, which are granted together.

use std::{marker::PhantomData, sync::Arc};

use device_backend::{Device, DeviceBuffer, DeviceBufferMut, DevicePtr, Stream};

use super::{ReadLease, WriteLease, held::Held};
use crate::{Buffer, Pending, copy::Extent, runtime::Runtime, state::Access};

macro_rules! lease_set {
    ($(#[$doc:meta])* $name:ident of $single:ident, $access:expr) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(Held);

        impl $name {
            pub(crate) fn request<'a>(
                runtime: &Arc<Runtime>,
                buffers: impl IntoIterator<Item = &'a Buffer>,
                stream: &Stream,
            ) -> Pending<Self> {
                Held::request(runtime, buffers, $access, Some(stream), Self)
            }

            /// The number of buffers in the set.
            pub fn len(&self) -> usize {
                self.0.extents.len()
            }

            /// Whether the set has no buffers.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The address of the buffer at `index`, in the order of the request.
            pub fn ptr(&self, index: usize) -> Option<DevicePtr> {
                self.0.device_span(index).map(|(ptr, _)| ptr)
            }

            /// Each buffer's address and length, in the order of the request.
            pub fn iter(&self) -> impl Iterator<Item = (DevicePtr, usize)> {
                (0..self.len()).filter_map(|index| self.0.device_span(index))
            }

            /// The buffer at `index`, as the source of a blocking copy or collective.
            pub fn get(&self, index: usize) -> Option<Member<'_, &Self>> {
                Member::of(&self.0, index)
            }

            /// Splits the set into one lease for each buffer, in the order of the request. Unlike a
            /// [`Member`], such a lease can be passed to a call that doesn't block.
            pub fn into_leases(self) -> Vec<$single> {
                self.0.split().map($single).collect()
            }
        }
    };
}

lease_set! {
    /// Keeps several buffers on the device for reading, as a [`ReadLease`] on each would.
    LeaseSet of ReadLease, Access::Read
}

lease_set! {
    /// Keeps several buffers on the device for its holder alone, as a [`WriteLease`] on each would.
    WriteLeaseSet of WriteLease, Access::Write
}

impl LeaseSet {
    /// As [`ReadLease::arrived`], for all of them.
    pub fn arrived(&self) -> Pending<()> {
        self.0.arrived()
    }
}

impl WriteLeaseSet {
    /// The buffer at `index`, as the destination of a blocking copy or collective.
    pub fn get_mut(&mut self, index: usize) -> Option<Member<'_, &mut Self>> {
        Member::of(&self.0, index)
    }
}

/// One buffer of a set of leases. `Set` is the borrow that it came from, and says whether it can be
/// written.
#[derive(Debug)]
pub struct Member<'a, Set> {
    held: &'a Held,
    extent: Extent,
    set: PhantomData<Set>,
}

impl<'a, Set> Member<'a, Set> {
    fn of(held: &'a Held, index: usize) -> Option<Self> {
        Some(Self { held, extent: *held.extents.get(index)?, set: PhantomData })
    }
}

// SAFETY: as for a single lease, which the borrowed set stands for.
unsafe impl<Set> DeviceBuffer for Member<'_, Set> {
    fn device(&self) -> &Device {
        &self.held.runtime.device
    }

    fn ptr(&self) -> DevicePtr {
        self.extent.device_ptr()
    }

    fn len(&self) -> usize {
        self.extent.len
    }

    fn order_on(&self, stream: &Stream) -> device_backend::Result<()> {
        self.held.order_on(stream)
    }
}

// SAFETY: the set's write leases exclude all else, and it is borrowed exclusively.
unsafe impl DeviceBufferMut for Member<'_, &mut WriteLeaseSet> {}
