//! The processes of one side, and the lines that they are ordered with.
//!
//! Each rank connects and says `RANK VERSION`. From then on it sleeps until it reads an order,
//! answers each with one number, and leaves when the socket closes. To
//! `OPERATION ELEMENTS IN_PLACE LEAD_IN REPEATS`, the answer is a call's mean in microseconds.

use std::{
    error::Error,
    io::{self, BufRead, BufReader, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process::{self, Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use memlane_cli::child::spawn_tied;

use crate::Result;

/// How long a job may take to start, and to answer.
const DEADLINE: Duration = Duration::from_secs(20);
/// For the waits of a rank. It is shorter, so that the rank gets to say who was late.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(DEADLINE.as_secs() - 5);
/// How long a job may take to leave, before each harder way of ending it.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);

pub(crate) struct Job {
    name: String,
    /// Our ranks in order, or MPI's launcher.
    children: Vec<Child>,
    ranks: Vec<BufReader<UnixStream>>,
    failed: bool,
}

impl Job {
    /// Runs the commands that `commands` makes of the socket's name, and waits for every rank.
    pub(crate) fn start(
        name: &str,
        ranks: usize,
        commands: impl FnOnce(&str) -> Vec<Command>,
    ) -> Result<Self> {
        let socket = format!("memlane-bench-{}-{:x}", process::id(), fastrand::u64(..));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket)?)?;
        listener.set_nonblocking(true)?;
        let mut job =
            Self { name: name.into(), children: Vec::new(), ranks: Vec::new(), failed: false };
        let blame = |error| format!("{name} didn't start: {error}");
        for mut command in commands(&socket) {
            let child = spawn_tied(command.stdin(Stdio::null()), libc::SIGTERM);
            job.children.push(child.map_err(|error| blame(error.into()))?);
        }
        job.greet(&listener, ranks).map_err(blame)?;
        Ok(job)
    }

    /// With its version.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Whether an order went wrong.
    pub(crate) fn failed(&self) -> bool {
        self.failed
    }

    /// Gives every rank the order, and returns the greatest answer.
    pub(crate) fn ask_all(&mut self, order: &str) -> Result<f64> {
        let mut ranks = 0..self.ranks.len();
        ranks.clone().try_for_each(|rank| self.tell(rank, order))?;
        ranks.try_fold(0.0, |most, rank| Ok(self.answer(rank)?.max(most)))
    }

    pub(crate) fn tell(&mut self, rank: usize, order: &str) -> Result {
        let sent = self.ranks[rank].get_mut().write_all(format!("{order}\n").as_bytes());
        sent.map_err(|error| self.blame(rank, &error))
    }

    pub(crate) fn answer(&mut self, rank: usize) -> Result<f64> {
        let number = read_line(&mut self.ranks[rank]).and_then(|line| Ok(line.parse()?));
        number.map_err(|error| self.blame(rank, &*error))
    }

    /// Sends SIGKILL to a rank of our side.
    pub(crate) fn kill(&mut self, rank: usize) -> Result {
        Ok(self.children[rank].kill()?)
    }

    fn blame(&mut self, rank: usize, error: &dyn Error) -> Box<dyn Error> {
        self.failed = true;
        format!("{}, rank {rank}: {error}", self.name).into()
    }

    fn greet(&mut self, listener: &UnixListener, ranks: usize) -> Result {
        let (start, mut greeted, mut version) = (Instant::now(), Vec::new(), String::new());
        while greeted.len() < ranks {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_read_timeout(Some(DEADLINE))?;
                    let mut stream = BufReader::new(stream);
                    let line = read_line(&mut stream)?;
                    let (rank, rest) = line.split_once(' ').ok_or("a rank gave no version")?;
                    rest.clone_into(&mut version);
                    greeted.push((rank.parse::<usize>()?, stream));
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if start.elapsed() > DEADLINE => {
                    let came = greeted.len();
                    return Err(format!("{came} of {ranks} ranks came in {DEADLINE:?}").into());
                }
                Err(_) => match self.children.iter_mut().find_map(|it| it.try_wait().ok()?) {
                    Some(status) => return Err(status.to_string().into()),
                    None => thread::sleep(POLL),
                },
            }
        }
        greeted.sort_by_key(|(rank, _)| *rank);
        self.ranks = greeted.into_iter().map(|(_, stream)| stream).collect();
        self.name = format!("{} {version}", self.name);
        Ok(())
    }

    /// Waits a while for the children, and forgets those that have ended.
    fn reap(&mut self) {
        let start = Instant::now();
        while !self.children.is_empty() && start.elapsed() < GRACE {
            thread::sleep(POLL);
            self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        }
    }
}

impl Drop for Job {
    /// SIGTERM lets a launcher end its ranks and remove their files.
    fn drop(&mut self) {
        self.ranks.clear();
        self.reap();
        for signal in [libc::SIGTERM, libc::SIGKILL] {
            for child in &self.children {
                // SAFETY: it takes no pointer. The child is not reaped, so the id is still its own.
                unsafe { libc::kill(child.id().cast_signed(), signal) };
            }
            self.reap();
        }
    }
}

/// A rank's end of the conversation.
pub(crate) fn obey(
    socket: &str,
    rank: usize,
    version: &str,
    mut answer: impl FnMut(&str) -> Result<f64>,
) -> Result {
    let driver = UnixStream::connect_addr(&SocketAddr::from_abstract_name(socket)?)?;
    let say = |line: String| (&driver).write_all(line.as_bytes());
    say(format!("{rank} {version}\n"))?;
    for order in BufReader::new(&driver).lines() {
        say(format!("{}\n", answer(&order?)?))?;
    }
    Ok(())
}

fn read_line(stream: &mut BufReader<UnixStream>) -> Result<String> {
    let mut line = String::new();
    match stream.read_line(&mut line) {
        Ok(0) => Err("it ended without an answer".into()),
        Ok(_) => Ok(line.trim_end().into()),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(format!("no answer in {DEADLINE:?}").into())
        }
        Err(error) => Err(error.into()),
    }
}
