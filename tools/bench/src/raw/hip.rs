//! Copies through HIP's runtime, from either kind of pinned memory.

use std::{
    env,
    ffi::{c_int, c_uint},
    ptr, slice,
};

use libloading::{Library, os::unix};

use super::{cuda::call, huge_pages::HugePages, link::Copier, work::Batch};
use crate::Result;

type Copy = unsafe extern "C" fn(*mut u8, *const u8, usize, c_uint, usize) -> c_int;

const TO_DEVICE: c_uint = 1;
const TO_HOST: c_uint = 2;

/// `len` bytes on the first device, and as many of each kind of pinned memory.
pub(super) struct HipCopier {
    library: Library,
    copy: Copy,
    streams: [usize; 2],
    device: *mut u8,
    allocated: *mut u8,
    registered: HugePages,
    len: usize,
}

/// The copy that the backend has loaded.
fn runtime() -> Result<Library> {
    let usual = [".7", ".6", ".5", ""].map(|version| format!("libamdhip64.so{version}").into());
    let mut names = env::var_os("MEMLANE_HIP_LIBRARY").into_iter().chain(usual);
    // SAFETY: it is in the process already, so no initialiser runs.
    let open =
        |name| unsafe { unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    Ok(names.find_map(|name| open(name).ok()).ok_or("HIP's runtime isn't loaded")?.into())
}

impl HipCopier {
    pub(super) fn new(len: usize) -> Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        let (library, registered) = (runtime()?, HugePages::new(len)?);
        // SAFETY: the signature is that of HIP's header, and the library is kept beside it.
        let copy = *unsafe { library.get("hipMemcpyAsync") }?;
        let [device, allocated] = [ptr::null_mut(); 2];
        let mut this = Self { library, copy, streams: [0; 2], device, allocated, registered, len };
        let (hip, pages) = (&this.library, this.registered.as_mut_ptr());
        // SAFETY: as above. Results go to live variables, and `drop` unregisters the pages.
        unsafe {
            for stream in &mut this.streams {
                call!(hip, hipStreamCreateWithFlags(stream => *mut usize, NON_BLOCKING => c_uint))?;
            }
            call!(hip, hipMalloc(&raw mut this.device => *mut *mut u8, len => usize))?;
            let allocated = &raw mut this.allocated;
            call!(hip, hipHostMalloc(allocated => *mut *mut u8, len => usize, 0 => c_uint))?;
            this.allocated.write_bytes(0, len);
            call!(hip, hipHostRegister(pages => *mut u8, len => usize, 0 => c_uint))?;
        }
        Ok(this)
    }
}

impl Copier for HipCopier {
    fn kinds(&self) -> &'static [&'static str] {
        &["HIP, hipHostMalloc", "HIP, registered huge pages"]
    }

    fn host(&mut self, kind: usize) -> &mut [u8] {
        if kind > 0 {
            return &mut self.registered;
        }
        // SAFETY: `new` allocated and zeroed these bytes, and no copy outlasts `copy`.
        unsafe { slice::from_raw_parts_mut(self.allocated, self.len) }
    }

    unsafe fn copy(&mut self, kind: usize, batch: &Batch) -> Result {
        let (host, [up, down]) = (self.host(kind).as_mut_ptr(), self.streams);
        let (copy, device) = (self.copy, |offset| self.device.wrapping_add(offset));
        // SAFETY: the spans lie within ranges of ours, which are borrowed until the copies have ended.
        let failure = unsafe {
            let ups = (batch.up.iter())
                .map(|it| copy(device(it.device), host.add(it.host), it.len, TO_DEVICE, up));
            let downs = (batch.down.iter())
                .map(|it| copy(host.add(it.host), device(it.device), it.len, TO_HOST, down));
            let failure = ups.chain(downs).find(|&code| code != 0);
            call!(self.library, hipStreamSynchronize(up => usize))?;
            call!(self.library, hipStreamSynchronize(down => usize))?;
            failure
        };
        failure.map_or(Ok(()), |code| Err(format!("hipMemcpyAsync failed with code {code}").into()))
    }
}

impl Drop for HipCopier {
    fn drop(&mut self) {
        let hip = &self.library;
        // SAFETY: no copy is in flight. The runtime refuses what `new` didn't reach.
        unsafe {
            let _ = call!(hip, hipHostUnregister(self.registered.as_mut_ptr() => *mut u8));
            let _ = call!(hip, hipHostFree(self.allocated => *mut u8));
            let _ = call!(hip, hipFree(self.device => *mut u8));
            self.streams.iter().for_each(|&it| _ = call!(hip, hipStreamDestroy(it => usize)));
        }
    }
}
