//! A pool's regions of memory, and the hook that is called when one is added or removed.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use device_backend::DevicePtr;

use crate::{Error, Result};

type AnyKey = dyn Any + Send + Sync;

/// A contiguous stretch of a pool's memory.
#[derive(Clone)]
pub struct Region {
    pub(super) range: Range<u64>,
    pub(super) device_ptr: DevicePtr,
    pub(super) key: Option<Arc<AnyKey>>,
}

impl Region {
    /// The first byte's address: the device's for device memory, else the host's.
    pub fn base(&self) -> u64 {
        self.range.start
    }

    /// The length in bytes.
    #[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The address at which the device's kernels see the first byte.
    pub fn device_ptr(&self) -> DevicePtr {
        self.device_ptr
    }

    /// What the pool's [`RegionHook`] returned for it, if there is one and `K` is its key.
    pub fn key<K: 'static>(&self) -> Option<&K> {
        self.key.as_deref()?.downcast_ref()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base = format_args!("{:#x}", self.base());
        f.debug_struct("Region").field("base", &base).field("len", &self.len()).finish()
    }
}

/// Is called once when a region is added to a pool and once when it is removed, for example to register
/// the region with an RDMA card.
///
/// Both methods may run under the [driver lock](device_backend::driver_lock), on any thread, and
/// must not use the pool.
pub trait RegionHook: Send + Sync + 'static {
    /// The value that the pool keeps with each region, which [`Region::key`] returns.
    type Key: Send + Sync + 'static;

    /// Runs before any block lies in the region. If it fails, the region's memory is freed unused.
    fn added(&self, region: &Region)
    -> Result<Self::Key, Box<dyn std::error::Error + Send + Sync>>;

    /// Runs once no block and no queued work is left in the region, just before its memory goes.
    fn removed(&self, region: &Region, key: &Self::Key);
}

/// A [`RegionHook`] of any key.
pub(super) trait Hook: Send + Sync {
    fn add(&self, region: &mut Region) -> Result<()>;
    fn remove(&self, region: &Region);
}

impl<H: RegionHook> Hook for H {
    fn add(&self, region: &mut Region) -> Result<()> {
        let refused = |source| Error::Hook { len: region.len(), source: Arc::from(source) };
        region.key = Some(Arc::new(self.added(region).map_err(refused)?));
        Ok(())
    }

    fn remove(&self, region: &Region) {
        region.key().into_iter().for_each(|key| self.removed(region, key));
    }
}
