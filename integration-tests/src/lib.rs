//! Turns each Rust block of the manual into a doctest. `cargo test -p integration-tests --doc` runs
//! them all, and a page's name after it, such as `store`, runs the blocks of that page.

/// Makes each page the documentation of an empty module, which only doctests see.
macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $module {}
        )*

        #[cfg(test)]
        const INCLUDED: &[&str] = &[$($path),*];
    };
}

pages! {
    readme: "README.md",
    contributing: "CONTRIBUTING.md",
    guide_cache_kv: "docs/guides/cache-kv.md",
    guide_connect_processes: "docs/guides/connect-processes.md",
    guide_run_a_large_model: "docs/guides/run-a-large-model.md",
    guide_switch_models: "docs/guides/switch-models.md",
    backends: "docs/backends.md",
    cache: "docs/cache.md",
    channels: "docs/channels.md",
    checkpoints: "docs/checkpoints.md",
    coding: "docs/coding.md",
    collectives: "docs/collectives.md",
    graphs: "docs/graphs.md",
    hosts: "docs/hosts.md",
    pool: "docs/pool.md",
    rows: "docs/rows.md",
    settings: "docs/settings.md",
    shared_memory: "docs/shared-memory.md",
    store: "docs/store.md",
    troubleshooting: "docs/troubleshooting.md",
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        path::{Path, PathBuf},
    };

    use super::INCLUDED;

    /// The crate in `candle/` tests this page, because the workspace doesn't depend on candle.
    const TESTED_ELSEWHERE: &str = "docs/candle.md";

    fn pages_under(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths
            .flat_map(|path| if path.is_dir() { pages_under(&path) } else { vec![path] })
            .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
            .collect()
    }

    #[test]
    fn every_rust_block_of_the_manual_is_a_doctest() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        if !root.join("docs").is_dir() {
            return eprintln!("SKIPPED the check of the manual: there is no checkout here");
        }
        let mut pages = pages_under(&root.join("docs"));
        pages.extend(["README.md", "CONTRIBUTING.md"].map(|name| root.join(name)));

        let mut faults = Vec::new();
        for page in pages {
            let name = page.strip_prefix(root).unwrap().to_str().unwrap();
            let text = fs::read_to_string(&page).unwrap();
            let fences: Vec<_> =
                text.lines().filter(|line| line.trim_start().starts_with("```rust")).collect();
            if !fences.is_empty() && !INCLUDED.contains(&name) && name != TESTED_ELSEWHERE {
                faults.push(format!("{name} has a Rust block, and isn't listed in {}", file!()));
            }
            if fences.iter().any(|fence| fence.contains("ignore")) {
                faults.push(format!("{name} has a Rust block that is marked `ignore`"));
            }
        }
        assert!(faults.is_empty(), "{faults:#?}");
    }
}
