//! Large calls on several threads of each rank.

use std::{
    fs, ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use device_backend::testing::{in_own_process, skip};
use local_coll::{Error, FallbackKind, Group, Op, ThreadPool, bf16};
use rustix::thread::{CpuSet, Pid, gettid, sched_getaffinity, sched_setaffinity};

use crate::{
    KIB, MIB, assert_fails,
    checker::{Call, Checker, FORMS, MEMORIES, collectives},
    job::{each_case, fallback, finish, on_each_rank, unique_name},
};

/// It starts its threads for each job, and counts the jobs.
#[derive(Clone, Default)]
struct Lent {
    threads: usize,
    runs: Arc<AtomicUsize>,
    panics: bool,
}

impl ThreadPool for Lent {
    fn threads(&self, _: usize) -> usize {
        self.threads
    }

    fn run(&self, work: &(dyn Fn(usize) + Sync)) {
        self.runs.fetch_add(1, SeqCst);
        assert!(!self.panics, "the pool's own");
        thread::scope(|scope| (0..self.threads).for_each(|it| _ = scope.spawn(move || work(it))));
    }

    fn spins(&self) -> bool {
        true
    }
}

/// Every collective in every form, where the longest slice has about so many bytes.
fn sweep(group: &mut Group, lens: &[usize]) {
    let mut checker = Checker::<bf16>::new(group, lens[lens.len() - 1] / 2 + KIB);
    for (turn, collective) in collectives().enumerate() {
        for (turn, len) in (turn..).zip(lens) {
            let count = len / 2 / collective.len(1, group.size());
            for (turn, memory) in (turn..).zip(MEMORIES) {
                checker.check(group, Call(collective, count, FORMS[turn % 3], memory));
            }
        }
    }
}

fn helpers() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path());
    let statuses = tasks.filter_map(|it| fs::read_to_string(it.join("stat")).ok());
    statuses.filter(|it| it.contains("(memlane-helper)")).collect()
}

#[test]
fn any_number_of_threads_on_each_rank_gives_the_reference_bits() {
    each_case(
        [&[3][..], &[2, 2], &[1, 5], &[3, 2, 1]],
        |me, threads| {
            let mut group = me.builder().threads(threads[me.rank]).join().unwrap();
            sweep(&mut group, &[262 * KIB + 6, 3 * MIB + 1002]);
            let (stats, is_alone) = (group.stats(), threads[me.rank] == 1);
            assert_eq!(
                (stats.threads(), stats.threaded_calls() == 0),
                (threads[me.rank], is_alone)
            );
            assert_eq!(helpers().len(), threads[me.rank] - 1);
        },
        |job, threads| finish(job.start_all(threads.len())),
    );
}

#[test]
#[ignore = "slow: sweeps more sizes, on up to 64 threads"]
fn many_threads_and_many_rounds_give_the_reference_bits() {
    each_case(
        [(2, 64), (2, 2), (4, 4), (5, 7), (8, 3)],
        |me, &(_, threads)| {
            let mut group = me.builder().threads(threads).join().unwrap();
            sweep(&mut group, &[256 * KIB, MIB - 2, 9 * MIB + 130, 20 * MIB]);
        },
        |job, &(size, _)| finish(job.start_all(size)),
    );
}

#[test]
fn a_lent_pool_takes_the_helpers_place_even_if_it_is_short_or_panics() {
    each_case(
        [(2, false), (9, false), (3, true)],
        |me, &(threads, panics)| {
            let pool = Lent { threads, panics, ..Lent::default() };
            let mut group = me.builder().threads(4).thread_pool(pool.clone()).join().unwrap();
            std::panic::set_hook(Box::new(|it| {
                if it.payload_as_str() != Some("the pool's own") {
                    eprintln!("{it}");
                }
            }));
            sweep(&mut group, &[65 * KIB + 2, 600 * KIB]);
            assert!(pool.runs.load(SeqCst) > 0 && helpers().is_empty());
        },
        |job, _| finish(job.start_all(2)),
    );
}

#[test]
fn helpers_come_with_the_first_large_call_sleep_after_it_and_end_with_the_group() {
    on_each_rank(&[2], |me| {
        let mut group = me.builder().threads(3).thread_pool(Lent::default()).join().unwrap();
        group.all_reduce(&mut vec![1u8; 255 * KIB], Op::Sum).unwrap();
        assert!(helpers().is_empty());
        group.all_reduce(&mut vec![1u8; MIB], Op::Sum).unwrap();
        let are_asleep = || helpers().iter().filter(|it| it.contains(") S ")).count() == 2;
        assert!(
            (0..3000).inspect(|_| thread::sleep(Duration::from_millis(10))).any(|_| are_asleep())
        );
        assert_eq!(group.split(0, 0).unwrap().stats().threads(), 3);
        drop(group);
        assert!(
            (0..3000)
                .inspect(|_| thread::sleep(Duration::from_millis(1)))
                .any(|_| helpers().is_empty())
        );
    });
}

#[test]
fn by_default_a_rank_has_its_mask_or_an_even_part_of_a_common_one() {
    let allowed = sched_getaffinity(None).unwrap();
    let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it)));
    if thread::available_parallelism().unwrap().get() < 2 {
        return skip("it takes two cores");
    }
    each_case(
        [(1, 2, 2), (1, 1, 1), (2, 2, 1)],
        |me, &(_, own, share)| {
            let mut mask = CpuSet::new();
            cores[..own].iter().for_each(|&core| mask.set(core));
            sched_setaffinity(None, &mask).unwrap();
            let group = Group::builder(&me.name, me.rank, me.size).join().unwrap();
            assert_eq!(group.stats().threads(), share);
        },
        |job, &(size, ..)| finish(job.start_all(size)),
    );
}

#[test]
fn a_pool_that_has_bound_the_caller_to_one_core_gives_the_helpers_all_of_its_cores() {
    struct Bound(Vec<usize>);

    impl ThreadPool for Bound {
        fn threads(&self, _: usize) -> usize {
            0
        }

        fn run(&self, _: &(dyn Fn(usize) + Sync)) {}

        fn cores(&self) -> Vec<usize> {
            self.0.clone()
        }
    }

    if thread::available_parallelism().unwrap().get() < 2 {
        return skip("it takes two cores");
    }
    on_each_rank(&[2], |me| {
        let (allowed, mut mask) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        let cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it)).take(2));
        mask.set(cores[0]);
        sched_setaffinity(None, &mask).unwrap();
        let mut group = me.builder().threads(2).thread_pool(Bound(cores)).join().unwrap();
        group.all_reduce(&mut vec![1u8; MIB], Op::Sum).unwrap();
        let helper = || Pid::from_raw(helpers().first()?.split(' ').next()?.parse().ok()?);
        let has_both =
            || helper().is_some_and(|it| sched_getaffinity(Some(it)).unwrap().count() == 2);
        assert!((0..3000).inspect(|_| thread::sleep(Duration::from_millis(1))).any(|_| has_both()));
    });
}

#[test]
fn the_environment_sets_the_threads_and_nonsense_is_refused() {
    let builder = || Group::builder(unique_name(), 0, 1);
    if in_own_process(|it| _ = it.env("MEMLANE_THREADS", " 5\r")) {
        assert_eq!(builder().join().unwrap().stats().threads(), 5);
        assert_eq!(builder().threads(1000).join().unwrap().stats().threads(), 64);
        assert_fails!(builder().threads(0).join(), Error::Invalid(_));
        // SAFETY: no other thread of this process reads the environment.
        unsafe { std::env::set_var("MEMLANE_THREADS", "all") };
        assert_fails!(builder().join(), Error::Invalid(why) if why.contains("MEMLANE_THREADS"));
    }
}

#[test]
fn a_rank_with_no_room_for_staging_has_all_go_on_with_one_thread() {
    on_each_rank(&[2], |me| {
        let mut group = me.builder().threads(2).join().unwrap();
        let mut data = vec![me.rank + 1; MIB / 8];
        if me.rank == 1 {
            let pages = fs::read_to_string("/proc/self/statm").unwrap();
            let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
            let most = Some(pages * rustix::param::page_size() as u64 + (100 << 20));
            let limit = rustix::process::Rlimit { current: most, maximum: most };
            rustix::process::setrlimit(rustix::process::Resource::As, limit).unwrap();
        }
        for sum in [3, 6] {
            group.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&it| it == sum));
        }
        assert!(fallback(&group.stats(), FallbackKind::FewerThreads).is_some());
        assert_eq!(group.stats().threaded_calls(), 0);
    });
}

static IS_HELD: AtomicBool = AtomicBool::new(false);

/// The first helper that writes to `data` sleeps in mid-copy. This thread's first write waits for that.
fn hold_a_helper(data: &mut [usize]) {
    static TRAP: OnceLock<(usize, usize, i32)> = OnceLock::new();
    fn protect(access: i32) {
        let &(start, len, _) = TRAP.get().unwrap();
        // SAFETY: the pages are the caller's, and are writable again before any write completes.
        unsafe { libc::mprotect(ptr::without_provenance_mut(start), len, access) };
    }
    extern "C" fn spring(_: i32) {
        if gettid().as_raw_nonzero().get() != TRAP.get().unwrap().2 {
            IS_HELD.store(true, SeqCst);
            thread::sleep(Duration::from_millis(300));
        }
        while !IS_HELD.load(SeqCst) {
            thread::yield_now();
        }
        protect(libc::PROT_READ | libc::PROT_WRITE);
    }
    let (range, page) = (data.as_mut_ptr_range(), rustix::param::page_size());
    let start = range.start.addr().next_multiple_of(page);
    TRAP.get_or_init(|| {
        (start, (range.end.addr() - start) / page * page, gettid().as_raw_nonzero().get())
    });
    // SAFETY: the handler makes system calls only.
    unsafe { libc::signal(libc::SIGSEGV, (spring as *const ()).addr()) };
    protect(libc::PROT_READ);
}

#[test]
fn once_an_aborted_call_has_returned_no_helper_touches_its_slice() {
    on_each_rank(&[2], |me| {
        let (mut group, mut data) = (me.builder().threads(2).join().unwrap(), vec![1usize; MIB]);
        if me.rank == 0 {
            hold_a_helper(&mut data);
            let handle = group.abort_handle();
            thread::spawn(move || {
                while !IS_HELD.load(SeqCst) {
                    thread::yield_now();
                }
                handle.abort();
            });
        }
        assert_fails!(group.all_reduce(&mut data, Op::Sum), Error::Aborted { rank: 0, .. });
        data.fill(7);
        thread::sleep(Duration::from_millis(400));
        assert!(std::hint::black_box(&data).iter().all(|&it| it == 7));
    });
}
