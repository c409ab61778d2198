//! Messages between two processes on one GPU, through libcuda's IPC.

use std::ffi::{c_int, c_uint};

use super::{Flags, card::Card, cuda::call};
use crate::Result;

/// `CUipcMemHandle`: 64 opaque bytes, passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemHandle([u64; 8]);

/// One process's end. It lasts as long as the process, whose exit frees what it holds.
///
/// A block holds one message, so the two ends must strictly alternate: the answer is what tells a
/// sender that its block has been copied out.
pub(crate) struct IpcRoute<'a> {
    pub(crate) card: Card,
    pub(crate) flags: &'a Flags,
    copy: unsafe extern "C" fn(u64, u64, usize, usize) -> c_int,
    exported: u64,
    imported: u64,
    received: u64,
}

impl<'a> IpcRoute<'a> {
    /// Waits for the other process. The context stays bound to this thread.
    pub(crate) fn new(flags: &'a Flags, capacity: usize) -> Result<Self> {
        const LAZY_PEER_ACCESS: c_uint = 1;
        let card = Card::open(capacity)?;
        let (library, exported) = (&card.library, card.new_block()?);
        let (mut handle, mut imported) = (MemHandle([0; 8]), 0);
        // SAFETY: the signatures are those of cuda.h, results go to live variables, and the library
        // is kept beside its function.
        let copy = unsafe {
            call!(library, cuIpcGetMemHandle(&raw mut handle => *mut MemHandle, exported => u64))?;
            let theirs = MemHandle(flags.trade(handle.0, 1 - flags.rank())?);
            call!(library, cuIpcOpenMemHandle_v2(
                &raw mut imported => *mut u64, theirs => MemHandle, LAZY_PEER_ACCESS => c_uint
            ))?;
            *library.get("cuMemcpyDtoDAsync_v2")?
        };
        Ok(Self { card, flags, copy, exported, imported, received: 0 })
    }

    pub(crate) fn send_input(&mut self, len: usize) -> Result {
        self.copy_and_wait(self.exported, self.card.input, len)?;
        self.flags.announce();
        Ok(())
    }

    pub(crate) fn receive_output(&mut self, len: usize) -> Result {
        self.received += 1;
        self.flags.await_messages(1 - self.flags.rank(), self.received)?;
        self.copy_and_wait(self.card.output, self.imported, len)
    }

    fn copy_and_wait(&self, to: u64, from: u64, len: usize) -> Result {
        // SAFETY: the addresses are blocks of this card's or the other's, and the length fits them.
        match unsafe { (self.copy)(to, from, self.card.checked(len), self.card.stream) } {
            0 => self.card.wait(),
            code => Err(format!("a copy failed with code {code}").into()),
        }
    }
}
