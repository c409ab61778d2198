//! Starts the workers, kills and restarts them, and judges the run.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use device_backend::ByteSize;
use fastrand::Rng;
use memlane_cli::{child::spawn_tied, scratch};

use crate::{
    Options, Result, cache_dir, checkpoint, debris,
    footprint::{self, Footprint, LEAST_SAMPLES},
    report::Report,
    work::Totals,
};

const TICK: Duration = Duration::from_millis(5);
const LEAST_KILLS: u64 = 3;
/// Every kind of work is done long before so many whole rounds, however slow the machine is.
const MOST_ROUNDS: u64 = 2000;

pub(crate) fn run(options: &Options, seed: u64) -> Result {
    let dir = tempfile::Builder::new().prefix("soak-").tempdir_in(scratch::default_dir())?;
    checkpoint::save(dir.path())?;
    let (mut rng, started) = (Rng::with_seed(seed), Instant::now());
    let (size, patience) = (options.ranks.into(), Duration::from_secs(options.patience.into()));
    let workers = (0..size).map(|rank| Worker::start(rank, size, dir.path(), rng.u64(..)));
    let workers = workers.collect::<Result<_>>()?;
    let (spared, tally) = (rng.usize(..size), Tally::default());
    let mut run = Run { dir: dir.path(), workers, spared, patience, tally };

    while started.elapsed().as_secs() < options.seconds.into() || !run.tally.is_enough() {
        if let Some(work) = run.tally.work.missing().filter(|_| run.tally.whole > MOST_ROUNDS) {
            return Err(format!("there were no {work} in {MOST_ROUNDS} whole rounds").into());
        }
        // Kills with no recovery between them would look like a hang.
        let killed = Instant::now();
        run.watch_until(|workers| workers.iter().all(|worker| worker.last_whole > killed))?;
        // The later kills of a burst hit a worker that is starting, or a group that is forming.
        for longest in [1500, 100, 100].into_iter().take(rng.usize(1..=3)) {
            let moment = Instant::now() + Duration::from_millis(rng.u64(..longest));
            run.watch_until(|_| Instant::now() >= moment)?;
            let rank = (run.spared + rng.usize(1..size)) % size;
            run.kill(rank)?;
            run.workers[rank] = Worker::start(rank, size, dir.path(), rng.u64(..))?;
        }
    }
    run.workers.iter_mut().for_each(|worker| worker.child.stdin = None);
    run.watch_until(|workers| workers.iter().all(|worker| worker.has_ended))?;

    let Tally { rounds, whole, faults, verified, kills, samples, orphans, work } = &run.tally;
    println!(
        "{size} ranks in {:.0?}: {rounds} rounds, {whole} of them whole; {} verified; {kills} \
         kills, {faults} faults, {} groups left",
        started.elapsed(),
        ByteSize(*verified),
        samples.len()
    );
    print!("{work}");
    println!("pages left in the cache: {}", cache_dir::verify_and_remove(dir.path())?);
    fs::remove_file(checkpoint::path(dir.path()))?;
    let names: Vec<_> = run.workers.iter().flat_map(|worker| worker.names.clone()).collect();
    debris::check(dir.path(), &names, orphans, patience)?;
    println!("{}\nPassed with --seed {seed}", footprint::judge(samples)?);
    Ok(())
}

struct Run<'a> {
    dir: &'a Path,
    workers: Vec<Worker>,
    /// The rank that is never killed.
    spared: usize,
    patience: Duration,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    rounds: u64,
    whole: u64,
    faults: u64,
    verified: u64,
    kills: u64,
    /// Of the spared worker.
    samples: Vec<Footprint>,
    /// The names of killed workers' segments.
    orphans: Vec<String>,
    work: Totals,
}

impl Tally {
    fn is_enough(&self) -> bool {
        self.kills >= LEAST_KILLS
            && self.faults > 0
            && self.samples.len() >= LEAST_SAMPLES
            && self.work.missing().is_none()
    }
}

impl Run<'_> {
    fn watch_until(&mut self, is_over: impl Fn(&[Worker]) -> bool) -> Result {
        while !is_over(&self.workers) {
            thread::sleep(TICK);
            cache_dir::check_size(self.dir)?;
            for rank in 0..self.workers.len() {
                self.watch(rank)?;
            }
        }
        Ok(())
    }

    fn watch(&mut self, rank: usize) -> Result {
        loop {
            let worker = &mut self.workers[rank];
            match worker.lines.try_recv() {
                Ok(line) => self.note(rank, &line),
                Err(TryRecvError::Disconnected) => {
                    let was_told = worker.child.stdin.is_none();
                    let status = worker.child.wait()?;
                    worker.has_ended = was_told && status.success();
                    let failure = || format!("rank {rank} ended with {status}").into();
                    return worker.has_ended.then_some(()).ok_or_else(failure);
                }
                Err(TryRecvError::Empty) if worker.last_whole.elapsed() > self.patience => {
                    let patience = self.patience;
                    return Err(
                        format!("a hang: rank {rank} had no whole round in {patience:?}").into()
                    );
                }
                Err(TryRecvError::Empty) => return Ok(()),
            }
        }
    }

    fn note(&mut self, rank: usize, line: &str) {
        let (worker, tally) = (&mut self.workers[rank], &mut self.tally);
        match serde_json::from_str(line) {
            Ok(Report::Made(name)) => worker.names.push(name),
            Ok(Report::Skips(work, reason)) => tally.work.skip(work, reason),
            Ok(Report::Round { is_whole, faults, verified, done }) => {
                tally.work.add(done);
                tally.rounds += 1;
                tally.faults += faults;
                tally.verified += verified;
                if is_whole {
                    tally.whole += 1;
                    worker.last_whole = Instant::now();
                }
            }
            Ok(Report::Resting(sample)) if rank == self.spared => tally.samples.push(sample),
            Ok(Report::Resting(_)) => {}
            // A driver may print too.
            Err(_) => println!("{line}"),
        }
    }

    fn kill(&mut self, rank: usize) -> Result {
        let child = &mut self.workers[rank].child;
        child.kill()?;
        let status = child.wait()?;
        if status.signal() != Some(libc::SIGKILL) {
            return Err(format!("rank {rank} ended with {status}").into());
        }
        while let Ok(line) = self.workers[rank].lines.recv() {
            self.note(rank, &line);
        }
        self.tally.orphans.append(&mut self.workers[rank].names);
        self.tally.kills += 1;
        Ok(())
    }
}

struct Worker {
    /// It ends when its input is closed.
    child: Child,
    lines: Receiver<String>,
    /// When it started, until it has had a whole round.
    last_whole: Instant,
    names: Vec<String>,
    has_ended: bool,
}

impl Worker {
    fn start(rank: usize, size: usize, dir: &Path, seed: u64) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args([format!("--rank={rank}"), format!("--ranks={size}")]);
        command.arg(format!("--seed={seed}")).arg("--dir").arg(dir);
        let mut child =
            spawn_tied(command.stdin(Stdio::piped()).stdout(Stdio::piped()), libc::SIGKILL)?;
        let output = BufReader::new(child.stdout.take().ok_or("a worker has no output")?);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Ok(Self { child, lines, last_whole: Instant::now(), names: Vec::new(), has_ended: false })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
