//! The order in which a pass is expected to read what it has pushed.

/// Entries are known by their places among those of a pass, since each pass has new ones.
#[derive(Default)]
pub(super) struct ReadOrder {
    /// How many entries the last pass had, and those that it read, in order.
    count: usize,
    reads: Vec<usize>,
}

impl ReadOrder {
    /// A pass with that many entries begins to read. It is expected to do as the last one did if that
    /// had as many, and else to read the last first.
    pub(super) fn begin(&mut self, count: usize) -> Vec<usize> {
        let mut order = std::mem::take(&mut self.reads);
        if std::mem::replace(&mut self.count, count) != count {
            order.clear();
        }
        let mut is_known = vec![false; count];
        order.iter().for_each(|&place| is_known[place] = true);
        order.extend((0..count).rev().filter(|&place| !is_known[place]));
        order
    }

    /// Entries that are read over and over, with no push between, don't lengthen the order for ever.
    pub(super) fn note(&mut self, place: usize) {
        if place < self.count && self.reads.len() < 4 * self.count {
            self.reads.push(place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_of_the_same_length_is_expected_to_read_as_the_last_did() {
        let mut order = ReadOrder::default();
        assert_eq!(order.begin(5), [4, 3, 2, 1, 0]);
        [3, 4, 1, 3, 9].into_iter().for_each(|place| order.note(place));
        assert_eq!(order.begin(5), [3, 4, 1, 3, 2, 0]);
        order.note(0);
        assert_eq!(order.begin(3), [2, 1, 0]);
    }
}
