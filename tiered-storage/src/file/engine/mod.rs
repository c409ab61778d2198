//! The two ways to keep many reads and writes in flight. An engine only makes the calls: what a
//! result means is decided once, in [`Op::advance`].

mod cached;
#[cfg(feature = "testing")]
mod faulty;
mod op;
mod threads;
mod uring;

use std::{io, sync::Arc};

use device_backend::Device;

#[cfg(feature = "testing")]
pub(super) use self::faulty::Faulty;
pub(super) use self::{
    op::{Direction, Op, Step, Way},
    uring::Uring,
};
use super::mailbox::Bell;
use crate::{
    cores::Cores,
    fallback::{FallbackKind, Fallbacks},
};

/// An operation that the kernel has let go of, and what one call on it returned.
pub(super) type Completion = (Op, io::Result<usize>);

/// Runs operations. It owns each until the kernel is done with it, even when it is dropped.
pub(super) trait Engine: Send {
    /// Queues one call for what remains of `op`. It starts by the next `poll`. The caller keeps at
    /// most [`MAX_DEPTH`](super::pace::MAX_DEPTH) operations in the engine.
    fn push(&mut self, op: Op);

    /// Starts what is queued and collects what has ended. With `wait`, first sleeps until something
    /// ends or the bell rings; it may wake for no reason.
    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>);
}

/// The cores for the page cache, and for the disk io_uring if it is wanted and works, or else threads.
pub(super) fn start(
    io_uring: bool,
    near: &Device,
    cores: &Arc<Cores>,
    bell: &Bell,
    fallbacks: &Fallbacks,
) -> io::Result<Box<dyn Engine>> {
    let disk = for_disk(io_uring, near, bell, fallbacks)?;
    Ok(Box::new(cached::Cached::around(disk, cores, bell)))
}

fn for_disk(
    io_uring: bool,
    near: &Device,
    bell: &Bell,
    fallbacks: &Fallbacks,
) -> io::Result<Box<dyn Engine>> {
    if io_uring {
        match Uring::new(bell.clone()) {
            Ok(engine) => return Ok(Box::new(engine)),
            Err(reason) => fallbacks.note(FallbackKind::Threads, reason),
        }
    }
    Ok(Box::new(threads::Threads::new(near, bell)?))
}
