//! The ceiling between host and device: plain copies from the best kind of host memory.

use std::{ptr, thread};

use super::{
    cuda::CudaCopier,
    hip::HipCopier,
    huge_pages::HugePages,
    work::{Batch, Direction, Span, Work},
};
use crate::{
    Result,
    harness::{Side, gb_per_second},
    pattern::Pattern,
};

/// A range on the device, and one as long in each kind of host memory.
pub(super) trait Copier {
    /// What the report calls a copy with each kind.
    fn kinds(&self) -> &'static [&'static str];

    fn host(&mut self, kind: usize) -> &mut [u8];

    /// Returns once the copies have ended.
    ///
    /// # Safety
    ///
    /// The spans must lie within the ranges.
    unsafe fn copy(&mut self, kind: usize, batch: &Batch) -> Result;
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

    unsafe fn copy(&mut self, _: usize, batch: &Batch) -> Result {
        let bases =
            [&mut self.host, &mut self.device].map(|it| it.as_mut_ptr().expose_provenance());
        let run = |spans: &[Span], direction| {
            for span in spans {
                let [host, device] = [bases[0] + span.host, bases[1] + span.device]
                    .map(ptr::with_exposed_provenance_mut::<u8>);
                let (to, from) =
                    if direction == Direction::Up { (device, host) } else { (host, device) };
                // SAFETY: the span lies within both ranges, and the other direction keeps off it.
                unsafe { to.copy_from_nonoverlapping(from, span.len) };
            }
        };
        thread::scope(|scope| {
            if batch.up.is_empty() || batch.down.is_empty() {
                run(&batch.down, Direction::Down);
            } else {
                scope.spawn(|| run(&batch.down, Direction::Down));
            }
            run(&batch.up, Direction::Up);
        });
        Ok(())
    }
}

/// The memory for raw copies. Pinning gigabytes takes seconds, so cases share it.
pub(crate) struct Link {
    copier: Box<dyn Copier>,
    len: usize,
}

impl Link {
    pub(crate) fn new(backend: &str, len: usize) -> Result<Self> {
        let copier: Box<dyn Copier> = match backend {
            "cuda" => Box::new(CudaCopier::new(len)?),
            "rocm" => Box::new(HipCopier::new(len)?),
            "host" => Box::new(Memcpy { host: HugePages::new(len)?, device: HugePages::new(len)? }),
            other => return Err(format!("there is no raw peer for the {other} backend").into()),
        };
        Ok(Self { copier, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Picks the kind of host memory that is fastest at this work, and fills the sources.
    pub(crate) fn best(&mut self, work: Work) -> Result<RawCopies<'_>> {
        assert!(work.extent() <= self.len, "the link is too short for its work");
        let mut copies =
            RawCopies { copier: &mut *self.copier, kind: 0, work, pattern: Pattern::new() };
        let kinds = copies.copier.kinds().len();
        if kinds > 1 {
            let mut best = (0.0, 0);
            for kind in (0..kinds).cycle().take(3 * kinds) {
                copies.kind = kind;
                let speed = copies.round()?;
                if speed > best.0 {
                    best = (speed, kind);
                }
            }
            copies.kind = best.1;
        }
        copies.fill_sources()?;
        Ok(copies)
    }
}

pub(crate) struct RawCopies<'a> {
    copier: &'a mut dyn Copier,
    kind: usize,
    work: Work,
    /// Each source holds what the pattern has at its offset.
    pattern: Pattern,
}

impl RawCopies<'_> {
    pub(crate) fn name(&self) -> String {
        format!("{}: {}", self.work.name, self.copier.kinds()[self.kind])
    }

    fn fill_sources(&mut self) -> Result {
        self.pattern.fill(&mut self.copier.host(self.kind)[..self.work.extent()]);
        if self.work.down().next().is_some() {
            self.copy_all(Direction::Up)?;
            let host = self.copier.host(self.kind);
            self.work.down().for_each(|span| host[span.host..][..span.len].fill(0));
        }
        Ok(())
    }

    fn copy_all(&mut self, direction: Direction) -> Result {
        let all = Span { host: 0, device: 0, len: self.work.extent() };
        // SAFETY: `best` checked the work's extent.
        unsafe { self.copier.copy(self.kind, &Batch::one_way(direction, vec![all])) }
    }
}

impl Side for RawCopies<'_> {
    fn round(&mut self) -> Result<f64> {
        let Self { copier, kind, work, .. } = self;
        // SAFETY: `best` checked the work's extent.
        let copy = |batch| unsafe { copier.copy(*kind, batch) };
        gb_per_second(work.bytes(), || work.batches.iter().try_for_each(copy))
    }

    fn verify(&mut self) -> Result {
        let host = self.copier.host(self.kind);
        let mut right = (self.work.down())
            .all(|span| self.pattern.has_at(span.device, &host[span.host..][..span.len]));
        if self.work.up().next().is_some() {
            self.work.up().for_each(|span| host[span.device..][..span.len].fill(0));
            self.copy_all(Direction::Down)?;
            let device = self.copier.host(self.kind);
            right &= (self.work.up())
                .all(|span| self.pattern.has_at(span.host, &device[span.device..][..span.len]));
        }
        if right { Ok(()) } else { Err("a copy differs from its source".into()) }
    }
}
