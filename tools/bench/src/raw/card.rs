//! What a rank of a raw job has on the GPU: a stream, an input and an output.

use std::ffi::{c_int, c_uint};

use libloading::Library;

use super::cuda::call;
use crate::Result;

/// It lasts as long as the process, whose exit frees what it holds.
pub(crate) struct Card {
    pub(super) library: Library,
    synchronize: unsafe extern "C" fn(usize) -> c_int,
    pub(super) stream: usize,
    /// The length of each block.
    capacity: usize,
    pub(super) input: u64,
    pub(super) output: u64,
}

impl Card {
    /// The first device's context stays bound to this thread.
    pub(super) fn open(capacity: usize) -> Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        let (mut card, mut context, mut stream) = (0, 0, 0);
        // SAFETY: the signatures are those of cuda.h, results go to live variables, and the library
        // is kept beside its function.
        let mut this = unsafe {
            let library = Library::new("libcuda.so.1")?;
            call!(library, cuInit(0 => c_uint))?;
            call!(library, cuDeviceGet(&raw mut card => *mut c_int, 0 => c_int))?;
            call!(library, cuDevicePrimaryCtxRetain(&raw mut context => *mut usize, card => c_int))?;
            call!(library, cuCtxSetCurrent(context => usize))?;
            call!(library, cuStreamCreate(&raw mut stream => *mut usize, NON_BLOCKING => c_uint))?;
            let synchronize = *library.get("cuStreamSynchronize")?;
            Self { library, synchronize, stream, capacity, input: 0, output: 0 }
        };
        (this.input, this.output) = (this.new_block()?, this.new_block()?);
        Ok(this)
    }

    /// The version of CUDA that the driver offers.
    pub(crate) fn version(&self) -> Result<String> {
        let mut version = 0;
        // SAFETY: the signature is that of cuda.h, and the result goes to a live variable.
        unsafe { call!(self.library, cuDriverGetVersion(&raw mut version => *mut c_int)) }?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub(crate) fn write_input(&self, bytes: &[u8]) -> Result {
        self.checked(bytes.len());
        // SAFETY: the block is at least as long.
        unsafe { self.write(self.input, bytes) }
    }

    /// # Safety
    ///
    /// `to` must start as many bytes of a live block.
    pub(super) unsafe fn write(&self, to: u64, bytes: &[u8]) -> Result {
        let Self { ref library, stream, .. } = *self;
        let (from, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: both ranges have that length, and the borrow outlasts the copy.
        unsafe {
            call!(library, cuMemcpyHtoDAsync_v2(
                to => u64, from => *const u8, len => usize, stream => usize
            ))
        }?;
        self.wait()
    }

    pub(crate) fn read_output(&self, bytes: &mut [u8]) -> Result {
        self.checked(bytes.len());
        // SAFETY: the block is at least as long.
        unsafe { self.read(self.output, bytes) }
    }

    /// # Safety
    ///
    /// `from` must start as many bytes of a live block.
    pub(super) unsafe fn read(&self, from: u64, bytes: &mut [u8]) -> Result {
        let Self { ref library, stream, .. } = *self;
        let (len, to) = (bytes.len(), bytes.as_mut_ptr());
        // SAFETY: both ranges have that length, and the borrow outlasts the copy.
        unsafe {
            call!(library, cuMemcpyDtoHAsync_v2(
                to => *mut u8, from => u64, len => usize, stream => usize
            ))
        }?;
        self.wait()
    }

    pub(super) fn new_block(&self) -> Result<u64> {
        self.allocate(self.capacity)
    }

    pub(super) fn allocate(&self, len: usize) -> Result<u64> {
        let mut block = 0;
        // SAFETY: the signature is that of cuda.h, and the result goes to a live variable.
        unsafe { call!(self.library, cuMemAlloc_v2(&raw mut block => *mut u64, len => usize)) }?;
        Ok(block)
    }

    pub(super) fn wait(&self) -> Result {
        // SAFETY: the stream is never destroyed.
        match unsafe { (self.synchronize)(self.stream) } {
            0 => Ok(()),
            code => Err(format!("cuStreamSynchronize failed with code {code}").into()),
        }
    }

    pub(super) fn checked(&self, len: usize) -> usize {
        assert!(len <= self.capacity);
        len
    }
}
