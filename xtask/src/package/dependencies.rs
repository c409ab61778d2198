//! Limits how many crates a user of each of ours has to build.

use std::collections::BTreeSet;

use super::{report::Report, scratch::Scratch};
use crate::{
    Result,
    tool::{capture, checkout},
};

/// The most crates in each one's tree, itself included: its normal and build dependencies with the
/// default features, at the versions in `Cargo.lock`. Raise a limit only for a crate's own job.
const LIMITS: [(&str, usize); 6] = [
    ("device-backend", 16),
    ("shm-core", 7),
    ("pool-alloc", 12),
    ("tiered-storage", 35),
    ("local-coll", 27),
    ("memlane-cli", 82),
];

pub(super) fn check(scratch: &Scratch, report: &mut Report) {
    for (name, limit) in LIMITS {
        report.check(&format!("{name} builds at most {limit} crates"), || {
            let arguments = ["tree", "--locked", "--edges=normal,build", "--prefix=none"];
            let mut cargo = scratch.cargo(checkout(), &arguments);
            within(&capture(cargo.args(["--package", name]))?, limit)
        });
    }
}

/// Each line of `tree` starts with a name and a version. Two versions of a crate count as two.
fn within(tree: &str, limit: usize) -> Result {
    let crates: BTreeSet<_> = tree.lines().filter_map(|line| line.split(" (").next()).collect();
    match crates.len() {
        count if count <= limit => Ok(()),
        count => Err(format!("it builds {count}: {}", Vec::from_iter(crates).join(", ")).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_counts_once_for_each_of_its_versions() {
        let tree = "a v0.1.0 (/a)\nsyn v2.0.0\nb v1.0.0 (proc-macro)\nsyn v2.0.0 (*)\nsyn v3.0.0\n";
        within(tree, 4).unwrap();
        let error = within(tree, 3).unwrap_err().to_string();
        assert_eq!(error, "it builds 4: a v0.1.0, b v1.0.0, syn v2.0.0, syn v3.0.0");
    }

    #[test]
    fn every_published_package_has_a_limit() {
        assert!(super::super::published().map(|it| it.0).eq(LIMITS.map(|it| it.0)));
    }
}
