//! The system calls for a thread's CPUs and a range's memory policy.

use std::{
    ffi::{c_int, c_long, c_ulong},
    io,
    ptr::{self, NonNull},
};

use super::Cpus;

const WORD_BITS: usize = c_ulong::BITS as usize;
/// The words of a mask with room for every CPU that Linux can have. libc's `cpu_set_t` has room for
/// only 1,024.
const CPU_WORDS: usize = 8192 / WORD_BITS;

/// The CPUs that this thread may run on.
pub(super) fn affinity() -> Option<Cpus> {
    let mut mask = [0 as c_ulong; CPU_WORDS];
    // SAFETY: the mask is writable for that length.
    let result =
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    let is_set = |&cpu: &usize| mask[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1;
    (result == 0).then(|| (0..CPU_WORDS * WORD_BITS).filter(is_set).collect())
}

pub(super) fn set_affinity(cpus: &Cpus) -> io::Result<()> {
    let mask = mask_of(cpus.iter().copied());
    // SAFETY: the mask is readable for that length.
    check(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&*mask), mask.as_ptr())
    })
}

/// Whether this thread has no memory policy. If the kernel refuses to answer, as in some containers,
/// there may be one.
pub(super) fn has_default_policy() -> bool {
    let (mut mode, none): (c_int, _) = (0, ptr::null_mut::<c_ulong>());
    // SAFETY: `mode` is writable, and nothing else is asked for.
    let result = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, none, 0_usize, none, 0_usize)
    };
    result == 0 && mode == libc::MPOL_DEFAULT
}

/// Unlike a strict binding, this takes another node's pages when `node` is full.
pub(super) fn prefer(range: NonNull<[u8]>, node: usize) -> io::Result<()> {
    let (start, mask) = (range.cast::<u8>().as_ptr(), mask_of([node]));
    // The kernel reads one bit fewer than it is told.
    let (mode, bits) = (c_long::from(libc::MPOL_PREFERRED), mask.len() * WORD_BITS + 1);
    // SAFETY: the mask has those bits, and a policy with no flags neither moves nor changes memory.
    check(unsafe {
        libc::syscall(libc::SYS_mbind, start, range.len(), mode, mask.as_ptr(), bits, 0_usize)
    })
}

fn mask_of(bits: impl IntoIterator<Item = usize>) -> Vec<c_ulong> {
    let mut mask = Vec::new();
    for bit in bits {
        mask.resize(mask.len().max(bit / WORD_BITS + 1), 0);
        mask[bit / WORD_BITS] |= 1 << (bit % WORD_BITS);
    }
    mask
}

fn check(result: c_long) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
#[test]
fn a_mask_has_a_bit_for_each_number_across_words() {
    assert_eq!(mask_of([130, 0, 63]), [1 | 1 << 63, 0, 4]);
}
