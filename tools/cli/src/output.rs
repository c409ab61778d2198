//! What a subcommand reports, and how it reaches standard output.

use std::io::{self, Write};

use serde_json::Value;

use crate::Result;

/// A subcommand's report, in both of its forms.
pub(crate) struct Output {
    pub(crate) text: String,
    /// The object that `--json` prints. `docs/command.md` lists its fields.
    pub(crate) fields: Value,
    /// Whether the exit status is 1, because of what the report says.
    pub(crate) failed: bool,
}

/// Flushes too, because nothing flushes Rust's buffer when a Python process exits.
pub(crate) fn print(text: &str) -> Result {
    let mut stdout = io::stdout().lock();
    check_printed(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

/// A closed pipe is no error, since a reader such as `head` may leave early.
pub(crate) fn check_printed(outcome: io::Result<()>) -> Result {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("can't write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}
