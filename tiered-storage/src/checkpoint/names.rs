//! What the name of a checkpoint's file says. Pure: no file is touched.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

const SAFETENSORS: &str = ".safetensors";
/// These only choose a folder's candidates. A file's contents say how it is read.
const SUFFIXES: [&str; 6] = [SAFETENSORS, ".gguf", ".bin", ".pt", ".pth", ".ckpt"];
/// What `transformers` and `accelerate` save beside a model while they train it.
const TRAINING_STATE: [&str; 6] =
    ["training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states"];

/// The parts of a name such as `model-00002-of-00004.safetensors`.
struct Numbered<'a> {
    stem: &'a str,
    number: u32,
    width: usize,
    /// The total as written, with the variant that may follow it, as in `00004.fp16`.
    of: &'a str,
    count: u32,
    suffix: &'a str,
}

impl<'a> Numbered<'a> {
    fn parse(path: &'a Path) -> Option<Self> {
        let (label, suffix) = split_suffix(path)?;
        let (rest, of) = label.rsplit_once("-of-")?;
        let (stem, digits) = rest.rsplit_once('-')?;
        let (number, count) = (digits.parse().ok()?, of.split('.').next()?.parse().ok()?);
        (number <= count).then_some(Self { stem, number, width: digits.len(), of, count, suffix })
    }

    fn sibling(&self, path: &Path, number: u32) -> PathBuf {
        let Self { stem, width, of, suffix, .. } = self;
        path.with_file_name(format!("{stem}-{number:0width$}-of-{of}{suffix}"))
    }
}

fn name(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

fn split_suffix(path: &Path) -> Option<(&str, &str)> {
    name(path).and_then(|name| Some(name.split_at(name.rfind('.')?)))
}

pub(super) fn is_weights(path: &Path) -> bool {
    SUFFIXES.iter().any(|end| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes()))
}

/// The suffix of a file, or that of the files that an index is named for.
pub(super) fn suffix(path: &Path) -> &'static str {
    let name = path.as_os_str().as_encoded_bytes();
    let own = || SUFFIXES.into_iter().find(|end| name.ends_with(end.as_bytes()));
    index_label(path).map(|(_, suffix)| suffix).or_else(own).unwrap_or_default()
}

pub(super) fn is_safetensors(path: &Path) -> bool {
    suffix(path) == SAFETENSORS
}

/// Such files may be numbered by rank, as `rng_state_0.pth` is.
pub(super) fn is_training_state(path: &Path) -> bool {
    let stem = split_suffix(path).map_or("", |(stem, _)| stem);
    TRAINING_STATE.contains(&stem.trim_end_matches(|it: char| it == '_' || it.is_ascii_digit()))
}

pub(super) fn is_index(path: &Path) -> bool {
    index_label(path).is_some()
}

/// The stem of a file's checkpoint, then a dot and its variant if it has one: `model.fp16`.
pub(super) fn label(path: &Path) -> Option<String> {
    match Numbered::parse(path) {
        Some(Numbered { stem, of, suffix, .. }) => {
            let variant = of.find('.').map_or("", |dot| &of[dot..]);
            Some(format!("{}{variant}", stem.strip_suffix(suffix).unwrap_or(stem)))
        }
        None => index_label(path).map(|it| it.0).or_else(|| Some(split_suffix(path)?.0.into())),
    }
}

/// Both libraries write `model.safetensors.index.fp16.json`. Older versions of `diffusers` wrote
/// `model.safetensors.fp16.index.json`.
fn index_label(path: &Path) -> Option<(String, &'static str)> {
    let name = name(path)?.strip_suffix(".json")?;
    SUFFIXES.into_iter().find_map(|suffix| {
        let (stem, rest) = name.rsplit_once(suffix)?;
        let variant = rest.strip_prefix(".index").or_else(|| rest.strip_suffix(".index"))?;
        (variant.is_empty() || variant.starts_with('.'))
            .then(|| (format!("{stem}{variant}"), suffix))
    })
}

/// Groups the shards that are numbered as one set. Any other file is a set of its own.
pub(super) fn sets<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> Vec<Vec<PathBuf>> {
    let (mut sets, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for path in files {
        let key = Numbered::parse(path).map(|it| (path.parent(), it.stem, it.of, it.suffix));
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
    let all = first.into_iter().flat_map(move |(path, first)| {
        let numbers = (lowest..=u32::MAX).take(first.count as usize);
        numbers.map(move |number| (number, first.sibling(path, number)))
    });
    all.filter(move |(number, _)| !numbers.contains(number)).map(|(_, path)| path)
}

/// The paths of parts 1 to `count`, if `path` is named as part `number` of so many.
pub(super) fn siblings(
    path: &Path,
    number: u32,
    count: u32,
) -> Option<impl Iterator<Item = PathBuf>> {
    let named = Numbered::parse(path).filter(|it| (it.number, it.count) == (number, count))?;
    Some((1..=count).map(move |number| named.sibling(path, number)))
}
