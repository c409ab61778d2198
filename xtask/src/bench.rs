//! `cargo xtask bench`.

use crate::{Result, arguments::Arguments, bundle, cargo, launch::Launch, mpi};

const NAME: &str = "bench";
const SUITES_WITH_MPI: [&str; 2] = ["coll", "channel"];
const SUITES_WITHOUT_MPI: [&str; 3] = ["tiers", "pool", "torch"];

pub(crate) fn run(mut arguments: Arguments) -> Result {
    let mut launch = Launch::new(NAME, &mut arguments)?;
    let bench = cargo::build_tool(NAME)?;
    // The benchmark looks for them beside its own folder, in a bundle too.
    let mpis = bench.ancestors().nth(2).ok_or("the benchmark has no folder")?.join(bundle::MPI);
    let needs_mpi = needs_mpi(&arguments);
    let prepared = if needs_mpi { mpi::prepare(&mpis) } else { Ok(()) };
    let prepared = prepared.map_err(|error| {
        format!("can't set up the MPIs, which need pip and a C compiler: {error}")
    });
    match (&mut launch.bundle, prepared) {
        (Some(_), Err(error)) => return Err(error.into()),
        (Some(bundle), Ok(())) if needs_mpi => bundle.add_folder(bundle::MPI, &mpis),
        // The cases that need them fail, and the others run.
        (None, Err(error)) => eprintln!("warning: {error}"),
        (_, Ok(())) => {}
    }
    launch.finish(&bench, &arguments)
}

/// With no suite named, all of them run.
fn needs_mpi(arguments: &Arguments) -> bool {
    let has =
        |words: &[&str]| arguments.rest().iter().any(|it| words.iter().any(|word| it == word));
    !has(&["--help", "-h", "--ours-only"]) && (has(&SUITES_WITH_MPI) || !has(&SUITES_WITHOUT_MPI))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mpi_is_installed_only_for_a_run_that_uses_it() {
        let needs = |words: &[&str]| needs_mpi(&Arguments::new(words));
        assert!(needs(&[]) && needs(&["--quick"]) && needs(&["coll", "--json", "pool"]));
        assert!(needs(&["channel"]));
        assert!(!needs(&["pool"]) && !needs(&["--help"]) && !needs(&["coll", "--ours-only"]));
    }
}
