//! What the workers have left behind.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use crate::Result;

/// A worker that has ended by itself must have left no name, and a sweep must reclaim those of the
/// killed. Other programs use `/dev/shm` too, so only the names that workers reported count.
pub(crate) fn check(
    dir: &Path,
    of_the_ended: &[String],
    of_the_killed: &[String],
    patience: Duration,
) -> Result {
    check_empty(dir)?;
    refuse(still_there(of_the_ended))?;
    let started = Instant::now();
    loop {
        shm_core::sweep()?;
        // A sweep passes over a name that another program's sweep is just removing.
        let left = still_there(of_the_killed);
        if left.is_empty() || started.elapsed() > patience {
            return refuse(left);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

pub(crate) fn check_empty(dir: &Path) -> Result {
    refuse(fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?)
}

fn still_there(names: &[String]) -> Vec<PathBuf> {
    let paths = names.iter().map(|name| PathBuf::from(format!("/dev/shm/memlane.{name}")));
    paths.filter(|path| path.exists()).collect()
}

fn refuse(left: Vec<PathBuf>) -> Result {
    if left.is_empty() { Ok(()) } else { Err(format!("debris: {left:?}").into()) }
}
