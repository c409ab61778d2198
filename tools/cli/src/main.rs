//! The `memlane` command, as `cargo install` builds it.

use std::{
    env,
    process::{Command, ExitCode},
};

fn main() -> ExitCode {
    memlane_cli::run(env::args_os().skip(1), &|| env::current_exe().map(Command::new)).into()
}
