//! Joining through a store.

use std::{env, fs, future, io, path::PathBuf, pin::Pin, thread, time::Duration};

use device_backend::testing::pattern;
use local_coll::{Device, DeviceError, Error, Group, Rendezvous, Route, SharedDir, async_trait};
use tokio::runtime::{Builder, Handle};

use crate::{
    BRIEF, assert_fails,
    cluster::{Node, SOON, connect, each_cluster, eventually, soon, store},
    job::{LONG, SHORT, ask, assert_works, finish, hear_all, say, stay_until_dismissed, tell_all},
    side::{Side::Host, bytes},
    stand_in::Quirk,
};

/// A shared directory with a habit.
struct Store(SharedDir, Habit);

#[derive(Debug, Clone)]
enum Habit {
    Fails,
    NeverAnswers,
    /// It copies every value to the job's store, and removes nothing there.
    Archives,
    /// It needs tokio's reactor, and spawns there if it has a handle.
    Sleeps(Option<Handle>),
}

impl Store {
    async fn enter(&self) -> io::Result<()> {
        match self.1 {
            Habit::Fails => return Err(io::Error::other("the store is down")),
            Habit::NeverAnswers => future::pending().await,
            Habit::Archives => {}
            Habit::Sleeps(_) => tokio::time::sleep(Duration::from_millis(1)).await,
        }
        Ok(())
    }
}

#[async_trait]
impl Rendezvous for Store {
    async fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.enter().await?;
        if let Habit::Archives = self.1 {
            store().set(key, value).await?;
        }
        self.0.set(key, value).await
    }

    async fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.enter().await?;
        self.0.get(key).await
    }

    async fn remove(&self, key: &str) -> io::Result<()> {
        self.enter().await?;
        self.0.remove(key).await
    }

    fn spawn(&self, task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        match &self.1 {
            Habit::Sleeps(Some(handle)) => drop(handle.spawn(task)),
            _ => self.0.spawn(task),
        }
    }
}

#[test]
fn a_store_may_need_tokio_and_joining_blocks_no_worker() {
    each_cluster(
        [()],
        |me, ()| {
            let node = Node::stand_in(me, Quirk::Notices);
            let runtime = Builder::new_current_thread().enable_time().build().unwrap();
            let store = Store(store(), Habit::Sleeps(Some(runtime.handle().clone())));
            let joining = me.builder().rendezvous(store, &node.device).join_async();
            runtime.block_on(async {
                let mut group = joining.await.unwrap();
                let work = move || {
                    assert_works(&mut group);
                    connect(&group);
                };
                tokio::task::spawn_blocking(work).await.unwrap();
            });
        },
        |cluster, ()| finish(cluster.start_all("ab")),
    );
}

#[test]
fn a_store_that_fails_is_mute_or_lacks_its_runtime_is_an_error() {
    each_cluster(
        [Habit::Fails, Habit::NeverAnswers, Habit::Sleeps(None)],
        |me, habit| {
            let builder = me.builder().rendezvous(Store(store(), habit.clone()), &Device::host());
            let says = |error: &Error, words| error.to_string().contains(words);
            soon(|| match habit {
                Habit::Fails => {
                    assert_fails!(builder.join(), e @ Error::Io { .. } if says(e, "is down"))
                }
                Habit::Sleeps(_) => {
                    assert_fails!(builder.join(), e @ Error::Io { .. } if says(e, "spawn"))
                }
                _ => assert_fails!(builder.join_timeout(BRIEF).join(), Error::Timeout { .. }),
            });
        },
        |cluster, _| finish([cluster.start(0, "ab")]),
    );
}

#[test]
fn any_name_stays_inside_the_directory_and_a_clean_job_leaves_no_file() {
    let long = "long/".repeat(200);
    each_cluster(
        [("ab", "../../up/./x"), ("aa", ".."), ("aab", "/"), ("ab", "")]
            .into_iter()
            .chain([("ab", &*long)]),
        |me, &(_, name)| {
            let node = Node::stand_in(me, Quirk::Notices);
            let builder = Group::builder(name, me.rank, me.size).timeout(LONG);
            let mut group = builder.rendezvous(store(), &node.device).join().unwrap();
            let next = (me.rank + 1) % me.size;
            let previous = (me.rank + me.size - 1) % me.size;
            let send = group.sender(name, next).unwrap().send_async(&bytes(8), pattern(8, 0));
            Host.expect(&group.receiver(name, previous).unwrap(), 8, 0).unwrap();
            send.wait().unwrap();
            assert_works(&mut group);
        },
        |cluster, (hosts, _)| {
            let mut ranks = vec![cluster.start(0, hosts)];
            eventually(|| !cluster.files().is_empty());
            assert!(cluster.files().iter().all(|file| file.starts_with(cluster.store())));
            ranks.extend((1..hosts.len()).map(|rank| cluster.start(rank, hosts)));
            finish(ranks);
            assert_eq!(cluster.files(), Vec::<PathBuf>::new());
        },
    );
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Past {
    KilledJoining,
    Killed,
    Aborted,
    Garbage,
}

#[test]
fn what_an_earlier_job_left_confuses_no_later_one() {
    use Past::*;
    const EARLIER_STORE: &str = "MEMLANE_TEST_EARLIER_STORE";
    let pasts = [(KilledJoining, "abc"), (Killed, "ab"), (Killed, "abc"), (Aborted, "ab")];
    let pasts = pasts.into_iter().chain([(Killed, "aa"), (Garbage, "ab")]);
    each_cluster(
        pasts.flat_map(|(past, hosts)| [0, 1].map(|first| (past, hosts, first))),
        |me, &(past, ..)| {
            let node = Node::stand_in(me, Quirk::Notices);
            let Some(dir) = env::var_os(EARLIER_STORE) else {
                say("joining");
                let mut group = node.builder().join_timeout(SOON).join().unwrap();
                connect(&group);
                // A waiting rank reads the notes in the store.
                if me.rank == 0 && past == Aborted {
                    thread::sleep(SHORT);
                }
                return assert_works(&mut group);
            };
            // The later job finds all that this one ever wrote, as if it had been killed at any moment.
            let store = Store(SharedDir::new(dir), Habit::Archives);
            let joining = me.builder().rendezvous(store, &node.device).join_async();
            if past == KilledJoining {
                assert!(!joining.wait_timeout(2 * BRIEF));
                say("stopped");
                stay_until_dismissed();
            }
            let mut group = joining.wait().unwrap();
            if me.rank < 2 {
                connect(&group);
            }
            group.barrier().unwrap();
            if past == Aborted {
                if me.rank == 0 {
                    thread::sleep(BRIEF);
                    group.abort_handle().abort();
                }
                assert_fails!(group.barrier(), Error::Aborted { .. } | Error::Ended { .. });
            }
            say("stopped");
            stay_until_dismissed();
        },
        |cluster, &(past, hosts, first)| {
            let dir = tempfile::tempdir().unwrap();
            let came = 0..hosts.len() - usize::from(past == KilledJoining);
            let start =
                |rank| cluster.start_with(rank, hosts, |it| _ = it.env(EARLIER_STORE, dir.path()));
            hear_all(&mut Vec::from_iter(came.map(start)));
            assert!(!cluster.files().is_empty());
            for (seed, file) in (0..).zip(cluster.files()).filter(|_| past == Garbage) {
                let len = fs::read(&file).unwrap().len();
                fs::write(file, pattern([len, 0, 3, 5000][(seed + first) % 4], seed as u64))
                    .unwrap();
            }
            // For a while, the first finds only what the earlier job left.
            finish([first, 1 - first].map(|rank| {
                let mut process = cluster.start(rank, "ab");
                assert_eq!(process.says(), "joining");
                thread::sleep(2 * BRIEF);
                process
            }));
        },
    );
}

#[test]
fn ranks_that_disagree_on_the_size_are_told_both() {
    each_cluster(
        [["ab", "abc"], ["abc", "ab"]],
        |me, _| {
            let joined = soon(|| Node::stand_in(me, Quirk::Notices).builder().join());
            assert_fails!(joined, Error::SizeMismatch { size, other_size, .. } if size + other_size == 5);
        },
        |cluster, hosts| finish([0, 1].map(|rank| cluster.start(rank, hosts[rank]))),
    );
}

#[test]
fn a_rank_that_never_comes_is_named_on_every_rank() {
    each_cluster(
        0..3,
        |me, &absent| {
            let builder = Node::stand_in(me, Quirk::Notices).builder();
            ask("ready");
            let joined = soon(|| builder.join_timeout(SHORT).join());
            assert_fails!(joined, Error::Timeout { missing, .. } if missing == &[absent]);
        },
        |cluster, &absent| {
            let came = (0..3).filter(|&rank| rank != absent);
            let mut ranks = Vec::from_iter(came.map(|rank| cluster.start(rank, "abc")));
            hear_all(&mut ranks);
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}

#[test]
fn a_rank_without_the_library_fails_the_join_at_once() {
    each_cluster(
        [0, 2],
        |me, &lacking| {
            if me.rank == lacking {
                let joined = me.builder().rendezvous(store(), &Device::host()).join();
                return assert_fails!(joined, Error::Device(DeviceError::Unsupported { .. }));
            }
            let joined = soon(|| Node::stand_in(me, Quirk::Notices).builder().join());
            assert_fails!(joined, Error::PeerFailed { rank, .. } if *rank == lacking);
        },
        |cluster, _| finish(cluster.start_all("abc")),
    );
}

#[test]
fn a_join_that_is_refused_can_be_tried_again_at_once() {
    each_cluster(
        [()],
        |me, ()| {
            let builder = Node::stand_in(me, Quirk::Notices).builder().join_timeout(SOON);
            for _ in 0..20 {
                assert_fails!(builder.clone().route(Route::SharedMemory).join(), Error::Invalid(_));
            }
            assert_works(&mut builder.join().unwrap());
        },
        |cluster, ()| finish(cluster.start_all("abc")),
    );
}

#[test]
fn a_join_that_is_dropped_can_be_made_again_at_once() {
    each_cluster(
        [0, 1],
        |me, &fickle| {
            let builder = Node::stand_in(me, Quirk::Notices).builder().join_timeout(SOON);
            if me.rank == fickle {
                for _ in 0..3 {
                    assert!(!builder.clone().join_async().wait_timeout(2 * BRIEF));
                }
            }
            let joining = builder.join_async();
            // The last rank comes only once the dropped joins have cleared up.
            assert!(me.rank == 2 || !joining.wait_timeout(BRIEF));
            say("joining");
            assert_works(&mut joining.wait().unwrap());
        },
        |cluster, _| {
            let mut ranks = Vec::from([0, 1].map(|rank| cluster.start(rank, "abc")));
            hear_all(&mut ranks);
            ranks.push(cluster.start(2, "abc"));
            assert_eq!(ranks[2].says(), "joining");
            finish(ranks);
        },
    );
}
