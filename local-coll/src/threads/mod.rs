//! A rank's threads: how many it may use, whose they are, and how a job is spread over them.

mod cores;
mod helpers;
mod team;

use std::{env, fmt, sync::Arc};

use device_backend::process::contain;

pub(crate) use cores::{Cores, SharedCores};
pub(crate) use team::Team;

use crate::{Error, Result};

/// The most threads that a call uses.
pub(crate) const MAX_THREADS: usize = 64;

const VARIABLE: &str = "MEMLANE_THREADS";

/// A thread pool on which a group runs its large calls. See
/// [`GroupBuilder::thread_pool`](crate::GroupBuilder::thread_pool).
///
/// The threads only copy and reduce, and never wait for a peer or for each other. A pool that is busy,
/// or that uses fewer threads than it reported, makes a call slower but can't deadlock it.
///
/// ```
/// use local_coll::{Group, ThreadPool};
///
/// /// With rayon, `run` is `self.broadcast(|thread| work(thread.index()))`.
/// struct Spawning(usize);
///
/// impl ThreadPool for Spawning {
///     fn threads(&self, _share: usize) -> usize {
///         self.0
///     }
///
///     fn run(&self, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| (0..self.0).for_each(|it| _ = scope.spawn(move || work(it))));
///     }
/// }
///
/// # let name = format!("pool-{}", std::process::id());
/// let group = Group::builder(name, 0, 1).thread_pool(Spawning(4)).join()?;
/// # Ok::<(), local_coll::Error>(())
/// ```
pub trait ThreadPool: Send + Sync + 'static {
    /// Returns how many threads [`run`](Self::run) would use if this thread called it now. Each
    /// collective asks once, and gives work to at most `share` of them. If this returns 0, the
    /// collective uses the group's own threads.
    fn threads(&self, share: usize) -> usize;

    /// Calls `work` on each of the pool's threads with that thread's index, and returns when all have
    /// finished.
    fn run(&self, work: &(dyn Fn(usize) + Sync));

    /// Whether idle threads spin, as OpenMP's do. A spinning pool is used for calls of 64 KiB or more,
    /// and any other from 256 KiB.
    fn spins(&self) -> bool {
        false
    }

    /// The cores to which the pool pins its threads, if it does. They are added to the joining thread's
    /// affinity mask when the rank's share is computed, since such a pool may have pinned that thread
    /// to one core.
    fn cores(&self) -> Vec<usize> {
        Vec::new()
    }
}

#[derive(Clone, Default)]
pub(crate) struct ThreadSettings {
    /// The number of threads that the user has set. It overrides the rank's share.
    pub(crate) count: Option<usize>,
    pub(crate) pool: Option<Arc<dyn ThreadPool>>,
    /// The job's ranks on this host, including those outside the group. It is 0 if the group has them
    /// all.
    pub(crate) ranks_on_host: usize,
}

impl ThreadSettings {
    pub(crate) fn bound_cores(&self) -> Vec<usize> {
        self.pool.as_ref().and_then(|pool| contain(|| pool.cores())).unwrap_or_default()
    }

    /// Takes the count from the environment unless it is set, and checks it.
    pub(crate) fn settle(&mut self) -> Result<()> {
        let value = env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
        if self.count.is_none() && !value.trim().is_empty() {
            let wrong =
                || format!("{VARIABLE} is {value:?}; set it to a number from 1, or unset it");
            let count = value.trim().parse().ok().filter(|&it| it > 0);
            self.count = Some(count.ok_or_else(|| Error::Invalid(wrong()))?);
        }
        match self.count {
            Some(0) => Err(Error::Invalid(
                "`threads` includes the calling thread, so it can't be 0".into(),
            )),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for ThreadSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_lent = self.pool.is_some();
        f.debug_struct("ThreadSettings")
            .field("count", &self.count)
            .field("is_lent", &is_lent)
            .field("ranks_on_host", &self.ranks_on_host)
            .finish()
    }
}
