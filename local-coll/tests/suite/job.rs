//! Ranks as processes: each is the current test run again, with a socket to the test as its input.

use std::{
    env,
    fmt::{Debug, Display},
    fs,
    io::{self, BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    panic::resume_unwind,
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use device_backend::testing::{rerun_current_test, skip};
use local_coll::{FallbackKind, Group, GroupBuilder, Op, Stats};

/// A timeout that no test should reach.
pub(crate) const LONG: Duration = Duration::from_secs(120);
/// A timeout that is meant to run out, but not because the machine is busy.
pub(crate) const SHORT: Duration = Duration::from_secs(2);
pub(crate) const SIZES: [usize; 5] = [1, 2, 3, 5, 8];
/// When a rank is ended whatever it does.
const DEADLINE: Duration = Duration::from_secs(300);

const OWN_RANK: &str = "MEMLANE_TEST_OWN_RANK";
const DIR: &str = "MEMLANE_TEST_DIR";
const SAYS: &str = "the rank says: ";

/// In the test this runs `direct` for each case. In a process that that starts, it runs `play`.
pub(crate) fn each_case<C: Debug>(
    cases: impl IntoIterator<Item = C>,
    play: impl FnOnce(&OwnRank, &C),
    mut direct: impl FnMut(Job, &C),
) {
    for (index, case) in play_if_rank(cases, play).iter().enumerate() {
        println!("case {case:?}");
        direct(Job::new(index), case);
    }
}

/// [`each_case`], for cases that spend their time waiting for a timeout.
pub(crate) fn all_cases_at_once<C: Debug + Sync>(
    cases: impl IntoIterator<Item = C>,
    play: impl FnOnce(&OwnRank, &C),
    direct: impl Fn(Job, &C) + Sync,
) {
    let cases = play_if_rank(cases, play);
    at_once(cases.iter().enumerate(), |(index, case)| direct(Job::new(index), case));
}

/// Runs `play` on every rank of a job of each size.
pub(crate) fn on_each_rank(sizes: &[usize], play: impl FnOnce(&OwnRank)) {
    each_case(sizes, |me, _| play(me), |job, &&size| finish(job.start_all(size)));
}

/// Runs `play` on every rank of a group of each size.
pub(crate) fn on_groups(sizes: &[usize], play: impl FnOnce(Group)) {
    on_each_rank(sizes, |me| play(me.join()));
}

/// Runs `work` for each item on a thread of its own, which can start ranks as the test's can.
pub(crate) fn at_once<T: Debug + Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let (test, work) = (thread::current(), &work);
    thread::scope(|scope| {
        let start = |item| {
            let builder = thread::Builder::new().name(test.name().unwrap().into());
            (format!("{item:?}"), builder.spawn_scoped(scope, move || work(item)).unwrap())
        };
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let results = threads
            .into_iter()
            .map(|(item, thread)| thread.join().inspect_err(|_| println!("failed: {item}")));
        let results: Vec<_> = results.collect();
        results.into_iter().map(|result| result.unwrap_or_else(|p| resume_unwind(p))).collect()
    })
}

fn play_if_rank<C>(cases: impl IntoIterator<Item = C>, play: impl FnOnce(&OwnRank, &C)) -> Vec<C> {
    let cases: Vec<_> = cases.into_iter().collect();
    let Ok(me) = env::var(OWN_RANK) else { return cases };
    thread::spawn(|| stay_until_dismissed());
    let words: Vec<_> = me.split(' ').collect();
    let [case, rank, size] = [1, 2, 3].map(|word| words[word].parse().unwrap());
    let dir = env::var_os(DIR).map(PathBuf::from);
    play(&OwnRank { name: words[0].into(), rank, size, dir }, &cases[case]);
    say("done");
    process::exit(0)
}

/// Ends this process when the test drops its [`Rank`] or has gone, or at the deadline.
pub(crate) fn stay_until_dismissed() -> ! {
    let mut input = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: `input` is one valid entry.
    unsafe {
        while libc::poll(&raw mut input, 1, DEADLINE.as_millis().try_into().unwrap()) < 0 {}
        libc::_exit(3)
    }
}

/// A rank's own view of its job.
pub(crate) struct OwnRank {
    pub(crate) name: String,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    dir: Option<PathBuf>,
}

impl OwnRank {
    pub(crate) fn builder_as(&self, rank: usize, size: usize) -> GroupBuilder {
        let builder = Group::builder(&self.name, rank, size).timeout(LONG).join_timeout(LONG);
        // So that a call takes the same route on any machine.
        self.dir.iter().fold(builder.threads(1), GroupBuilder::dir)
    }

    pub(crate) fn builder(&self) -> GroupBuilder {
        self.builder_as(self.rank, self.size)
    }

    pub(crate) fn join(&self) -> Group {
        self.builder().join().unwrap()
    }

    /// Joins the other survivors under the same name, and uses that group.
    pub(crate) fn go_on_without(&self, victim: usize) {
        let rank = self.rank - usize::from(self.rank > victim);
        assert_works(&mut self.builder_as(rank, self.size - 1).join().unwrap());
    }
}

pub(crate) fn assert_works(group: &mut Group) {
    let mut ranks = vec![usize::MAX; group.size()];
    ranks[group.rank()] = group.rank();
    group.all_reduce(&mut ranks, Op::Min).unwrap();
    assert!(ranks.into_iter().eq(0..group.size()));
}

/// From a rank to the test.
pub(crate) fn say(words: impl Display) {
    io::stderr().write_all(format!("\n{SAYS}{words}\n").as_bytes()).unwrap();
}

/// Says `words`, and waits for the test's answer.
pub(crate) fn ask(words: impl Display) -> String {
    say(words);
    io::stdin().lines().next().expect("the test has gone").unwrap()
}

pub(crate) fn unique_name() -> String {
    format!("test-{}-{:x}", process::id(), fastrand::u64(..))
}

/// The test's view of a job.
#[derive(Clone)]
pub(crate) struct Job {
    case: usize,
    pub(crate) name: String,
    dir: Option<PathBuf>,
}

impl Job {
    fn new(case: usize) -> Self {
        Self { case, name: unique_name(), dir: None }
    }

    /// The same case under a new name.
    pub(crate) fn another(&self) -> Self {
        Self { name: unique_name(), ..self.clone() }
    }

    pub(crate) fn in_dir(self, dir: Option<&Path>) -> Self {
        Self { dir: dir.map(Into::into), ..self }
    }

    pub(crate) fn start(&self, rank: usize, size: usize) -> Rank {
        self.start_with(rank, size, |_| {})
    }

    pub(crate) fn start_all(&self, size: usize) -> Vec<Rank> {
        (0..size).map(|rank| self.start(rank, size)).collect()
    }

    /// Starts a rank, and waits until it has the group's memory, which fixes the order of arrival.
    pub(crate) fn admit(&self, rank: usize, size: usize) -> Rank {
        let mut rank = self.start(rank, size);
        rank.await_admission();
        rank
    }

    pub(crate) fn start_with(
        &self,
        rank: usize,
        size: usize,
        configure: impl FnOnce(&mut Command),
    ) -> Rank {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(DEADLINE)).unwrap();
        let (mut command, files) = (rerun_current_test(), tempfile::tempdir().unwrap());
        command.env("TMPDIR", files.path());
        configure(&mut command);
        command.env(OWN_RANK, format!("{} {} {rank} {size}", self.name, self.case));
        // A failure shows every rank's output, and their backtraces would bury the messages.
        command.env("RUST_BACKTRACE", "0");
        command.envs(self.dir.iter().map(|dir| (DIR, dir))).stdout(Stdio::null());
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stderr(OwnedFd::from(theirs));
        Rank { rank, child: command.spawn().unwrap(), socket: BufReader::new(ours), _files: files }
    }
}

/// A rank's process. Dropping this kills it, and dismisses its forked children.
pub(crate) struct Rank {
    rank: usize,
    child: Child,
    socket: BufReader<UnixStream>,
    /// Its temporary directory: a rank ends without dropping what the test made before it played.
    _files: tempfile::TempDir,
}

impl Rank {
    pub(crate) fn id(&self) -> libc::pid_t {
        self.child.id().cast_signed()
    }

    pub(crate) fn says(&mut self) -> String {
        self.try_says().unwrap_or_else(|complaint| panic!("{complaint}"))
    }

    fn try_says(&mut self) -> Result<String, String> {
        let mut output = String::new();
        for line in (&mut self.socket).lines().map_while(Result::ok) {
            if let Some(words) = line.strip_prefix(SAYS) {
                return Ok(words.into());
            } else if let Some(skipped) = line.strip_prefix("SKIPPED ") {
                skip(skipped.split_once(": ").unwrap().1);
            } else {
                output += &(line + "\n");
            }
        }
        let _ = self.child.kill();
        Err(format!("rank {} ended ({}):\n{output}", self.rank, self.child.wait().unwrap()))
    }

    pub(crate) fn tell(&mut self, words: impl Display) {
        // If the rank has ended, the next read reports why.
        let _ = self.socket.get_mut().write_all(format!("{words}\n").as_bytes());
    }

    pub(crate) fn signal(&self, signal: libc::c_int) {
        // SAFETY: it takes no pointer, and the id is our child's until that is waited for.
        assert_eq!(unsafe { libc::kill(self.id(), signal) }, 0);
    }

    pub(crate) fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// The inode of the group's memory, if the process has that mapped.
    pub(crate) fn memory(&self) -> Option<String> {
        Some(group_mapping(self.id())?.split_whitespace().nth(4)?.into())
    }

    pub(crate) fn await_admission(&mut self) {
        self.wait_until("map the group's memory", |rank| rank.memory().is_some());
    }

    /// Waits until the process is a member of that many groups.
    pub(crate) fn await_groups(&mut self, count: usize) {
        self.wait_until("enter its groups", |rank| {
            let threads = fs::read_dir(format!("/proc/{}/task", rank.id())).unwrap();
            let names = threads.flatten().flat_map(|it| fs::read(it.path().join("comm")));
            names.filter(|name| name == b"memlane-alive\n").count() == count
        });
    }

    pub(crate) fn await_stop(&mut self) {
        self.wait_until("stop", |rank| {
            let mut threads = fs::read_dir(format!("/proc/{}/task", rank.id())).unwrap();
            threads.all(|thread| {
                let stat = fs::read_to_string(thread.unwrap().path().join("stat"));
                stat.is_ok_and(|stat| stat.contains(") T "))
            })
        });
    }

    fn wait_until(&mut self, what: &str, has_happened: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !has_happened(self) {
            if self.child.try_wait().unwrap().is_some() {
                let words = self.says();
                panic!("rank {} didn't {what}: {words}", self.rank);
            }
            assert!(started.elapsed() < LONG, "rank {} didn't {what}", self.rank);
            thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The line of a process's `maps` that has the group's memory.
pub(crate) fn group_mapping(process: impl Display) -> Option<String> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).ok()?;
    let is_it = |line: &&str| line.contains("memfd:memlane") && !line.contains("memlane-buffers");
    maps.lines().find(is_it).map(Into::into)
}

/// What each rank says next. A failure shows every rank's, since the first is seldom the cause.
pub(crate) fn hear_all(ranks: &mut [Rank]) -> Vec<String> {
    let heard: Vec<_> = ranks.iter_mut().map(Rank::try_says).collect();
    let complaints: Vec<_> = heard.iter().filter_map(|words| words.clone().err()).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    heard.into_iter().flatten().collect()
}

pub(crate) fn tell_all(ranks: &mut [Rank]) {
    ranks.iter_mut().for_each(|rank| rank.tell("go"));
}

/// Waits until the ranks have played to the end.
pub(crate) fn finish(ranks: impl Into<Vec<Rank>>) {
    for words in hear_all(&mut ranks.into()) {
        assert_eq!(words, "done");
    }
}

/// Runs `body` in a forked child, which succeeds unless that panics.
pub(crate) fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the C library keeps its allocator usable, and the child takes no other lock.
    unsafe {
        match libc::fork() {
            0 => {
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
                libc::_exit(outcome.is_err().into())
            }
            child => child,
        }
    }
}

/// Why the rank takes that slower path, if it does.
pub(crate) fn fallback(stats: &Stats, kind: FallbackKind) -> Option<String> {
    stats.fallbacks().iter().find(|it| it.kind() == kind).map(|it| it.reason().into())
}
