//! The parts of a split GGUF file, which find each other by their names.

use std::collections::BTreeMap;

use super::{super::Shard, Problem};
use crate::{
    MetadataValue, Result,
    checkpoint::{file, names},
};

/// What one part says of itself and of the whole.
#[derive(Debug, Clone, Copy)]
pub(in crate::checkpoint) struct Part {
    /// From zero, while the names count from one.
    pub(super) index: u16,
    count: u16,
    total_tensors: Option<usize>,
    pub(super) alignment: u64,
}

impl Part {
    pub(super) fn of(
        metadata: &BTreeMap<String, MetadataValue>,
        alignment: u64,
    ) -> Result<Option<Self>, Problem> {
        let Some(count) = metadata.get("split.count") else { return Ok(None) };
        let index = metadata.get("split.no").and_then(MetadataValue::as_integer);
        let total_tensors = metadata.get("split.tensors.count").and_then(MetadataValue::as_integer);
        match (index, count.as_integer()) {
            // Merging the parts leaves a count of zero behind.
            (_, Some(0 | 1)) => Ok(None),
            (Some(index), Some(count)) if index < count => {
                Ok(Some(Self { index, count, total_tensors, alignment }))
            }
            _ => Err(bad("`split.no` and `split.count` don't give it a place among parts".into())),
        }
    }
}

fn bad(reason: String) -> Problem {
    Problem::BadGguf { reason }
}

/// All the parts in order, from any one of them.
pub(in crate::checkpoint) fn with_other_parts(given: Shard, part: Part) -> Result<Vec<Shard>> {
    let (Part { index, count, total_tensors, .. }, named) = (part, given.path.clone());
    let Some(paths) = names::siblings(&named, u32::from(index) + 1, count.into()) else {
        let what = format!("it is part {} of {count}, but its name doesn't say so", index + 1);
        let remedy = "give the parts their names back, such as model-00001-of-00003.gguf";
        return Err(Problem::Unsupported { what, remedy }.at(&named));
    };
    // A later part is read again, once the first has told its alignment.
    let (mut given, mut parts) = ((index == 0).then_some(given), Vec::<Shard>::new());
    for (index, path) in (0..count).zip(paths) {
        let first = parts.first().and_then(|first| first.contents.part);
        let read =
            || Shard::read_part(&path, first).map_err(|it| file::as_missing_shard(it, &path));
        let shard = given.take().map_or_else(read, Ok)?;
        let place = shard.contents.part.map(|it| (it.index, it.count, it.total_tensors));
        if place != Some((index, count, total_tensors)) {
            let reason = format!("it isn't part {} of the same model as {named:?}", index + 1);
            return Err(bad(reason).at(&path));
        }
        parts.push(shard);
    }
    let found: usize = parts.iter().map(|part| part.contents.tensors.len()).sum();
    match total_tensors.filter(|&total| total != found) {
        Some(total) => {
            Err(bad(format!("its parts should have {total} tensors, and have {found}")).at(&named))
        }
        None => Ok(parts),
    }
}
