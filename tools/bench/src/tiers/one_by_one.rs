//! `one-by-one/*`: the CPU time of small buffers that go to or from disk in a call each. The peer is
//! the same buffers in one call.

use std::time::Duration;

use tiered_storage::{Buffer, Pending, Tier};

use super::{
    contents::Contents,
    rig::{Budgets, Rig},
};
use crate::{
    Result,
    harness::{Case, Settings, Side, Unit, compare},
};

const COUNT: usize = 2048;

#[derive(Clone, Copy)]
enum Work {
    /// `move_to` the file tier.
    Spill,
    /// Leases on buffers that are on disk.
    Load,
    /// Leases on new buffers, each of which sends a modified one to disk.
    Evict,
}

#[derive(Clone, Copy)]
enum Calls {
    /// A call for each buffer, all made before the first is waited for.
    Queued,
    /// Each call is waited for before the next is made.
    Waited,
    One,
}

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (what, work) in [("spill", Work::Spill), ("load", Work::Load), ("evict", Work::Evict)] {
        for (how, calls) in [("queued", Calls::Queued), ("waited", Calls::Waited)] {
            cases.extend([4096, 65536].map(|len| {
                Case::new(format!("one-by-one/{what}/{how}/{len}"), move |settings| {
                    let side = |calls| OneByOne::new(settings, work, calls, len);
                    let (mut ours, mut batch) = (side(calls)?, side(Calls::One)?);
                    let peer = "one call for all; CPU time for each buffer".into();
                    compare(settings.quick, Unit::MICROSECONDS, &mut ours, peer, &mut batch)
                })
            }));
        }
    }
    cases
}

struct OneByOne {
    buffers: Vec<Buffer>,
    work: Work,
    calls: Calls,
    rig: Rig,
    contents: Contents,
}

impl OneByOne {
    fn new(settings: &Settings, work: Work, calls: Calls, len: usize) -> Result<Self> {
        let budgets = Budgets { device: COUNT * len, ..Budgets::default() };
        let rig = Rig::with(settings, budgets, |builder| builder.spill_dir(&settings.dir))?;
        let (buffers, contents) = (rig.buffers(COUNT, len)?, Contents::new(&rig)?);
        Ok(Self { buffers, work, calls, rig, contents })
    }

    /// The microseconds of CPU time that `call` takes for each buffer, in all threads.
    fn time<T>(&self, buffers: &[Buffer], call: impl Fn(&[Buffer]) -> Pending<T>) -> Result<f64> {
        let start = cpu_time();
        let kept: tiered_storage::Result<Vec<T>> = match self.calls {
            Calls::Queued => {
                let queued: Vec<_> = buffers.chunks(1).map(call).collect();
                queued.into_iter().map(Pending::wait).collect()
            }
            Calls::Waited => buffers.chunks(1).map(|one| call(one).wait()).collect(),
            Calls::One => call(buffers).wait().map(|it| vec![it]),
        };
        let _kept = kept?;
        self.rig.stream.synchronize()?;
        Ok((cpu_time() - start).as_secs_f64() * 1e6 / COUNT as f64)
    }
}

impl Side for OneByOne {
    fn round(&mut self) -> Result<f64> {
        self.contents.rewrite(&self.rig, &self.buffers)?;
        let Self { buffers, rig: Rig { store, stream, .. }, .. } = &*self;
        match self.work {
            Work::Spill => self.time(buffers, |set| store.move_to(set, Tier::File)),
            Work::Load => {
                store.move_to(buffers, Tier::File).wait()?;
                self.rig.wipe(COUNT, buffers[0].len())?;
                self.time(buffers, |set| store.acquire(set, stream))
            }
            Work::Evict => {
                let new = self.rig.buffers(COUNT, buffers[0].len())?;
                self.time(&new, |set| store.acquire_mut(set, stream))
            }
        }
    }

    fn verify(&mut self) -> Result {
        self.contents.verify_small(&self.rig, &self.buffers)
    }
}

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`, and every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::from_secs(time.tv_sec.cast_unsigned())
        + Duration::from_nanos(time.tv_nsec.cast_unsigned())
}
