//! What a store's row caches have moved to the device. Kernels count that, so the store asks them.

use device_backend::rows::Tally;

#[derive(Default)]
pub(crate) struct Traffic {
    /// Each with the length of its rows.
    live: Vec<(Tally, usize)>,
    /// The plain and the stored bytes of the caches that have gone.
    retired: [u64; 2],
}

fn with([plain, stored]: [u64; 2], (tally, row_len): &(Tally, usize)) -> [u64; 2] {
    let stats = tally.read();
    [plain + stats.misses * *row_len as u64, stored + stats.bytes]
}

impl Traffic {
    pub(super) fn add(&mut self, tally: &Tally, row_len: usize) {
        self.live.push((tally.clone(), row_len));
    }

    /// Its work has ended.
    pub(super) fn retire(&mut self, tally: &Tally) {
        if let Some(at) = self.live.iter().position(|it| it.0.is(tally)) {
            self.retired = with(self.retired, &self.live.swap_remove(at));
        }
    }

    /// The plain bytes, and the stored ones.
    pub(crate) fn moved(&self) -> [u64; 2] {
        self.live.iter().fold(self.retired, with)
    }
}
