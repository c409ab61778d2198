//! A best-fit pool of GPU, pinned or shared memory, whose blocks free in stream order.
//!
//! ```
//! use pool_alloc::{Device, Pool};
//!
//! let device = Device::auto()?; // a GPU if there is one, else the host
//! let stream = device.stream()?;
//! let pool = Pool::device(&device).capacity(64 << 20).build()?;
//! let staging = Pool::pinned(&device).capacity(8 << 20).build()?;
//!
//! let mut host = staging.alloc(1 << 20)?;
//! host.fill(7);
//! let (_host, block) = stream.upload(host, pool.alloc_on(1 << 20, &stream)?).wait()?;
//!
//! // Kernels on `stream` may still be using the block: whoever gets its memory comes after them.
//! let address = block.ptr();
//! drop(block);
//! assert_eq!(pool.alloc_on(4096, &stream)?.ptr(), address);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Two layers
//!
//! [`Ranges`] is safe Rust that hands out parts of a range of numbers: exact best fit, split and
//! merge. It touches no memory, so it serves as well for offsets in a file. [`Pool`] lays it over
//! memory from the driver, and adds threads, streams and owned [`Block`]s.
//!
//! # Streams
//!
//! Dropping a block records no event and calls no driver. Its memory merges at once with the free
//! ranges (*holes*) beside it, whatever streams those were freed on. So no free is ever pending when
//! the pool reports that it is full. Whether the next allocation of that memory waits depends on its
//! kind:
//!
//! | Next owner | Gets the memory |
//! |---|---|
//! | Device memory, on the same stream | At once |
//! | Device memory, on another stream | At once, and that stream waits for an event |
//! | Pinned or shared memory, or [`Pool::alloc`] with no stream | After the calling thread has waited for an event |
//!
//! The pool avoids both waits where it can, by taking the best fit among the places that need no wait.
//! An allocation on a stream tries the two ends of the 16 smallest holes that fit, and one for the host
//! tries every hole. [`Stats`] counts the waits that remain. Streams that must never wait for each
//! other should have a pool each.
//!
//! # More
//!
//! | For | See |
//! |---|---|
//! | Growing and trimming | [`PoolBuilder::grow_to`], [`Pool::trim`] |
//! | Registering with an RDMA card | [`RegionHook`] |
//! | Callers that hold only an address | [`Block::into_raw`] |
//! | Finding where the memory went | [`Block::set_label`], [`Pool::snapshot`], [`Trace`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |
//! | `shm` | `Pool::shared`, whose blocks other processes resolve by a handle |

mod error;
mod pool;
mod ranges;
mod snapshot;
mod trace;

pub use device_backend::{
    self, Device, DeviceBuffer, DeviceBufferMut, DeviceMemory, DevicePtr, Error as DeviceError,
    HostBuffer, HostBufferMut, PinnedMemory, RawStream, Registered, Stream,
};
pub use error::{AddressFault, Error, Result};
#[cfg(feature = "shm")]
pub use pool::shared::{BlockHandle, Resolver, SharedMemory, SharedView};
pub use pool::{Block, BlockInfo, Memory, Pool, PoolBuilder, Region, RegionHook, Stats};
pub use ranges::{DEFAULT_ALIGNMENT, Extent, RangeError, Ranges};
#[cfg(feature = "shm")]
pub use shm_core::{Error as SegmentError, Mapped, Segment, SegmentBuilder};
pub use snapshot::Snapshot;
pub use trace::{Step, Trace};

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: device_backend::testing::fuzz::Allocator =
    device_backend::testing::fuzz::Allocator;
