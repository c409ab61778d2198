//! `cargo xtask test`.

use std::process::Command;

use crate::{
    Result,
    arguments::Arguments,
    backend::{self, Backend, Settings},
    cargo::{self, Executable, Kind},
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
    let backend = Backend::take(&mut arguments, [Backend::Host, Backend::Rocm])?;
    let only = arguments.take_value("--only")?.map(|it| it.to_string_lossy().into_owned());
    let slow = arguments.take_flag("--slow");
    if backend == Some(Backend::Rocm) {
        hip::headers()?;
        if slow {
            return Err("the slow tests don't run on HIP's stand-in; drop --slow".into());
        }
    }
    let mut settings = Settings::new();
    if arguments.take_flag("--refuse-io-uring") {
        seccomp::refuse_io_uring()?;
        // A test holds the run to this claim.
        settings.push(("MEMLANE_TEST_IO_URING_REFUSED", "1".into()));
    }
    let stand_in = hip::root().map(|_| hip::build_stand_in()).transpose()?;
    // Always the whole workspace: leaving a package out could change features, and rebuild.
    let cargo_test = ["test", "--workspace", &cargo::portable_features()?];
    let built = cargo::executables(&[&cargo_test[..], &["--no-run", "--tests"]].concat())?;
    let (tests, demo) =
        (chosen_tests(&built, only.as_deref())?, gpu_tests::find_tool(&built, "memlane")?);
    settings.push(("MEMLANE_BIN_DIR", demo.with_file_name("").into()));

    let (mut tally, mut left_out) = (Tally::default(), 0);
    if backend != Some(Backend::Rocm) {
        let mut settings = settings.clone();
        settings.push(("MEMLANE_BACKEND", "host".into()));
        if let Some(stand_in) = &stand_in {
            settings.push(("MEMLANE_TEST_HIP_STAND_IN", stand_in.into()));
            settings.push(("MEMLANE_TEST_HIP_HEADERS", hip::headers()?.into()));
        }
        for test in &tests {
            let mut command = Command::new(&test.path);
            command.envs(settings.clone()).args(slow.then_some("--include-ignored"));
            tally.run_tests(&test.name, command.args(arguments.for_tests()));
        }
        left_out = tally.ignored();
        if only.is_none() {
            let mut command = cargo::command(&cargo_test);
            command.args(["--no-fail-fast", "--doc", "--"]).args(arguments.for_tests());
            tally.run_tests("doctests", command.envs(settings));
        }
    }
    match stand_in {
        None => tally.skip("the ROCm tests", hip::NO_HEADERS),
        Some(_) if backend == Some(Backend::Host) => {}
        Some(stand_in) => {
            settings.extend(backend::rocm_settings("stand-in", Some(&stand_in)));
            // One at a time: a free in one test would wait for a stream that another holds still.
            settings.push(("RUST_TEST_THREADS", "1".into()));
            // Threads start on GPU 0, so a call that forgets to choose its GPU goes wrong on GPU 1.
            settings.push(("MEMLANE_TEST_GPU", "1".into()));
            tally.begin_pass("rocm");
            for test in
                tests.iter().filter(|it| !WITH_NO_DEVICE.iter().any(|no| it.name.starts_with(no)))
            {
                let mut command = Command::new(&test.path);
                tally.run_tests(
                    &test.name,
                    command.envs(settings.clone()).args(arguments.for_tests()),
                );
            }
            if only.is_none() && gpu_tests::is_chosen("demo", &arguments) {
                tally.run_example("demo", Command::new(demo).arg("demo").envs(settings));
            }
        }
    }
    if left_out > 0 {
        println!("Slow tests left out: {left_out}. Add --slow to run them.");
    }
    tally.finish()
}

/// The programs that have tests, of the crates in a list with commas, or of all.
fn chosen_tests<'a>(built: &'a [Executable], only: Option<&str>) -> Result<Vec<&'a Executable>> {
    let is_of = |test: &Executable, package: &str| test.name.split('.').next() == Some(package);
    let mut tests: Vec<_> = built.iter().filter(|it| it.kind == Kind::Test).collect();
    if let Some(only) = only {
        if let Some(typo) = only.split(',').find(|name| !tests.iter().any(|it| is_of(it, name))) {
            return Err(format!("--only names {typo:?}, which is no crate with tests").into());
        }
        tests.retain(|test| only.split(',').any(|name| is_of(test, name)));
    }
    tests.retain(|test| !gpu_tests::is_empty(&test.path));
    Ok(tests)
}
