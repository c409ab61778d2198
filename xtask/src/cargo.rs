//! Calls cargo, and finds the executables that it built.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::{Result, hip};

/// Packages that no test run builds. The benchmarks are only linted, and Python tests its module.
pub(crate) const UNTESTED: [&str; 2] = ["memlane-bench", "memlane-python"];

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
    command.args(arguments).envs(hip::root().map(|root| ("HIP_PATH", root)));
    command
}

/// Cargo's flags for all packages but the `excluded` ones, with every feature that builds here. Only
/// `rocm` needs more than Rust and a C compiler.
pub(crate) fn workspace_but(excluded: &[&str]) -> Result<Vec<String>> {
    let mut flags = vec!["--workspace".into()];
    flags.extend(excluded.iter().map(|package| format!("--exclude={package}")));
    if hip::root().is_some() {
        flags.push("--all-features".into());
    } else {
        let metadata = output(&mut command(&["metadata", "--no-deps", "--format-version=1"]))?;
        let mut features = features_but_rocm(&serde_json::from_str(&metadata)?);
        features.retain(|it| !it.split_once('/').is_some_and(|(name, _)| excluded.contains(&name)));
        flags.push(format!("--features={}", features.join(",")));
    }
    Ok(flags)
}

fn features_but_rocm(metadata: &Value) -> Vec<String> {
    let is_rocm = |feature: &str| feature.rsplit('/').next() == Some("rocm");
    let mut features = Vec::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        for (name, implied) in package["features"].as_object().into_iter().flatten() {
            let mut implied = implied.as_array().into_iter().flatten().filter_map(Value::as_str);
            if !is_rocm(name) && !implied.any(is_rocm) {
                features.extend(package["name"].as_str().map(|it| format!("{it}/{name}")));
            }
        }
    }
    features
}

/// Builds one binary of a package in `tools/` for speed. Drivers load at run time, so it starts on a
/// machine with no GPU too.
pub(crate) fn build_tool(package: &str, name: &str) -> Result<PathBuf> {
    let features = if hip::root().is_some() { "--features=cuda,rocm" } else { "--features=cuda" };
    build_binary(&["--release", "--package", package, features], name)
}

pub(crate) fn build_binary(flags: &[&str], name: &str) -> Result<PathBuf> {
    let built = executables(command(&["build", "--bin", name]).args(flags))?;
    let tool = built.into_iter().find(|executable| executable.name == name);
    Ok(tool.ok_or_else(|| format!("cargo built no binary named {name}"))?.path)
}

/// Runs a cargo command that builds, and returns its executables, sorted by name.
pub(crate) fn executables(cargo: &mut Command) -> Result<Vec<Executable>> {
    let messages = output(cargo.arg("--message-format=json-render-diagnostics"))?;
    let mut executables: Vec<_> =
        messages.lines().filter_map(|line| executable(&serde_json::from_str(line).ok()?)).collect();
    executables.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(executables)
}

fn output(cargo: &mut Command) -> Result<String> {
    let output = cargo.stderr(Stdio::inherit()).output();
    let output = output.map_err(|error| format!("can't start cargo: {error}"))?;
    if !output.status.success() {
        return Err("the build failed".into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_hip_every_feature_is_on_but_those_that_need_it() {
        let metadata = serde_json::json!({ "packages": [
            { "name": "a", "features": { "cuda": ["dep:x"], "rocm": [], "interop": ["rocm"] } },
            { "name": "b", "features": { "amd": ["a?/rocm"], "shm": [] } },
        ]});
        assert_eq!(features_but_rocm(&metadata), ["a/cuda", "b/shm"]);
    }
}
