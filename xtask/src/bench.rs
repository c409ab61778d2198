//! `cargo xtask bench`. Suite `torch` is a Python program, and the others are one in Rust.

use std::{path::Path, process::Command};

use crate::{
    Result,
    arguments::Arguments,
    backend::{Place, Settings},
    bundle, cargo,
    launch::Launch,
    mpi,
    python::Installed,
    tool,
};

/// The command by which a bundle's script calls its copy of xtask.
pub(crate) const BUNDLED_COMMAND: &str = "bench-bundled";

const NAME: &str = "bench";
const TORCH: &str = "torch";
const SUITES_WITH_MPI: [&str; 2] = ["coll", "channel"];
const SUITES_IN_RUST: [&str; 4] = ["tiers", "pool", "coll", "channel"];

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let mut launch = Launch::new(&mut arguments)?;
    let python =
        if needs_python(&arguments) { Some(Installed::new(&mut arguments)?) } else { None };
    let rust =
        needs_rust(&arguments).then(|| cargo::build_tool("memlane-bench", NAME)).transpose()?;
    if needs_mpi(&arguments) {
        // The benchmark looks for them beside its own folder, in a bundle too.
        let mpis = tool::target_folder(bundle::MPI)?;
        let prepared = mpi::prepare(&mpis).map_err(|error| {
            format!("can't set up the MPIs, which need pip and a C compiler: {error}")
        });
        match (&mut launch.bundle, prepared) {
            (Some(bundle), prepared) => prepared.map(|()| bundle.add_folder(bundle::MPI, &mpis))?,
            // The cases that need them fail, and the others run.
            (None, Err(error)) => eprintln!("warning: {error}"),
            (None, Ok(())) => {}
        }
    }
    let Some(bundle) = &mut launch.bundle else {
        let settings = launch.settings(Place::Checkout)?;
        return measure(rust.as_deref(), python.as_ref(), settings, arguments);
    };
    python.map(|python| python.equip(bundle)).transpose()?;
    rust.inspect(|binary| bundle.add(bundle::BIN, NAME, binary));
    launch.write(BUNDLED_COMMAND, &arguments)
}

pub(crate) fn run_bundled(mut arguments: Arguments) -> Result {
    let settings = Launch::new(&mut arguments)?.settings(Place::Bundle)?;
    let rust = bundle::root()?.join(bundle::BIN).join(NAME);
    let python = needs_python(&arguments).then(Installed::bundled).transpose()?;
    measure(needs_rust(&arguments).then_some(&rust), python.as_ref(), settings, arguments)
}

fn measure(
    rust: Option<&Path>,
    python: Option<&Installed>,
    settings: Settings,
    mut arguments: Arguments,
) -> Result {
    let in_rust = match (rust, python) {
        (Some(rust), None) => return tool::exec(rust, arguments.rest(), settings),
        (Some(rust), _) => tool::run(Command::new(rust).args(arguments.rest()).envs(settings)),
        (None, _) => Ok(()),
    };
    let Some(python) = python else { return in_rust };
    arguments.take_flag(TORCH);
    for option in ["--traces", "--size", "--ring"] {
        arguments.take_value(option)?;
    }
    in_rust.and(tool::run(python.bench()?.args(arguments.rest()).args(rust.map(|_| "--append"))))
}

fn has(arguments: &Arguments, words: &[&str]) -> bool {
    arguments.rest().iter().any(|it| words.iter().any(|word| it == word))
}

fn needs_rust(arguments: &Arguments) -> bool {
    !has(arguments, &[TORCH])
}

/// With no suite named, all of them run. A case of `torch` needs its suite named.
fn needs_python(arguments: &Arguments) -> bool {
    let picks_cases = arguments.rest().iter().any(|it| it.to_string_lossy().starts_with("--case"));
    let is_narrowed =
        picks_cases || has(arguments, &SUITES_IN_RUST) || has(arguments, &["--help", "-h"]);
    has(arguments, &[TORCH]) || !is_narrowed
}

fn needs_mpi(arguments: &Arguments) -> bool {
    !has(arguments, &["--help", "-h", "--ours-only", TORCH])
        && (has(arguments, &SUITES_WITH_MPI) || !has(arguments, &SUITES_IN_RUST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mpi_is_installed_only_for_a_run_that_uses_it() {
        let needs = |words: &[&str]| needs_mpi(&Arguments::new(words));
        assert!(needs(&[]) && needs(&["--quick"]) && needs(&["coll", "--json", "pool"]));
        assert!(needs(&["channel"]) && !needs(&["torch"]));
        assert!(!needs(&["pool"]) && !needs(&["--help"]) && !needs(&["coll", "--ours-only"]));
    }

    #[test]
    fn pytorch_is_installed_only_for_a_run_that_uses_it() {
        let needs = |words: &[&str]| needs_python(&Arguments::new(words));
        assert!(needs(&[]) && needs(&["--quick"]) && needs(&["torch", "--case", "offload"]));
        assert!(!needs(&["pool"]) && !needs(&["--help"]) && !needs(&["--case=barrier"]));
    }
}
