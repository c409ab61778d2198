//! Compiles every combination of each crate's features. The sources are the archives', so this
//! also shows that no feature needs a file from outside its crate.

use serde_json::Value;

use super::{
    CRATES,
    archives::Archives,
    project::{self, Project},
    report::Report,
    scratch::Scratch,
};
use crate::{hip, tool::capture};

pub(super) fn check_all(scratch: &Scratch, archives: &Archives, report: &mut Report) {
    let has_hip = hip::root().is_some();
    let which = if has_hip { "" } else { " but rocm" };
    for name in CRATES {
        report.check(&format!("{name} compiles with every combination of features{which}"), || {
            let (manifest, tables) =
                (archives.manifest(scratch, name)?, project::packaged(archives, name));
            let project = Project::new(scratch, "features", name, &tables, "fn main() {}")?;
            for features in combinations(&manifest["features"]) {
                if has_hip || !features.contains(&"rocm") {
                    capture(&mut project.cargo("check", &features))
                        .map_err(|error| format!("with {features:?}: {error}"))?;
                }
            }
            Ok(())
        });
    }
    if !has_hip {
        report.skip(&format!("the combinations with rocm: {}", hip::NO_HEADERS));
    }
}

/// Leaves out a set that lacks a feature which it implies, since it builds as a larger one does.
fn combinations(features: &Value) -> Vec<Vec<&str>> {
    let mut sets = vec![Vec::new()];
    for (name, _) in features.as_object().into_iter().flatten() {
        let with_it = sets.clone().into_iter().map(|set| [set, vec![name.as_str()]].concat());
        sets.extend(with_it);
    }
    sets.retain(|set| {
        let implied = set.iter().filter_map(|name| features[name].as_array()).flatten();
        implied.filter_map(Value::as_str).all(|it| features[it].is_null() || set.contains(&it))
    });
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distinct_set_comes_once() {
        let features = serde_json::json!({ "a": ["dep:x"], "b": ["a", "y/b"], "c": [] });
        let sets: Vec<_> = combinations(&features).iter().map(|set| set.concat()).collect();
        assert_eq!(sets, ["", "a", "ab", "c", "ac", "abc"]);
    }
}
