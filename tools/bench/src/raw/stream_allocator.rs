//! The platform's own allocator: CUDA's stream-ordered one, or on the host, the C library's.

use std::{
    ffi::{c_int, c_uint},
    hint::black_box,
};

use libloading::Library;

use super::cuda::call;
use crate::harness::Skipped;

type Outcome = Result<(), String>;

pub(crate) struct StreamAllocator(Option<Cuda>);

/// Handles are kept as numbers, which threads can share.
struct Cuda {
    library: Library,
    context: usize,
    streams: Vec<usize>,
    alloc: unsafe extern "C" fn(*mut u64, usize, usize) -> c_int,
    free: unsafe extern "C" fn(u64, usize) -> c_int,
}

impl StreamAllocator {
    pub(crate) fn new(backend: &str, streams: usize) -> crate::Result<Self> {
        match backend {
            "cuda" => Cuda::new(streams).map(|cuda| Self(Some(cuda))),
            "host" => Ok(Self(None)),
            other => Err(Skipped(format!("there is no raw peer for the {other} backend")).into()),
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        if self.0.is_some() { "cuMemAllocAsync and cuMemFreeAsync" } else { "malloc and free" }
    }

    /// Readies this thread for a stream, and waits for that stream.
    pub(crate) fn enter(&self, stream: usize) -> Outcome {
        let Some(Cuda { library, context, streams, .. }) = &self.0 else { return Ok(()) };
        // SAFETY: the signatures are those of cuda.h, and the handles are alive.
        unsafe {
            call!(library, cuCtxSetCurrent(*context => usize))?;
            call!(library, cuStreamSynchronize(streams[stream] => usize))
        }
    }

    pub(crate) fn alloc_and_free(&self, stream: usize, len: usize) -> Outcome {
        let Some(Cuda { streams, alloc, free, .. }) = &self.0 else {
            drop(black_box(Vec::<u8>::with_capacity(len)));
            return Ok(());
        };
        let mut ptr = 0;
        // SAFETY: the stream is alive, and what is freed has just been allocated on it.
        let code = unsafe {
            match alloc(&raw mut ptr, len, streams[stream]) {
                0 => free(ptr, streams[stream]),
                code => code,
            }
        };
        if code == 0 { Ok(()) } else { Err(format!("the driver answered {code}")) }
    }
}

impl Cuda {
    fn new(streams: usize) -> crate::Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        const RELEASE_THRESHOLD: c_int = 4;
        let (mut context, mut pool, mut never, mut streams) = (0, 0, u64::MAX, vec![0; streams]);
        // SAFETY: the signatures are those of cuda.h, and results go to live variables.
        unsafe {
            let library = Library::new("libcuda.so.1")?;
            call!(library, cuInit(0 => c_uint))?;
            call!(library, cuDevicePrimaryCtxRetain(&raw mut context => *mut usize, 0 => c_int))?;
            call!(library, cuCtxSetCurrent(context => usize))?;
            // Its best setting: otherwise it gives its memory back at every wait.
            call!(library, cuDeviceGetDefaultMemPool(&raw mut pool => *mut usize, 0 => c_int))?;
            call!(library, cuMemPoolSetAttribute(pool => usize, RELEASE_THRESHOLD => c_int, &raw mut never => *mut u64))?;
            for stream in &mut streams {
                call!(library, cuStreamCreate(stream => *mut usize, NON_BLOCKING => c_uint))?;
            }
            let (alloc, free) = (*library.get("cuMemAllocAsync")?, *library.get("cuMemFreeAsync")?);
            Ok(Self { library, context, streams, alloc, free })
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        for &stream in &self.streams {
            // SAFETY: the stream is ours.
            let _ = unsafe { call!(self.library, cuStreamDestroy_v2(stream => usize)) };
        }
    }
}
