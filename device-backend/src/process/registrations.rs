//! Which host addresses are pinned, so that memlane doesn't replace the pages under them: a device
//! would go on using the old ones.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Mutex, MutexGuard},
};

use crate::{process::fork, sync::lock};

/// Each range's start and end. Drivers refuse ranges that overlap.
pub(crate) type Ranges = BTreeSet<(usize, usize)>;

static PINNED: Mutex<Ranges> = Mutex::new(Ranges::new());

pub(crate) fn pinned() -> MutexGuard<'static, Ranges> {
    lock(&PINNED)
}

pub(crate) fn add(addresses: Range<usize>) {
    fork::watch();
    pinned().insert((addresses.start, addresses.end));
}

pub(crate) fn remove(addresses: Range<usize>) {
    pinned().remove(&(addresses.start, addresses.end));
}

/// Whether memlane has registered any of those host addresses with a device. Don't replace the pages
/// under such an address, since the device would go on using the old ones.
pub fn is_registered(addresses: &Range<usize>) -> bool {
    fork::watch();
    pinned().range(..(addresses.end, 0)).next_back().is_some_and(|&(_, end)| end > addresses.start)
}
