//! The format's names for element types.

use device_backend::DType;

const NAMES: &[(&str, DType)] = &[
    ("BOOL", DType::Bool),
    ("U8", DType::U8),
    ("U16", DType::U16),
    ("U32", DType::U32),
    ("U64", DType::U64),
    ("I8", DType::I8),
    ("I16", DType::I16),
    ("I32", DType::I32),
    ("I64", DType::I64),
    ("F4", DType::F4),
    ("F6_E2M3", DType::F6E2M3),
    ("F6_E3M2", DType::F6E3M2),
    ("F8_E4M3", DType::F8E4M3),
    ("F8_E4M3FNUZ", DType::F8E4M3Fnuz),
    ("F8_E5M2", DType::F8E5M2),
    ("F8_E5M2FNUZ", DType::F8E5M2Fnuz),
    ("F8_E8M0", DType::F8E8M0),
    ("F16", DType::F16),
    ("BF16", DType::BF16),
    ("F32", DType::F32),
    ("F64", DType::F64),
    ("C64", DType::C64),
];

pub(in crate::checkpoint) fn named(name: &str) -> Option<DType> {
    NAMES.iter().find(|pair| pair.0 == name).map(|pair| pair.1)
}

pub(in crate::checkpoint) fn name_of(dtype: DType) -> Option<&'static str> {
    NAMES.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_safetensors_library_knows_each_name_and_agrees_on_its_width() {
        for &(name, dtype) in NAMES {
            let theirs: safetensors::Dtype = serde_json::from_value(name.into()).unwrap();
            assert_eq!(theirs.bitsize(), dtype.bits(), "{name}");
        }
    }
}
