//! The ceilings: what the driver and the kernel do when called directly. Nothing here uses our
//! libraries.

mod card;
mod cuda;
mod flags;
mod hip;
mod huge_pages;
mod ipc;
mod library;
mod link;
mod nccl;
mod nvcomp;
mod stream_allocator;
mod uring;
mod work;

pub(crate) use flags::Flags;
pub(crate) use ipc::IpcRoute;
pub(crate) use link::Link;
pub(crate) use nccl::Nccl;
pub(crate) use nvcomp::{Aim, Ans};
pub(crate) use stream_allocator::StreamAllocator;
pub(crate) use uring::{Access, DirectIo, drop_from_cache};
pub(crate) use work::{Direction, Work};
