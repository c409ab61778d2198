//! Checks that a wheel needs no newer system than its tag says.

use std::{path::Path, process::Command};

use serde_json::Value;

use crate::{
    Result,
    tool::capture,
    wheel::{self, GLIBC_MINOR},
};

/// Checks the tag in the wheel's name, and the tag that auditwheel finds from its contents.
pub(super) fn audit(wheel: &Path) -> Result {
    let name = wheel.file_name().unwrap_or_default().to_string_lossy();
    if glibc_minor(&name) != Some(GLIBC_MINOR) {
        return Err(format!("{name} isn't tagged manylinux_2_{GLIBC_MINOR}").into());
    }
    let audit = capture(wheel::program("auditwheel")?.args(["show", "--json"]).arg(wheel))?;
    match serde_json::from_str::<Value>(&audit)?["overall_tag"].as_str().and_then(glibc_minor) {
        Some(needed) if needed <= GLIBC_MINOR => Ok(()),
        _ => Err(format!("auditwheel finds that it needs more: {audit}").into()),
    }
}

fn glibc_minor(tag: &str) -> Option<u32> {
    tag.split_once("manylinux_2_")?.1.split('_').next()?.parse().ok()
}

/// A shared library still links if it calls a function that the chosen glibc lacks. The symbol then
/// has no version, so auditwheel passes it, and the import fails on an old system.
pub(super) fn check_symbols(module: &Path) -> Result {
    let symbols = capture(Command::new("nm").args(["--dynamic", "--undefined-only"]).arg(module))?;
    match unversioned(&symbols).as_slice() {
        [] => Ok(()),
        names => Err(format!("glibc 2.{GLIBC_MINOR} lacks {}", names.join(", ")).into()),
    }
}

/// Leaves out weak symbols, which may be absent, and those that Python provides.
fn unversioned(symbols: &str) -> Vec<&str> {
    let needed = symbols.lines().filter_map(|line| line.trim().strip_prefix("U "));
    needed.filter(|it| !it.contains('@') && !it.trim_start_matches('_').starts_with("Py")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_manylinux_tag_names_a_glibc() {
        assert_eq!(glibc_minor("a-0.1.0-cp310-abi3-manylinux_2_34_x86_64.whl"), Some(34));
        assert_eq!(glibc_minor("a-0.1.0-cp310-abi3-linux_x86_64.whl"), None);
    }

    #[test]
    fn a_function_that_the_old_glibc_lacks_is_found() {
        let symbols =
            "  U PyErr_Print\n  U _Py_IncRef\n  U gettid\n  w statx\n  U read@GLIBC_2.2.5\n";
        assert_eq!(unversioned(symbols), ["gettid"]);
    }
}
