//! Keeps two caches from using one file of pages.
//!
//! A copy of a cache's directory lists the same stripes as the original, and would overwrite its
//! pages. So a file beside each stripe names the directory that owns it.

use std::{
    ffi::OsString,
    fs,
    io::{
        ErrorKind::{NotFound, QuotaExceeded, StorageFull},
        Write,
    },
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use super::{
    Settings, identity, open_private,
    opening::{make_private, settings_file},
};
use crate::{
    Error, Result,
    cache::key::{self, Namespace},
};

/// A path in `folder` for a new stripe of the cache in `path`.
///
/// The name depends on `path`, since other caches may use the same folder. A cache that is made again
/// in the same place thus replaces the stripe that a removed one left.
pub(super) fn name(folder: &Path, path: &Path) -> Result<PathBuf> {
    let mut number = key::number_of(&Namespace::new("")?.hash(path.as_os_str().as_bytes()));
    loop {
        let stripe = folder.join(format!("memlane-pages-{number:016x}"));
        match recorded_owner(&stripe)? {
            Some(owner) if is_rival(&owner, &stripe, path)? => number = number.wrapping_add(1),
            _ => return Ok(stripe),
        }
    }
}

/// Makes the cache in `path` the stripe's owner, unless another cache still uses it. That lets a
/// directory be moved.
pub(super) fn claim(stripe: &Path, path: &Path) -> Result<()> {
    match recorded_owner(stripe)? {
        Some(owner) if owner == path => return Ok(()),
        Some(owner) if is_rival(&owner, stripe, path)? => {
            let [path, owner, stripe] = [path, &owner, stripe].map(Path::display);
            return Err(Error::Invalid(format!(
                "{path} can't use the stripe {stripe}, which belongs to the cache in {owner}; a cache \
                 with stripes can be moved but not copied, so remove one of the two"
            )));
        }
        _ => {}
    }
    let record = record_of(stripe);
    record.parent().map(make_private).transpose()?;
    let write = || {
        let mut file = open_private(&record)?;
        file.set_len(0)?;
        file.write_all(path.as_os_str().as_bytes())?;
        file.sync_all()
    };
    match write() {
        // The cache works on a full disk, and a later open writes the record.
        Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => Ok(()),
        outcome => outcome.map_err(|error| Error::io("write", &record, error)),
    }
}

fn record_of(stripe: &Path) -> PathBuf {
    stripe.with_extension("owner")
}

fn recorded_owner(stripe: &Path) -> Result<Option<PathBuf>> {
    let record = record_of(stripe);
    match fs::read(&record) {
        Ok(bytes) => Ok(Some(OsString::from_vec(bytes).into())),
        Err(error) if error.kind() == NotFound => Ok(None),
        Err(error) => Err(Error::io("read", record, error)),
    }
}

/// Whether `owner` is another directory than `path`, and holds a cache with that stripe.
fn is_rival(owner: &Path, stripe: &Path, path: &Path) -> Result<bool> {
    let file = settings_file(owner);
    // A damaged record may be no usable path at all.
    if !owner.is_absolute() || !file.exists() || identity(owner)? == identity(path)? {
        return Ok(false);
    }
    let settings = Settings::read(&file).map_err(|error| Error::io("read", &file, error))?;
    Ok(settings.is_some_and(|it| it.stripes.iter().any(|it| it == stripe)))
}
