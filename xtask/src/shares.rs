//! `test-gpu --jobs`: deals each program's tests into shares, and runs several shares at a time.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    num::NonZero,
    process::Command,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use crate::{
    Result,
    tally::{Report, Tally},
    tool,
};

/// The most tests of one process. With fewer, opening the device would take much of the time.
const SHARE: usize = 8;
/// When no share has ended for this long, we say which tests are running.
const SILENCE: Duration = Duration::from_secs(30);

/// The tests that a command would run.
pub(crate) fn list(command: &mut Command) -> Result<Vec<String>> {
    let listing = tool::capture(command.args(["--list", "--format=terse"]))?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
}

/// Deals in turn, since slow tests stand side by side.
pub(crate) fn deal(tests: &[String]) -> impl Iterator<Item = Vec<&String>> {
    let shares = tests.len().div_ceil(SHARE);
    (0..shares).map(move |first| tests[first..].iter().step_by(shares).collect())
}

/// Each share's output comes whole, when it ends.
pub(crate) fn run(shares: Vec<(String, Command)>, jobs: NonZero<usize>, tally: &mut Tally) {
    let (ended, endings) = mpsc::channel();
    let (mut queue, mut running) = (shares.into_iter().enumerate(), BTreeMap::new());
    loop {
        for (index, (name, mut command)) in queue.by_ref().take(jobs.get() - running.len()) {
            let (output, ended) = (Output::default(), ended.clone());
            running.insert(index, (name, output.clone()));
            thread::spawn(move || {
                ended.send((index, Report::of(&mut command, output.clone(), output)))
            });
        }
        if running.is_empty() {
            return;
        }
        match endings.recv_timeout(SILENCE) {
            Ok((index, report)) => {
                let Some((name, output)) = running.remove(&index) else { continue };
                print!("\n== {name}\n{}", output.text());
                tally.add(&name, report);
            }
            Err(_) => {
                for (name, output) in running.values() {
                    println!("still running: {name}: {}", last_test(&output.text()));
                }
            }
        }
    }
}

/// With one thread, the harness names a test as it starts.
fn last_test(output: &str) -> &str {
    let mut names = output.lines().filter_map(|it| it.strip_prefix("test ")?.split_once(" ..."));
    names.next_back().map_or("no test yet", |(name, _)| name)
}

/// What a share has printed so far.
#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl Output {
    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    use super::*;

    const PASSES: &str = "echo 'test result: ok. 1 passed; 0 failed'";

    fn run_scripts(dir: &Path, scripts: &[&str], jobs: usize) -> Result {
        let shares = scripts.iter().map(|script| {
            let mut command = Command::new("timeout");
            command.args(["60", "sh", "-ec", script]).current_dir(dir);
            ("a share".into(), command)
        });
        let mut tally = Tally::default();
        run(shares.collect(), NonZero::new(jobs).unwrap(), &mut tally);
        tally.finish()
    }

    #[test]
    fn every_test_is_in_one_share() {
        for count in [0, 1, SHARE, SHARE + 1, 100] {
            let tests: Vec<_> = (0..count).map(|it| format!("{it:03}")).collect();
            assert!(deal(&tests).all(|share| (1..=SHARE).contains(&share.len())));
            let mut dealt: Vec<_> = deal(&tests).flatten().cloned().collect();
            dealt.sort();
            assert_eq!(dealt, tests);
        }
    }

    #[test]
    fn a_listing_follows_the_filters() {
        let mut this = Command::new(env::current_exe().unwrap());
        let listed = list(this.args(["shares::tests::a_", "--skip", "failed"])).unwrap();
        assert_eq!(listed, ["shares::tests::a_listing_follows_the_filters"]);
    }

    #[test]
    fn shares_run_at_once() {
        let dir = tempfile::tempdir().unwrap();
        let meets = |own, other| format!(": >{own}; until [ -e {other} ]; do :; done; {PASSES}");
        run_scripts(dir.path(), &[&meets("a", "b"), &meets("b", "a")], 2).unwrap();
    }

    #[test]
    fn no_more_than_the_jobs_run_at_once() {
        let dir = tempfile::tempdir().unwrap();
        let takes_a_seat = format!(
            "for seat in a b none; do mkdir $seat && break; done; sleep 0.05; rmdir $seat; \
             [ $seat != none ]; {PASSES}"
        );
        run_scripts(dir.path(), &[&*takes_a_seat; 6], 2).unwrap();
    }

    #[test]
    fn a_failed_share_fails_the_run_and_the_others_still_run() {
        let dir = tempfile::tempdir().unwrap();
        let notes = format!("echo >>ran; {PASSES}");
        assert!(run_scripts(dir.path(), &["kill -9 $$", &notes, &notes, &notes], 2).is_err());
        assert_eq!(fs::read(dir.path().join("ran")).unwrap().len(), 3);
    }

    #[test]
    fn the_running_test_is_named() {
        assert_eq!(last_test("running 2 tests\ntest a::b ... ok\ntest c::d ... noise\n"), "c::d");
        assert_eq!(last_test("running 2 tests\n"), "no test yet");
    }
}
