//! The command lines that start each side.

use std::{env, path::Path, process::Command};

use super::{cores::Placement, job::Job, peer::Peer};
use crate::Result;

/// MPI's collectives allocate in every call. This has `malloc` keep that memory, where it would
/// map it and fault it in again each time.
const KEEP_HEAP: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824";

pub(super) fn ours(placement: &Placement) -> Result<Job> {
    let this = env::current_exe()?;
    Job::start("local-coll", placement.ranks(), |socket| {
        let command = |rank: usize| {
            let mut command = Command::new(&this);
            command.args(["--coll-rank", socket, &placement.list(), &rank.to_string()]);
            command
        };
        (0..placement.ranks()).map(command).collect()
    })
}

/// `cargo xtask bench` puts the MPIs in `mpi`, beside the folder that holds this program.
pub(super) fn mpi(peer: Peer, placement: &Placement, stock_malloc: bool) -> Result<Job> {
    let folder = if peer == Peer::Mpich { "mpich" } else { "openmpi" };
    let this = env::current_exe()?;
    let prefix = this.ancestors().nth(2).unwrap_or(Path::new("/")).join("mpi").join(folder);
    let program = prefix.join("bin/coll-rank");
    if !program.exists() {
        return Err(
            format!("{} is missing; `cargo xtask bench` builds it", program.display()).into()
        );
    }
    let mut command = Command::new(prefix.join("bin/mpiexec"));
    command.env("LD_LIBRARY_PATH", prefix.join("lib"));
    command.envs((!stock_malloc).then_some(("GLIBC_TUNABLES", KEEP_HEAP)));
    set_defaults(&mut command, peer.environment());
    if peer == Peer::Mpich {
        command.args(["-launcher", "fork", "-localhost", "127.0.0.1"]);
    } else {
        set_up_open_mpi(&mut command, &prefix, placement);
    }
    command.args(["-n", &placement.ranks().to_string()]).arg(program);
    Job::start(peer.name(), placement.ranks(), |socket| {
        command.args([socket, &placement.list()]);
        vec![command]
    })
}

/// Ranks pin themselves. The launcher would count hardware threads as too few cores, and yield.
fn set_up_open_mpi(command: &mut Command, prefix: &Path, placement: &Placement) {
    command.env("OPAL_PREFIX", prefix);
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    command.env("OMPI_MCA_mpi_yield_when_idle", if placement.is_crowded() { "1" } else { "0" });
    // It doesn't start without a home.
    set_defaults(command, &[("HOME", "/")]);
}

/// The caller's environment wins, so that other settings can be tried.
pub(crate) fn set_defaults(command: &mut Command, settings: &[(&str, &str)]) {
    command.envs(settings.iter().copied().filter(|(name, _)| env::var_os(name).is_none()));
}
