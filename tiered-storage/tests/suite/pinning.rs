//! How the host tier gets its memory, and where the store's threads run.

use std::fs;

use device_backend::{
    driver_lock,
    testing::{Call, host_on_node, in_own_process, skip},
};
use tiered_storage::{Coding, Store, Tier};

use crate::fixture::{Fixture, MIB, Outcome, eventually, scratch};

/// A line of a thread's or the process's `status`.
fn status(dir: &str, key: &str) -> Option<String> {
    let text = fs::read_to_string(format!("{dir}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().into()))
}

/// Each of the process's threads, with the CPUs that it may use.
fn threads() -> Vec<(String, String)> {
    let describe = |task: fs::DirEntry| {
        let dir = task.path().display().to_string();
        status(&dir, "Name:").zip(status(&dir, "Cpus_allowed_list:"))
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(describe).collect()
}

#[test]
fn the_stores_threads_keep_to_the_node_and_the_callers_are_left_alone() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let own_cpus = || status("/proc/thread-self", "Cpus_allowed_list:").unwrap();
    let all = own_cpus();
    let Some((first, _)) = all.split_once(['-', ',']) else {
        skip("only one CPU is allowed");
        return Ok(());
    };
    let (device, dir) = (host_on_node(0, &[first.parse()?]), scratch());
    let builder = Store::builder(&device).host_budget(16 << 20).ring_size(0).io_uring(false);
    let store = builder.spill_dir(dir.path()).build()?;
    let buffer = store.buffer(4 * MIB)?;
    buffer.write_host()?.fill(1);
    buffer.move_to(Tier::File).wait()?;

    let names = ["memlane-store", "memlane-pin", "memlane-disk", "memlane-io", "memlane-core"];
    eventually("each of the store's threads has moved", || {
        let mut ours = threads();
        ours.retain(|(name, _)| names.contains(&name.as_str()));
        names[..4].iter().all(|name| ours.iter().any(|it| it.0 == *name))
            && ours.iter().all(|(_, cpus)| cpus == first)
    });
    assert_eq!(own_cpus(), all);
    Ok(())
}

#[test]
fn later_slabs_get_their_pages_while_the_first_waits_for_the_driver() -> Outcome {
    const SLAB: usize = 16 * MIB;
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    if std::thread::available_parallelism()?.get() < 2 {
        skip("only one CPU is allowed");
        return Ok(());
    }
    let it = Fixture::with(4 * SLAB, 1 << 30, |it| it.coding(Coding::Never));
    let resident = || {
        let kib = status("/proc/self", "RssAnon:").unwrap();
        kib.trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    };
    let buffers = [0, 1, 2, 3].map(|seed| it.filled(SLAB, seed));
    let (before, pins) = (resident(), it.faults.calls(Call::Register));

    let guard = driver_lock::lock();
    let moved = it.store.move_to(&buffers, Tier::Host);
    eventually("every slab has its pages", || resident() >= before + 4 * SLAB - SLAB / 2);
    assert_eq!(it.faults.calls(Call::Register), pins);
    drop(guard);
    moved.wait()?;
    buffers.iter().zip(0..).for_each(|(buffer, seed)| it.assert_holds(buffer, seed));
    Ok(())
}
