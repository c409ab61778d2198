//! The files of `torch.save`: a pickle that describes the tensors, and the storages that they view.

mod legacy;
mod pickle;
mod tensor;
#[cfg(test)]
mod tests;
mod walk;
mod zip;

pub(super) use self::{
    legacy::{is_legacy, read as read_legacy},
    zip::read as read_zip,
};
use self::{tensor::Storage, walk::Found};
use super::{Contents, Input, MAX_HEADER, Problem, check_unique};
use crate::Result;

/// Puts each tensor where `start_of` says that its storage lies in the file.
fn place<'a>(
    found: Found<'a>,
    input: Input<'_>,
    mut start_of: impl FnMut(Storage<'a>) -> Result<u64>,
) -> Result<Contents> {
    let Found { tensors: placed, metadata, state_dict_prefix } = found;
    let mut tensors = Vec::with_capacity(placed.len());
    for (mut tensor, storage) in placed {
        let start = start_of(storage)?;
        input.check_reaches(start.saturating_add(storage.len as u64))?;
        tensor.offset += start;
        tensors.push(tensor);
    }
    check_unique(tensors.iter().map(|tensor| &tensor.name), input.path)?;
    tensors.sort_by_key(|tensor| tensor.offset);
    Ok(Contents {
        tensors,
        metadata,
        state_dict_prefix,
        may_have_ties: true,
        ..Contents::default()
    })
}

fn bad(reason: String) -> Problem {
    Problem::BadTorch { reason }
}

fn too_long(what: &'static str) -> Problem {
    Problem::OverLimit { what, limit: MAX_HEADER }
}
