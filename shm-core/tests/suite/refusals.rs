//! What is refused, and that it leaves nothing behind.

use std::{
    fs::{self, File},
    os::{
        fd::AsFd,
        unix::fs::{chown, symlink},
    },
    path::Path,
};

use device_backend::testing::{in_own_process, skip, with_memory_limit, with_own_tmpfs};
use shm_core::{Error, Segment};

use crate::{
    Outcome,
    peer::{LONG, NOW, Peer, name, path, role, say_and_stay},
};

const MIB: usize = 1 << 20;

#[test]
fn a_full_tmpfs_is_an_error_with_the_sizes_and_never_a_signal() -> Outcome {
    if !with_own_tmpfs(Path::new("/dev/shm"), 64 * MIB, |_| {}) {
        return Ok(());
    }
    let first = Segment::builder(40 * MIB).create()?;
    let error = Segment::builder(30 * MIB).name("second").create().unwrap_err();
    let Error::NoSpace { asked, free, total, place: "/dev/shm", .. } = error else {
        panic!("{error}")
    };
    assert_eq!([asked, free, total], [30 << 20, (24 << 20) - 4096, 64 << 20]);
    assert_eq!(fs::read_dir("/dev/shm")?.count(), 1);

    assert!(fs::write("/dev/shm/filler", vec![1; 30 * MIB]).is_err());
    first.write(0, &vec![1; 40 * MIB])?;
    assert!(matches!(Segment::builder(0).create(), Err(Error::NoSpace { free: 0, .. })));
    Segment::builder(100 * MIB).anonymous().create()?.write(100 * MIB - 1, &[1])?;
    Ok(())
}

#[test]
fn bad_names_sizes_and_counts_are_refused() -> Outcome {
    for name in ["", "a/b", "../up", "/kv", "a\0b", &"n".repeat(248)] {
        assert!(
            matches!(Segment::builder(1).name(name).create(), Err(Error::Invalid(_))),
            "{name:?}"
        );
        assert!(matches!(Segment::attach(name, LONG), Err(Error::Invalid(_))), "{name:?}");
        assert!(
            matches!(Segment::attach_async(name, LONG).wait(), Err(Error::Invalid(_))),
            "{name:?}"
        );
    }
    Segment::builder(1).name(format!("{:_<247}", name())).create()?;
    for builder in [usize::MAX, usize::MAX - 4095, 1 << 63].map(Segment::builder) {
        assert!(matches!(builder.huge_pages(true).create(), Err(Error::Invalid(_))));
    }
    assert!(matches!(Segment::builder(1 << 50).anonymous().create(), Err(Error::NoSpace { .. })));
    for builder in
        [Segment::builder(1).expect_peers(0), Segment::builder(1).anonymous().expect_peers(1)]
    {
        assert!(matches!(builder.create(), Err(Error::Invalid(_))));
    }
    Ok(())
}

#[test]
fn a_foreign_cut_or_newer_file_is_refused_and_left_alone() -> Outcome {
    let whole =
        Segment::builder(5000).name(name()).create().map(|_held| fs::read(path(&name())))??;
    let changed = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    for (bytes, says) in [
        (Vec::new(), "only 0 bytes"),
        (vec![7; 9000], "another program"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (changed(23, 0xff), "cut short"),
        (changed(8, 2), "version"),
    ] {
        fs::write(path(&name()), &bytes)?;
        let errors = [Segment::attach(&name(), LONG), Segment::builder(1).name(name()).create()];
        let after = fs::read(path(&name()));
        fs::remove_file(path(&name()))?;
        for error in errors.map(Result::unwrap_err) {
            assert!(
                matches!(error, Error::Foreign { .. }) && error.to_string().contains(says),
                "{error}"
            );
        }
        assert!(after? == bytes);
    }

    let target = Segment::builder(1).create()?;
    symlink(path(target.name().unwrap()), path(&name()))?;
    let through_link = Segment::attach(&name(), LONG);
    fs::remove_file(path(&name()))?;
    assert!(matches!(through_link, Err(Error::Foreign { .. })));
    for fd in [File::open("/dev/null")?.into(), target.as_fd().try_clone_to_owned()?] {
        assert!(matches!(Segment::from_fd(fd), Err(Error::Foreign { .. })));
    }
    Ok(())
}

#[test]
fn a_failed_attach_gives_its_count_back() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let segment = Segment::builder(MIB).name(name()).expect_peers(1).create()?;
    let limit = |descriptors| {
        let limit = libc::rlimit { rlim_cur: descriptors, rlim_max: 100 };
        // SAFETY: the limit is readable.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) }, 0);
    };
    // Each limit lets the attach get one step further.
    let mut failures = 0;
    let peer = (0..100).find_map(|descriptors| {
        assert_eq!((segment.expected_peers(), segment.holders().ok()), (Some(1), Some(1)));
        limit(descriptors);
        Segment::attach(&name(), NOW).inspect_err(|_| failures += 1).ok()
    });
    assert!(peer.is_some() && failures > 2);
    assert_eq!((segment.expected_peers(), path(&name()).exists()), (Some(0), false));
    Ok(())
}

#[test]
fn another_user_can_neither_attach_nor_plant_a_segment() -> Outcome {
    const NOBODY: u32 = 65534;
    if role().is_some() {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
        let refusals = [Segment::attach(&name(), LONG), Segment::builder(1).name(name()).create()];
        let is_refused =
            refusals.iter().all(|it| matches!(it, Err(Error::NotOurs { user: NOBODY, .. })));
        say_and_stay(is_refused && File::open(path(&name())).is_err());
        return Ok(());
    }
    let segment = Segment::builder(1).name(name()).expect_peers(1).create()?;
    // The first call fails for every user but root, including the one who is `NOBODY`.
    if let Err(error) = [0, NOBODY].iter().try_for_each(|&it| chown(path(&name()), Some(it), None))
    {
        skip(format_args!("acting as another user needs root: {error}"));
        return Ok(());
    }
    assert!(matches!(Segment::attach(&name(), LONG), Err(Error::NotOurs { owner: NOBODY, .. })));
    chown(path(&name()), Some(0), None)?;
    assert_eq!(Peer::start("stranger").says(), "true");
    assert_eq!(segment.expected_peers(), Some(1));
    Ok(())
}

#[test]
fn a_segment_past_the_cgroups_limit_is_refused() {
    if with_memory_limit(128 << 20) {
        let create = || Segment::builder(80 << 20).anonymous().create();
        let first = create().unwrap();
        assert!(matches!(create(), Err(Error::NoSpace { total, .. }) if total == 128 << 20));
        drop(first);
        create().unwrap();
    }
}
