//! Which host addresses are pinned, so that memlane doesn't replace the pages under them: a device
//! would go on using the old ones.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{process::fork, sync::lock};

/// How often each range is registered, by its start and end. Ranges can overlap or repeat, since
/// only a GPU's driver refuses that, and only among its own registrations.
pub(crate) type Ranges = BTreeMap<(usize, usize), usize>;

static PINNED: Mutex<Ranges> = Mutex::new(Ranges::new());
/// The length of the longest range so far, which bounds how far below an address a search must look.
static LONGEST: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn pinned() -> MutexGuard<'static, Ranges> {
    lock(&PINNED)
}

pub(crate) fn add(addresses: Range<usize>) {
    fork::watch();
    LONGEST.fetch_max(addresses.len(), SeqCst);
    *pinned().entry((addresses.start, addresses.end)).or_default() += 1;
}

pub(crate) fn remove(addresses: Range<usize>) {
    if let Entry::Occupied(mut count) = pinned().entry((addresses.start, addresses.end)) {
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }
}

/// Whether memlane has registered any of those host addresses with a device. Don't replace the pages
/// under such an address, since the device would go on using the old ones.
pub fn is_registered(addresses: &Range<usize>) -> bool {
    fork::watch();
    let (pinned, lowest) = (pinned(), addresses.start.saturating_sub(LONGEST.load(SeqCst)));
    let below_end = pinned.range(..(addresses.end, 0)).rev().map(|(&range, _)| range);
    below_end.take_while(|&(start, _)| start >= lowest).any(|(_, end)| end > addresses.start)
}

#[cfg(test)]
mod tests {
    use std::{ptr::NonNull, sync::Arc};

    use super::*;
    use crate::{Device, Result, memory::mapping::Mapping};

    #[test]
    fn an_address_is_registered_until_its_last_registration_ends() -> Result<()> {
        let mapping = Arc::new(Mapping::new(4096)?);
        // SAFETY: the ranges lie in the mapping, which each registration keeps.
        let register = |start: usize, len| unsafe {
            let range = NonNull::slice_from_raw_parts(mapping.base().add(start), len);
            Device::host().register_raw(range, mapping.clone())
        };
        let (first, second, _inner) = (register(0, 4096)?, register(0, 4096)?, register(64, 64)?);
        let start = mapping.base().addr().get();
        let above_inner = start + 1000..start + 2000;
        assert!(is_registered(&above_inner));
        drop(first);
        assert!(is_registered(&above_inner));
        drop(second);
        assert!(!is_registered(&above_inner) && is_registered(&(start..start + 65)));
        Ok(())
    }
}
