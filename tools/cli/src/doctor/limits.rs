//! The system's limits on the kinds of memory that we use.

use std::{fs, mem::MaybeUninit};

use device_backend::ByteSize;

use super::findings::Findings;

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
/// The default since Linux 5.16.
const USUAL_LOCKED: u64 = 8 << 20;
/// Docker's default.
const SMALL_SHM: u64 = 64 << 20;

pub(crate) fn examine(findings: &mut Findings) {
    let modes = fs::read_to_string(HUGE_PAGES).unwrap_or_default();
    judge(findings, locked_memory(), &modes, shm_size());
}

fn judge(findings: &mut Findings, locked: Option<u64>, huge_page_modes: &str, shm: Option<u64>) {
    let show = |size: Option<u64>| match size {
        Some(libc::RLIM_INFINITY) => "unlimited".into(),
        Some(size) => ByteSize(size).to_string(),
        None => "unknown".into(),
    };
    findings.section("limits", "Limits");

    findings.line("RLIMIT_MEMLOCK", show(locked));
    findings.field("locked_memory_bytes", locked.filter(|&limit| limit != libc::RLIM_INFINITY));
    if locked.is_some_and(|limit| limit < USUAL_LOCKED) {
        findings.problem(
            format!("only {} can be locked in memory, which io_uring may need", show(locked)),
            "Raise it with ulimit -l; in Docker, pass --ulimit memlock=-1.",
        );
    }

    // The file lists every mode, with the current one in brackets.
    let mode = huge_page_modes.split(['[', ']']).nth(1);
    findings.line("transparent huge pages", mode.unwrap_or("not offered by this kernel"));
    findings.field("transparent_huge_pages", mode);
    if mode == Some("never") {
        findings.problem(
            "huge pages are off, so pinning memory and direct I/O take longer",
            format!("As root, run: echo madvise > {HUGE_PAGES}"),
        );
    }

    findings.line("/dev/shm", show(shm));
    // A tmpfs with no limit reports a size of zero.
    findings.field("shm_bytes", shm.filter(|&size| size > 0));
    if shm.is_some_and(|size| (1..=SMALL_SHM).contains(&size)) {
        findings.problem(
            format!("/dev/shm holds only {}; the store doesn't use it, but NCCL does", show(shm)),
            "In Docker, pass --shm-size=1g or more.",
        );
    }
}

fn locked_memory() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes to a live `rlimit`.
    (unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) } == 0)
        .then_some(limit.rlim_cur)
}

fn shm_size() -> Option<u64> {
    let mut status = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the path is a C string, and `status` is read only once the call has filled it.
    let status = unsafe {
        (libc::statvfs(c"/dev/shm".as_ptr(), status.as_mut_ptr()) == 0)
            .then(|| status.assume_init())
    }?;
    Some(status.f_blocks.saturating_mul(status.f_frsize))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(locked: u64, modes: &str, shm: u64) -> String {
        let mut findings = Findings::default();
        judge(&mut findings, Some(locked), modes, Some(shm));
        let output = findings.into_output();
        assert!(!output.failed);
        output.text
    }

    #[test]
    fn each_tight_limit_comes_with_its_remedy() {
        let report = report(64 << 10, "always madvise [never]\n", 64 << 20);
        for remedy in ["ulimit -l", "echo madvise", "--shm-size"] {
            assert!(report.contains(remedy), "{report}");
        }
    }

    #[test]
    fn roomy_limits_need_no_change() {
        let report = report(libc::RLIM_INFINITY, "always [madvise] never\n", 8 << 30);
        assert!(report.contains("unlimited") && report.contains("Nothing to change"), "{report}");
    }
}
