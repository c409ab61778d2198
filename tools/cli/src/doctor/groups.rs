//! What collectives get here, seen in a real group of this process and a child.

use std::{
    process::{self, Stdio},
    time::Duration,
};

use local_coll::{FallbackKind, Group, Stats};

use super::findings::Findings;
use crate::{Relaunch, Result, child::spawn_tied};

fn join(name: &str, rank: usize) -> local_coll::Result<Stats> {
    let group = Group::builder(name, rank, 2).join_timeout(Duration::from_secs(10)).join()?;
    Ok(group.stats())
}

/// Runs in the child, which is rank 1.
pub(crate) fn serve(name: &str) -> Result {
    Ok(join(name, 1).map(drop)?)
}

pub(crate) fn examine(findings: &mut Findings, relaunch: Relaunch<'_>) {
    findings.section("collectives", "Collectives");
    // Containers that share a network namespace can have equal process ids.
    let name = format!("doctor-{}-{:x}", process::id(), fastrand::u64(..));
    let child = relaunch().and_then(|mut child| {
        // The report has rank 0's error, which the child's would only repeat.
        child.args(["doctor", "--join", &name]).stdout(Stdio::null()).stderr(Stdio::null());
        spawn_tied(&mut child, libc::SIGKILL)
    });
    let joined = child.map_err(|error| error.to_string()).and_then(|mut child| {
        let joined = join(&name, 0).map_err(|error| error.to_string());
        let _ = child.wait();
        joined
    });
    findings.ability("groups", "groups", joined.as_ref().map(drop));
    let Ok(stats) = joined else { return };
    findings.line("instruction set", stats.instruction_set());
    findings.field("instruction_set", stats.instruction_set());
    let staging = stats.fallbacks().iter().find(|it| it.kind() == FallbackKind::Staging);
    let reads = staging.map_or(Ok(()), |it| Err(it.reason()));
    findings.ability("single_copy_reads", "single-copy reads", reads);
    if staging.is_some() {
        findings.problem(
            "ranks can't read each other's memory, so large moves of ordinary slices copy twice",
            "Use buffers from the group, or allow ptrace (in Docker, --cap-add SYS_PTRACE).",
        );
    }
}
