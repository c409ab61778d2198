//! `cargo xtask package`: installs the crates and the wheel as a user would, outside the checkout.

mod archives;
mod features;
mod project;
mod readme;
mod report;
mod rust;
mod scratch;
mod wheel;

use clap::{Args, builder::PossibleValuesParser};

use crate::Result;
use archives::Archives;
use report::Report;
use scratch::Scratch;

const CRATES: [&str; 5] =
    ["device-backend", "shm-core", "pool-alloc", "tiered-storage", "local-coll"];
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(Clone, Copy)]
enum Step {
    OnArchives(fn(&Scratch, &Archives, &mut Report)),
    OnCheckout(fn(&Scratch, &mut Report)),
}

const STEPS: [(&str, Step); 6] = [
    ("contents", Step::OnArchives(archives::check_contents)),
    ("crates", Step::OnArchives(rust::from_archives)),
    ("git", Step::OnCheckout(rust::from_git)),
    ("candle", Step::OnArchives(rust::beside_candle)),
    ("features", Step::OnArchives(features::check_all)),
    ("wheel", Step::OnCheckout(wheel::check)),
];

#[derive(Args)]
pub(crate) struct Options {
    /// `git` sees only what is committed, and `wheel` installs PyTorch [default: all]
    #[arg(value_name = "STEP", value_parser = PossibleValuesParser::new(STEPS.map(|(name, _)| name)))]
    steps: Vec<String>,
}

/// Goes on after a failure, so that one pass shows all there is to mend.
pub(crate) fn run(options: &Options) -> Result {
    let (scratch, mut report) = (Scratch::new()?, Report::new());
    let mut archives = None;
    for (name, step) in chosen(&options.steps) {
        report.begin_step(name);
        match step {
            Step::OnCheckout(step) => step(&scratch, &mut report),
            Step::OnArchives(step) => {
                let pack = || report.check("cargo package", || Archives::new(&scratch));
                match archives.get_or_insert_with(pack) {
                    Some(archives) => step(&scratch, archives, &mut report),
                    None => report.skip("the crates couldn't be packaged"),
                }
            }
        }
    }
    report.finish().map_err(|error| {
        format!("{error}; the projects are kept in {}", scratch.keep().display()).into()
    })
}

fn chosen(words: &[String]) -> Vec<(&'static str, Step)> {
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| word == name);
    STEPS.into_iter().filter(|(name, _)| is_chosen(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(words: &[&str]) -> Vec<&'static str> {
        let words: Vec<_> = words.iter().map(|&word| word.into()).collect();
        chosen(&words).into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn steps_are_picked_by_name_and_all_run_by_default() {
        assert_eq!(names(&["wheel", "git", "git"]), ["git", "wheel"]);
        assert_eq!(names(&[]).len(), STEPS.len());
    }
}
