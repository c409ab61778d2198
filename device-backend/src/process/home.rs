//! Expands `~` in paths, as a shell would.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

/// Puts the home folder in place of a leading `~`.
///
/// # Errors
///
/// [`Error::Invalid`] if the path needs a home folder, and there is none.
pub fn expand_home(path: &Path) -> Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("~") else { return Ok(path.to_owned()) };
    let home = env::home_dir().filter(|home| home.is_absolute()).ok_or_else(|| {
        Error::Invalid(format!("there is no home folder for {}; set HOME", path.display()))
    })?;
    // Stripping the prefix drops a final slash, which says that the path must be a folder.
    let mut expanded = home.join(rest);
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        expanded.push("");
    }
    Ok(expanded)
}
