//! Reading a buffer into ordinary memory, and filling one from it.

use std::time::Duration;

use device_backend::testing::{
    pattern,
    weights::{Float, normal},
};
use fastrand::Rng;
use tiered_storage::{
    Buffer, Error, FallbackKind, Tier,
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, MIB, Outcome, TIERS};

const LEN: usize = 2 * MIB + 4322;

#[track_caller]
fn assert_reads(buffer: &Buffer, bytes: &[u8], rng: &mut Rng) {
    let len = bytes.len();
    let random = (0..6).map(|_| rng.usize(..=len)).map(|at| at..len.min(at + at % 99_999));
    for range in random.chain([0..len, 0..0, len..len, len / 3..len]) {
        let mut out = vec![7; range.len()];
        buffer.read_into(range.start, &mut out).unwrap();
        assert!(out == bytes[range.clone()], "{range:?}");
    }
}

#[test]
fn any_range_is_read_from_any_tier_coded_or_not_and_nothing_stays() -> Outcome {
    let (it, mut rng) = (Fixture::new(4 * MIB, 4 * MIB), Rng::with_seed(1));
    for (bytes, shrinks) in [(pattern(LEN, 1), false), (normal(Float::Bf16, LEN, 1), true)] {
        for tier in TIERS {
            let buffer = it.holding(Tier::Device, &bytes);
            buffer.move_to(tier).wait()?;
            let (state, used) = (buffer.state(), it.used());
            let is_coded = shrinks && tier != Tier::Device && !it.took(FallbackKind::Uncoded);
            assert_eq!(used[tier as usize] < LEN, is_coded);
            assert_reads(&buffer, &bytes, &mut rng);
            assert_eq!((buffer.state().tier(), it.used()), (state.tier(), used));
            buffer.discard().wait()?;
        }
    }
    Ok(())
}

#[test]
fn bytes_go_to_the_host_while_it_has_room_and_then_straight_to_the_spill() -> Outcome {
    let (it, mut rng) = (Fixture::new(0, 5 * MIB), Rng::with_seed(1));
    let lens = [(LEN, Tier::Host), (LEN, Tier::Host), (LEN, Tier::File), (9, Tier::Host)];
    let mut buffers = Vec::new();
    for (len, tier) in lens.into_iter().chain([(6 * MIB, Tier::File), (0, Tier::Host)]) {
        let buffer = it.store.buffer(len)?;
        buffer.write_from(&pattern(len, buffers.len() as u64))?;
        buffers.push((buffer, tier));
    }
    // Its old bytes make room for the new.
    buffers[0].0.write_from(&pattern(LEN, 0))?;
    for ((buffer, tier), seed) in buffers.iter().zip(0..) {
        assert_eq!(buffer.state().tier(), Some(*tier));
        assert_reads(buffer, &pattern(buffer.len(), seed), &mut rng);
    }
    assert_eq!((it.store.stats().evictions(), it.moved(Tier::Device, Tier::File)), (0, 0));
    Ok(())
}

#[test]
fn a_part_of_a_spill_is_read_by_itself_and_failures_are_reported() -> Outcome {
    let disk = IoFaults::new();
    let it = Fixture::with(0, 0, |it| it.io_faults(&disk));
    let (buffer, bytes, mut out) = (it.store.buffer(LEN)?, pattern(LEN, 1), [0; 9]);
    disk.fail_nth(Io::Write, 1);
    assert!(matches!(buffer.write_from(&bytes), Err(Error::Io { .. })));
    assert!(matches!(buffer.read_into(0, &mut out), Err(Error::Empty { .. })));
    buffer.write_from(&bytes)?;
    buffer.read_into(MIB + 5, &mut out)?;
    assert_eq!((&out[..], disk.bytes(Io::Read)), (&bytes[MIB + 5..][..9], 1 << 20));
    disk.fail_nth(Io::Read, 0);
    assert!(matches!(buffer.read_into(0, &mut out), Err(Error::Io { .. })));
    Ok(())
}

#[test]
fn bad_lengths_leases_and_a_lack_of_room_are_refused() -> Outcome {
    let it = Fixture::build(MIB, MIB, |it, _| it.lease_timeout(Duration::from_millis(20)));
    let (buffer, mut out) = (it.filled(9, 1), [0; 9]);
    for offset in [1, usize::MAX] {
        assert!(matches!(buffer.read_into(offset, &mut out), Err(Error::Invalid(_))));
    }
    assert!(matches!(buffer.write_from(&[0; 8]), Err(Error::Invalid(_))));
    let lease = buffer.write(&it.stream)?;
    assert!(matches!(buffer.read_into(0, &mut out), Err(Error::Leased { .. })));
    assert!(matches!(buffer.write_from(&out), Err(Error::Leased { .. })));
    drop(lease);
    it.assert_holds(&buffer, 1);
    let outcome = it.store.buffer(LEN)?.write_from(&pattern(LEN, 1));
    assert!(matches!(outcome, Err(Error::TooLarge { tier: Tier::Host, .. })));
    Ok(())
}

#[test]
fn rows_are_read_in_any_order_from_any_tier_and_no_stored_byte_twice() -> Outcome {
    let (it, mut rng) = (Fixture::new(4 * MIB, 4 * MIB), Rng::with_seed(2));
    let read = || it.store.stats().moved_stored(Tier::File, Tier::Host);
    for bytes in [pattern(LEN, 1), normal(Float::Bf16, LEN, 1)] {
        for tier in TIERS {
            let buffer = it.holding(Tier::Device, &bytes);
            buffer.move_to(tier).wait()?;
            for (count, len) in [(0, 0), (3, 0), (1, LEN), (5, 70_001), (200, 300)] {
                let mut starts: Vec<_> = (0..count).map(|_| rng.usize(..=LEN - len)).collect();
                starts.extend_from_within(..count / 2);
                let (mut out, before) = (vec![7; starts.len() * len], read());
                buffer.read_rows_into(&starts, &mut out)?;
                let rows: Vec<_> = starts.iter().map(|&start| &bytes[start..][..len]).collect();
                assert!(out == rows.concat(), "{count} rows of {len} from {tier}");
                assert!(read() - before <= LEN as u64);
            }
            for (starts, total) in [(&[0, 1][..], 3), (&[], 1), (&[LEN], 1), (&[usize::MAX], 1)] {
                let refused = buffer.read_rows_into(starts, &mut vec![0; total]);
                assert!(matches!(refused, Err(Error::Invalid(_))), "{refused:?}");
            }
            buffer.discard().wait()?;
        }
    }
    Ok(())
}
