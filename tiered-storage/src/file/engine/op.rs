//! One read or write, carried through short results, interruptions and a refusal of direct I/O.

use std::{
    io::{self, ErrorKind},
    os::fd::{AsRawFd, RawFd},
    slice,
};

use crate::file::{flight::Flight, pace::STEP};

/// How many calls in a row may achieve nothing before an operation fails instead of spinning.
const MAX_STALLS: u32 = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::file) enum Direction {
    Read,
    Write,
}

/// Where a flight's bytes are read from or written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::file) enum Way {
    Disk,
    /// The page cache, which is all that a tmpfs has.
    Cache,
}

/// The I/O of one flight. It owns its file and its buffer.
pub(in crate::file) struct Op {
    pub direction: Direction,
    pub way: Way,
    pub flight: Flight,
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
    pub(in crate::file) fn new(flight: Flight, way: Way) -> Self {
        let (direction, limit) = (flight.direction(), flight.len);
        let needed = if direction == Direction::Read { flight.needed() } else { flight.len };
        let direct = way == Way::Disk && flight.file().is_direct();
        Self { direction, way, flight, needed, moved: 0, limit, stalls: 0, direct }
    }

    /// Its memory is the flight's, and so the operation's to use.
    pub(in crate::file) fn call(&self) -> Call {
        Call {
            fd: self.flight.file().file().as_raw_fd(),
            ptr: self.flight.ptr().wrapping_add(self.moved),
            len: (self.flight.len - self.moved).min(self.limit),
            offset: self.flight.offset() + self.moved as u64,
        }
    }

    /// Makes the next call on this thread. A read that gets all of its flight also unpacks it.
    pub(in crate::file) fn copy_in_cache(&mut self) -> io::Result<usize> {
        let (Call { ptr, len, offset, .. }, file) = (self.call(), self.flight.file());
        if self.direction == Direction::Write {
            // SAFETY: the flight is packed, and nothing writes to its memory.
            return file.write_in_ram(unsafe { slice::from_raw_parts(ptr, len) }, offset);
        }
        let len = len.min(self.needed - self.moved);
        let cache = file.cache().filter(|it| it.may_hold(file.file(), offset..offset + len as u64));
        let cache = cache.ok_or(ErrorKind::WouldBlock)?;
        let is_whole = len == self.needed;
        let (mut unpacker, mut outcome, mut done) = (self.flight.unpacker(), Ok(()), 0);
        while done < len {
            let (step, offset) = (STEP.min(len - done), offset + done as u64);
            // SAFETY: the step lies in the call's memory.
            match unsafe { cache.read(file.file(), ptr.add(done), step, offset) } {
                Ok(count) if count > 0 => done += count,
                other if done == 0 => return other,
                // The next call meets this again.
                _ => return Ok(done),
            }
            if is_whole && outcome.is_ok() {
                // SAFETY: those bytes have been read.
                outcome = unsafe { unpacker.advance(done) };
            }
        }
        drop(unpacker);
        if is_whole && outcome.is_ok() {
            self.flight.sift();
        }
        self.flight.outcome = is_whole.then_some(outcome);
        Ok(done)
    }

    /// Makes the next call stop short, after about half. Returns `false` if it can't be divided.
    #[cfg(feature = "testing")]
    pub(in crate::file) fn shorten(&mut self) -> bool {
        let block = if self.direct { self.flight.file().alignment().block } else { 1 };
        self.limit = (self.needed - self.moved) / 2 / block * block;
        self.limit > 0
    }

    /// Takes in the result of a call.
    pub(in crate::file) fn advance(&mut self, result: io::Result<usize>) -> Step {
        let was_direct = self.direct;
        self.limit = self.flight.len;
        let stall = match result {
            Ok(count) if self.moved + count >= self.needed => return Step::Ended(Ok(())),
            Ok(0) => return Step::Ended(Err(self.cut_short())),
            Ok(count) => {
                // Direct I/O can only go on from a block boundary.
                let block = if was_direct { self.flight.file().alignment().block } else { 1 };
                self.moved += count - count % block;
                (count < block).then(|| self.cut_short())
            }
            Err(error) if self.way == Way::Cache && error.kind() == ErrorKind::WouldBlock => {
                self.way = Way::Disk;
                self.moved -= self.moved % self.flight.file().alignment().block;
                None
            }
            Err(e) if matches!(e.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => Some(e),
            Err(error) if was_direct && self.flight.file().fall_back(&error) => None,
            Err(error) => return Step::Ended(Err(error)),
        };
        self.direct = self.way == Way::Disk && self.flight.file().is_direct();
        // A read that goes on has to be unpacked when it has ended.
        self.flight.outcome = None;
        match stall {
            Some(error) if self.stalls == MAX_STALLS => return Step::Ended(Err(error)),
            Some(_) => self.stalls += 1,
            None => self.stalls = 0,
        }
        Step::Again
    }

    fn cut_short(&self) -> io::Error {
        let end = self.flight.offset() + self.needed as u64;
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
