//! Copies through libcuda, from either kind of pinned memory.

use std::{
    ffi::{c_int, c_uint, c_void},
    ptr, slice,
};

use libloading::Library;

use super::{huge_pages::HugePages, link::Copier, work::Batch};
use crate::Result;

type Handle = *mut c_void;

type Upload = unsafe extern "C" fn(u64, *const u8, usize, Handle) -> c_int;
type Download = unsafe extern "C" fn(*mut u8, u64, usize, Handle) -> c_int;

/// Looks a driver function up and calls it, for calls that aren't made in a loop.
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

pub(super) use call;

/// `len` bytes on the first device, and as many of each kind of pinned memory.
pub(super) struct CudaCopier {
    library: Library,
    len: usize,
    context: Handle,
    /// One for each direction.
    streams: [Handle; 2],
    upload: Upload,
    download: Download,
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
        // SAFETY: the signatures are those of cuda.h, and the library is kept beside them.
        let (upload, download) = unsafe {
            (*library.get("cuMemcpyHtoDAsync_v2")?, *library.get("cuMemcpyDtoHAsync_v2")?)
        };
        let registered = HugePages::new(len)?;
        let mut this = Self {
            library,
            len,
            context: null,
            streams: [null; 2],
            upload,
            download,
            device: 0,
            allocated: null,
            registered,
        };
        let Self { library, context, streams, device, allocated, registered, .. } = &mut this;
        let (mut card, registered) = (0, registered.as_mut_ptr());
        // SAFETY: the signatures are those of cuda.h, results go to live variables, and the
        // registered range stays mapped until `drop` has unregistered it.
        unsafe {
            call!(library, cuInit(0 => c_uint))?;
            call!(library, cuDeviceGet(&raw mut card => *mut c_int, 0 => c_int))?;
            call!(library, cuDevicePrimaryCtxRetain(context => *mut Handle, card => c_int))?;
            call!(library, cuCtxSetCurrent(*context => Handle))?;
            for stream in streams {
                call!(library, cuStreamCreate(stream => *mut Handle, NON_BLOCKING => c_uint))?;
            }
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
        &["the driver, cuMemHostAlloc", "the driver, registered huge pages"]
    }

    fn host(&mut self, kind: usize) -> &mut [u8] {
        match kind {
            // SAFETY: `new` allocated and zeroed these bytes, and no copy outlasts `copy`.
            0 => unsafe { slice::from_raw_parts_mut(self.allocated.cast(), self.len) },
            _ => &mut self.registered,
        }
    }

    unsafe fn copy(&mut self, kind: usize, batch: &Batch) -> Result {
        let host = self.host(kind).as_mut_ptr();
        let Self { ref library, context, streams: [up, down], device, upload, download, .. } =
            *self;
        // SAFETY: the spans lie within ranges of ours, which are borrowed until the copies have ended.
        unsafe {
            call!(library, cuCtxSetCurrent(context => Handle))?;
            let ups = (batch.up.iter())
                .map(|it| upload(device + it.device as u64, host.add(it.host), it.len, up));
            let downs = (batch.down.iter())
                .map(|it| download(host.add(it.host), device + it.device as u64, it.len, down));
            let failure = ups.chain(downs).find(|&code| code != 0);
            for (stream, spans) in [(up, &batch.up), (down, &batch.down)] {
                if !spans.is_empty() {
                    call!(library, cuStreamSynchronize(stream => Handle))?;
                }
            }
            failure.map_or(Ok(()), |code| Err(format!("a copy failed with code {code}").into()))
        }
    }
}

impl Drop for CudaCopier {
    fn drop(&mut self) {
        let Self { library, streams, device, allocated, registered, .. } = self;
        // SAFETY: no copy is in flight. What `new` didn't reach is null or unregistered, which the
        // driver answers with an error. The primary context is kept until the process ends.
        unsafe {
            let _ = call!(library, cuMemHostUnregister(registered.as_mut_ptr() => *mut u8));
            let _ = call!(library, cuMemFreeHost(*allocated => Handle));
            let _ = call!(library, cuMemFree_v2(*device => u64));
            for stream in streams {
                let _ = call!(library, cuStreamDestroy_v2(*stream => Handle));
            }
        }
    }
}
