//! Buffers that move between GPU, host memory and disk at the speed of the wire.
//!
//! A [`Store`] keeps more bytes than its budgets hold. A lease brings a [`Buffer`] to where it is
//! needed and evicts others to make room.
//!
//! ```
//! use tiered_storage::{Device, Store, Tier};
//!
//! let device = Device::auto()?;
//! let stream = device.stream()?;
//! let store = Store::builder(&device)
//!     .device_budget(4 << 20)
//!     .host_budget(4 << 20)
//!     .spill_dir(std::env::temp_dir())
//!     .build()?;
//!
//! // Sixteen layers, of which the device holds four.
//! let layers = (0..16).map(|_| store.buffer(1 << 20)).collect::<Result<Vec<_>, _>>()?;
//! for (n, layer) in (0..).zip(&layers) {
//!     layer.write_host()?.fill(n);
//! }
//!
//! let _plan = store.schedule(&layers)?; // prefetches, and evicts what is needed latest
//! let mut bytes = vec![0; 1 << 20];
//! for (n, layer) in (0..).zip(&layers) {
//!     let lease = layer.read(&stream)?; // launch your kernels on `lease.ptr()`
//!     stream.read(&lease, &mut bytes)?;
//!     assert!(bytes.iter().all(|&byte| byte == n));
//! }
//! assert!(store.stats().peak(Tier::Device) <= 4 << 20);
//! # Ok::<(), tiered_storage::Error>(())
//! ```
//!
//! [`Store::open_checkpoint`] makes buffers of a model's safetensors, GGUF or PyTorch files, without
//! copying them, and [`Store::save`] writes safetensors. [`Tensor::slice`] and [`Store::concat`] derive
//! buffers from those files, with no copy either. [`BufferBuilder::stable`] keeps a buffer's address across
//! [`Store::sleep`] and [`Store::wake`]. [`Store::gather`] and [`Store::scatter`] serve a KV cache
//! that lives in your own tensors. [`Store::capture`] makes uploads part of a captured graph.
//! [`Store::row_cache`] pages the rows of a table, such as a layer's experts, and [`Store::stash`] holds
//! what lives for one pass, such as activations.
//!
//! # Design
//!
//! - **A move commits only when it has fully succeeded.** Until then its source stays valid, so a
//!   failure loses nothing and can be tried again. Spilled data is checksummed.
//! - **A lease is the only way to an address,** and memory is reused only after the work that was
//!   queued under its leases has ended.
//! - **The store owns the work,** not the [`Pending`] handle. Dropping one only detaches it.
//! - **No caller's thread allocates from the driver.** The device budget is reserved at build time.
//!   It changes, host memory is pinned, and stable buffers are mapped, on the store's threads.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cache` | `Cache`: pages under keys, such as a KV cache's, which outlast a process and are shared |
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |
//! | `testing` | Injected failures of file I/O |

mod api;
mod backing;
#[cfg(feature = "cache")]
mod cache;
mod checkpoint;
mod copy;
mod cores;
mod elastic;
mod error;
mod fallback;
mod file;
mod graph;
mod home;
mod pinning;
mod policy;
mod region;
mod row_cache;
mod runtime;
mod scheduler;
mod space;
mod stash;
mod state;
mod staying;
#[cfg(feature = "testing")]
pub mod testing;
mod tier;
mod transfer;
mod worker;

pub use api::{
    buffer::{Buffer, BufferId, PinGuard},
    builder::StoreBuilder,
    coding::Coding,
    lease::{
        HostReadLease, HostWriteLease, LeaseSet, Member, ReadLease, WriteLease, WriteLeaseSet,
    },
    plan::Plan,
    spans::Transfer,
    stable::{BufferBuilder, Sleep},
    stats::Stats,
    store::Store,
};
#[cfg(feature = "cache")]
pub use cache::{
    Cache, CacheBuilder, CacheStats, Contents, Hold, NamespaceContents, Page, Verified,
};
pub use checkpoint::{
    BlockType, Checkpoint, CheckpointProblem, MetadataValue, OpenCheckpoint, Save, Tensor,
};
#[doc(inline)]
pub use device_backend::rows::{Gather, IndexType, RowStats};
pub use device_backend::{
    self, Budget, ByteSize, DType, Device, DeviceBuffer, DeviceBufferMut, DeviceMemory, DevicePtr,
    Error as DeviceError, HostBuffer, HostBufferMut, PinnedMemory, RawStream, Stream,
};
pub use elastic::{ElasticBudget, make_room};
pub use error::{Error, Result};
pub use fallback::{Fallback, FallbackKind};
pub use file::{DiskReport, default_spill_dir, probe};
pub use graph::{Capture, CapturedRead, Recording, Replay};
pub use policy::Policy;
pub use region::{Allocation, AllocationLease, Region, RegionStats};
pub use row_cache::{RowCache, RowReplay};
pub use stash::{Stash, Stashed};
pub use state::{Move, State};
pub use staying::{Choice, Item, Kept};
pub use tier::Tier;

/// Work that has been submitted to a store. Await it, or `wait()` for it.
pub type Pending<T> = device_backend::Pending<T, Error>;

/// An error that hands back what the failed call had taken. `?` turns it into an [`Error`].
pub type Failed<T> = device_backend::Failed<T, Error>;

/// Locks a mutex and ignores poisoning. What our locks guard is consistent wherever a panic can
/// occur.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: device_backend::testing::fuzz::Allocator =
    device_backend::testing::fuzz::Allocator;
