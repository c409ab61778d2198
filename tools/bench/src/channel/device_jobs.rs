//! The jobs of the cases in device memory: which race, and how they start.

use std::{env, os::fd::AsRawFd, process::Command};

use super::device_rank::{CHANNELS, GROUP, RAW_IPC, RAW_NCCL};
use crate::{
    Result,
    coll::{job::Job, launch::set_defaults},
    harness::{Settings, Skipped},
    raw::{Flags, Nccl},
};

const OURS: &str = "local-coll";

/// NCCL refuses two ranks on one GPU unless it takes them for two hosts, and between hosts it needs
/// a network. These pin the one that the peer's name states.
const LOOPBACK: [(&str, &str); 3] =
    [("NCCL_NET", "Socket"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];

/// Whenever NCCL's buffer is full, a kernel spins out its turn on the GPU before the peer's can run.
const LARGE_BUFFERS: (&str, &str) = ("NCCL_BUFFSIZE", "67108864");

/// Each races as a job of its own, since no one is the best at every size. Forcing an algorithm, a
/// protocol or more channels did no better.
const TUNINGS: [(&str, &[(&str, &str)]); 3] = [
    ("", &[]),
    (", 64 MiB buffers", &[LARGE_BUFFERS]),
    (
        ", 64 MiB buffers, 4 threads",
        &[LARGE_BUFFERS, ("NCCL_SOCKET_NTHREADS", "4"), ("NCCL_NSOCKS_PERTHREAD", "1")],
    ),
];

/// Ours comes first.
pub(super) fn round_trip(settings: &Settings, ranks: usize) -> Result<Vec<Job>> {
    let ours = || start(OURS, CHANNELS, ranks, |_, _| ());
    match settings.device.backend_name() {
        _ if settings.ours_only => Ok(vec![ours()?]),
        "cuda" => Ok(vec![ours()?, start("raw IPC copies, CUDA", RAW_IPC, ranks, |_, _| ())?]),
        other => Err(Skipped(format!("there is no raw peer for the {other} backend")).into()),
    }
}

/// Ours comes first.
pub(super) fn all_reduce(settings: &Settings, ranks: usize) -> Result<Vec<Job>> {
    let ours = || start(OURS, GROUP, ranks, |_, _| ());
    if settings.ours_only {
        return Ok(vec![ours()?]);
    }
    let backend = settings.device.backend_name();
    if backend != "cuda" {
        let why = format!("NCCL needs an NVIDIA GPU, and the backend is {backend}");
        return Err(Skipped(why).into());
    }
    Nccl::version().map_err(|error| Skipped(error.to_string()))?;
    let nccl = |(tuning, environment)| {
        let name = format!("sockets on loopback{tuning}, NCCL");
        start(&name, RAW_NCCL, ranks, |command, rank| {
            command.envs(LOOPBACK).env("NCCL_HOSTID", format!("rank-{rank}"));
            // The variable would override what `ncclCommInitRank` promises.
            command.env_remove("NCCL_COMM_BLOCKING");
            set_defaults(command, environment);
        })
    };
    [ours()].into_iter().chain(TUNINGS.into_iter().map(nccl)).collect()
}

fn start(
    name: &str,
    side: &str,
    ranks: usize,
    adjust: impl Fn(&mut Command, usize),
) -> Result<Job> {
    let (this, flags) = (env::current_exe()?, Flags::create(ranks)?);
    Job::start(name, ranks, |socket| {
        let command = |rank: usize| {
            let mut command = Command::new(&this);
            command.args(["--device-rank", socket, side]);
            command.args([flags.as_raw_fd().to_string(), rank.to_string()]);
            adjust(&mut command, rank);
            command
        };
        (0..ranks).map(command).collect()
    })
}
