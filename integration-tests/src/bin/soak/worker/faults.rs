//! Injecting faults, and telling the errors that they and the kills explain from all others.

use std::{error::Error, time::Duration};

use device_backend::{
    Device, Failed,
    testing::{Call, Faults},
};
use fastrand::Rng;
use tiered_storage::testing::{Io, IoFaults};

use crate::Result;

const CALLS: [Call; 8] = {
    use Call::*;
    [Alloc, Register, CreateStream, Record, WaitEvent, Copy, Map, Import]
};

pub(super) struct Injector {
    device: Faults,
    pub(super) io: IoFaults,
    /// The faults of earlier rounds.
    earlier: u64,
}

impl Injector {
    pub(super) fn wrap(device: &Device) -> (Device, Self) {
        let (wrapped, device) = Faults::wrap(device);
        (wrapped, Self { device, io: IoFaults::new(), earlier: 0 })
    }

    /// Says whether the round has faults. Most have none, so that all ranks often get through one.
    pub(super) fn begin_round(&self, rng: &mut Rng) -> bool {
        if rng.u32(..5) != 0 {
            return false;
        }
        for _ in 0..rng.u32(1..=4) {
            let (one_in, seed) = (2 << rng.u32(..4), rng.u64(..));
            let io = if rng.bool() { Io::Read } else { Io::Write };
            match rng.u32(..8) {
                0 => self.device.delay_copies(Duration::from_micros(rng.u64(..500))),
                1 => self.io.shorten_randomly(io, one_in, seed),
                2 | 3 => self.io.fail_randomly(io, one_in, seed),
                _ => self.device.fail_randomly(CALLS[rng.usize(..CALLS.len())], one_in, seed),
            }
        }
        true
    }

    /// Returns the number of the round's faults.
    pub(super) fn end_round(&mut self) -> u64 {
        self.device.clear();
        self.io.clear();
        let faults = self.device.injected() + self.io.injected() - self.earlier;
        self.earlier += faults;
        faults
    }

    /// Says whether a step succeeded, and fails if nothing explains why it didn't.
    pub(super) fn judge(&self, what: &str, outcome: Result) -> Result<bool> {
        match outcome {
            Ok(()) => Ok(true),
            Err(error) if self.explains(&*error) => Ok(false),
            Err(error) => Err(format!("{what}: {error}").into()),
        }
    }

    fn explains(&self, error: &(dyn Error + 'static)) -> bool {
        if let Some(error) = error.downcast_ref() {
            use device_backend::Error::{Driver, OutOfMemory};
            matches!(
                error,
                Driver { call: "an injected fault", .. } | OutOfMemory { free: None | Some(0), .. }
            )
        } else if let Some(error) = error.downcast_ref() {
            matches!(error, shm_core::Error::Device(cause) if self.explains(cause))
        } else if let Some(error) = error.downcast_ref() {
            match error {
                pool_alloc::Error::Device(cause) => self.explains(cause),
                pool_alloc::Error::Segment(cause) => self.explains(cause),
                _ => false,
            }
        } else if let Some(error) = error.downcast_ref() {
            match error {
                tiered_storage::Error::Device(cause) => self.explains(cause),
                tiered_storage::Error::Io { source, .. } => {
                    source.raw_os_error() == Some(libc::EIO) && self.io.injected() > 0
                }
                _ => false,
            }
        } else if let Some(error) = error.downcast_ref() {
            use local_coll::Error::*;
            match error {
                Died { .. } | Left { .. } | Aborted { .. } | PeerFailed { .. } => true,
                // A busy host may not yet have seen the rank's last holder go.
                RankTaken { .. } => true,
                Ended { cause, .. } => self.explains(&**cause),
                Device(cause) => self.explains(cause),
                Segment(cause) => self.explains(cause),
                _ => false,
            }
        } else {
            false
        }
    }
}

/// For a step that reads only what it has written itself. Under faults, a write can still fail after
/// its lease is dropped, which leaves the buffer empty.
pub(super) fn excuse_empty(outcome: Result, is_faulty: bool) -> Result {
    match outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
        Some(tiered_storage::Error::Empty { .. }) if is_faulty => Ok(()),
        _ => outcome,
    }
}

/// Drops the buffers that come back with an error.
pub(super) fn cause<B, E>(failed: Failed<B, E>) -> E {
    failed.into_parts().0
}
