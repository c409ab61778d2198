//! Shared pools, and handles in other processes.

use std::env;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use device_backend::testing::{Gate, in_own_process, pattern, rerun_current_test, with_own_tmpfs};
use pool_alloc::{BlockHandle, Device, Error, Pool, Resolver, Segment, SegmentError};

use crate::{Outcome, device};

const HANDLES: &str = "MEMLANE_TEST_HANDLES";

#[track_caller]
fn assert_stale<T: std::fmt::Debug>(outcome: pool_alloc::Result<T>) {
    assert!(matches!(outcome, Err(Error::Stale { .. })), "{outcome:?}");
}

#[test]
fn another_process_resolves_a_handle_to_the_same_bytes_and_is_refused_a_stale_one() -> Outcome {
    if let Ok(text) = env::var(HANDLES) {
        let resolver = Resolver::new();
        let mut views = text.lines().map(|line| {
            let bytes: Vec<u8> = line.split(' ').map(|byte| byte.parse().unwrap()).collect();
            resolver.resolve(BlockHandle::from_bytes(&bytes)?)
        });
        assert_stale(views.next().ok_or("no handle")?);
        for (seed, view) in (0..).zip(views) {
            let view = view?;
            let mut found = vec![0; view.len()];
            view.read(0, &mut found)?;
            assert!(found == pattern(view.len(), seed));
            view.write(0, &pattern(view.len(), seed + 10))?;
            assert!(
                view.write(view.len(), &[0]).is_err()
                    && view.read(usize::MAX, &mut [0; 2]).is_err()
            );
        }
        return Ok(());
    }
    let (_turn, device, _) = device();
    let pool = Pool::shared(&device).capacity(1 << 20).grow_to(8 << 20).grow_by(1).build()?;
    // The next block has the same place and length.
    let mut handles = vec![pool.alloc(5000)?.export()?];
    let blocks = [5000, 0, 1, 3 << 20].map(|len| pool.alloc(len).unwrap());
    for (seed, block) in (0..).zip(&blocks) {
        block.write(0, &pattern(block.len(), seed))?;
        handles.push(block.export()?);
        assert_eq!(handles.last(), Some(&block.export()?));
    }
    let line =
        |it: &BlockHandle| it.to_bytes().iter().map(u8::to_string).collect::<Vec<_>>().join(" ");
    let text: Vec<_> = handles.iter().map(line).collect();
    let peer = rerun_current_test().env(HANDLES, text.join("\n")).output()?;
    assert!(peer.status.success(), "{}", String::from_utf8_lossy(&peer.stderr));
    for (seed, block) in (10..).zip(&blocks) {
        let mut found = vec![0; block.len()];
        block.read(0, &mut found)?;
        assert!(found == pattern(block.len(), seed) && block.write(block.len(), &[0]).is_err());
    }
    Ok(())
}

#[test]
fn a_handle_with_any_bit_changed_or_of_a_block_that_has_gone_is_refused() -> Outcome {
    let (_turn, device, _) = device();
    let (pool, resolver) = (Pool::shared(&device).capacity(1 << 16).build()?, Resolver::new());
    let blocks = [0; 4].map(|_| pool.alloc(512).unwrap());
    let handles = blocks.each_ref().map(|block| block.export().unwrap());
    let good = handles[1].to_bytes();
    for wrong in [&[], &good[..good.len() - 1], &good.repeat(2)[..]] {
        assert!(matches!(BlockHandle::from_bytes(wrong), Err(Error::Invalid(_))));
    }
    for bit in 0..8 * good.len() {
        let mut bytes = good.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        match BlockHandle::from_bytes(&bytes) {
            Ok(handle) if bit >= 64 => assert_stale(resolver.resolve(handle)),
            other => assert!(bit < 64 && matches!(other, Err(Error::Invalid(_))), "bit {bit}"),
        }
    }
    let view = resolver.resolve(handles[1])?;
    drop(blocks);
    let next_owner = pool.alloc(2048)?;
    assert_stale(view.read(0, &mut [0]));
    assert_stale(view.write(0, &[0]));
    drop((pool, next_owner));
    assert_stale(Resolver::new().resolve(handles[1]));
    Ok(())
}

#[test]
fn a_read_that_races_a_free_gives_the_blocks_bytes_or_an_error() -> Outcome {
    const LEN: usize = 1 << 20;
    let (_turn, device, _) = device();
    let segment = Segment::builder(2 * LEN).anonymous().create()?;
    let (pool, resolver) = (Pool::shared(&device).over(&segment).build()?, Resolver::new());
    resolver.add(segment);
    let ((sender, handles), has_read) = (mpsc::channel(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut found = vec![0; LEN];
            for (byte, handle) in handles {
                let Ok(view) = resolver.resolve(handle) else { continue };
                while view.read(0, &mut found).is_ok() {
                    has_read.store(true, Relaxed);
                    assert!(found[0] == byte && found[LEN - 1] == byte);
                }
            }
        });
        for byte in (0..=255).cycle().take(600) {
            let block = pool.alloc(LEN).unwrap();
            block.write(LEN - 1, &[byte]).and(block.write(0, &[byte])).unwrap();
            sender.send((byte, block.export().unwrap())).unwrap();
            thread::sleep(std::time::Duration::from_micros(200));
        }
        drop(sender);
    });
    assert!(has_read.into_inner());
    Ok(())
}

#[test]
fn a_shared_block_waits_for_the_device_work_of_its_last_owner() -> Outcome {
    let (_turn, device, _) = device();
    let (pool, stream) = (Pool::shared(&device).capacity(4096).build()?, device.stream()?);
    let (block, gate) = (pool.alloc_on(4096, &stream)?, Gate::hold(&stream)?);
    // SAFETY: the block is the stream's, so the pool orders its reuse.
    unsafe { stream.fill_raw(block.device_ptr(), 7, 4096) }?;
    drop(block);
    thread::spawn(move || (thread::sleep(std::time::Duration::from_millis(50)), gate.open()));
    let mut found = [0; 4096];
    pool.alloc_on(4096, &stream)?.read(0, &mut found)?;
    assert_eq!(found, [7; 4096]);
    Ok(())
}

#[test]
fn a_forked_child_that_drops_a_block_leaves_its_handle_good() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let block = Pool::shared(&Device::host()).capacity(4096).build()?.alloc(100)?;
    let (handle, mut status) = (block.export()?, -1);
    // SAFETY: no other thread holds a lock that the child takes.
    unsafe {
        match libc::fork() {
            0 => {
                drop(block);
                libc::_exit(0)
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    assert_eq!((status, Resolver::new().resolve(handle)?.len()), (0, 100));
    Ok(())
}

#[test]
fn a_full_tmpfs_is_an_error_and_a_trim_gives_its_room_back() -> Outcome {
    if !with_own_tmpfs(Path::new("/dev/shm"), 64 << 20, |_| {}) {
        return Ok(());
    }
    let pool = Pool::shared(&Device::auto()?).grow_to(1 << 30).build()?;
    let first = pool.alloc(40 << 20)?;
    assert!(matches!(pool.alloc(30 << 20), Err(Error::Segment(SegmentError::NoSpace { .. }))));
    drop(first);
    let second = pool.alloc(60 << 20)?;
    drop((pool, second));
    assert_eq!(std::fs::read_dir("/dev/shm")?.count(), 0);
    Ok(())
}

#[test]
fn a_resolver_lets_go_of_a_killed_owners_segment() -> Outcome {
    const OWNER: &str = "MEMLANE_TEST_OWNER";
    let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
    let block = pool.alloc(100)?;
    if env::var_os(OWNER).is_some() {
        io::stdout().write_all(&[b"\0", &block.export()?.to_bytes()[..]].concat())?;
        io::stdout().flush()?;
        let _ = io::stdin().read(&mut [0]);
        return Ok(());
    }
    let mut command = rerun_current_test();
    let mut owner = command.env(OWNER, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(owner.stdout.take().unwrap());
    let mut bytes = vec![0; block.export()?.to_bytes().len()];
    output.skip_until(0)?;
    output.read_exact(&mut bytes)?;
    let (resolver, handle) = (Resolver::new(), BlockHandle::from_bytes(&bytes)?);
    resolver.resolve(handle)?;
    owner.kill()?;
    owner.wait()?;

    resolver.resolve(block.export()?)?;
    shm_core::sweep()?;
    let path = format!("/dev/shm/memlane.{:032x}", u128::from_le_bytes(bytes[..16].try_into()?));
    let (is_left, resolves) = (Path::new(&path).exists(), Resolver::new().resolve(handle).is_ok());
    drop(resolver);
    shm_core::sweep()?;
    assert_eq!((is_left, resolves), (false, false));
    Ok(())
}

#[test]
fn a_named_segment_that_was_added_before_its_pool_stays_known() -> Outcome {
    let (device, resolver) = (Device::host(), Resolver::new());
    let segment =
        Segment::builder(1 << 20).name(format!("added-{}", std::process::id())).create()?;
    resolver.add(segment.clone());
    let other = Pool::shared(&device).capacity(4096).build()?.alloc(100)?;
    resolver.resolve(other.export()?)?;
    let block = Pool::shared(&device).over(&segment).build()?.alloc(100)?;
    resolver.resolve(block.export()?)?;
    Ok(())
}

#[test]
fn a_second_pool_over_a_segment_leaves_the_first_alone() -> Outcome {
    let (device, resolver) = (Device::host(), Resolver::new());
    let segment = Segment::builder(1 << 20).anonymous().create()?;
    resolver.add(segment.clone());
    let first = Pool::shared(&device).over(&segment).build()?.alloc(1)?;
    first.write(0, &[1])?;
    let handle = first.export()?;
    assert!(matches!(Pool::shared(&device).over(&segment).build(), Err(Error::Invalid(_))));
    let mut found = [0];
    first.read(0, &mut found)?;
    assert_eq!((found, resolver.resolve(handle).is_ok()), ([1], true));
    Ok(())
}

#[test]
fn a_forked_child_cannot_export_its_parents_block() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let pool = Pool::shared(&Device::host()).capacity(4096).build()?;
    let (block, (mut reader, mut writer)) = (pool.alloc(100)?, io::pipe()?);
    // SAFETY: no other thread holds a lock that the child takes.
    unsafe {
        match libc::fork() {
            0 => {
                let _ = block.export().map(|handle| writer.write_all(&handle.to_bytes()));
                libc::_exit(0)
            }
            child => libc::waitpid(child, std::ptr::null_mut(), 0),
        }
    };
    drop((block, writer));
    assert!(reader.read_exact(&mut [0]).is_err(), "the parent's drop can't revoke that handle");
    Ok(())
}

#[test]
fn a_forked_child_cannot_allocate_from_its_parents_pool() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let (pool, mut status) = (Pool::shared(&Device::host()).capacity(4096).build()?, -1);
    // SAFETY: no other thread holds a lock that the child takes.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(pool.alloc(100).is_ok().into()),
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    assert_eq!(status, 0);
    pool.alloc(100)?;
    Ok(())
}
