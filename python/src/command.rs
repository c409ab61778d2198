//! The `memlane` command, which `memlane/__main__.py` runs.

use std::{ffi::OsString, process::Command};

use pyo3::prelude::*;

/// Returns the exit status. `python`, given `python_arguments`, starts the command in a new process.
#[pyfunction]
pub(crate) fn run_command(
    py: Python<'_>,
    arguments: Vec<OsString>,
    python: OsString,
    python_arguments: Vec<OsString>,
) -> u8 {
    let relaunch = || {
        let mut command = Command::new(&python);
        command.args(&python_arguments);
        Ok(command)
    };
    py.detach(|| memlane_cli::run(arguments, &relaunch))
}
