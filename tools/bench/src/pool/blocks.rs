//! Allocating and dropping blocks, each thread on a stream of its own, all in one pool.

use std::{hint::black_box, sync::Barrier, thread, time::Instant};

use device_backend::Stream;
use pool_alloc::Pool;

use crate::{
    Result,
    harness::{Comparison, Settings, Side, Unit, compare},
    raw::StreamAllocator,
};

/// Over all threads.
const PAIRS: usize = 96_000;
const LENGTHS: [usize; 4] = [4096, 1 << 20, 70_000, 512];

type Pair<'a> = &'a (dyn Fn(usize, usize) -> std::result::Result<(), String> + Sync);

/// The figure is the time for all the threads' pairs, divided by their number.
struct Threads<'a> {
    count: usize,
    /// Allocates and frees this many bytes for this thread.
    pair: Pair<'a>,
    /// Runs on each thread before the clock starts, and lets the last round's work end.
    prepare: Pair<'a>,
    check: &'a dyn Fn() -> Result,
}

impl Side for Threads<'_> {
    fn round(&mut self) -> Result<f64> {
        let (Self { count, pair, prepare, .. }, line) = (&*self, Barrier::new(self.count));
        let work = |number| {
            let prepared = prepare(number, 0);
            line.wait();
            let mut lengths = LENGTHS.into_iter().cycle().take(PAIRS / count);
            let start = Instant::now();
            prepared
                .and(lengths.try_for_each(|len| pair(number, len)))
                .map(|()| (start, Instant::now()))
        };
        let times = thread::scope(|scope| {
            let threads: Vec<_> =
                (0..*count).map(|number| scope.spawn(move || work(number))).collect();
            let join =
                |it: thread::ScopedJoinHandle<_>| it.join().unwrap_or(Err("it panicked".into()));
            threads.into_iter().map(join).collect::<std::result::Result<Vec<_>, _>>()
        });
        let whole = times?.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let (start, end) = whole.ok_or("there was no thread")?;
        Ok((end - start).as_secs_f64() * 1e9 / PAIRS as f64)
    }

    fn verify(&mut self) -> Result {
        (self.check)()
    }
}

pub(super) fn compare_threads(settings: &Settings, count: usize) -> Result<Comparison> {
    let device = &settings.device;
    let pool = Pool::device(device).capacity(256 << 20).build()?;
    let streams =
        (0..count).map(|_| device.stream()).collect::<device_backend::Result<Vec<Stream>>>()?;
    let mut ours = Threads {
        count,
        pair: &|number, len| match pool.alloc_on(len, &streams[number]) {
            Ok(ref block) => {
                black_box(block.ptr());
                Ok(())
            }
            Err(ref error) => Err(error.to_string()),
        },
        prepare: &|number, _| streams[number].synchronize().map_err(|it| it.to_string()),
        check: &|| match pool.stats() {
            stats if stats.peak() >= 1 << 20 && stats.largest_hole() == stats.capacity() => Ok(()),
            stats => Err(format!("the pool isn't whole again: {stats:?}").into()),
        },
    };
    let peer = StreamAllocator::new(device.backend_name(), count)?;
    let mut theirs = Threads {
        count,
        pair: &|number, len| peer.alloc_and_free(number, len),
        prepare: &|number, _| peer.enter(number),
        check: &|| Ok((0..count).try_for_each(|number| peer.enter(number))?),
    };
    compare(settings.quick, Unit::NANOSECONDS, &mut ours, peer.name().into(), &mut theirs)
}
