use std::{fs, ptr, thread};

use super::*;
use crate::testing::{host_on_node, skip};

const GPU: &str = "0000:3b:00.0";

fn cpus(list: &str) -> Cpus {
    sysfs::parse_list(list).unwrap()
}

/// What is found in a sysfs with those nodes online, and that in the GPU's `numa_node`.
fn found(online: &str, numa_node: &str, pci_address: &str) -> Option<(usize, Cpus)> {
    let name = format!("memlane-numa-{}-{:?}", std::process::id(), thread::current().id());
    let sys = std::env::temp_dir().join(name);
    for (path, text) in [
        ("devices/system/node/online", online),
        ("devices/system/node/node0/cpulist", "0-15,32-47"),
        ("devices/system/node/node1/cpulist", "16-31,48-63"),
        ("devices/system/node/node4/cpulist", ""),
        (&format!("bus/pci/devices/{GPU}/numa_node"), numa_node),
    ] {
        fs::create_dir_all(sys.join(path).parent().unwrap()).unwrap();
        fs::write(sys.join(path), format!("{text}\n")).unwrap();
    }
    let node = Node::in_tree(&sys, pci_address);
    fs::remove_dir_all(sys).unwrap();
    node.map(|it| (it.id, it.cpus))
}

#[test]
fn the_node_is_found_however_the_driver_spells_the_address() {
    for address in [GPU, "0000:3B:00.0", "00000000:3B:00.0", "0:3b:0.0"] {
        assert_eq!(found("0-1", "1", address), Some((1, (16..32).chain(48..64).collect())));
    }
    assert_eq!(found("0-1,4", "4", GPU), Some((4, Cpus::new())));
}

#[test]
fn a_single_node_or_an_unknown_one_is_none() {
    for (online, node) in [("0", "0"), ("0-1", "-1"), ("0-1", "2"), ("0-1", ""), ("?", "1")] {
        assert_eq!(found(online, node, GPU), None, "{online} {node}");
    }
    for address in ["", "0000:3c:00.0", "3b:00.0", "../devices/0000:3b:00.0"] {
        assert_eq!(found("0-1", "1", address), None, "{address}");
    }
}

#[test]
fn a_gpu_has_an_address_that_can_be_looked_up() {
    let device = Device::auto().unwrap();
    let address = device.pci_address();
    let name = address.as_deref().and_then(sysfs::kernel_name);
    assert_eq!(name.is_some(), device.backend_name() != "host", "{address:?}");
}

#[test]
fn mutated_lists_give_only_numbers_that_linux_has() {
    crate::testing::fuzz::text(&["0-15,32-47\n", "3"], |text| {
        let found = sysfs::parse_list(text);
        found.inspect(|it| assert!(it.last().is_none_or(|&last| last < 8192))).is_some()
    });
}

#[test]
fn a_mask_is_only_narrowed_and_never_to_too_few() {
    let node = Node { id: 1, cpus: cpus("32-63"), least_cpus: LEAST_CPUS };
    for (allowed, kept) in [
        ("0-63", Some("32-63")),
        ("0-49", Some("32-49")),
        ("0-48", None),
        // Sixteen cores, of which half would have to do the work of all.
        ("24-39", None),
        ("0-31", None),
        ("32-63", None),
        ("40", None),
    ] {
        assert_eq!(node.cpus_within(&cpus(allowed)), kept.map(cpus), "{allowed}");
    }
}

#[test]
fn only_the_thread_that_asks_moves() {
    let allowed = kernel::affinity().unwrap();
    if allowed.len() < 2 {
        return skip("only one CPU is allowed");
    }
    let last = *allowed.last().unwrap();
    let after = |device: Device| {
        let moved = thread::spawn(move || (device.keep_thread_near(), kernel::affinity()).1);
        moved.join().unwrap().unwrap()
    };
    assert_eq!(after(host_on_node(0, &[last, 8000])), Cpus::from([last]));
    assert_eq!(after(host_on_node(0, &[8000])), allowed);
    assert_eq!(after(Device::host()), allowed);
    host_on_node(0, &[last]).pinned(32 << 20).unwrap();
    assert_eq!(kernel::affinity(), Some(allowed));
}

/// The policy of new pinned memory, in the kernel's word.
fn policy_of_pinned(device: &Device) -> String {
    let memory = device.pinned(4 << 20).unwrap();
    let maps = fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
    let mut ranges = maps.lines().rev().map(|line| line.split_once(' ').unwrap());
    let is_below = |start| usize::from_str_radix(start, 16).unwrap() <= memory.as_ptr().addr();
    let (_, rest) = ranges.find(|(start, _)| is_below(start)).unwrap();
    rest.split(' ').next().unwrap().into()
}

#[test]
fn pinned_memory_prefers_the_node_unless_the_user_has_a_policy() {
    if !kernel::has_default_policy() {
        return skip("the kernel hides memory policies, or the tests run under one");
    }
    assert_eq!(policy_of_pinned(&host_on_node(0, &[])), "prefer:0");
    assert_eq!(policy_of_pinned(&Device::host()), "default");
    // The kernel refuses a node that it doesn't have.
    assert_eq!(policy_of_pinned(&host_on_node(1000, &[])), "default");

    let as_under_numactl = thread::spawn(|| {
        let mask: libc::c_ulong = 1;
        let (mode, mask) = (libc::c_long::from(libc::MPOL_INTERLEAVE), ptr::from_ref(&mask));
        // SAFETY: the mask has those bits, and the policy ends with this thread.
        assert_eq!(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask, 64_usize) }, 0);
        policy_of_pinned(&host_on_node(0, &[]))
    });
    assert_eq!(as_under_numactl.join().unwrap(), "interleave:0");
}
