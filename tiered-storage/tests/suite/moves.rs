use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake},
    thread::{self, Thread},
};

use device_backend::{
    Address,
    testing::{Call, Gate, pattern},
};
use tiered_storage::{
    Error,
    Tier::{Device, File, Host},
};

use crate::fixture::{Fixture, HEAD_START, MIB, Outcome, TIERS};

/// From the device, each of the six routes once.
const TOUR: [tiered_storage::Tier; 6] = [Host, File, Device, File, Host, Device];

#[test]
fn every_size_takes_every_route_and_gives_back_the_memory_that_it_left() -> Outcome {
    for (io_uring, direct) in [(true, true), (false, false)] {
        let it = Fixture::with(32 * MIB, 32 * MIB, |it| it.io_uring(io_uring).direct_io(direct));
        for len in [0, 1, 4095, 4097, 28_824_000] {
            let (buffer, mut from) = (it.filled(len, len as u64), Device);
            for to in TOUR {
                let before = it.moved(from, to);
                buffer.move_to(to).wait()?;
                let state = buffer.state();
                assert_eq!((state.tier(), state.moving()), (Some(to), None));
                assert_eq!(it.moved(from, to) - before, len);
                for (tier, used) in TIERS.into_iter().zip(it.used()) {
                    assert_eq!(state.is_in(tier), tier == to);
                    let expected = if tier == to { len..len + 512 } else { 0..1 };
                    assert!(expected.contains(&used), "{used} in {tier} after {from} to {to}");
                }
                from = to;
            }
            it.assert_holds(&buffer, len as u64);
        }
    }
    Ok(())
}

#[test]
#[ignore = "slow: moves more than 4 GiB six times"]
fn a_buffer_over_4_gib_takes_every_route() -> Outcome {
    const LEN: usize = (4 << 30) + 4097;
    const PIECE: usize = 64 * MIB;
    let it = Fixture::with(LEN, LEN, |it| it.ring_size(64 << 20));
    let (buffer, base) = (it.store.buffer(LEN)?, pattern(PIECE + 100, 1));
    // Each piece is the pattern at another shift, so that a wrapped offset can't pass.
    let piece = |index: usize, len: usize| &base[index..index + len];
    for (index, chunk) in buffer.write_host()?.chunks_mut(PIECE).enumerate() {
        chunk.copy_from_slice(piece(index, chunk.len()));
    }
    for to in [Device, File, Host, File, Device] {
        buffer.move_to(to).wait()?;
        assert_eq!(buffer.state().tier(), Some(to));
        // Neither tier may get by on the bytes that it held before.
        if to == File {
            drop(it.store.buffer(LEN)?.write_host()?);
            drop(it.store.buffer(LEN)?.write(&it.stream)?);
        }
    }
    let lease = buffer.read_host()?;
    assert!(lease.chunks(PIECE).enumerate().all(|(n, chunk)| chunk == piece(n, chunk.len())));
    Ok(())
}

#[test]
fn a_buffer_ten_times_the_host_budget_goes_to_disk_and_back() -> Outcome {
    let it = Fixture::new(40 * MIB, 4 * MIB);
    let buffer = it.filled_in(File, 40 * MIB, 1);
    // Evicted by the first's return, so it too must pass the host by.
    let other = it.filled(40 * MIB, 2);
    it.assert_holds(&buffer, 1);
    it.assert_holds(&other, 2);
    assert!(matches!(buffer.move_to(Host).wait(), Err(Error::TooLarge { tier: Host, .. })));
    it.assert_holds(&buffer, 1);
    assert_eq!(it.store.stats().peak(Host), 0);
    Ok(())
}

#[test]
fn a_move_to_the_same_tier_does_nothing() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    for tier in TIERS {
        let buffer = it.filled_in(tier, 5000, 1);
        let look = || (buffer.state(), it.used(), it.written(), it.faults.calls(Call::Copy));
        let before = look();
        let moved = buffer.move_to(tier);
        assert!(moved.is_done());
        moved.wait()?;
        assert_eq!(look(), before);
    }
    let empty = it.store.buffer(10)?;
    empty.move_to(File).wait()?;
    assert_eq!(empty.state().tier(), None);
    Ok(())
}

#[test]
fn a_move_on_a_stream_waits_for_it_and_shows_in_the_state() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let (buffer, mut from) = (it.filled(MIB, 1), Device);
    for to in TOUR {
        let gate = Gate::hold(&it.stream)?;
        let moved = buffer.move_on(to, &it.stream);
        assert!(!moved.wait_timeout(HEAD_START));
        let state = buffer.state();
        assert_eq!(state.tier(), Some(from));
        assert_eq!(state.moving().map(|it| (it.from(), it.to())), Some((Some(from), to)));
        gate.open();
        moved.wait()?;
        from = to;
    }
    it.assert_holds(&buffer, 1);
    Ok(())
}

#[test]
fn moves_take_effect_in_the_order_in_which_they_were_made() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffer = it.filled(MIB, 1);
    let moves: Vec<_> = TOUR.iter().chain(&[File]).map(|&to| buffer.move_to(to)).collect();
    moves.into_iter().rev().try_for_each(|it| it.wait())?;
    assert_eq!((buffer.state().tier(), it.written()), (Some(File), 4 * MIB));
    it.assert_holds(&buffer, 1);
    Ok(())
}

#[test]
fn a_move_is_a_future_that_needs_only_a_waker() -> Outcome {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let it = Fixture::new(MIB, MIB);
    let buffer = it.filled(MIB, 1);
    let mut task = pin!(async {
        buffer.move_to(File).await?;
        Ok::<_, Error>(buffer.read_host_async().await?.to_vec())
    });
    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        match task.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(bytes) => break assert!(bytes? == pattern(MIB, 1)),
            Poll::Pending => thread::park(),
        }
    }
    Ok(())
}

#[test]
fn a_failed_copy_keeps_the_source_and_can_be_tried_again() -> Outcome {
    let it = Fixture::with(4 * MIB, 4 * MIB, |it| it.coding(tiered_storage::Coding::Never));
    for (from, to) in [(Device, Host), (Host, Device), (Device, File), (File, Device)] {
        let buffer = it.filled_in(from, 3 * MIB, 7);
        let before = (buffer.state(), it.used());
        it.faults.fail_nth(Call::Copy, 0);
        assert!(matches!(buffer.move_to(to).wait(), Err(Error::Device(_))));
        assert_eq!((buffer.state(), it.used()), before);
        buffer.move_to(to).wait()?;
        it.assert_holds(&buffer, 7);
    }
    Ok(())
}

#[test]
fn the_host_copy_outlives_a_device_that_is_lost_during_the_move() -> Outcome {
    let it = Fixture::new(MIB, MIB);
    let buffer = it.filled_in(Host, MIB, 1);
    let gate = Gate::hold(&it.stream)?;
    let moved = buffer.move_on(Device, &it.stream);
    it.faults.lose_device();
    gate.open();
    assert!(moved.wait().is_err());
    assert!(*buffer.read_host()? == pattern(MIB, 1));
    Ok(())
}

#[test]
fn a_slow_writer_is_waited_for_before_an_eviction_saves_its_bytes() -> Outcome {
    for host_budget in [MIB, 0] {
        let it = Fixture::new(MIB, host_budget);
        let (buffer, other, second) =
            (it.filled(MIB, 1), it.store.buffer(MIB)?, it.device.stream()?);
        let gate = Gate::hold(&it.stream)?;
        let lease = buffer.write(&it.stream)?;
        // SAFETY: queued on the lease's stream, before its drop.
        unsafe { it.stream.fill_raw(lease.ptr(), 0xee, MIB) }?;
        drop(lease);
        let evicting = other.write_async(&second);
        assert!(!evicting.wait_timeout(HEAD_START));
        gate.open();
        drop(evicting.wait()?);
        assert!(!buffer.state().is_in(Device));
        assert!(it.contents(&buffer) == vec![0xee; MIB]);
    }
    Ok(())
}

#[test]
fn a_slow_reader_sees_the_old_bytes_though_its_block_is_wanted() -> Outcome {
    for drops_the_buffer in [false, true] {
        let it = Fixture::new(MIB, 2 * MIB);
        let (next, buffer) = (it.filled_in(Host, MIB, 2), it.filled_in(Host, MIB, 1));
        let (seen, second) = (it.device.pinned(MIB)?, it.device.stream()?);
        let lease = buffer.read(&it.stream)?;
        let gate = Gate::hold(&it.stream)?;
        // SAFETY: queued on the lease's stream before its drop, and `seen` outlives the stream's work.
        unsafe {
            it.stream.copy_raw(Address::Host(seen.host_ptr()), Address::Device(lease.ptr()), MIB)
        }?;
        drop(lease);
        let _kept = (!drops_the_buffer).then_some(buffer);
        let reusing = next.read_async(&second);
        assert!(!reusing.wait_timeout(HEAD_START));
        gate.open();
        drop(reusing.wait()?);
        it.stream.synchronize()?;
        assert!(*seen == pattern(MIB, 1));
        it.assert_holds(&next, 2);
    }
    Ok(())
}
