//! Real trouble from the real kernel, confined to a process that the test starts: a tiny disk,
//! refused system calls, and sudden death.

use std::{
    env,
    ffi::c_int,
    fs,
    io::{self, BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use device_backend::testing::{rerun_current_test, skip, with_own_tmpfs};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::fixture::scratch;

const DIR: &str = "MEMLANE_TEST_DIR";
const ROLE: &str = "MEMLANE_TEST_ROLE";
const READY: &str = "ready to be killed";

/// The names in a directory, sorted.
pub(crate) fn names_in(dir: &Path) -> Vec<String> {
    let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(name).collect();
    names.sort();
    names
}

/// Paths to the files in a directory that this process has open, with a name or without.
pub(crate) fn open_files_in(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let dir = dir.canonicalize().unwrap();
    let links = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    links.filter(move |link| fs::read_link(link).is_ok_and(|to| to.parent() == Some(&dir)))
}

/// Runs the current test again in a process that alone sees a disk of `size` bytes. There this
/// returns the disk's directory. Here it returns `None`, once the test has passed or was skipped.
pub(crate) fn on_small_disk(size: usize) -> Option<PathBuf> {
    let inherited = env::var_os(DIR).map(PathBuf::from);
    let made = inherited.is_none().then(scratch);
    let dir = inherited.or_else(|| Some(made.as_ref()?.path().to_owned()))?;
    with_own_tmpfs(&dir, size, |test| _ = test.env(DIR, &dir)).then_some(dir)
}

/// Takes all the room that is left on a small disk, with a file that has no name.
pub(crate) fn fill(dir: &Path) -> fs::File {
    let mut file = tempfile::tempfile_in(dir).unwrap();
    let error = io::copy(&mut io::Read::take(io::repeat(1), 1 << 30), &mut file).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    file
}

/// What a seccomp filter can catch.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Syscall {
    IoUring,
    Tmpfile,
    Fallocate,
    DirectIo,
    Unlink,
    Rename,
    Fsync,
}

impl Syscall {
    /// Fails it as a system without it does, on this thread and those that it starts. Returns
    /// `false`, having skipped the test, where filters aren't allowed.
    #[must_use]
    pub(crate) fn refuse(self) -> bool {
        let code = match self {
            Self::IoUring => libc::EPERM,
            Self::Tmpfile | Self::Fallocate => libc::EOPNOTSUPP,
            Self::DirectIo => libc::EINVAL,
            _ => libc::EIO,
        };
        self.filter(SeccompAction::Errno(code.cast_unsigned())).inspect_err(|it| skip(it)).is_ok()
    }

    /// Has the kernel kill the process just before it, with no chance to clean up.
    pub(crate) fn die_at(self) {
        // SAFETY: the limit is readable.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        self.filter(SeccompAction::KillProcess).unwrap();
    }

    fn filter(self, action: SeccompAction) -> Result<(), Box<dyn std::error::Error>> {
        let has = |argument, bits: c_int| {
            let bits = u64::from(bits.cast_unsigned());
            let masked = SeccompCmpOp::MaskedEq(bits);
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, masked, bits)
        };
        let (calls, conditions) = match self {
            Self::IoUring => (vec![libc::SYS_io_uring_setup], vec![]),
            Self::Tmpfile => (vec![libc::SYS_openat], vec![has(2, libc::O_TMPFILE)?]),
            Self::Fallocate => (vec![libc::SYS_fallocate], vec![]),
            Self::DirectIo => {
                (vec![libc::SYS_fcntl], vec![has(1, libc::F_SETFL)?, has(2, libc::O_DIRECT)?])
            }
            Self::Fsync => (vec![libc::SYS_fsync], vec![]),
            Self::Rename => (
                vec![
                    libc::SYS_renameat2,
                    libc::SYS_renameat,
                    #[cfg(target_arch = "x86_64")]
                    libc::SYS_rename,
                ],
                vec![],
            ),
            Self::Unlink => (
                vec![
                    libc::SYS_unlinkat,
                    #[cfg(target_arch = "x86_64")]
                    libc::SYS_unlink,
                ],
                vec![],
            ),
        };
        let rule = if conditions.is_empty() { vec![] } else { vec![SeccompRule::new(conditions)?] };
        let rules = calls.into_iter().map(|call| (call, rule.clone())).collect();
        let arch = env::consts::ARCH.try_into()?;
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, arch)?;
        Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
    }
}

/// Whether seccomp filters are allowed here. If not, the test is skipped.
pub(crate) fn can_filter() -> bool {
    let trial = thread::spawn(|| Syscall::IoUring.filter(SeccompAction::Errno(1)).is_ok());
    trial.join().unwrap() || {
        skip("seccomp filters are refused");
        false
    }
}

/// A copy of the current test that is started in order to die.
pub(crate) struct Victim {
    pub(crate) role: String,
    pub(crate) dir: PathBuf,
}

impl Victim {
    /// What this process has to do, if it is one.
    pub(crate) fn current() -> Option<Self> {
        Some(Self { role: env::var(ROLE).ok()?, dir: env::var_os(DIR)?.into() })
    }

    /// Repeats `step` until the process is killed, or until its parent must have gone.
    pub(crate) fn repeat(&self, mut step: impl FnMut()) {
        println!("\n{READY}");
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(60) {
            step();
        }
    }

    /// Starts one, and sends it `SIGKILL` once it has repeated its step for `delay`.
    pub(crate) fn kill_after(role: &str, dir: &Path, delay: Duration) {
        let mut child = Self::command(role, dir).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let was_ready = lines.any(|line| line.unwrap() == READY);
        thread::sleep(delay);
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(was_ready && status.signal() == Some(libc::SIGKILL), "{role}: {status}");
    }

    /// Starts one that must die at a system call of its own choice.
    pub(crate) fn run_to_its_death(role: &str, dir: &Path) {
        let output = Self::command(role, dir).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGSYS), "{role}: {said}");
    }

    fn command(role: &str, dir: &Path) -> Command {
        let mut command = rerun_current_test();
        command.env(ROLE, role).env(DIR, dir);
        command
    }
}
