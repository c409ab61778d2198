//! Every event is tried in every state that can be reached, with up to two leases of a kind.

use std::{collections::HashSet, sync::LazyLock};

use super::*;

const ACCESSES: [Access; 2] = [Access::Read, Access::Write];
/// The tiers that can be leased, and how.
const LEASES: [(Tier, Access); 4] = [
    (Tier::Device, Access::Read),
    (Tier::Device, Access::Write),
    (Tier::Host, Access::Read),
    (Tier::Host, Access::Write),
];

fn goals() -> Vec<Goal> {
    let mut goals = vec![Goal::Relocate, Goal::Discard, Goal::Borrow, Goal::Idle, Goal::Survey];
    goals.push(Goal::Hold);
    goals.extend(LEASES.map(|(tier, access)| Goal::Lease(tier, access)));
    for tier in Tier::ALL {
        goals.extend([Goal::MoveTo(tier), Goal::Fill(tier), Goal::Load(tier)]);
        goals.extend(
            Tier::ALL
                .into_iter()
                .filter(|&to| to != tier && tier != Tier::File)
                .map(|to| Goal::Evict { tier, to }),
        );
    }
    goals
}

fn reachable() -> (HashSet<State>, Vec<Event>) {
    let mut events =
        vec![Event::Withdrawn, Event::Finished, Event::Failed, Event::Borrowed, Event::Returned];
    events.extend([Tier::Device, Tier::Host].map(Event::CodingStarted));
    events.extend([Event::CodingEnded, Event::Spoiled]);
    events.extend(goals().into_iter().map(Event::Want));
    events.extend(LEASES.iter().flat_map(|&(t, a)| [Event::Grant(t, a), Event::Dropped(t, a)]));
    for access in ACCESSES {
        events.extend([true, false].map(|ok| Event::Passed { access, ok }));
    }

    let mut seen = HashSet::from([State::default()]);
    seen.extend(Tier::ALL.map(State::lent));
    loop {
        let (states, known) = (seen.len(), events.len());
        for (state, event) in pairs(&seen, &events) {
            let (after, actions) = step(state, event);
            let mut counts = after.readers.iter().chain(&after.draining).chain([&after.borrowers]);
            if counts.all(|&count| count <= 2) {
                seen.insert(after);
            }
            if let Verdict::Needs(it) = actions.verdict {
                let through = it.passes_host().then(|| it.through_host());
                for start in [it, it.promised()].into_iter().chain(through).map(Event::Start) {
                    if !events.contains(&start) {
                        events.push(start);
                    }
                }
            }
        }
        if (states, known) == (seen.len(), events.len()) {
            return (seen, events);
        }
    }
}

fn pairs(states: &HashSet<State>, events: &[Event]) -> Vec<(State, Event)> {
    states.iter().flat_map(|&state| events.iter().map(move |&event| (state, event))).collect()
}

fn for_every_pair(check: impl Fn(State, Event, State, Actions) -> bool) {
    static REACHABLE: LazyLock<(HashSet<State>, Vec<Event>)> = LazyLock::new(reachable);
    let (states, events) = &*REACHABLE;
    assert!(states.len() > 500 && events.len() > 40, "{} by {}", states.len(), events.len());
    for (before, event) in pairs(states, events) {
        let (after, actions) = step(before, event);
        assert!(
            check(before, event, after, actions),
            "{before:?}\n{event:?}\n{after:?}\n{actions:?}"
        );
    }
}

#[test]
fn data_is_lost_only_to_a_discard_or_a_failed_write() {
    for_every_pair(|before, event, after, _| {
        let may_lose = matches!(
            event,
            Event::Want(Goal::Discard)
                | Event::Passed { access: Access::Write, ok: false }
                | Event::Spoiled
        );
        may_lose || before.valid.is_empty() || !after.valid.is_empty()
    });
}

#[test]
fn a_copy_becomes_valid_only_when_its_move_finishes() {
    for_every_pair(|before, event, after, _| {
        let gained = after.valid - before.valid;
        match (event, before.moving) {
            (Event::Finished, Some(it)) => gained == it.targets().when(!it.is_within_host()),
            _ => gained.is_empty(),
        }
    });
}

#[test]
fn the_source_stands_until_the_move_has_finished() {
    for_every_pair(|before, event, after, _| {
        before.moving.is_none()
            || matches!(event, Event::Finished | Event::Spoiled)
            || after.valid == before.valid
    });
}

#[test]
fn memory_in_use_is_never_released_and_none_is_leaked() {
    for_every_pair(|before, _, after, actions| {
        Tier::ALL.into_iter().all(|tier| {
            let used = after.is_in(tier)
                || after.readers.get(tier as usize).is_some_and(|&count| count > 0)
                || after.writer == Some(tier)
                || after.coding == Some(tier)
                || after.moving.is_some_and(|it| it.from == Some(tier) || it.targets().has(tier))
                || (tier == Tier::Device && after.is_draining());
            after.holds(tier) == used && actions.release.has(tier) == (before.holds(tier) && !used)
        })
    });
}

#[test]
fn memory_is_gained_only_by_a_move_into_tiers_that_had_none() {
    for_every_pair(|before, event, after, actions| match (event, actions.verdict) {
        (Event::Start(it), Verdict::Ready) => {
            after.held - before.held == it.targets().when(!it.is_within_host())
        }
        _ => (after.held - before.held).is_empty(),
    });
}

#[test]
fn a_writer_is_alone_with_the_only_copy() {
    for_every_pair(|_, _, after, _| {
        after.writer.is_none_or(|tier| {
            after.readers == [0; 2]
                && !after.is_borrowed()
                && after.moving.is_none()
                && (after.valid - Tiers::only(tier)).is_empty()
        })
    });
}

#[test]
fn nothing_is_copied_while_a_stream_may_still_write() {
    for_every_pair(|_, _, after, _| {
        after.draining[Access::Write as usize] == 0
            || (after.moving.is_none() && (after.valid - Tiers::only(Tier::Device)).is_empty())
    });
}

#[test]
fn an_impossible_event_changes_nothing() {
    for_every_pair(|before, event, after, actions| {
        actions.verdict != Verdict::Impossible
            || (before == after && !matches!(event, Event::Want(_)))
    });
}

#[test]
fn busy_always_ends_by_itself_and_leased_needs_a_lease() {
    for_every_pair(|_, _, after, actions| match actions.verdict {
        Verdict::Busy => {
            after.moving.is_some()
                || after.is_draining()
                || after.is_borrowed()
                || after.coding.is_some()
        }
        Verdict::Leased => after.is_leased(),
        _ => true,
    });
}

#[test]
fn one_move_reaches_any_goal() {
    for_every_pair(|_, event, after, actions| {
        let Verdict::Needs(it) = actions.verdict else { return true };
        let (started, start) = step(after, Event::Start(it));
        let finished = step(started, Event::Finished).0;
        let again = step(finished, event).1.verdict;
        start.verdict == Verdict::Ready
            && (again == Verdict::Ready
                || event == Event::Want(Goal::Relocate)
                || (again == Verdict::Busy
                    && (finished.is_draining() || finished.coding.is_some())))
    });
}

#[test]
fn a_finished_move_to_names_its_tier_and_holds_nothing_faster() {
    for_every_pair(|before, event, after, actions| match (event, actions.verdict) {
        (Event::Want(Goal::MoveTo(tier)), Verdict::Ready) => {
            after.tier().is_none_or(|now| now == tier)
                && !after.held.meets(Tiers::faster_than(tier))
                && (before.tier() != Some(tier) || before == after)
        }
        _ => true,
    });
}

#[test]
fn evicting_a_clean_copy_needs_no_move() {
    for_every_pair(|before, event, _, actions| match event {
        Event::Want(Goal::Evict { tier, .. }) if before.valid.iter().any(|other| other != tier) => {
            !matches!(actions.verdict, Verdict::Needs(_))
        }
        _ => true,
    });
}

#[test]
fn a_borrowed_buffer_loses_no_copy_and_is_not_written() {
    for_every_pair(|before, _, after, _| {
        !after.is_borrowed()
            || ((before.valid - after.valid).is_empty()
                && after.has_data()
                && after.draining[Access::Write as usize] == 0)
    });
}

#[test]
fn a_copy_that_is_being_coded_stays_and_is_not_written() {
    for_every_pair(|_, _, after, _| {
        after.coding.is_none_or(|tier| {
            after.holds(tier)
                && after.writer.is_none()
                && after.draining[Access::Write as usize] == 0
                && after.moving.is_none_or(|it| it.is_upload())
        })
    });
}

#[test]
fn a_host_copy_moves_within_the_host_only_while_it_is_not_leased_there() {
    for_every_pair(|_, _, after, _| {
        !after.moving.is_some_and(|it| it.is_within_host()) || !after.is_leased_in(Tier::Host)
    });
}

#[test]
fn an_idle_buffer_holds_only_its_valid_copies() {
    for_every_pair(|_, event, after, actions| {
        (event, actions.verdict) != (Event::Want(Goal::Idle), Verdict::Ready)
            || after
                == State {
                    valid: after.held,
                    held: after.valid,
                    lent_file: after.lent_file,
                    ..State::default()
                }
    });
}
