//! Loading and launching the reduce kernels, of which each type has one.

use std::{
    ffi::{CString, c_void},
    ptr,
};

use cudarc::driver::sys::CUfunction;

use super::{Context, cu_stream};
use crate::{
    DType, Error, RawStream, Reduction, Result, backends::vendor::checked,
    contract::ability::REDUCE, kernels::reduce::MAX_SOURCES,
};

const PTX: &str = concat!(include_str!("../../../kernels/gpu/reduce.ptx"), "\0");

const THREADS: u32 = 256;
const VECTOR: usize = 16;
/// Enough to fill any card. Each thread strides over the rest.
const MOST_BLOCKS: u32 = 4096;

const DTYPES: [DType; 12] = {
    use DType::*;
    [U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64]
};

#[repr(C)]
struct SourceTable {
    src: [u64; MAX_SOURCES],
    dst: u64,
    count: usize,
    vectors: usize,
    sources: u32,
    op: u32,
}

/// In the order of [`DTYPES`].
pub(super) struct Reducers([CUfunction; DTYPES.len()]);

impl Reducers {
    pub(super) fn load(context: &Context) -> Result<Self> {
        let (mut module, mut functions) = (ptr::null_mut(), [ptr::null_mut(); DTYPES.len()]);
        // SAFETY: the strings end in a NUL, and the other pointers are to locals.
        let loaded = context.enter(|d| unsafe {
            checked!(d, cuModuleLoadData(&raw mut module, PTX.as_ptr().cast()))?;
            functions.iter_mut().zip(DTYPES).try_for_each(|(function, dtype)| {
                let name = CString::new(format!("reduce_{dtype}")).unwrap_or_default();
                checked!(d, cuModuleGetFunction(function, module, name.as_ptr()))
            })
        });
        loaded
            .map_err(|error| Error::Unsupported { ability: REDUCE, reason: error.to_string() })?;
        Ok(Self(functions))
    }

    /// # Safety
    ///
    /// As for [`Kernels::reduce`](crate::backend::Kernels::reduce).
    pub(super) unsafe fn launch(
        &self,
        context: &Context,
        stream: RawStream,
        Reduction { dst, sources, count, dtype, op }: Reduction<'_>,
    ) -> Result<()> {
        let place = DTYPES.iter().position(|&known| known == dtype);
        let function = self.0[place.expect("other types were refused")];
        let lanes = VECTOR * 8 / dtype.bits();
        let is_aligned =
            sources.iter().chain([&dst]).all(|ptr| ptr.addr().is_multiple_of(VECTOR as u64));
        let vectors = if is_aligned { count / lanes } else { 0 };
        let mut table = SourceTable {
            src: std::array::from_fn(|at| sources.get(at).map_or(0, |ptr| ptr.addr())),
            dst: dst.addr(),
            count,
            vectors,
            sources: u32::try_from(sources.len()).expect("more than 256 were refused"),
            op: op as u32,
        };
        let threads = u32::try_from(vectors.max(count - vectors * lanes)).unwrap_or(u32::MAX);
        let (blocks, stream) = (threads.div_ceil(THREADS).min(MOST_BLOCKS), cu_stream(stream));
        let mut arguments = [(&raw mut table).cast::<c_void>()];
        let (arguments, none) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the launch copies its arguments, and the caller vouches for the arrays.
        context.enter(|d| unsafe {
            checked!(
                d,
                cuLaunchKernel(function, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, none)
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_kernels_take_our_table() {
        for dtype in DTYPES {
            assert!(PTX.contains(&format!("reduce_{dtype}_param_0[{}]", size_of::<SourceTable>())));
        }
        assert!(PTX.contains(&format!(".maxntid {THREADS}, 1, 1")));
    }

    #[test]
    fn the_embedded_kernels_take_no_shortcut_with_floats() {
        for shortcut in ["fma.", ".ftz", ".approx", "div.full"] {
            assert!(!PTX.contains(shortcut), "{shortcut}");
        }
    }
}
