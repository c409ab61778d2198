//! Namespaces, and the hashes that stand for keys.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::{Error, Result};

const LONGEST_NAME: usize = 1024;

/// The SHA-256 of a namespace and a key.
pub(super) type Hash = [u8; 32];

#[derive(Debug, Clone)]
pub(super) struct Namespace {
    pub(super) name: Arc<str>,
    /// Its number in the index.
    pub(super) id: i64,
}

impl Namespace {
    pub(super) fn new(name: &str) -> Result<Self> {
        if name.len() > LONGEST_NAME {
            let len = name.len();
            let reason = format!("a namespace can have at most {LONGEST_NAME} bytes, not {len}");
            return Err(Error::Invalid(reason));
        }
        Ok(Self { name: name.into(), id: number_of(&Sha256::digest(name).into()).cast_signed() })
    }

    pub(super) fn hash(&self, key: &[u8]) -> Hash {
        let len = (self.name.len() as u64).to_le_bytes();
        Sha256::new()
            .chain_update(len)
            .chain_update(&*self.name)
            .chain_update(key)
            .finalize()
            .into()
    }

    pub(super) fn hashes(&self, keys: &[impl AsRef<[u8]>]) -> Vec<Hash> {
        keys.iter().map(|key| self.hash(key.as_ref())).collect()
    }
}

/// The first eight bytes of a hash.
pub(super) fn number_of(hash: &Hash) -> u64 {
    u64::from_le_bytes(hash.as_chunks().0[0])
}

/// A number that no other process is likely to draw, a forked one included.
pub(super) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}
