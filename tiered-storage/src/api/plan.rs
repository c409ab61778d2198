//! An order of use, declared or learned.

use std::{fmt, sync::Arc};

use crate::{
    Buffer, Result, Store, Tier,
    runtime::Runtime,
    scheduler::{PlanId, PlanKind, Use},
};

/// An order of use, which drives prefetch and eviction while it lives.
///
/// The store loads up to its [`look_ahead`](crate::StoreBuilder::look_ahead) ahead of the last lease,
/// into the tier that the buffers are leased in, and evicts what is needed latest. Several plans may
/// be alive at once.
///
/// The order may have writes in it. While the device is short of room, a buffer that was loaded or
/// created for a write is written back as soon as the write has ended, in parallel with the loads
/// of the next buffers.
///
/// Leasing in another order costs only speed, and little of that: a plan loads less far ahead each
/// time that it is wrong, and further each time that it is right.
#[must_use = "the order is forgotten when the plan is dropped"]
pub struct Plan {
    runtime: Arc<Runtime>,
    /// `None` in a forked child.
    id: Option<PlanId>,
    declared: Vec<Buffer>,
}

/// # Plans
impl Store {
    /// Declares the order in which buffers will be leased, pass after pass. A buffer may be named
    /// several times. The plan keeps its buffers alive.
    pub fn schedule<'a>(&self, order: impl IntoIterator<Item = &'a Buffer>) -> Result<Plan> {
        let declared: Vec<_> = order.into_iter().cloned().collect();
        let mut plan = self.plan(&declared, PlanKind::Declared, None)?;
        plan.declared = declared;
        Ok(plan)
    }

    /// As [`schedule`](Self::schedule), for leases on the device. The plan keeps no buffer alive.
    pub(crate) fn schedule_for_device<'a>(
        &self,
        order: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<Plan> {
        self.plan(order, PlanKind::Declared, Some(Tier::Device))
    }

    /// A plan that learns: the order of the store's leases in one pass plans the next.
    ///
    /// A pass ends where its first two leases come again, unless you call [`Plan::end_pass`]. The
    /// plan keeps no buffer alive.
    ///
    /// ```
    /// # use tiered_storage::{Device, Store};
    /// # let store = Store::builder(&Device::host()).host_budget(1 << 20).build()?;
    /// # let layers = [store.buffer(512)?, store.buffer(512)?, store.buffer(512)?];
    /// let _plan = store.learn();
    /// for _step in 0..3 {
    ///     for layer in &layers {
    ///         layer.write_host()?[0] += 1;
    ///     }
    /// }
    /// # Ok::<(), tiered_storage::Error>(())
    /// ```
    pub fn learn(&self) -> Plan {
        let mut id = None;
        self.runtime()
            .update_if_ours(|scheduler| id = Some(scheduler.add_plan(&[], PlanKind::Learning)));
        Plan { runtime: self.runtime().clone(), id, declared: Vec::new() }
    }

    /// [`learn`](Self::learn), with a guess that plans the first pass.
    pub fn learn_from<'a>(&self, guess: impl IntoIterator<Item = &'a Buffer>) -> Result<Plan> {
        self.plan(guess, PlanKind::Learning, None)
    }

    /// [`learn_from`](Self::learn_from), for one of several parts of a program that run in turn,
    /// such as the models of a pipeline. The plan keeps no buffer alive.
    ///
    /// Only one such plan of a store is active: it *has the turn*. A plan gets the turn from
    /// [`Plan::begin_pass`], or from a few consecutive leases of its buffers. Without the turn it
    /// loads nothing ahead, and its buffers are evicted before those of any other plan. So the part
    /// that runs gets all of the budgets. The plan learns only from passes that start with
    /// `begin_pass`.
    pub fn learn_in_turn<'a>(&self, guess: impl IntoIterator<Item = &'a Buffer>) -> Result<Plan> {
        self.plan(guess, PlanKind::InTurn, None)
    }

    fn plan<'a>(
        &self,
        order: impl IntoIterator<Item = &'a Buffer>,
        kind: PlanKind,
        tier: Option<Tier>,
    ) -> Result<Plan> {
        let order: Vec<_> = order.into_iter().collect();
        let ids = self.runtime().ids(order.iter().copied())?;
        let step = |(id, buffer): (_, &Buffer)| Use { id, len: buffer.len(), tier };
        let uses: Vec<_> = ids.into_iter().zip(order).map(step).collect();
        let id = self.runtime().update(|scheduler| scheduler.add_plan(&uses, kind));
        Ok(Plan { runtime: self.runtime().clone(), id: Some(id), declared: Vec::new() })
    }
}

impl Plan {
    /// Marks the end of a pass, so that the first buffers of the next are loaded. A plan that
    /// learns adopts the order of the pass that ended, and from now on no longer detects the ends
    /// of passes by itself.
    pub fn end_pass(&self) {
        self.next_pass(true);
    }

    /// Marks the start of a pass. A plan that learns forgets the leases since the last one ended,
    /// such as those of a pass that was interrupted.
    pub fn begin_pass(&self) {
        self.next_pass(false);
    }

    fn next_pass(&self, keeps_last: bool) {
        let next = |scheduler: &mut crate::scheduler::Scheduler| {
            self.id.into_iter().for_each(|id| scheduler.next_pass(id, keeps_last));
        };
        self.runtime.update_if_ours(next);
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.runtime.update_if_ours(|it| self.id.into_iter().for_each(|id| it.remove_plan(id)));
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("declared", &self.declared.len()).finish()
    }
}
