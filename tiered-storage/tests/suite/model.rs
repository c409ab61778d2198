//! Random operations from several threads, against a plain map of bytes, under injected faults.
//!
//! `MEMLANE_TEST_SEEDS=FIRST..END` runs other seeds.

use std::{env, fs, sync::Arc, thread};

use device_backend::testing::{
    Call,
    weights::{self, Float},
};
use fastrand::Rng;
use tiered_storage::{
    Buffer, Coding, DType, DeviceMemory, Error, FallbackKind, Plan, Result, Sleep, Stream, Tier,
    testing::{Io, IoFaults},
};

use crate::fixture::{Fixture, MIB, TIERS, eventually};

const THREADS: u64 = 3;
const BUFFERS: usize = 12;
const STEPS: usize = 400;
const LENGTHS: [usize; 7] = [0, 1, 4097, 70_000, 300_001, 600_000, MIB + 200_000];
const LONGEST: usize = LENGTHS[6];

/// Bytes that shrink throughout, here and there, or not at all.
fn pattern(len: usize, seed: u64) -> Vec<u8> {
    match seed % 3 {
        0 => device_backend::testing::pattern(len, seed),
        1 => weights::normal(Float::Bf16, len, seed),
        _ => weights::mixture(len, seed),
    }
}

/// What a buffer may hold: no data, or one of these patterns. `Zeros` is what a writer finds.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Content {
    Nothing,
    Zeros,
    Pattern(u64),
}

impl Content {
    fn is(self, bytes: Option<&[u8]>) -> bool {
        match (self, bytes) {
            (Self::Nothing, None) => true,
            (Self::Zeros, Some(bytes)) => bytes.iter().all(|&byte| byte == 0),
            (Self::Pattern(seed), Some(bytes)) => bytes == pattern(bytes.len(), seed),
            _ => false,
        }
    }
}

/// A buffer and what it may hold. Only a failed write makes that more than one thing.
#[derive(Clone)]
struct Modelled(Buffer, Vec<Content>);

impl Modelled {
    /// It may have been given its first bytes.
    fn touch(&mut self) {
        if self.1.contains(&Content::Nothing) {
            self.1.push(Content::Zeros);
        }
    }

    fn check(&mut self, found: Result<Vec<u8>>) -> Result<()> {
        let found = match found {
            Err(Error::Empty { .. }) => None,
            other => Some(other?),
        };
        let expected = self.1.clone();
        self.1.retain(|content| content.is(found.as_deref()));
        assert!(!self.1.is_empty(), "{:?} isn't {expected:?}; {:?}", self.0, self.0.state());
        Ok(())
    }
}

struct Worker<'a> {
    it: &'a Fixture,
    stream: Stream,
    random: Rng,
    /// The first [`BUFFERS`] are this thread's own. The rest are shared, and only read.
    buffers: Vec<Modelled>,
    scratch: Arc<DeviceMemory>,
    plan: Option<Plan>,
}

impl Worker<'_> {
    fn fresh(&mut self) -> Modelled {
        let builder = self.it.store.build_buffer(self.random.choice(LENGTHS).unwrap());
        let buffer = if self.random.u8(..3) == 0 { builder.stable() } else { builder }.build();
        Modelled(buffer.unwrap(), vec![Content::Nothing])
    }

    fn spans(&self, len: usize, piece: usize) -> Vec<Vec<DeviceMemory>> {
        let scratch = &self.scratch;
        // SAFETY: the thread has one use of its scratch memory under way at a time.
        let view = unsafe {
            DeviceMemory::from_raw(scratch.device(), scratch.ptr(), len, scratch.clone())
        };
        vec![view.split(piece).unwrap()]
    }

    fn download(&self, memory: &impl tiered_storage::DeviceBuffer) -> Result<Vec<u8>> {
        let mut bytes = vec![0; memory.len()];
        self.stream.read(memory, &mut bytes)?;
        Ok(bytes)
    }

    fn read(&mut self, n: usize, way: u8) -> Result<()> {
        let (store, buffer) = (&self.it.store, self.buffers[n].0.clone());
        let found = match way % 8 {
            0..3 => buffer.read(&self.stream).and_then(|lease| self.download(&lease)),
            3..5 => buffer.read_host().map(|lease| lease.to_vec()),
            5..7 => {
                (store.scatter([&buffer], self.spans(buffer.len(), 30_001), &self.stream).wait())
                    .map_err(|failed| failed.into_parts().0)
                    .and_then(|_| self.download(&self.scratch))
                    .map(|bytes| bytes[..buffer.len()].to_vec())
            }
            _ => {
                let path = self.it.dir.path().join(format!("{:?}", thread::current().id()));
                let saved = store
                    .save(&path)
                    .tensor("w", DType::U8, [buffer.len()], &buffer)
                    .write()
                    .wait();
                saved.map(|()| fs::read(path).unwrap()[4096..].to_vec())
            }
        };
        self.buffers[n].check(found)
    }

    fn write(&mut self, n: usize, way: u8, seed: u64) -> Result<()> {
        let buffer = self.buffers[n].0.clone();
        let bytes = pattern(buffer.len(), seed);
        self.buffers[n].touch();
        match way % 3 {
            0 => self.stream.write(&mut buffer.write(&self.stream)?, &bytes)?,
            1 => buffer.write_host()?.copy_from_slice(&bytes),
            _ => {
                for piece in &mut self.spans(bytes.len(), LONGEST)[0] {
                    self.stream.write(piece, &bytes)?;
                }
                self.buffers[n].1.extend([Content::Nothing, Content::Pattern(seed)]);
                let gather =
                    self.it.store.gather([&buffer], self.spans(bytes.len(), 9_999), &self.stream);
                gather.wait().map_err(|failed| failed.into_parts().0)?;
            }
        }
        self.buffers[n].1 = vec![Content::Pattern(seed)];
        Ok(())
    }

    /// The same seed gives the same operation, so that it can be tried again.
    fn operate(&mut self, seed: u64) -> Result<()> {
        let (mut random, store) = (Rng::with_seed(seed), &self.it.store);
        let (own, other, any) =
            (random.usize(..BUFFERS), random.usize(..BUFFERS), random.usize(..self.buffers.len()));
        let [mine, second, anyones] = [own, other, any].map(|n| self.buffers[n].0.clone());
        let (way, tier) = (random.u8(..), random.choice(TIERS).unwrap());
        match random.u8(..20) {
            0..5 => return self.read(any, way),
            5..9 => return self.write(own, way, seed),
            9 => anyones.move_to(tier).wait()?,
            10 => anyones.move_on(tier, &self.stream).wait()?,
            11 => drop((store.move_to([&mine, &anyones], tier), store.prefetch([&second]))),
            12 => match store.acquire([&mine, &anyones], &self.stream).wait() {
                Err(Error::Empty { .. }) => {}
                leases => drop(leases?),
            },
            13 => store
                .sleep([&mine, &anyones], [Sleep::Host, Sleep::File][usize::from(way % 2)])
                .wait()?,
            14 => {
                [own, other].into_iter().for_each(|n| self.buffers[n].touch());
                match store.wake([&mine, &second]).wait() {
                    // Another thread's leases were in the way.
                    Err(Error::NoRoom { .. }) => {}
                    woken => woken?,
                }
            }
            15 => {
                mine.discard().wait()?;
                self.buffers[own].1 = vec![Content::Nothing];
            }
            16 if mine.len() == second.len()
                && mine.stable_ptr().or(second.stable_ptr()).is_none() =>
            {
                mine.swap(&second).wait()?;
                (self.buffers[own].1, self.buffers[other].1) =
                    (self.buffers[other].1.clone(), self.buffers[own].1.clone());
            }
            17 => {
                let _pin = anyones.pin(tier);
                return self.read(any, 5);
            }
            18 if way < 100 => {
                let order = self.buffers.iter().map(|it| &it.0).filter(|_| random.bool());
                self.plan = Some(store.schedule(order)?).filter(|_| way < 70);
            }
            _ => self.buffers[own] = self.fresh(),
        }
        Ok(())
    }

    fn run(&mut self) {
        for _ in 0..STEPS {
            let seed = self.random.u64(..);
            retry(|| self.operate(seed));
        }
        (0..self.buffers.len()).for_each(|n| retry(|| self.read(n, 0)));
    }
}

/// Only an injected fault may fail a call, and some retry must work.
fn retry(mut call: impl FnMut() -> Result<()>) {
    for _ in 0..200 {
        match call() {
            Ok(()) => return,
            Err(Error::Io { source, .. }) if source.raw_os_error() == Some(libc::EIO) => {}
            Err(Error::Device(device_backend::Error::OutOfMemory { free: Some(0), .. })) => {}
            Err(error) => assert!(error.to_string().contains("injected"), "{error}"),
        }
    }
    panic!("no retry worked");
}

fn run(seed: u64) {
    println!("seed {seed}");
    let (io, is_set) = (IoFaults::new(), |bit: u32| seed >> bit & 1 == 1);
    let coding = [Coding::Always, Coding::Auto, Coding::Always, Coding::Auto, Coding::Never]
        [(seed % 5) as usize];
    let it = Fixture::build(3 * MIB, 3 * MIB, |builder, dir| {
        let builder = builder.stable_budget(6 << 20).io_faults(&io).ring_size(2 << 20);
        let builder = builder
            .spill_dir(dir.path().join("a"))
            .spill_dir_with_quota(dir.path().join("b"), 3 << 20);
        let builder = builder.coding(coding);
        builder.io_uring(!is_set(0)).device_direct(is_set(1)).direct_io(!is_set(2))
    });
    let is_on = coding != Coding::Never && !it.took(FallbackKind::Uncoded);
    let path = it.dir.path().join("lent");
    fs::write(&path, [vec![0; 7], pattern(LONGEST, 1)].concat()).unwrap();
    let shared = [
        it.store.lend_file(&path, Some(7..7 + LONGEST as u64)).unwrap().remove(0),
        it.store.lend_host(it.device.register(pattern(70_000, 1)).unwrap()).unwrap(),
        it.store.lend_device(it.pieces(&pattern(4097, 1), 4097).remove(0), &it.stream).unwrap(),
        it.holding(Tier::Device, &pattern(300_001, 1)),
    ];
    let worker = |number| {
        let (stream, scratch) =
            (it.device.stream().unwrap(), Arc::new(it.device.alloc(LONGEST).unwrap()));
        let random = Rng::with_seed(seed * THREADS + number);
        let mut worker =
            Worker { it: &it, stream, random, buffers: Vec::new(), scratch, plan: None };
        worker.buffers = (0..BUFFERS).map(|_| worker.fresh()).collect();
        worker
            .buffers
            .extend(shared.iter().map(|it| Modelled(it.clone(), vec![Content::Pattern(1)])));
        worker
    };
    let workers: Vec<_> = (0..THREADS).map(worker).collect();

    for (n, call) in
        (0..).zip([Call::Copy, Call::Map, Call::Record, Call::WaitEvent, Call::DirectIo])
    {
        // Without kernels, one call makes hundreds of copies.
        let one_in = if call == Call::Copy && !it.device.has_kernels() { 400 } else { 20 };
        it.faults.fail_randomly(call, one_in, seed * 8 + n);
    }
    for (n, kind) in (5..).zip([Io::Read, Io::Write]) {
        io.fail_randomly(kind, 20, seed * 8 + n);
        io.shorten_randomly(kind, 5, seed * 8 + n);
    }
    thread::scope(|scope| {
        workers.into_iter().for_each(|mut worker| drop(scope.spawn(move || worker.run())))
    });
    assert!(it.faults.injected() > 20 && io.injected() > 20);

    drop(shared);
    eventually("every budget is back at zero", || it.used() == [0; 3]);
    let stats = it.store.stats();
    assert!(stats.reserved() <= 4 << 20);
    let has_only_the_budget = || it.faults.device_bytes() as u64 == stats.reserved();
    eventually("the driver has the pages back", has_only_the_budget);
    assert!(stats.peak(Tier::Device) <= 9 << 20 && stats.peak(Tier::Host) <= 3 << 20);
    assert_eq!(TIERS.map(|tier| stats.plain(tier)), [0; 3]);
    let has_coded = |(from, to)| stats.moved_stored(from, to) < stats.moved(from, to);
    assert_eq!(TIERS.iter().flat_map(|&from| TIERS.map(|to| (from, to))).any(has_coded), is_on);
}

#[test]
fn every_call_gives_the_right_bytes_or_an_error_and_a_retry_works() {
    let chosen = env::var("MEMLANE_TEST_SEEDS").unwrap_or("0..5".into());
    let (first, end) = chosen.split_once("..").expect("a range of seeds");
    (first.parse().unwrap()..end.parse().unwrap()).for_each(run);
}
