//! The `*.index.json` of a sharded checkpoint.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;

use super::{CheckpointProblem as Problem, file};
use crate::Result;

/// The largest mixtures of experts have indexes of some tens of megabytes.
const MAX_INDEX: u64 = 100 << 20;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Returns each shard's path, with the tensors that the index places in it.
pub(super) fn read(path: &Path) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    let (file, len) = file::open(path)?;
    if len > MAX_INDEX {
        return Err(Problem::IndexTooLarge { len, limit: MAX_INDEX }.at(path));
    }
    let bytes = file::read(&file, path, 0, len)?;
    let tensors = parse(&bytes).map_err(|problem| problem.at(path))?;

    // Links aren't resolved first: in a hub snapshot the index is one, into a folder of blobs.
    let folder = path.parent().unwrap_or(Path::new(""));
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (tensor, shard) in tensors {
        let shard = join_inside(folder, &shard).map_err(|problem| problem.at(path))?;
        shards.entry(shard).or_default().push(tensor);
    }
    Ok(shards)
}

fn parse(bytes: &[u8]) -> Result<BTreeMap<String, String>, Problem> {
    let bad = |reason: &str| Problem::BadIndex { reason: reason.into() };
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes {
        return Err(bad("it is in UTF-16; save it as UTF-8"));
    }
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let Index { weight_map } = serde_json::from_slice(json)
        .map_err(|error| file::foreign_format(bytes).unwrap_or_else(|| bad(&error.to_string())))?;
    if weight_map.is_empty() {
        return Err(bad("its `weight_map` is empty"));
    }
    Ok(weight_map)
}

/// Joins a path that a file's text gave, unless its spelling leads out of `folder`.
///
/// Symbolic links may still lead out, as a hub cache's do.
pub(super) fn join_inside(folder: &Path, name: &str) -> Result<PathBuf, Problem> {
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    let inside = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    if !inside || parts.clone().next().is_none() || name.contains(char::is_control) {
        return Err(Problem::OutsideFolder { name: name.into() });
    }
    Ok(folder.components().chain(parts).collect())
}
