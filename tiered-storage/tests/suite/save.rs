//! Saving buffers as a safetensors file: whole, readable by others, and all or nothing.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    time::Duration,
};

use device_backend::testing::{Call, in_own_process, pattern, skip};
use safetensors::SafeTensors;
use tiered_storage::{
    Buffer, DType, Error, Pending, Tier,
    testing::{Io, IoFaults},
};

use crate::{
    fixture::{Fixture, HEAD_START, MIB, Outcome, TIERS, scratch},
    sandbox::{Syscall, Victim, can_filter, names_in, on_small_disk},
};

const LEN: usize = 2 * MIB + 13;

fn save(it: &Fixture, path: &Path, buffer: &Buffer) -> Pending<()> {
    it.store.save(path).tensor("w", DType::U8, [buffer.len()], buffer).write()
}

/// The bytes of `w`, as the format's own crate reads them.
fn saved(path: &Path) -> Vec<u8> {
    SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().tensor("w").unwrap().data().to_vec()
}

#[test]
fn tensors_of_any_size_are_saved_from_every_tier_and_stay_there() -> Outcome {
    for direct_io in [true, false] {
        let it = Fixture::with(96 * MIB, 48 * MIB, |it| it.direct_io(direct_io));
        let lens =
            [0, 1, 4097, 37 * MIB + 3, 0].into_iter().flat_map(|len| TIERS.map(|tier| (tier, len)));
        let buffers: Vec<_> =
            (0..).zip(lens).map(|(seed, (tier, len))| it.filled_in(tier, len, seed)).collect();
        let (path, used) = (it.dir.path().join("all.safetensors"), it.used());
        let tensor = |save: tiered_storage::Save, (n, buffer): (u64, &Buffer)| {
            save.tensor(n.to_string(), DType::U8, [buffer.len()], buffer)
        };
        (0..).zip(&buffers).fold(it.store.save(&path), tensor).write().wait()?;
        assert_eq!(it.used(), used);
        let file = fs::read(&path)?;
        let file = SafeTensors::deserialize(&file)?;
        for (seed, buffer) in (0..).zip(&buffers) {
            assert!(
                file.tensor(&seed.to_string())?.data() == pattern(buffer.len(), seed),
                "{seed}"
            );
        }
    }
    Ok(())
}

#[test]
fn python_reads_names_types_shapes_and_metadata() -> Outcome {
    const SCRIPT: &str = "
import sys, zlib, safetensors
with safetensors.safe_open(sys.argv[1], 'np') as file:
    metadata = file.metadata()
    del metadata['memlane.checksums']
    print(ascii(metadata))
    for name in sorted(file.keys()):
        tensor = file.get_tensor(name)
        print(ascii(name), tensor.dtype, tensor.shape, zlib.crc32(tensor.tobytes()))";
    let chosen = env::var_os("MEMLANE_TEST_PYTHON");
    let python = || Command::new(chosen.as_deref().unwrap_or("python3".as_ref()));
    let has_it = python()
        .args(["-c", "import numpy, safetensors"])
        .output()
        .is_ok_and(|it| it.status.success());
    if !has_it && chosen.is_none() {
        skip("python3 lacks safetensors or numpy; MEMLANE_TEST_PYTHON can name another");
        return Ok(());
    }
    let it = Fixture::new(MIB, 0);
    let path = it.dir.path().join("model.safetensors");
    let tensors = [
        ("a\"\\\n\u{e9}", DType::U8, vec![3]),
        ("b", DType::F16, vec![5, 7]),
        ("c", DType::I64, vec![]),
    ];
    let (mut save, mut crcs) = (it.store.save(&path).metadata("note", "\"}"), Vec::new());
    for (name, dtype, shape) in tensors {
        let len = shape.iter().product::<usize>() * dtype.bits() / 8;
        save = save.tensor(name, dtype, shape, &it.filled(len, 1));
        crcs.push(crc32fast::hash(&pattern(len, 1)));
    }
    save.write().wait()?;
    let output = python().args(["-c", SCRIPT]).arg(&path).output()?;
    let expected = format!(
        "{{'note': '\"}}'}}\n'a\"\\\\\\n\\xe9' uint8 (3,) {}\n'b' float16 (5, 7) {}\n'c' int64 () {}\n",
        crcs[0], crcs[1], crcs[2]
    );
    assert_eq!(
        String::from_utf8(output.stdout)?,
        expected,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let model = it.store.open_checkpoint(&path)?;
    assert!(model.tensors().iter().all(|it| it.offset() % (it.dtype().bits() as u64 / 8) == 0));
    Ok(())
}

#[test]
fn a_save_holds_one_moment_and_can_replace_the_checkpoint_that_it_reads() -> Outcome {
    let it = Fixture::new(8 * MIB, 8 * MIB);
    let (path, buffer) = (it.dir.path().join("model"), it.filled(LEN, 1));
    it.faults.delay_copies(HEAD_START);
    let saving = save(&it, &path, &buffer);
    it.fill(&buffer, 2);
    saving.wait()?;
    it.faults.clear();
    assert!(saved(&path) == pattern(LEN, 1));

    fs::set_permissions(&path, Permissions::from_mode(0o600))?;
    let model = it.store.open_checkpoint(&path)?;
    let again = it.store.save(&path).tensor("new", DType::U8, [LEN], &buffer);
    again.tensor("w", DType::U8, [LEN], model["w"].buffer()).write().wait()?;
    assert!(saved(&path) == pattern(LEN, 1));
    it.assert_holds(model["w"].buffer(), 1);
    assert_eq!(fs::metadata(&path)?.permissions().mode() & 0o777, 0o600);

    it.store.save(&path).write().wait()?;
    assert!(it.store.open_checkpoint(&path)?.is_empty());
    Ok(())
}

#[test]
fn a_wrong_description_or_a_failure_leaves_the_old_file_and_nothing_else() -> Outcome {
    let io = IoFaults::new();
    let it = Fixture::with(8 * MIB, 0, |it| it.io_faults(&io));
    let (path, buffer) = (it.dir.path().join("model"), it.filled(LEN, 2));
    save(&it, &path, &it.filled(9, 1)).wait()?;
    let with = |name, dtype, shape: &[usize]| {
        it.store
            .save(&path)
            .tensor("w", DType::U8, [LEN], &buffer)
            .tensor(name, dtype, shape, &buffer)
            .write()
    };
    for (refused, says) in [
        (with("w", DType::U8, &[LEN]), "the name is taken"),
        (with("__metadata__", DType::U8, &[LEN]), "the name is taken"),
        (with("b", DType::F32, &[LEN]), "isn't 2097165 bytes"),
        (with("b", DType::U8, &[usize::MAX, 2]), "isn't 2097165 bytes"),
        (it.store.save(&path).metadata("k", "v".repeat(100_000_000)).write(), "the format allows"),
        (save(&it, &path, &it.store.buffer(1)?), "holds no data"),
        (save(&it, it.dir.path(), &buffer), "isn't a regular file"),
        (save(&it, &it.dir.path().join("missing/model"), &buffer), "can't create"),
    ] {
        let error = refused.wait().unwrap_err();
        assert!(error.to_string().contains(says), "{error}");
    }
    io.fail_nth(Io::Write, 1);
    assert!(matches!(save(&it, &path, &buffer).wait(), Err(Error::Io { .. })));
    it.faults.fail_nth(Call::Copy, 1);
    assert!(matches!(save(&it, &path, &buffer).wait(), Err(Error::Device(_))));
    assert_eq!((saved(&path), names_in(it.dir.path())), (pattern(9, 1), vec!["model".into()]));

    save(&it, &path, &buffer).wait()?;
    assert!(saved(&path) == pattern(LEN, 2));
    Ok(())
}

#[test]
fn a_full_disk_keeps_the_old_file() -> Outcome {
    let Some(dir) = on_small_disk(3 * MIB) else { return Ok(()) };
    let (it, path) = (Fixture::new(8 * MIB, 0), dir.join("model"));
    save(&it, &path, &it.filled(LEN, 1)).wait()?;
    let error = save(&it, &path, &it.filled(LEN, 2)).wait().unwrap_err();
    assert!(matches!(&error, Error::DiskFull { path: named, .. } if *named == path), "{error}");
    assert!(saved(&path) == pattern(LEN, 1) && names_in(&dir) == ["model"]);
    Ok(())
}

#[test]
fn without_nameless_files_saves_at_once_spare_each_others_drafts() -> Outcome {
    if !in_own_process(|_| {}) || !Syscall::Tmpfile.refuse() {
        return Ok(());
    }
    let it = Fixture::new(8 * MIB, 0);
    let (buffer, paths) = (it.filled(LEN, 1), ["a", "b", "c"].map(|name| it.dir.path().join(name)));
    it.faults.delay_copies(HEAD_START);
    let start = |path| (save(&it, path, &buffer), std::thread::sleep(HEAD_START)).0;
    paths
        .iter()
        .map(|path| start(path))
        .collect::<Vec<_>>()
        .into_iter()
        .try_for_each(Pending::wait)?;
    assert!(paths.iter().all(|path| saved(path) == pattern(LEN, 1)));
    assert_eq!(names_in(it.dir.path()), ["a", "b", "c"]);
    Ok(())
}

#[test]
fn a_crash_leaves_the_old_file_or_the_new_and_nothing_past_the_next_save() -> Outcome {
    if let Some(victim) = Victim::current() {
        let it = Fixture::build(8 * MIB, 0, |builder, _| builder);
        let (buffers, path) = ([2, 1].map(|seed| it.filled(LEN, seed)), victim.dir.join("model"));
        // It is the parent that removes what this process leaves.
        fs::remove_dir(it.dir.path())?;
        assert!(!victim.role.starts_with("named") || Syscall::Tmpfile.refuse());
        match victim.role.rsplit(' ').next() {
            Some("fsync") => Syscall::Fsync.die_at(),
            Some("rename") => Syscall::Rename.die_at(),
            _ => {}
        }
        victim
            .repeat(|| buffers.iter().for_each(|buffer| save(&it, &path, buffer).wait().unwrap()));
        return Ok(());
    }
    if !can_filter() {
        return Ok(());
    }
    let (it, dir) = (Fixture::new(8 * MIB, 0), scratch());
    let (path, old) = (dir.path().join("model"), it.filled_in(Tier::File, LEN, 1));
    let save_again = || {
        save(&it, &path, &old).wait().unwrap();
        assert_eq!(names_in(dir.path()), ["model"]);
    };
    save_again();
    for (role, names) in [("at fsync", 1), ("at rename", 2), ("named, at fsync", 2)] {
        Victim::run_to_its_death(role, dir.path());
        assert!(saved(&path) == pattern(LEN, 1), "{role}");
        assert!(
            names_in(dir.path()).len() == names
                || it.took(tiered_storage::FallbackKind::NamedSpillFile),
            "{role}"
        );
        save_again();
    }
    let mut random = fastrand::Rng::with_seed(1);
    for role in ["nameless", "named"].repeat(3) {
        Victim::kill_after(role, dir.path(), Duration::from_micros(random.u64(..30_000)));
        assert!([1, 2].map(|seed| pattern(LEN, seed)).contains(&saved(&path)), "{role}");
        save_again();
    }
    Ok(())
}
