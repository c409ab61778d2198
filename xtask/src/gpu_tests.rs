//! `cargo xtask test-gpu`. Its bundle carries a copy of xtask, so both run the very same code.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Result,
    arguments::Arguments,
    bundle::{self, Bundle},
    cargo::{self, Executable, Kind, PORTABLE_FEATURES},
    tally::Tally,
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_COMMAND: &str = "test-gpu-bundled";

const FOLDERS: [(Kind, &str); 3] =
    [(Kind::Tool, bundle::BIN), (Kind::Test, bundle::TESTS), (Kind::Example, bundle::EXAMPLES)];

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let backend = take_backend(&mut arguments)?;
    let Some(dir) = arguments.take_value("--bundle")? else {
        return run_all(&build()?, backend, &arguments);
    };
    let mut bundle = Bundle::at(dir.into())?;
    let executables = build()?;
    for (kind, folder) in FOLDERS {
        for executable in executables.iter().filter(|executable| executable.kind == kind) {
            bundle.add(folder, &executable.name, &executable.path);
        }
    }
    bundle.add(bundle::BIN, "xtask", &env::current_exe()?);
    let command = [BUNDLED_COMMAND, "--backend", backend].map(Into::into);
    bundle.write("xtask", &[&command, arguments.rest()].concat())
}

pub(crate) fn run_bundled(mut arguments: Arguments) -> Result {
    let backend = take_backend(&mut arguments)?;
    let this = env::current_exe()?;
    let root = this.ancestors().nth(2).ok_or("this copy of xtask is not in a bundle")?;
    let mut executables = Vec::new();
    for (kind, folder) in FOLDERS.map(|(kind, folder)| (kind, root.join(folder))) {
        if !folder.exists() {
            continue;
        }
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            executables.push(Executable { kind, name, path: entry.path() });
        }
    }
    executables.sort_by(|a, b| a.name.cmp(&b.name));
    run_all(&executables, backend, &arguments)
}

fn take_backend(arguments: &mut Arguments) -> Result<&'static str> {
    match arguments.take_value("--backend")?.as_ref().map(|name| name.to_string_lossy()).as_deref()
    {
        None | Some("cuda") => Ok("cuda"),
        Some("rocm") => Err("the rocm backend is not built in; use --backend cuda".into()),
        Some(other) => Err(format!("--backend is cuda or rocm, not {other:?}").into()),
    }
}

fn build() -> Result<Vec<Executable>> {
    let packages = ["--workspace", "--exclude=xtask", PORTABLE_FEATURES];
    let mut executables = cargo::build(&[packages, ["--tests", "--bins", "--examples"]].concat())?;
    executables.retain(|executable| executable.kind != Kind::Test || !is_empty(&executable.path));
    Ok(executables)
}

/// Cargo makes a test binary of every target, with tests or without.
fn is_empty(test: &Path) -> bool {
    let listing = Command::new(test).args(["--list", "--format=terse"]).output();
    listing.is_ok_and(|listing| listing.status.success() && listing.stdout.is_empty())
}

fn run_all(executables: &[Executable], backend: &str, arguments: &Arguments) -> Result {
    let of_kind = |kind| executables.iter().filter(move |executable| executable.kind == kind);
    let doctor = of_kind(Kind::Tool).find(|tool| tool.name == "doctor");
    let doctor = &doctor.ok_or("the doctor binary, which looks for a device, is missing")?.path;
    let command = |path: &PathBuf| {
        let mut command = Command::new(path);
        command.env("MEMLANE_BACKEND", backend).env("MEMLANE_BIN_DIR", doctor.with_file_name(""));
        command
    };

    if !command(doctor).status()?.success() {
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
        if is_chosen(&name, arguments) {
            tally.run_example(&name, &mut command(&example.path));
        }
    }
    tally.finish()
}

/// Applies the filters and `--skip` to an example, as the test harness does to a test.
fn is_chosen(name: &str, arguments: &Arguments) -> bool {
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
