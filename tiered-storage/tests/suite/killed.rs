//! A process that is killed leaves nothing in its spill directories, or a name that the next use
//! removes.

use std::{path::Path, time::Duration};

use device_backend::testing::{in_own_process, skip};
use tiered_storage::{Device, Store, Tier};

use crate::{
    fixture::{MIB, scratch},
    sandbox::{Syscall, Victim, can_filter, names_in},
};

const SPILL_DIRS: [&str; 2] = ["first", "second"];
const ROLES: [&str; 3] = ["building", "spilling", "loading"];

fn build(device: &Device, root: &Path) -> Store {
    let builder = Store::builder(device).device_budget(4 << 20).ring_size(2 << 20);
    SPILL_DIRS.iter().fold(builder, |it, dir| it.spill_dir(root.join(dir))).build().unwrap()
}

fn left_in(root: &Path) -> Vec<String> {
    names_in(root).iter().flat_map(|dir| names_in(&root.join(dir))).collect()
}

fn work(victim: &Victim) {
    let device = Device::auto().unwrap();
    let (store, stream) = (build(&device, &victim.dir), device.stream().unwrap());
    let spill = || {
        let buffer = store.buffer(3 * MIB).unwrap();
        drop(buffer.write(&stream).unwrap());
        buffer.move_to(Tier::File).wait().unwrap();
        buffer
    };
    let mut buffers = vec![spill(), spill()];
    victim.repeat(|| match &*victim.role {
        "building" => drop(build(&device, &victim.dir)),
        "spilling" if buffers.len() < 16 => buffers.push(spill()),
        "spilling" => buffers.clear(),
        // Only one fits the device, so each read is a load.
        _ => buffers.iter().for_each(|buffer| drop(buffer.read(&stream).unwrap())),
    });
}

fn kill_at_random_moments(root: &Path, seed: u64, mut check: impl FnMut(&str)) {
    let mut random = fastrand::Rng::with_seed(seed);
    for role in ROLES.repeat(4) {
        Victim::kill_after(role, root, Duration::from_micros(random.u64(..40_000)));
        check(role);
    }
}

#[test]
fn sigkill_leaves_the_spill_directories_empty() {
    if let Some(victim) = Victim::current() {
        return work(&victim);
    }
    let root = scratch();
    if let Err(reason) = tiered_storage::probe(root.path()).unwrap().tmpfile() {
        return skip(reason);
    }
    kill_at_random_moments(root.path(), 1, |role| {
        assert_eq!(left_in(root.path()), [""; 0], "killed while {role}");
    });
}

#[test]
fn without_nameless_files_sigkill_leaves_nothing_past_the_next_use() {
    if let Some(victim) = Victim::current() {
        return work(&victim);
    }
    // The victims inherit the filter.
    if !in_own_process(|_| {}) || !Syscall::Tmpfile.refuse() {
        return;
    }
    let (root, device) = (scratch(), Device::auto().unwrap());
    kill_at_random_moments(root.path(), 2, |role| {
        if role == "building" {
            drop(build(&device, root.path()));
        }
        assert_eq!(left_in(root.path()), [""; 0], "killed while {role}");
    });
}

/// A random moment seldom falls between the making of the name and its removal. This one does.
#[test]
fn a_name_that_death_left_is_removed_by_the_next_use() {
    if let Some(victim) = Victim::current() {
        // The driver starts first, since it may remove files of its own.
        let _device = Device::auto().unwrap();
        assert!(Syscall::Tmpfile.refuse());
        if victim.role == "dying" {
            Syscall::Unlink.die_at();
        }
        return work(&victim);
    }
    let root = scratch();
    if !can_filter() {
        return;
    }
    Victim::run_to_its_death("dying", root.path());
    assert_eq!(left_in(root.path()).len(), 1);
    Victim::kill_after("loading", root.path(), Duration::ZERO);
    assert_eq!(left_in(root.path()), [""; 0]);
}
