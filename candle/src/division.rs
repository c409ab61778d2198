//! Divides a device budget among a model's weights. It does no I/O.

use tiered_storage::{Choice, Item, RowCache};

/// The store aligns each buffer to this.
const ALIGNMENT: u64 = 512;

/// A weight, and the ways in which layers use it.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Need {
    /// Its bytes as it is stored, and in the model's type.
    pub(crate) stored: usize,
    pub(crate) converted: usize,
    /// How many layers use all of it.
    pub(crate) uses: u32,
    /// Its number of rows, if a layer takes single ones.
    pub(crate) rows: Option<usize>,
    /// Whether the rows are experts, which are worth caching.
    pub(crate) has_experts: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// It is a tensor of candle's.
    Stays,
    /// It is leased for each use as a whole. Its rows go through a cache with so many slots.
    Streams { slots: usize },
}

#[derive(Debug)]
pub(crate) struct Division {
    pub(crate) places: Vec<Place>,
    /// The store's part of the budget: the row caches, and the window through which weights stream.
    pub(crate) store: u64,
}

impl Need {
    /// A streamed weight is converted outside the budget, but one length must serve for choosing both ways.
    fn len(&self) -> u64 {
        (self.stored.max(self.converted) as u64).next_multiple_of(ALIGNMENT)
    }

    fn cache_room(&self, slots: usize) -> u64 {
        self.rows.map_or(0, |rows| RowCache::room(rows, self.stored / rows, slots).unwrap_or(0))
    }
}

/// Gives the least budget that would do, if this one is too small.
///
/// Weights that every pass uses come first, and the experts' slots get what they leave.
pub(crate) fn divide(needs: &[Need], budget: u64) -> Result<Division, u64> {
    let whole =
        |it: &Need| if it.has_experts { it.cache_room(it.rows.unwrap_or(0)) } else { it.len() };
    let all_fit = needs.iter().map(whole).sum::<u64>() <= budget;
    let dense = Vec::from_iter(needs.iter().filter(|it| it.uses > 0));
    let books: u64 = needs.iter().map(|it| it.cache_room(0)).sum();
    let longest =
        dense.iter().map(|it| (it.stored as u64).next_multiple_of(ALIGNMENT)).max().unwrap_or(0);
    let Some(left) =
        budget.checked_sub(books).filter(|&left| left >= longest).or(all_fit.then_some(budget))
    else {
        return Err(books + longest);
    };
    let items = Vec::from_iter(dense.iter().map(|it| Item { len: it.len(), uses: it.uses }));
    let Choice { stays, window } = Choice::new(&items, if all_fit { u64::MAX } else { left });
    let staying: u64 = items.iter().zip(&stays).filter(|it| *it.1).map(|it| it.0.len).sum();

    let experts = Vec::from_iter(needs.iter().filter(|it| it.has_experts));
    let slots_room = |slots: usize| -> u64 {
        experts
            .iter()
            .map(|it| it.cache_room(slots.min(it.rows.unwrap_or(0))) - it.cache_room(0))
            .sum()
    };
    let (most, spare) =
        (experts.iter().filter_map(|it| it.rows).max(), left.saturating_sub(staying + window));
    let slots =
        (0..=most.unwrap_or(0)).rfind(|&slots| all_fit || slots_room(slots) <= spare).unwrap_or(0);

    let (mut stays, mut store) = (stays.into_iter(), window);
    let place = |need: &Need| {
        let is_staying =
            if need.uses > 0 { stays.next() == Some(true) } else { all_fit && !need.has_experts };
        if is_staying {
            return Place::Stays;
        }
        let slots = need.rows.filter(|_| need.has_experts).map_or(0, |rows| rows.min(slots));
        store += need.cache_room(slots);
        Place::Streams { slots }
    };
    Ok(Division { places: needs.iter().map(place).collect(), store })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_budget_is_kept_or_refused_with_one_that_would_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (widening, count) = (random.usize(1..=2), random.usize(1..30));
            let need = |_| {
                let (rows, kind) = (random.usize(1..40), random.usize(..6));
                let stored = rows * random.usize(1..50_000);
                let (uses, rows) = (u32::from(kind > 1), (kind < 3).then_some(rows));
                Need { stored, converted: stored * widening, uses, rows, has_experts: kind == 0 }
            };
            let needs = Vec::from_iter((0..count).map(need));
            let budget = random.u64(..2 * needs.iter().map(Need::len).sum::<u64>());
            let (budget, Division { places, store }) = match divide(&needs, budget) {
                Ok(division) => (budget, division),
                Err(least) => (least, divide(&needs, least).unwrap()),
            };
            let (mut staying, mut caches, mut longest) = (0, 0, 0);
            for (need, place) in needs.iter().zip(places) {
                match place {
                    Place::Stays => staying += need.converted as u64,
                    Place::Streams { slots } => {
                        caches += need.cache_room(slots);
                        longest = longest.max(need.stored as u64 * u64::from(need.uses));
                    }
                }
            }
            assert!(
                staying + store <= budget && caches + longest <= store,
                "{needs:?} in {budget}"
            );
        }
    }
}
