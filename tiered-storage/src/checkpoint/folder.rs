//! Finding the checkpoint that a path means, as `transformers` and `diffusers` would.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use super::{CheckpointProblem as Problem, config, file, formats, index, names};
use crate::{Error, Result};

/// The stem and the suffix of each library's standard name.
const SAFE_NAMES: [(&str, &str); 2] = [("model", ".safetensors"), (DIFFUSERS, ".safetensors")];
/// The libraries turn to these if there is none of those.
const TORCH_NAMES: [(&str, &str); 2] = [("pytorch_model", ".bin"), (DIFFUSERS, ".bin")];
const DIFFUSERS: &str = "diffusion_pytorch_model";

/// What to read.
#[derive(Clone)]
pub(super) enum Found {
    Index(PathBuf),
    /// One file, or shards that are numbered as one set.
    Files(Vec<PathBuf>),
}

impl Found {
    fn file(path: &Path) -> Self {
        let json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        if json { Self::Index(path.into()) } else { Self::Files(vec![path.into()]) }
    }

    /// Its index, or its first file.
    fn path(&self) -> &PathBuf {
        match self {
            Self::Index(path) => path,
            Self::Files(paths) => &paths[0],
        }
    }

    fn label(&self) -> String {
        names::label(self.path()).unwrap_or_default()
    }

    fn is_one_file(&self) -> bool {
        matches!(self, Self::Files(_)) && self.path().file_stem() == Some(self.label().as_ref())
    }
}

/// `variant` is only ever compared with the names in the folder, so it can't lead out of it.
pub(super) fn find(path: &Path, variant: Option<&str>) -> Result<Found> {
    if !file::stat(path)?.is_dir() {
        return match variant {
            None => Ok(Found::file(path)),
            Some(variant) => Err(Error::Invalid(format!(
                "can't choose the variant {variant:?} of the file {}; open its folder",
                path.display()
            ))),
        };
    }
    let entries = list(path)?;
    if path.join("snapshots").is_dir() && !entries.iter().any(|entry| is_checkpoint(entry)) {
        let snapshot = hub_snapshot(path)?;
        return choose(&snapshot, &list(&snapshot)?, variant);
    }
    choose(path, &entries, variant)
}

fn choose(folder: &Path, entries: &[PathBuf], variant: Option<&str>) -> Result<Found> {
    if let Some(named) = config::named_weights(folder)? {
        return Ok(Found::file(&named));
    }
    let indexes = entries.iter().filter(|path| names::is_index(path)).cloned().map(Found::Index);
    let sets = names::sets(entries.iter().filter(|path| names::is_weights(path)));
    let all: Vec<_> = indexes.chain(sets.into_iter().map(Found::Files)).collect();

    let suffix = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
    let mut choices = SAFE_NAMES.map(|name| standard(&all, name, &suffix)).concat();
    if choices.is_empty() {
        // A converter may have left `pytorch_model.safetensors` beside the file that it read.
        let converted = standard(&all, (TORCH_NAMES[0].0, SAFE_NAMES[0].1), &suffix);
        choices = TORCH_NAMES.map(|name| standard(&all, name, &suffix)).concat();
        if !choices.is_empty() && !converted.is_empty() {
            choices = converted;
        }
    }
    if choices.is_empty() {
        let all: Vec<_> = all.into_iter().filter(|found| is_checkpoint(found.path())).collect();
        if all.is_empty() {
            return Err(why_empty(folder, entries));
        }
        choices = all.iter().filter(|found| found.label().ends_with(&suffix)).cloned().collect();
        if choices.iter().any(|found| names::is_safetensors(found.path())) {
            choices.retain(|found| names::is_safetensors(found.path()));
        }
        choices = without_indexed(choices);
        if let (Some(variant), []) = (variant, &choices[..]) {
            let choices = relative(folder, &paths(&without_indexed(all)));
            return Err(Problem::NoSuchVariant { variant: variant.into(), choices }.at(folder));
        }
        check_no_pipeline(folder, entries, &choices)?;
    }
    match &choices[..] {
        [Found::Files(set)] => match names::gaps(set).next() {
            Some(gap) => Err(Problem::MissingShard.at(&gap)),
            None => Ok(Found::Files(set.clone())),
        },
        [only] => Ok(only.clone()),
        several => Err(ambiguous(folder, &paths(several))),
    }
}

/// What one library would open. Shards that have lost their index come last.
fn standard(all: &[Found], (stem, end): (&str, &str), suffix: &str) -> Vec<Found> {
    let rank = |found: &Found| match found {
        // `transformers` looks for the single file first, and `diffusers` for the index.
        _ if found.is_one_file() => {
            if stem != DIFFUSERS {
                0
            } else {
                3
            }
        }
        Found::Index(path) if path.ends_with(format!("{stem}{end}.index{suffix}.json")) => 1,
        Found::Index(_) => 2,
        Found::Files(_) => 4,
    };
    let label = format!("{stem}{suffix}");
    let named = all.iter().filter(|it| it.label() == label && names::suffix(it.path()) == end);
    let best = named.clone().map(rank).min();
    named.filter(|found| Some(rank(found)) == best).cloned().collect()
}

/// Leaves out the files that belong to one of the indexes.
fn without_indexed(mut choices: Vec<Found>) -> Vec<Found> {
    let indexes = choices.iter().filter(|found| matches!(found, Found::Index(_)));
    // An index that can't be read stays a choice, and opening it says what is wrong.
    let indexed: HashSet<_> = (indexes.filter_map(|found| index::read(found.path()).ok()))
        .flat_map(|shards| shards.into_keys().filter_map(|it| Some(it.file_name()?.to_owned())))
        .collect();
    let is_indexed = |path: &PathBuf| path.file_name().is_some_and(|name| indexed.contains(name));
    choices.retain(|found| !matches!(found, Found::Files(set) if set.iter().any(is_indexed)));
    choices
}

/// Fails if `diffusers` would open a pipeline, so that `choices`, which have no standard name, may
/// be no more than an adapter or a VAE.
fn check_no_pipeline(folder: &Path, entries: &[PathBuf], choices: &[Found]) -> Result<()> {
    if entries.iter().any(|path| path.ends_with("model_index.json")) {
        let below = models_below(entries);
        if !below.is_empty() {
            return Err(ambiguous(folder, &[below, paths(choices)].concat()));
        }
    }
    Ok(())
}

fn paths(choices: &[Found]) -> Vec<PathBuf> {
    choices.iter().map(Found::path).cloned().collect()
}

/// The snapshot that a hub cache's `models--owner--name` folder stands for.
fn hub_snapshot(repo: &Path) -> Result<PathBuf> {
    let (snapshots, main) = (repo.join("snapshots"), repo.join("refs/main"));
    if main.exists() {
        let (file, len) = file::open(&main)?;
        let commit = file::read(&file, &main, 0, len.min(256))?;
        return index::join_inside(&snapshots, String::from_utf8_lossy(&commit).trim())
            .map_err(|problem| problem.at(&main));
    }
    // A download pinned to a commit writes no reference.
    match &list(&snapshots)?[..] {
        [] => Err(Problem::NoWeights.at(repo)),
        [only] => Ok(only.clone()),
        several => Err(ambiguous(repo, several)),
    }
}

fn why_empty(folder: &Path, entries: &[PathBuf]) -> Error {
    match &models_below(entries)[..] {
        [] => Problem::NoWeights.at(folder),
        below => ambiguous(folder, below),
    }
}

/// A diffusion pipeline keeps each of its models in a folder of its own.
fn models_below(entries: &[PathBuf]) -> Vec<PathBuf> {
    let has_one = |path: &&PathBuf| {
        list(path).is_ok_and(|in_it| in_it.iter().any(|entry| is_checkpoint(entry)))
    };
    entries.iter().filter(has_one).cloned().collect()
}

fn ambiguous(folder: &Path, choices: &[PathBuf]) -> Error {
    Problem::Ambiguous { choices: relative(folder, choices) }.at(folder)
}

fn relative(folder: &Path, paths: &[PathBuf]) -> Vec<PathBuf> {
    paths.iter().map(|path| path.strip_prefix(folder).unwrap_or(path).to_owned()).collect()
}

/// A folder's entries in order, less hidden ones such as macOS's `._model.safetensors`.
fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let failed = |error| Error::io("list", folder, error);
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn is_checkpoint(path: &Path) -> bool {
    names::is_safetensors(path)
        || names::is_index(path)
        || names::is_weights(path)
            && !names::is_training_state(path)
            && formats::may_hold_weights(path)
}
