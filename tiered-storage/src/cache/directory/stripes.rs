//! Keeps two caches from using one file of pages.
//!
//! A copy of a cache's directory lists the same stripes as the original, and would overwrite its
//! pages. So a file beside each stripe names the directory that owns it.

use std::{
    ffi::OsString,
    fs,
    io::{self, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use super::{
    Settings, identity, open_private,
    opening::{make_private, settings_file},
};
use crate::{Error, Result};

/// Makes the cache in `path` the stripe's owner, unless another cache still uses it. That lets a
/// directory be moved.
pub(super) fn claim(stripe: &Path, path: &Path) -> Result<()> {
    let record = stripe.with_extension("owner");
    match fs::read(&record).map(|bytes| PathBuf::from(OsString::from_vec(bytes))) {
        Ok(owner) if owner == path => return Ok(()),
        Ok(owner) if lists(&owner, stripe)? && identity(&owner)? != identity(path)? => {
            let [path, owner, stripe] = [path, &owner, stripe].map(Path::display);
            return Err(Error::Invalid(format!(
                "{path} can't use the stripe {stripe}, which belongs to the cache in {owner}; a cache \
                 with stripes can be moved but not copied, so remove one of the two"
            )));
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(Error::io("read", record, error));
        }
        _ => {}
    }
    record.parent().map(make_private).transpose()?;
    let write = || {
        let mut file = open_private(&record)?;
        file.set_len(0)?;
        file.write_all(path.as_os_str().as_bytes())?;
        file.sync_all()
    };
    write().map_err(|error| Error::io("write", &record, error))
}

/// Whether `owner` holds a cache with that stripe. A damaged record may be no usable path at all.
fn lists(owner: &Path, stripe: &Path) -> Result<bool> {
    let file = settings_file(owner);
    if !owner.is_absolute() || !file.exists() {
        return Ok(false);
    }
    let settings = Settings::read(&file).map_err(|error| Error::io("read", &file, error))?;
    Ok(settings.is_some_and(|it| it.stripes.iter().any(|it| it == stripe)))
}
