//! Setting a request aside until a lease is dropped, and giving it up when its time has run out.

use std::time::{Duration, Instant};

use super::{
    Effect, RequestId, Scheduler,
    waiting::{Obstacle, Parked},
};
use crate::{Error, state::Goal};

impl Scheduler {
    /// Sets a request aside until a lease is dropped or another request lets go.
    pub(super) fn park(&mut self, id: RequestId, obstacle: Obstacle) {
        // A borrow ends by itself, so like a disk it is waited for with no deadline.
        let is_brief =
            matches!(obstacle, Obstacle::Room { area, asked } if self.borrows_block(area, asked));
        // A wake keeps its turn, or it could no longer tell what to undo.
        if self.requests.get(&id).is_some_and(|request| request.command.is_wake()) {
            if !is_brief {
                self.give_up(id, obstacle, Duration::ZERO);
            }
            return;
        }
        // What fills the host is most likely other holds, which no waiting would end.
        if matches!(obstacle, Obstacle::Room { .. })
            && !is_brief
            && self.requests.get(&id).is_some_and(|request| request.command.goal == Goal::Hold)
        {
            return self.give_up(id, obstacle, Duration::ZERO);
        }
        let Some(mut request) = self.requests.remove(&id) else { return };
        let (now, patience) = (self.clock.now(), request.patience);
        request.stalled.get_or_insert(now);
        // The queues no longer keep its buffers alive.
        request.members.iter().for_each(|&member| self.entries[member].references += 1);
        self.dequeue(id, &mut request);
        let deadline = match obstacle {
            Obstacle::Turn(until) => Some(until),
            _ => now.checked_add(patience).filter(|_| !is_brief),
        };
        // Younger requests could not evict its buffers until now. Waking older ones as well would
        // let two of them evict each other's for ever.
        self.unpark_from(id);
        self.waiting.park(id, Parked { obstacle, deadline }, &request.members, now);
        self.requests.insert(id, request);
        if deadline == Some(now) && !matches!(obstacle, Obstacle::Turn(_)) {
            self.give_up(id, obstacle, self.settings.lease_timeout);
        } else if let Some(deadline) = deadline {
            self.set_alarm(deadline);
        }
    }

    fn set_alarm(&mut self, at: Instant) {
        if self.waiting.wants_alarm(at) {
            self.effects.push(Effect::Alarm(at));
        }
    }

    /// Gives every parked request another try, oldest first.
    #[inline]
    pub(super) fn unpark(&mut self) {
        self.unpark_from(RequestId(0));
    }

    fn unpark_from(&mut self, oldest: RequestId) {
        for (id, Parked { obstacle, deadline }) in self.waiting.unpark_from(oldest) {
            let Some(mut request) = self.requests.remove(&id) else { continue };
            if let Some(deadline) = deadline.filter(|_| !matches!(obstacle, Obstacle::Turn(_))) {
                request.patience = deadline.saturating_duration_since(self.clock.now());
            }
            self.enqueue(id, &mut request, |_, _| {});
            request.members.iter().for_each(|&member| self.entries[member].references -= 1);
            self.requests.insert(id, request);
        }
    }

    /// Fails the parked requests whose time is up, and lets those go on that had left the way.
    pub(crate) fn expire(&mut self) {
        let (now, mut first_free) = (self.clock.now(), None);
        for (id, obstacle, at) in self.waiting.deadlines(now) {
            match obstacle {
                _ if at > now => self.set_alarm(at),
                Obstacle::Turn(_) => first_free = first_free.or(Some(id)),
                _ => self.give_up(id, obstacle, self.settings.lease_timeout),
            }
        }
        first_free.into_iter().for_each(|id| self.unpark_from(id));
    }

    fn give_up(&mut self, id: RequestId, obstacle: Obstacle, waited: Duration) {
        let error = match obstacle {
            Obstacle::Lease(member) => {
                Error::Leased { buffer: self.entries[member].describe(member), waited }
            }
            Obstacle::Room { area, asked } => self.no_room(area, asked, waited),
            Obstacle::Turn(_) => unreachable!("an older request's turn ends by itself"),
        };
        self.finish(id, Err(error));
    }
}
