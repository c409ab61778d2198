//! Mutated headers and indexes, in real files.

use std::{fs, path::Path};

use device_backend::testing::fuzz;
use safetensors::SafeTensors;

use super::{
    super::{Shard, tests::overwrite},
    dtypes,
};
use crate::{
    CheckpointProblem, Error, Result,
    checkpoint::{index, shards::read_shards},
};

const HEADERS: [&str; 3] = [
    r#"{"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"b":{"dtype":"U8","shape":[],"data_offsets":[24,25]}}"#,
    r#"{"__metadata__":{"format":"pt"},"c":{"dtype":"F4","shape":[4],"data_offsets":[0,2]}}  "#,
    r#"{"d":{"dtype":"BF16","shape":[7,0,9],"data_offsets":[0,0]},"\u00e9":{"dtype":"I64","shape":[1],"data_offsets":[0,8]}}"#,
];

/// Gives the header its length and the data that it claims, so that mutations get past both checks.
fn file_of(header: &[u8]) -> Vec<u8> {
    let entries: serde_json::Map<_, _> = serde_json::from_slice(header).unwrap_or_default();
    let ends = entries.values().filter_map(|entry| entry["data_offsets"][1].as_u64());
    let data = vec![0; ends.max().unwrap_or(0).min(1 << 16).try_into().unwrap()];
    [&(header.len() as u64).to_le_bytes(), header, &data].concat()
}

/// Holds our reader against the format's own, and says whether the file was taken.
fn agrees_with_safetensors(path: &Path, bytes: &[u8]) -> bool {
    overwrite(path, bytes);
    let shard = match Shard::read(path) {
        Err(Error::Checkpoint { problem: CheckpointProblem::DuplicateName { .. }, .. }) => {
            return false;
        }
        Err(error @ Error::Checkpoint { .. }) => {
            assert!(SafeTensors::deserialize(bytes).is_err(), "{error}");
            return false;
        }
        other => other.unwrap(),
    };
    let theirs = SafeTensors::deserialize(bytes).unwrap();
    assert_eq!(shard.contents.tensors.len(), theirs.len());
    for tensor in shard.contents.tensors {
        let view = theirs.tensor(&tensor.name).unwrap();
        assert_eq!(
            (Some(tensor.dtype), &*tensor.shape),
            (dtypes::named(&view.dtype().to_string()), view.shape())
        );
        let data = &bytes[tensor.offset.try_into().unwrap()..][..tensor.len];
        assert_eq!(data.as_ptr_range(), view.data().as_ptr_range());
    }
    true
}

#[test]
fn a_mutated_header_is_read_as_safetensors_reads_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz::text(&HEADERS, |header| {
        agrees_with_safetensors(file.path(), &file_of(header.as_bytes()))
    });
}

#[test]
fn a_mutated_file_is_read_as_safetensors_reads_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let samples = HEADERS.map(|header| file_of(header.as_bytes()));
    fuzz::bytes(&samples, |bytes| agrees_with_safetensors(file.path(), bytes));
}

#[test]
fn a_mutated_index_is_refused_or_finds_its_tensors_inside_the_folder() -> Result<(), std::io::Error>
{
    let dir = tempfile::tempdir()?;
    fs::create_dir(dir.path().join("sub"))?;
    for (name, header) in ["m-1.safetensors", "m-2.safetensors", "sub/x"].into_iter().zip(HEADERS) {
        fs::write(dir.path().join(name), file_of(header.as_bytes()))?;
    }
    let samples = [
        r#"{"metadata":{"total_size":27},"weight_map":{"a":"m-1.safetensors","c":"m-2.safetensors"}}"#,
        "\u{feff}{\"weight_map\":{\"b\":\"./m-1.safetensors\",\"d\":\"sub/x\"}}",
    ];
    let path = dir.path().join("m.safetensors.index.json");
    fuzz::text(&samples, |text| {
        overwrite(&path, text.as_bytes());
        let Ok(listed) = index::read(&path) else { return false };
        for shard in listed.keys() {
            assert!(shard.strip_prefix(&dir).unwrap().iter().all(|part| part != ".."));
        }
        let Ok(shards) = read_shards(&path, None) else { return false };
        assert_eq!(shards.len(), listed.len());
        for shard in shards {
            let has =
                |name: &String| shard.contents.tensors.iter().any(|tensor| tensor.name == *name);
            assert!(listed[&shard.path].iter().all(has));
        }
        true
    });
    Ok(())
}

#[test]
fn metadata_that_comes_twice_is_refused_as_safetensors_refuses_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let bytes = file_of(br#"{"__metadata__":{"a":"b"},"__metadata__":null}"#);
    assert!(!agrees_with_safetensors(file.path(), &bytes));
}
