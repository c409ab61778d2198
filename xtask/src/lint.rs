//! `cargo xtask lint`.

use std::process::Command;

use clap::Args;

use crate::{Result, cargo, hip, python};

#[derive(Args)]
pub(crate) struct Options {
    /// Check the Python code instead, with ruff and mypy
    #[arg(long)]
    python: bool,
}

/// Runs every check, so that one pass shows all there is to mend.
pub(crate) fn run(options: &Options) -> Result {
    let is_python = options.python;
    let mut failed = Vec::new();
    for (name, mut command) in if is_python { python::checks()? } else { rust_checks()? } {
        println!("== {name}");
        if !command.status().map_err(|error| format!("can't start {name}: {error}"))?.success() {
            failed.push(name);
        }
    }
    if !is_python && hip::root().is_none() {
        println!("SKIPPED the ROCm code: {}", hip::NO_HEADERS);
    }
    if !failed.is_empty() {
        return Err(format!("these checks failed: {}", failed.join(", ")).into());
    }
    println!("All checks passed.");
    Ok(())
}

fn rust_checks() -> Result<Vec<(&'static str, Command)>> {
    let workspace = cargo::workspace_but(&[])?;
    let workspace: Vec<_> = workspace.iter().map(String::as_str).collect();
    let clippy =
        |what: &[&str]| cargo::command(&[&["clippy"], what, &["--", "-Dwarnings"]].concat());
    // Only users build with no features, and only the libraries.
    let libraries = ["--package=tiered-storage", "--package=local-coll", "--no-default-features"];
    let mut rustdoc = cargo::command(&["doc", "--no-deps"]);
    rustdoc.args(&workspace).env("RUSTDOCFLAGS", "-Dwarnings");
    Ok(vec![
        ("rustfmt", cargo::command(&["fmt", "--all", "--check"])),
        ("clippy with no features", clippy(&libraries)),
        ("clippy with all features", clippy(&[&workspace[..], &["--all-targets"]].concat())),
        ("rustdoc", rustdoc),
    ])
}
