//! The format before PyTorch 1.6, in which many models on the hub still are. It has five pickles: a
//! magic number, a version, the machine's sizes, the object, and the keys of its storages. Those
//! storages follow, each after its number of elements, and are little-endian on every machine.

use std::collections::HashMap;

use super::{
    super::excerpt,
    Contents, Input, MAX_HEADER, Problem, bad,
    pickle::{Node, Pickle, Value},
    place,
    tensor::Storage,
    too_long,
    walk::walk,
};
use crate::Result;

/// The instruction that pushes the magic number.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const FIRST_READ: u64 = 256 << 10;

pub(in super::super) fn is_legacy(start: &[u8]) -> bool {
    // From protocol 4 on, the length of a frame comes first.
    matches!(start, [0x80, _, 0x95, _, _, _, _, _, _, _, _, rest @ ..] | [0x80, _, rest @ ..] if rest.starts_with(MAGIC))
}

pub(in super::super) fn read(input: Input<'_>) -> Result<Contents> {
    // Nothing says how long the pickles are, so more is read until they end.
    let mut len = FIRST_READ.min(input.len);
    loop {
        match pickles(&input.read(0, len)?) {
            Ok((object, keys, end)) => return contents(input, &object, &keys, end),
            Err(Problem::Truncated { needed, .. }) if needed > MAX_HEADER => {
                return Err(too_long("bytes of pickle").at(input.path));
            }
            Err(Problem::Truncated { needed, .. }) => {
                input.check_reaches(needed)?;
                len = needed.max(len * 8).min(input.len).min(MAX_HEADER);
            }
            Err(problem) => return Err(problem.at(input.path)),
        }
    }
}

/// The object, the keys, and where the storages start.
fn pickles(bytes: &[u8]) -> Result<(Pickle<'_>, Pickle<'_>, u64), Problem> {
    let mut at = 0;
    let mut next = || match Pickle::parse(&bytes[at..]) {
        Err(Problem::Truncated { len, needed }) => {
            Err(Problem::Truncated { len, needed: needed.saturating_add(at as u64) })
        }
        parsed => parsed.inspect(|pickle| at += pickle.len),
    };
    let _magic = next()?.root;
    if !matches!(next()?.root, Value::Int(1001)) {
        return Err(bad("it has PyTorch's old magic number, and an unknown version".into()));
    }
    let _sizes = next()?.root;
    Ok((next()?, next()?, at as u64))
}

fn contents(
    input: Input<'_>,
    object: &Pickle<'_>,
    keys: &Pickle<'_>,
    mut at: u64,
) -> Result<Contents> {
    let found = walk(object).map_err(|problem| problem.at(input.path))?;
    let mut storages = HashMap::new();
    for node in &object.nodes {
        if let Node::Persistent(id) = node
            && let Some(storage) = Storage::of(object, *id)
        {
            storages.entry(storage.key).or_insert(storage);
        }
    }
    let mismatch = |key: &[u8]| {
        bad(format!("the storage {:?} isn't as its pickle describes it", excerpt(key)))
            .at(input.path)
    };
    let mut places = HashMap::new();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let key = if let Value::Text(key) = key { key } else { b"" };
        let Storage { dtype, len, .. } = storages.remove(key).ok_or_else(|| mismatch(key))?;
        if input.read(at, 8)? != (len / (dtype.bits() / 8)).to_le_bytes() {
            return Err(mismatch(key));
        }
        places.insert(key, (at + 8, len));
        at = (at + 8).saturating_add(len as u64);
    }
    place(found, input, |storage| match places.get(storage.key) {
        Some(&(start, len)) if len == storage.len => Ok(start),
        _ => Err(mismatch(storage.key)),
    })
}
