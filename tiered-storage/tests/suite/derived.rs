//! Slices and joins of what lies in files.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use device_backend::testing::{
    pattern,
    weights::{Float, normal},
};
use fastrand::Rng;
use rustix::fs::{Advice, fadvise};
use safetensors::{Dtype, slice::TensorIndexer, tensor::TensorView};
use tiered_storage::{
    Buffer, DType, Error, FallbackKind, Result, Tensor, Tier,
    testing::{Io, IoFaults},
};

use crate::{
    bad_disks::{assert_every_route_fails, every_engine},
    fixture::{Fixture, MIB, Outcome, eventually},
};

/// A tensor of 16-bit elements in ordinary memory.
#[derive(Clone)]
struct Plain {
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Plain {
    fn new(shape: &[usize], seed: u64) -> Self {
        Self { shape: shape.into(), bytes: pattern(shape.iter().product::<usize>() * 2, seed) }
    }

    fn view(&self) -> TensorView<'_> {
        TensorView::new(Dtype::U16, self.shape.clone(), &self.bytes).unwrap()
    }

    /// The bytes under one index of the dimensions before `dim`.
    fn row(&self, dim: usize, index: usize) -> &[u8] {
        let len = self.shape[dim..].iter().product::<usize>() * 2;
        &self.bytes[index * len..][..len]
    }

    fn slice(&self, dim: usize, range: &Range<usize>) -> Self {
        let (mut shape, mut bytes) = (self.shape.clone(), Vec::new());
        let inner = shape[dim + 1..].iter().product::<usize>() * 2;
        for index in 0..shape[..dim].iter().product() {
            bytes.extend_from_slice(&self.row(dim, index)[range.start * inner..range.end * inner]);
        }
        shape[dim] = range.len();
        Self { shape, bytes }
    }

    fn concat(dim: usize, parts: &[Self]) -> Self {
        let (mut shape, mut bytes) = (parts[0].shape.clone(), Vec::new());
        for index in 0..shape[..dim].iter().product() {
            parts.iter().for_each(|it| bytes.extend_from_slice(it.row(dim, index)));
        }
        shape[dim] = parts.iter().map(|it| it.shape[dim]).sum();
        Self { shape, bytes }
    }
}

/// Writes the tensor with the safetensors library, or with checksums, and opens it.
fn open(it: &Fixture, name: &str, plain: &Plain, has_checksums: bool) -> Tensor {
    let path = it.dir.path().join(name);
    if has_checksums {
        let buffer = it.store.buffer(plain.bytes.len()).unwrap();
        buffer.write_from(&plain.bytes).unwrap();
        let save = it.store.save(&path).tensor(name, DType::U16, &*plain.shape, &buffer);
        save.write().wait().unwrap();
    } else {
        safetensors::serialize_to_file([(name, plain.view())], None, &path).unwrap();
    }
    it.store.open_checkpoint(path).unwrap()[name].clone()
}

fn drop_from_cache(path: &Path) {
    let file = File::open(path).unwrap();
    file.sync_data().unwrap();
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
}

fn overwrite(path: &Path, offset: u64, byte: u8) {
    File::options().write(true).open(path).unwrap().write_all_at(&[byte], offset).unwrap();
}

fn read(buffer: &Buffer) -> Result<Vec<u8>> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read_into(0, &mut bytes).map(|()| bytes)
}

fn range_in(len: usize, rng: &mut Rng) -> Range<usize> {
    let count = if len == 0 || rng.u8(..30) == 0 { 0 } else { rng.usize(1..=len) };
    let start = rng.usize(..=len - count);
    start..start + count
}

/// Reads a buffer that is on disk by one of the routes, and leaves it there.
fn read_somehow(it: &Fixture, buffer: &Buffer, rng: &mut Rng) -> Result<Vec<u8>> {
    let bytes = match rng.u8(..5) {
        0 => buffer.read_host()?.to_vec(),
        1 => read(buffer)?,
        2 if !buffer.is_empty() => {
            let spans = vec![it.pieces(&vec![0; buffer.len()], buffer.len() / 7 + 1)];
            it.joined(&it.store.scatter([buffer], spans, &it.stream).wait()?[0])
        }
        _ => it.contents(buffer),
    };
    buffer.move_to(Tier::File).wait().map(|()| bytes)
}

fn derive_at_random(it: &Fixture, shape: &[usize], steps: usize, rng: &mut Rng) -> Outcome {
    let start = |seed: u64| {
        let plain = Plain::new(shape, seed);
        let tensor = open(it, &format!("{shape:?}-{seed}"), &plain, seed == 1);
        if rng.bool() {
            drop_from_cache(tensor.path());
        }
        (tensor, plain)
    };
    let mut pool = Vec::from([0, 1].map(start));
    for step in 0..steps {
        let (tensor, plain) = pool[rng.usize(..pool.len())].clone();
        let dim = rng.usize(..shape.len());
        let (tensor, plain) = if rng.bool() || plain.bytes.len() > pool[0].1.bytes.len() {
            let range = range_in(plain.shape[dim], rng);
            (tensor.slice(dim, range.clone())?, plain.slice(dim, &range))
        } else {
            let (mut tensors, mut plains) = (vec![tensor], vec![plain.clone()]);
            for _ in 0..rng.usize(1..3) {
                let (mut tensor, mut other) = pool[rng.usize(..pool.len())].clone();
                if (0..shape.len()).any(|at| other.shape[at] < plain.shape[at]) {
                    continue;
                }
                for (at, &extent) in plain.shape.iter().enumerate() {
                    let start = rng.usize(..=other.shape[at] - extent);
                    let range =
                        if at == dim { range_in(extent, rng) } else { start..start + extent };
                    (tensor, other) = (tensor.slice(at, range.clone())?, other.slice(at, &range));
                }
                tensors.push(tensor);
                plains.push(other);
            }
            (it.store.concat_along(dim, tensors)?, Plain::concat(dim, &plains))
        };
        assert_eq!(tensor.shape(), plain.shape);
        assert!(read_somehow(it, tensor.buffer(), rng)? == plain.bytes, "{step} of {shape:?}");
        let range = range_in(plain.bytes.len(), rng);
        assert!(read(&tensor.buffer().slice(range.clone())?)? == plain.bytes[range]);
        pool.push((tensor, plain));
    }
    Ok(())
}

#[test]
fn random_slices_and_joins_have_the_bytes_of_plain_ones() -> Outcome {
    let direct = Fixture::with(16 * MIB, 16 * MIB, |it| it.device_direct(true));
    for (it, seed) in every_engine().chain([direct]).zip(0..) {
        let mut rng = Rng::with_seed(seed);
        derive_at_random(&it, &[5, 6, 7, 8], 40, &mut rng)?;
        derive_at_random(&it, &[90, 3, 70], 20, &mut rng)?;
        derive_at_random(&it, &[3, 7, 60_001], 10, &mut rng)?;
    }
    Ok(())
}

#[test]
fn slices_are_those_of_the_safetensors_library() -> Outcome {
    let (it, mut rng) = (Fixture::new(MIB, 0), Rng::with_seed(1));
    for round in 0..30 {
        let shape: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.usize(1..12)).collect();
        let plain = Plain::new(&shape, round);
        let mut tensor = open(&it, &format!("w{round}"), &plain, false);
        let mut indexers = Vec::new();
        for (dim, &extent) in shape.iter().enumerate() {
            let start = rng.usize(..extent);
            let range = start..rng.usize(start..extent) + 1;
            tensor = tensor.slice(dim, range.clone())?;
            indexers.push(TensorIndexer::from(range));
        }
        let view = plain.view();
        let theirs = view.sliced_data(&indexers).unwrap();
        assert_eq!(tensor.shape(), theirs.newshape());
        assert_eq!(it.contents(tensor.buffer()), theirs.collect::<Vec<_>>().concat());
    }
    Ok(())
}

/// The elements of a strided tensor of bytes, in row-major order.
fn elements(bytes: &[u8], shape: &[usize], strides: &[usize]) -> Vec<u8> {
    match shape {
        [] => vec![bytes[0]],
        [extent, rest @ ..] => (0..*extent)
            .flat_map(|it| elements(&bytes[it * strides[0]..], rest, &strides[1..]))
            .collect(),
    }
}

#[test]
fn slices_and_joins_of_strided_tensors_have_their_elements_and_no_gaps() -> Outcome {
    let (it, mut rng, plain) = (Fixture::new(0, 0), Rng::with_seed(1), Plain::new(&[50_000], 1));
    let file = open(&it, "w", &plain, false);
    let values = |it: &Tensor| elements(&read(it.buffer()).unwrap(), it.shape(), &it.strides());
    for _ in 0..150 {
        let (mut dims, mut span) = (Vec::new(), 1);
        for _ in 0..rng.usize(1..5) {
            let (extent, stride) = (rng.usize(1..6), span + rng.usize(..3) * rng.usize(..2));
            dims.insert(rng.usize(..=dims.len()), (extent, stride));
            span += (extent - 1) * stride;
        }
        let (shape, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
        let buffer = file.buffer().slice(0..span)?;
        let whole = buffer.as_tensor_with(DType::U8, &shape, Some(&strides), None)?;
        let dim = rng.usize(..shape.len());
        let cut = rng.usize(..shape[dim]);
        let parts = [whole.slice(dim, 0..cut)?, whole.slice(dim, cut..shape[dim])?];
        let wanted = elements(&plain.bytes[cut * strides[dim]..], parts[1].shape(), &strides);
        assert_eq!((parts[1].buffer().len(), values(&parts[1])), (wanted.len(), wanted));
        let joined = it.store.concat_along(dim, [&parts[0], &parts[1], &whole])?;
        for half in [0..shape[dim], shape[dim]..2 * shape[dim]] {
            assert_eq!(values(&joined.slice(dim, half)?), values(&whole), "{shape:?} {strides:?}");
        }
    }
    let expanded =
        file.buffer().slice(0..3)?.as_tensor_with(DType::U8, &[4, 3], Some(&[0, 1]), None)?;
    assert_refused(expanded.slice(1, 0..2), "overlap");
    assert_refused(
        file.buffer().as_tensor_with(DType::U8, &[4, 3], Some(&[9]), None),
        "strides [9]",
    );
    Ok(())
}

#[test]
fn the_host_keeps_and_codes_a_derived_buffer() -> Outcome {
    let it = Fixture::new(4 * MIB, 4 * MIB);
    let plain = Plain { shape: vec![1024, 2048], bytes: normal(Float::Bf16, 4 * MIB, 1) };
    let shard = open(&it, "w", &plain, false).slice(1, 7..1031)?;
    let wanted = plain.slice(1, &(7..1031)).bytes;
    assert!(it.contents(shard.buffer()) == wanted && shard.buffer().state().is_in(Tier::Host));
    shard.buffer().move_to(Tier::Host).wait()?;
    eventually("it is coded", || it.used()[1] < 2 * MIB || it.took(FallbackKind::Uncoded));
    assert!(it.contents(shard.buffer()) == wanted);
    assert_eq!(it.moved(Tier::File, Tier::Device), wanted.len());
    assert!(read(shard.slice(0, 0..1)?.buffer())? == wanted[..2048]);
    Ok(())
}

#[test]
fn shards_that_share_their_blocks_load_together_and_with_others() -> Outcome {
    let (it, plain) = (Fixture::new(16 * MIB, 0), Plain::new(&[3000, 200], 1));
    let whole = open(&it, "w", &plain, false);
    // The second set takes more bytes from a flight than that has.
    for ranges in [vec![0..100, 100..199, 199..200], vec![0..150, 50..200, 0..200]] {
        let shards =
            ranges.iter().map(|it| whole.slice(1, it.clone())).collect::<Result<Vec<_>>>()?;
        drop(it.store.acquire(shards.iter().map(Tensor::buffer), &it.stream).wait()?);
        for (shard, range) in shards.iter().zip(&ranges) {
            assert!(it.contents(shard.buffer()) == plain.slice(1, range).bytes, "{range:?}");
        }
    }
    Ok(())
}

#[test]
fn aligned_ranges_in_any_order_reach_the_host_and_the_device() -> Outcome {
    for it in every_engine() {
        let (path, bytes) = (it.dir.path().join("mine"), pattern(4 * MIB, 1));
        fs::write(&path, &bytes)?;
        drop_from_cache(&path);
        let whole = it.store.lend_file(&path, Some(0..4 << 20))?.remove(0);
        // Long enough to be read in place, but for those that are wanted twice.
        let ranges = [3 * MIB..4 * MIB, 0..2 * MIB, MIB..2 * MIB, 2 * MIB..3 * MIB];
        let parts = ranges.iter().map(|it| whole.slice(it.clone())).collect::<Result<Vec<_>>>()?;
        let (joined, wanted) = (it.store.concat(parts)?, ranges.map(|it| &bytes[it]).concat());
        assert!(it.contents(&joined) == wanted && *joined.read_host()? == wanted);
    }
    Ok(())
}

#[test]
fn a_load_reads_little_more_than_its_own_bytes_in_few_calls() -> Outcome {
    let disk = IoFaults::new();
    let it = Fixture::with(16 * MIB, 0, |it| it.io_faults(&disk));
    let cost = |buffer: &Buffer| {
        let before = (disk.bytes(Io::Read), disk.calls(Io::Read));
        drop(buffer.read(&it.stream).unwrap());
        let bytes = usize::try_from(disk.bytes(Io::Read) - before.0).unwrap();
        (bytes, disk.calls(Io::Read) - before.1)
    };
    let plain = Plain::new(&[32, 64, 2048], 1);
    let (whole, saved) = (open(&it, "w", &plain, false), open(&it, "saved", &plain, true));
    let calls = disk.calls(Io::Read);
    let (expert, rows, columns) =
        (whole.slice(0, 7..8)?, whole.slice(1, 3..7)?, whole.slice(2, 0..256)?);
    let corner = columns.slice(0, 30..32)?;
    let halves =
        it.store.concat_along(2, [whole.slice(2, 1024..2048)?, whole.slice(2, 0..1024)?])?;
    let shuffled = (0..32).map(|n| whole.slice(0, n * 5 % 32..n * 5 % 32 + 1).unwrap());
    let shuffled = it.store.concat(shuffled)?;
    assert_eq!(disk.calls(Io::Read), calls);

    // A range that starts inside a block takes one more.
    assert_eq!(cost(expert.buffer()), (MIB / 4 + 4096, 1));
    assert_eq!(cost(rows.buffer()), (32 * 5 * 4096, 32));
    assert_eq!(cost(corner.buffer()), (MIB / 2, 1));
    let all = cost(whole.buffer());
    assert_eq!(cost(columns.buffer()), (8 * MIB, 8));
    assert_eq!([halves.buffer(), &shuffled].map(cost), [all; 2]);
    // All that is under a checksum with them, once.
    assert_eq!(cost(saved.slice(0, 1..3)?.slice(1, 0..1)?.buffer()), (MIB, 1));
    Ok(())
}

#[test]
fn rows_of_a_derived_buffer_read_what_is_under_a_checksum_once() -> Outcome {
    let (disk, mut rng) = (IoFaults::new(), Rng::with_seed(1));
    let (it, plain) = (Fixture::with(0, 0, |it| it.io_faults(&disk)), Plain::new(&[1024, 1024], 1));
    let table = open(&it, "saved", &plain, true).slice(1, 100..612)?;
    let bytes = plain.slice(1, &(100..612)).bytes;
    for (count, len) in [(0, 0), (3, 0), (1, MIB), (200, 64), (50, 3000)] {
        let mut starts: Vec<_> = (0..count).map(|_| rng.usize(..=MIB - len)).collect();
        starts.extend_from_within(..count / 2);
        let (mut out, before) = (vec![7; starts.len() * len], disk.bytes(Io::Read));
        table.buffer().read_rows_into(&starts, &mut out)?;
        let rows: Vec<_> = starts.iter().map(|&start| &bytes[start..][..len]).collect();
        assert!(out == rows.concat(), "{count} rows of {len}");
        let read = disk.bytes(Io::Read) - before;
        assert!(read <= 2 << 20, "{count} rows of {len} took {read} bytes");
    }
    Ok(())
}

#[test]
fn a_write_is_the_buffers_own_and_never_reaches_the_file() -> Outcome {
    let (it, plain) = (Fixture::new(MIB, 0), Plain::new(&[600, 1000], 1));
    let whole = open(&it, "w", &plain, true);
    let (file, wanted) = (fs::read(whole.path())?, plain.slice(1, &(1..601)).bytes);
    let [written, twin] = [(); 2].map(|()| whole.slice(1, 1..601).unwrap());
    let (path, before) = (whole.path().to_owned(), it.written());
    drop(whole);
    assert!(it.contents(written.buffer()) == wanted && it.contents(twin.buffer()) == wanted);
    assert_eq!((written.buffer().state().tier(), it.written()), (Some(Tier::File), before));

    it.fill(written.buffer(), 2);
    assert!(it.contents(twin.buffer()) == wanted);
    assert_eq!(it.used()[2], wanted.len());
    it.assert_holds(written.buffer(), 2);
    assert!(fs::read(path)? == file);
    Ok(())
}

#[test]
fn a_derived_buffer_is_saved_from_its_files() -> Outcome {
    let (it, plain) = (Fixture::new(0, 0), Plain::new(&[900, 1501], 1));
    let parts = [false, true].map(|sums| open(&it, &format!("w{sums}"), &plain, sums));
    // Longer than the 32 MiB that a save takes at a time.
    let joined = it.store.concat_along(1, parts.iter().cycle().take(13))?;
    let path = it.dir.path().join("saved");
    it.store
        .save(&path)
        .tensor("w", joined.dtype(), joined.shape(), joined.buffer())
        .write()
        .wait()?;
    let saved = fs::read(path)?;
    let saved = safetensors::SafeTensors::deserialize(&saved)?;
    assert!(saved.tensor("w")?.data() == Plain::concat(1, &vec![plain; 13]).bytes);
    Ok(())
}

#[test]
fn a_change_to_any_of_its_files_fails_every_route() -> Outcome {
    let (it, plain) = (Fixture::new(8 * MIB, 8 * MIB), Plain::new(&[50, 40], 1));
    for changed in 0..3 {
        let parts = [0, 1, 2].map(|n| open(&it, &format!("w{changed}{n}"), &plain, false));
        let joined = it.store.concat_along(1, &parts)?;
        let path = PathBuf::from(parts[changed].path());
        overwrite(&path, parts[changed].offset(), 7);
        let is_right =
            |it: &Error| matches!(it, Error::FileChanged { path: at, .. } if *at == path);
        assert_every_route_fails(&it, joined.slice(1, 39..81)?.buffer(), is_right);
        let other = (changed + 1) % 3 * 40;
        assert!(it.contents(joined.slice(1, other..other + 40)?.buffer()) == plain.bytes);
    }
    Ok(())
}

#[test]
fn damage_within_its_bytes_fails_every_route() -> Outcome {
    let plain = Plain::new(&[24, 65_536], 1);
    let direct = Fixture::with(16 * MIB, 16 * MIB, |it| it.device_direct(true));
    for (it, row) in every_engine().chain([direct]).zip([0, 8, 23, 15]) {
        let whole = open(&it, "w", &plain, true);
        let at = (row * 65_536 + 10) * 2;
        overwrite(whole.path(), whole.offset() + at as u64, plain.bytes[at] ^ 1);
        let whole = it.store.open_checkpoint(whole.path())?["w"].clone();
        let column = whole.slice(1, 10..11)?;
        let joined =
            it.store.concat([whole.buffer().slice(at..at + 1)?, column.buffer().clone()])?;
        for buffer in [column.buffer(), &joined] {
            assert_every_route_fails(&it, buffer, |error| matches!(error, Error::Corrupt { .. }));
        }
        let far = (row + 12) % 24..(row + 12) % 24 + 1;
        assert!(it.contents(whole.slice(0, far.clone())?.buffer()) == plain.slice(0, &far).bytes);
    }
    Ok(())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    assert!(matches!(&outcome, Err(Error::Invalid(it)) if it.contains(words)), "{outcome:?}");
}

#[test]
fn what_cant_be_derived_is_refused_with_the_cause() -> Outcome {
    let (it, other) = (Fixture::new(MIB, MIB), Fixture::new(0, 0));
    let (store, plain) = (&it.store, Plain::new(&[6, 5], 1));
    let (w, foreign) = (open(&it, "w", &plain, false), open(&other, "w", &plain, false));
    let backwards = Range { start: 3, end: 2 };
    assert_refused(w.slice(2, 0..1), "no dimension 2");
    assert_refused(w.slice(1, 0..6), "0..6 isn't a range of dimension 1");
    assert_refused(w.slice(0, backwards.clone()), "3..2 isn't a range");
    assert_refused(w.buffer().slice(backwards), "3..2 isn't a range");
    assert_refused(w.buffer().slice(0..61), "which has 60 bytes");
    assert_refused(w.buffer().as_tensor(DType::U8, &[61]), "has 60 bytes");
    assert_refused(w.buffer().as_tensor(DType::U8, &[usize::MAX, 2]), "has 60 bytes");
    assert_refused(store.concat_along(0, [&w; 0]), "no tensors");
    assert_refused(store.concat_along(2, [&w]), "no dimension 2");
    assert_refused(store.concat_along(0, [&w, &w.slice(1, 0..4)?]), "[6, 4]");
    for (dtype, shape) in [(DType::F16, &[6, 5][..]), (DType::U16, &[6, 5, 1])] {
        assert_refused(
            store.concat_along(0, [&w, &w.buffer().as_tensor(dtype, shape)?]),
            "can't join",
        );
    }
    assert_refused(store.concat([&w, &foreign]), "another store");
    assert_refused(store.concat_along(0, [&w, &foreign]), "another store");

    let [even, odd] = [[10, 12], [8, 15]].map(|it| w.buffer().as_tensor(DType::F4, &it).unwrap());
    assert_eq!(read(even.slice(1, 2..4)?.buffer())?[..2], [plain.bytes[1], plain.bytes[7]]);
    assert_eq!(read(odd.slice(0, 2..4)?.buffer())?, plain.bytes[15..30]);
    for (tensor, dim, range) in
        [(&even, 1, 1..3), (&even, 1, 2..3), (&odd, 1, 0..2), (&odd, 0, 1..3)]
    {
        assert_refused(tensor.slice(dim, range), "inside a byte");
    }
    assert_refused(store.concat_along(1, [&odd, &odd]), "inside a byte");

    let discarded = w.slice(0, 0..1)?;
    discarded.buffer().discard().wait()?;
    it.fill(w.buffer(), 2);
    w.buffer().move_to(Tier::File).wait()?;
    assert_refused(w.slice(0, 0..1), "written to");
    for buffer in [discarded.buffer(), &it.filled_in(Tier::File, 9, 1), &store.buffer(9)?] {
        assert_refused(store.concat([buffer]), "aren't in a checkpoint or a lent file");
    }
    assert!(store.concat([&w; 0])?.is_empty());
    Ok(())
}
