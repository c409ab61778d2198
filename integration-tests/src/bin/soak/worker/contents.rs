//! Bytes that any process can make again from two numbers, and their verification.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use device_backend::{
    DeviceBuffer, DeviceBufferMut, Stream,
    testing::{pattern, weights},
};
use fastrand::Rng;

use crate::Result;

static VERIFIED: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Clone, Copy)]
pub(super) struct Contents {
    pub(super) len: usize,
    pub(super) seed: u64,
}

impl Contents {
    pub(super) fn random(longest: usize, rng: &mut Rng) -> Self {
        Self { len: random_len(longest, rng), seed: rng.u64(..) }
    }

    pub(super) fn from_words([len, seed]: [u64; 2]) -> Result<Self> {
        Ok(Self { len: len.try_into()?, seed })
    }

    pub(super) fn to_words(self) -> [u64; 2] {
        [self.len as u64, self.seed]
    }

    pub(super) fn bytes(self) -> Vec<u8> {
        // Of a store's buffers, some are to be coded and some not.
        match self.seed % 3 {
            0 => pattern(self.len, self.seed),
            1 => weights::normal(weights::Float::Bf16, self.len, self.seed),
            _ => weights::mixture(self.len, self.seed),
        }
    }

    pub(super) fn write(self, to: &mut impl DeviceBufferMut, stream: &Stream) -> Result {
        Ok(stream.write(to, &self.bytes())?)
    }

    pub(super) fn verify(self, what: &str, found: &[u8]) -> Result {
        verify(what, found, &self.bytes())
    }

    pub(super) fn verify_on(
        self,
        what: &str,
        found: &impl DeviceBuffer,
        stream: &Stream,
    ) -> Result {
        self.verify(what, &download(found, stream)?)
    }
}

/// Routes change with the size, so each power of two is about as likely as the next.
pub(super) fn random_len(longest: usize, rng: &mut Rng) -> usize {
    let most = longest >> rng.u32(..longest.ilog2()).saturating_sub(3);
    rng.usize(1..=most)
}

pub(super) fn download(from: &impl DeviceBuffer, stream: &Stream) -> Result<Vec<u8>> {
    let mut bytes = vec![0; from.len()];
    stream.read(from, &mut bytes)?;
    Ok(bytes)
}

pub(super) fn verify(what: &str, found: &[u8], expected: &[u8]) -> Result {
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let (found, expected) = (found.len(), expected.len());
        return Err(format!("a wrong byte at {at} in {what}, of {found} for {expected}").into());
    }
    VERIFIED.fetch_add(found.len() as u64, Relaxed);
    Ok(())
}

/// The bytes that have been verified since the last call.
pub(super) fn take_verified() -> u64 {
    VERIFIED.swap(0, Relaxed)
}
