//! `cargo xtask bench`. Suite `torch` is a Python program, and the others are one in Rust.

use std::{ffi::OsString, path::Path, process::Command};

use clap::Args;

use crate::{
    Result,
    backend::{Backend, Place, Settings},
    bundle,
    launch::Launch,
    mpi, options,
    python::{Installed, Torch},
    tool,
};

const NAME: &str = "bench";
const TORCH: &str = "torch";
const SUITES_WITH_MPI: [&str; 2] = ["coll", "channel"];
const SUITES_IN_RUST: [&str; 4] = ["tiers", "pool", "coll", "channel"];

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    launch: Launch,

    #[command(flatten)]
    torch: Torch,

    // The benchmark's own help lists these.
    #[arg(long, hide = true)]
    traces: Option<OsString>,

    #[arg(long, hide = true)]
    size: Option<OsString>,

    #[arg(long, hide = true)]
    ring: Option<OsString>,

    #[arg(long, hide = true)]
    ram_dir: Option<OsString>,

    /// A suite (tiers, pool, coll, channel or torch), and the options that `bench --help` lists
    #[arg(value_name = "ARGUMENT")]
    rest: Vec<OsString>,
}

impl Options {
    /// The words for the program in Rust, which has options that the one in Python lacks.
    fn for_rust(&self) -> Vec<OsString> {
        let own = [
            ("--traces", &self.traces),
            ("--size", &self.size),
            ("--ring", &self.ring),
            ("--ram-dir", &self.ram_dir),
        ];
        let own = own.into_iter().filter_map(|(name, value)| Some([name.into(), value.clone()?]));
        own.flatten().chain(self.rest.iter().cloned()).collect()
    }
}

pub(crate) fn run(options: &Options) -> Result {
    let Options { launch, torch, rest, .. } = options;
    if options::asks_for_help(rest) {
        options::print_help(NAME)?;
    }
    let is_rocm = launch.backend == Some(Backend::Rocm);
    if is_rocm && has(rest, &[TORCH]) {
        return Err("the suite `torch` doesn't run through ROCm; leave `--backend rocm` out".into());
    }
    let (mut bundle, place) = (launch.bundling.begin()?, launch.bundling.place());
    let python = (needs_python(rest) && !is_rocm)
        .then(|| Installed::at(place, torch, "cuda")?.with_peers(place))
        .transpose()?;
    let rust = needs_rust(rest).then(|| launch.program("memlane-bench", NAME)).transpose()?;
    if matches!(place, Place::Checkout) && needs_mpi(rest) {
        // The benchmark looks for them beside its own folder, in a bundle too.
        let mpis = tool::target_folder(bundle::MPI)?;
        let prepared = mpi::prepare(&mpis).map_err(|error| {
            format!("can't set up the MPIs, which need pip and a C compiler: {error}")
        });
        match (&mut bundle, prepared) {
            (Some(bundle), prepared) => prepared.map(|()| bundle.add_folder(bundle::MPI, &mpis))?,
            // The cases that need them fail, and the others run.
            (None, Err(error)) => eprintln!("warning: {error}"),
            (None, Ok(())) => {}
        }
    }
    let Some(mut bundle) = bundle else {
        return measure(rust.as_deref(), python.as_ref(), launch.settings()?, options);
    };
    python.map(|python| python.equip(&mut bundle)).transpose()?;
    rust.inspect(|binary| bundle.add(bundle::BIN, NAME, binary));
    launch.write(bundle, NAME, &options.for_rust())
}

fn measure(
    rust: Option<&Path>,
    python: Option<&Installed>,
    settings: Settings,
    options: &Options,
) -> Result {
    let in_rust = match (rust, python) {
        (Some(rust), None) => return tool::exec(rust, &options.for_rust(), settings),
        (Some(rust), _) => tool::run(Command::new(rust).args(options.for_rust()).envs(settings)),
        (None, _) => Ok(()),
    };
    let Some(python) = python else { return in_rust };
    let mut words = options.rest.clone();
    words.iter().position(|word| word == TORCH).map(|suite| words.remove(suite));
    in_rust.and(tool::run(python.bench()?.args(words).args(rust.map(|_| "--append"))))
}

fn has(arguments: &[OsString], words: &[&str]) -> bool {
    arguments.iter().any(|it| words.iter().any(|word| it == word))
}

fn needs_rust(arguments: &[OsString]) -> bool {
    !has(arguments, &[TORCH])
}

/// With no suite named, all of them run. A case of `torch` needs its suite named.
fn needs_python(arguments: &[OsString]) -> bool {
    let picks_cases = arguments.iter().any(|it| it.to_string_lossy().starts_with("--case"));
    let is_narrowed =
        picks_cases || has(arguments, &SUITES_IN_RUST) || has(arguments, &["--help", "-h"]);
    has(arguments, &[TORCH]) || !is_narrowed
}

fn needs_mpi(arguments: &[OsString]) -> bool {
    !has(arguments, &["--help", "-h", "--ours-only", TORCH])
        && (has(arguments, &SUITES_WITH_MPI) || !has(arguments, &SUITES_IN_RUST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mpi_is_installed_only_for_a_run_that_uses_it() {
        let needs = |words: &[&str]| needs_mpi(&words.iter().map(Into::into).collect::<Vec<_>>());
        assert!(needs(&[]) && needs(&["--quick"]) && needs(&["coll", "--json", "pool"]));
        assert!(needs(&["channel"]) && !needs(&["torch"]));
        assert!(!needs(&["pool"]) && !needs(&["--help"]) && !needs(&["coll", "--ours-only"]));
    }

    #[test]
    fn pytorch_is_installed_only_for_a_run_that_uses_it() {
        let needs =
            |words: &[&str]| needs_python(&words.iter().map(Into::into).collect::<Vec<_>>());
        assert!(needs(&[]) && needs(&["--quick"]) && needs(&["torch", "--case", "offload"]));
        assert!(!needs(&["pool"]) && !needs(&["--help"]) && !needs(&["--case=barrier"]));
    }
}
