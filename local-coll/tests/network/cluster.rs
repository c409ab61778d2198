//! Jobs whose ranks claim hosts, and meet in a directory.

use std::{
    env,
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, Instant},
};

use device_backend::testing::{Faults, skip};
use local_coll::{Device, DeviceError, Group, GroupBuilder, SharedDir, Stream};
use tempfile::TempDir;

use crate::{
    job::{Job, OwnRank, Rank, all_cases_at_once, finish},
    side::{Side, ends},
    stand_in::{Quirk, StandIn},
};

const STORE: &str = "MEMLANE_TEST_STORE";
/// Far more than anything here takes, and far less than the timeouts that no test should reach.
pub(crate) const SOON: Duration = Duration::from_secs(25);

pub(crate) fn is_on_gpu() -> bool {
    !Device::auto().unwrap().is_host()
}

/// All the cases, or on a GPU, where each takes seconds, only the first few.
pub(crate) fn few_on_gpu<C>(few: usize, cases: impl IntoIterator<Item = C>) -> Vec<C> {
    cases.into_iter().take(if is_on_gpu() { few } else { usize::MAX }).collect()
}

/// The test's view of a job and its store.
pub(crate) struct Cluster {
    pub(crate) job: Job,
    dir: TempDir,
}

impl Cluster {
    pub(crate) fn new(job: Job) -> Self {
        Self { job, dir: tempfile::tempdir().unwrap() }
    }

    /// `hosts` has a letter for each rank, which names its host.
    pub(crate) fn start(&self, rank: usize, hosts: &str) -> Rank {
        self.start_with(rank, hosts, |_| {})
    }

    pub(crate) fn start_with(
        &self,
        rank: usize,
        hosts: &str,
        configure: impl FnOnce(&mut Command),
    ) -> Rank {
        self.job.start_with(rank, hosts.len(), |command| {
            command.env(STORE, self.store()).env("MEMLANE_HOST_ID", &hosts[rank..=rank]);
            command.env("NCCL_HOSTID", format!("rank-{rank}"));
            configure(command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]));
        })
    }

    pub(crate) fn start_all(&self, hosts: &str) -> Vec<Rank> {
        (0..hosts.len()).map(|rank| self.start(rank, hosts)).collect()
    }

    /// It doesn't exist until a rank makes it.
    pub(crate) fn store(&self) -> PathBuf {
        self.dir.path().join("jobs/of/store")
    }

    /// The files in the store, and any that have strayed from it.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        fn under(path: &Path) -> Vec<PathBuf> {
            match fs::read_dir(path) {
                Ok(entries) => entries.flatten().flat_map(|entry| under(&entry.path())).collect(),
                Err(_) => vec![path.into()],
            }
        }
        under(self.dir.path())
    }
}

/// [`all_cases_at_once`], with a store for each.
pub(crate) fn each_cluster<C: Debug + Sync>(
    cases: impl IntoIterator<Item = C>,
    play: impl FnOnce(&OwnRank, &C),
    direct: impl Fn(Cluster, &C) + Sync,
) {
    all_cases_at_once(cases, play, |job, case| direct(Cluster::new(job), case));
}

/// Runs `play` on every rank of a group for each layout of hosts. A GPU gets the first only.
pub(crate) fn on_hosts(layouts: &[&str], play: impl FnOnce(&Node, Group)) {
    each_cluster(
        few_on_gpu(1, layouts),
        |me, _| {
            let node = Node::new(me);
            play(&node, node.join());
        },
        |cluster, hosts| finish(cluster.start_all(hosts)),
    );
}

/// A rank's store.
pub(crate) fn store() -> SharedDir {
    SharedDir::new(env::var_os(STORE).unwrap())
}

/// One rank's device, which has a collective library.
pub(crate) struct Node<'a> {
    pub(crate) me: &'a OwnRank,
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    pub(crate) faults: Faults,
}

impl<'a> Node<'a> {
    /// On the GPU and its library if there is one, and otherwise on the stand-in.
    pub(crate) fn new(me: &'a OwnRank) -> Self {
        let device = Device::auto().unwrap();
        match device.communicator_id() {
            Ok(_) => return Self::on(me, Faults::wrap(&device)),
            Err(_) if device.is_host() => {}
            Err(error @ DeviceError::Unsupported { .. }) => skip(error),
            Err(error) => panic!("{error}"),
        }
        Self::stand_in(me, Quirk::Notices)
    }

    pub(crate) fn stand_in(me: &'a OwnRank, quirk: Quirk) -> Self {
        Self::on(me, Faults::wrap_with_collectives(&Device::host(), StandIn::new(quirk)))
    }

    /// On the stand-in if it is to have a quirk.
    pub(crate) fn with(me: &'a OwnRank, quirk: Option<Quirk>) -> Self {
        quirk.map_or_else(|| Self::new(me), |quirk| Self::stand_in(me, quirk))
    }

    fn on(me: &'a OwnRank, (device, faults): (Device, Faults)) -> Self {
        Self { me, stream: device.stream().unwrap(), device, faults }
    }

    pub(crate) fn builder(&self) -> GroupBuilder {
        self.me.builder().rendezvous(store(), &self.device)
    }

    pub(crate) fn join(&self) -> Group {
        self.builder().join().unwrap()
    }

    /// Host memory, and device memory.
    pub(crate) fn sides(&self) -> [Side; 2] {
        [Side::Host, Side::Device(self.stream.clone())]
    }
}

/// Passes a message each way between two ranks, so that later calls find their connections made.
pub(crate) fn connect(group: &Group) {
    let (sender, receiver) = ends(group, "hello");
    for turn in 0..2 {
        match group.rank() == turn {
            true => Side::Host.send(&sender, 8, 0).unwrap(),
            false => Side::Host.expect(&receiver, 8, 0).unwrap(),
        }
    }
}

#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < SOON, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs a call that must end long before its own deadline.
#[track_caller]
pub(crate) fn soon<T>(call: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), call());
    assert!(start.elapsed() < SOON, "it took {:?}", start.elapsed());
    result
}
