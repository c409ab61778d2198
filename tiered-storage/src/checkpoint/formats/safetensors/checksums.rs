//! The checksums in the metadata of a file that we saved. `docs/checkpoints.md` describes the format.

use std::{collections::BTreeMap, path::Path};

use super::{Problem, TensorHeader};
use crate::{Error, Result, file};

pub(in crate::checkpoint) const KEY: &str = "memlane.checksums";
const VERSION: &str = "v1:";
/// How a header of ours starts. The CRC of the rest of it comes next, then a colon.
const START: &str = r#"{"__metadata__":{"memlane.checksums":"v1:"#;
/// Ends the value if the key `format` is ours and not the user's.
const OWN_FORMAT: &str = ":format";
/// The hexadecimal digits of a checksum.
pub(in crate::checkpoint) const DIGITS: usize = 8;

/// The data starts at a multiple of this, where direct reads like it.
const DATA_ALIGNMENT: usize = 4096;
/// The fewest spaces that end a header of ours. Other writers pad to a multiple of 8 bytes.
const PADDING: &[u8] = &[b' '; 16];
/// The length that precedes the header.
const PREFIX: usize = 8;

/// The metadata to write: our key, with room for `count` checksums, and then the user's.
pub(in crate::checkpoint) fn blank(
    users: &BTreeMap<String, String>,
    count: usize,
) -> Vec<(&str, String)> {
    // A value of our key that the user copied from another file is of no use in this one.
    let users = users.iter().filter(|(key, _)| *key != KEY);
    let mut entries: Vec<_> = users.map(|(key, value)| (&**key, value.clone())).collect();
    let mut value = format!("{VERSION}{}:{}", "0".repeat(DIGITS), "0".repeat(count * DIGITS));
    // `accelerate` and `transformers` 4 take a file with no metadata, but none that lacks this key.
    if entries.is_empty() {
        value += OWN_FORMAT;
        entries.push(("format", "pt".into()));
    }
    entries.insert(0, (KEY, value));
    entries
}

/// Pads everything before the data.
pub(in crate::checkpoint) fn pad(head: &mut Vec<u8>) {
    head.resize((head.len() + PADDING.len()).next_multiple_of(DATA_ALIGNMENT), b' ');
}

/// Fills in what [`blank`] left open.
pub(in crate::checkpoint) fn fill(head: &mut [u8], sums: &[u32]) {
    let (own, rest) = head[PREFIX + START.len()..].split_at_mut(DIGITS);
    for (digits, sum) in rest[1..].chunks_exact_mut(DIGITS).zip(sums) {
        digits.copy_from_slice(format!("{sum:08x}").as_bytes());
    }
    own.copy_from_slice(format!("{:08x}", crc32fast::hash(rest)).as_bytes());
}

/// Checks a header, and says whether it is one that we wrote.
///
/// A tool that copies our key into a file of its own lays the header out in its own way. The
/// checksums then say nothing about the data, which the tool may have changed.
pub(in crate::checkpoint) fn verify_header(json: &[u8], path: &Path) -> Result<bool> {
    let is_padded = (PREFIX + json.len()).is_multiple_of(DATA_ALIGNMENT) && json.ends_with(PADDING);
    let Some(value) = json.strip_prefix(START.as_bytes()).filter(|_| is_padded) else {
        return Ok(false);
    };
    let (own, rest) = value.split_at(DIGITS);
    let (expected, found) = (parse(own).unwrap_or(0), crc32fast::hash(rest));
    if expected != found {
        return Err(Error::corrupt_save(path, PREFIX as u64, expected, found));
    }
    Ok(true)
}

/// Takes what is ours out of `metadata`. If the header is ours, returns each tensor's checksums.
pub(in crate::checkpoint) fn take(
    metadata: &mut BTreeMap<String, String>,
    tensors: &[TensorHeader],
    is_ours: bool,
) -> Result<Option<Vec<Vec<u32>>>, Problem> {
    let Some(value) = metadata.remove(KEY).filter(|_| is_ours) else { return Ok(None) };
    if value.ends_with(OWN_FORMAT) {
        metadata.remove("format");
    }
    let mut sums = value.split(':').nth(2).unwrap_or_default().as_bytes().chunks(DIGITS).map(parse);
    let of_tensor = |tensor: &TensorHeader| {
        file::pieces(tensor.offset, tensor.len).map(|_| sums.next()?).collect::<Option<_>>()
    };
    match tensors.iter().map(of_tensor).collect() {
        Some(all) if sums.next().is_none() => Ok(Some(all)),
        _ => Err(Problem::BadHeader { reason: format!("`{KEY}` doesn't fit its tensors") }),
    }
}

fn parse(digits: &[u8]) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
