//! Shared memory between processes. A segment is complete before any peer can see it, the kernel counts
//! the processes that hold it, and its memory is freed even if they crash.
//!
//! ```
//! use std::time::Duration;
//!
//! use shm_core::{Device, Segment};
//!
//! // The name is removed once one peer attaches. The memory lives until its last holder is gone.
//! let segment = Segment::builder(1 << 20).expect_peers(1).create()?;
//! segment.write(0, b"hello")?;
//!
//! // In another process, which has been told the name:
//! let peer = Segment::attach(segment.name().unwrap(), Duration::from_secs(5))?;
//! let mut greeting = [0; 5];
//! peer.read(0, &mut greeting)?;
//! assert_eq!((&greeting, peer.holders()?), (b"hello", 2));
//!
//! let mapped = peer.register(&Device::auto()?)?; // kernels can use `mapped.device_ptr()`
//! # Ok::<(), shm_core::Error>(())
//! ```
//!
//! # Design
//!
//! - **Peers never see a half-made segment.** A segment gets its pages and its header before it gets a name, so a
//!   full `/dev/shm` is an error at creation and never a `SIGBUS`.
//! - **The kernel counts the holders.** Each holds a lock that ends with its process, however that
//!   ends. A name with no holder is reclaimed by the next create, or by [`sweep`].
//! - **Safe code gets no slice,** since a peer may write at any time. It uses checked copies and atomics.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |

mod access;
mod attach;
mod builder;
mod error;
mod file;
mod header;
mod holder;
mod mapped;
mod mapping;
mod name;
mod segment;

pub use builder::SegmentBuilder;
pub use device_backend::{self, Device, DevicePtr, Error as DeviceError};
pub use error::{Error, Result};
pub use mapped::Mapped;
pub use name::sweep;
pub use segment::Segment;

/// A wait for a peer. Await it, or `wait()` for it.
pub type Pending<T> = device_backend::Pending<T, Error>;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: device_backend::testing::fuzz::Allocator =
    device_backend::testing::fuzz::Allocator;
