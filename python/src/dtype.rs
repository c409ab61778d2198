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

/// Types that are narrower than a byte, with how many values make one element of a tensor.
const NARROW: &[Element] = &[
    FP4_PAIR,
    Element { dtype: F4, name: "float4_e2m1fn", code: 17, lanes: 1 },
    Element { dtype: F6E2M3, name: "float6_e2m3fn", code: 15, lanes: 1 },
    Element { dtype: F6E3M2, name: "float6_e3m2fn", code: 16, lanes: 1 },
];

pub(crate) const BYTE: Element = Element { dtype: U8, name: "uint8", code: 1, lanes: 1 };
pub(crate) const FP4_PAIR: Element =
    Element { dtype: F4, name: "float4_e2m1fn_x2", code: 17, lanes: 2 };

/// What a tensor's shape counts: one value, or several that share a byte.
#[derive(Clone, Copy)]
pub(crate) struct Element {
    pub(crate) dtype: DType,
    pub(crate) name: &'static str,
    pub(crate) code: u8,
    pub(crate) lanes: u16,
}

impl Element {
    fn find(is_it: impl FnMut(&Self) -> bool) -> Option<Self> {
        let wide = TYPES.iter().map(|&(dtype, name, code)| Self { dtype, name, code, lanes: 1 });
        wide.chain(NARROW.iter().copied()).find(is_it)
    }

    /// One value of that type.
    pub(crate) fn of(dtype: DType) -> Result<Self> {
        let found = Self::find(|it| (it.dtype, it.lanes) == (dtype, 1));
        found.ok_or_else(|| invalid(format!("Python has no tensors of {dtype}")))
    }

    /// It takes PyTorch's `torch.float32` too.
    pub(crate) fn named(name: &str) -> Result<Self> {
        let bare = name.strip_prefix("torch.").unwrap_or(name);
        Self::find(|it| it.name == bare).ok_or_else(|| {
            invalid(format!("memlane has no element type {name:?}; view it as uint8"))
        })
    }

    /// Libraries differ on whether they pad an element that is narrower than a byte, so none is taken.
    pub(crate) fn coded(code: u8, bits: u8, lanes: u16) -> Result<Self> {
        let wanted = (code, usize::from(bits), lanes);
        let found = Self::find(|it| (it.code, it.dtype.bits(), it.lanes) == wanted);
        found.filter(|it| it.has_an_address()).ok_or_else(|| {
            invalid(format!(
                "memlane has no DLPack type {code} of {lanes} x {bits} bits; view it as uint8"
            ))
        })
    }

    pub(crate) fn bits(self) -> usize {
        self.dtype.bits() * usize::from(self.lanes)
    }

    pub(crate) fn has_an_address(self) -> bool {
        self.bits().is_multiple_of(8)
    }
}

/// The type of a tensor that groups and channels carry. Its shape must count values.
pub(crate) fn by_name(name: &str) -> Result<DType> {
    match Element::named(name)? {
        element if element.dtype.bits() >= 8 => Ok(element.dtype),
        _ => Err(invalid(format!("{name} is narrower than a byte; view it as uint8"))),
    }
}

/// The reverse of [`by_name`].
pub(crate) fn name_of(dtype: DType) -> Result<&'static str> {
    let found = TYPES.iter().find(|row| row.0 == dtype).map(|row| row.1);
    found.ok_or_else(|| invalid(format!("Python has no tensors of {dtype}")))
}
