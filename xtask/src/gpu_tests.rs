//! `cargo xtask test-gpu`. Its bundle carries a copy of xtask, so both run the very same code.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Result,
    arguments::Arguments,
    backend::{Backend, Place, Settings},
    bundle::{self, Bundle},
    cargo::{self, Executable, Kind},
    tally::Tally,
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_COMMAND: &str = "test-gpu-bundled";

const FOLDERS: [(Kind, &str); 3] =
    [(Kind::Tool, bundle::BIN), (Kind::Test, bundle::TESTS), (Kind::Example, bundle::EXAMPLES)];

/// Examples that open CUDA by name.
const CUDA_EXAMPLES: [&str; 1] = ["device-backend.beside_cudarc"];

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let backend = take_backend(&mut arguments)?;
    let Some(dir) = arguments.take_value("--bundle")? else {
        let settings = backend.settings(Place::Checkout)?;
        return run_all(&build()?, backend, &settings, &arguments);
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
    let command = [BUNDLED_COMMAND, "--backend", backend.name()].map(Into::into);
    bundle.write("xtask", &[&command, arguments.rest()].concat())
}

pub(crate) fn run_bundled(mut arguments: Arguments) -> Result {
    let backend = take_backend(&mut arguments)?;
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
    run_all(&executables, backend, &backend.settings(Place::Bundle)?, &arguments)
}

fn take_backend(arguments: &mut Arguments) -> Result<Backend> {
    Ok(Backend::take(arguments, Backend::GPUS)?.unwrap_or(Backend::Cuda))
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
    settings: &Settings,
    arguments: &Arguments,
) -> Result {
    let of_kind = |kind| executables.iter().filter(move |executable| executable.kind == kind);
    let doctor = find_tool(executables, "doctor")?;
    let command = |path: &PathBuf| {
        let mut command = Command::new(path);
        command.envs(settings.clone()).env("MEMLANE_BIN_DIR", doctor.with_file_name(""));
        command
    };

    if !command(doctor).status()?.success() {
        let backend = backend.name();
        return Err(format!("found no {backend} device; `cargo xtask test` needs none").into());
    }
    let mut tally = Tally::default();
    for test in of_kind(Kind::Test) {
        // One at a time: a free in one test would wait for a stream that another holds still.
        let mut command = command(&test.path);
        command.args(["--test-threads=1", "--include-ignored"]).args(arguments.for_tests());
        tally.run_tests(&test.name, &mut command);
    }
    for example in of_kind(Kind::Example) {
        let name = format!("example {}", example.name);
        let can_run = backend == Backend::Cuda || !CUDA_EXAMPLES.contains(&&*example.name);
        if can_run && is_chosen(&name, arguments) {
            tally.run_example(&name, &mut command(&example.path));
        }
    }
    if backend == Backend::Rocm && is_chosen("demo", arguments) {
        tally.run_example("demo", &mut command(find_tool(executables, "demo")?));
    }
    tally.finish()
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
    fn filters_choose_examples_too() {
        let chosen = |words: &[&str]| is_chosen("example pool.basic", &Arguments::new(words));
        assert!(chosen(&[]) && chosen(&["lease", "basic"]) && chosen(&["--skip", "lease"]));
        assert!(!chosen(&["lease"]) && !chosen(&["--skip", "pool"]) && !chosen(&["--skip=pool"]));
    }
}
