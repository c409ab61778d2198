//! The header of one GGUF file, of version 2 or 3.
//!
//! No crate is fit for this. `ggus` and `gguf-rs` allocate by counts that the file gives, and
//! `gguf-rs-lib` refuses version 2. `anamnesis` comes with converters and dequantizers that outweigh
//! this whole folder.

mod fields;
mod split;
mod types;

use std::collections::BTreeMap;

use self::fields::Fields;
pub(in crate::checkpoint) use self::split::{Part, with_other_parts};
use super::{Contents, Input, MAX_HEADER, Problem, check_unique};
use crate::{
    MetadataValue, Result,
    checkpoint::header::{MAX_DIMENSIONS, TensorHeader, plain_len},
};

const ALIGNMENT: &str = "general.alignment";
const DEFAULT_ALIGNMENT: u64 = 32;

pub(super) fn read(input: Input<'_>, first: Option<Part>) -> Result<Contents> {
    let (mut fields, path) = (Fields::new(input), input.path);
    let (_magic, version) = (fields.u32()?, fields.u32()?);
    check_version(version).map_err(|problem| problem.at(path))?;
    let (tensor_count, key_count) = (fields.count()?, fields.count()?);

    let mut metadata = BTreeMap::new();
    for _ in 0..key_count {
        let key = fields.name()?;
        if metadata.contains_key(&key) {
            return Err(fields.bad(format!("the key {key:?} comes twice")));
        }
        let value = fields.typed_value(&key)?;
        metadata.insert(key, value);
    }
    let mut tensors =
        (0..tensor_count).map(|_| tensor(&mut fields, input)).collect::<Result<Vec<_>>>()?;
    check_unique(tensors.iter().map(|tensor| &tensor.name), path)?;
    tensors.sort_by_key(|tensor| (tensor.offset, tensor.len));

    let ends = tensors.iter().map(|tensor| tensor.offset.saturating_add(tensor.len as u64));
    let (header_len, data_len) = (fields.position(), ends.max().unwrap_or(0));
    let alignment = match (metadata.get(ALIGNMENT), first) {
        (Some(&MetadataValue::U32(stated)), _) if stated.is_power_of_two() => stated.into(),
        (Some(_), _) => {
            return Err(fields.bad(format!("`{ALIGNMENT}` isn't a power of two in a u32")));
        }
        (None, Some(first)) if !tensors.is_empty() => {
            later_alignment(first.alignment, header_len, data_len, input.len)
                .map_err(|reason| fields.bad(reason))?
        }
        (None, _) => DEFAULT_ALIGNMENT,
    };
    let part = Part::of(&metadata, alignment).map_err(|problem| problem.at(path))?;
    let data_start = header_len.next_multiple_of(alignment);
    if !tensors.is_empty() {
        // A later part is read again once the first has told its alignment, which may be smaller.
        let is_read_again = first.is_none() && part.is_some_and(|part| part.index > 0);
        let earliest = if is_read_again { header_len } else { data_start };
        input.check_reaches(earliest.saturating_add(data_len))?;
    }
    tensors.iter_mut().for_each(|tensor| tensor.offset += data_start);
    check_apart(&tensors).map_err(|problem| problem.at(path))?;
    Ok(Contents { tensors, metadata, part, ..Contents::default() })
}

/// The alignment of a part of `len` bytes that states none. The `gguf` package pads every part to the
/// one that only the first states, and llama.cpp pads the others to the default. Only the length
/// tells which was done.
fn later_alignment(first: u64, header_len: u64, data_len: u64, len: u64) -> Result<u64, String> {
    let start = |to| header_len.next_multiple_of(to);
    let end = |to| start(to).saturating_add(data_len.div_ceil(to).saturating_mul(to));
    match [first, DEFAULT_ALIGNMENT].into_iter().find(|&to| end(to) == len) {
        Some(alignment) => Ok(alignment),
        None if start(first) == start(DEFAULT_ALIGNMENT) => Ok(DEFAULT_ALIGNMENT),
        None => Err(format!(
            "it has {len} bytes, and should have {} at its first part's alignment or {} at the \
             default, so it is truncated or damaged; download it again",
            end(first),
            end(DEFAULT_ALIGNMENT)
        )),
    }
}

fn check_version(version: u32) -> Result<(), Problem> {
    let (what, remedy) = match (version, version.swap_bytes()) {
        (2 | 3, _) => return Ok(()),
        (_, 1..=3) => (
            "it is a big-endian GGUF file".into(),
            "convert it with the `gguf` package's `gguf-convert-endian FILE little`",
        ),
        _ => (
            format!("it is a GGUF file of version {version}, and only 2 and 3 are read"),
            "convert the model again",
        ),
    };
    Err(Problem::Unsupported { what, remedy })
}

/// Its offset still counts from the start of the data.
fn tensor(fields: &mut Fields<'_>, input: Input<'_>) -> Result<TensorHeader> {
    let (name, dimensions) = (fields.name()?, fields.u32()?);
    if dimensions as usize > MAX_DIMENSIONS {
        return Err(fields.over("dimensions in a tensor", MAX_DIMENSIONS as u64));
    }
    let mut shape = (0..dimensions).map(|_| fields.usize()).collect::<Result<Vec<_>>>()?;
    // GGUF lists the innermost dimension first.
    shape.reverse();
    let (number, offset) = (fields.u32()?, fields.u64()?);
    let Some((dtype, block_type)) = types::numbered(number) else {
        let what = format!("tensor {name:?} has the unknown GGUF type {number}");
        let remedy = "quantize the model to a type that the `gguf` package knows";
        return Err(Problem::Unsupported { what, remedy }.at(input.path));
    };
    if let Some(block) = block_type {
        let Some(row) = shape.last_mut().filter(|row| row.is_multiple_of(block.values)) else {
            return Err(fields.bad(format!(
                "the rows of tensor {name:?}, of shape {shape:?}, aren't whole {} blocks of {}",
                block.name, block.values
            )));
        };
        *row = (*row / block.values).saturating_mul(block.bytes);
    }
    let Some(len) = plain_len(&shape, dtype.bits() / 8) else {
        return Err(Problem::ShapeOverflow { name, shape }.at(input.path));
    };
    Ok(TensorHeader { name, dtype, shape, strides: None, block_type, offset, len })
}

fn check_apart(sorted: &[TensorHeader]) -> Result<(), Problem> {
    let filled = sorted.iter().filter(|tensor| tensor.len > 0);
    let mut neighbours = filled.clone().zip(filled.skip(1));
    match neighbours.find(|(first, second)| first.offset + first.len as u64 > second.offset) {
        Some((first, second)) => Err(Problem::Overlap {
            first: first.name.clone(),
            second: second.name.clone(),
            offset: second.offset,
        }),
        None => Ok(()),
    }
}
