//! Which copies a raw peer makes between a range on the host and one as long on the device.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the host to the device.
    Up,
    Down,
}

/// One call's copy, by its offsets in the two ranges.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) host: usize,
    pub(super) device: usize,
    pub(super) len: usize,
}

/// Copies that are all queued before any is waited for. The two directions run at once, so what one
/// writes the other never touches.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) up: Vec<Span>,
    pub(super) down: Vec<Span>,
}

impl Batch {
    pub(super) fn one_way(direction: Direction, spans: Vec<Span>) -> Self {
        match direction {
            Direction::Up => Self { up: spans, down: Vec::new() },
            Direction::Down => Self { up: Vec::new(), down: spans },
        }
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = &Span> {
        self.up.iter().chain(&self.down)
    }

    /// How long the ranges must be.
    pub(super) fn extent(&self) -> usize {
        self.spans().map(|span| span.host.max(span.device) + span.len).max().unwrap_or(0)
    }
}

/// Batches that run one after the other. No copy reads what another wrote.
pub(crate) struct Work {
    pub(super) batches: Vec<Batch>,
    /// What the report calls it.
    pub(super) name: String,
}

impl Work {
    /// `count` copies of `len` bytes, laid end to end.
    pub(crate) fn in_a_row(direction: Direction, count: usize, len: usize) -> Self {
        let spans = (0..count).map(|n| Span { host: n * len, device: n * len, len }).collect();
        let name = if count == 1 { "one copy".into() } else { format!("{count} copies") };
        Self { batches: vec![Batch::one_way(direction, spans)], name }
    }

    /// A copy of `len` bytes each way.
    pub(crate) fn both_ways(len: usize) -> Self {
        let (up, down) = (Span { host: 0, device: len, len }, Span { host: len, device: 0, len });
        let batch = Batch { up: vec![up], down: vec![down] };
        Self { batches: vec![batch], name: "two copies at once".into() }
    }

    /// `count` copies up, in random order on each side, with a gap after each.
    pub(crate) fn scattered(count: usize, len: usize) -> Self {
        let places = shuffled(count).into_iter().zip(shuffled(count));
        let spans = places.map(|(h, d)| Span { host: 2 * h * len, device: 2 * d * len, len });
        let batches = vec![Batch::one_way(Direction::Up, spans.collect())];
        Self { batches, name: format!("a loop of {count} copies") }
    }

    /// `count` copies down from random slots into a row, and then as many up to other slots.
    pub(crate) fn out_and_back(count: usize, len: usize) -> Self {
        let slots = (0..).zip(shuffled(2 * count));
        let mut down: Vec<_> =
            slots.map(|(h, d)| Span { host: h * len, device: d * len, len }).collect();
        let up = down.split_off(count);
        let batches =
            vec![Batch::one_way(Direction::Down, down), Batch::one_way(Direction::Up, up)];
        Self { batches, name: format!("a loop of {count} copies each way") }
    }

    /// How long a link must be for it.
    pub(crate) fn extent(&self) -> usize {
        self.batches.iter().map(Batch::extent).max().unwrap_or(0)
    }

    pub(super) fn bytes(&self) -> usize {
        self.batches.iter().flat_map(Batch::spans).map(|span| span.len).sum()
    }

    pub(super) fn up(&self) -> impl Iterator<Item = &Span> {
        self.batches.iter().flat_map(|batch| &batch.up)
    }

    pub(super) fn down(&self) -> impl Iterator<Item = &Span> {
        self.batches.iter().flat_map(|batch| &batch.down)
    }
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..count).collect();
    fastrand::shuffle(&mut numbers);
    numbers
}
