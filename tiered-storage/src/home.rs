//! The `~` that a shell would have expanded.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Puts the home folder in place of a leading `~`. Every path that a user gives passes through it.
pub(crate) fn expand_home(path: &Path) -> Result<PathBuf> {
    device_backend::process::expand_home(path).map_err(|error| Error::Invalid(error.to_string()))
}
