//! Our side of `small-pages`: thousands of buffers, no two of them neighbours in either tier.

use tiered_storage::{Buffer, Tier};

use super::{
    contents::Contents,
    rig::{Budgets, Rig, settles},
};
use crate::{
    Result,
    harness::{Settings, Side},
};

pub(super) const PAGES: usize = 8192;

pub(super) struct SmallPages {
    pages: Vec<Buffer>,
    /// They take every other place in both tiers.
    _spacers: [Vec<Buffer>; 2],
    rig: Rig,
    contents: Contents,
}

impl SmallPages {
    pub(super) fn new(settings: &Settings, len: usize) -> Result<Self> {
        let budget = 2 * PAGES * len;
        let budgets = Budgets { device: budget, host: budget, stable: 0 };
        let rig = Rig::with(settings, budgets, |builder| builder)?;

        let spacers = rig.buffers(2 * PAGES, len)?;
        let leases = rig.store.acquire_mut(&spacers, &rig.stream).wait()?;
        let on_device = every_other(leases.iter().map(|(ptr, _)| ptr.addr()).zip(spacers));
        drop(leases);
        let spacers = rig.buffers(2 * PAGES, len)?;
        let first_writes: Vec<_> = spacers.iter().map(Buffer::write_host_async).collect();
        first_writes.into_iter().try_for_each(|lease| lease.wait().map(drop))?;
        let on_host = every_other(host_addresses(&spacers)?.into_iter().zip(spacers));
        let is_half_full = |tier| rig.store.stats().used(tier) == budget as u64 / 2;
        if !settles(|| is_half_full(Tier::Device) && is_half_full(Tier::Host)) {
            return Err("dropped buffers kept their memory".into());
        }

        let (mut pages, mut contents) = (rig.buffers(PAGES, len)?, Contents::new(&rig)?);
        pages.iter().try_for_each(|page| contents.rewrite_on_host(page))?;
        fastrand::shuffle(&mut pages);
        Ok(Self { pages, _spacers: [on_device, on_host], rig, contents })
    }
}

impl Side for SmallPages {
    fn round(&mut self) -> Result<f64> {
        let Self { pages, rig, .. } = &*self;
        let len = pages[0].len();
        rig.store.move_to(pages, Tier::Host).wait()?;
        rig.wipe(PAGES, len)?;
        rig.time(&[(Tier::Host, Tier::Device)], PAGES * len, || rig.load(pages))
    }

    fn verify(&mut self) -> Result {
        let Self { pages, rig, contents, .. } = &*self;
        let on_device = rig.load(pages)?.iter().map(|(ptr, _)| ptr.addr()).collect();
        for mut addresses in [on_device, host_addresses(pages)?] {
            addresses.sort_unstable();
            if addresses.windows(2).any(|pair| pair[1] - pair[0] <= pages[0].len() as u64) {
                return Err("some pages are neighbours, which makes the work easier".into());
            }
        }
        contents.verify(rig, pages)
    }
}

fn host_addresses(buffers: &[Buffer]) -> Result<Vec<u64>> {
    buffers.iter().map(|buffer| Ok(buffer.read_host()?.as_ptr().addr() as u64)).collect()
}

/// Keeps every other buffer by address, and drops the rest in random order.
fn every_other(placed: impl Iterator<Item = (u64, Buffer)>) -> Vec<Buffer> {
    let mut placed: Vec<_> = placed.collect();
    placed.sort_unstable_by_key(|(address, _)| *address);
    let kept = placed.iter().step_by(2).map(|(_, buffer)| buffer.clone()).collect();
    fastrand::shuffle(&mut placed);
    kept
}
