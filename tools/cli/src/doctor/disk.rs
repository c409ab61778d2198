//! How a store would spill to a directory.

use std::path::Path;

use device_backend::ByteSize;
use tiered_storage::FallbackKind;

use super::findings::Findings;

pub(crate) fn examine(findings: &mut Findings, dir: &Path) {
    findings.section(format!("Disk at {}", dir.display()));
    let disk = match tiered_storage::probe(dir) {
        Ok(disk) => disk,
        Err(error) => {
            findings.fact("writable", "no");
            return findings
                .fatal(error, "Name a directory that exists and that you can write to.");
        }
    };
    findings.ability("io_uring", disk.io_uring());
    findings.ability("direct I/O", disk.direct_io());
    findings.ability("fallocate", disk.fallocate());
    findings.ability("O_TMPFILE", disk.tmpfile());
    findings.fact("alignment", ByteSize(disk.alignment() as u64));
    findings.fact("in RAM", if disk.in_ram() { "yes" } else { "no" });
    let free = disk.free_bytes().map(ByteSize);
    findings.fact("free", free.map_or("unknown".into(), |free| free.to_string()));

    for fallback in disk.fallbacks() {
        let remedy = match fallback.kind() {
            FallbackKind::Threads => {
                "Set the sysctl kernel.io_uring_disabled to 0; in Docker, use a seccomp profile \
                 that allows io_uring_setup, io_uring_enter and io_uring_register."
            }
            _ => "Spill to a directory on a local disk with ext4 or XFS.",
        };
        findings.problem(fallback, remedy);
    }
    if let Some(free) = free.filter(|&free| free < ByteSize(1 << 30)) {
        let what = format!("{} has only {free} free", dir.display());
        findings.problem(what, "Free some space, or spill to another disk.");
    }
}
