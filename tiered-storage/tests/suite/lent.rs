//! The caller's own storage, and swapping and discarding contents.

use std::{fs, sync::Arc};

use device_backend::{
    DeviceMemory,
    testing::{Gate, pattern},
};
use tiered_storage::{Error, Tier};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, TIERS, eventually};

const LEN: usize = MIB + 321;

#[test]
fn lent_host_memory_costs_no_budget_is_never_written_and_is_let_go() -> Outcome {
    let it = Fixture::new(2 * MIB, 0);
    let mine = Arc::new(it.device.register(pattern(LEN, 1))?);
    let buffer = it.store.lend_host(mine.clone())?;
    assert_eq!((buffer.state().tier(), it.used()), (Some(Tier::Host), [0; 3]));
    assert_eq!(buffer.read_host()?.as_ptr(), mine.as_ptr());
    assert!(matches!(buffer.write_host(), Err(Error::ReadOnly { tier: Tier::Host, .. })));

    it.assert_holds(&buffer, 1);
    drop(it.filled(LEN, 2));
    assert_eq!((buffer.state().tier(), it.written()), (Some(Tier::Host), 0));
    it.fill(&buffer, 3);
    buffer.move_to(Tier::File).wait()?;
    it.assert_holds(&buffer, 3);
    eventually("the memory is let go", || Arc::strong_count(&mine) == 1);
    assert!(**mine == pattern(LEN, 1));
    Ok(())
}

#[test]
fn memory_that_is_lent_mutably_takes_writes_in_its_tier() -> Outcome {
    let it = Fixture::new(0, 0);
    let host = it.device.pinned(LEN)?;
    let (address, buffer) = (host.as_ptr(), it.store.lend_host_mut(host)?);
    buffer.write_host()?.fill(4);
    assert_eq!((buffer.read_host()?.as_ptr(), buffer.read_host()?[LEN - 1]), (address, 4));

    let mine = Arc::new(it.device.alloc(LEN)?);
    // SAFETY: `mine` keeps the memory, and is read only after the store's work has ended.
    let lent = unsafe { DeviceMemory::from_raw(&it.device, mine.ptr(), LEN, mine.clone()) };
    let buffer = it.store.lend_device_mut(lent, &it.stream)?;
    it.fill(&buffer, 5);
    drop(buffer);
    eventually("the memory is let go", || Arc::strong_count(&mine) == 1);
    let mut bytes = vec![0; LEN];
    it.stream.read(&mine, &mut bytes)?;
    assert!(bytes == pattern(LEN, 5));
    Ok(())
}

#[test]
fn lent_device_memory_is_read_only_after_the_work_on_its_stream() -> Outcome {
    let it = Fixture::new(2 * MIB, 2 * MIB);
    let mine = Arc::new(it.device.alloc(LEN)?);
    let gate = Gate::hold(&it.stream)?;
    // SAFETY: the memory outlives the move, which waits for this.
    unsafe { it.stream.fill_raw(mine.ptr(), 6, LEN) }?;
    let buffer = it.store.lend_device(mine.clone(), &it.stream)?;
    assert!(matches!(buffer.write(&it.stream), Err(Error::ReadOnly { tier: Tier::Device, .. })));
    let moved = buffer.move_to(Tier::Host);
    assert!(!moved.wait_timeout(HEAD_START));
    assert_eq!(Arc::strong_count(&mine), 2);
    gate.open();
    moved.wait()?;
    assert!(*buffer.read_host()? == [6; LEN]);
    eventually("the memory is let go", || Arc::strong_count(&mine) == 1);
    assert_ne!(buffer.write(&it.stream)?.ptr(), mine.ptr());
    Ok(())
}

#[test]
fn ranges_of_a_lent_file_are_read_and_never_written() -> Outcome {
    let it = Fixture::new(4 * MIB, 4 * MIB);
    let (path, bytes) = (it.dir.path().join("mine"), pattern(LEN, 1));
    fs::write(&path, &bytes)?;
    let buffers = it.store.lend_file(&path, [7..LEN as u64, 0..0, 3..5000])?;
    assert!(it.contents(&buffers[0]) == bytes[7..] && it.contents(&buffers[1]).is_empty());
    assert!(*buffers[2].read_host()? == bytes[3..5000]);
    it.fill(&buffers[0], 2);
    buffers[0].move_to(Tier::File).wait()?;
    it.assert_holds(&buffers[0], 2);
    it.store.discard(&buffers).wait()?;
    drop(buffers);
    assert!(fs::read(&path)? == bytes);

    for (start, end) in [(0, LEN as u64 + 1), (9, 8), (u64::MAX - 1, u64::MAX)] {
        let error = it.store.lend_file(&path, [0..1, start..end]).unwrap_err();
        assert!(error.to_string().contains("which has 1048897 bytes"), "{error}");
    }
    assert!(it.store.lend_file(it.dir.path(), []).is_err());
    Ok(())
}

#[test]
fn a_swap_exchanges_contents_in_every_tier_without_a_copy() -> Outcome {
    let it = Fixture::new(4 * MIB, 4 * MIB);
    for (first, second) in TIERS.into_iter().flat_map(|first| TIERS.map(|second| (first, second))) {
        let (a, b) = (it.filled_in(first, LEN, 1), it.filled_in(second, LEN, 2));
        let moved = it.written();
        a.swap(&b).wait()?;
        a.swap(&a).wait()?;
        assert_eq!([a.state().tier(), b.state().tier()], [Some(second), Some(first)]);
        assert_eq!(it.written(), moved);
        it.assert_holds(&a, 2);
        it.assert_holds(&b, 1);
    }
    Ok(())
}

#[test]
fn a_swap_and_a_discard_wait_for_a_lease() -> Outcome {
    let it = Fixture::with(4 * MIB, 0, |it| it.stable_budget(2 << 20));
    let (a, b) = (it.filled(LEN, 1), it.store.buffer(LEN)?);
    let lease = a.read(&it.stream)?;
    let swap = a.swap(&b);
    assert!(!swap.wait_timeout(HEAD_START));
    drop(lease);
    swap.wait()?;
    assert!(!a.state().has_data());

    let lease = b.read(&it.stream)?;
    let discard = b.discard();
    assert!(!discard.wait_timeout(HEAD_START) && b.state().has_data());
    drop(lease);
    discard.wait()?;
    assert_eq!((b.state().has_data(), it.used()), (false, [0; 3]));

    for other in [it.store.buffer(LEN + 1)?, it.store.build_buffer(LEN).stable().build()?] {
        assert!(matches!(a.swap(&other).wait(), Err(Error::Invalid(_))));
    }
    Ok(())
}
