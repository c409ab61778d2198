//! One large copy through libcuda, from either kind of pinned memory.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr, slice,
};

use libloading::Library;

use super::{
    huge_pages::HugePages,
    link::{Copier, Direction},
};
use crate::Result;

type Handle = *mut c_void;

/// Looks a driver function up and calls it. A look-up takes a microsecond, a copy many thousands.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {
        $library
            .get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))
            .map_err(|error| format!("{}: {error}", stringify!($name)))
            .and_then(|function| match function($($value),*) {
                0 => Ok(()),
                code => Err(format!("{} failed with code {code}", stringify!($name))),
            })
    };
}

/// `len` bytes on the first device, and as many of each kind of pinned memory.
pub(super) struct CudaCopier {
    library: Library,
    len: usize,
    context: Handle,
    stream: Handle,
    device: u64,
    allocated: *mut c_void,
    registered: HugePages,
}

impl CudaCopier {
    pub(super) fn new(len: usize) -> Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        let null = ptr::null_mut();
        // SAFETY: the driver's initialisers ask nothing of the process.
        let library = unsafe { Library::new("libcuda.so.1") }?;
        let registered = HugePages::new(len)?;
        let mut this = Self {
            library,
            len,
            context: null,
            stream: null,
            device: 0,
            allocated: null,
            registered,
        };
        let Self { library, context, stream, device, allocated, registered, .. } = &mut this;
        let (mut card, registered) = (0, registered.as_mut_ptr());
        // SAFETY: the signatures are those of cuda.h, results go to live variables, and the
        // registered range stays mapped until `drop` has unregistered it.
        unsafe {
            call!(library, cuInit(0 => c_uint))?;
            call!(library, cuDeviceGet(&raw mut card => *mut c_int, 0 => c_int))?;
            call!(library, cuDevicePrimaryCtxRetain(context => *mut Handle, card => c_int))?;
            call!(library, cuCtxSetCurrent(*context => Handle))?;
            call!(library, cuStreamCreate(stream => *mut Handle, NON_BLOCKING => c_uint))?;
            call!(library, cuMemAlloc_v2(device => *mut u64, len => usize))?;
            call!(library, cuMemHostAlloc(allocated => *mut Handle, len => usize, 0 => c_uint))?;
            allocated.cast::<u8>().write_bytes(0, len);
            call!(library, cuMemHostRegister_v2(registered => *mut u8, len => usize, 0 => c_uint))?;
        }
        Ok(this)
    }
}

impl Copier for CudaCopier {
    fn kinds(&self) -> &'static [&'static str] {
        &["cuMemcpyAsync, cuMemHostAlloc", "cuMemcpyAsync, registered huge pages"]
    }

    fn host(&mut self, kind: usize) -> &mut [u8] {
        match kind {
            // SAFETY: `new` allocated and zeroed these bytes, and no copy outlasts `copy`.
            0 => unsafe { slice::from_raw_parts_mut(self.allocated.cast(), self.len) },
            _ => &mut self.registered,
        }
    }

    fn copy(&mut self, kind: usize, direction: Direction) -> Result {
        let host = self.host(kind).as_mut_ptr().expose_provenance() as u64;
        let Self { library, len, context, stream, device, .. } = self;
        let (to, from) = match direction {
            Direction::Up => (*device, host),
            Direction::Down => (host, *device),
        };
        // SAFETY: both ranges are `len` bytes of ours, borrowed until the copy has ended.
        unsafe {
            call!(library, cuCtxSetCurrent(*context => Handle))?;
            call!(library, cuMemcpyAsync(to => u64, from => u64, *len => usize, *stream => Handle))?;
            call!(library, cuStreamSynchronize(*stream => Handle))?;
        }
        Ok(())
    }
}

impl Drop for CudaCopier {
    fn drop(&mut self) {
        let Self { library, stream, device, allocated, registered, .. } = self;
        // SAFETY: no copy is in flight. What `new` didn't reach is null or unregistered, which the
        // driver answers with an error. The primary context is kept until the process ends.
        unsafe {
            let _ = call!(library, cuMemHostUnregister(registered.as_mut_ptr() => *mut u8));
            let _ = call!(library, cuMemFreeHost(*allocated => Handle));
            let _ = call!(library, cuMemFree_v2(*device => u64));
            let _ = call!(library, cuStreamDestroy_v2(*stream => Handle));
        }
    }
}
