//! Picks our few options out of a command line whose other words belong to another program.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use crate::Result;

/// The words after the command's name. Ours may stand anywhere before a `--`.
pub(crate) struct Arguments(Vec<OsString>);

impl Arguments {
    pub(crate) fn new(words: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self(words.into_iter().map(Into::into).collect())
    }

    /// Removes a flag, and says whether it was there.
    pub(crate) fn take_flag(&mut self, name: &str) -> bool {
        self.find(|word| word == name.as_bytes()).map(|at| self.0.remove(at)).is_some()
    }

    /// Removes every `NAME VALUE` and `NAME=VALUE`, and returns the last value.
    pub(crate) fn take_value(&mut self, name: &str) -> Result<Option<OsString>> {
        let joined = format!("{name}=");
        let mut last = None;
        while let Some(at) = self.find(|w| w == name.as_bytes() || w.starts_with(joined.as_bytes()))
        {
            let word = self.0.remove(at);
            let value = match word.as_bytes().strip_prefix(joined.as_bytes()) {
                Some(value) => OsStr::from_bytes(value).to_owned(),
                None if at < self.0.len() => self.0.remove(at),
                None => OsString::new(),
            };
            if value.is_empty() || value.as_bytes().starts_with(b"-") {
                return Err(format!("{name} needs a value").into());
            }
            last = Some(value);
        }
        Ok(last)
    }

    /// The words that no one has taken.
    pub(crate) fn rest(&self) -> &[OsString] {
        &self.0
    }

    /// The same for a test binary, to which cargo's customary `--` would turn flags into filters.
    pub(crate) fn for_tests(&self) -> impl Iterator<Item = &OsString> {
        self.0.iter().filter(|word| *word != "--")
    }

    fn find(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<usize> {
        self.0.iter().take_while(|word| *word != "--").position(|word| wanted(word.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_option_is_found_among_the_tools_own() {
        for words in
            [&["tiers", "--bundle", "b", "--quick"][..], &["tiers", "--quick", "--bundle=b"]]
        {
            let mut arguments = Arguments::new(words);
            assert_eq!(arguments.take_value("--bundle").unwrap().unwrap(), "b");
            assert_eq!(arguments.rest(), ["tiers", "--quick"]);
        }
    }

    #[test]
    fn words_after_a_double_dash_are_left_alone() {
        let mut arguments = Arguments::new(["--", "--bundle", "b"]);
        assert_eq!(arguments.take_value("--bundle").unwrap(), None);
    }

    #[test]
    fn an_option_without_its_value_is_refused() {
        for words in [&["--bundle"][..], &["--bundle="], &["--bundle", "--quick"]] {
            assert!(Arguments::new(words).take_value("--bundle").is_err(), "{words:?}");
        }
    }
}
