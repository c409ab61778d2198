//! Collectives and keyed channels between processes or threads. They need no launcher, and a rank that
//! dies or stalls gives its peers an error instead of a hang. For channels, start at [`Group::sender`]
//! or [`Channel`].
//!
//! ```
//! use local_coll::{Group, Op};
//!
//! fn work(name: &str, rank: usize) -> local_coll::Result<()> {
//!     let mut group = Group::builder(name, rank, 2).join()?; // or `Group::from_env()?`
//!
//!     let mut gradients = vec![1.5f32; 1000];
//!     group.all_reduce(&mut gradients, Op::Sum)?;
//!     assert_eq!(gradients[0], 3.0);
//!
//!     // Peers work on a buffer from the group where it lies, with no copy in between.
//!     let mut shared = group.alloc::<u64>(1 << 20)?;
//!     shared.fill(rank as u64);
//!     group.all_reduce(&mut shared, Op::Max)?;
//!     assert_eq!(shared[0], 1);
//!     Ok(())
//! }
//!
//! // Threads here. Processes join in the same way.
//! let name = format!("job-{}", std::process::id());
//! std::thread::scope(|scope| {
//!     scope.spawn(|| work(&name, 0).unwrap());
//!     scope.spawn(|| work(&name, 1).unwrap());
//! });
//! ```
//!
//! # Design
//!
//! - **A rank's death is an error that names the rank.** However a process ends, the kernel records
//!   that in shared memory and the other ranks wake up. Every call also has a deadline.
//! - **Ranks that make different calls get an error.** The operation, type, count and root travel in
//!   the cache line that signals a rank's arrival, so the check costs nothing.
//! - **Reductions are deterministic.** They combine values in rank order, whatever the size, the
//!   algorithm and the instruction set. See [`Op`].
//! - **Large calls use several threads,** up to the rank's share of the cores. See
//!   [`GroupBuilder::threads`].
//! - **Every collective also works on device memory,** with the same results and guarantees. See
//!   [`Group::on`].
//! - **Between hosts, calls go through NCCL or RCCL.** See [`GroupBuilder::rendezvous`].
//! - **A job leaves nothing to clean up.** Ranks meet at a Unix socket and share anonymous memory, so
//!   `/dev/shm` isn't used.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |

mod api;
mod call;
mod channel;
mod engine;
mod error;
mod interrupt;
mod join;
mod kernels;
mod member;
mod memory;
mod message;
mod names;
mod route;
mod settings;
mod stats;
mod sync;
mod threads;
mod transport;

pub use api::{AbortHandle, Channel, Group, GroupBuilder, OnStream, Within};
pub use async_trait::async_trait;
pub use bytemuck::Pod;
pub use channel::{Receiver, Sender};
pub use device_backend::{
    self, DType, Device, DeviceBuffer, DeviceBufferMut, DeviceMemory, DevicePtr,
    Error as DeviceError, Fallback, FallbackKind, RawStream, Stream,
};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use interrupt::interruptible;
pub use kernels::{Element, Op};
pub use message::TensorSpec;
pub use route::Route;
pub use shm_core::Error as SegmentError;
pub use stats::Stats;
pub use threads::ThreadPool;
pub use transport::{
    network::{Rendezvous, SharedDir},
    shm::heap::GroupBuffer,
};

/// The handle of an operation that is in progress. Await it, or call `wait()` to block.
pub type Pending<T, E = Error> = device_backend::Pending<T, E>;

/// An error that also returns the buffers of the failed calls. `?` turns it into an [`Error`].
pub type Failed<B> = device_backend::Failed<B, Error>;

/// The most ranks that a group can have.
const MAX_RANKS: usize = 256;

const DEFAULT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: device_backend::testing::fuzz::Allocator =
    device_backend::testing::fuzz::Allocator;
