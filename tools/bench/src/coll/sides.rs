//! The jobs of one placement. The first case that runs starts them, and the last drops them.

use std::time::{Duration, Instant};

use super::{cores::Placement, job::Job, launch, peer::Peer, race, work::Work};
use crate::{
    Result,
    harness::{Comparison, Settings},
};

/// What failed cases may cost before the others are given up.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Sides {
    placement: Placement,
    running: Option<Running>,
    lost: Duration,
}

struct Running {
    ours: Job,
    peers: Vec<(Peer, Job)>,
}

impl Sides {
    pub(crate) fn new(placement: Placement) -> Self {
        Self { placement, running: None, lost: Duration::ZERO }
    }

    pub(crate) fn race(&mut self, settings: &Settings, work: Work) -> Result<Comparison> {
        if self.lost >= PATIENCE {
            return Err("not run: earlier cases with these ranks took too long to fail".into());
        }
        let start = Instant::now();
        self.race_or_end_jobs(settings, work).inspect_err(|_| self.lost += start.elapsed())
    }

    /// A failure leaves ranks anywhere, so the next case starts new ones.
    fn race_or_end_jobs(&mut self, settings: &Settings, work: Work) -> Result<Comparison> {
        let mut running = self.running.take().map_or_else(|| self.start(settings), Ok)?;
        loop {
            let Running { ours, peers } = &mut running;
            let entrants = peers.iter_mut().filter(|(peer, _)| peer.enters(work));
            let jobs = [ours].into_iter().chain(entrants.map(|(_, job)| job)).collect();
            match race::run(settings, &self.placement, jobs, work) {
                Ok(comparison) => {
                    self.running = Some(running);
                    return Ok(comparison);
                }
                Err(error) => {
                    let at = peers.iter().position(|(peer, job)| peer.is_tuned() && job.failed());
                    let Some(at) = at else { return Err(error) };
                    peers.remove(at);
                    warn_of_lost_tuning(&*error);
                }
            }
        }
    }

    fn start(&self, settings: &Settings) -> Result<Running> {
        let is_wanted = |peer: &Peer| {
            // Ranks that share cores race only the MPI that is told to yield.
            let spins = self.placement.is_crowded() && *peer == Peer::Mpich;
            !(settings.ours_only || spins || (settings.stock_mpi && peer.is_tuned()))
        };
        let mut running = Running { ours: launch::ours(&self.placement)?, peers: Vec::new() };
        for peer in Peer::ALL.into_iter().filter(is_wanted) {
            match launch::mpi(peer, &self.placement, settings.stock_mpi) {
                Ok(job) => running.peers.push((peer, job)),
                Err(error) if peer.is_tuned() => warn_of_lost_tuning(&*error),
                Err(error) => return Err(error),
            }
        }
        Ok(running)
    }
}

/// A setting that doesn't work on this host is not the peer's best.
fn warn_of_lost_tuning(error: &dyn std::error::Error) {
    eprintln!("warning: going on without one of the peer's settings: {error}");
}
