//! Two ranks of real NCCL on one GPU. Each claims a host of its own, so they talk over loopback.

use std::{
    env,
    io::{self, Read, Write},
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use device_backend::{
    Communicator, DType, Device, DeviceMemory, Error, Op,
    Operation::{self, *},
    Pending, Result, Stream, driver_lock,
    testing::{ApplicationLock, Faults, in_own_process, pattern, rerun_current_test, skip},
};

use crate::communicator::{await_join, eventually};

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(500);
const LOOPBACK: [(&str, &str); 3] =
    [("NCCL_HOSTID", "first"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
const SECOND_RANK: &str = "MEMLANE_TEST_SECOND_RANK";

/// The GPU, in a process that is set up for NCCL. `None` where the test has nothing more to do.
fn gpu() -> Option<Device> {
    if !in_own_process(|it| _ = it.envs(LOOPBACK)) {
        return None;
    }
    // SAFETY: no precondition. The signal turns a deadlock into a failure.
    unsafe { libc::alarm(90) };
    match Device::auto().and_then(|device| device.communicator_id().map(|_| device)) {
        Ok(device) => return Some(device),
        Err(error @ (Error::Unavailable { .. } | Error::Unsupported { .. })) => skip(error),
        Err(error) => panic!("{error}"),
    }
    None
}

struct Rank {
    rank: usize,
    communicator: Communicator,
    stream: Stream,
    faults: Faults,
    /// The second rank, in the first.
    child: Option<Child>,
}

/// Runs `body` in two processes, of which the first starts the second.
fn on_two_ranks(body: impl FnOnce(&mut Rank) -> Result<()>) -> Result<()> {
    let Some(device) = gpu() else { return Ok(()) };
    let (device, faults) = Faults::wrap(&device);
    let mut child = None;
    let id = if env::var_os(SECOND_RANK).is_some() {
        let mut bytes = [0; 128];
        io::stdin().read_exact(&mut bytes).unwrap();
        device_backend::CommunicatorId::from_bytes(&bytes)?
    } else {
        let id = device.communicator_id()?;
        let mut command = rerun_current_test();
        command.env(SECOND_RANK, "1").env("NCCL_HOSTID", "second").stdin(Stdio::piped());
        child
            .insert(command.spawn().unwrap())
            .stdin
            .as_ref()
            .unwrap()
            .write_all(id.as_bytes())
            .unwrap();
        id
    };
    let rank = usize::from(child.is_none());
    let communicator = device.communicator(&id, rank, 2, LONG)?;
    await_join(&device, &communicator)?;
    let mut rank = Rank { rank, communicator, stream: device.stream()?, faults, child };
    body(&mut rank)?;
    let child = rank.child.take();
    drop(rank);
    assert!(child.is_none_or(|mut child| child.wait().unwrap().success()));
    Ok(())
}

impl Rank {
    fn put(&self, bytes: &[u8]) -> Result<DeviceMemory> {
        let device = self.stream.device();
        let mut host = device.pinned(bytes.len())?;
        host.copy_from_slice(bytes);
        Ok(self.stream.upload(host, device.alloc(bytes.len())?).wait()?.1)
    }

    fn get(&self, memory: DeviceMemory) -> Result<Vec<u8>> {
        let host = self.stream.device().pinned(memory.len())?;
        Ok(self.stream.download(memory, host).wait()?.1.to_vec())
    }

    fn launch(&self, operations: &[Operation], timeout: Duration) -> Result<Pending<()>> {
        // SAFETY: every test keeps its memory until the work has ended, and its ranks match.
        unsafe { self.communicator.launch_raw(&self.stream, operations, timeout) }
    }

    /// Sends both ways at once. Afterwards a launch of that length no longer waits to connect.
    fn exchange(&self, len: usize) -> Result<()> {
        let peer = 1 - self.rank;
        let (src, dst) = (self.put(&pattern(len, self.rank as u64))?, self.put(&vec![0; len])?);
        let both = [Recv { dst: dst.ptr(), len, peer }, Send { src: src.ptr(), len, peer }];
        self.launch(&both, LONG)?.wait()?;
        assert!(self.get(dst)? == pattern(len, peer as u64));
        Ok(())
    }

    /// The second rank waits here until the first has come too.
    fn release_second(&mut self) {
        match &mut self.child {
            Some(child) => child.stdin.as_ref().unwrap().write_all(&[0]).unwrap(),
            None => io::stdin().read_exact(&mut [0]).unwrap(),
        }
    }
}

fn encode(dtype: DType, values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let one = |value: u8| match dtype {
        DType::F16 => half::f16::from(value).to_le_bytes().to_vec(),
        DType::BF16 => half::bf16::from(value).to_le_bytes().to_vec(),
        DType::F32 => f32::from(value).to_le_bytes().to_vec(),
        DType::F64 => f64::from(value).to_le_bytes().to_vec(),
        _ => u64::from(value).to_le_bytes()[..dtype.bits() / 8].to_vec(),
    };
    values.into_iter().flat_map(one).collect()
}

#[test]
fn every_operation_gives_its_result() -> Result<()> {
    use DType::*;
    on_two_ranks(|rank| {
        let me = rank.rank;
        rank.exchange(1)?;
        rank.exchange((16 << 20) + 3)?;
        let run = |input: &[u8], len, operation: &dyn Fn(_, _) -> Operation| {
            let (src, dst) = (rank.put(input)?, rank.put(&vec![0; len])?);
            rank.launch(&[operation(src.ptr(), dst.ptr())], LONG)?.wait()?;
            rank.get(dst)
        };

        // A refusal leaves the communicator as it was.
        for (dtype, op) in [(I16, Op::Sum), (U32, Op::BitOr), (I32, Op::Average)] {
            let refused = run(&[0; 4], 4, &|src, dst| AllReduce { src, dst, count: 1, dtype, op });
            assert!(matches!(refused, Err(Error::Unsupported { .. })));
        }
        let refused = run(&[0], 1, &|src, _| Send { src, len: 1, peer: 2 });
        assert!(matches!(refused, Err(Error::Invalid(_))));
        run(&[0], 1, &|src, _| Send { src, len: 0, peer: 1 - me })?;

        let mine = [[2, 9], [6, 5]][me];
        for dtype in [I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64] {
            let mut cases = vec![(Op::Sum, [8, 14]), (Op::Product, [12, 45])];
            cases.extend([(Op::Min, [2, 5]), (Op::Max, [6, 9])]);
            cases.extend(matches!(dtype, F16 | BF16 | F32 | F64).then_some((Op::Average, [4, 7])));
            for (op, expected) in cases {
                let all = |src, dst| AllReduce { src, dst, count: 2, dtype, op };
                let got = run(&encode(dtype, mine), dtype.bits() / 4, &all)?;
                assert_eq!(got, encode(dtype, expected), "{op} of {dtype}");
            }
        }

        let (dtype, op, input) = (F32, Op::Sum, encode(F32, mine));
        let got = run(&input, 8, &|src, dst| Reduce { src, dst, count: 2, dtype, op, root: 1 })?;
        assert_eq!(got, encode(F32, [[0, 0], [8, 14]][me]));
        let got = run(&input, 4, &|src, dst| ReduceScatter { src, dst, count: 1, dtype, op })?;
        assert_eq!(got, encode(F32, [[8, 14][me]]));
        assert_eq!(run(&mine, 4, &|src, dst| AllGather { src, dst, len: 2 })?, [2, 9, 6, 5]);
        assert_eq!(run(&mine, 2, &|src, dst| Broadcast { src, dst, len: 2, root: 1 })?, [6, 5]);
        Ok(())
    })
}

#[test]
fn a_peer_that_never_comes_times_out() -> Result<()> {
    let Some(device) = gpu() else { return Ok(()) };
    // The first communicator loads the kernels, which an abort has to wait for.
    await_join(&device, &device.communicator(&device.communicator_id()?, 0, 1, LONG)?)?;
    let start = Instant::now();
    let joined =
        await_join(&device, &device.communicator(&device.communicator_id()?, 0, 2, SHORT)?);
    assert!(matches!(joined, Err(Error::Timeout { .. })), "{joined:?}");
    assert!(start.elapsed() < 10 * SHORT, "{:?}", start.elapsed());
    Ok(())
}

#[test]
fn a_peer_that_never_launches_times_out() -> Result<()> {
    on_two_ranks(|rank| {
        if rank.rank == 0 {
            let (dst, start) = (rank.put(&[0])?, Instant::now());
            let launched = rank.launch(&[Recv { dst: dst.ptr(), len: 1, peer: 1 }], SHORT);
            assert!(matches!(launched, Err(Error::Timeout { .. })), "{launched:?}");
            assert!(start.elapsed() < 20 * SHORT, "{:?}", start.elapsed());
            rank.stream.synchronize()?;
        }
        rank.release_second();
        Ok(())
    })
}

#[test]
fn an_abort_ends_another_threads_launch() -> Result<()> {
    on_two_ranks(|rank| {
        if rank.rank == 0 {
            let dst = rank.put(&[0])?;
            let recv = [Recv { dst: dst.ptr(), len: 1, peer: 1 }];
            thread::scope(|scope| {
                let launching = scope.spawn(|| rank.launch(&recv, Duration::MAX));
                thread::sleep(SHORT);
                // The launch waits for its peer without the lock.
                let _guard = driver_lock::lock();
                rank.communicator.abort();
                assert!(matches!(launching.join().unwrap(), Err(Error::Aborted)));
            });
            rank.stream.synchronize()?;
        }
        rank.release_second();
        Ok(())
    })
}

#[test]
fn an_abort_without_the_lock_ends_work_whose_peer_was_killed() -> Result<()> {
    on_two_ranks(|rank| {
        let len = 1 << 20;
        rank.exchange(len)?;
        let memory = rank.put(&vec![0; 2 * len])?;
        let Some(mut child) = rank.child.take() else {
            rank.launch(&[Send { src: memory.ptr(), len, peer: 0 }], LONG)?.wait()?;
            rank.release_second();
            unreachable!("this rank is killed");
        };
        // Only the first half is ever sent.
        let halves = [0, len].map(|at| Recv { dst: memory.ptr().add(at), len, peer: 1 });
        let pending = rank.launch(&halves, LONG)?;
        assert!(!pending.wait_timeout(SHORT));
        child.kill().and_then(|()| child.wait()).unwrap();
        drop(rank.stream.device().alloc(len)?);

        let guard = driver_lock::lock();
        thread::scope(|scope| _ = scope.spawn(|| rank.communicator.abort()));
        assert!(pending.wait().is_err() && rank.communicator.check().is_err());
        drop(guard);
        eventually(|| rank.faults.device_bytes() == 2 * len);
        assert_eq!(rank.get(rank.put(&[7])?)?, [7]);
        Ok(())
    })
}

/// The second rank sends only once the first has allocated and freed.
fn free_beside_a_receive(rank: &mut Rank) -> Result<()> {
    let len = 4096;
    rank.exchange(len)?;
    let memory = rank.put(&pattern(len, 7 * rank.rank as u64))?;
    if rank.rank == 1 {
        rank.release_second();
        return rank.launch(&[Send { src: memory.ptr(), len, peer: 0 }], LONG)?.wait();
    }
    let pending = rank.launch(&[Recv { dst: memory.ptr(), len, peer: 1 }], LONG)?;
    let device = rank.stream.device().clone();
    let churn = move || {
        (0..20).try_for_each(|_| device.alloc(4 << 20).and(device.pinned(1 << 20)).map(drop))
    };
    thread::spawn(churn).join().unwrap()?;
    assert!(!pending.is_done());
    assert_eq!(rank.faults.device_bytes(), len + (80 << 20));
    rank.release_second();
    pending.wait()?;
    eventually(|| rank.faults.device_bytes() == len);
    assert_eq!(rank.get(memory)?, pattern(len, 7));
    Ok(())
}

#[test]
fn a_thread_allocates_and_frees_beside_a_receive_with_our_lock() -> Result<()> {
    on_two_ranks(free_beside_a_receive)
}

#[test]
fn a_thread_allocates_and_frees_beside_a_receive_with_an_applications_lock() -> Result<()> {
    if in_own_process(|it| _ = it.envs(LOOPBACK)) {
        driver_lock::install(ApplicationLock::default())?;
        on_two_ranks(free_beside_a_receive)?;
    }
    Ok(())
}

#[test]
fn a_wrong_setting_is_named_and_nothing_else_is_tried() {
    if in_own_process(|it| {
        _ = it.envs(
            ["MEMLANE_NCCL_LIBRARY", "MEMLANE_RCCL_LIBRARY"]
                .map(|name| (name, "/absent/libnccl.so.2")),
        )
    }) {
        let device = Device::auto().unwrap();
        if device.is_host() {
            return skip("no GPU");
        }
        let error = device.communicator_id().unwrap_err();
        assert!(matches!(error, Error::Unsupported { .. }));
        assert!(error.to_string().contains("/absent/libnccl.so.2"), "{error}");
    }
}
