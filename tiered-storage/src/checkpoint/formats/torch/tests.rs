//! Pickles alone, which an archive's checksum would shield from changes.

use device_backend::testing::fuzz;
use rawzip::ZipArchive;

use super::{
    super::tests::{MODULE, ZIP, assert_lies_within},
    Problem,
    pickle::Pickle,
    walk::walk,
};

fn pickle_of(file: &[u8]) -> Vec<u8> {
    let archive = ZipArchive::from_slice(file).unwrap();
    let first = archive.entries().next_entry().unwrap().unwrap().wayfinder();
    archive.get_entry(first).unwrap().data().into()
}

fn names(bytes: &[u8]) -> Result<Vec<String>, Problem> {
    let found = walk(&Pickle::parse(bytes)?)?;
    found.tensors.iter().for_each(|(tensor, storage)| assert_lies_within(tensor, storage.len));
    Ok(found.tensors.into_iter().map(|(tensor, _)| tensor.name).collect())
}

#[track_caller]
fn assert_over_limit(bytes: &[u8], word: &str) {
    match names(bytes) {
        Err(Problem::OverLimit { what, .. }) if what.contains(word) => {}
        other => panic!("{other:?}"),
    }
}

/// Four floats, of which the tensor takes what `view` says: its offset, its shape and its strides.
fn tensor(view: &[u8]) -> Vec<u8> {
    let start = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04tQ";
    [start, view, b"\x89}tR"].concat()
}

const WHOLE: &[u8] = b"K\0K\x04\x85K\x01\x85";

#[test]
fn a_mutated_pickle_is_refused_or_has_its_tensors_inside_their_storages() {
    let samples = [pickle_of(ZIP), pickle_of(MODULE), [tensor(WHOLE), b".".into()].concat()];
    fuzz::bytes(&samples, |bytes| names(bytes).is_ok());
}

#[test]
fn a_view_may_not_leave_its_storage() {
    let read = |view| names(&[tensor(view), b".".into()].concat());
    assert_eq!(read(WHOLE).unwrap(), [""]);
    for view in [b"K\x01K\x04\x85K\x01\x85", b"K\0K\x05\x85K\x01\x85", b"K\0K\x03\x85K\x02\x85"] {
        assert!(matches!(read(view), Err(Problem::OutOfRange { .. })));
    }
    let huge = read(b"K\0K\x05\x85\x8a\x08\0\0\0\0\0\0\0\x40\x85");
    assert!(matches!(huge, Err(Problem::ShapeOverflow { .. })));
    let backwards = read(b"K\x03K\x04\x85J\xff\xff\xff\xff\x85");
    assert!(matches!(backwards, Err(Problem::BadTorch { .. })));
}

#[test]
fn references_that_multiply_end_at_the_limit() {
    // Each level is a pair of the level below, through the memo.
    let doubling = b"q\0h\0\x86".repeat(100);
    for leaf in [b"N".into(), b"K\x01".into(), tensor(WHOLE)] {
        assert_over_limit(&[&leaf, &doubling[..], b"."].concat(), "references");
    }
    let text = [&b"X\0\0\x01\0"[..], &[b'a'; 1 << 16], b"q\0"].concat();
    assert_over_limit(&[b"(", &text[..], &b"h\0".repeat(1000), b"l."].concat(), "references");
    assert_over_limit(
        &[b"(", &text[..], b"N", &b"h\0N".repeat(1000), b"d."].concat(),
        "references",
    );
}

#[test]
fn settings_that_many_objects_share_are_walked_once() {
    let shared = [b"N", &b"q\0h\0\x86".repeat(100)[..]].concat();
    let object = [b"cmine\nModel\n)\x81(U\x01a", &shared[..], b"U\x01w", &tensor(WHOLE), b"db."];
    assert_eq!(names(&object.concat()).unwrap(), ["w"]);
}

#[test]
fn deep_nesting_ends_at_the_limit_and_overflows_no_stack() {
    assert_over_limit(&[b"N", &[0x85; 100_000][..], b"."].concat(), "nesting");
    let objects = [&b"Nq\0".repeat(10_001)[..], &[b'R'; 10_000], b"."].concat();
    assert_over_limit(&objects, "nesting");
}

#[test]
#[ignore = "slow: ten million instructions take seconds in a debug build"]
fn an_endless_pickle_ends_at_the_limit() {
    assert_over_limit(&b"N0".repeat(5_000_001), "instructions");
}

#[test]
fn an_ordered_dict_of_python_2_has_its_keys() {
    let pickle = [b"ccollections\nOrderedDict\n](](U\x01w", &tensor(WHOLE)[..], b"ee\x85R."];
    assert_eq!(names(&pickle.concat()).unwrap(), ["w"]);
}
