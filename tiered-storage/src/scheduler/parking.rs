//! Requests that wait for a lease or a pin to be dropped, and their deadlines.

use std::time::{Duration, Instant};

use super::{Effect, RequestId, Scheduler, area::AreaId};
use crate::{BufferId, Error, state::Goal};

pub(super) struct Parked {
    obstacle: Obstacle,
    deadline: Option<Instant>,
}

/// What a parked request waits for.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Lease(BufferId),
    Room { area: AreaId, asked: u64 },
}

impl Scheduler {
    /// Sets a request aside until a lease is dropped or another request lets go.
    pub(super) fn park(&mut self, id: RequestId, obstacle: Obstacle) {
        // A borrow ends by itself, so like a disk it is waited for with no deadline.
        let is_brief =
            matches!(obstacle, Obstacle::Room { area, asked } if self.borrows_block(area, asked));
        // A wake keeps its turn, or it could no longer tell what to undo.
        if self.requests.get(&id).is_some_and(|request| request.ask.goal == Goal::Load) {
            if !is_brief {
                self.give_up(id, obstacle, Duration::ZERO);
            }
            return;
        }
        let Some(mut request) = self.requests.remove(&id) else { return };
        request.stalled.get_or_insert_with(Instant::now);
        // The queues no longer keep its buffers alive.
        request.members.iter().for_each(|&member| self.entries[member].references += 1);
        self.dequeue(id, &mut request);
        let (now, patience) = (Instant::now(), request.patience);
        let deadline = now.checked_add(patience).filter(|_| !is_brief);
        self.requests.insert(id, request);
        // Younger requests could not evict its buffers until now. Waking older ones as well would
        // let two of them evict each other's for ever.
        self.unpark_from(id);
        self.parked.insert(id, Parked { obstacle, deadline });
        if patience.is_zero() && !is_brief {
            self.give_up(id, obstacle, self.settings.lease_timeout);
        } else if let Some(deadline) = deadline {
            self.set_alarm(deadline);
        }
    }

    fn set_alarm(&mut self, at: Instant) {
        if self.alarm.is_none_or(|set| at < set) {
            self.alarm = Some(at);
            self.effects.push(Effect::Alarm(at));
        }
    }

    /// Gives every parked request another try, oldest first.
    pub(super) fn unpark(&mut self) {
        self.unpark_from(RequestId(0));
    }

    fn unpark_from(&mut self, oldest: RequestId) {
        for (id, Parked { deadline, .. }) in self.parked.split_off(&oldest) {
            let Some(mut request) = self.requests.remove(&id) else { continue };
            if let Some(deadline) = deadline {
                request.patience = deadline.saturating_duration_since(Instant::now());
            }
            self.enqueue(id, &mut request, |_, _| {});
            request.members.iter().for_each(|&member| self.entries[member].references -= 1);
            self.requests.insert(id, request);
        }
    }

    /// Fails the parked requests whose time is up.
    pub(crate) fn expire(&mut self) {
        let now = Instant::now();
        self.alarm = None;
        let deadline = |(&id, it): (&RequestId, &Parked)| Some((id, it.obstacle, it.deadline?));
        for (id, obstacle, at) in self.parked.iter().filter_map(deadline).collect::<Vec<_>>() {
            if at <= now {
                self.give_up(id, obstacle, self.settings.lease_timeout)
            } else {
                self.set_alarm(at)
            }
        }
    }

    fn give_up(&mut self, id: RequestId, obstacle: Obstacle, waited: Duration) {
        let error = match obstacle {
            Obstacle::Lease(member) => {
                Error::Leased { buffer: self.entries[member].describe(member), waited }
            }
            Obstacle::Room { area, asked } => self.no_room(area, asked, waited),
        };
        self.finish(id, Err(error));
    }
}
