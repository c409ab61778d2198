//! Leases in a store that has plans, and room on the device for a quarter of its buffers.

use std::iter;

use tiered_storage::{Buffer, Plan};

use super::{SMALL, Scale, Stocked, lease_each};
use crate::{
    Result,
    harness::{Settings, Side},
};

/// How many leases a round takes.
const LEASES: usize = 4000;

/// Random plans take turns, as the requests of a server do. Every other plan has only buffers of
/// its own, and the rest draw half of theirs from a few that they have in common.
pub(super) struct ManyPlans {
    /// Each with its order, which is rotated so that its next use comes first.
    plans: Vec<(Plan, Vec<Buffer>)>,
    buffers: Vec<Buffer>,
    store: Stocked,
}

impl ManyPlans {
    const USES: usize = 16;
    const COMMON: usize = 64;
    /// How many leases a plan takes in one turn.
    const TURN: usize = 4;

    pub(super) fn new(settings: &Settings, Scale { count, .. }: Scale) -> Result<Self> {
        let shared = |plan: usize| plan % 2 * Self::USES / 2;
        let total = Self::COMMON + (0..count).map(|plan| Self::USES - shared(plan)).sum::<usize>();
        let mut store = Stocked::new(settings, total / 4 * SMALL, total * SMALL)?;
        let buffers = store.buffers(total, SMALL)?;
        let (common, mut own) = (&buffers[..Self::COMMON], buffers[Self::COMMON..].iter());
        let plan = |plan| {
            let mut order = fastrand::choose_multiple(common.iter().cloned(), shared(plan));
            order.extend(own.by_ref().take(Self::USES - shared(plan)).cloned());
            fastrand::shuffle(&mut order);
            Ok((store.rig.store.schedule(&order)?, order))
        };
        let plans = (0..count).map(plan).collect::<Result<Vec<_>>>()?;
        // The device starts full, so that the first round evicts as the later ones do.
        lease_each(&store.rig, plans.iter().flat_map(|it| &it.1).collect::<Vec<_>>().into_iter())?;
        Ok(Self { plans, buffers, store })
    }
}

impl Side for ManyPlans {
    fn round(&mut self) -> Result<f64> {
        let mut uses = Vec::new();
        while uses.len() < LEASES {
            let turn = fastrand::usize(..self.plans.len());
            let order = &mut self.plans[turn].1;
            uses.extend_from_slice(&order[..Self::TURN]);
            order.rotate_left(Self::TURN);
        }
        lease_each(&self.store.rig, uses.iter())
    }

    fn verify(&mut self) -> Result {
        self.store.verify(&self.buffers)
    }
}

/// One plan names every buffer, and the leases come at random.
pub(super) struct OffPlan {
    _plan: Plan,
    buffers: Vec<Buffer>,
    store: Stocked,
}

impl OffPlan {
    pub(super) fn new(settings: &Settings, Scale { count, .. }: Scale) -> Result<Self> {
        let mut store = Stocked::new(settings, count / 4 * SMALL, count * SMALL)?;
        let buffers = store.buffers(count, SMALL)?;
        let plan = store.rig.store.schedule(&buffers)?;
        lease_each(&store.rig, buffers[..count / 4].iter())?;
        Ok(Self { _plan: plan, buffers, store })
    }
}

impl Side for OffPlan {
    fn round(&mut self) -> Result<f64> {
        let any = || &self.buffers[fastrand::usize(..self.buffers.len())];
        let uses: Vec<_> = iter::repeat_with(any).take(LEASES).collect();
        lease_each(&self.store.rig, uses.into_iter())
    }

    fn verify(&mut self) -> Result {
        self.store.verify(&self.buffers)
    }
}
