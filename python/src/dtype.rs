//! Element types, by their names in PyTorch and NumPy and their codes in DLPack.

use device_backend::DType::{self, *};

use crate::error::{Result, invalid};

/// Ours, its name, and its `DLDataTypeCode`.
const TYPES: &[(DType, &str, u8)] = &[
    (F32, "float32", 2),
    (BF16, "bfloat16", 4),
    (F16, "float16", 2),
    (F64, "float64", 2),
    (Bool, "bool", 6),
    (U8, "uint8", 1),
    (U16, "uint16", 1),
    (U32, "uint32", 1),
    (U64, "uint64", 1),
    (I8, "int8", 0),
    (I16, "int16", 0),
    (I32, "int32", 0),
    (I64, "int64", 0),
    (C64, "complex64", 5),
    (C128, "complex128", 5),
    (F8E4M3, "float8_e4m3fn", 10),
    (F8E4M3Fnuz, "float8_e4m3fnuz", 11),
    (F8E5M2, "float8_e5m2", 12),
    (F8E5M2Fnuz, "float8_e5m2fnuz", 13),
    (F8E8M0, "float8_e8m0fnu", 14),
];

/// It takes PyTorch's `torch.float32` too.
pub(crate) fn by_name(name: &str) -> Result<DType> {
    let bare = name.strip_prefix("torch.").unwrap_or(name);
    let found = TYPES.iter().find(|row| row.1 == bare).map(|row| row.0);
    found.ok_or_else(|| invalid(format!("memlane has no element type {name:?}; view it as uint8")))
}

pub(crate) fn by_code(code: u8, bits: u8) -> Result<DType> {
    let found = TYPES.iter().find(|row| (row.2, row.0.bits()) == (code, bits.into()));
    found.map(|row| row.0).ok_or_else(|| {
        invalid(format!("memlane has no DLPack type {code} of {bits} bits; view it as uint8"))
    })
}

/// Its name and its code.
pub(crate) fn describe(dtype: DType) -> Result<(&'static str, u8)> {
    let found = TYPES.iter().find(|row| row.0 == dtype).map(|row| (row.1, row.2));
    found.ok_or_else(|| invalid(format!("Python has no tensors of {dtype}")))
}
