//! When names and memory come and go.

use std::{
    collections::BTreeSet, fs, path::Path, sync::atomic::Ordering::SeqCst, thread, time::Duration,
};

use device_backend::testing::{in_own_process, with_own_tmpfs};
use shm_core::{Device, Error, Segment, sweep};

use crate::{
    Outcome,
    peer::{LONG, NOW, Peer, fork, name, path, role, say_and_stay, succeeds},
};

fn create(len: usize) -> shm_core::Result<Segment> {
    Segment::builder(len).name(name()).create()
}

#[test]
fn the_last_expected_peer_removes_the_name_and_the_memory_outlives_its_creator() -> Outcome {
    let segment = Segment::builder(100).name(name()).expect_peers(2).create()?;
    segment.write(96, b"kept")?;
    let first = Segment::attach(&name(), NOW)?;
    assert_eq!((first.len(), first.id(), first.expected_peers()), (100, segment.id(), Some(1)));
    assert!(path(&name()).exists());
    let second = Segment::attach_async(&name(), LONG).wait()?;
    assert!(!path(&name()).exists());
    assert!(matches!(Segment::attach(&name(), NOW), Err(Error::NotFound { .. })));
    assert_eq!(second.clone().holders()?, 3);

    assert!(second.is_creator_alive()?);
    drop((segment, first));
    assert!(!second.is_creator_alive()?);
    let mut bytes = [1; 100];
    second.read(0, &mut bytes)?;
    assert_eq!((&bytes[..96], &bytes[96..], second.holders()?), (&[0; 96][..], &b"kept"[..], 1));
    Ok(())
}

#[test]
fn only_the_creators_drop_or_a_holders_wish_removes_a_name_and_never_a_successors() -> Outcome {
    let old = create(1)?;
    drop(Segment::attach(&name(), NOW)?);
    let peer = Segment::attach(&name(), NOW)?;
    peer.remove_name()?;
    let new = create(2)?;
    peer.remove_name()?;
    drop(old);
    assert_eq!(Segment::attach(&name(), NOW)?.len(), 2);
    drop(new);
    assert!(!path(&name()).exists());

    let generated = Segment::builder(0).create()?;
    assert_eq!(generated.name(), Some(&*format!("{:032x}", generated.id())));
    assert!(Segment::attach(generated.name().unwrap(), NOW)?.is_empty());
    Ok(())
}

#[test]
fn a_second_create_of_a_live_name_fails_and_harms_nothing() -> Outcome {
    if role().is_some() {
        say_and_stay(matches!(create(10), Err(Error::Exists { .. })));
        return Ok(());
    }
    let segment = Segment::builder(8).name(name()).expect_peers(5).create()?;
    segment.atomic_u64(0)?.store(7, SeqCst);
    assert_eq!(Peer::start("rival").says(), "true");
    assert!(matches!(create(10), Err(Error::Exists { .. })));
    let peer = Segment::attach(&name(), NOW)?;
    assert_eq!(
        (peer.atomic_u64(0)?.load(SeqCst), peer.expected_peers(), peer.holders()?),
        (7, Some(4), 2)
    );
    Ok(())
}

#[test]
fn attachers_that_race_the_creator_see_it_whole_and_lose_no_count() -> Outcome {
    const ROUNDS: usize = 150;
    const LEN: usize = 1 << 20;
    if role().is_some() {
        for round in 0..ROUNDS {
            let name = format!("{}-{round}", name());
            // With no nap between the tries, so that one falls in the middle of the creation.
            let segment = std::iter::repeat_with(|| Segment::attach(&name, NOW))
                .inspect(|_| thread::yield_now())
                .take(10_000_000)
                .find(|attempt| !matches!(attempt, Err(Error::NotFound { .. })))
                .ok_or("it never came")??;
            assert_eq!((segment.len(), segment.atomic_u64(LEN - 8)?.load(SeqCst)), (LEN, 0));
            segment.atomic_u32(0)?.fetch_add(1, SeqCst);
        }
        say_and_stay("done");
        return Ok(());
    }
    let mut peers = [0; 4].map(|_| Peer::start("attacher"));
    for round in 0..ROUNDS {
        let name = format!("{}-{round}", name());
        let segment = Segment::builder(LEN).name(&name).expect_peers(4).create()?;
        let start = std::time::Instant::now();
        while segment.atomic_u32(0)?.load(SeqCst) < 4 {
            assert!(start.elapsed() < LONG, "a peer is missing from round {round}");
            thread::sleep(Duration::from_micros(100));
        }
        assert_eq!((segment.expected_peers(), path(&name).exists()), (Some(0), false));
    }
    assert!(peers.iter_mut().all(|peer| peer.says() == "done"));
    Ok(())
}

#[test]
fn no_more_attach_than_are_expected() -> Outcome {
    for _ in 0..30 {
        let (name, wait) = (name(), Duration::from_millis(5));
        let segment = Segment::builder(1).name(&name).expect_peers(3).create()?;
        let attached: Vec<_> = thread::scope(|scope| {
            let threads = [0; 8].map(|_| scope.spawn(|| Segment::attach(&name, wait)));
            threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!((attached.len(), segment.holders()?), (3, 4));
    }
    Ok(())
}

#[test]
fn a_killed_holder_stops_counting_even_if_its_forked_child_lives() -> Outcome {
    if role().is_some() {
        let _segment = Segment::attach(&name(), LONG)?;
        fork(|| {
            say_and_stay("attached");
            true
        });
        thread::sleep(LONG);
        return Ok(());
    }
    let mut peers = [0; 3].map(|_| Peer::start("holder"));
    let segment = create(1)?;
    peers.iter_mut().for_each(|peer| assert_eq!(peer.says(), "attached"));
    for (peer, left) in peers.iter_mut().zip([3, 2, 1]) {
        assert_eq!(segment.holders()?, left + 1);
        peer.kill();
        assert_eq!(segment.holders()?, left);
    }
    Ok(())
}

fn leave_a_dead_segment(role: &str) {
    let mut creator = Peer::start(role);
    assert_eq!(creator.says(), "made");
    creator.kill();
}

#[test]
fn a_dead_name_admits_nobody_and_goes_to_exactly_one_new_creator() -> Outcome {
    if role().is_some() {
        let _segment = create(1)?;
        say_and_stay("made");
        return Ok(());
    }
    for _ in 0..10 {
        leave_a_dead_segment("creator");
        assert!(matches!(Segment::attach(&name(), NOW), Err(Error::NotFound { .. })));
        let (name, waiting) = (name(), Segment::attach_async(&name(), LONG));
        let outcomes = thread::scope(|scope| {
            [0; 4]
                .map(|_| scope.spawn(|| Segment::builder(2).name(&name).create()))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(outcomes.iter().filter(|it| matches!(it, Err(Error::Exists { .. }))).count(), 3);
        assert_eq!(waiting.wait()?.id(), outcomes.iter().flatten().next().ok_or("no winner")?.id());
    }
    Ok(())
}

#[test]
fn a_sweep_removes_only_our_own_dead_segments() -> Outcome {
    if let Some(role) = role() {
        let _segment = Segment::builder(1).name(role).create()?;
        say_and_stay("made");
        return Ok(());
    }
    if !with_own_tmpfs(Path::new("/dev/shm"), 64 << 20, |_| {}) {
        return Ok(());
    }
    leave_a_dead_segment("dead");
    let mut creator = Peer::start("held");
    assert_eq!(creator.says(), "made");
    let _heir = Segment::attach("held", NOW)?;
    creator.kill();
    let mut bytes = fs::read(path("dead"))?;
    fs::write("/dev/shm/theirs", &bytes)?;
    bytes[8] += 1;
    fs::write(path("newer"), bytes)?;
    fs::write(path("foreign"), [1; 5000])?;

    assert_eq!(sweep()?, ["dead"]);
    assert_eq!(fs::read_dir("/dev/shm")?.count(), 4);
    Ok(())
}

#[test]
fn a_forked_child_that_exits_or_drops_changes_nothing() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let segment = Segment::builder(8).name(name()).expect_peers(2).create()?;
    let mut held = Some((segment.register(&Device::auto()?)?, segment));
    let ours = name();
    assert!(succeeds(fork(|| true)));
    assert!(succeeds(fork(|| {
        let (mapped, segment) = held.take().unwrap();
        let worked =
            segment.is_inherited() && segment.write(0, &[9]).and(segment.remove_name()).is_ok();
        drop((mapped, segment));
        // It can become a holder in its own right.
        worked && Segment::attach(&ours, NOW).is_ok_and(|own| own.holders().is_ok_and(|n| n == 2))
    })));
    let (_, segment) = held.ok_or("the child's take is its own")?;
    assert!(path(&name()).exists() && !segment.is_inherited());
    assert_eq!(
        (segment.holders()?, segment.expected_peers(), segment.atomic_u32(0)?.load(SeqCst) > 0),
        (1, Some(1), true)
    );
    Ok(())
}

#[test]
fn holders_are_counted_while_the_creator_removes_the_name() -> Outcome {
    let creator = Segment::builder(1).name(name()).create()?;
    let other = Segment::attach(&name(), NOW)?;
    let mut counts = BTreeSet::from([other.holders()?]);
    thread::scope(|scope| {
        let removing = scope.spawn(|| (0..20_000).for_each(|_| creator.remove_name().unwrap()));
        while !removing.is_finished() {
            counts.insert(other.holders().unwrap());
        }
    });
    assert_eq!(counts, BTreeSet::from([2]));
    Ok(())
}
