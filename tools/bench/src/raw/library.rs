//! Finding a peer's shared library.

use std::{env, error::Error, mem::ManuallyDrop};

use libloading::Library;

use crate::Result;

/// Loads the path in the variable `setting`, or else `file` from the loader's path. A peer may start
/// threads or leave handlers with the driver, so it is never unloaded.
pub(super) fn load(peer: &str, file: &str, setting: &str) -> Result<ManuallyDrop<Library>> {
    let path = env::var_os(setting).filter(|path| !path.is_empty()).unwrap_or_else(|| file.into());
    // SAFETY: the peers' initialisers ask nothing of the process.
    let library = unsafe { Library::new(&path) }.map_err(|error| {
        // The loader's own words are the source.
        let why = error.source().unwrap_or(&error).to_string();
        format!("{peer} can't be loaded ({why}); set {setting} to the path of {file}")
    })?;
    Ok(ManuallyDrop::new(library))
}
