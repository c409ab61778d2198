//! Streams, events and memory on the host or a GPU, behind one safe API.
//!
//! ```
//! use device_backend::Device;
//!
//! let device = Device::auto()?; // a GPU if there is one, else the host
//! let stream = device.stream()?;
//! let mut host = device.pinned(1 << 20)?;
//! host.fill(7);
//!
//! // A transfer owns its buffers until it ends. `.await` works in place of `.wait()`.
//! let (mut host, gpu) = stream.upload(host, device.alloc(1 << 20)?).wait()?;
//! host.fill(0);
//! let (_gpu, host) = stream.download(gpu, host).wait()?;
//! assert!(host.iter().all(|&byte| byte == 7));
//! # Ok::<(), device_backend::Error>(())
//! ```
//!
//! # Design
//!
//! - **One thin unsafe layer.** A vendor implements [`backend::Backend`] over opaque handles.
//!   Arguments are checked once, in the types above it, which carry no backend parameter.
//! - **The stream owns what it works on,** not the future. Dropping or forgetting a [`Pending`]
//!   only detaches it. Borrowed slices get blocking calls.
//! - **Abilities are optional.** A backend may offer virtual memory ([`Reservation`]), kernels for
//!   many small copies ([`Stream::copy_spans_raw`]) and for reductions ([`Stream::reduce_raw`]),
//!   memory that other processes can reach ([`Exported`]), direct file I/O ([`DirectFile`]), graphs
//!   ([`Graph`]) and the vendor's collective library ([`Communicator`]).
//! - **Fingerprints detect changes.** [`Stream::fingerprint`] hashes device memory, and [`fingerprint`]
//!   gives the same hash for the same bytes on the host.
//! - **Drivers load at run time.** A binary built with `cuda` or `rocm` starts on any Linux machine.
//! - **The host is a real backend.** Its streams run on threads of their own, so code that is
//!   wrongly ordered goes wrong without a GPU too.
//! - **memlane's other crates build on this one.** They use [`process`] for forks, panics and limits,
//!   and record a [`Fallback`] whenever they have to take a slower path.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `host-reduce` (default) | [`Stream::reduce_raw`] on the host backend |
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |
//! | `testing` | The conformance suite, and a backend that injects delays and failures |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("memlane supports 64-bit Linux only");

mod backends;
mod budget;
pub mod codec;
mod collective;
mod contract;
mod device;
pub mod driver_lock;
mod dtype;
mod error;
mod fallback;
mod kernels;
mod memory;
pub mod process;
#[doc(hidden)]
pub mod rows;
mod size;
mod stream;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;

/// The layer that a vendor implements. Applications need it only to add a backend.
///
/// Implement [`Backend`](backend::Backend), wrap it with [`Device::from_backend`], and run the suite
/// in `testing::conformance` on the result.
pub mod backend {
    pub use crate::contract::{ability::*, backend::*};
}

pub use backend::{Address, DevicePtr, MemoryInfo, RawStream};
pub use budget::Budget;
pub use collective::{
    communicator::{Communicator, CommunicatorId},
    operation::Operation,
};
pub use device::Device;
pub use dtype::DType;
pub use error::{Error, Failed, Result};
pub use fallback::{Fallback, FallbackKind, Fallbacks};
pub use kernels::{fingerprint::fingerprint, op::Op, reduce::Reduction, spans::SpanCopy};
pub use memory::{
    buffer::{DeviceBuffer, DeviceBufferMut, HostBuffer, HostBufferMut},
    device_memory::DeviceMemory,
    ipc::{Exported, Imported, IpcHandle},
    pinned::{PinnedMemory, Registered, Registration},
    pinner::{Pinner, Pinning},
    reclaim::{drop_later, freeing_later},
    reservation::Reservation,
};
pub use size::{ByteSize, ParseSizeError};
pub use stream::{
    Stream, StreamId,
    direct_file::DirectFile,
    event::Event,
    graph::{CapturedEvent, Capturing, Graph},
    host_fn::in_host_function,
    pending::{Completer, Pending},
    transfer::Transfer,
};

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: testing::fuzz::Allocator = testing::fuzz::Allocator;
