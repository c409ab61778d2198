//! Our kernels, which are embedded as PTX so that building needs no toolkit.

mod fingerprint;
mod reduce;

use std::{
    ffi::c_void,
    ptr,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{CUdevice_attribute, CUfunction};

use super::{context::Context, cu_stream};
use crate::{
    Address, DevicePtr, Error, RawStream, Reduction, Result, SpanCopy, backend::Kernels,
    backends::vendor::checked, driver_lock,
};
use fingerprint::Fingerprinter;
use reduce::Reducers;

const COPY_SPANS: &str = concat!(include_str!("../../../kernels/gpu/copy_spans.ptx"), "\0");

/// As many as fit the 4 KiB of parameters that every driver takes.
const SPANS: usize = 200;
const THREADS: u32 = 256;
const TILE: u32 = 16 << 10;
/// The longest span whose tiles one grid can number.
const LONGEST: u32 = 65535 * TILE;

#[repr(C)]
struct SpanTable {
    dst: [u64; SPANS],
    src: [u64; SPANS],
    len: [u32; SPANS],
}

/// Loaded for the life of the process.
pub(super) struct Loaded {
    context: Arc<Context>,
    copy_spans: CUfunction,
    fingerprinter: Result<Fingerprinter>,
    /// Loaded at first use: compiling them takes long, and most programs never reduce.
    reducers: OnceLock<Result<Reducers>>,
}

// SAFETY: any thread may launch a function.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    /// Loading may wait for running kernels, so it is done when the device is opened.
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        use CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as SAME;
        if !context.has(SAME) {
            let reason = "the device sees pinned memory at other addresses than the host".into();
            return Err(Error::Unsupported { ability: "kernels", reason });
        }
        let (mut module, mut copy_spans) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both strings end in a NUL, and the other pointers are to locals.
        context.enter(|d| unsafe {
            checked!(d, cuModuleLoadData(&raw mut module, COPY_SPANS.as_ptr().cast()))?;
            checked!(d, cuModuleGetFunction(&raw mut copy_spans, module, c"copy_spans".as_ptr()))
        })?;
        let fingerprinter = Fingerprinter::load(context);
        Ok(Self { context: context.clone(), copy_spans, fingerprinter, reducers: OnceLock::new() })
    }

    fn reducers(&self) -> Result<&Reducers> {
        let reducers = self.reducers.get().unwrap_or_else(|| {
            // Outside the cell's own lock, for which the driver lock's holder may be waiting.
            let _guard = driver_lock::lock();
            self.reducers.get_or_init(|| Reducers::load(&self.context))
        });
        reducers.as_ref().map_err(Clone::clone)
    }

    /// Loads what is left now. A failure shows when it is used.
    pub(super) fn load_all(&self) {
        let _ = self.reducers();
    }
}

fn number(address: Address) -> u64 {
    match address {
        Address::Host(ptr) => DevicePtr::of_host(ptr).addr(),
        Address::Device(ptr) => ptr.addr(),
    }
}

/// The spans as destination, source and length, with none longer than [`LONGEST`].
fn rows(spans: &[SpanCopy]) -> impl Iterator<Item = (u64, u64, u32)> {
    spans.iter().flat_map(|span| {
        (0..span.len).step_by(LONGEST as usize).map(|at| {
            let len = u32::try_from(span.len - at).unwrap_or(LONGEST).min(LONGEST);
            (number(span.dst) + at as u64, number(span.src) + at as u64, len)
        })
    })
}

// SAFETY: each kernel is launched on the stream, and each block stays inside its ranges.
unsafe impl Kernels for Loaded {
    unsafe fn copy_spans(&self, stream: RawStream, spans: &[SpanCopy]) -> Result<()> {
        let mut table = SpanTable { dst: [0; SPANS], src: [0; SPANS], len: [0; SPANS] };
        let (mut rows, stream, function) = (rows(spans), cu_stream(stream), self.copy_spans);
        self.context.enter(|d| {
            loop {
                let (mut count, mut tiles) = (0, 0);
                for (at, (dst, src, len)) in rows.by_ref().take(SPANS).enumerate() {
                    (table.dst[at], table.src[at], table.len[at]) = (dst, src, len);
                    (count, tiles) = (count + 1, tiles.max(len.div_ceil(TILE)));
                }
                if count == 0 {
                    return Ok(());
                }
                let mut arguments = [(&raw mut table).cast::<c_void>()];
                let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
                // SAFETY: the launch copies its arguments, and the caller vouches for the spans.
                unsafe {
                    checked!(
                        d,
                        cuLaunchKernel(
                            function, count, tiles, 1, THREADS, 1, 1, 0, stream, arguments, none
                        )
                    )
                }?;
            }
        })
    }

    unsafe fn reduce(&self, stream: RawStream, reduction: Reduction<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.reducers()?.launch(&self.context, stream, reduction) }
    }

    unsafe fn fingerprint(
        &self,
        stream: RawStream,
        src: DevicePtr,
        len: usize,
        sums: DevicePtr,
        room: usize,
    ) -> Result<usize> {
        let fingerprinter = self.fingerprinter.as_ref().map_err(Clone::clone)?;
        // SAFETY: the caller's promise.
        unsafe { fingerprinter.launch(&self.context, stream, (src, len), (sums, room)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_kernel_takes_our_table() {
        assert!(COPY_SPANS.contains(&format!("copy_spans_param_0[{}]", size_of::<SpanTable>())));
        assert!(COPY_SPANS.contains(&format!(".maxntid {THREADS}, 1, 1")));
    }
}
