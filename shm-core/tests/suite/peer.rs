//! Other processes, and names that no other test uses.

use std::{
    env,
    io::{self, BufRead, BufReader, Lines, Read},
    path::PathBuf,
    process::{self, Child, ChildStdout, Command, Stdio},
    thread,
    time::Duration,
};

use device_backend::testing::rerun_current_test;

const ROLE: &str = "MEMLANE_TEST_ROLE";
const NAME: &str = "MEMLANE_TEST_NAME";
const SAYS: &str = "the peer says: ";

pub(crate) const LONG: Duration = Duration::from_secs(30);
pub(crate) const NOW: Duration = Duration::ZERO;

/// The current test's name for a segment, which its peers share.
pub(crate) fn name() -> String {
    env::var(NAME)
        .unwrap_or_else(|_| format!("{}-{}", process::id(), thread::current().name().unwrap()))
}

pub(crate) fn path(name: &str) -> PathBuf {
    format!("/dev/shm/memlane.{name}").into()
}

/// What this process has to do, if it is a peer.
pub(crate) fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Tells the test something, and then stays until it is told to go, or the test has gone.
pub(crate) fn say_and_stay(words: impl std::fmt::Display) {
    println!("\n{SAYS}{words}");
    let _ = io::stdin().read(&mut [0]);
}

/// The current test, run again in a role.
pub(crate) struct Peer(Child, Lines<BufReader<ChildStdout>>);

impl Peer {
    pub(crate) fn start(role: &str) -> Self {
        Self::with(role, |_| {})
    }

    pub(crate) fn with(role: &str, configure: impl FnOnce(&mut Command)) -> Self {
        let mut command = rerun_current_test();
        configure(
            command.env(ROLE, role).env(NAME, name()).stdin(Stdio::piped()).stdout(Stdio::piped()),
        );
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    pub(crate) fn says(&mut self) -> String {
        let said = self.1.find_map(|line| Some(line.unwrap().strip_prefix(SAYS)?.to_owned()));
        said.expect("the peer ended without a word")
    }

    /// Its forked children stay until this value is dropped.
    pub(crate) fn kill(&mut self) {
        let input = self.0.stdin.take();
        self.0.kill().unwrap();
        self.0.wait().unwrap();
        self.0.stdin = input;
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Runs `body` in a forked child, and returns the child's id.
pub(crate) fn fork(body: impl FnOnce() -> bool) -> libc::pid_t {
    // SAFETY: the child runs only `body`, which takes no lock that a fork can leave held.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!body())),
            child => child,
        }
    }
}

pub(crate) fn succeeds(child: libc::pid_t) -> bool {
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(child, &raw mut status, 0) == child && status == 0 }
}
