//! Reading all of a checkpoint's headers, and checking them against each other and the index.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::Path,
};

use super::{
    CheckpointProblem as Problem,
    folder::{self, Found},
    header::Shard,
    index, names,
};
use crate::{Error, Result};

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
        Found::Files(paths) => paths.iter().map(|path| Shard::read(path)).collect::<Result<_>>()?,
    };
    // Shorter names first, so that shard 10 follows shard 9 where numbers aren't padded.
    shards.sort_by_key(|shard| shard.path.as_os_str().len());
    check_unique(&shards)?;
    Ok(shards)
}

/// Tensors that the index leaves out are kept, as `transformers` keeps them.
fn read_indexed(path: &Path, names: Vec<String>) -> Result<Shard> {
    let shard = Shard::read(path).map_err(|error| match error {
        Error::Io { source, .. } if source.kind() == io::ErrorKind::NotFound => {
            Problem::MissingShard.at(path)
        }
        other => other,
    })?;
    let present: HashSet<_> = shard.tensors.iter().map(|tensor| &tensor.name).collect();
    match names.into_iter().find(|name| !present.contains(name)) {
        Some(name) => Err(Problem::MissingTensor { name }.at(path)),
        None => Ok(shard),
    }
}

fn check_unique(shards: &[Shard]) -> Result<()> {
    let mut homes = HashMap::new();
    for shard in shards {
        for tensor in &shard.tensors {
            if let Some(first) = homes.insert(&tensor.name, &shard.path) {
                let (name, first) = (tensor.name.clone(), first.clone());
                return Err(Problem::DuplicateName { name, first }.at(&shard.path));
            }
        }
    }
    Ok(())
}
