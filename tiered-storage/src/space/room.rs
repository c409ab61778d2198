//! The extents that one buffer has in one budget.

use std::{ops::Deref, slice};

use pool_alloc::Extent;

/// A buffer's extents, in the order of its bytes. An empty buffer has none.
///
/// It is no larger than one extent, since a set's leases are as quick as their entries are small.
pub(crate) enum Room {
    One(Extent),
    Other(Box<[Extent]>),
}

const _: () = assert!(size_of::<Room>() == size_of::<Extent>());

impl Default for Room {
    fn default() -> Self {
        Self::Other(Box::default())
    }
}

impl From<Vec<Extent>> for Room {
    fn from(extents: Vec<Extent>) -> Self {
        match <[Extent; 1]>::try_from(extents) {
            Ok([extent]) => Self::One(extent),
            Err(extents) => Self::Other(extents.into()),
        }
    }
}

impl Deref for Room {
    type Target = [Extent];

    #[inline(always)]
    fn deref(&self) -> &[Extent] {
        match self {
            Self::One(extent) => slice::from_ref(extent),
            Self::Other(extents) => extents,
        }
    }
}
