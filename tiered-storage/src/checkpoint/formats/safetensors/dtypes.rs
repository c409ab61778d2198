//! The format's names for element types.

use device_backend::DType;
use safetensors::Dtype;

const TWINS: &[(Dtype, DType)] = &[
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F4, DType::F4),
    (Dtype::F6_E2M3, DType::F6E2M3),
    (Dtype::F6_E3M2, DType::F6E3M2),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
];

pub(in crate::checkpoint) fn ours(dtype: Dtype) -> Option<DType> {
    TWINS.iter().find(|twins| twins.0 == dtype).map(|twins| twins.1)
}

pub(in crate::checkpoint) fn theirs(dtype: DType) -> Option<Dtype> {
    TWINS.iter().find(|twins| twins.1 == dtype).map(|twins| twins.0)
}
