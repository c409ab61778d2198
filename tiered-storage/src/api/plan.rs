//! A declared order of use.

use std::{fmt, sync::Arc};

use crate::{Buffer, Result, Store, runtime::Runtime, scheduler::PlanId, scheduler::order::Order};

/// An order of use, which drives prefetch and eviction while it lives. It keeps its buffers alive.
#[must_use = "the order is forgotten when the plan is dropped"]
pub struct Plan {
    runtime: Arc<Runtime>,
    /// `None` for an empty order.
    id: Option<PlanId>,
    buffers: Vec<Buffer>,
}

impl Store {
    /// Declares the order in which buffers will be leased, pass after pass.
    ///
    /// The store loads up to its [`look_ahead`](crate::StoreBuilder::look_ahead) ahead of the last
    /// lease, and evicts what is needed latest. A buffer may be named several times. Leasing in
    /// another order costs only speed, and several plans may be alive at once.
    pub fn schedule<'a>(&self, order: impl IntoIterator<Item = &'a Buffer>) -> Result<Plan> {
        let buffers: Vec<_> = order.into_iter().cloned().collect();
        let ids = self.runtime().ids(&buffers)?;
        let uses: Vec<_> = ids.into_iter().zip(buffers.iter().map(Buffer::len)).collect();
        let id = Order::new(&uses).map(|order| self.runtime().update(|it| it.add_plan(order)));
        Ok(Plan { runtime: self.runtime().clone(), id, buffers })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.runtime.update_if_ours(|it| self.id.into_iter().for_each(|id| it.remove_plan(id)));
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("uses", &self.buffers.len()).finish()
    }
}
