//! How much the host has to give, and the errors for asking more.

use std::{fs, io};

use crate::{Error, MemoryInfo, Result};

pub(crate) fn host_memory_info() -> Result<MemoryInfo> {
    let text = fs::read_to_string("/proc/meminfo")
        .map_err(|error| Error::system("reading /proc/meminfo", &error))?;
    let bytes = |key: &str| {
        let kib = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
        kib.and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10
    };
    Ok(MemoryInfo::new(bytes("MemAvailable:"), bytes("MemTotal:")))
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

/// `ulimit -f`, past which growing a file kills the process. It is for memlane's own crates.
#[doc(hidden)]
pub fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is writable. A failure leaves it at "no limit".
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    limit.rlim_cur
}
