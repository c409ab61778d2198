//! Finds the NUMA node that a GPU is attached to, and keeps memory and threads on it.
//!
//! A copy from the other socket's memory crosses the link between the sockets, which is shared and
//! may be slower than PCIe. All of this is only a preference: where the kernel refuses a call,
//! nothing changes.

mod kernel;
mod sysfs;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, path::Path, ptr::NonNull};

use crate::Device;

/// Saturating a GPU's link from files takes sixteen cores that copy, and two that feed those and the
/// device. If the node offers fewer, it is better to use other nodes' cores too.
const LEAST_CPUS: usize = 18;

type Cpus = BTreeSet<usize>;

/// One of a machine's several nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Node {
    pub(crate) id: usize,
    pub(crate) cpus: Cpus,
    /// A thread is restricted to `cpus` only if its affinity mask allows at least this many of them.
    pub(crate) least_cpus: usize,
}

impl Node {
    /// The node of a PCI device, if the machine has several and its firmware says which.
    pub(crate) fn of(pci_address: &str) -> Option<Self> {
        Self::in_tree(Path::new("/sys"), pci_address)
    }

    fn in_tree(sys: &Path, pci_address: &str) -> Option<Self> {
        let id = sysfs::node_of(sys, pci_address)?;
        Some(Self { id, cpus: sysfs::cpus_of(sys, id), least_cpus: LEAST_CPUS })
    }

    /// What to narrow a thread's mask to, if anything.
    fn cpus_within(&self, allowed: &Cpus) -> Option<Cpus> {
        let near = &self.cpus & allowed;
        (self.least_cpus..allowed.len()).contains(&near.len()).then_some(near)
    }

    pub(crate) fn take_this_thread(&self) {
        if let Some(near) = kernel::affinity().and_then(|allowed| self.cpus_within(&allowed))
            && let Err(error) = kernel::set_affinity(&near)
        {
            tracing::debug!(%error, node = self.id, "a thread stays off the GPU's NUMA node");
        }
    }

    /// Asks the kernel to take a range's future pages from this node, while the node has free memory.
    /// If the thread has a memory policy, as `numactl` sets, that policy applies instead.
    pub(crate) fn prefer_for(&self, range: NonNull<[u8]>) {
        if kernel::has_default_policy()
            && let Err(error) = kernel::prefer(range, self.id)
        {
            tracing::debug!(%error, node = self.id, "pinned memory may lie on any NUMA node");
        }
    }
}

impl Device {
    /// Where the device is on the PCI bus, as its driver spells it: `0000:3B:00.0`, say.
    pub fn pci_address(&self) -> Option<String> {
        self.backend().pci_address()
    }

    /// The NUMA node that the device is attached to, from which [pinned](Self::pinned) memory is taken
    /// if possible. It is `None` if the machine has only one node, or doesn't report it.
    pub fn numa_node(&self) -> Option<usize> {
        self.node().map(|node| node.id)
    }

    /// Keeps the calling thread, and those that it starts, on the CPUs of the device's
    /// [node](Self::numa_node). memlane calls this only on threads of its own.
    ///
    /// The thread's affinity mask is only ever narrowed, and stays as it is if it allows fewer than
    /// eighteen of those CPUs.
    pub fn keep_thread_near(&self) {
        if let Some(node) = self.node() {
            node.take_this_thread();
        }
    }
}
