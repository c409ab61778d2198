//! What waiting costs. These cases have no peer, so each stands beside the limit that we promise.

use std::{thread, time::Duration};

use super::{cores::Placement, launch};
use crate::{
    Result,
    harness::{Comparison, Samples, Settings, Unit},
};

/// Reduce in a loop until the rank named next dies, and answer with the monotonic clock.
pub(super) const OUTLIVE: &str = "outlive";
/// Call one barrier, and answer with the CPU time that the process used meanwhile.
pub(super) const BLOCK: &str = "block";

const NOTICE_LIMIT_MS: f64 = 100.0;
const BLOCKED: Duration = Duration::from_secs(5);

/// From the SIGKILL of a busy rank to the last survivor's error.
pub(super) fn death_notice(settings: &Settings, placement: &Placement) -> Result<Comparison> {
    let ranks = placement.ranks();
    let mut figures = Vec::new();
    for round in 0..if settings.quick { 7 } else { 21 } {
        let (mut job, victim) = (launch::ours(placement)?, round % ranks);
        (0..ranks).try_for_each(|rank| job.tell(rank, &format!("{OUTLIVE} {victim}")))?;
        // Random, so that the death keeps no step with a timer of the library's.
        thread::sleep(Duration::from_micros(fastrand::u64(20_000..70_000)));
        let killed = milliseconds(libc::CLOCK_MONOTONIC);
        job.kill(victim)?;
        let mut survivors = (0..ranks).filter(|&rank| rank != victim);
        let last =
            survivors.try_fold(killed, |last, rank| job.answer(rank).map(|t| t.max(last)))?;
        figures.push(last - killed);
    }
    Ok(beside_limit(figures, NOTICE_LIMIT_MS, format!("none: our limit; {ranks} ranks")))
}

/// The CPU time of a rank's process, all threads counted, while its peer is late for a call.
pub(super) fn blocked_cpu(placement: &Placement) -> Result<Comparison> {
    let mut job = launch::ours(placement)?;
    job.tell(0, BLOCK)?;
    thread::sleep(BLOCKED);
    job.tell(1, BLOCK)?;
    let (used, _) = (job.answer(0)?, job.answer(1)?);
    let limit = BLOCKED.as_secs_f64() * 1e3 / 100.0;
    let share = format!("{:.3}% of a core over {BLOCKED:?}", used / limit);
    if used >= limit {
        return Err(format!("a blocked rank used {share}, and must stay under 1%").into());
    }
    Ok(beside_limit(vec![used], limit, format!("none: our limit of 1%; ours is {share}")))
}

fn beside_limit(figures: Vec<f64>, limit: f64, peer: String) -> Comparison {
    let (ours, theirs) = (Samples::new(figures), Samples::new(vec![limit]));
    Comparison { unit: Unit::MILLISECONDS, ours, peer, theirs }
}

/// Unlike an `Instant`, a reading of the monotonic clock can be sent to another process.
pub(super) fn milliseconds(clock: libc::clockid_t) -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(clock, &raw mut now) };
    now.tv_sec as f64 * 1e3 + now.tv_nsec as f64 / 1e6
}
