//! The header of one safetensors file.
//!
//! The `safetensors` crate isn't used, because its reader wants the data in memory, silently keeps the
//! last of two equal names, and has one error for every bad offset. The tests compare against it.

pub(in crate::checkpoint) mod checksums;
pub(in crate::checkpoint) mod dtypes;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt, mem};

use serde::{
    Deserialize, Serialize,
    de::{self, Deserializer, MapAccess, Visitor},
};

use super::{Contents, Input, MAX_HEADER, Problem, check_unique, excerpt};
use crate::{
    MetadataValue, Result,
    checkpoint::{file, header::TensorHeader},
};

/// The little-endian length that precedes the header.
const PREFIX: u64 = 8;

/// A tensor's entry in the header. A save writes the fields in this order.
#[derive(Serialize, Deserialize)]
pub(in crate::checkpoint) struct TensorInfo {
    pub(in crate::checkpoint) dtype: String,
    pub(in crate::checkpoint) shape: Vec<usize>,
    /// Its start and its end, counted from the end of the header.
    pub(in crate::checkpoint) data_offsets: (usize, usize),
}

pub(super) fn read(input: Input<'_>, start: &[u8]) -> Result<Contents> {
    let Input { path, len: file_len, .. } = input;
    let len = header_len(start, file_len).map_err(|problem| problem.at(path))?;
    let json = input.read(PREFIX, len)?;
    let is_ours = checksums::verify_header(&json, path)?;
    let Entries { tensors, mut metadata } = serde_json::from_slice(&json)
        .map_err(|error| Problem::BadHeader { reason: error.to_string() }.at(path))?;
    check_unique(tensors.iter().map(|(name, _)| name), path)?;
    let tensors = lay_out(tensors, PREFIX + len, file_len).map_err(|problem| problem.at(path))?;
    let checksums =
        checksums::take(&mut metadata, &tensors, is_ours).map_err(|problem| problem.at(path))?;
    let metadata = metadata.into_iter().map(|(key, text)| (key, MetadataValue::String(text)));
    Ok(Contents { tensors, checksums, metadata: metadata.collect(), ..Contents::default() })
}

fn header_len(start: &[u8], file_len: u64) -> Result<u64, Problem> {
    let Some((prefix, json)) = start.split_first_chunk() else {
        return Err(Problem::Truncated { len: file_len, needed: PREFIX });
    };
    let len = u64::from_le_bytes(*prefix);
    let opens_an_object = json.trim_ascii_start().first().is_none_or(|&byte| byte == b'{');
    if len > MAX_HEADER || !opens_an_object {
        if let Some(problem) = file::foreign_format(start) {
            return Err(problem);
        }
        let bad = |reason: &str| Err(Problem::BadHeader { reason: reason.into() });
        if start.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) {
            return bad("it holds text, such as the error page of a failed download");
        }
    }
    if len > MAX_HEADER {
        return Err(Problem::HeaderTooLarge { len, limit: MAX_HEADER });
    }
    if PREFIX + len > file_len {
        return Err(Problem::Truncated { len: file_len, needed: PREFIX + len });
    }
    Ok(len)
}

/// Sorts the tensors, and checks that they tile the bytes from `data_start` to `file_len`.
fn lay_out(
    mut entries: Vec<(String, TensorInfo)>,
    data_start: u64,
    file_len: u64,
) -> Result<Vec<TensorHeader>, Problem> {
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let data_len = file_len - data_start;
    let mut tensors: Vec<TensorHeader> = Vec::with_capacity(entries.len());
    let mut covered = 0;
    for (name, TensorInfo { dtype, shape, data_offsets }) in entries {
        let Some(dtype) = dtypes::named(&dtype) else {
            let dtype = excerpt(dtype.as_bytes());
            let reason = format!("tensor {name:?} has the unknown type {dtype:?}");
            return Err(Problem::BadHeader { reason });
        };
        let elements = shape.iter().copied().try_fold(1, usize::checked_mul);
        let Some(bits) = elements.and_then(|elements| elements.checked_mul(dtype.bits())) else {
            return Err(Problem::ShapeOverflow { name, shape });
        };
        let (start, end) = (data_offsets.0 as u64, data_offsets.1 as u64);
        let len = data_offsets.1.saturating_sub(data_offsets.0);
        let sized = len.checked_mul(8) == Some(bits);
        // A sound layout that runs past the end is a truncated file, which is reported below.
        let sound = sized && start == covered;
        if end < start || (end > data_len && !sound) || end.checked_add(data_start).is_none() {
            return Err(Problem::OutOfRange { name, start, end, data_len });
        }
        let offset = data_start + start;
        if let Some(first) = tensors.last().filter(|_| start < covered) {
            return Err(Problem::Overlap { first: first.name.clone(), second: name, offset });
        }
        if start > covered {
            return Err(Problem::Gap { start: data_start + covered, end: offset });
        }
        if !sized {
            return Err(Problem::SizeMismatch { name, dtype, shape, len });
        }
        tensors.push(TensorHeader {
            name,
            dtype,
            shape,
            strides: None,
            block_type: None,
            offset,
            len,
        });
        covered = end;
    }
    match data_start + covered {
        needed if needed > file_len => Err(Problem::Truncated { len: file_len, needed }),
        start if start < file_len => Err(Problem::Gap { start, end: file_len }),
        _ => Ok(tensors),
    }
}

/// A header's entries as written, repeated names included.
#[derive(Default)]
struct Entries {
    tensors: Vec<(String, TensorInfo)>,
    metadata: BTreeMap<String, String>,
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut has_metadata = false;
        while let Some(name) = map.next_key::<String>()? {
            let named = |error| de::Error::custom(format_args!("entry {name:?}: {error}"));
            if name == "__metadata__" {
                if mem::replace(&mut has_metadata, true) {
                    return Err(de::Error::duplicate_field("__metadata__"));
                }
                self.metadata = map.next_value::<Option<_>>().map_err(named)?.unwrap_or_default();
            } else {
                let info = map.next_value().map_err(named)?;
                self.tensors.push((name, info));
            }
        }
        Ok(self)
    }
}
