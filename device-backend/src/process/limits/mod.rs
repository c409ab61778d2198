//! The host's limits on memory, CPU time and file size, and the errors for exceeding them.

mod cgroup;
mod commitment;
mod cpu;
mod memory_file;

use std::{fs, io, path::Path};

pub(crate) use cgroup::Cgroup;
pub use commitment::Commitment;
pub use cpu::{CpuQuota, cpu_quotas};
pub use memory_file::{ReserveFailure, reserve_pages};

use crate::{Error, MemoryInfo, Result};

/// The machine's memory, or less if a control group limits this process. What the kernel can
/// reclaim counts as free. Swap doesn't, since pinned memory can't go there.
pub(crate) fn host_memory_info() -> Result<MemoryInfo> {
    memory_within(Cgroup::find(Path::new("/")).as_ref())
}

fn memory_within(cgroup: Option<&Cgroup>) -> Result<MemoryInfo> {
    let failed = |error| Error::system("reading /proc/meminfo", &error);
    let text = fs::read_to_string("/proc/meminfo").map_err(failed)?;
    let bytes = |key| field(&text, key).map(|kib| kib << 10);
    let total = bytes("MemTotal:").filter(|&total| total > 0);
    let total = total.ok_or_else(|| failed(io::ErrorKind::InvalidData.into()))?;
    let machine = MemoryInfo::new(bytes("MemAvailable:").unwrap_or(total), total);
    Ok(cgroup.map_or(machine, |it| it.narrow(machine, bytes("SReclaimable:").unwrap_or(0))))
}

/// The number on the line that starts with the word `key`.
fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

pub(crate) fn out_of_memory(len: usize) -> Error {
    let free = host_memory_info().ok().map(|info| info.free);
    Error::OutOfMemory { kind: "host", asked: len as u64, free }
}

pub(crate) fn refused(call: &'static str, len: usize, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::OutOfMemory => out_of_memory(len),
        _ => Error::system(call, error),
    }
}

/// `ulimit -f` in bytes, or `u64::MAX` with no limit. Growing a file past it kills the process.
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is writable. A failure leaves it at "no limit".
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    limit.rlim_cur
}
