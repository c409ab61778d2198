//! Groups through the public API, with real processes.

mod api;
mod buffers;
mod checker;
mod control;
mod failures;
mod job;
mod joining;
mod launchers;
mod nonsense;
mod numbers;
mod refusals;
mod results;
mod routes;
mod split;
mod submit;
mod threads;
mod tracer;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Asserts that a result is an error of that shape.
macro_rules! assert_fails {
    ($result:expr, $($shape:tt)+) => {
        match $result.map(drop) {
            Err(error) => assert!(matches!(&error, $($shape)+), "the wrong error: {error:?}"),
            Ok(()) => panic!("{} succeeded", stringify!($result)),
        }
    };
}
use assert_fails;
