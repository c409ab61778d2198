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
    let padded_len =
        |to| data_len.checked_next_multiple_of(to)?.checked_add(header_len.next_multiple_of(to));
    let alignment = match metadata.get(ALIGNMENT) {
        Some(&MetadataValue::U32(stated)) if stated.is_power_of_two() => stated.into(),
        Some(_) => return Err(fields.bad(format!("`{ALIGNMENT}` isn't a power of two in a u32"))),
        // The `gguf` package pads every part to the alignment that only the first states, and
        // llama.cpp pads the others to the default. The file's length tells which was done.
        None => (first.map(|first| first.alignment))
            .filter(|&inherited| padded_len(inherited) == Some(input.len))
            .unwrap_or(DEFAULT_ALIGNMENT),
    };
    let data_start = header_len.next_multiple_of(alignment);
    if !tensors.is_empty() {
        input.check_reaches(data_start.saturating_add(data_len))?;
    }
    tensors.iter_mut().for_each(|tensor| tensor.offset += data_start);
    check_apart(&tensors).map_err(|problem| problem.at(path))?;
    let part = Part::of(&metadata, alignment).map_err(|problem| problem.at(path))?;
    Ok(Contents { tensors, metadata, part, ..Contents::default() })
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
