//! Opening a checkpoint's files, and recognising what often stands in their place.

use std::{
    fs::{self, File, Metadata},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, FileTypeExt, OpenOptionsExt},
    },
    path::Path,
};

use super::CheckpointProblem;
use crate::{Error, Result};

/// Follows links, and tells a dangling one from an absent file.
pub(super) fn stat(path: &Path) -> Result<Metadata> {
    fs::metadata(path).map_err(|error| match fs::read_link(path) {
        Ok(target) if error.kind() == io::ErrorKind::NotFound => {
            CheckpointProblem::DanglingLink { target }.at(path)
        }
        _ => Error::io("open", path, error),
    })
}

/// Opens a regular file, and returns it with its length.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    // Opening a device can have effects of its own, so look first.
    regular_len(path, &stat(path)?)?;
    let failed = |error| Error::io("open", path, error);
    // Without `O_NONBLOCK`, a pipe put there since would wait for a writer for ever.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).map_err(failed)?;
    let len = regular_len(path, &file.metadata().map_err(failed)?)?;
    // io_uring may answer `EAGAIN` on a non-blocking file, so the flag must go again.
    // SAFETY: the descriptor is open, and `F_SETFL` takes no pointer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, 0) } < 0 {
        return Err(failed(io::Error::last_os_error()));
    }
    Ok((file, len))
}

fn regular_len(path: &Path, metadata: &Metadata) -> Result<u64> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => return Ok(metadata.len()),
        kind if kind.is_dir() => "folder",
        kind if kind.is_fifo() => "pipe",
        kind if kind.is_socket() => "socket",
        _ => "device",
    };
    Err(CheckpointProblem::NotAFile { kind }.at(path))
}

/// Reads exactly `len` bytes, a number that the caller has bounded.
pub(super) fn read(file: &File, path: &Path, offset: u64, len: u64) -> Result<Vec<u8>> {
    #[expect(clippy::cast_possible_truncation, reason = "`usize` has 64 bits")]
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, offset).map_err(|error| Error::io("read", path, error))?;
    Ok(bytes)
}

/// An absent file is a missing shard, if others call for it.
pub(super) fn as_missing_shard(error: Error, path: &Path) -> Error {
    match error {
        Error::Io { source, .. } if source.kind() == io::ErrorKind::NotFound => {
            CheckpointProblem::MissingShard.at(path)
        }
        other => other,
    }
}

/// Names the format of a file that is already known not to be what was expected.
///
/// A valid file mustn't be asked about: a header of 640 bytes starts just as a pickle does.
pub(super) fn foreign_format(start: &[u8]) -> Option<CheckpointProblem> {
    match start {
        [0x80, 2..=5, ..] => Some(CheckpointProblem::Pickle),
        _ if start.starts_with(b"version https://git-lfs") => Some(CheckpointProblem::LfsPointer),
        _ => None,
    }
}
