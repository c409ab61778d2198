//! Reading all of a checkpoint's headers, and checking them against each other and the index.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use super::{
    CheckpointProblem as Problem, file,
    folder::{self, Found},
    formats::{Shard, gguf},
    index, names,
};
use crate::Result;

/// Opens the files of the checkpoint at `path`, in the order of their names.
pub(super) fn read_shards(path: &Path, variant: Option<&str>) -> Result<Vec<Shard>> {
    let mut shards: Vec<_> = match folder::find(path, variant)? {
        Found::Index(index) => {
            let listed = index::read(&index)?;
            // An index may leave out a shard that is there, such as one with no tensors.
            let sets = names::sets(listed.keys());
            if let Some(gap) = sets.iter().flat_map(|set| names::gaps(set)).find(|it| !it.exists())
            {
                return Err(Problem::MissingShard.at(&gap));
            }
            listed
                .into_iter()
                .map(|(path, names)| read_indexed(&path, names))
                .collect::<Result<_>>()?
        }
        Found::Files(paths) => read_set(&paths)?,
    };
    // Shorter names first, so that shard 10 follows shard 9 where numbers aren't padded.
    shards.sort_by_key(|shard| shard.path.as_os_str().len());
    check_unique(&shards)?;
    Ok(shards)
}

/// One part of a split GGUF file is no checkpoint, so it brings the others.
fn read_set(paths: &[PathBuf]) -> Result<Vec<Shard>> {
    let mut shards = Vec::new();
    for path in paths {
        let shard = Shard::read(path)?;
        if let Some(part) = shard.contents.part {
            return gguf::with_other_parts(shard, part);
        }
        shards.push(shard);
    }
    Ok(shards)
}

/// Tensors that the index leaves out are kept, as `transformers` keeps them.
fn read_indexed(path: &Path, names: Vec<String>) -> Result<Shard> {
    let shard = Shard::read(path).map_err(|error| file::as_missing_shard(error, path))?;
    let present: HashSet<_> = shard.contents.tensors.iter().map(|tensor| &tensor.name).collect();
    match names.into_iter().find(|name| !present.contains(name)) {
        Some(name) => Err(Problem::MissingTensor { name }.at(path)),
        None => Ok(shard),
    }
}

fn check_unique(shards: &[Shard]) -> Result<()> {
    let mut homes = HashMap::new();
    for shard in shards {
        for tensor in &shard.contents.tensors {
            if let Some(first) = homes.insert(&tensor.name, &shard.path) {
                let (name, first) = (tensor.name.clone(), first.clone());
                return Err(Problem::DuplicateName { name, first }.at(&shard.path));
            }
        }
    }
    Ok(())
}
