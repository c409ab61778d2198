//! `cargo xtask test-gpu`. Its bundle carries a copy of xtask, so both run the very same code.

use std::{
    ffi::OsString,
    fs,
    num::NonZero,
    path::{Path, PathBuf},
    process::Command,
};

use clap::Args;

use crate::{
    Result,
    backend::{Backend, Place, Settings},
    bundle,
    cargo::{self, Executable, Kind},
    launch,
    options::{Bundling, for_tests},
    shares,
    tally::Tally,
};

const FOLDERS: [(Kind, &str); 3] =
    [(Kind::Tool, bundle::BIN), (Kind::Test, bundle::TESTS), (Kind::Example, bundle::EXAMPLES)];

/// Examples that open CUDA by name.
const CUDA_EXAMPLES: [&str; 1] = ["device-backend.beside_cudarc"];

/// Tests that read the driver's free memory, which other processes would change.
const ALONE: [&str; 2] = ["graph::", "sent_buffer::"];

/// One at a time in a process: a free in one test would wait for a stream that another holds still.
const HARNESS: [&str; 2] = ["--test-threads=1", "--include-ignored"];

/// What a share takes of the user's words. The others have chosen its tests.
const OUTPUT_FLAGS: [&str; 3] = ["--nocapture", "--no-capture", "--show-output"];

#[derive(Args)]
pub(crate) struct Options {
    /// With no AMD card, `rocm` forwards HIP's calls to an NVIDIA card
    #[arg(long, default_value = "cuda", value_parser = Backend::parser(Backend::GPUS))]
    backend: Backend,

    /// Run the tests in N processes at a time
    #[arg(long, value_name = "N", default_value = "1")]
    jobs: NonZero<usize>,

    #[command(flatten)]
    bundling: Bundling,

    /// Parts of the names of the tests to run, and options of the test harness such as --skip
    #[arg(value_name = "FILTER")]
    rest: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result {
    let &Options { backend, jobs, ref bundling, ref rest } = options;
    let Some(mut bundle) = bundling.begin()? else {
        let settings = backend.settings(bundling.place())?;
        let executables = match bundling.place() {
            Place::Checkout => build()?,
            Place::Bundle => bundled()?,
        };
        return run_all(&executables, backend, jobs, &settings, rest);
    };
    backend.equip(&mut bundle)?;
    let executables = build()?;
    for (kind, folder) in FOLDERS {
        for executable in executables.iter().filter(|executable| executable.kind == kind) {
            bundle.add(folder, &executable.name, &executable.path);
        }
    }
    let own = [format!("--backend={}", backend.name()), format!("--jobs={jobs}")].map(Into::into);
    bundle.write_command("test-gpu", &[&own, &rest[..]].concat())
}

fn bundled() -> Result<Vec<Executable>> {
    let root = bundle::root()?;
    let mut executables = Vec::new();
    for (kind, folder) in FOLDERS.map(|(kind, folder)| (kind, root.join(folder))) {
        if !folder.exists() {
            continue;
        }
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            // Tests put their scratch folders here.
            if !entry.path().is_file() {
                continue;
            }
            let name = entry.file_name().to_string_lossy().into_owned();
            executables.push(Executable { kind, name, path: entry.path() });
        }
    }
    executables.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(executables)
}

fn build() -> Result<Vec<Executable>> {
    let packages = cargo::workspace_but(&[cargo::UNTESTED, ["xtask", "memlane-chart"]].concat())?;
    let mut build =
        cargo::command(&["build", "--profile=gpu-tests", "--tests", "--bins", "--examples"]);
    let mut executables = cargo::executables(build.args(packages))?;
    executables.retain(|executable| executable.kind != Kind::Test || !is_empty(&executable.path));
    Ok(executables)
}

/// Cargo makes a test binary of every target, with tests or without.
pub(crate) fn is_empty(test: &Path) -> bool {
    let listing = Command::new(test).args(["--list", "--format=terse"]).output();
    listing.is_ok_and(|listing| listing.status.success() && listing.stdout.is_empty())
}

pub(crate) fn find_tool<'a>(executables: &'a [Executable], name: &str) -> Result<&'a PathBuf> {
    let tool = executables.iter().find(|it| it.kind == Kind::Tool && it.name == name);
    Ok(&tool.ok_or_else(|| format!("the {name} binary is missing"))?.path)
}

fn run_all(
    executables: &[Executable],
    backend: Backend,
    jobs: NonZero<usize>,
    settings: &Settings,
    arguments: &[OsString],
) -> Result {
    let of_kind = |kind| executables.iter().filter(move |executable| executable.kind == kind);
    let cli = find_tool(executables, launch::CLI)?;
    let command = |path: &PathBuf| {
        let mut command = Command::new(path);
        command.envs(settings.clone()).env("MEMLANE_BIN_DIR", cli.with_file_name(""));
        command
    };

    if !command(cli).arg("doctor").status()?.success() {
        let backend = backend.name();
        return Err(format!("found no {backend} device; `cargo xtask test` needs none").into());
    }
    let mut tally = Tally::default();
    let harness = |test: &Executable| {
        let mut command = command(&test.path);
        command.args(HARNESS);
        command
    };
    if jobs.get() == 1 {
        for test in of_kind(Kind::Test) {
            tally.run_tests(&test.name, harness(test).args(for_tests(arguments)));
        }
    } else {
        run_in_shares(of_kind(Kind::Test), harness, jobs, arguments, &mut tally)?;
    }
    for example in of_kind(Kind::Example) {
        let name = format!("example {}", example.name);
        let can_run = backend == Backend::Cuda || !CUDA_EXAMPLES.contains(&&*example.name);
        if can_run && is_chosen(&name, arguments) {
            tally.run_example(&name, &mut command(&example.path));
        }
    }
    if backend == Backend::Rocm && is_chosen("demo", arguments) {
        tally.run_example("demo", command(cli).arg("demo"));
    }
    tally.finish()
}

fn run_in_shares<'a>(
    programs: impl Iterator<Item = &'a Executable>,
    harness: impl Fn(&Executable) -> Command,
    jobs: NonZero<usize>,
    arguments: &[OsString],
    tally: &mut Tally,
) -> Result {
    let shows_output = |word: &&OsString| OUTPUT_FLAGS.iter().any(|flag| word == flag);
    let (mut together, mut apart) = (Vec::new(), Vec::new());
    for program in programs {
        let tests = shares::list(harness(program).args(for_tests(arguments)))?;
        let (alone, others): (Vec<_>, Vec<_>) =
            tests.into_iter().partition(|test| ALONE.iter().any(|it| test.starts_with(it)));
        for (tests, queue) in [(others, &mut together), (alone, &mut apart)] {
            for share in shares::deal(&tests) {
                let mut command = harness(program);
                command.args(for_tests(arguments).filter(shows_output));
                command.arg("--exact").args(&share);
                queue.push((format!("{}, from {}", program.name, share[0]), command));
            }
        }
    }
    shares::run(together, jobs, tally);
    shares::run(apart, NonZero::<usize>::MIN, tally);
    Ok(())
}

/// Applies the filters and `--skip` to an example, as the test harness does to a test.
pub(crate) fn is_chosen(name: &str, arguments: &[OsString]) -> bool {
    let mut words = for_tests(arguments).map(|word| word.to_string_lossy());
    let (mut filters, mut skips) = (Vec::new(), Vec::new());
    while let Some(word) = words.next() {
        match word.strip_prefix("--skip") {
            Some("") => skips.extend(words.next().map(String::from)),
            Some(joined) => skips.push(joined.trim_start_matches('=').to_owned()),
            None if word.starts_with('-') => {}
            None => filters.push(word.into_owned()),
        }
    }
    let matches = |patterns: &[String]| patterns.iter().any(|pattern| name.contains(pattern));
    (filters.is_empty() || matches(&filters)) && !matches(&skips)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_choose_examples_too() {
        let chosen = |words: &[&str]| {
            is_chosen("example pool.basic", &words.iter().map(Into::into).collect::<Vec<_>>())
        };
        assert!(chosen(&[]) && chosen(&["lease", "basic"]) && chosen(&["--skip", "lease"]));
        assert!(!chosen(&["lease"]) && !chosen(&["--skip", "pool"]) && !chosen(&["--skip=pool"]));
    }
}
