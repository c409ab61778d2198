//! `cargo xtask test-gpu`. Its bundle carries a copy of xtask, so both run the very same code.

use std::{
    env,
    ffi::OsString,
    fs,
    num::NonZero,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Result,
    arguments::Arguments,
    backend::{Backend, Place, Settings},
    bundle::{self, Bundle},
    cargo::{self, Executable, Kind},
    shares,
    tally::Tally,
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_COMMAND: &str = "test-gpu-bundled";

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

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let (backend, jobs) = (take_backend(&mut arguments)?, take_jobs(&mut arguments)?);
    let Some(dir) = arguments.take_value("--bundle")? else {
        let settings = backend.settings(Place::Checkout)?;
        return run_all(&build()?, backend, jobs, &settings, &arguments);
    };
    let mut bundle = Bundle::at(dir.into())?;
    backend.equip(&mut bundle)?;
    let executables = build()?;
    for (kind, folder) in FOLDERS {
        for executable in executables.iter().filter(|executable| executable.kind == kind) {
            bundle.add(folder, &executable.name, &executable.path);
        }
    }
    bundle.add(bundle::BIN, "xtask", &env::current_exe()?);
    let jobs = jobs.to_string();
    let command = [BUNDLED_COMMAND, "--backend", backend.name(), "--jobs", &jobs].map(Into::into);
    bundle.write("xtask", &[&command, arguments.rest()].concat())
}

pub(crate) fn run_bundled(mut arguments: Arguments) -> Result {
    let (backend, jobs) = (take_backend(&mut arguments)?, take_jobs(&mut arguments)?);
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
    run_all(&executables, backend, jobs, &backend.settings(Place::Bundle)?, &arguments)
}

fn take_backend(arguments: &mut Arguments) -> Result<Backend> {
    Ok(Backend::take(arguments, Backend::GPUS)?.unwrap_or(Backend::Cuda))
}

fn take_jobs(arguments: &mut Arguments) -> Result<NonZero<usize>> {
    let Some(word) = arguments.take_value("--jobs")? else { return Ok(NonZero::<usize>::MIN) };
    let jobs = word.to_str().and_then(|word| word.parse().ok());
    Ok(jobs.ok_or(format!("--jobs is a number from 1 up, not {word:?}"))?)
}

fn build() -> Result<Vec<Executable>> {
    let packages = ["build", "--workspace", "--exclude=xtask", &cargo::portable_features()?];
    let targets = ["--tests", "--bins", "--examples"];
    let mut executables = cargo::executables(&[&packages[..], &targets].concat())?;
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
    arguments: &Arguments,
) -> Result {
    let of_kind = |kind| executables.iter().filter(move |executable| executable.kind == kind);
    let doctor = find_tool(executables, "memlane")?;
    let command = |path: &PathBuf| {
        let mut command = Command::new(path);
        command.envs(settings.clone()).env("MEMLANE_BIN_DIR", doctor.with_file_name(""));
        command
    };

    if !command(doctor).arg("doctor").status()?.success() {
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
            tally.run_tests(&test.name, harness(test).args(arguments.for_tests()));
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
        tally.run_example("demo", command(doctor).arg("demo"));
    }
    tally.finish()
}

fn run_in_shares<'a>(
    programs: impl Iterator<Item = &'a Executable>,
    harness: impl Fn(&Executable) -> Command,
    jobs: NonZero<usize>,
    arguments: &Arguments,
    tally: &mut Tally,
) -> Result {
    let shows_output = |word: &&OsString| OUTPUT_FLAGS.iter().any(|flag| word == flag);
    let (mut together, mut apart) = (Vec::new(), Vec::new());
    for program in programs {
        let tests = shares::list(harness(program).args(arguments.for_tests()))?;
        let (alone, others): (Vec<_>, Vec<_>) =
            tests.into_iter().partition(|test| ALONE.iter().any(|it| test.starts_with(it)));
        for (tests, queue) in [(others, &mut together), (alone, &mut apart)] {
            for share in shares::deal(&tests) {
                let mut command = harness(program);
                command.args(arguments.for_tests().filter(shows_output));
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
pub(crate) fn is_chosen(name: &str, arguments: &Arguments) -> bool {
    let mut words = arguments.for_tests().map(|word| word.to_string_lossy());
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
    fn jobs_are_one_unless_a_number_says_otherwise() {
        let jobs = |words: &[&str]| take_jobs(&mut Arguments::new(words)).map(NonZero::get);
        assert_eq!((jobs(&[]).unwrap(), jobs(&["--jobs=1", "--jobs", "16"]).unwrap()), (1, 16));
        assert!(["0", "many", "1.5"].iter().all(|word| jobs(&["--jobs", word]).is_err()));
    }

    #[test]
    fn filters_choose_examples_too() {
        let chosen = |words: &[&str]| is_chosen("example pool.basic", &Arguments::new(words));
        assert!(chosen(&[]) && chosen(&["lease", "basic"]) && chosen(&["--skip", "lease"]));
        assert!(!chosen(&["lease"]) && !chosen(&["--skip", "pool"]) && !chosen(&["--skip=pool"]));
    }
}
