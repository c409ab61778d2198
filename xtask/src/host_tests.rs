//! `cargo xtask test`.

use crate::{
    Result,
    arguments::Arguments,
    cargo::{self, PORTABLE_FEATURES},
    seccomp,
    tally::Tally,
};

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let slow = arguments.take_flag("--slow");
    let refuse_io_uring = arguments.take_flag("--refuse-io-uring");
    if refuse_io_uring {
        seccomp::refuse_io_uring()?;
    }
    let cargo_test = |targets| {
        let mut command = cargo::command(&["test", "--workspace", "--no-fail-fast"]);
        command.args([PORTABLE_FEATURES, targets, "--"]).args(arguments.for_tests());
        command.env("MEMLANE_BACKEND", "host");
        // A test holds the run to this claim.
        command.envs(refuse_io_uring.then_some(("MEMLANE_TEST_IO_URING_REFUSED", "1")));
        command
    };

    let mut tally = Tally::default();
    tally.run_tests("tests", cargo_test("--tests").args(slow.then_some("--include-ignored")));
    let left_out = tally.ignored();
    // Run apart, because an ignored doctest is not a slow one: it isn't meant to compile.
    tally.run_tests("doctests", &mut cargo_test("--doc"));
    if left_out > 0 {
        println!("Slow tests left out: {left_out}. Add --slow to run them.");
    }
    tally.finish()
}
