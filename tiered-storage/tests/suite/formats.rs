//! GGUF and PyTorch files. `written/write.py` made them, and the Python tests hold many more
//! against the libraries themselves.

use std::fs;

use tiered_storage::{
    Checkpoint, CheckpointProblem as Problem, DType, Error, MetadataValue as Value, Sleep,
};

use crate::{
    checkpoint::Folder,
    fixture::{Fixture, MIB, Outcome, TIERS},
};

const GGUF: &[u8] = include_bytes!("../written/model.gguf");
const ZIP: &[u8] = include_bytes!("../written/zip.pt");
const LEGACY: &[u8] = include_bytes!("../written/legacy.pt");

/// The suffix is the wrong one on purpose.
fn open(it: &Fixture, bytes: &[u8]) -> Checkpoint {
    let path = it.dir.path().join(format!("{}.safetensors", bytes.len()));
    fs::write(&path, bytes).unwrap();
    it.store.open_checkpoint(path).unwrap()
}

fn shorts(values: impl IntoIterator<Item = i16>) -> Vec<u8> {
    values.into_iter().flat_map(i16::to_le_bytes).collect()
}

#[test]
fn gguf_gives_blocks_as_bytes_and_metadata_in_its_types() {
    let it = Fixture::new(MIB, MIB);
    let model = open(&it, GGUF);
    let (blocks, norm) = (&model["blocks"], &model["norm"]);
    assert_eq!((blocks.dtype(), blocks.shape()), (DType::U8, &[2, 36][..]));
    let block = blocks.block_type().unwrap();
    assert_eq!((block.name(), block.values(), block.bytes()), ("Q4_0", 32, 18));
    assert_eq!(blocks.value_shape(), [2, 64]);
    assert_eq!(it.contents(blocks.buffer()), Vec::from_iter(0..72));
    assert_eq!((norm.dtype(), norm.block_type(), norm.value_shape()), (DType::F32, None, vec![2]));

    let typed = model.typed_metadata();
    assert_eq!(typed["llama.block_count"], Value::U32(2));
    assert_eq!(typed["llama.block_count"].as_integer(), Some(2usize));
    assert_eq!(typed["tokenizer.ggml.tokens"].as_array().unwrap()[1].as_str(), Some("bc"));
    assert_eq!(typed["nested"].as_array().unwrap()[0], Value::Array(vec![Value::F32(1.5)]));
    let texts = Vec::from_iter(model.metadata().iter().map(|(key, text)| format!("{key}={text}")));
    assert_eq!(texts, ["general.architecture=llama", "llama.block_count=2"]);
}

#[test]
fn gguf_header_that_claims_too_much_is_refused_unread() {
    let header = |keys: u64, rest: &[u8]| {
        [b"GGUF\x03\0\0\0", &[0; 8], &keys.to_le_bytes()[..], rest].concat()
    };
    let key = |value: &[u8]| header(1, &[b"\x01\0\0\0\0\0\0\0k", value].concat());
    let array = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let folder = Folder::new();
    for (bytes, word) in [
        (header(u64::MAX, &[]), "keys"),
        (header(1, &(1u64 << 40).to_le_bytes()), "bytes of header"),
        (key(&[b"\x09\0\0\0", &array(0, 1 << 30)[..]].concat()), "items of arrays"),
        (key(&[b"\x09\0\0\0", &array(9, 1).repeat(10_000)[..]].concat()), "levels"),
    ] {
        let problem = folder.write("m.gguf", bytes).problem("m.gguf", "m.gguf");
        assert!(
            matches!(problem, Problem::OverLimit { what, .. } if what.contains(word)),
            "{problem}"
        );
    }
}

#[test]
fn damaged_gguf_header_names_the_cause() {
    let after = |text: &str| {
        GGUF.windows(text.len()).position(|it| it == text.as_bytes()).unwrap() + text.len()
    };
    let folder = Folder::new();
    for (at, byte, words) in [
        (4, 1, "version 1"),
        (after("nested"), 13, "\"nested\" has the unknown type 13"),
        (after("blocks"), 65, "64 dimensions"),
        (after("blocks") + 4, 65, "whole Q4_0 blocks"),
        (after("blocks") + 19, 0x7f, "overflows"),
        (after("blocks") + 20, 99, "\"blocks\" has the unknown GGUF type 99"),
        (after("norm") + 16, 64, "\"blocks\" and \"norm\" overlap"),
        (after("norm") + 23, 0xff, "truncated"),
        (after("norm") - 1, 0xff, "isn't UTF-8"),
    ] {
        let mut bytes = GGUF.to_vec();
        bytes[at] = byte;
        let problem = folder.write("m.gguf", bytes).problem("", "m.gguf").to_string();
        assert!(problem.contains(words), "{problem}");
    }
}

#[test]
fn pytorch_views_have_their_strides_and_ties_share_a_buffer() {
    let it = Fixture::new(MIB, MIB);
    for file in [ZIP, LEGACY] {
        let whole = open(&it, file);
        assert_eq!(whole.state_dict_prefix(), "state_dict.");
        assert_eq!(whole.metadata()["epoch"], "7");
        assert_eq!(whole.typed_metadata()["betas"].as_array().unwrap()[1].as_float(), Some(0.25));
        let model = whole.state_dict();
        assert_eq!((model.len(), model.total_bytes()), (6, 48 + 48 + 34 + 4 + 8));
        assert_eq!(model["base"].buffer().id(), whole["state_dict.tied"].buffer().id());
        assert!(model["base"].is_contiguous() && !model["transposed"].is_contiguous());
        assert_eq!((model["base"].strides(), model["columns"].strides()), (vec![6, 1], vec![6, 2]));
        assert_eq!(it.contents(model["columns"].buffer()), shorts(7..24));
    }
}

#[test]
fn a_model_with_ties_wakes_is_leased_and_sleeps_as_a_whole() -> Outcome {
    let it = Fixture::with(0, MIB, |builder| builder.stable_budget(4 << 20));
    let path = it.dir.path().join("model.pt");
    fs::write(&path, ZIP)?;
    let model = it.store.open_checkpoint_with(path).stable().open()?;
    let _plan = it.store.schedule(model.buffers())?;
    it.store.wake(model.buffers()).wait()?;
    drop(it.store.acquire(model.buffers(), &it.stream).wait()?);
    it.store.sleep(model.buffers(), Sleep::File).wait()?;
    assert_eq!(it.contents(model["state_dict.tied"].buffer()), shorts(0..24));
    Ok(())
}

#[test]
fn a_save_puts_strided_tensors_in_row_major_order_from_every_tier() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (model, path) = (open(&it, ZIP).state_dict(), it.dir.path().join("saved"));
    for tier in TIERS.into_iter().rev() {
        let mut save = it.store.save(&path);
        for tensor in model.tensors() {
            tensor.buffer().move_to(tier).wait()?;
            save = save.tensor(tensor.name(), tensor.dtype(), tensor.shape(), tensor.buffer());
        }
        save.write().wait()?;
        let saved = it.store.open_checkpoint(&path)?;
        let transposed = (0..6).flat_map(|column| (0..4).map(move |row| row * 6 + column));
        for (name, bytes) in [
            ("base", shorts(0..24)),
            ("tied", shorts(0..24)),
            ("transposed", shorts(transposed)),
            ("columns", shorts((7..24).step_by(2))),
            ("expanded", shorts([18, 19].repeat(3))),
        ] {
            assert_eq!(it.contents(saved[name].buffer()), bytes, "{name} from {tier:?}");
        }
    }
    // A slice keeps its tensor's order, and a view of the same bytes has its own.
    let slice = model["transposed"].slice(0, 1..3)?;
    let view = slice.buffer().as_tensor(DType::I16, &[2, 4])?;
    let save = it.store.save(&path).tensor("slice", DType::I16, [2, 4], slice.buffer());
    save.tensor("view", DType::I16, [2, 4], view.buffer()).write().wait()?;
    let saved = it.store.open_checkpoint(&path)?;
    assert_eq!(it.contents(saved["slice"].buffer()), shorts([1, 7, 13, 19, 2, 8, 14, 20]));
    assert_eq!(it.contents(saved["view"].buffer()), shorts([1, 2, 7, 8, 13, 14, 19, 20]));

    let span = it.store.save(&path).tensor("span", DType::I16, [17], model["columns"].buffer());
    assert!(matches!(span.write().wait(), Err(Error::Invalid(why)) if why.contains("18 bytes")));
    Ok(())
}

#[test]
fn a_tensor_that_is_expanded_to_exabytes_is_sliced_without_overflow() -> Outcome {
    // One integer, repeated 2^59 times.
    let mut file = LEGACY[..LEGACY.windows(3).position(|it| it == b"uu.").unwrap() + 3].to_vec();
    file.extend(
        b"}U\x01wctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nLongStorage\nU\x010",
    );
    file.extend(b"U\x03cpuK\x01tQK\0\x8a\x08\0\0\0\0\0\0\0\x08\x85K\0\x85tRs.]U\x010a.");
    file.extend([1, 7].map(u64::to_le_bytes).concat());
    let it = Fixture::new(MIB, MIB);
    let (model, len) = (open(&it, &file), 1 << 59);
    assert_eq!(it.contents(model["w"].slice(0, len - 1..len)?.buffer()), 7u64.to_le_bytes());
    assert!(matches!(model["w"].slice(0, 0..len), Err(Error::Invalid(_))));
    Ok(())
}

#[test]
fn a_strided_tensor_that_spans_segments_of_a_save_is_whole() -> Outcome {
    // Each of 64 integers is repeated 66 Ki times, which makes 33 MiB.
    let mut file = LEGACY[..LEGACY.windows(3).position(|it| it == b"uu.").unwrap() + 3].to_vec();
    file.extend(
        b"}U\x01wctorch._utils\n_rebuild_tensor\n((U\x07storagectorch\nLongStorage\nU\x010",
    );
    file.extend(b"U\x03cpuK\x40tQK\0K\x40J\0\x08\x01\0\x86K\x01K\0\x86tRs.]U\x010a.");
    file.extend([64].into_iter().chain(0..64).flat_map(u64::to_le_bytes));
    let it = Fixture::new(MIB, MIB);
    let (model, path) = (open(&it, &file), it.dir.path().join("saved"));
    let save =
        it.store.save(&path).tensor("w", DType::I64, model["w"].shape(), model["w"].buffer());
    save.write().wait()?;
    let (bytes, start) = (fs::read(&path)?, it.store.open_checkpoint(&path)?["w"].offset());
    let expected = Vec::from_iter((0..64u64).map(|row| row.to_le_bytes().repeat(66 << 10)));
    assert!(bytes[start.try_into()?..] == expected.concat());
    Ok(())
}
