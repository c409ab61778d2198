//! `cargo xtask lint`.

use std::process::Command;

use crate::{Result, arguments::Arguments, cargo, hip, python};

/// Runs every check, so that one pass shows all there is to mend.
pub(crate) fn run(mut arguments: Arguments) -> Result {
    let is_python = arguments.take_flag("--python");
    if !arguments.rest().is_empty() {
        return Err("lint takes only --python".into());
    }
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
    let features = cargo::portable_features()?;
    let clippy =
        |what: &[&str]| cargo::command(&[&["clippy"], what, &["--", "-Dwarnings"]].concat());
    // Only users build with no features, and only the libraries.
    let libraries = ["--package=tiered-storage", "--package=local-coll", "--no-default-features"];
    let mut rustdoc = cargo::command(&["doc", "--workspace", "--no-deps", &features]);
    rustdoc.env("RUSTDOCFLAGS", "-Dwarnings");
    Ok(vec![
        ("rustfmt", cargo::command(&["fmt", "--all", "--check"])),
        ("clippy with no features", clippy(&libraries)),
        ("clippy with all features", clippy(&["--workspace", "--all-targets", &features])),
        ("rustdoc", rustdoc),
    ])
}
