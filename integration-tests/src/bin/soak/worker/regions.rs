//! A region that sleeps from one step to the next, while other work uses its store.

use device_backend::Stream;
use fastrand::Rng;
use tiered_storage::{Allocation, Region, Sleep, Store};

use super::contents::{Contents, download, verify};
use crate::{Result, work::Work};

const MOST_LIVE: usize = 6;
const LONGEST: usize = 1 << 20;
/// What a discard spares waits on the heap, where more would look like growth.
const LONGEST_SPARED: usize = 8 << 10;

pub(super) struct Sleeper {
    region: Region,
    live: Vec<(Allocation, Expected)>,
}

#[derive(Clone, Copy)]
enum Expected {
    Written(Contents),
    Zeros,
}

impl Sleeper {
    pub(super) fn new(store: &Store) -> Result<Self> {
        Ok(Self { region: Region::new(store)?, live: Vec::new() })
    }

    pub(super) fn step(&mut self, stream: &Stream, rng: &mut Rng) -> Result {
        let was_asleep = self.region.is_asleep();
        self.region.wake()?;
        for (allocation, expected) in &self.live {
            let found = download(&allocation.lease()?, stream)?;
            match expected {
                Expected::Written(contents) => contents.verify("a region", &found),
                Expected::Zeros => verify("a discarded region", &found, &vec![0; found.len()]),
            }?;
        }
        Work::RegionWakes.add(was_asleep.into());

        if rng.u32(..4) == 0 {
            self.region.set_frozen(rng.bool())?;
        }
        // A frozen region that isn't written to sleeps with the copies that it has.
        for _ in 0..rng.u32(..3) {
            self.write_one(stream, rng)?;
        }
        self.sleep(rng)
    }

    /// An allocation whose write fails is dropped.
    fn write_one(&mut self, stream: &Stream, rng: &mut Rng) -> Result {
        let index = rng.usize(..MOST_LIVE);
        let old = (index < self.live.len()).then(|| self.live.swap_remove(index).0);
        let allocation = match old.filter(|_| rng.bool()) {
            Some(old) => old,
            None => self.region.allocate(Contents::random(LONGEST, rng).len)?,
        };
        let contents = Contents { len: allocation.len(), seed: rng.u64(..) };
        contents.write(&mut allocation.lease()?, stream)?;
        self.live.push((allocation, Expected::Written(contents)));
        Ok(())
    }

    fn sleep(&mut self, rng: &mut Rng) -> Result {
        if rng.u32(..4) != 0 {
            return Ok(self.region.sleep(if rng.bool() { Sleep::Host } else { Sleep::File })?);
        }
        let is_spared = |it: &Allocation| it.len() <= LONGEST_SPARED;
        let spared = self.live.iter().map(|it| &it.0).filter(|it| is_spared(it));
        self.region.discard_except(&spared.map(|it| (it.ptr(), it.len())).collect::<Vec<_>>())?;
        let discarded = self.live.iter_mut().filter(|it| !is_spared(&it.0));
        discarded.for_each(|(_, expected)| *expected = Expected::Zeros);
        Ok(())
    }
}
