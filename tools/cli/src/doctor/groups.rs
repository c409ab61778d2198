//! What collectives get here, seen in a real group of this process and a child.

use std::{
    env,
    process::{self, Command},
    time::Duration,
};

use local_coll::{FallbackKind, Group, Stats};

use super::findings::Findings;

/// Rank 1 is the child.
pub(crate) fn join(name: &str, rank: usize) -> local_coll::Result<Stats> {
    let group = Group::builder(name, rank, 2).join_timeout(Duration::from_secs(10)).join()?;
    Ok(group.stats())
}

pub(crate) fn examine(findings: &mut Findings) {
    findings.section("Collectives");
    let name = format!("doctor-{}", process::id());
    let child = env::current_exe()
        .and_then(|own| Command::new(own).args(["doctor", "--join", &name]).spawn());
    let joined = child.map_err(|error| error.to_string()).and_then(|mut child| {
        let joined = join(&name, 0).map_err(|error| error.to_string());
        let _ = child.wait();
        joined
    });
    findings.ability("groups", joined.as_ref().map(drop));
    let Ok(stats) = joined else { return };
    findings.fact("instruction set", stats.instruction_set());
    let staging = stats.fallbacks().iter().find(|it| it.kind() == FallbackKind::Staging);
    findings.ability("single-copy reads", staging.map_or(Ok(()), |it| Err(it.reason())));
    if staging.is_some() {
        findings.problem(
            "ranks can't read each other's memory, so large moves of ordinary slices copy twice",
            "Use buffers from the group, or allow ptrace (in Docker, --cap-add SYS_PTRACE).",
        );
    }
}
