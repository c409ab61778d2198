//! Allreduce through libnccl, on a blocking communicator.

use std::{ffi::c_int, mem::ManuallyDrop};

use libloading::Library;

use super::{Flags, card::Card, cuda::call, library};
use crate::Result;

/// The libraries read it too, so that one setting serves the whole workspace.
const SETTING: &str = "MEMLANE_NCCL_LIBRARY";

/// `ncclUniqueId`: 128 opaque bytes, passed by value.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u64; 16]);

/// One rank of a communicator.
pub(crate) struct Nccl {
    pub(crate) card: Card,
    library: ManuallyDrop<Library>,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, usize, usize) -> c_int,
    communicator: usize,
}

impl Nccl {
    /// Fails, with what to change, if the library can't be loaded.
    pub(crate) fn version() -> Result<String> {
        let (library, mut version) = (load()?, 0);
        // SAFETY: the signature is that of nccl.h, and the result goes to a live variable.
        unsafe { call!(library, ncclGetVersion(&raw mut version => *mut c_int)) }?;
        Ok(format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
    }

    /// Waits for the other ranks. The context stays bound to this thread.
    pub(crate) fn join(flags: &Flags, capacity: usize) -> Result<Self> {
        let (mut card, library) = (Card::open(capacity)?, load()?);
        // In place, like ours.
        card.output = card.input;
        let (rank, size) = (c_int::try_from(flags.rank())?, c_int::try_from(flags.ranks())?);
        let (mut id, mut communicator) = (Id([0; 16]), 0);
        // SAFETY: the signatures are those of nccl.h, results go to live variables, and the library
        // stays loaded.
        let all_reduce = unsafe {
            if rank == 0 {
                call!(library, ncclGetUniqueId(&raw mut id => *mut Id))?;
            }
            let id = Id(flags.trade(id.0, 0)?);
            call!(library, ncclCommInitRank(
                &raw mut communicator => *mut usize, size => c_int, id => Id, rank => c_int
            ))?;
            *library.get("ncclAllReduce")?
        };
        Ok(Self { card, library, all_reduce, communicator })
    }

    /// Sums that many bytes of `f32`s, and waits for the result.
    pub(crate) fn sum(&self, len: usize) -> Result {
        const FLOAT32: c_int = 7;
        const SUM: c_int = 0;
        let Self { ref card, all_reduce, communicator, .. } = *self;
        let (Card { input, output, stream, .. }, len) = (card, card.checked(len));
        let count = len / size_of::<f32>();
        // SAFETY: the handles are alive, and the length fits the block.
        match unsafe { all_reduce(*input, *output, count, FLOAT32, SUM, communicator, *stream) } {
            0 => card.wait(),
            code => Err(format!("ncclAllReduce failed with code {code}").into()),
        }
    }
}

impl Drop for Nccl {
    /// Its threads would otherwise go on calling the driver while the process exits.
    fn drop(&mut self) {
        // SAFETY: the signature is that of nccl.h, and this is the handle's last use.
        let _ = unsafe { call!(self.library, ncclCommDestroy(self.communicator => usize)) };
    }
}

fn load() -> Result<ManuallyDrop<Library>> {
    library::load("NCCL", "libnccl.so.2", SETTING)
}
