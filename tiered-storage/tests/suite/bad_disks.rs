//! A disk that is full, and files that change behind the store's back: a typed error, never data,
//! and no harm to other buffers.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use device_backend::testing::pattern;
use safetensors::{Dtype, tensor::TensorView};
use tiered_storage::{Buffer, DType, Error, Result, Tier};

use crate::{
    fixture::{Fixture, MIB, Outcome, eventually},
    sandbox::{Syscall, fill, names_in, on_small_disk, open_files_in},
};

const LEN: usize = 2 * MIB + 4321;

type Route = fn(&Fixture, &Buffer) -> Result<()>;

/// Every way to get at the bytes of a buffer that is on disk.
const ROUTES: &[(&str, Route)] = &[
    ("read", |it, buffer| buffer.read(&it.stream).map(drop)),
    ("write", |it, buffer| buffer.write(&it.stream).map(drop)),
    ("read_host", |_, buffer| buffer.read_host().map(drop)),
    ("write_host", |_, buffer| buffer.write_host().map(drop)),
    ("read_into", |_, buffer| buffer.read_into(0, &mut vec![0; buffer.len()])),
    ("acquire", |it, buffer| it.store.acquire([buffer], &it.stream).wait().map(drop)),
    ("acquire_mut", |it, buffer| it.store.acquire_mut([buffer], &it.stream).wait().map(drop)),
    ("move to the device", |_, buffer| buffer.move_to(Tier::Device).wait()),
    ("move to the host", |_, buffer| buffer.move_to(Tier::Host).wait()),
    ("move on a stream", |it, buffer| buffer.move_on(Tier::Device, &it.stream).wait()),
    ("read after a prefetch", |it, buffer| {
        let _hint = it.store.prefetch([buffer]).wait();
        buffer.read(&it.stream).map(drop)
    }),
    ("wake", |it, buffer| it.store.wake([buffer]).wait()),
    ("scatter", |it, buffer| {
        let spans = vec![it.pieces(&vec![0; buffer.len()], 100_000)];
        it.store
            .scatter([buffer], spans, &it.stream)
            .wait()
            .map(drop)
            .map_err(|it| it.into_parts().0)
    }),
    ("save", |it, buffer| {
        let save = it.store.save(it.dir.path().join("saved"));
        save.tensor("w", DType::U8, [buffer.len()], buffer).write().wait()
    }),
    ("read under a plan", |it, buffer| {
        let _plan = it.store.schedule([buffer])?;
        buffer.read(&it.stream).map(drop)
    }),
];

#[track_caller]
pub(crate) fn assert_every_route_fails(
    it: &Fixture,
    buffer: &Buffer,
    is_right: impl Fn(&Error) -> bool,
) {
    for (name, route) in ROUTES {
        let outcome = route(it, buffer);
        assert!(outcome.as_ref().is_err_and(&is_right), "{name}: {outcome:?}");
        eventually("the failed move ends", || buffer.state().moving().is_none());
        assert_eq!(buffer.state().tier(), Some(Tier::File), "{name}");
    }
}

/// A store for each engine, with and without the page cache.
pub(crate) fn every_engine() -> impl Iterator<Item = Fixture> {
    [(true, true), (false, true), (true, false)].into_iter().map(|(io_uring, direct)| {
        Fixture::with(16 * MIB, 16 * MIB, |it| it.io_uring(io_uring).direct_io(direct))
    })
}

/// Flips a bit of the first of these bytes, wherever the store's nameless files hold them.
pub(crate) fn flip_spilled_bit(dir: &Path, bytes: &[u8]) {
    for link in open_files_in(dir) {
        if let Some(at) = fs::read(&link).unwrap().windows(bytes.len()).position(|it| it == bytes) {
            let file = File::options().write(true).open(&link).unwrap();
            file.write_all_at(&[bytes[0] ^ 4], at as u64).unwrap();
            return file.sync_data().unwrap();
        }
    }
    panic!("no spill file holds the bytes");
}

#[test]
fn a_flipped_bit_in_a_spill_file_is_corrupt_on_every_route() {
    // The first chunk, a whole one, and the ragged last.
    for (it, at) in every_engine().zip([0, MIB + 999, LEN - 16]) {
        let [before, damaged, after] = [1, 2, 3].map(|seed| it.filled_in(Tier::File, LEN, seed));
        let mut bytes = pattern(LEN, 2)[at..][..16].to_vec();
        flip_spilled_bit(it.dir.path(), &bytes);
        assert_every_route_fails(&it, &damaged, |error| matches!(error, Error::Corrupt { .. }));
        let set = it.store.acquire([&before, &damaged, &after], &it.stream).wait();
        assert!(matches!(set, Err(Error::Corrupt { .. })), "{set:?}");
        it.assert_holds(&before, 1);
        it.assert_holds(&after, 3);

        // The copy on disk was kept, so a fault that passes has cost nothing.
        bytes[0] ^= 4;
        flip_spilled_bit(it.dir.path(), &bytes);
        it.assert_holds(&damaged, 2);
        drop((before, damaged, after));
        eventually("every budget is back at zero", || it.used() == [0; 3]);
    }
}

#[test]
fn a_corrupt_buffer_fails_no_neighbour_that_was_prefetched_with_it() -> Outcome {
    let it = Fixture::new(16 * MIB, 16 * MIB);
    let buffers: Vec<_> = (0..8).map(|seed| it.filled_in(Tier::File, 5000, seed)).collect();
    flip_spilled_bit(it.dir.path(), &pattern(16, 3));
    let _plan = it.store.schedule(&buffers)?;
    for (seed, buffer) in (0..).zip(&buffers) {
        match seed {
            3 => assert!(matches!(buffer.read(&it.stream), Err(Error::Corrupt { .. }))),
            _ => it.assert_holds(buffer, seed),
        }
    }
    Ok(())
}

/// A checkpoint whose one tensor, `w`, holds `pattern(LEN, seed)`.
fn write_checkpoint(it: &Fixture, name: &str, seed: u64) -> PathBuf {
    let (path, bytes) = (it.dir.path().join(name), pattern(LEN, seed));
    let tensor = TensorView::new(Dtype::U8, vec![LEN], &bytes).unwrap();
    fs::write(&path, safetensors::serialize([("w", tensor)], None).unwrap()).unwrap();
    path
}

#[test]
fn a_checkpoint_that_changed_in_place_is_refused_on_every_route() -> Outcome {
    for (it, change) in every_engine().zip(["rewritten", "longer", "shorter"]) {
        let [path, other] = [("a", 1), ("b", 2)].map(|(name, n)| write_checkpoint(&it, name, n));
        let (model, other) = (it.store.open_checkpoint(&path)?, it.store.open_checkpoint(other)?);
        let (buffer, spilled) = (model["w"].buffer(), it.filled_in(Tier::File, LEN, 3));
        it.assert_holds(buffer, 1);
        buffer.move_to(Tier::File).wait()?;

        let file = File::options().write(true).open(&path)?;
        let (len, mut modified) = (file.metadata()?.len(), file.metadata()?.modified()?);
        match change {
            "longer" => file.set_len(len + 1)?,
            "shorter" => file.set_len(len / 2)?,
            _ => {
                file.write_all_at(b"new", len / 2)?;
                modified += Duration::from_secs(2);
            }
        }
        // So that only the size, or only the time, tells.
        file.set_modified(modified)?;

        let names_it =
            |error: &Error| matches!(error, Error::FileChanged { path: at, .. } if *at == path);
        assert_every_route_fails(&it, buffer, names_it);
        it.assert_holds(other["w"].buffer(), 2);
        it.assert_holds(&spilled, 3);
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_was_replaced_or_deleted_keeps_serving_the_old_bytes() -> Outcome {
    for it in every_engine() {
        let path = write_checkpoint(&it, "model", 1);
        let old = it.store.open_checkpoint(&path)?;
        fs::rename(write_checkpoint(&it, "next", 2), &path)?;
        let new = it.store.open_checkpoint(&path)?;
        fs::remove_file(&path)?;
        for (model, seed) in [(old, 1), (new, 2)] {
            assert!(*model["w"].buffer().read_host()? == pattern(LEN, seed));
            model["w"].buffer().move_to(Tier::File).wait()?;
            it.assert_holds(model["w"].buffer(), seed);
        }
    }
    Ok(())
}

fn a_full_disk_loses_nothing(dir: &Path, io_uring: bool) -> Outcome {
    let it = Fixture::build(4 * MIB, 4 * MIB, |it, _| it.spill_dir(dir).io_uring(io_uring));
    let spilled = it.filled_in(Tier::File, MIB, 1);
    let (on_host, on_device) = (it.filled_in(Tier::Host, 4 * MIB, 2), it.filled(4 * MIB, 3));
    let filler = fill(dir);

    let needs_room = it.store.buffer(4 * MIB)?;
    for (route, outcome) in [
        ("from the device", on_device.move_to(Tier::File).wait()),
        ("from the host", on_host.move_to(Tier::File).wait()),
        ("on a stream", on_device.move_on(Tier::File, &it.stream).wait()),
        ("together", it.store.move_to([&on_device, &on_host], Tier::File).wait()),
        ("evicting from the device", needs_room.write(&it.stream).map(drop)),
        ("evicting from the host", needs_room.write_host().map(drop)),
    ] {
        let is_full = matches!(&outcome, Err(Error::DiskFull { path, .. }) if path == dir);
        assert!(is_full, "{route}: {outcome:?}");
    }
    assert_eq!(it.used(), [4 * MIB, 4 * MIB, MIB]);
    assert!(*on_host.read_host()? == pattern(4 * MIB, 2));
    it.assert_holds(&on_device, 3);
    drop(on_host);
    assert!(*spilled.read_host()? == pattern(MIB, 1));

    drop(filler);
    on_device.move_to(Tier::File).wait()?;
    it.assert_holds(&on_device, 3);
    assert_eq!(names_in(dir), [""; 0]);
    Ok(())
}

#[test]
fn a_full_disk_is_an_error_until_there_is_room_again() -> Outcome {
    on_small_disk(12 * MIB).map_or(Ok(()), |dir| a_full_disk_loses_nothing(&dir, true))
}

#[test]
fn a_full_disk_without_fallocate_or_io_uring_is_the_same() -> Outcome {
    match on_small_disk(12 * MIB) {
        Some(dir) if Syscall::Fallocate.refuse() => a_full_disk_loses_nothing(&dir, false),
        _ => Ok(()),
    }
}

/// Without `fallocate`, room that the spill file has grown over is not yet its own.
#[test]
fn a_disk_that_fills_under_a_write_is_full_too() -> Outcome {
    let Some(dir) = on_small_disk(32 * MIB).filter(|_| Syscall::Fallocate.refuse()) else {
        return Ok(());
    };
    let it = Fixture::build(4 * MIB, 0, |it, _| it.spill_dir(&dir));
    let (spilled, buffer) = (it.filled_in(Tier::File, 5000, 1), it.filled(LEN, 2));
    let filler = fill(&dir);
    filler.set_len(filler.metadata()?.len() - MIB as u64)?;
    let outcome = buffer.move_to(Tier::File).wait();
    assert!(matches!(outcome, Err(Error::DiskFull { .. })), "{outcome:?}");
    assert_eq!(it.used()[2], 5000);
    it.assert_holds(&spilled, 1);

    drop(filler);
    buffer.move_to(Tier::File).wait()?;
    it.assert_holds(&buffer, 2);
    Ok(())
}

#[test]
fn a_store_can_start_on_a_full_disk() -> Outcome {
    let Some(dir) = on_small_disk(8 * MIB) else { return Ok(()) };
    let filler = fill(&dir);
    let it = Fixture::build(4 * MIB, 0, |it, _| it.spill_dir(&dir));
    let buffer = it.filled(LEN, 1);
    let outcome = buffer.move_to(Tier::File).wait();
    assert!(matches!(outcome, Err(Error::DiskFull { free: 0, .. })), "{outcome:?}");
    drop(filler);
    buffer.move_to(Tier::File).wait()?;
    it.assert_holds(&buffer, 1);
    Ok(())
}
