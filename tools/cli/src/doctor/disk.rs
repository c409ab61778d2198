//! How a store would spill to a directory.

use std::path::Path;

use device_backend::ByteSize;
use tiered_storage::FallbackKind;

use super::findings::Findings;

pub(crate) fn examine(findings: &mut Findings, dir: &Path) {
    findings.section("disk", format!("Disk at {}", dir.display()));
    let probed = tiered_storage::probe(dir);
    findings.field("path", dir.to_string_lossy());
    findings.field("writable", probed.is_ok());
    let disk = match probed {
        Ok(disk) => disk,
        Err(error) => {
            findings.line("writable", "no");
            return findings
                .fatal(error, "Name a directory that exists and that you can write to.");
        }
    };
    findings.ability("io_uring", "io_uring", disk.io_uring());
    findings.ability("direct_io", "direct I/O", disk.direct_io());
    findings.ability("fallocate", "fallocate", disk.fallocate());
    findings.ability("tmpfile", "O_TMPFILE", disk.tmpfile());
    findings.line("alignment", ByteSize(disk.alignment() as u64));
    findings.line("in RAM", if disk.in_ram() { "yes" } else { "no" });
    let free = disk.free_bytes().map(ByteSize);
    findings.line("free", free.map_or("unknown".into(), |free| free.to_string()));
    findings.field("alignment_bytes", disk.alignment());
    findings.field("in_ram", disk.in_ram());
    findings.field("free_bytes", disk.free_bytes());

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
