//! Puts shared pages on this thread's NUMA node.
//!
//! The kernel won't migrate a page that another process has mapped. But it allocates a missing page on the
//! node of the thread that first touches it, unless the user has chosen another policy.

use std::{ffi::c_void, ptr};

use crate::memory::{Memory, span::Target};

/// Flags of `get_mempolicy`, which together ask where a page lies.
const NODE_OF_ADDRESS: usize = 1 | 2;

/// Moves the pages of `bytes` to this thread's node. Their contents are lost, so nothing may be using them.
pub(super) fn bring_near(bytes: Target<'_>) {
    let middle = bytes.part(bytes.len() / 2, 1);
    if let (Some(there), Some(here)) = (node_of(middle), this_node())
        && there != here
    {
        take_anew(bytes);
    }
}

fn this_node() -> Option<u32> {
    let (mut node, none) = (0u32, ptr::null_mut::<c_void>());
    // SAFETY: the call writes only that word.
    (unsafe { libc::syscall(libc::SYS_getcpu, none, &raw mut node, none) } == 0).then_some(node)
}

fn node_of(byte: Target<'_>) -> Option<u32> {
    let (mut node, none) = (0u32, ptr::null_mut::<c_void>());
    // SAFETY: as above.
    let result = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            none,
            0usize,
            byte.as_ptr(),
            NODE_OF_ADDRESS,
        )
    };
    (result == 0).then_some(node)
}

/// Frees the pages that lie wholly inside `bytes`, and touches them to allocate them again.
fn take_anew(bytes: Target<'_>) {
    let page = rustix::param::page_size();
    let inside = bytes.part(bytes.as_ptr().addr().wrapping_neg() % page, usize::MAX);
    let pages = inside.len() / page;
    // SAFETY: the pages are mapped, no reference covers them, and any values are valid for them.
    if unsafe { libc::madvise(inside.as_ptr().cast(), pages * page, libc::MADV_REMOVE) } == 0 {
        (0..pages).for_each(|number| inside.nth(number, page).set_word(0, 0));
    }
}

#[cfg(test)]
mod tests {
    use device_backend::testing::skip;
    use shm_core::Segment;

    use super::*;

    #[test]
    fn pages_that_are_taken_anew_lie_on_this_node_and_their_neighbours_stay() {
        let (page, len) = (rustix::param::page_size(), 4 << 20);
        let segment = Segment::builder(len).anonymous().huge_pages(true).create().unwrap();
        // SAFETY: the segment outlives it, and is used through nothing else.
        let all = unsafe { Target::from_raw(segment.host_ptr(), len) };
        (0..len / 8).for_each(|word| all.set_word(word, 7));
        let part = all.part(page + 8, 10 * page);
        take_anew(part);
        let lost =
            Vec::from_iter((0..len / 8).filter(|&word| all.word(word) != 7).map(|it| it * 8));
        assert!(
            lost.len() * 8 >= 9 * page && lost[0] > page && lost[lost.len() - 1] < 11 * page + 8
        );
        match node_of(part.part(5 * page, 1)) {
            None => skip("this process may not ask where a page lies"),
            there => assert_eq!(there, this_node()),
        }
    }
}
