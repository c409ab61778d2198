//! One read or write, carried through short results, interruptions and a refusal of direct I/O.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
};

use crate::file::{data_file::DataFile, job::Flight, plan::Chunk};

/// How many calls in a row may achieve nothing before an operation fails instead of spinning.
const MAX_STALLS: u32 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::file) enum Direction {
    Read,
    Write,
}

/// The I/O of one chunk. It owns its file and its buffer.
#[derive(Debug)]
pub(in crate::file) struct Op {
    pub direction: Direction,
    pub flight: Flight,
    file: Arc<DataFile>,
    offset: u64,
    len: usize,
    /// A read may stop here: an aligned superset can reach past the end of its file.
    needed: usize,
    moved: usize,
    /// The most that the next call asks for.
    limit: usize,
    stalls: u32,
    /// Whether the file was direct when the current call was queued.
    direct: bool,
}

/// The arguments of the next call.
pub(in crate::file) struct Call {
    pub fd: RawFd,
    pub ptr: *mut u8,
    pub len: usize,
    pub offset: u64,
}

pub(in crate::file) enum Step {
    /// The operation needs another call.
    Again,
    Ended(io::Result<()>),
}

impl Op {
    /// # Safety
    ///
    /// The flight's memory must hold `chunk.len` bytes that nothing else writes, or for a read
    /// touches, while the operation lives.
    pub(in crate::file) unsafe fn new(
        direction: Direction,
        file: Arc<DataFile>,
        chunk: &Chunk,
        flight: Flight,
    ) -> Self {
        let needed = if direction == Direction::Read { chunk.needed() } else { chunk.len };
        let (offset, len, direct) = (chunk.offset, chunk.len, file.is_direct());
        Self {
            direction,
            flight,
            file,
            offset,
            len,
            needed,
            moved: 0,
            limit: len,
            stalls: 0,
            direct,
        }
    }

    pub(in crate::file) fn call(&self) -> Call {
        Call {
            fd: self.file.file().as_raw_fd(),
            ptr: self.flight.ptr().wrapping_add(self.moved),
            len: (self.len - self.moved).min(self.limit),
            offset: self.offset + self.moved as u64,
        }
    }

    /// Makes the next call stop short, after about half. Returns `false` if it can't be divided.
    #[cfg(feature = "testing")]
    pub(in crate::file) fn shorten(&mut self) -> bool {
        let block = if self.direct { self.file.alignment().block } else { 1 };
        self.limit = (self.needed - self.moved) / 2 / block * block;
        self.limit > 0
    }

    /// Takes in the result of a call.
    pub(in crate::file) fn advance(&mut self, result: io::Result<usize>) -> Step {
        let was_direct = self.direct;
        self.limit = self.len;
        let stall = match result {
            Ok(count) if self.moved + count >= self.needed => return Step::Ended(Ok(())),
            Ok(0) => return Step::Ended(Err(self.cut_short())),
            Ok(count) => {
                // Direct I/O can only go on from a block boundary.
                let block = if was_direct { self.file.alignment().block } else { 1 };
                self.moved += count - count % block;
                (count < block).then(|| self.cut_short())
            }
            Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => Some(e),
            Err(error) if was_direct && self.file.fall_back(&error) => None,
            Err(error) => return Step::Ended(Err(error)),
        };
        self.direct = self.file.is_direct();
        match stall {
            Some(error) if self.stalls == MAX_STALLS => return Step::Ended(Err(error)),
            Some(_) => self.stalls += 1,
            None => self.stalls = 0,
        }
        Step::Again
    }

    fn cut_short(&self) -> io::Error {
        let end = self.offset + self.needed as u64;
        match self.direction {
            Direction::Read => {
                io::Error::new(ErrorKind::UnexpectedEof, format!("it ends before byte {end}"))
            }
            Direction::Write => {
                io::Error::new(ErrorKind::WriteZero, format!("the write stopped before byte {end}"))
            }
        }
    }
}
