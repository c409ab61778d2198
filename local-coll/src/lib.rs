//! Collectives and keyed channels between processes or threads, that need no launcher and never
//! hang. For channels, start at [`Group::sender`] or [`Channel`].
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
//! - **A death is an error that names the rank.** The kernel marks a rank's end in shared memory,
//!   however it ends, and the others wake. Every call has a deadline too.
//! - **Every call is checked.** Operation, type, count and root travel in the cache line that
//!   signals a rank's arrival, so ranks that disagree find out at no cost.
//! - **The same bits everywhere.** Reductions go in rank order, whatever the size, the algorithm and
//!   the instruction set. See [`Op`].
//! - **Device memory too.** [`Group::on`] has every collective, with the same bits and promises.
//! - **Between hosts, the vendor's library.** See [`GroupBuilder::rendezvous`].
//! - **Nothing to clean up.** Ranks meet at a Unix socket and share memory that has no name, so
//!   `/dev/shm` isn't used.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |

mod board;
mod call;
mod channel;
mod collectives;
mod device;
mod element;
mod engine;
mod error;
mod group;
mod heap;
mod interrupt;
mod join;
mod kernels;
mod member;
mod names;
mod network;
mod packed_handle;
mod queue;
mod span;
mod split;
mod stats;
mod sync;

pub use async_trait::async_trait;
pub use bytemuck::Pod;
pub use channel::{Channel, Receiver, Sender, TensorSpec};
pub use device::OnStream;
pub use device_backend::{
    self, DType, Device, DeviceBuffer, DeviceBufferMut, DeviceMemory, DevicePtr,
    Error as DeviceError, Fallback, FallbackKind, RawStream, Stream,
};
pub use element::{Element, Op};
pub use error::{Error, Result};
pub use group::{Group, Within};
pub use half::{bf16, f16};
pub use heap::GroupBuffer;
pub use interrupt::interruptible;
pub use join::GroupBuilder;
pub use member::AbortHandle;
pub use network::{Rendezvous, Route, SharedDir};
pub use shm_core::Error as SegmentError;
pub use stats::Stats;

/// A wait for peers. Await it, or `wait()` for it.
pub type Pending<T, E = Error> = device_backend::Pending<T, E>;

/// An error that hands back the buffers of the calls that failed. `?` turns it into an [`Error`].
pub type Failed<B> = device_backend::Failed<B, Error>;

/// The most ranks that a group can have.
const MAX_RANKS: usize = 256;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: device_backend::testing::fuzz::Allocator =
    device_backend::testing::fuzz::Allocator;
