//! Where large temporary files go when the user names no directory.

use std::{env, path::PathBuf};

/// The first of the usual places that is writable and on a real disk, or else the temporary
/// directory. Many systems keep `/tmp` in RAM.
pub fn default_dir() -> PathBuf {
    [Some(env::temp_dir()), Some("/var/tmp".into()), env::current_dir().ok(), env::home_dir()]
        .into_iter()
        .flatten()
        .find(|dir| tiered_storage::probe(dir).is_ok_and(|disk| !disk.in_ram()))
        .unwrap_or_else(env::temp_dir)
}
