//! Calls cargo, and finds the executables that it built.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::Result;

/// Every feature that builds with only Rust and a C compiler.
pub(crate) const PORTABLE_FEATURES: &str = "--all-features";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Test,
    Example,
    Tool,
}

pub(crate) struct Executable {
    pub(crate) kind: Kind,
    /// A tool's own name; for the others, `PACKAGE.TARGET`, since target names repeat.
    pub(crate) name: String,
    pub(crate) path: PathBuf,
}

/// The cargo that started us, with its first arguments.
pub(crate) fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments);
    command
}

/// Builds one binary of `integration-tests` for speed. Drivers load at run time, so it starts on a
/// machine with no GPU too.
pub(crate) fn build_tool(name: &str) -> Result<PathBuf> {
    let built = build(&["--release", "-p", "integration-tests", "--features=cuda", "--bin", name])?;
    let tool = built.into_iter().find(|executable| executable.name == name);
    Ok(tool.ok_or_else(|| format!("cargo built no binary named {name}"))?.path)
}

/// Runs `cargo build` and returns its executables, sorted by name.
pub(crate) fn build(arguments: &[&str]) -> Result<Vec<Executable>> {
    let output = command(&["build", "--message-format=json-render-diagnostics"])
        .args(arguments)
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("can't start cargo: {error}"))?;
    if !output.status.success() {
        return Err("the build failed".into());
    }
    let mut executables: Vec<_> = String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| executable(&serde_json::from_str(line).ok()?))
        .collect();
    executables.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(executables)
}

fn executable(message: &Value) -> Option<Executable> {
    let path = message["executable"].as_str()?.into();
    let target = message["target"]["name"].as_str()?;
    let package = Path::new(message["manifest_path"].as_str()?).parent()?.file_name()?.display();
    let is_test = message["profile"]["test"].as_bool()?;
    let (kind, name) = match (message["target"]["kind"][0].as_str()?, is_test) {
        ("example", false) => (Kind::Example, format!("{package}.{target}")),
        (_, false) => (Kind::Tool, target.to_owned()),
        ("test", true) => (Kind::Test, format!("{package}.{target}")),
        ("lib", true) => (Kind::Test, format!("{package}.lib")),
        (kind, true) => (Kind::Test, format!("{package}.{kind}-{target}")),
    };
    Some(Executable { kind, name, path })
}
