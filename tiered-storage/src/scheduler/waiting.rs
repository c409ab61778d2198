//! Requests that wait for a lease or a pin to be dropped, their deadlines, and their turn.
//!
//! Later requests pass a waiting one, since the holder of a lease may need another before it lets
//! go. But short leases that overlap would then keep it waiting for good. So it alternates between
//! letting later requests pass and holding those in its way back, for twice as long each time.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use super::{RequestId, area::AreaId};
use crate::{BufferId, Tier};

/// How long a request first lets later ones pass, unless its timeout is short.
const FIRST_PERIOD: Duration = Duration::from_millis(20);
/// Only the oldest hold others back. Each of the rest becomes one of them in time.
const MOST_HOLDING_BACK: usize = 8;

/// What a parked request waits for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Obstacle {
    Lease(BufferId),
    Room {
        area: AreaId,
        asked: u64,
    },
    /// An older request's turn, until this time.
    Turn(Instant),
}

#[derive(Clone, Copy)]
pub(super) struct Parked {
    pub(super) obstacle: Obstacle,
    pub(super) deadline: Option<Instant>,
}

/// A request that has been parked, and hasn't ended.
struct Claim {
    since: Instant,
    members: HashSet<BufferId>,
    /// Where it has found no room.
    tier: Option<Tier>,
}

pub(super) struct Waiting {
    /// They hold nothing meanwhile.
    parked: BTreeMap<RequestId, Parked>,
    claims: BTreeMap<RequestId, Claim>,
    first_period: Duration,
    /// When the scheduler will next be told the time.
    alarm: Option<Instant>,
}

impl Waiting {
    pub(super) fn new(lease_timeout: Duration) -> Self {
        let first_period = (lease_timeout / 64).clamp(Duration::from_micros(1), FIRST_PERIOD);
        Self { parked: BTreeMap::new(), claims: BTreeMap::new(), first_period, alarm: None }
    }

    pub(super) fn is_parked(&self, id: RequestId) -> bool {
        self.parked.contains_key(&id)
    }

    pub(super) fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    pub(super) fn park(
        &mut self,
        id: RequestId,
        parked: Parked,
        members: &[BufferId],
        now: Instant,
    ) {
        self.parked.insert(id, parked);
        if !matches!(parked.obstacle, Obstacle::Turn(_)) {
            let new =
                || Claim { since: now, members: members.iter().copied().collect(), tier: None };
            let claim = self.claims.entry(id).or_insert_with(new);
            if let Obstacle::Room { area, .. } = parked.obstacle {
                claim.tier = Some(area.tier());
            }
        }
    }

    /// Takes out the parked requests from `oldest` on.
    pub(super) fn unpark_from(&mut self, oldest: RequestId) -> BTreeMap<RequestId, Parked> {
        self.parked.split_off(&oldest)
    }

    /// The request has ended. Says whether it was parked.
    pub(super) fn end(&mut self, id: RequestId) -> bool {
        self.claims.remove(&id);
        self.parked.remove(&id).is_some()
    }

    /// Until when a request must leave the way to an older one. With no tier, it may hold memory in any.
    pub(super) fn held_back_until(
        &self,
        id: RequestId,
        tier: Option<Tier>,
        members: &[BufferId],
        now: Instant,
    ) -> Option<Instant> {
        let older = self.claims.range(..id).take(MOST_HOLDING_BACK).map(|(_, claim)| claim);
        let in_the_way = |claim: &&Claim| {
            (claim.tier.is_some() && tier.is_none_or(|it| claim.tier == Some(it)))
                || members.iter().any(|it| claim.members.contains(it))
        };
        older.filter(in_the_way).find_map(|claim| self.end_of_turn(claim.since, now))
    }

    fn end_of_turn(&self, since: Instant, now: Instant) -> Option<Instant> {
        let (mut start, mut period) = (since, self.first_period);
        while start + 2 * period <= now {
            (start, period) = (start + 2 * period, 2 * period);
        }
        (start + period <= now).then(|| start + 2 * period)
    }

    /// Says whether the alarm must be set anew for this time.
    pub(super) fn wants_alarm(&mut self, at: Instant) -> bool {
        let is_sooner = self.alarm.is_none_or(|set| at < set);
        self.alarm = if is_sooner { Some(at) } else { self.alarm };
        is_sooner
    }

    /// An alarm has gone off. Gives each request that has a deadline.
    pub(super) fn deadlines(&mut self, now: Instant) -> Vec<(RequestId, Obstacle, Instant)> {
        // One that a sooner alarm replaced still goes off, and must not cause another.
        self.alarm.take_if(|at| *at <= now);
        self.parked.iter().filter_map(|(&id, it)| Some((id, it.obstacle, it.deadline?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_request_holds_back_only_later_ones_in_its_way_for_doubling_periods() {
        let (mut waiting, start) = (Waiting::new(Duration::from_secs(10)), Instant::now());
        let (ours, other) = ([BufferId(0)], [BufferId(1)]);
        let parked = Parked { obstacle: Obstacle::Lease(ours[0]), deadline: None };
        waiting.park(RequestId(5), parked, &ours, start);
        let until = |id, members: &[_], ms| {
            let now = start + Duration::from_millis(ms);
            let until = waiting.held_back_until(RequestId(id), Some(Tier::Device), members, now);
            until.map(|it| (it - start).as_millis())
        };
        let turns = [0, 20, 39, 40, 80, 120, 200].map(|ms| until(6, &ours, ms));
        assert_eq!(turns, [None, Some(40), Some(40), None, Some(120), None, Some(280)]);
        assert_eq!([until(4, &ours, 20), until(6, &other, 20)], [None; 2]);
    }
}
