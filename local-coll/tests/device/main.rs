//! The collectives on device memory, with real processes, on the backend that `MEMLANE_BACKEND` names.

mod failures;
#[path = "../suite/job.rs"]
#[expect(dead_code, reason = "the other test binary uses the rest")]
mod job;
mod locks;
mod ordering;
mod rank;
mod results;
mod routes;

/// Asserts that a result is an error of that shape.
macro_rules! assert_fails {
    ($result:expr, $($shape:tt)+) => {
        match $result {
            Err(error) => assert!(matches!(&error, $($shape)+), "the wrong error: {error:?}"),
            Ok(()) => panic!("{} succeeded", stringify!($result)),
        }
    };
}
use assert_fails;
