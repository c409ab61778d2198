//! Misses in a device tier that is full of small buffers, so that each has to find victims.

use tiered_storage::{Buffer, ReadLease, Tier};

use super::{SMALL, Scale, Stocked, lease_each};
use crate::{
    Result,
    harness::{Settings, Side, nanoseconds_each},
};

/// A large buffer needs the room of 64 neighbours, whose last uses are far apart.
pub(super) struct Mixed {
    small: Vec<Buffer>,
    large: Vec<Buffer>,
    store: Stocked,
}

impl Mixed {
    const LARGE: usize = 256 << 10;
    /// How many misses follow each other. They take a quarter of the smaller store's device tier.
    const MISSES: usize = 8;
    const REPEATS: u8 = 4;

    pub(super) fn new(settings: &Settings, Scale { count, .. }: Scale) -> Result<Self> {
        let device = count * SMALL;
        let mut store = Stocked::new(settings, device, device + Self::MISSES * Self::LARGE)?;
        let large = store.buffers(Self::MISSES, Self::LARGE)?;
        Ok(Self { small: store.buffers(count, SMALL)?, large, store })
    }

    /// The nanoseconds for each miss.
    fn misses(&mut self) -> Result<f64> {
        let rig = &self.store.rig;
        rig.store.move_to(&self.large, Tier::Host).wait()?;
        fastrand::shuffle(&mut self.small);
        lease_each(rig, self.small.iter())?;
        // The leases are kept, or a miss could just take the place of the one before it.
        let mut leases = Vec::with_capacity(Self::MISSES);
        nanoseconds_each(Self::MISSES, || {
            for buffer in &self.large {
                leases.push(buffer.read(&rig.stream)?);
            }
            Ok(rig.stream.synchronize()?)
        })
    }
}

impl Side for Mixed {
    fn round(&mut self) -> Result<f64> {
        let total = (0..Self::REPEATS).map(|_| self.misses()).sum::<Result<f64>>()?;
        Ok(total / f64::from(Self::REPEATS) / 1e3)
    }

    fn verify(&mut self) -> Result {
        self.store.verify(&self.large)?;
        self.store.verify(&self.small)
    }
}

/// Nearly all of the device tier is leased, by buffers that were used longer ago than any victim.
pub(super) struct Held {
    _leases: Vec<ReadLease>,
    held: Vec<Buffer>,
    others: Vec<Buffer>,
    store: Stocked,
}

impl Held {
    /// How many buffers fit beside the leased ones. Their places lie anywhere among those.
    const SPARE: usize = 64;
    const MISSES: usize = 2000;

    pub(super) fn new(settings: &Settings, Scale { count, .. }: Scale) -> Result<Self> {
        let resident = count + Self::SPARE;
        let mut store =
            Stocked::new(settings, resident * SMALL, (resident + Self::MISSES) * SMALL)?;
        let mut held = store.buffers(resident + Self::MISSES, SMALL)?;
        store.rig.load(&held[..resident])?;
        fastrand::shuffle(&mut held[..resident]);
        let others = held.split_off(count);
        let leases = held.iter().map(|buffer| Ok(buffer.read(&store.rig.stream)?));
        Ok(Self { _leases: leases.collect::<Result<_>>()?, held, others, store })
    }
}

impl Side for Held {
    fn round(&mut self) -> Result<f64> {
        let rig = &self.store.rig;
        rig.store.move_to(&self.others, Tier::Host).wait()?;
        fastrand::shuffle(&mut self.others);
        let (resident, missing) = self.others.split_at(Self::SPARE);
        lease_each(rig, resident.iter())?;
        lease_each(rig, missing.iter())
    }

    fn verify(&mut self) -> Result {
        self.store.verify(&self.others)?;
        self.store.verify(&self.held)
    }
}
