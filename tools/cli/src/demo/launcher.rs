//! Starts the processes of `--ranks`, and ends them all as soon as one fails.

use std::{
    fs::File,
    io,
    path::Path,
    process::{self, Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use super::{Result, budgets::Budgets, figures::Figures, options::Options, rank::Outcome};
use crate::{Relaunch, child::spawn_tied};

/// How long a rank that its peers have lost gets to say why.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Dropping them ends those that still run.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        // All are killed before any is waited for, since an exit can be slow.
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// Returns the figures of all ranks together, and the checksums that they gathered.
///
/// A `nameless` checkpoint reaches the ranks as their standard input, and `path` is then unused.
pub(crate) fn run(
    path: &Path,
    nameless: Option<&File>,
    budgets: Budgets,
    options: &Options,
    relaunch: Relaunch<'_>,
) -> Result<(Figures, Vec<u32>)> {
    let group = format!("memlane-demo-{}-{:x}", process::id(), fastrand::u64(..));
    let (mut ranks, (tell, outputs)) = (Ranks(Vec::new()), mpsc::channel());
    for rank in 0..options.ranks {
        let cant_start = |error| format!("can't start rank {rank}: {error}");
        let mut command = relaunch().map_err(cant_start)?;
        add_arguments(&mut command, &group, rank, budgets, options)?;
        match nameless {
            Some(file) => command.arg("/proc/self/fd/0").stdin(file.try_clone()?),
            None => command.arg(path),
        };
        let mut child =
            spawn_tied(command.stdout(Stdio::piped()), libc::SIGKILL).map_err(cant_start)?;
        let (output, tell) = (child.stdout.take(), tell.clone());
        ranks.0.push(child);
        let read = move || tell.send((rank, output.and_then(|it| io::read_to_string(it).ok())));
        thread::Builder::new().spawn(read)?;
    }
    drop(tell);

    let (mut done, mut lost) = (Vec::new(), None);
    while let Ok((rank, output)) =
        outputs.recv_timeout(if lost.is_some() { LAST_WORDS } else { Duration::MAX })
    {
        let status = ranks.0[rank].wait()?;
        let outcome = output.and_then(|output| serde_json::from_str(&output).ok());
        match outcome.filter(|_| status.success()) {
            Some(Outcome::Done(figures, checksums)) => done.push((*figures, checksums)),
            Some(Outcome::LostPeer(error)) => {
                _ = lost.get_or_insert(format!("rank {rank}: {error}"))
            }
            Some(Outcome::Failed(error)) => return Err(format!("rank {rank}: {error}").into()),
            None => return Err(format!("rank {rank} died ({status})").into()),
        }
    }
    if let Some(error) = lost {
        return Err(error.into());
    }
    let (figures, checksums) = done.pop().ok_or("no rank ran")?;
    if done.iter().any(|(_, gathered)| *gathered != checksums) {
        return Err("the ranks gathered different checksums".into());
    }
    Ok((done.into_iter().fold(figures, |all, (one, _)| all.merge(one)), checksums))
}

/// All but the checkpoint, which goes last.
fn add_arguments(
    command: &mut Command,
    group: &str,
    rank: usize,
    budgets: Budgets,
    options: &Options,
) -> Result {
    command.arg("demo").args([
        format!("--group={group}"),
        format!("--rank={rank}"),
        format!("--ranks={}", options.ranks),
        format!("--device-budget={}", budgets.device),
        format!("--host-budget={}", budgets.host),
        format!("--coding={:?}", options.coding).to_lowercase(),
        format!("--passes={}", options.passes),
    ]);
    command.args(options.variant.iter().map(|variant| format!("--variant={variant}")));
    if options.rewrite {
        let dir = std::path::absolute(super::directory(options.spill_dir.as_deref())?)?;
        command.args(["--rewrite", "--spill-dir"]).arg(dir);
    }
    command.arg("--");
    Ok(())
}
