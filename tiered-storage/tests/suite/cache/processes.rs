//! Several processes on one directory, which are killed, stopped and forked.

use std::{
    collections::HashMap,
    env,
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use device_backend::testing::{in_own_process, pattern, rerun_current_test};
use tiered_storage::{
    Cache, Error,
    testing::{Io, IoFaults},
};

use super::{KIB, builder, bytes_in, count_right, fill, fresh, key, keys};
use crate::{fixture::Outcome, forked::in_a_child};

const MIB: u64 = 3;
const PLAYERS: u64 = 3;
const KEYS: u64 = 40;

/// The directory and the number that this process was started with, if a test started it.
fn part() -> Option<(PathBuf, u64)> {
    Some((env::var_os("CACHE_DIR")?.into(), env::var("CACHE_SEED").ok()?.parse().ok()?))
}

/// This test again, which says a line for each step that it makes.
struct Player(Child, mpsc::Receiver<String>);

impl Player {
    fn start(dir: &Path, seed: u64) -> Self {
        let mut command = rerun_current_test();
        command.env("CACHE_DIR", dir).env("CACHE_SEED", seed.to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (say, said)) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        let steps =
            lines.map_while(Result::ok).filter_map(|it| Some(it.split_once("step ")?.1.into()));
        thread::spawn(move || steps.into_iter().try_for_each(|it| say.send(it)));
        Self(child, said)
    }

    fn step(&self) -> String {
        self.1.recv_timeout(Duration::from_secs(120)).expect("a player has failed or hangs")
    }

    /// Gives the steps that it had made since the last.
    fn kill(mut self) -> Vec<String> {
        self.0.kill().unwrap();
        assert_eq!(self.0.wait().unwrap().signal(), Some(libc::SIGKILL), "a player has failed");
        self.1.iter().collect()
    }
}

impl Drop for Player {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// It starts with its key and its version, from which the rest follows. Some are coded.
fn page(number: u64, version: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(version);
    let len = [100, 6 * KIB, 40 * KIB, 150 * KIB][rng.usize(..4)] + rng.usize(..999);
    let rest = if rng.bool() { pattern(len, version) } else { vec![rng.u8(..); len] };
    [&key(number)[..], &key(version), &rest].concat()
}

fn version_of(cache: &Cache, number: u64) -> Option<u64> {
    let bytes = cache.get(key(number)).unwrap()?.bytes;
    let version = u64::from_le_bytes(bytes.as_chunks().0[1]);
    assert!(bytes == page(number, version), "key {number} has a wrong page");
    Some(version)
}

/// Each player has keys that it alone writes, and holds those against a map. All write the last keys,
/// and read all.
fn play(dir: &Path, seed: u64) -> ! {
    let (mut rng, faults) = (fastrand::Rng::with_seed(seed), IoFaults::new());
    let builder = builder(dir, MIB).host_budget([0, 400 << 10, 8 << 20][rng.usize(..3)]);
    let cache = builder.io_faults(&faults).open().unwrap();
    for io in [Io::Read, Io::Write] {
        faults.fail_randomly(io, 25, seed);
        faults.shorten_randomly(io, 10, seed);
    }
    let (mut model, first) = (HashMap::new(), seed % PLAYERS * KEYS);
    loop {
        let (own, any) = (first + rng.u64(..KEYS), rng.u64(..(PLAYERS + 1) * KEYS));
        match rng.u32(..20) {
            0..7 => {
                let version = rng.u64(..);
                cache.insert(key(own), &page(own, version)).unwrap();
                model.insert(own, Some(version));
            }
            7..9 => {
                let common = PLAYERS * KEYS + rng.u64(..4);
                cache.insert(key(common), &page(common, rng.u64(..))).unwrap();
            }
            9 => {
                cache.remove(&[key(own)]).wait().unwrap();
                model.insert(own, None);
            }
            10 => assert!(matches!(cache.flush().wait(), Ok(()) | Err(Error::Io { .. }))),
            11 => {
                let hold = cache.hold(&keys(any..any + 3));
                (any..).take(hold.len()).for_each(|it| _ = version_of(&cache, it));
            }
            12..15 => _ = version_of(&cache, any),
            _ => {
                let number = model.keys().nth(rng.usize(..=model.len())).copied().unwrap_or(own);
                if let Some(found) = version_of(&cache, number) {
                    assert_eq!(
                        *model.entry(number).or_insert(Some(found)),
                        Some(found),
                        "{number}"
                    );
                }
            }
        }
        assert!(bytes_in(dir) <= MIB << 20);
        println!("step ");
    }
}

fn model_test(kills: u64) -> Outcome {
    if let Some((dir, seed)) = part() {
        play(&dir, seed);
    }
    let ((dir, cache), mut rng) = (fresh(MIB), fastrand::Rng::with_seed(1));
    let mut players: Vec<_> = (0..PLAYERS).map(|seed| Player::start(dir.path(), seed)).collect();
    for seed in PLAYERS..PLAYERS + kills {
        let player = players.remove(0);
        for _ in 0..rng.usize(..60) {
            player.step();
            assert!(bytes_in(dir.path()) <= MIB << 20);
        }
        player.kill();
        players.push(Player::start(dir.path(), seed));
    }
    players.into_iter().for_each(|it| drop(it.kill()));
    let verified = cache.verify()?;
    assert!(verified.pages > 0 && verified.damaged == 0, "{verified:?}");

    // The dead have left no block claimed, and no page held.
    cache.clear().wait()?;
    let (_other, untouched) = fresh(MIB);
    for cache in [&cache, &untouched] {
        fill(cache, 0..100, 32 * KIB);
    }
    assert_eq!(cache.longest_prefix(&keys(0..100)), untouched.longest_prefix(&keys(0..100)));
    Ok(())
}

#[test]
fn processes_that_fail_and_are_killed_never_get_a_wrong_page() -> Outcome {
    model_test(30)
}

#[test]
#[ignore = "slow: kills a thousand processes"]
fn a_thousand_kills_leave_no_wrong_page() -> Outcome {
    model_test(1000)
}

#[test]
fn all_that_a_killed_process_had_flushed_is_there() -> Outcome {
    if let Some((dir, _)) = part() {
        let cache = builder(&dir, 64).open()?;
        for end in (4..1000).step_by(4) {
            // The earlier pages are written again, so that the kill may find them half replaced.
            fill(&cache, end.max(8) - 8..end, 8 * KIB);
            println!("step {end}");
        }
        std::io::stdin().read_line(&mut String::new())?;
    }
    for steps in 1..6 {
        let dir = tempfile::tempdir()?;
        let player = Player::start(dir.path(), 0);
        let seen = (0..steps).map(|_| player.step()).fold(String::new(), |_, it| it);
        let end = player.kill().pop().unwrap_or(seen).parse()?;
        assert_eq!(count_right(&builder(dir.path(), 64).open()?, 0..end, 8 * KIB) as u64, end);
    }
    Ok(())
}

#[test]
fn a_hold_binds_other_processes_until_its_own_dies() -> Outcome {
    if let Some((dir, _)) = part() {
        let hold = builder(&dir, 4).open()?.hold(&keys(0..8));
        println!("step {}", hold.len());
        std::io::stdin().read_line(&mut String::new())?;
    }
    let (dir, cache) = fresh(4);
    fill(&cache, 0..8, 64 * KIB);
    let player = Player::start(dir.path(), 0);
    assert_eq!(player.step(), "8");
    fill(&cache, 100..200, 64 * KIB);
    assert_eq!(cache.longest_prefix(&keys(0..8)), 8);
    player.kill();
    fill(&cache, 200..300, 64 * KIB);
    assert_eq!(cache.longest_prefix(&keys(0..8)), 0);
    Ok(())
}

#[test]
fn a_process_that_is_stuck_in_the_index_makes_writes_time_out_and_not_reads() -> Outcome {
    let dir = tempfile::tempdir()?;
    let cache = builder(dir.path(), 4).timeout(Duration::from_millis(200)).host_budget(0).open()?;
    fill(&cache, 0..2, KIB);
    let stuck = rusqlite::Connection::open(dir.path().join("v1/index"))?;
    stuck.execute_batch("BEGIN IMMEDIATE")?;
    cache.insert(key(0), b"newer")?;
    while cache.stats().dropped == 0 {
        assert!(matches!(cache.flush().wait(), Err(Error::Timeout { .. })));
    }
    assert_eq!((cache.get(key(0))?, count_right(&cache, 1..2, KIB)), (None, 1));
    stuck.execute_batch("ROLLBACK")?;
    while cache.flush().wait().is_err() {}
    assert_eq!(builder(dir.path(), 4).open()?.contains(&keys(0..2)), [false, true]);
    Ok(())
}

#[test]
fn a_forked_child_is_refused_its_parents_cache_and_can_open_its_own() -> Outcome {
    if !in_own_process(|_| {}) {
        return Ok(());
    }
    let (dir, cache) = fresh(8);
    fill(&cache, 0..4, KIB);
    let hold = cache.hold(&keys(0..4));
    let ((cache, _hold), status) = in_a_child((cache, hold), |(cache, hold)| {
        assert!(matches!(cache.get(key(0)), Err(Error::Invalid(why)) if why.contains("forked")));
        assert!(cache.flush().wait().is_err() && cache.hold(&keys(0..4)).is_empty());
        let own = builder(dir.path(), 8).open().unwrap();
        drop((cache, hold));
        assert_eq!(count_right(&own, 0..4, KIB), 4);
        fill(&own, 4..8, KIB);
    });
    assert_eq!((status, count_right(&cache, 0..8, KIB)), (0, 8));
    Ok(())
}
