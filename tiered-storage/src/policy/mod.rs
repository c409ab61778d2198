//! Ranking buffers that are in no declared order, for eviction.

mod guarded;
mod journal;
mod reuse_distance;

pub(crate) use self::{
    guarded::Guarded,
    journal::{Journal, News},
    reuse_distance::ReuseDistance,
};
use crate::BufferId;

/// Decides which buffers leave a tier first. Each tier has a policy of its own.
///
/// A policy only ranks. The store skips what is leased or pinned, and evicts only as much as makes
/// a large enough hole. Buffers in a [`Plan`](crate::Plan) are ranked by the plan instead.
///
/// The methods run under the store's lock, so they must be quick and must not use the store. They
/// are told of events in order, and of all of them before they are asked for victims.
/// A wrong policy costs only speed: buffers that it leaves out are evicted last, and after a panic
/// the default policy takes over.
///
/// ```
/// use tiered_storage::{BufferId, Device, Policy, Store, Tier};
///
/// /// First in, first out.
/// #[derive(Default)]
/// struct Fifo(Vec<BufferId>);
///
/// impl Policy for Fifo {
///     fn used(&mut self, _: BufferId) {}
///
///     fn entered(&mut self, id: BufferId, _len: usize) {
///         self.0.push(id);
///     }
///
///     fn left(&mut self, id: BufferId) {
///         self.0.retain(|&it| it != id);
///     }
///
///     fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
///         Box::new(self.0.iter().copied())
///     }
/// }
///
/// let store = Store::builder(&Device::host()).policy(Tier::Device, |_budget| Fifo::default());
/// ```
pub trait Policy: Send + 'static {
    /// The buffer was asked for, whether or not it is in this tier.
    fn used(&mut self, id: BufferId);

    /// The buffer now has a copy in this tier.
    fn entered(&mut self, id: BufferId, len: usize);

    /// The buffer no longer has a copy in this tier.
    fn left(&mut self, id: BufferId);

    /// The buffer is gone, and its id may be given to a new one.
    fn forget(&mut self, id: BufferId) {
        let _ = id;
    }

    /// The tier's budget has [changed](crate::Store::set_device_budget).
    fn resized(&mut self, budget: u64) {
        let _ = budget;
    }

    /// Another plan has [the turn](crate::Store::learn_in_turn), so what was hot may not be now.
    fn new_turn(&mut self) {}

    /// Every buffer in this tier, in the order in which they should be evicted.
    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_>;

    /// Whether the buffer is worth more than a prefetch, and than any buffer in a plan. Hot buffers
    /// must come last among the [`victims`](Self::victims).
    fn is_hot(&self, id: BufferId) -> bool {
        let _ = id;
        false
    }
}
