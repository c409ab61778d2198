//! The cache's policy on the CPU. It makes the same choices as `kernels/gpu/rows/look_up.cuh`, and
//! copies no rows.

use std::collections::{BTreeMap, HashMap};

use super::{Shape, Slots};

/// Which rows have slots, and when each was last used.
#[derive(Debug, Default)]
pub struct Lru {
    generation: u64,
    ticks: u64,
    /// The slot and the tick of each row.
    places: HashMap<usize, (usize, u64)>,
    /// The rows by their ticks.
    order: BTreeMap<u64, usize>,
}

/// A row that must be fetched.
#[derive(Debug, Clone, Copy)]
pub struct Miss {
    /// Its number in the table.
    pub row: usize,
    /// The row of the output that it is written to.
    pub position: usize,
    /// The slot that it is written to as well.
    pub slot: Option<usize>,
}

/// Where a row of the output comes from, once the misses have been fetched.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    /// A slot that no miss of this call has taken.
    Slot(usize),
    /// The row of the output that a miss was written to.
    Position(usize),
    /// Nowhere, since its index is out of range.
    Zeros,
}

/// What one gather must do. If any of that fails, the books must [forget](Lru::forget).
#[derive(Debug, Default)]
pub struct Plan {
    /// Each distinct row that has no slot.
    pub misses: Vec<Miss>,
    /// The other rows of the output, by position.
    pub copies: Vec<(usize, Source)>,
    /// How many distinct rows had slots.
    pub hits: usize,
    /// The first index out of range.
    pub bad_index: Option<i64>,
}

impl Lru {
    /// Empties every slot.
    pub fn forget(&mut self) {
        self.places.clear();
        self.order.clear();
    }

    /// Plans a gather and updates the books. Rows count as used in the order in which they last appear
    /// in `indices`. In that order, missing rows take the slots that this gather doesn't use, until
    /// none is left.
    pub fn plan(
        &mut self,
        shape: Shape,
        slots: Slots,
        indices: &[i64],
        skip_negative: bool,
    ) -> Plan {
        if std::mem::replace(&mut self.generation, slots.generation) != slots.generation {
            self.forget();
        }
        let row_of = |index: i64| usize::try_from(index).ok().filter(|&row| row < shape.rows);
        let rows = || indices.iter().enumerate().filter_map(|(at, &it)| Some((row_of(it)?, at)));
        let (leaders, mut plan) = (rows().collect::<HashMap<_, _>>(), Plan::default());
        for (position, &index) in indices.iter().enumerate() {
            let Some(row) = row_of(index) else {
                if index != -1 || !skip_negative {
                    plan.bad_index.get_or_insert(index);
                    plan.copies.push((position, Source::Zeros));
                }
                continue;
            };
            match (self.places.get(&row), leaders[&row]) {
                (Some(&(slot, tick)), _) => {
                    plan.hits += usize::from(self.order.remove(&tick).is_some());
                    plan.copies.push((position, Source::Slot(slot)));
                }
                (None, leader) if leader == position => {
                    plan.misses.push(Miss { row, position, slot: None });
                }
                (None, leader) => plan.copies.push((position, Source::Position(leader))),
            }
        }
        for miss in &mut plan.misses {
            miss.slot = match self.places.len() {
                filled if filled < slots.count => Some(filled),
                _ => self.order.pop_first().and_then(|it| Some(self.places.remove(&it.1)?.0)),
            };
            self.places.extend(miss.slot.map(|slot| (miss.row, (slot, 0))));
        }
        for (row, _) in rows().filter(|(row, position)| leaders[row] == *position) {
            if let Some((_, tick)) = self.places.get_mut(&row) {
                self.ticks += 1;
                *tick = self.ticks;
                self.order.insert(self.ticks, row);
            }
        }
        plan
    }
}
