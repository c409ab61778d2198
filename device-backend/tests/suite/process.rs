//! The helpers for forks and for the limit on a file's size, each in a process of its own.

use std::{
    fs::File,
    os::{
        fd::{AsFd, FromRawFd},
        unix::fs::MetadataExt,
    },
    sync::{Mutex, MutexGuard, mpsc},
    thread,
    time::Duration,
};

use device_backend::{
    Device, Error,
    process::{ReserveFailure, hold_across_forks, reserve_pages},
    testing::in_own_process,
};

const MIB: usize = 1 << 20;

#[test]
fn a_child_finds_a_lock_free_that_another_thread_held() {
    static VALUE: Mutex<u8> = Mutex::new(0);
    if !in_own_process(|_| ()) {
        return;
    }
    for _ in 0..2 {
        hold_across_forks!(MutexGuard<'static, u8> = VALUE.lock().unwrap(), |mut it| *it += 10);
    }
    let (locked, is_locked) = mpsc::channel();
    let holder = thread::spawn(move || {
        let mut value = VALUE.lock().unwrap();
        locked.send(()).unwrap();
        thread::sleep(Duration::from_millis(100));
        *value = 1;
    });
    is_locked.recv().unwrap();
    let mut status = 0;
    // SAFETY: the child only tries a lock, and ends without unwinding. The alarm makes a hang a failure.
    unsafe {
        libc::alarm(20);
        if libc::fork() == 0 {
            libc::_exit(VALUE.try_lock().map_or(0, |it| *it).into());
        }
        libc::wait(&raw mut status);
    }
    holder.join().unwrap();
    assert_eq!((libc::WEXITSTATUS(status), *VALUE.try_lock().unwrap()), (11, 1));
}

fn memfd() -> File {
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    unsafe {
        let fd = libc::memfd_create(c"test".as_ptr(), 0);
        assert!(fd >= 0);
        File::from_raw_fd(fd)
    }
}

#[test]
fn growing_a_file_past_the_limit_is_an_error_and_filling_a_longer_one_is_not() {
    if !in_own_process(|_| ()) {
        return;
    }
    let [empty, long] = [(); 2].map(|()| memfd());
    long.set_len(4 * MIB as u64).unwrap();
    let limit = libc::rlimit { rlim_cur: MIB as u64, rlim_max: MIB as u64 };
    // SAFETY: `limit` is readable.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &raw const limit) }, 0);

    let refused = reserve_pages(empty.as_fd(), 1, MIB);
    assert!(matches!(refused, Err(ReserveFailure::FileSizeLimit(it)) if it == MIB as u64));
    reserve_pages(empty.as_fd(), 0, MIB).unwrap();
    reserve_pages(long.as_fd(), 2 * MIB as u64, 2 * MIB).unwrap();
    assert_eq!(long.metadata().unwrap().blocks() * 512, 2 * MIB as u64);

    let error = Device::host().alloc_exported(4 * MIB).unwrap_err();
    assert!(matches!(&error, Error::Unsupported { reason, .. } if reason.contains("ulimit -f")));
}
