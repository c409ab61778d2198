//! `cargo xtask test`.

use std::process::Command;

use crate::{
    Result,
    arguments::Arguments,
    backend::{self, Backend, Settings},
    cargo::{self, Kind},
    gpu_tests, hip, seccomp,
    tally::Tally,
};

/// Test programs that would do on the stand-in just what they did on the host backend.
const WITH_NO_DEVICE: [&str; 6] = [
    "xtask.",
    "integration-tests.bin-",
    "local-coll.lib",
    "local-coll.model",
    "local-coll.network",
    "local-coll.suite",
];

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let only = Backend::take(&mut arguments, [Backend::Host, Backend::Rocm])?;
    let slow = arguments.take_flag("--slow");
    let refuse_io_uring = arguments.take_flag("--refuse-io-uring");
    if only == Some(Backend::Rocm) {
        hip::headers()?;
        if slow {
            return Err("the slow tests don't run on HIP's stand-in; drop --slow".into());
        }
    }
    let mut settings = Settings::new();
    if refuse_io_uring {
        seccomp::refuse_io_uring()?;
        // A test holds the run to this claim.
        settings.push(("MEMLANE_TEST_IO_URING_REFUSED", "1".into()));
    }
    let stand_in = hip::root().map(|_| hip::build_stand_in()).transpose()?;
    let features = cargo::portable_features()?;

    let (mut tally, mut left_out) = (Tally::default(), 0);
    if only != Some(Backend::Rocm) {
        let mut settings = settings.clone();
        settings.push(("MEMLANE_BACKEND", "host".into()));
        if let Some(stand_in) = &stand_in {
            settings.push(("MEMLANE_TEST_HIP_STAND_IN", stand_in.into()));
            settings.push(("MEMLANE_TEST_HIP_HEADERS", hip::headers()?.into()));
        }
        let cargo_test = |targets: &str| {
            let mut command = cargo::command(&["test", "--workspace", "--no-fail-fast"]);
            command.args([&features, targets, "--"]).args(arguments.for_tests());
            command.envs(settings.clone());
            command
        };
        tally.run_tests("tests", cargo_test("--tests").args(slow.then_some("--include-ignored")));
        left_out = tally.ignored();
        // Run apart, because an ignored doctest is not a slow one: it isn't meant to compile.
        tally.run_tests("doctests", &mut cargo_test("--doc"));
    }
    match stand_in {
        None => tally.skip("the ROCm tests", hip::NO_HEADERS),
        Some(_) if only == Some(Backend::Host) => {}
        Some(stand_in) => {
            settings.extend(backend::rocm_settings("stand-in", Some(&stand_in)));
            run_on_stand_in(&mut tally, &features, &settings, &arguments)?;
        }
    }
    if left_out > 0 {
        println!("Slow tests left out: {left_out}. Add --slow to run them.");
    }
    tally.finish()
}

fn run_on_stand_in(
    tally: &mut Tally,
    features: &str,
    settings: &Settings,
    arguments: &Arguments,
) -> Result {
    // The host pass's very selection: leaving a package out could change features, and rebuild.
    let built = cargo::executables(&["test", "--no-run", "--workspace", features, "--tests"])?;
    let demo = gpu_tests::find_tool(&built, "demo")?;
    tally.begin_pass("rocm");
    for test in built.iter().filter(|it| it.kind == Kind::Test) {
        if WITH_NO_DEVICE.iter().any(|start| test.name.starts_with(start))
            || gpu_tests::is_empty(&test.path)
        {
            continue;
        }
        let mut command = Command::new(&test.path);
        command.envs(settings.clone()).env("MEMLANE_BIN_DIR", demo.with_file_name(""));
        // One at a time: a free in one test would wait for a stream that another holds still.
        command.env("RUST_TEST_THREADS", "1").args(arguments.for_tests());
        tally.run_tests(&test.name, &mut command);
    }
    if gpu_tests::is_chosen("demo", arguments) {
        tally.run_example("demo", Command::new(demo).envs(settings.clone()));
    }
    Ok(())
}
