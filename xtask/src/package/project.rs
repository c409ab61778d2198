//! A fresh cargo project that depends on one of our crates. It has no lock file, as a user's hasn't.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;

use super::{
    CRATES,
    archives::{Archives, VERSION},
    scratch::Scratch,
};
use crate::Result;

pub(super) struct Project<'a> {
    scratch: &'a Scratch,
    folder: PathBuf,
    library: &'a str,
}

impl<'a> Project<'a> {
    /// `tables` is the manifest from `[dependencies]` on.
    pub(super) fn new(
        scratch: &'a Scratch,
        step: &str,
        library: &'a str,
        tables: &str,
        main: &str,
    ) -> Result<Self> {
        // Projects that share a target directory need names of their own.
        let name = format!("{step}-{library}");
        let folder = scratch.folder(&name)?;
        let package = format!("[workspace]\n\n[package]\nname = \"{name}\"\nedition = \"2024\"\n");
        fs::write(folder.join("Cargo.toml"), format!("{package}\n{tables}\n"))?;
        fs::create_dir_all(folder.join("src"))?;
        fs::write(folder.join("src/main.rs"), main)?;
        Ok(Self { scratch, folder, library })
    }

    /// `features` are the library's.
    pub(super) fn cargo(&self, verb: &str, features: &[&str]) -> Command {
        let mut cargo = self.scratch.cargo(&self.folder, &[verb]);
        cargo.args(features.iter().map(|it| format!("--features={}/{it}", self.library)));
        cargo
    }
}

/// The tables that take `library` from the archives, as if a registry had them.
pub(super) fn packaged(archives: &Archives, library: &str) -> String {
    format!("[dependencies]\n{library} = \"={VERSION}\"\n\n{}", patches(archives))
}

/// The table that puts the five crates' archives in the registry's place.
pub(super) fn patches(archives: &Archives) -> String {
    let patches = CRATES.map(|name| {
        // JSON quotes a string as TOML does.
        let path = Value::from(archives.folder(name).to_string_lossy());
        format!("{name} = {{ path = {path} }}\n")
    });
    format!("[patch.crates-io]\n{}", patches.concat())
}
