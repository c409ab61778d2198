//! Short digests of names, and unique ids.

use std::{
    hash::{BuildHasher, RandomState},
    process,
    time::SystemTime,
};

/// FNV-1a. A socket's address has room for 107 bytes, and a group's name is any text.
pub(crate) fn digest(text: &str) -> String {
    const PRIME: u128 = 1 << 88 | 0x13b;
    let mix = |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul(PRIME);
    format!("{:032x}", text.bytes().fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, mix))
}

pub(crate) fn is_digest(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns a random number that no other process or call gets.
pub(crate) fn unique() -> u128 {
    // A forked child draws the same keys as its parent.
    let half = || u128::from(RandomState::new().hash_one((process::id(), SystemTime::now())));
    half() << 64 | half()
}
