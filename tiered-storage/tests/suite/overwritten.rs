//! Files that are overwritten with their size and time kept, and what only looks like that.

use std::{
    fs::{self, File, FileTimes, Permissions},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    thread,
    time::UNIX_EPOCH,
};

use device_backend::testing::{in_own_process, pattern, skip};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tiered_storage::{Buffer, Error, FallbackKind, Tier};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome};

const LEN: usize = 5000;

/// What moves the status time and leaves the bytes.
const HARMLESS: [fn(&Path); 7] = [
    |path| fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap(),
    |path| fs::set_permissions(path, path.metadata().unwrap().permissions()).unwrap(),
    |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
    |path| {
        let link = path.with_extension("brief");
        fs::hard_link(path, &link).and_then(|()| fs::remove_file(link)).unwrap();
    },
    |path| fs::rename(path, path.with_extension("moved")).unwrap(),
    |path| fs::remove_file(path).unwrap(),
    |path| {
        let new = path.with_extension("new");
        fs::write(&new, pattern(LEN, 3)).and_then(|()| fs::rename(new, path)).unwrap();
    },
];

fn put_time_back(file: &File) {
    file.set_times(FileTimes::new().set_accessed(UNIX_EPOCH).set_modified(UNIX_EPOCH)).unwrap();
}

/// A file that is lent through a symbolic link, as in a hub cache.
fn lend(it: &Fixture, name: &str) -> (PathBuf, Buffer) {
    let (path, link) = (it.dir.path().join(name), it.dir.path().join(format!("to-{name}")));
    fs::write(&path, pattern(LEN, 1)).and_then(|()| symlink(&path, &link)).unwrap();
    put_time_back(&File::open(&path).unwrap());
    (path, it.store.lend_file(link, Some(0..LEN as u64)).unwrap().remove(0))
}

/// Leaves the file open, so that only the write itself tells.
fn overwrite(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&pattern(LEN, 2), 0).unwrap();
    put_time_back(&file);
    file
}

/// Answers this thread as the kernel does at the user's limit, or skips the test.
fn exhaust_watches() -> bool {
    let filter = || -> Outcome {
        let calls = [(libc::SYS_inotify_add_watch, Vec::new())].into();
        let (full, arch) =
            (SeccompAction::Errno(libc::ENOSPC.cast_unsigned()), std::env::consts::ARCH);
        let filter = SeccompFilter::new(calls, SeccompAction::Allow, full, arch.try_into()?)?;
        Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
    };
    filter().inspect_err(|error| skip(error)).is_ok()
}

#[track_caller]
fn assert_noticed(it: &Fixture, buffer: &Buffer) {
    for _ in 0..2 {
        let read = buffer.read(&it.stream).map(drop);
        assert!(matches!(read, Err(Error::FileChanged { .. })), "{read:?}");
    }
}

#[test]
fn renames_links_and_modes_neither_harm_nor_hide_an_overwrite() {
    // Another test's child could inherit a file while it is being made, and close it late.
    if !in_own_process(|_| {}) {
        return;
    }
    let it = Fixture::new(MIB, 0);
    for (n, change) in HARMLESS.iter().enumerate() {
        let ((kept_path, kept), (path, overwritten)) =
            (lend(&it, &format!("k{n}")), lend(&it, &format!("o{n}")));
        // The end of another use of the file mustn't end this one's watch.
        drop(it.store.lend_file(&path, Some(0..1)));
        let _open = overwrite(&path);
        change(&kept_path);
        change(&path);
        it.assert_holds(&kept, 1);
        assert_noticed(&it, &overwritten);
    }
}

#[test]
fn a_write_through_a_mapping_is_noticed_whether_or_not_its_writer_has_gone() -> Outcome {
    let it = Fixture::new(MIB, 0);
    for stays_open in [false, true] {
        let (path, buffer) = lend(&it, &format!("mapped-{stays_open}"));
        thread::sleep(HEAD_START);
        let file = File::options().read(true).write(true).open(path)?;
        // SAFETY: the mapping is checked, lies inside the file, and isn't used after its end.
        unsafe {
            let (access, fd) = (libc::PROT_WRITE, file.as_raw_fd());
            let map = libc::mmap(std::ptr::null_mut(), LEN, access, libc::MAP_SHARED, fd, 0);
            assert_ne!(map, libc::MAP_FAILED);
            map.cast::<u8>().write_bytes(7, LEN);
            libc::munmap(map, LEN);
        }
        put_time_back(&file);
        let _open = stays_open.then_some(file);
        assert_noticed(&it, &buffer);
    }
    Ok(())
}

#[test]
fn reads_that_race_an_overwrite_give_the_old_bytes_or_an_error() {
    let it = Fixture::new(0, MIB);
    for round in 0..30 {
        let (path, buffer) = lend(&it, &round.to_string());
        let writer = thread::spawn(move || overwrite(&path));
        loop {
            let was_written = writer.is_finished();
            match buffer.read_host() {
                Ok(bytes) => assert!(!was_written && *bytes == pattern(LEN, 1)),
                Err(Error::FileChanged { .. }) => break,
                Err(other) => panic!("{other}"),
            }
            buffer.move_to(Tier::File).wait().unwrap();
        }
        writer.join().unwrap();
    }
}

#[test]
fn without_inotify_an_overwrite_is_still_noticed() {
    if !in_own_process(|_| {}) || !exhaust_watches() {
        return;
    }
    let it = Fixture::new(MIB, 0);
    let ((_, kept), (path, overwritten)) = (lend(&it, "kept"), lend(&it, "overwritten"));
    let _open = overwrite(&path);
    HARMLESS[6](&path);
    it.assert_holds(&kept, 1);
    assert_noticed(&it, &overwritten);
    assert!(it.took(FallbackKind::Unwatched));
}

#[test]
fn a_forked_child_with_a_store_of_its_own_takes_none_of_its_parents_events() {
    if !in_own_process(|test| _ = test.env("MEMLANE_BACKEND", "host")) {
        return;
    }
    let it = Fixture::new(MIB, 0);
    let (path, buffer) = lend(&it, "parents");
    let _open = overwrite(&path);
    let play = || {
        let own = Fixture::new(MIB, 0);
        own.assert_holds(&lend(&own, "childs").1, 1);
    };
    let mut status = -1;
    // SAFETY: the child takes no lock of another thread's, and the alarm ends it if it hangs.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(30);
                libc::_exit(std::panic::catch_unwind(play).is_err().into())
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    assert_eq!(status, 0);
    assert_noticed(&it, &buffer);
}
