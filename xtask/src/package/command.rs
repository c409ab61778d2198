//! Installs the `memlane` command with cargo, and tries an installed one.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    CLI,
    archives::{Archives, VERSION},
    git_url, project,
    report::Report,
    scratch::Scratch,
};
use crate::{
    Result,
    tool::{capture, checkout},
};

/// A small checkpoint, and a cache's directory with three pages. Both are used as copies.
const MODEL: &str = "tiered-storage/tests/saved/v1.safetensors";
const CACHE: &str = "tiered-storage/tests/cached";

pub(super) fn install_with_cargo(scratch: &Scratch, archives: &Archives, report: &mut Report) {
    let (name, folder) = CLI;
    let install = |root: &str, source: &[&str]| -> Result {
        scratch.forget_our_builds()?;
        let root = scratch.folder(&format!("command-{root}"))?;
        capture(scratch.cargo(&root, &["install", "--root=."]).args(source))?;
        try_out(&root.join("bin/memlane"))
    };
    report.check("it installs from a path, and works", || {
        install("path", &["--locked", &path_option(checkout().join(folder))])
    });
    if let Some(url) = git_url(report) {
        report.check("it installs from a git URL, and works", || {
            install("git", &["--locked", "--git", &url, name])
        });
    }
    report.check("it installs from its archive, and works", || {
        let config = scratch.folder("command-config")?.join("patches.toml");
        fs::write(&config, project::patches(archives))?;
        let config = format!("--config={}", config.display());
        install("archive", &[&config, &path_option(archives.folder(name))])
    });
}

fn path_option(path: PathBuf) -> String {
    format!("--path={}", path.display())
}

/// Runs each subcommand of `program` in a folder of its own.
pub(super) fn try_out(program: &Path) -> Result {
    let folder = TempDir::new()?;
    fs::copy(checkout().join(MODEL), folder.path().join("model.safetensors"))?;
    capture(
        Command::new("cp").arg("-R").arg(checkout().join(CACHE)).arg(folder.path().join("kv")),
    )?;
    let run = |line: &str| {
        let mut command = Command::new(program);
        command.args(line.split(' ')).current_dir(&folder);
        // The caller's shell may force a backend that isn't built in, or supply another package.
        capture(command.env_remove("MEMLANE_BACKEND").env_remove("PYTHONPATH"))
    };

    for subcommand in ["doctor", "demo", "cache"] {
        let help = run(&format!("{subcommand} --help"))?;
        if !help.contains(&format!("memlane {subcommand}")) || !help.contains("--json") {
            return Err(
                format!("the help of {subcommand} lacks its name or --json:\n{help}").into()
            );
        }
    }
    let doctor = run("doctor . --json")?;
    if doctor.contains("without the `cuda` feature") {
        return Err("it was built without the `cuda` feature".into());
    }
    expect(&doctor, "/version", json!(VERSION))?;
    expect(&doctor, "/collectives/groups/available", json!(true))?;
    expect(&run("demo model.safetensors --ranks 2 --json")?, "/ranks", json!(2))?;
    expect(&run("cache kv verify --json")?, "/verified_pages", json!(3))
}

fn expect(report: &str, pointer: &str, value: Value) -> Result {
    if serde_json::from_str::<Value>(report)?.pointer(pointer) != Some(&value) {
        return Err(format!("{pointer} isn't {value} in {report}").into());
    }
    Ok(())
}
