//! A peer that writes nonsense into the group's memory.

use std::{
    ptr,
    sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    thread,
    time::Duration,
};

use fastrand::Rng;
use local_coll::{Group, Op, Result};

use crate::{
    KIB,
    checker::storage,
    job::{all_cases_at_once, assert_works, finish, group_mapping},
};

const HEADER: usize = 4 * KIB;
const CONTROL: usize = 4 * KIB;

/// Calls of every size class until one fails. Results aren't checked: nonsense may lie in the data.
fn call_until_failure(group: &mut Group, data: &mut [u32], first: usize) -> Result<()> {
    let input = vec![0; data.len()];
    for round in first.. {
        let part = [2, 500, 8 * KIB, data.len() / 3][round % 4];
        let (input, data) = (&input[..3 * part], &mut data[..3 * part]);
        match round % 5 {
            0 => group.all_reduce(data, Op::Sum),
            1 => group.all_to_all_into(input, data),
            2 => group.all_to_all_uneven_into(input, data, &[part; 3], &[part; 3]),
            3 => group.all_gather_uneven(data, &[part - 1, part, part + 1]),
            _ => group.broadcast(data, round % 3),
        }?;
    }
    Ok(())
}

/// Changes `burst` bytes at a time until told to stop. The group must outlive the call.
fn scribble(seed: u64, burst: usize, stop: &AtomicBool) {
    let mapping = group_mapping("self").expect("the group's memory is mapped");
    let start = usize::from_str_radix(mapping.split('-').next().unwrap(), 16).unwrap();
    let control = ptr::with_exposed_provenance::<[AtomicU8; CONTROL]>(start + HEADER);
    // SAFETY: the lines stay mapped, and the crate must bear any peer's writes to them.
    let (control, mut rng) = (unsafe { &*control }, Rng::with_seed(seed));
    while !stop.load(Relaxed) {
        for _ in 0..burst {
            // One wrong bit gets past more checks than a wrong byte does.
            let change = if rng.bool() { 1 << rng.u8(..8) } else { rng.u8(..) };
            control[rng.usize(..CONTROL)].fetch_xor(change, Relaxed);
        }
        thread::sleep(Duration::from_micros(50));
    }
}

#[test]
fn nonsense_in_the_control_lines_gives_errors_and_no_crash_or_hang() {
    all_cases_at_once(
        [1, 16, 4 * CONTROL],
        |me, &burst| {
            for seed in 0..30 {
                eprintln!("seed {seed}");
                let mut group = me.join();
                let mut data = storage(&group, 3 * 256 * KIB, seed % 2 == 0);
                // Nonsense can look like a rank that never comes. Any error will do.
                group.set_timeout(Duration::from_millis(200));
                let (all_have_joined, stop) = (group.barrier().is_ok(), AtomicBool::new(false));
                thread::scope(|scope| {
                    if all_have_joined && me.rank == seed % 3 {
                        scope.spawn(|| scribble(seed as u64, burst, &stop));
                    }
                    let result = call_until_failure(&mut group, &mut data, seed);
                    stop.store(true, Relaxed);
                    assert!(!result.unwrap_err().to_string().is_empty());
                });
            }
            assert_works(&mut me.join());
        },
        |job, _| finish(job.start_all(3)),
    );
}
