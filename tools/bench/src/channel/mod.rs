//! Suite `channel`: a message goes from one process to another, and a second comes back. Allreduce
//! in device memory is here too, since it runs on the same kind of job as those messages.
//!
//! In host memory a round trip is one more operation of the jobs of suite `coll`. In device memory
//! each side is a job of its own kind, which takes the same orders.

mod all_reduce;
mod device_jobs;
mod device_rank;
mod round_trip;

use std::{cell::Cell, rc::Rc};

use crate::{
    Result,
    coll::{
        self,
        cores::{self, Placement},
        job::Job,
        race,
        sides::Sides,
        work::{BYTES, Operation, Work},
    },
    harness::{Case, Settings},
};
pub(crate) use device_rank::serve as serve_as_rank;

/// They all share one GPU.
const REDUCING_RANKS: [usize; 2] = [2, 4];

pub(crate) fn cases(settings: &Settings) -> Result<Vec<Case>> {
    let cores = cores::available()?;
    let Some(two) = cores.get(..2) else { return Ok(Vec::new()) };
    let sides = Rc::new(Sides::new(Placement::pinned(two)).into());
    let work = |bytes| Work::new(Operation::RoundTrip, bytes, 2);
    let on_host = |bytes| coll::case(format!("host-round-trip/{bytes}"), &sides, work(bytes));
    let mut cases = Vec::from(BYTES.map(on_host));

    if !settings.device.is_host() || settings.ours_only {
        let (name, start) = ("device-round-trip", device_jobs::round_trip);
        cases.extend(on_device(name, Operation::RoundTrip, 2, &cores, start));
    }
    for ranks in REDUCING_RANKS {
        let (name, start) = (format!("device-allreduce/{ranks}"), device_jobs::all_reduce);
        cases.extend(on_device(&name, Operation::DeviceAllReduce, ranks, &cores, start));
    }
    Ok(cases)
}

/// A case for each size. The first that runs starts the jobs, and the last drops them.
fn on_device(
    name: &str,
    operation: Operation,
    ranks: usize,
    cores: &[usize],
    start: fn(&Settings, usize) -> Result<Vec<Job>>,
) -> [Case; BYTES.len()] {
    let running = Rc::new(Cell::new(None));
    BYTES.map(|bytes| {
        // The driver has threads of its own, so these ranks are not pinned.
        let (running, placement) = (Rc::clone(&running), Placement::crowded(ranks, cores));
        let work = Work::new(operation, bytes, ranks);
        Case::new(format!("{name}/{bytes}"), move |settings| {
            // A failure leaves ranks anywhere, so the next case starts new ones.
            let mut jobs = running.take().map_or_else(|| start(settings, ranks), Ok)?;
            let comparison = race::run(settings, &placement, jobs.iter_mut().collect(), work)?;
            running.set(Some(jobs));
            Ok(comparison)
        })
    })
}
