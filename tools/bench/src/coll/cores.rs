//! Which cores the ranks run on.

use std::{fs, io, mem};

use crate::Result;

/// The cores that we may use. A core's second hardware thread comes after every first one.
pub(crate) fn available() -> Result<Vec<usize>> {
    let mut set = empty_set();
    // SAFETY: the size is the set's own.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&set), &raw mut set) } != 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: every number is within the set.
    let allowed = |&core: &usize| unsafe { libc::CPU_ISSET(core, &set) };
    let mut cores: Vec<_> = (0..8 * size_of_val(&set)).filter(allowed).collect();
    cores.sort_by_cached_key(|&core| first_sibling(core).is_some_and(|first| first != core));
    Ok(cores)
}

fn first_sibling(core: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list");
    fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

/// For each rank, the cores that it may run on.
pub(crate) struct Placement(Vec<Vec<usize>>);

impl Placement {
    /// One rank to a core.
    pub(crate) fn pinned(cores: &[usize]) -> Self {
        Self(cores.iter().map(|&core| vec![core]).collect())
    }

    /// Every rank on any of `cores`.
    pub(crate) fn crowded(ranks: usize, cores: &[usize]) -> Self {
        Self(vec![cores.to_vec(); ranks])
    }

    pub(crate) fn ranks(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.0.iter().any(|cores| cores.len() > 1)
    }

    /// Commas part the ranks, and `+` a rank's cores: `0,1` or `0+1,0+1,0+1`.
    pub(crate) fn list(&self) -> String {
        let of_rank =
            |cores: &Vec<_>| cores.iter().map(usize::to_string).collect::<Vec<_>>().join("+");
        self.0.iter().map(of_rank).collect::<Vec<_>>().join(",")
    }

    pub(crate) fn from_list(list: &str) -> Result<Self> {
        let of_rank = |cores: &str| cores.split('+').map(|core| Ok(core.parse()?)).collect();
        Ok(Self(list.split(',').map(of_rank).collect::<Result<_>>()?))
    }

    /// Confines this thread, and those that it starts, to the cores of `rank`.
    pub(crate) fn confine(&self, rank: usize) -> Result {
        let mut set = empty_set();
        for &core in &self.0[rank] {
            // SAFETY: a number beyond the set panics.
            unsafe { libc::CPU_SET(core, &mut set) };
        }
        // SAFETY: the size is the set's own.
        if unsafe { libc::sched_setaffinity(0, size_of_val(&set), &raw const set) } != 0 {
            return Err(format!("can't be pinned: {}", io::Error::last_os_error()).into());
        }
        Ok(())
    }
}

fn empty_set() -> libc::cpu_set_t {
    // SAFETY: the set is an array of integers.
    unsafe { mem::zeroed() }
}
