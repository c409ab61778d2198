//! The ceiling between host and device: one copy of everything.

use super::{cuda::CudaCopier, huge_pages::HugePages};
use crate::{
    Result,
    harness::{Side, gb_per_second},
    pattern::Pattern,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    /// From the host to the device.
    Up,
    Down,
}

/// A range on the device, and one as long in each kind of host memory.
pub(super) trait Copier {
    /// What the report calls a copy with each kind.
    fn kinds(&self) -> &'static [&'static str];

    fn host(&mut self, kind: usize) -> &mut [u8];

    /// Returns once the copy has ended.
    fn copy(&mut self, kind: usize, direction: Direction) -> Result;
}

struct Memcpy {
    host: HugePages,
    device: HugePages,
}

impl Copier for Memcpy {
    fn kinds(&self) -> &'static [&'static str] {
        &["memcpy, huge pages"]
    }

    fn host(&mut self, _: usize) -> &mut [u8] {
        &mut self.host
    }

    fn copy(&mut self, _: usize, direction: Direction) -> Result {
        match direction {
            Direction::Up => self.device.copy_from_slice(&self.host),
            Direction::Down => self.host.copy_from_slice(&self.device),
        }
        Ok(())
    }
}

/// The memory for raw copies. Pinning it takes seconds, so both directions share it.
pub(crate) struct Link(Box<dyn Copier>);

impl Link {
    pub(crate) fn new(backend: &str, len: usize) -> Result<Self> {
        Ok(Self(match backend {
            "cuda" => Box::new(CudaCopier::new(len)?),
            "host" => Box::new(Memcpy { host: HugePages::new(len)?, device: HugePages::new(len)? }),
            other => return Err(format!("there is no raw peer for the {other} backend").into()),
        }))
    }

    /// Picks the kind of host memory that is fastest in this direction, and fills the source.
    pub(crate) fn best(&mut self, direction: Direction) -> Result<RawCopy<'_>> {
        let mut copy =
            RawCopy { copier: &mut *self.0, kind: 0, direction, pattern: Pattern::new() };
        let kinds = copy.copier.kinds().len();
        if kinds > 1 {
            let mut best = (0.0, 0);
            for kind in (0..kinds).cycle().take(3 * kinds) {
                copy.kind = kind;
                let speed = copy.round()?;
                if speed > best.0 {
                    best = (speed, kind);
                }
            }
            copy.kind = best.1;
        }
        copy.pattern.fill(copy.copier.host(copy.kind));
        if direction == Direction::Down {
            copy.copier.copy(copy.kind, Direction::Up)?;
            copy.copier.host(copy.kind).fill(0);
        }
        Ok(copy)
    }
}

pub(crate) struct RawCopy<'a> {
    copier: &'a mut dyn Copier,
    kind: usize,
    direction: Direction,
    pattern: Pattern,
}

impl RawCopy<'_> {
    pub(crate) fn name(&self) -> String {
        self.copier.kinds()[self.kind].to_owned()
    }
}

impl Side for RawCopy<'_> {
    fn round(&mut self) -> Result<f64> {
        let len = self.copier.host(self.kind).len();
        gb_per_second(len, || self.copier.copy(self.kind, self.direction))
    }

    fn verify(&mut self) -> Result {
        if self.direction == Direction::Up {
            self.copier.host(self.kind).fill(0);
            self.copier.copy(self.kind, Direction::Down)?;
        }
        let right = self.pattern.matches(self.copier.host(self.kind));
        if right { Ok(()) } else { Err("the copy differs from its source".into()) }
    }
}
