//! The limits that control groups put on this process's use of the CPUs.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use super::Cgroup;

/// How much CPU time the processes of one control group may take together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuQuota {
    /// An id of the control group, which is the same for all its processes, in any container of the
    /// host.
    pub group: u64,
    /// The quota, in thousandths of a core.
    pub thousandths: u64,
}

/// Returns the CPU quotas of this process's control group and of the ancestors that it can see. A group
/// whose files can't be read counts as having no quota.
pub fn cpu_quotas() -> Vec<CpuQuota> {
    quotas_under(Path::new("/"))
}

fn quotas_under(root: &Path) -> Vec<CpuQuota> {
    let Some(cgroup) = Cgroup::with_controller(root, "cpu") else { return Vec::new() };
    let quota_of = |dir: &Path| {
        let read = |name| fs::read_to_string(dir.join(name)).ok();
        let text = match cgroup.is_v1 {
            true => read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?,
            false => read("cpu.max")?,
        };
        let mut numbers = text.split_whitespace().map(|it| it.parse::<u64>().ok());
        let thousandths = numbers.next()??.saturating_mul(1000).checked_div(numbers.next()??)?;
        Some(CpuQuota { group: fs::metadata(dir).ok()?.ino(), thousandths: thousandths.max(1) })
    };
    cgroup.levels().filter_map(quota_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quotas_among(files: &[(&str, &str)]) -> Vec<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        quotas_under(root.path()).iter().map(|it| it.thousandths).collect()
    }

    #[test]
    fn each_level_with_a_quota_counts_in_either_version() {
        let second = [
            ("proc/self/cgroup", "0::/pod/job/rank\n"),
            ("proc/self/mountinfo", "1 0 0:1 / /cg rw - cgroup2 none rw\n"),
            ("cg/pod/cpu.max", "850000 100000\n"),
            ("cg/pod/job/cpu.max", "max 100000\n"),
            ("cg/pod/job/rank/cpu.max", "100000 50000\n"),
        ];
        assert_eq!(quotas_among(&second), [2000, 8500]);
        let first = [
            ("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/job\n"),
            ("proc/self/mountinfo", "1 0 0:1 / /cg rw - cgroup none rw,cpu,cpuacct\n"),
            ("cg/cpu.cfs_quota_us", "-1\n"),
            ("cg/cpu.cfs_period_us", "100000\n"),
            ("cg/job/cpu.cfs_quota_us", "50000\n"),
            ("cg/job/cpu.cfs_period_us", "100000\n"),
        ];
        assert_eq!((quotas_among(&first), quotas_among(&[])), (vec![500], vec![]));
    }
}
