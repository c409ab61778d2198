//! Tools for testing a backend, or code that uses one.
//!
//! [`conformance_tests!`](crate::conformance_tests) checks a backend. The items that this page hides
//! serve that macro and our own tests. They are no part of the API, and any release may change them.

mod application_lock;
mod cgroup;
#[doc(hidden)]
pub mod conformance;
mod faults;
mod faulty;
#[doc(hidden)]
pub mod fuzz;
mod gate;
mod tmpfs;
#[doc(hidden)]
pub mod weights;

use std::{io::Write, process::Command};

#[doc(hidden)]
pub use application_lock::ApplicationLock;
#[doc(hidden)]
pub use cgroup::with_memory_limit;
pub use faults::{Ability, Call, Faults};
pub use gate::Gate;
#[doc(hidden)]
pub use tmpfs::with_own_tmpfs;

use crate::{backends::host::Host, device::numa::Node};

/// Set in a process that [`in_own_process`] has started.
const MARK: &str = "MEMLANE_TEST_IN_OWN_PROCESS";

/// Says that the current test can't run here, past the test harness's capture of output.
#[doc(hidden)]
pub fn skip(reason: impl std::fmt::Display) {
    let test = std::thread::current();
    let line = format!("\nSKIPPED {}: {reason}\n", test.name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// The ordinal that `MEMLANE_TEST_GPU` gives `Device::auto`, so that a whole suite runs on another GPU.
pub(crate) fn chosen_gpu() -> Option<usize> {
    let ordinal = std::env::var("MEMLANE_TEST_GPU").ok()?;
    Some(ordinal.parse().expect("MEMLANE_TEST_GPU is a number"))
}

/// The first GPU for even ranks, and the second, if there is one, for odd ranks.
#[doc(hidden)]
pub fn device_of_rank(rank: usize) -> crate::Result<crate::Device> {
    match crate::Device::auto_nth(rank % 2) {
        Err(crate::Error::NoSuchDevice { .. }) => crate::Device::auto(),
        opened => opened,
    }
}

/// The host, as if it were a GPU on that NUMA node. Even one of `cpus` is enough to keep threads to.
#[doc(hidden)]
pub fn host_on_node(id: usize, cpus: &[usize]) -> crate::Device {
    let node = Node { id, cpus: cpus.iter().copied().collect(), least_cpus: 1 };
    crate::Device::on_node(Box::new(Host), Some(node))
}

/// Bytes that look random, depend on `seed`, and are quick to make.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let base = mix(seed);
    for (index, word) in (0..).zip(bytes.chunks_mut(8)) {
        word.copy_from_slice(&mix(base.wrapping_add(index)).to_le_bytes()[..word.len()]);
    }
    bytes
}

/// Spreads the bits of `n`, one to one.
fn mix(n: u64) -> u64 {
    let n = n.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let n = (n ^ (n >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    n ^ (n >> 29)
}

/// Runs the current test again, alone in a new process, for tests of process-wide state.
///
/// In the new process this returns `true`, and the test should go on. In the old one it returns
/// `false` once the new one has passed, and panics with its output otherwise. `configure` can set
/// the new process's environment.
#[doc(hidden)]
pub fn in_own_process(configure: impl FnOnce(&mut Command)) -> bool {
    if is_own_process() {
        return true;
    }
    let mut command = rerun_current_test();
    configure(command.env(MARK, "1"));
    let output = command.output().expect("the test binary starts");
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{out}{err}", output.status);
    for line in err.lines().filter(|line| line.starts_with("SKIPPED ")) {
        let _ = writeln!(std::io::stderr(), "\n{line}");
    }
    false
}

fn is_own_process() -> bool {
    std::env::var_os(MARK).is_some()
}

/// A command that runs only the current test, with its output not captured.
#[doc(hidden)]
pub fn rerun_current_test() -> Command {
    let test = std::thread::current();
    let mut command = Command::new(std::env::current_exe().expect("the test binary has a path"));
    let name = test.name().expect("the harness names a test's thread");
    command.args([name, "--exact", "--include-ignored", "--nocapture"]);
    command
}
