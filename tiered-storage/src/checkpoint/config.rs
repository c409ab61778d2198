//! The one key of a model's `config.json` that says where its weights are.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{CheckpointProblem as Problem, file, index};
use crate::Result;

/// Classifiers list their labels in it, which takes some megabytes.
const MAX_CONFIG: u64 = 100 << 20;

#[derive(Deserialize)]
struct Config {
    transformers_weights: Option<String>,
}

/// The file that `transformers_weights` names, which `transformers` prefers to every other.
pub(super) fn named_weights(folder: &Path) -> Result<Option<PathBuf>> {
    let path = folder.join("config.json");
    if !path.is_file() {
        return Ok(None);
    }
    let (file, len) = file::open(&path)?;
    let bytes = file::read(&file, &path, 0, len.min(MAX_CONFIG))?;
    let text = String::from_utf8_lossy(&bytes);
    // Python writes `Infinity`, which isn't JSON, so a file without the key is never parsed.
    if !text.contains("\"transformers_weights\"") {
        return Ok(None);
    }
    let Config { transformers_weights } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Problem::BadConfig { reason: error.to_string() }.at(&path))?;
    let join = |name: String| index::join_inside(folder, &name).map_err(|it| it.at(&path));
    transformers_weights.map(join).transpose()
}
