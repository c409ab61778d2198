//! Loading and launching the fingerprint kernel.

use std::{ffi::c_void, ptr};

use cudarc::driver::sys::CUfunction;

use super::{Context, cu_stream};
use crate::{
    DevicePtr, Error, RawStream, Result, backends::vendor::checked, contract::ability::FINGERPRINT,
};

const PTX: &str = concat!(include_str!("../../../kernels/gpu/fingerprint.ptx"), "\0");

const THREADS: u32 = 256;
/// What a block reads at the least: two rounds of the kernel's main loop.
const SHARE: usize = 32 << 10;

pub(super) struct Fingerprinter(CUfunction);

impl Fingerprinter {
    pub(super) fn load(context: &Context) -> Result<Self> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: both strings end in a NUL, and the other pointers are to locals.
        let loaded = context.enter(|d| unsafe {
            checked!(d, cuModuleLoadData(&raw mut module, PTX.as_ptr().cast()))?;
            checked!(d, cuModuleGetFunction(&raw mut function, module, c"fingerprint".as_ptr()))
        });
        let refusal =
            |error: Error| Error::Unsupported { ability: FINGERPRINT, reason: error.to_string() };
        loaded.map(|()| Self(function)).map_err(refusal)
    }

    /// # Safety
    ///
    /// As for [`Kernels::fingerprint`](crate::backend::Kernels::fingerprint).
    pub(super) unsafe fn launch(
        &self,
        context: &Context,
        stream: RawStream,
        (src, len): (DevicePtr, usize),
        (sums, room): (DevicePtr, usize),
    ) -> Result<usize> {
        let blocks = u16::try_from(len.div_ceil(SHARE).min(room)).unwrap_or(u16::MAX);
        let mut values = [src.addr(), len as u64, sums.addr()];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
        let (function, grid, stream) = (self.0, u32::from(blocks), cu_stream(stream));
        // SAFETY: the launch copies its arguments, each block writes one sum, for which there is
        // room, and the caller vouches for the ranges.
        context.enter(|d| unsafe {
            checked!(
                d,
                cuLaunchKernel(function, grid, 1, 1, THREADS, 1, 1, 0, stream, arguments, none)
            )
        })?;
        Ok(blocks.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_kernel_takes_our_arguments() {
        assert_eq!(PTX.matches(".param .u64 fingerprint_param_").count(), 3);
        assert!(PTX.contains(&format!(".maxntid {THREADS}, 1, 1")));
    }
}
