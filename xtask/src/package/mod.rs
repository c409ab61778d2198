//! `cargo xtask package`: installs the crates, the command and the wheel as a user would, outside
//! the checkout.

mod archives;
mod command;
mod dependencies;
mod features;
mod manylinux;
mod project;
mod readme;
mod report;
mod rust;
mod scratch;
mod wheel;

use std::process::Command;

use clap::{Args, builder::PossibleValuesParser};

use crate::{
    Result,
    tool::{capture, checkout},
};
use archives::Archives;
use report::Report;
use scratch::Scratch;

const CRATES: [&str; 5] =
    ["device-backend", "shm-core", "pool-alloc", "tiered-storage", "local-coll"];
/// The package of the `memlane` command, and its folder.
const CLI: (&str, &str) = ("memlane-cli", "tools/cli");
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

/// The name and the folder of each package that goes to a registry.
fn published() -> impl Iterator<Item = (&'static str, &'static str)> {
    CRATES.into_iter().map(|name| (name, name)).chain([CLI])
}

#[derive(Clone, Copy)]
enum Step {
    OnArchives(fn(&Scratch, &Archives, &mut Report)),
    OnCheckout(fn(&Scratch, &mut Report)),
}

const STEPS: [(&str, Step); 10] = [
    ("dependencies", Step::OnCheckout(dependencies::check)),
    ("contents", Step::OnArchives(archives::check_contents)),
    ("publish", Step::OnCheckout(archives::publish_dry_run)),
    ("crates", Step::OnArchives(rust::from_archives)),
    ("git", Step::OnCheckout(rust::from_git)),
    ("candle", Step::OnArchives(rust::beside_candle)),
    ("features", Step::OnArchives(features::check_all)),
    ("command", Step::OnArchives(command::install_with_cargo)),
    ("wheel", Step::OnCheckout(wheel::check)),
    ("pip", Step::OnCheckout(wheel::from_git)),
];

#[derive(Args)]
pub(crate) struct Options {
    /// An install by git URL sees only what is committed, and `wheel` installs PyTorch [default: all]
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

/// The checkout's URL, if it is a git repository.
fn git_url(report: &mut Report) -> Option<String> {
    if !checkout().join(".git").exists() {
        report.skip("the install by git URL, since this is not a git checkout");
        return None;
    }
    if git(&["status", "--porcelain"]).is_ok_and(|changes| !changes.is_empty()) {
        report.skip("your uncommitted changes; a git URL gives only the last commit");
    }
    Some(format!("file://{}", checkout().display()))
}

fn git(words: &[&str]) -> Result<String> {
    capture(Command::new("git").current_dir(checkout()).args(words))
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
