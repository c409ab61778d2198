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
//!   memory that other processes can reach ([`Exported`]), direct file I/O ([`DirectFile`]) and
//!   the vendor's collective library ([`Communicator`]).
//! - **Changes can be seen.** [`Stream::fingerprint`] tells whether device memory still has the
//!   same bytes, and [`fingerprint`] does so for the host's.
//! - **Drivers load at run time.** A binary built with `cuda` or `rocm` starts on any Linux machine.
//! - **The host is a real backend.** Its streams run on threads of their own, so code that is
//!   wrongly ordered goes wrong without a GPU too.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda` | NVIDIA GPUs |
//! | `rocm` | AMD GPUs. Building needs HIP's headers |
//! | `cudarc-0_19` | `cuda`, and conversions from the types of cudarc 0.19 |
//! | `testing` | The conformance suite, and a backend that injects delays and failures |

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("memlane supports 64-bit Linux only");

mod ability;
pub mod backend;
mod birth;
mod buffer;
mod communicator;
mod completions;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod device_memory;
mod direct_file;
pub mod driver_lock;
mod dtype;
mod error;
mod event;
mod fingerprint;
mod flights;
mod fork;
mod host;
mod host_fn;
mod ipc;
mod limits;
mod mapping;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod nccl;
mod op;
mod operation;
mod panics;
mod pending;
mod pinned;
mod reclaim;
mod reduce;
mod registrations;
mod reservation;
#[cfg(feature = "rocm")]
mod rocm;
mod select;
mod size;
mod spans;
mod stream;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
mod transfer;
#[cfg(any(feature = "cuda", feature = "rocm"))]
mod vendor;

pub use backend::{Address, DevicePtr, MemoryInfo, RawStream};
#[doc(hidden)]
pub use birth::Birth;
pub use buffer::{DeviceBuffer, DeviceBufferMut, HostBuffer, HostBufferMut};
pub use communicator::{Communicator, CommunicatorId};
pub use device::Device;
pub use device_memory::DeviceMemory;
pub use direct_file::DirectFile;
pub use dtype::DType;
pub use error::{Error, Failed, Result};
pub use event::Event;
pub use fingerprint::fingerprint;
pub use host_fn::in_host_function;
pub use ipc::{Exported, Imported, IpcHandle};
#[doc(hidden)]
pub use limits::{Commitment, file_size_limit};
pub use op::Op;
pub use operation::Operation;
#[doc(hidden)]
pub use panics::contain;
pub use pending::{Completer, Pending};
pub use pinned::{PinnedMemory, Registered, Registration};
pub use reclaim::{drop_later, freeing_later};
pub use reduce::Reduction;
#[doc(hidden)]
pub use registrations::is_registered;
pub use reservation::Reservation;
pub use size::{ByteSize, ParseSizeError};
pub use spans::SpanCopy;
pub use stream::{Stream, StreamId};
pub use transfer::Transfer;

#[cfg(test)]
#[global_allocator]
static ALLOCATOR: testing::fuzz::Allocator = testing::fuzz::Allocator;
