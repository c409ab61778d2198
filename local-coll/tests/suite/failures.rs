//! Ranks that are killed or stopped around a call, on each route.

use std::{
    ops::Range,
    ptr,
    sync::{
        Once, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use device_backend::testing::skip;
use libc::{SIGCONT, SIGKILL, SIGSTOP, c_int};
use local_coll::{Error, FallbackKind, Group, Op, Result};

use crate::{
    MIB, assert_fails,
    checker::{Storage, storage},
    job::{
        Job, OwnRank, Rank, SHORT, all_cases_at_once, ask, at_once, each_case, fallback, finish,
        fork, hear_all, say, stay_until_dismissed, tell_all,
    },
};

const SIZE: usize = 3;
/// The elements on each side of the slice: more than a page, and not whole pages.
const MARGIN: usize = 20_001;
const NEIGHBOUR: usize = 0x5eed;
const MARKER: usize = 0xface;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Route {
    InLine,
    Staged,
    Direct,
    SingleCopy,
    StagedOnThreads,
    DirectOnThreads,
}

const ROUTES: [Route; 6] = [
    Route::InLine,
    Route::Staged,
    Route::Direct,
    Route::SingleCopy,
    Route::StagedOnThreads,
    Route::DirectOnThreads,
];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Moment {
    BeforeItCalls,
    AtItsFirstWrite,
    Any,
}

#[derive(Debug, Clone, Copy)]
struct Case {
    route: Route,
    moment: Moment,
    victim: usize,
}

fn cases(moments: &[Moment], victims: &[usize]) -> Vec<Case> {
    let mut cases = Vec::new();
    for route in ROUTES {
        for &moment in moments {
            cases.extend(victims.iter().map(|&victim| Case { route, moment, victim }));
        }
    }
    cases
}

/// One rank's calls on one route.
struct Load {
    group: Group,
    route: Route,
    input: Vec<usize>,
    whole: Storage<usize>,
    slice: Range<usize>,
    round: usize,
}

impl Load {
    fn warmed_up(me: &OwnRank, route: Route) -> Self {
        let is_direct = matches!(route, Route::Direct | Route::DirectOnThreads);
        let has_threads = matches!(route, Route::StagedOnThreads | Route::DirectOnThreads);
        let builder = me.builder().threads(if has_threads { 3 } else { 1 });
        let group = builder.single_copy(route == Route::SingleCopy).join().unwrap();
        let len = if route == Route::InLine { SIZE } else { SIZE * MIB / size_of::<usize>() };
        let mut whole = storage(&group, len + 2 * MARGIN, is_direct);
        whole.fill(NEIGHBOUR);
        let slice = MARGIN..MARGIN + len;
        let mut load = Self { group, route, input: vec![0; len], whole, slice, round: 0 };
        load.call(|_| {}).unwrap();
        let stats = load.group.stats();
        assert_eq!(stats.direct_calls(), u64::from(is_direct));
        assert_eq!(stats.threaded_calls(), u64::from(has_threads));
        let is_read =
            route == Route::SingleCopy && fallback(&stats, FallbackKind::Staging).is_none();
        assert_eq!(stats.single_copy_calls(), u64::from(is_read));
        load
    }

    /// `prepare` gets elements that this rank itself is sure to write.
    fn call(&mut self, prepare: impl FnOnce(&mut [usize])) -> Result<()> {
        self.round += 1;
        let (rank, round, data) =
            (self.group.rank(), self.round, &mut self.whole[self.slice.clone()]);
        let part = data.len() / SIZE;
        self.input.fill(round + rank);
        data.fill(round + rank);
        if self.route == Route::SingleCopy {
            prepare(&mut data[rank * part + part / 2..][..1]);
            self.group.all_to_all_into(&self.input, data)?;
            let mut parts = data.chunks(part).zip(round..);
            assert!(parts.all(|(part, sent)| part.iter().all(|&value| value == sent)));
        } else {
            prepare(data);
            self.group.all_reduce(data, Op::Sum)?;
            assert!(data.iter().all(|&sum| sum == SIZE * round + 3));
        }
        Ok(())
    }

    /// Calls until that fails, and checks what must hold then. The victim gets `signal`.
    fn run_into_failure(&mut self, case: Case, signal: c_int) -> Error {
        ask("warm");
        let is_victim = self.group.rank() == case.victim;
        let mut result = self.call(|data| {
            if is_victim && case.moment == Moment::AtItsFirstWrite {
                signal_at_first_write(data, signal);
            }
        });
        while result.is_ok() {
            result = self.call(|_| {});
        }
        let error = result.unwrap_err();
        if case.moment == Moment::BeforeItCalls && !is_victim {
            self.assert_holds(Some(self.round + self.group.rank()));
        }
        self.assert_holds(None);
        assert_fails!(
            self.group.barrier(),
            Error::Ended { cause, .. } if cause.to_string() == error.to_string()
        );
        assert_fails!(self.group.alloc::<u8>(1), Error::Ended { .. });
        error
    }

    /// The slice holds that value, if one is given, and its neighbours hold theirs.
    fn assert_holds(&self, value: Option<usize>) {
        for (index, &found) in self.whole.iter().enumerate() {
            let expected = if self.slice.contains(&index) { value } else { Some(NEIGHBOUR) };
            assert_eq!(found, expected.unwrap_or(found), "at {index}, by {:?}", self.slice);
        }
    }
}

/// Makes the pages of `data` read-only until the first write, which raises `signal` and goes on.
///
/// That is a moment in the middle of a call that no timing could hit each time.
fn signal_at_first_write(data: &mut [usize], signal: c_int) {
    static TRAP: OnceLock<(Range<usize>, c_int)> = OnceLock::new();
    static FAULTS: AtomicUsize = AtomicUsize::new(0);
    fn protect(pages: &Range<usize>, access: c_int) {
        // SAFETY: the pages are the caller's, and are writable again before any write completes.
        unsafe { libc::mprotect(ptr::without_provenance_mut(pages.start), pages.len(), access) };
    }
    extern "C" fn spring(_: c_int) {
        let Some((pages, signal)) = TRAP.get() else { return };
        protect(pages, libc::PROT_READ | libc::PROT_WRITE);
        // Several of the rank's threads may come at once. Many more faults than that are a real one.
        match FAULTS.fetch_add(1, SeqCst) {
            // SAFETY: it may be called in a handler, and takes no pointer.
            0 => _ = unsafe { libc::raise(*signal) },
            1..8 => {}
            // SAFETY: as above.
            _ => _ = unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) },
        }
    }
    let (Range { start, end }, page) = (data.as_mut_ptr_range(), rustix::param::page_size());
    let pages = start.addr() / page * page..end.addr().next_multiple_of(page);
    // SAFETY: the handler makes system calls only.
    unsafe { libc::signal(libc::SIGSEGV, (spring as *const ()).addr()) };
    protect(&TRAP.get_or_init(|| (pages, signal)).0, libc::PROT_READ);
}

fn survive_a_death(me: &OwnRank, mut load: Load, case: Case) {
    let error = load.run_into_failure(case, SIGKILL);
    assert!(matches!(error, Error::Died { rank, .. } if rank == case.victim), "{error}");
    // The ended group is still held.
    me.go_on_without(case.victim);
}

fn direct_a_death(mut ranks: Vec<Rank>, case: &Case) {
    hear_all(&mut ranks);
    let mut victim = ranks.remove(case.victim);
    tell_all(&mut ranks);
    if case.moment != Moment::BeforeItCalls {
        victim.tell("go");
    }
    if case.moment != Moment::AtItsFirstWrite {
        thread::sleep(Duration::from_micros(fastrand::u64(..20_000)));
        // It isn't waited for, since a launcher may be slow to do that.
        victim.signal(SIGKILL);
    }
    finish(ranks);
}

#[test]
fn survivors_name_a_killed_rank_and_join_again() {
    each_case(
        cases(&[Moment::BeforeItCalls, Moment::AtItsFirstWrite, Moment::Any], &[0, 1, 2]),
        |me, &case| survive_a_death(me, Load::warmed_up(me, case.route), case),
        |job, case| direct_a_death(job.start_all(SIZE), case),
    );
}

#[test]
fn a_death_is_heard_while_the_ranks_forked_child_lives() {
    each_case(
        cases(&[Moment::Any], &[0, 2]),
        |me, &case| {
            let load = Load::warmed_up(me, case.route);
            if me.rank == case.victim {
                assert!(fork(|| stay_until_dismissed()) > 0);
            }
            survive_a_death(me, load, case);
        },
        |job, case| direct_a_death(job.start_all(SIZE), case),
    );
}

/// Starts each rank in namespaces of its own.
fn start_apart(job: &Job, namespaces: c_int) -> Option<Vec<Rank>> {
    let start = |rank| {
        // SAFETY: it takes no pointer, and changes only this thread, which ends after the start.
        (unsafe { libc::unshare(namespaces) } == 0).then(|| job.start(rank, SIZE))
    };
    at_once(0..SIZE, start).into_iter().collect()
}

#[test]
fn a_death_is_heard_across_namespaces() {
    let namespaces = [libc::CLONE_NEWPID, libc::CLONE_NEWPID | libc::CLONE_NEWNET];
    let (cases, refusal) = (cases(&[Moment::Any], &[0, 2]), Once::new());
    each_case(
        namespaces.into_iter().flat_map(|kinds| cases.iter().map(move |&case| (kinds, case))),
        |me, &(_, case)| {
            // So every rank's id, as its peers might read it, is their own.
            assert_eq!(std::process::id(), 1);
            survive_a_death(me, Load::warmed_up(me, case.route), case);
        },
        |job, (kinds, case)| {
            let dir = tempfile::tempdir().unwrap();
            let job = job.in_dir((kinds & libc::CLONE_NEWNET != 0).then_some(dir.path()));
            match start_apart(&job, *kinds) {
                Some(ranks) => direct_a_death(ranks, case),
                None => refusal.call_once(|| skip("new namespaces are refused")),
            }
        },
    );
}

#[test]
fn a_stopped_rank_is_named_and_when_it_resumes_gets_an_error_and_writes_nowhere() {
    all_cases_at_once(
        cases(&[Moment::BeforeItCalls, Moment::AtItsFirstWrite], &[0, 2]),
        |me, &case| {
            let mut load = Load::warmed_up(me, case.route);
            load.group.set_timeout(SHORT);
            let error = load.run_into_failure(case, SIGSTOP);
            let Error::Timeout { missing, .. } = error else { panic!("{error}") };
            assert_eq!(missing, [case.victim]);
            if me.rank == case.victim {
                return say(load.round);
            }
            load.whole[load.slice.clone()].fill(MARKER);
            me.go_on_without(case.victim);
            ask(load.round);
            load.assert_holds(Some(MARKER));
        },
        |job, case| {
            let mut ranks = job.start_all(SIZE);
            hear_all(&mut ranks);
            let mut victim = ranks.remove(case.victim);
            if case.moment == Moment::BeforeItCalls {
                victim.signal(SIGSTOP);
                victim.await_stop();
            }
            victim.tell("go");
            tell_all(&mut ranks);
            let rounds = hear_all(&mut ranks);
            victim.await_stop();
            victim.signal(SIGCONT);
            let round = |words: &str| words.parse::<usize>().unwrap();
            let failed = rounds.iter().map(|words| round(words)).max().unwrap();
            assert!(round(&victim.says()) <= failed, "it got a result from a call that failed");
            finish([victim]);
            tell_all(&mut ranks);
            finish(ranks);
        },
    );
}
