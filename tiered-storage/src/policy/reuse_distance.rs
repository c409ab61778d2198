//! The default policy.

use super::Policy;
use crate::BufferId;

/// Ranks by the distance between uses, as LIRS does.
///
/// Most of the tier is kept for hot buffers. A cold one displaces a hot one only if it was used
/// twice since that one was last used. A scan never is, so it flows through the cold part, where
/// under LRU it would evict each buffer just before its turn.
pub(crate) struct ReuseDistance {
    nodes: Vec<Node>,
    /// Cold and hot buffers, each least recently used first.
    lists: [List; 2],
    clock: u64,
    hot_bytes: u64,
    capacity: u64,
    largest: u64,
}

#[derive(Clone, Copy, Default)]
struct Node {
    last_use: u64,
    use_before: u64,
    len: u64,
    list: Option<Heat>,
    previous: Option<BufferId>,
    next: Option<BufferId>,
}

#[derive(Clone, Copy, PartialEq)]
enum Heat {
    Cold,
    Hot,
}

#[derive(Clone, Copy, Default)]
struct List {
    first: Option<BufferId>,
    last: Option<BufferId>,
}

impl ReuseDistance {
    pub(crate) fn new(capacity: u64) -> Self {
        let lists = Default::default();
        Self { nodes: Vec::new(), lists, clock: 0, hot_bytes: 0, capacity, largest: 0 }
    }

    pub(super) fn ranks(&self, id: BufferId) -> bool {
        self.nodes.get(id.index()).is_some_and(|node| node.list.is_some())
    }

    fn node(&mut self, id: BufferId) -> &mut Node {
        if id.index() >= self.nodes.len() {
            self.nodes.resize(id.index() + 1, Node::default());
        }
        &mut self.nodes[id.index()]
    }

    /// The cold part must hold a buffer in use and the next, or every miss would evict a hot one.
    fn hot_limit(&self) -> u64 {
        self.capacity - (2 * self.largest).clamp(self.capacity / 8, self.capacity / 2)
    }

    fn place(&mut self, id: BufferId, was_hot: bool) {
        let Node { use_before, len, .. } = *self.node(id);
        let coldest_hot = self.lists[Heat::Hot as usize].first;
        let displaces = coldest_hot.is_some_and(|it| self.nodes[it.index()].last_use < use_before);
        let fits = use_before > 0 && self.hot_bytes + len <= self.hot_limit();
        self.append(id, if was_hot || displaces || fits { Heat::Hot } else { Heat::Cold });
        self.cool_to(self.hot_limit());
    }

    fn cool_to(&mut self, hot_bytes: u64) {
        while self.hot_bytes > hot_bytes
            && let Some(coldest) = self.lists[Heat::Hot as usize].first
        {
            self.unlink(coldest);
            self.append(coldest, Heat::Cold);
        }
    }

    fn append(&mut self, id: BufferId, heat: Heat) {
        let previous = self.lists[heat as usize].last.replace(id);
        match previous {
            Some(previous) => self.nodes[previous.index()].next = Some(id),
            None => self.lists[heat as usize].first = Some(id),
        }
        let node = &mut self.nodes[id.index()];
        (node.list, node.previous, node.next) = (Some(heat), previous, None);
        self.hot_bytes += if heat == Heat::Hot { node.len } else { 0 };
    }

    fn unlink(&mut self, id: BufferId) -> Option<Heat> {
        let heat = self.node(id).list.take()?;
        let Node { previous, next, len, .. } = self.nodes[id.index()];
        match previous {
            Some(previous) => self.nodes[previous.index()].next = next,
            None => self.lists[heat as usize].first = next,
        }
        match next {
            Some(next) => self.nodes[next.index()].previous = previous,
            None => self.lists[heat as usize].last = previous,
        }
        self.hot_bytes -= if heat == Heat::Hot { len } else { 0 };
        Some(heat)
    }
}

impl Policy for ReuseDistance {
    fn used(&mut self, id: BufferId) {
        let now = self.clock + 1;
        let node = self.node(id);
        // Two uses in a row, such as a write and then a read, say nothing of later ones.
        if node.last_use > 0 && node.last_use + 1 == now {
            return;
        }
        (node.use_before, node.last_use) = (node.last_use, now);
        self.clock = now;
        if let Some(heat) = self.unlink(id) {
            self.place(id, heat == Heat::Hot);
        }
    }

    fn entered(&mut self, id: BufferId, len: usize) {
        self.node(id).len = len as u64;
        self.largest = self.largest.max(len as u64);
        self.place(id, false);
    }

    fn left(&mut self, id: BufferId) {
        self.unlink(id);
    }

    fn forget(&mut self, id: BufferId) {
        if let Some(node) = self.nodes.get_mut(id.index()) {
            *node = Node::default();
        }
    }

    fn resized(&mut self, budget: u64) {
        self.capacity = budget;
        self.cool_to(self.hot_limit());
    }

    fn new_turn(&mut self) {
        self.cool_to(0);
    }

    fn victims(&self) -> Box<dyn Iterator<Item = BufferId> + '_> {
        let walk =
            |list: &List| std::iter::successors(list.first, |id| self.nodes[id.index()].next);
        Box::new(self.lists.iter().flat_map(walk))
    }

    fn is_hot(&self, id: BufferId) -> bool {
        self.nodes.get(id.index()).is_some_and(|node| node.list == Some(Heat::Hot))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// The share of hits in the second half of `uses`, with room for `slots` equal buffers.
    fn hit_rate(slots: usize, uses: &[u32]) -> f64 {
        let (mut policy, mut resident) = (ReuseDistance::new(slots as u64), HashSet::new());
        let mut hits = 0;
        for (n, id) in uses.iter().map(|&id| BufferId(id)).enumerate() {
            policy.used(id);
            if resident.contains(&id) {
                hits += u32::from(n >= uses.len() / 2);
                continue;
            }
            if resident.len() == slots {
                let victim = policy.victims().next().unwrap();
                assert!(resident.remove(&victim));
                policy.left(victim);
            }
            resident.insert(id);
            policy.entered(id, 1);
            assert_eq!(policy.victims().count(), resident.len());
        }
        f64::from(hits) / (uses.len() / 2) as f64
    }

    #[test]
    fn a_cyclic_scan_keeps_most_of_what_fits() {
        let uses: Vec<_> = (0..640).map(|n| n % 64).collect();
        assert!(hit_rate(32, &uses) >= 28.0 / 64.0);
    }

    #[test]
    fn hot_buffers_survive_a_stream_of_new_ones() {
        let uses: Vec<_> =
            (0..4000).map(|n| if n % 4 == 0 { n / 4 % 20 } else { 100 + n }).collect();
        assert!(hit_rate(32, &uses) >= 0.25);
    }

    #[test]
    fn a_new_working_set_replaces_the_old() {
        let uses: Vec<_> = (0..1000).map(|n| n % 25 + if n < 400 { 0 } else { 100 }).collect();
        assert!(hit_rate(32, &uses) >= 1.0);
    }
}
