//! What the name of a checkpoint's file says. Pure: no file is touched.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

const WEIGHTS: &str = ".safetensors";

/// The parts of a name such as `model-00002-of-00004.safetensors`.
struct Numbered<'a> {
    stem: &'a str,
    number: u32,
    width: usize,
    /// The total as written, with the variant that may follow it, as in `00004.fp16`.
    of: &'a str,
    count: u32,
}

impl<'a> Numbered<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let (rest, of) = name(path)?.strip_suffix(WEIGHTS)?.rsplit_once("-of-")?;
        let (stem, digits) = rest.rsplit_once('-')?;
        let (number, count) = (digits.parse().ok()?, of.split('.').next()?.parse().ok()?);
        (number <= count).then_some(Self { stem, number, width: digits.len(), of, count })
    }
}

fn name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

pub(super) fn is_weights(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().ends_with(WEIGHTS.as_bytes())
}

pub(super) fn is_index(path: &Path) -> bool {
    index_label(path).is_some()
}

/// The stem of a file's checkpoint, then a dot and its variant if it has one: `model.fp16`.
pub(super) fn label(path: &Path) -> Option<String> {
    match Numbered::parse(path) {
        Some(Numbered { stem, of, .. }) => {
            let variant = of.find('.').map_or("", |dot| &of[dot..]);
            Some(format!("{}{variant}", stem.strip_suffix(WEIGHTS).unwrap_or(stem)))
        }
        None => index_label(path).or_else(|| Some(name(path)?.strip_suffix(WEIGHTS)?.into())),
    }
}

/// Both libraries write `model.safetensors.index.fp16.json`. Older versions of `diffusers` wrote
/// `model.safetensors.fp16.index.json`.
fn index_label(path: &Path) -> Option<String> {
    let (stem, rest) = name(path)?.strip_suffix(".json")?.rsplit_once(WEIGHTS)?;
    let variant = rest.strip_prefix(".index").or_else(|| rest.strip_suffix(".index"))?;
    (variant.is_empty() || variant.starts_with('.')).then(|| format!("{stem}{variant}"))
}

/// Groups the shards that are numbered as one set. Any other file is a set of its own.
pub(super) fn sets<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> Vec<Vec<PathBuf>> {
    let (mut sets, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for path in files {
        let key = Numbered::parse(path).map(|shard| (path.parent(), shard.stem, shard.of));
        let place = key.map_or(sets.len(), |key| *places.entry(key).or_insert(sets.len()));
        sets.resize_with(sets.len().max(place + 1), Vec::new);
        sets[place].push(path.clone());
    }
    sets
}

/// The shards that the numbering of one of [`sets`] calls for, and that it lacks.
pub(super) fn gaps(set: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    let numbers: Vec<_> = set.iter().filter_map(|it| Some(Numbered::parse(it)?.number)).collect();
    // Most writers count from one. Some count from zero, up to the total or to one less.
    let lowest = u32::from(!numbers.contains(&0));
    let first = set.first().and_then(|path| Some((path, Numbered::parse(path)?)));
    let all = first.into_iter().flat_map(move |(path, Numbered { stem, width, of, count, .. })| {
        (lowest..=u32::MAX).take(count as usize).map(move |number| {
            (number, path.with_file_name(format!("{stem}-{number:0width$}-of-{of}{WEIGHTS}")))
        })
    });
    all.filter(move |(number, _)| !numbers.contains(number)).map(|(_, path)| path)
}
