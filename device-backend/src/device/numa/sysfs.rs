//! What sysfs says of nodes. Each function takes the folder where it is mounted.

use std::{fs, path::Path};

use super::Cpus;

/// Linux has no more CPUs or nodes than this, so a list that names one is damaged.
const MOST: usize = 8192;

pub(super) fn node_of(sys: &Path, pci_address: &str) -> Option<usize> {
    let nodes = read_list(&sys.join("devices/system/node/online"))?;
    let device = sys.join("bus/pci/devices").join(kernel_name(pci_address)?);
    // The file has -1 where the firmware doesn't say.
    let node = fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok()?;
    (nodes.len() > 1 && nodes.contains(&node)).then_some(node)
}

/// A node may have memory and no CPU.
pub(super) fn cpus_of(sys: &Path, node: usize) -> Cpus {
    read_list(&sys.join(format!("devices/system/node/node{node}/cpulist"))).unwrap_or_default()
}

/// Drivers differ from the kernel, and from each other, in the case and the number of digits.
pub(super) fn kernel_name(pci_address: &str) -> Option<String> {
    let numbers = pci_address.split([':', '.']).map(|it| u32::from_str_radix(it, 16).ok());
    let [domain, bus, device, function] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
}

fn read_list(path: &Path) -> Option<Cpus> {
    parse_list(&fs::read_to_string(path).ok()?)
}

/// A list such as `0-3,8`.
pub(super) fn parse_list(text: &str) -> Option<Cpus> {
    let mut numbers = Cpus::new();
    for part in text.trim().split_terminator(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let number = |text: &str| text.parse::<usize>().ok().filter(|&it| it < MOST);
        numbers.extend(number(first)?..=number(last)?);
    }
    Some(numbers)
}
