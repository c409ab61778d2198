//! `cargo xtask lint`.

use crate::{Result, cargo, hip};

/// Runs every check, so that one pass shows all there is to mend.
pub(crate) fn run() -> Result {
    let features = cargo::portable_features()?;
    let clippy = |features: &str| {
        cargo::command(&["clippy", "--workspace", "--all-targets", features, "--", "-Dwarnings"])
    };
    let mut rustdoc = cargo::command(&["doc", "--workspace", "--no-deps", &features]);
    rustdoc.env("RUSTDOCFLAGS", "-Dwarnings");
    let checks = [
        ("rustfmt", cargo::command(&["fmt", "--all", "--check"])),
        ("clippy with no features", clippy("--no-default-features")),
        ("clippy with all features", clippy(&features)),
        ("rustdoc", rustdoc),
    ];

    let mut failed = Vec::new();
    for (name, mut command) in checks {
        println!("== {name}");
        if !command.status().map_err(|error| format!("can't start {name}: {error}"))?.success() {
            failed.push(name);
        }
    }
    if hip::root().is_none() {
        println!("SKIPPED the ROCm code: {}", hip::NO_HEADERS);
    }
    if !failed.is_empty() {
        return Err(format!("these checks failed: {}", failed.join(", ")).into());
    }
    println!("All checks passed.");
    Ok(())
}
