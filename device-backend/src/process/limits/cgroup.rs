//! The memory limits of this process's control group and its ancestors, in versions 1 and 2.
//!
//! A file that is missing or can't be read sets no limit, so that nothing is refused on a guess.

use std::{
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{Component, Path, PathBuf},
};

use super::field;
use crate::MemoryInfo;

/// The folder of this process's control group, for one controller such as `memory` or `cpu`.
#[derive(Debug)]
pub(crate) struct Cgroup {
    /// The process's own group.
    pub(crate) dir: PathBuf,
    /// The highest ancestor that can be seen from here.
    top: PathBuf,
    pub(crate) is_v1: bool,
}

impl Cgroup {
    /// Finds the group of the memory controller. `root` is `/`, except in tests.
    pub(crate) fn find(root: &Path) -> Option<Self> {
        Self::with_controller(root, "memory")
    }

    pub(super) fn with_controller(root: &Path, controller: &str) -> Option<Self> {
        let [groups, mounts] = ["cgroup", "mountinfo"].map(|name| {
            let bytes = fs::read(root.join("proc/self").join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Self::among(root, controller, &groups, &mounts)
    }

    fn among(root: &Path, controller: &str, groups: &str, mounts: &str) -> Option<Self> {
        let has_controller = |list: &str| list.split(',').any(|word| word == controller);
        let groups = || groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        // Where both versions are mounted, only one has the controller.
        let v1 = groups().find(|group| has_controller(group.0));
        let (is_v1, (_, path)) =
            (v1.is_some(), v1.or_else(|| groups().find(|it| it.0.is_empty()))?);
        let view = |line: &str| {
            let (mount, source) = line.split_once(" - ")?;
            let (mut mount, mut source) = (mount.split(' ').skip(3), source.split(' '));
            let is_ours = match source.next()? {
                "cgroup" => is_v1 && has_controller(source.nth(1)?),
                kind => !is_v1 && kind == "cgroup2",
            };
            if !is_ours {
                return None;
            }
            // A container's mount shows only a part of the tree, and may not show this group.
            let below = Path::new(path).strip_prefix(unescape(mount.next()?)).ok()?;
            let top = root.join(unescape(mount.next()?).strip_prefix("/").ok()?);
            let is_inside = below.components().all(|part| matches!(part, Component::Normal(_)));
            let dir = top.join(below);
            (is_inside && dir.is_dir()).then_some(Self { dir, top, is_v1 })
        };
        mounts.lines().filter_map(view).max_by_key(|it| it.levels().count())
    }

    pub(super) fn levels(&self) -> impl Iterator<Item = &Path> {
        self.dir.ancestors().take_while(|dir| dir.starts_with(&self.top))
    }

    /// Lowers the machine's figures to those of the tightest group. `slab` is how much of the
    /// kernel's own memory the whole machine can reclaim.
    pub(super) fn narrow(&self, machine: MemoryInfo, slab: u64) -> MemoryInfo {
        let mut least = machine;
        for dir in self.levels() {
            let text = |name: &str| fs::read_to_string(dir.join(name)).unwrap_or_default();
            let number = |name: &str| text(name).trim().parse::<u64>().ok();
            let is_own = dir == self.dir;
            let limit = match self.is_v1 {
                false => number("memory.max"),
                // This figure covers the ancestors that a container hides, too.
                true if is_own => field(&text("memory.stat"), "hierarchical_memory_limit")
                    .or_else(|| number("memory.limit_in_bytes")),
                true if number("memory.use_hierarchy") == Some(0) => break,
                true => number("memory.limit_in_bytes"),
            };
            let Some(limit) = limit.filter(|&limit| limit < machine.total) else { continue };
            let used = number(if self.is_v1 { "memory.usage_in_bytes" } else { "memory.current" });
            // These lists leave out shared memory, which the figures for the whole cache include.
            let stat = text("memory.stat");
            let reclaimable = match self.is_v1 {
                false => ["active_file", "inactive_file", "slab_reclaimable"]
                    .map(|key| field(&stat, key)),
                true => [
                    field(&stat, "total_active_file"),
                    field(&stat, "total_inactive_file"),
                    number("memory.kmem.usage_in_bytes").map(|kernel| kernel.min(slab)),
                ],
            };
            let held =
                reclaimable.into_iter().flatten().fold(used.unwrap_or(0), u64::saturating_sub);
            least.free = least.free.min(limit.saturating_sub(held));
            least.total = least.total.min(limit);
        }
        least
    }
}

/// Decodes the octal escapes in the table of mounts, such as `\040` for a space.
fn unescape(text: &str) -> PathBuf {
    let mut parts = text.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let code = part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(code.unwrap_or(b'\\'));
        bytes.extend(part.bytes().skip(if code.is_some() { 3 } else { 0 }));
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    const V2: &str = "30 25 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    const V1: &str = "29 25 0:25 / /unified rw - cgroup2 cgroup2 rw\n\
                      31 25 0:27 / /cpu rw - cgroup cgroup rw,cpu\n\
                      32 25 0:28 / /cg rw - cgroup cgroup rw,blkio,memory\n";
    const MACHINE: (u64, u64) = (9000, 10_000);

    /// What is free, and the total, in a tree of those files.
    fn figures(groups: &str, mounts: &str, files: &[(&str, &str)]) -> (u64, u64) {
        static TREES: AtomicUsize = AtomicUsize::new(0);
        let name = format!("memlane-cgroup-{}-{}", std::process::id(), TREES.fetch_add(1, Relaxed));
        let root = std::env::temp_dir().join(name);
        let proc = [("proc/self/cgroup", groups), ("proc/self/mountinfo", mounts)];
        for (path, text) in files.iter().chain(&proc) {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), format!("{text}\n")).unwrap();
        }
        let machine = MemoryInfo::new(MACHINE.0, MACHINE.1);
        let info = Cgroup::find(&root).map_or(machine, |it| it.narrow(machine, 50));
        fs::remove_dir_all(root).unwrap();
        (info.free, info.total)
    }

    #[test]
    fn the_page_cache_is_free_and_shared_memory_is_not() {
        let stat = "file 700\nshmem 400\ninactive_file 200\nactive_file 100\nslab_reclaimable 10";
        let files = [
            ("cg/a/memory.max", "1000"),
            ("cg/a/memory.current", "990"),
            ("cg/a/memory.stat", stat),
        ];
        assert_eq!(figures("0::/a", V2, &files), (320, 1000));
        let stat = "active_file 1\ntotal_cache 700\ntotal_inactive_file 200\ntotal_active_file 100";
        let files = [
            ("cg/a/memory.limit_in_bytes", "1000"),
            ("cg/a/memory.usage_in_bytes", "990"),
            ("cg/a/memory.kmem.usage_in_bytes", "80"),
            ("cg/a/memory.stat", stat),
            ("unified/memory.max", "1"),
        ];
        assert_eq!(figures("5:cpu:/\n4:blkio,memory:/a\n0::/", V1, &files), (360, 1000));
    }

    #[test]
    fn an_ancestor_that_siblings_have_filled_is_the_tightest() {
        let files = [
            ("cg/pod/memory.max", "4000"),
            ("cg/pod/memory.current", "3900"),
            ("cg/pod/job/memory.max", "max"),
            ("cg/pod/job/a:b/memory.max", "2000"),
            ("cg/pod/job/a:b/memory.current", "500"),
            ("memory.max", "1"),
        ];
        assert_eq!(figures("0::/pod/job/a:b", V2, &files), (100, 2000));
    }

    #[test]
    fn a_version_1_parent_counts_only_if_it_is_hierarchical() {
        for (is_hierarchical, expected) in [("1", (100, 4000)), ("0", MACHINE)] {
            let files = [
                ("cg/a/memory.use_hierarchy", is_hierarchical),
                ("cg/a/memory.limit_in_bytes", "4000"),
                ("cg/a/memory.usage_in_bytes", "3900"),
                ("cg/a/b/memory.limit_in_bytes", "9223372036854771712"),
            ];
            assert_eq!(figures("4:memory:/a/b", V1, &files), expected);
        }
    }

    #[test]
    fn a_container_finds_its_group_at_the_top_of_its_mount() {
        let files = [("cg/memory.max", "1000"), ("cg/memory.current", "1200")];
        assert_eq!(figures("0::/", V2, &files), (0, 1000));
        let mounts = r"1 0 0:1 /docker/x\134x2dy /my\040cg ro - cgroup cgroup rw,memory";
        let files = [
            ("my cg/memory.stat", "hierarchical_memory_limit 3000"),
            ("my cg/memory.limit_in_bytes", "9223372036854771712"),
            ("my cg/memory.usage_in_bytes", "1000"),
        ];
        assert_eq!(figures(r"4:memory:/docker/x\x2dy", mounts, &files), (2000, 3000));
    }

    #[test]
    fn the_mount_that_shows_the_most_ancestors_is_taken() {
        let mounts = format!("{V2}40 25 0:26 /a/b /own rw - cgroup2 cgroup2 rw");
        let files =
            [("own/memory.max", "max"), ("cg/a/b/memory.max", "max"), ("cg/a/memory.max", "700")];
        assert_eq!(figures("0::/a/b", &mounts, &files), (700, 700));
    }

    #[test]
    fn a_limit_that_is_anothers_or_unreadable_refuses_nothing() {
        let files = [("cg/memory.max", "1000"), ("other/memory.max", "1000")];
        let elsewhere = "1 0 0:1 /docker/x /cg rw - cgroup2 cgroup2 rw";
        for (groups, mounts) in
            [("0::/../other", V2), ("0::/gone", V2), ("0::/docker/xy", elsewhere), ("0::/", "")]
        {
            assert_eq!(figures(groups, mounts, &files), MACHINE, "{groups}");
        }
        for limit in ["", "max", "-1", "20000"] {
            assert_eq!(figures("0::/", V2, &[("cg/memory.max", limit)]), MACHINE);
        }
    }

    #[test]
    fn mutated_tables_of_mounts_give_no_group_outside_its_mount() {
        let samples = [
            "1 0 0:1 / / rw - cgroup2 none rw",
            r"1 0 0:1 \057 /pr\157c ro shared:1 - cgroup2 a b",
        ];
        crate::testing::fuzz::text(&samples, |mounts| {
            let found = Cgroup::among(Path::new("/"), "memory", "0::/", mounts);
            found.inspect(|it| assert!(it.dir.starts_with(&it.top))).is_some()
        });
    }
}
