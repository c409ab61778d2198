//! A kernel that really refuses a fast path: the store says so, and moves the same bytes.

use std::{env, io, ptr};

use device_backend::testing::in_own_process;
use tiered_storage::{FallbackKind, Tier};

use crate::{
    fixture::{Fixture, MIB},
    sandbox::{Syscall, names_in},
};

fn assert_works_with(kind: FallbackKind) {
    let it = Fixture::new(4 * MIB, 4 * MIB);
    for (seed, tier) in (0..).zip([Tier::Device, Tier::Host]) {
        let buffer = it.filled_in(tier, 3 * MIB + 77, seed);
        buffer.move_to(Tier::File).wait().unwrap();
        buffer.move_to(tier).wait().unwrap();
        it.assert_holds(&buffer, seed);
    }
    let stats = it.store.stats();
    assert!(stats.fallbacks().iter().any(|taken| taken.kind() == kind), "{:?}", stats.fallbacks());
    assert_eq!(names_in(it.dir.path()), [""; 0]);
}

/// Under `cargo xtask test --refuse-io-uring`, this proves that the inherited filter bites.
#[test]
fn without_io_uring_threads_do_the_work() {
    let is_inherited = env::var_os("MEMLANE_TEST_IO_URING_REFUSED").is_some();
    if is_inherited || (in_own_process(|_| {}) && Syscall::IoUring.refuse()) {
        // SAFETY: a kernel that lets the call through answers `EFAULT` to the null pointer.
        unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, ptr::null_mut::<u8>()) };
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
        assert_works_with(FallbackKind::Threads);
    }
}

#[test]
fn without_direct_io_the_page_cache_is_used() {
    if in_own_process(|_| {}) && Syscall::DirectIo.refuse() {
        assert_works_with(FallbackKind::BufferedIo);
    }
}

#[test]
fn without_fallocate_the_file_still_grows() {
    if in_own_process(|_| {}) && Syscall::Fallocate.refuse() {
        assert_works_with(FallbackKind::NoPreallocation);
    }
}

#[test]
fn without_nameless_files_the_name_goes_at_once() {
    if in_own_process(|_| {}) && Syscall::Tmpfile.refuse() {
        assert_works_with(FallbackKind::NamedSpillFile);
    }
}
