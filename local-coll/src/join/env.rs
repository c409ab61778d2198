//! What launchers tell their processes.

use std::os::fd::BorrowedFd;

use super::Request;
use crate::{Error, Result};

struct Launcher {
    name: &'static str,
    rank: &'static str,
    /// The first of these that is set.
    size: &'static [&'static str],
    /// The ranks on this host, or the number of hosts.
    local_size: &'static str,
    hosts: &'static [&'static str],
    /// One of these must be set, and tells the job from all others on the host.
    job: &'static [&'static str],
    /// These tell its steps and its restarts apart.
    attempt: &'static [&'static str],
}

/// In order of priority. A launcher may be started by a later one in this list, and its processes then
/// see the variables of both.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: &["WORLD_SIZE"],
        local_size: "LOCAL_WORLD_SIZE",
        hosts: &[],
        // The run's id is "none" by default, but no two jobs can listen on one port.
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
        attempt: &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        hosts: &[],
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
        attempt: &[],
    },
    Launcher {
        name: "MPICH",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        local_size: "MPI_LOCALNRANKS",
        hosts: &["SLURM_STEP_NUM_NODES"],
        job: &["PMI_FD", "PMI_JOBID", "PMI_KVSNAME"],
        attempt: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Launcher {
        name: "Slurm",
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_size: "",
        hosts: &["SLURM_STEP_NUM_NODES", "SLURM_NNODES"],
        job: &["SLURM_JOB_ID"],
        attempt: &["SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
    },
];

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) fn read(variable: Variables<'_>) -> Result<Request> {
    let Some(launcher) = LAUNCHERS.iter().find(|launcher| variable(launcher.rank).is_some()) else {
        let names = LAUNCHERS.map(|launcher| launcher.rank).join(", ");
        return Err(Error::Invalid(format!(
            "no launcher started this process: none of {names} is set; use `Group::builder`"
        )));
    };
    let unset = |names: &[&str]| {
        Error::Invalid(format!("{} is set, but not {}", launcher.rank, names.join(" or ")))
    };
    let needed = |names| number(variable, names)?.ok_or_else(|| unset(names));
    let (rank, size) = (needed(std::slice::from_ref(&launcher.rank))?, needed(launcher.size)?);

    let local_size = number(variable, &[launcher.local_size])?;
    let hosts = number(variable, launcher.hosts)?.unwrap_or(1);
    let is_spread = local_size.map_or(hosts != 1, |local_size| local_size != size);

    let value = |name: &&str| match *name {
        // Each host has a launcher's process of its own.
        "PMI_FD" if is_spread => variable(name).map(|_| String::new()),
        "PMI_FD" => launcher_pid(&variable(name)?),
        // Each host counts its own. A rendezvous tells attempts apart without it.
        "TORCHELASTIC_RESTART_COUNT" if is_spread => None,
        _ => variable(name),
    };
    let job: Vec<_> = launcher.job.iter().map(value).collect();
    if job.iter().all(Option::is_none) {
        return Err(unset(launcher.job));
    }
    let parts = job.into_iter().chain(launcher.attempt.iter().map(value));
    let mut parts: Vec<_> = parts.map(Option::unwrap_or_default).collect();
    if local_size == Some(size) {
        // Jobs on other hosts may have the same port, and the same rendezvous.
        parts.extend(super::hosts::boot_id());
    }
    let request = Request::new(format!("{}/{}", launcher.name, parts.join("/")), rank, size);
    Ok(Request { spread_by: is_spread.then_some(launcher.name), ..request })
}

fn number(variable: Variables<'_>, names: &[&str]) -> Result<Option<usize>> {
    let found = names.iter().find_map(|name| Some((name, variable(name)?)));
    let parse = |(name, text): (_, String)| {
        text.trim()
            .parse()
            .map_err(|_| Error::Invalid(format!("{name} is {text:?}, and not a count")))
    };
    found.map(parse).transpose()
}

/// MPICH's launcher gives its job no name, but holds the other end of a socket of each rank's.
fn launcher_pid(fd: &str) -> Option<String> {
    // SAFETY: the descriptor is only asked about, which fails if it is closed or no socket.
    let socket = unsafe { BorrowedFd::borrow_raw(fd.parse().ok().filter(|&fd| fd >= 0)?) };
    super::socket::peer(socket).ok().filter(|peer| peer.pid > 0).map(|peer| peer.pid.to_string())
}
