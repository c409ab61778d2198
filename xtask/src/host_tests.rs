//! `cargo xtask test`.

use std::{ffi::OsString, process::Command, time::Instant};

use clap::{ArgGroup, Args};

use crate::{
    Result,
    backend::{self, Backend, Settings},
    cargo::{self, Executable, Kind},
    gpu_tests, hip, launch,
    options::for_tests,
    passes::{self, Choice},
    seccomp, shares,
    tally::Tally,
};

#[derive(Args)]
#[group(skip)]
#[command(group = ArgGroup::new("pass").args(["backend", "refuse_io_uring"]).multiple(true))]
pub(crate) struct Options {
    /// `rocm` runs on a stand-in for HIP that works on the CPU [default: host]
    #[arg(long, value_parser = Backend::parser([Backend::Host, Backend::Rocm]))]
    backend: Option<Backend>,

    /// Add the tests that take long, or several GiB
    #[arg(long)]
    slow: bool,

    /// Refuse io_uring with a seccomp filter, as Docker does
    #[arg(long)]
    refuse_io_uring: bool,

    /// Run only the tests that depend on `--backend rocm` or on `--refuse-io-uring`
    #[arg(long, requires = "pass", conflicts_with_all = ["only", "rest"])]
    affected: bool,

    /// Run only the tests of these crates, named by their folders
    #[arg(long, value_name = "CRATE,...")]
    only: Option<String>,

    /// Parts of the names of the tests to run, and options of the test harness such as --skip
    #[arg(value_name = "FILTER")]
    rest: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result {
    let on_rocm = options.backend == Some(Backend::Rocm);
    if on_rocm && options.slow {
        return Err("the slow tests don't run on HIP's stand-in; drop --slow".into());
    }
    if options.affected && on_rocm == options.refuse_io_uring {
        return Err("--affected takes either --backend rocm or --refuse-io-uring".into());
    }
    let mut settings = if on_rocm { stand_in_settings()? } else { host_settings()? };
    if options.refuse_io_uring {
        seccomp::refuse_io_uring()?;
        // A test holds the run to this claim.
        settings.push(("MEMLANE_TEST_IO_URING_REFUSED", "1".into()));
    }

    println!("== Building the tests. The first time, that takes most of the run.");
    let start = Instant::now();
    // Always the same packages: leaving one out could change features, and rebuild.
    let flags = cargo::workspace_but(&cargo::UNTESTED)?;
    let built = cargo::executables(cargo::command(&["test", "--no-run", "--tests"]).args(&flags))?;
    let cli = gpu_tests::find_tool(&built, launch::CLI)?;
    settings.push(("MEMLANE_BIN_DIR", cli.with_file_name("").into()));
    let tests = match (options.affected, on_rocm) {
        (true, true) => affected(&built, passes::ON_ROCM)?,
        (true, false) => affected(&built, passes::WITHOUT_IO_URING)?,
        (false, _) => chosen(&built, options.only.as_deref(), on_rocm)?,
    };
    let (seconds, count) = (start.elapsed().as_secs(), tests.len());
    println!("== Built in {seconds} s. Running {count} test programs.");

    let mut tally = Tally::default();
    tally.expect(count);
    let slow = options.slow.then_some("--include-ignored");
    for (test, filters) in tests {
        let mut command = Command::new(&test.path);
        command.envs(settings.clone()).args(slow).args(filters).args(for_tests(&options.rest));
        tally.run_tests(&test.name, &mut command);
    }
    let left_out = tally.ignored();
    if options.only.is_none() && !options.affected {
        if !on_rocm {
            let mut command = cargo::command(&["test", "--no-fail-fast", "--doc"]);
            command.args(flags).arg("--").args(for_tests(&options.rest));
            tally.run_tests("doctests", command.envs(settings));
        } else if gpu_tests::is_chosen("demo", &options.rest) {
            tally.run_example("demo", Command::new(cli).arg("demo").envs(settings));
        }
    }
    if hip::root().is_none() {
        tally.skip("the ROCm tests", hip::NO_HEADERS);
    }
    let outcome = tally.finish();
    if left_out > 0 && !on_rocm {
        println!("Slow tests left out: {left_out}. Add --slow to run them.");
    }
    outcome
}

fn host_settings() -> Result<Settings> {
    let mut settings = vec![("MEMLANE_BACKEND", "host".into())];
    if hip::root().is_some() {
        settings.push(("MEMLANE_TEST_HIP_STAND_IN", hip::build_stand_in()?.into()));
        settings.push(("MEMLANE_TEST_HIP_HEADERS", hip::headers()?.into()));
    }
    Ok(settings)
}

fn stand_in_settings() -> Result<Settings> {
    let mut settings = backend::rocm_settings("stand-in", Some(&hip::build_stand_in()?));
    // One at a time: a free in one test would wait for a stream that another holds still.
    settings.push(("RUST_TEST_THREADS", "1".into()));
    // Threads start on GPU 0, so a call that forgets to choose its GPU goes wrong on GPU 1.
    settings.push(("MEMLANE_TEST_GPU", "1".into()));
    Ok(settings)
}

/// Test programs, each with its filters.
type Tests<'a> = Vec<(&'a Executable, &'static [&'static str])>;

/// The programs that have tests, of the crates in a list with commas, or of all.
fn chosen<'a>(built: &'a [Executable], only: Option<&str>, on_rocm: bool) -> Result<Tests<'a>> {
    let is_of = |test: &Executable, package: &str| test.name.split('.').next() == Some(package);
    let mut tests: Vec<_> = built.iter().filter(|it| it.kind == Kind::Test).collect();
    if let Some(only) = only {
        if let Some(typo) = only.split(',').find(|name| !tests.iter().any(|it| is_of(it, name))) {
            return Err(format!("--only names {typo:?}, which is no crate with tests").into());
        }
        tests.retain(|test| only.split(',').any(|name| is_of(test, name)));
    }
    if on_rocm {
        tests.retain(|test| !passes::WITH_NO_DEVICE.iter().any(|no| test.name.starts_with(no)));
    }
    tests.retain(|test| !gpu_tests::is_empty(&test.path));
    Ok(tests.into_iter().map(|test| (test, &[][..])).collect())
}

/// Fails on a name that matches nothing, or a renamed test would leave its pass unnoticed.
fn affected<'a>(built: &'a [Executable], choices: &[Choice]) -> Result<Tests<'a>> {
    let mut tests = Tests::new();
    for &(name, filters) in choices {
        let stale = |what| format!("xtask/src/passes.rs names {what}, which matches no test");
        let test = built.iter().find(|it| it.name == name).ok_or_else(|| stale(name.to_owned()))?;
        let names = shares::list(&mut Command::new(&test.path))?;
        if let Some(filter) = filters.iter().find(|it| !names.iter().any(|n| n.contains(*it))) {
            return Err(stale(format!("{filter} in {name}")).into());
        }
        tests.push((test, filters));
    }
    Ok(tests)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_that_names_a_test_which_is_gone_fails() {
        let path = std::env::current_exe().unwrap();
        let built = [Executable { kind: Kind::Test, name: "own".into(), path }];
        assert!(affected(&built, &[("own", &["host_tests::"])]).is_ok());
        assert!(affected(&built, &[("own", &["host_tests::", "renamed::"])]).is_err());
        assert!(affected(&built, &[("renamed", &[])]).is_err());
    }
}
