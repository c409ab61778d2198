//! The checksums of saved files.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use device_backend::testing::pattern;
use safetensors::{SafeTensors, tensor::TensorView};
use tiered_storage::{Checkpoint, DType, Error, Result, Tier};

use crate::{
    bad_disks::{assert_every_route_fails, every_engine},
    fixture::{Fixture, MIB, Outcome},
};

const KEY: &str = "memlane.checksums";
/// All but the first start inside a block, and `w` has one checksum more than it has MiB.
const TENSORS: [(&str, usize); 4] = [("a", 4001), ("w", 2 * MIB - 7), ("none", 0), ("z", 9)];

fn save(it: &Fixture) -> Result<PathBuf> {
    let path = it.dir.path().join("model");
    let save = TENSORS.iter().fold(it.store.save(&path), |save, &(name, len)| {
        save.tensor(name, DType::U8, [len], &it.filled(len, len as u64))
    });
    save.write().wait().map(|()| path)
}

fn save_again(it: &Fixture, model: &Checkpoint, first: usize) -> Result<PathBuf> {
    let path = it.dir.path().join("again");
    let save = it.store.save(&path).tensor("first", DType::U8, [first], &it.filled(first, 1));
    let save = model.tensors().iter().fold(save, |save, tensor| {
        save.tensor(tensor.name(), tensor.dtype(), tensor.shape(), tensor.buffer())
    });
    save.metadata(KEY, "v1:stale").metadata("step", "7").write().wait().map(|()| path)
}

#[test]
fn a_flipped_bit_fails_every_route_and_spares_other_tensors() -> Outcome {
    let direct = Fixture::with(16 * MIB, 16 * MIB, |it| it.device_direct(true));
    let (len, whole) = (TENSORS[1].1, pattern(TENSORS[1].1, TENSORS[1].1 as u64));
    for (it, at) in every_engine().chain([direct]).zip([0, MIB - 4001, len - 1, MIB]) {
        let path = save(&it)?;
        let offset = it.store.open_checkpoint(&path)?["w"].offset() + at as u64;
        File::options().write(true).open(&path)?.write_all_at(&[whole[at] ^ 1], offset)?;
        let model = it.store.open_checkpoint(&path)?;
        assert_every_route_fails(&it, model["w"].buffer(), |error| {
            matches!(error, Error::Corrupt { path: named, offset: start, .. }
                if *named == path && (*start..start + MIB as u64).contains(&offset))
        });
        it.assert_holds(model["a"].buffer(), 4001);
        it.assert_holds(model["z"].buffer(), 9);
    }
    Ok(())
}

#[test]
fn a_changed_header_is_corrupt_and_the_error_says_what_to_do() -> Outcome {
    let it = Fixture::new(8 * MIB, 0);
    let path = save(&it)?;
    let at = fs::read(&path)?.windows(2).position(|it| it == b"U8").unwrap();
    File::options().write(true).open(&path)?.write_all_at(b"I", at as u64)?;
    let error = it.store.open_checkpoint(&path).unwrap_err();
    assert!(matches!(error, Error::Corrupt { .. }) && error.to_string().contains(KEY), "{error}");
    Ok(())
}

#[test]
fn a_second_save_has_the_documented_checksums_and_only_the_users_metadata() -> Outcome {
    let it = Fixture::new(40 * MIB, 4 * MIB);
    let model = it.store.open_checkpoint(save(&it)?)?;
    assert_eq!(model.metadata(), &BTreeMap::new());
    // The end of the writer's first segment falls inside `w`, between two of its checksums.
    let path = save_again(&it, &model, 31 * MIB - 12_345)?;
    let again = it.store.open_checkpoint(&path)?;
    assert_eq!(again.metadata(), &BTreeMap::from([("step".into(), "7".into())]));

    let (file, mut sums) = (fs::read(&path)?, String::new());
    for tensor in again.tensors() {
        let mut start = usize::try_from(tensor.offset())?;
        let end = start + tensor.buffer().len();
        while start < end {
            let cut = end.min(start / 4096 * 4096 + MIB);
            sums += &format!("{:08x}", crc32fast::hash(&file[start..cut]));
            start = cut;
        }
    }
    let (len, header) = SafeTensors::read_metadata(&file)?;
    let own = crc32fast::hash(&file[8 + 49..8 + len]);
    assert_eq!(header.metadata().as_ref().unwrap()[KEY], format!("v1:{own:08x}:{sums}"));
    for (name, len) in TENSORS {
        assert!(*again[name].buffer().read_host()? == pattern(len, len as u64));
        again[name].buffer().move_to(Tier::File).wait()?;
        it.assert_holds(again[name].buffer(), len as u64);
    }
    Ok(())
}

#[test]
fn a_file_that_another_tool_wrote_with_our_metadata_gives_its_own_bytes() -> Outcome {
    let it = Fixture::new(8 * MIB, 0);
    let path = save(&it)?;
    let file = fs::read(&path)?;
    let metadata = SafeTensors::read_metadata(&file)?.1.metadata().clone();
    assert_eq!(metadata.as_ref().unwrap()["format"], "pt");
    let data = TENSORS.map(|(name, len)| (name, pattern(len, 5)));
    let views = data.iter().map(|(name, bytes)| {
        (name, TensorView::new(safetensors::Dtype::U8, vec![bytes.len()], bytes).unwrap())
    });
    fs::write(&path, safetensors::serialize(views, metadata)?)?;
    let model = it.store.open_checkpoint(&path)?;
    model.buffers().for_each(|buffer| it.assert_holds(buffer, 5));
    assert!(!model.metadata().contains_key(KEY));
    Ok(())
}

#[test]
fn files_of_every_version_open_whole() -> Outcome {
    let it = Fixture::new(MIB, 0);
    let path = it.dir.path().join("model");
    for (file, is_checked) in [
        (&include_bytes!("../saved/unchecked.safetensors")[..], false),
        (include_bytes!("../saved/v1.safetensors"), true),
    ] {
        fs::write(&path, file)?;
        let model = it.store.open_checkpoint(&path)?;
        let found: Vec<_> = (model.tensors().iter())
            .map(|one| (one.name(), one.dtype(), one.shape(), it.contents(one.buffer())))
            .collect();
        let expected = [
            ("pair", DType::I16, &[1, 2][..], vec![1, 0, 2, 0]),
            ("text", DType::U8, &[5], b"hello".to_vec()),
            ("empty", DType::U8, &[0], vec![]),
        ];
        assert_eq!(found, expected);
        assert_eq!(model.metadata(), &BTreeMap::from([("note".into(), "kept".into())]));

        fs::write(&path, [&file[..file.len() - 1], b"!"].concat())?;
        let read = it.store.open_checkpoint(&path)?["text"].buffer().read(&it.stream).map(drop);
        assert_eq!(matches!(read, Err(Error::Corrupt { .. })), is_checked);
    }
    Ok(())
}
