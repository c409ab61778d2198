//! Directories of other releases.

use std::fs;

use tiered_storage::{Cache, Device, Error};

use super::{builder, directory_of, files};
use crate::fixture::Outcome;

/// bf16 values with few exponents, which are coded.
fn coded() -> Vec<u8> {
    (0..20_000u32)
        .flat_map(|n| [(n * 7 % 251).to_le_bytes()[0], 0x3e + u8::from(n % 3 == 0)])
        .collect()
}

/// `tests/cached/v1` stays as it is, for every later release to open.
#[test]
fn a_directory_of_format_1_opens_whole() -> Outcome {
    let dir = directory_of([
        ("index", &include_bytes!("../../cached/v1/index")[..]),
        ("pages", include_bytes!("../../cached/v1/pages")),
        ("settings.json", include_bytes!("../../cached/v1/settings.json")),
    ]);
    let cache = Cache::builder(&Device::host(), dir.path()).open()?;
    let (plain, model) = (cache.get("plain")?.unwrap(), cache.in_namespace("model")?);
    assert_eq!((&plain.bytes[..], &plain.label[..]), (&b"some bytes"[..], &b"a label"[..]));
    assert_eq!(model.get("coded")?.unwrap().bytes, coded());
    assert!(model.get("empty")?.unwrap().bytes.is_empty());
    let contents = cache.contents()?;
    assert!(contents.disk_budget == 1 << 20 && contents.namespaces[1].stored_bytes < 32_000);
    model.insert("new", &coded())?;
    model.flush().wait()?;
    let verified = cache.verify()?;
    assert_eq!((verified.pages, verified.damaged), (4, 0));
    Ok(())
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() -> Outcome {
    let dir = tempfile::tempdir()?;
    fs::create_dir(dir.path().join("v2"))?;
    fs::write(dir.path().join("v2/settings.json"), "")?;
    let error = builder(dir.path(), 1).open().unwrap_err();
    assert!(matches!(error, Error::CacheFormat { version: 2, .. }), "{error}");
    assert_eq!(files(dir.path()).len(), 1);
    Ok(())
}
