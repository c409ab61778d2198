//! Runs the project's commands: `cargo xtask help` lists them.

mod amdgcn;
mod backend;
mod bench;
mod bundle;
mod cargo;
mod gpu_tests;
mod hip;
mod host_tests;
mod launch;
mod lint;
mod mpi;
mod options;
mod package;
mod passes;
mod ptx;
mod python;
mod seccomp;
mod shares;
mod tally;
mod tool;
mod wheel;

use std::{env, process::ExitCode};

use options::Command;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    match run(options::parse(env::args_os().skip(1)).unwrap_or_else(|error| error.exit())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result {
    match command {
        Command::Demo { launch, rest } => launch::demo(&launch, &rest),
        Command::Test(options) => host_tests::run(&options),
        Command::TestGpu(options) => gpu_tests::run(&options),
        Command::TestPython(options) => python::test(&options),
        Command::Bench(options) => bench::run(&options),
        Command::Chart { rest } => launch::chart(&rest),
        Command::Doctor { rest } => launch::subcommand("doctor", &rest),
        Command::Cache { rest } => launch::subcommand("cache", &rest),
        Command::Lint(options) => lint::run(&options),
        Command::Package(options) => package::run(&options),
        Command::Wheel(options) => wheel::run(&options),
        Command::Amdgcn => amdgcn::run(),
        Command::Ptx(options) => ptx::run(&options),
    }
}
