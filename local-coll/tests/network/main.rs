//! Groups and channels between hosts, with real processes that each claim a host.
//!
//! On a GPU most tests run on the vendor's library, over loopback. The others, and all of them on
//! the host backend, run on a stand-in.

mod channels;
mod cluster;
mod collectives;
mod failures;
#[path = "../suite/job.rs"]
#[expect(dead_code, reason = "the other test binaries use the rest")]
mod job;
mod locks;
mod meeting;
mod routes;
#[path = "../channels/side.rs"]
#[expect(dead_code, reason = "the channels' tests use the rest")]
mod side;
mod stand_in;

use std::time::Duration;

/// What goes through the device at a time.
const CHUNK: usize = 16 << 20;
/// More than a library buffers.
const LARGE: usize = (3 << 20) + 5;
/// A wait for something that can't happen, so that a busy machine doesn't change the outcome.
const BRIEF: Duration = Duration::from_millis(150);

/// Asserts that a result is an error of that shape.
macro_rules! assert_fails {
    ($result:expr, $($shape:tt)+) => {
        match $result.map(drop).map_err(local_coll::Error::from) {
            Err(error) => assert!(matches!(&error, $($shape)+), "the wrong error: {error:?}"),
            Ok(()) => panic!("{} succeeded", stringify!($result)),
        }
    };
}
use assert_fails;
