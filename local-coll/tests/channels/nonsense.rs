//! A peer that writes nonsense into a ring's control words.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use fastrand::Rng;

use crate::{
    DESCRIPTORS, KIB, RING,
    job::{all_cases_at_once, assert_works, finish},
    side::{Side, ends},
};

/// Offsets in a ring.
const KEY: usize = 522;
const FLAGS: [usize; 4] = [0, 128, 136, 144];
const FIRST_DESCRIPTOR: usize = 4 * KIB;

const LENS: [usize; 5] = [8, 0, 3 * KIB, 40 * KIB, RING + 1];

/// The address of the ring that holds `key`, in the mapping that lasts as long as the group.
fn find_ring(key: &str) -> usize {
    let (maps, memory) = (fs::read_to_string("/proc/self/maps"), File::open("/proc/self/mem"));
    let (maps, memory) = (maps.unwrap(), memory.unwrap());
    let shares = maps.lines().filter(|line| line.contains("memlane-buffers")).map(|line| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    });
    let mut starts = shares
        .filter(|share| share.len() > 1 << 30)
        .flat_map(|share| share.step_by(64 * KIB).take(1000));
    let has_key = |start: &usize| {
        let mut found = vec![0; key.len()];
        memory.read_exact_at(&mut found, (start + KEY) as u64).is_ok() && found == key.as_bytes()
    };
    starts.find(has_key).expect("the ring is mapped")
}

fn scribble(ring: usize, rng: &mut Rng) {
    let descriptors = usize::try_from(DESCRIPTORS).unwrap();
    let offset = match rng.usize(..40) {
        flag @ 0..4 => FLAGS[flag],
        _ => FIRST_DESCRIPTOR + 256 * rng.usize(..descriptors) + 8 * rng.usize(..5),
    };
    // SAFETY: the ring stays mapped, and the crate must bear any peer's writes to it.
    let word = unsafe { &*ptr::with_exposed_provenance::<AtomicU64>(ring + offset) };
    // One wrong bit gets past more checks than a wrong word does.
    match rng.u8(..4) {
        0 => word.store([0, u64::MAX, 1 << 63, rng.u64(..)][rng.usize(..4)], Relaxed),
        1 => _ = word.fetch_xor(1 << rng.u8(..64), Relaxed),
        _ => _ = word.fetch_xor(1 << (8 * rng.u8(..4) + rng.u8(..2)), Relaxed),
    }
}

#[test]
fn nonsense_in_a_ring_gives_errors_or_data_and_no_crash_or_hang() {
    all_cases_at_once(
        [(false, 4), (false, 120), (true, 40)],
        |me, &(is_device, burst)| {
            let (mut group, side) = (me.join(), Side::new(is_device));
            let mut errors = 0;
            for seed in 0..24 {
                eprintln!("seed {seed}");
                let key = format!("nonsense {seed}.");
                side.pass(&group, &key, 8, 0);
                let (ring, mut rng) = (find_ring(&key), Rng::with_seed(seed + 100 * burst));
                group.barrier().unwrap();
                // Nonsense can look like a peer that never comes. Any error will do.
                let ((sender, receiver), timeout) = (ends(&group, &key), Duration::from_millis(30));
                let (sender, receiver) =
                    (sender.with_timeout(timeout), receiver.with_timeout(timeout));
                let result = LENS.into_iter().cycle().take(100).try_for_each(|len| {
                    if me.rank == 0 {
                        return side.send(&sender, len, seed);
                    }
                    // So that there is a pushed frame to hit.
                    receiver.peek()?;
                    (0..burst).for_each(|_| scribble(ring, &mut rng));
                    let (spec, data) = side.recv(&receiver, RING + 1)?;
                    assert!(spec.bytes() <= data.len());
                    Ok(())
                });
                errors += usize::from(result.is_err());
            }
            assert!(errors > 0, "the nonsense missed the rings");
            side.pass(&group, "clean", RING + 1, 0);
            assert_works(&mut group);
        },
        |job, _| finish(job.start_all(2)),
    );
}
