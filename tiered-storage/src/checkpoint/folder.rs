//! Finding the checkpoint that a path means.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{CheckpointProblem as Problem, file, index};
use crate::{Error, Result};

const WEIGHTS: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";
const PICKLES: [&str; 4] = [".bin", ".pt", ".pth", ".ckpt"];

/// What to read.
pub(super) enum Found {
    Index(PathBuf),
    /// One file, or shards that are numbered as one set.
    Files(Vec<PathBuf>),
    /// A folder's unnumbered files, which are one model only if no name repeats among them.
    Loose(Vec<PathBuf>),
}

pub(super) fn find(path: &Path) -> Result<Found> {
    if !file::stat(path)?.is_dir() {
        let json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        return Ok(if json { Found::Index(path.into()) } else { Found::Files(vec![path.into()]) });
    }
    let entries = list(path)?;
    if path.join("snapshots").is_dir() && !entries.iter().any(|entry| is_checkpoint(entry)) {
        let snapshot = hub_snapshot(path)?;
        return choose(&snapshot, &list(&snapshot)?);
    }
    choose(path, &entries)
}

fn choose(folder: &Path, entries: &[PathBuf]) -> Result<Found> {
    let ending = |end| entries.iter().filter(|path| ends_with(path, end)).cloned().collect();
    let (indexes, files): (Vec<_>, Vec<_>) = (ending(INDEX), ending(WEIGHTS));
    match (&indexes[..], &files[..]) {
        ([], []) => Err(why_empty(folder, entries)),
        ([], _) => without_index(folder, files),
        ([index], _) => {
            // Saving a model over an earlier save leaves both, and either may be the stale one.
            let whole = index.with_extension("").with_extension("");
            if files.contains(&whole) && !index::read(index)?.contains_key(&whole) {
                return Err(ambiguous(folder, &[whole, index.clone()]));
            }
            Ok(Found::Index(index.clone()))
        }
        _ => Err(ambiguous(folder, &indexes)),
    }
}

fn without_index(folder: &Path, files: Vec<PathBuf>) -> Result<Found> {
    let numbered: Vec<_> = files.iter().filter_map(|path| Numbered::parse(path)).collect();
    let Some(first) = numbered.first() else {
        return Ok(Found::Loose(files));
    };
    let one_set = numbered.iter().all(|shard| (shard.stem, shard.of) == (first.stem, first.of));
    if !one_set || numbered.len() < files.len() {
        return Err(ambiguous(folder, &files));
    }
    // Most writers count from one. Some count from zero, up to the total or to one less.
    let lowest = u64::from(numbered.iter().all(|shard| shard.number != 0));
    let absent = |number: &u64| numbered.iter().all(|shard| shard.number != *number);
    if let Some(number) = (lowest..lowest + u64::from(first.count)).find(absent) {
        let Numbered { stem, width, of, .. } = first;
        let name = format!("{stem}-{number:0width$}-of-{of}{WEIGHTS}");
        return Err(Problem::MissingShard.at(&folder.join(name)));
    }
    Ok(Found::Files(files))
}

/// The parts of a name such as `model-00002-of-00004.safetensors`.
struct Numbered<'a> {
    stem: &'a str,
    number: u64,
    width: usize,
    of: &'a str,
    count: u32,
}

impl<'a> Numbered<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let (rest, of) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (stem, digits) = rest.rsplit_once('-')?;
        // What follows the total names a variant, as in `-of-00004.fp16`.
        let count = of.split('.').next()?.parse().ok()?;
        Some(Self { stem, number: digits.parse().ok()?, width: digits.len(), of, count })
    }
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
    // A diffusion pipeline keeps each of its models in a folder of its own.
    let has_one = |path: &&PathBuf| {
        list(path).is_ok_and(|in_it| in_it.iter().any(|entry| is_checkpoint(entry)))
    };
    let below: Vec<_> = entries.iter().filter(has_one).cloned().collect();
    if !below.is_empty() {
        return ambiguous(folder, &below);
    }
    entries
        .iter()
        .filter(|path| PICKLES.iter().any(|end| ends_with(path, end)))
        .find_map(|path| {
            let (file, len) = file::open(path).ok()?;
            let start = file::read(&file, path, 0, len.min(64)).ok()?;
            // Fetching what a pointer stands for would only bring a pickle.
            file::foreign_format(&start).map(|_| Problem::Pickle.at(path))
        })
        .unwrap_or_else(|| Problem::NoWeights.at(folder))
}

pub(super) fn ambiguous(folder: &Path, choices: &[PathBuf]) -> Error {
    let relative = |path: &PathBuf| path.strip_prefix(folder).unwrap_or(path).to_owned();
    Problem::Ambiguous { choices: choices.iter().map(relative).collect() }.at(folder)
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
    ends_with(path, WEIGHTS) || ends_with(path, INDEX)
}

fn ends_with(path: &Path, end: &str) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes())
}
