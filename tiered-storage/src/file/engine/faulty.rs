//! An engine that wraps another and injects the faults that a test has planned.

use std::io;

use super::{Completion, Direction, Engine, Op};
use crate::testing::{Fault, Io, IoFaults};

pub(in crate::file) struct Faulty {
    inner: Box<dyn Engine>,
    faults: IoFaults,
    /// The calls that never reached the kernel.
    refused: Vec<Completion>,
}

impl Faulty {
    pub(in crate::file) fn wrap(inner: Box<dyn Engine>, faults: IoFaults) -> Box<dyn Engine> {
        Box::new(Self { inner, faults, refused: Vec::new() })
    }
}

impl Engine for Faulty {
    fn push(&mut self, mut op: Op) {
        let io = if op.direction == Direction::Read { Io::Read } else { Io::Write };
        let code = match self.faults.attempt(io, op.call().len) {
            None => return self.inner.push(op),
            Some(Fault::Short) if op.shorten() => return self.inner.push(op),
            Some(Fault::Short) => libc::EINTR,
            Some(Fault::Failed) => libc::EIO,
        };
        self.refused.push((op, Err(io::Error::from_raw_os_error(code))));
    }

    fn poll(&mut self, wait: bool, ended: &mut Vec<Completion>) {
        self.inner.poll(wait && self.refused.is_empty(), ended);
        ended.append(&mut self.refused);
    }
}
