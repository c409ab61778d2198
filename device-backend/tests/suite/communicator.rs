//! Communicators on a stand-in library, whose work lasts for as long as a gate holds the stream.
//!
//! Work in flight puts off the frees of a whole process, so each test has its own.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use device_backend::{
    Communicator, CommunicatorId, DType, Device, DevicePtr, Error, Op, Operation, Pending,
    RawStream, Result,
    backend::{Collectives, RawCommunicator},
    driver_lock,
    testing::{ApplicationLock, Faults, Gate, in_own_process},
};

const LONG: Duration = Duration::from_secs(20);
const RECV: Operation = Operation::Recv { dst: DevicePtr::new(0), len: 1, peer: 1 };

#[derive(Default)]
struct State {
    gate: Mutex<Option<Gate>>,
    stalled: AtomicBool,
    broken: AtomicBool,
    destroyed: AtomicBool,
}

struct StandIn(Arc<State>);

// SAFETY: it touches no memory, and an abort opens the gate.
unsafe impl Collectives for StandIn {
    fn unique_id(&self) -> Result<CommunicatorId> {
        CommunicatorId::from_bytes(b"stand-in")
    }

    fn check_reduction(&self, _: DType, _: Op) -> Result<()> {
        Ok(())
    }

    fn create(&self, _: &CommunicatorId, _: usize, _: usize) -> Result<RawCommunicator> {
        Ok(RawCommunicator(1))
    }

    unsafe fn launch(&self, _: RawCommunicator, _: RawStream, _: &[Operation]) -> Result<()> {
        Ok(())
    }

    unsafe fn poll(&self, _: RawCommunicator) -> Result<bool> {
        if self.0.broken.load(SeqCst) {
            return Err(Error::Driver { call: "poll", code: 6, message: "broken".into() });
        }
        Ok(!self.0.stalled.load(SeqCst))
    }

    unsafe fn abort(&self, _: RawCommunicator) -> Result<()> {
        self.0.gate.lock().unwrap().take();
        Ok(())
    }

    unsafe fn destroy(&self, _: RawCommunicator) -> Result<()> {
        self.0.destroyed.store(true, SeqCst);
        Ok(())
    }
}

struct Rig {
    device: Device,
    faults: Faults,
    state: Arc<State>,
}

impl Rig {
    fn new() -> Self {
        let state = Arc::<State>::default();
        let library = StandIn(state.clone());
        let (device, faults) = Faults::wrap_with_collectives(&Device::host(), library);
        Self { device, faults, state }
    }

    fn join(&self) -> Result<Communicator> {
        let communicator = self.device.communicator(&self.device.communicator_id()?, 0, 2, LONG)?;
        await_join(&self.device, &communicator).map(|()| communicator)
    }

    fn launch(&self, on: &Communicator, timeout: Duration) -> Result<Pending<()>> {
        let stream = self.device.stream()?;
        *self.state.gate.lock().unwrap() = Some(Gate::hold(&stream)?);
        // SAFETY: the stand-in touches no memory.
        unsafe { on.launch_raw(&stream, &[RECV], timeout) }
    }
}

pub(crate) fn await_join(device: &Device, communicator: &Communicator) -> Result<()> {
    // SAFETY: there is no operation.
    unsafe { communicator.launch_raw(&device.stream()?, &[], LONG) }?.wait()
}

pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

fn frees_wait_for_work_in_flight() -> Result<()> {
    for aborts in [false, true] {
        let rig = Rig::new();
        let (communicator, idle) = (rig.join()?, rig.join()?);
        let pending = rig.launch(&communicator, LONG)?;

        let pinned: Arc<()> = Arc::default();
        let (mut bytes, owner) = (vec![0u8; 64], pinned.clone());
        // SAFETY: moving a vector leaves its bytes in place.
        let pin = unsafe { rig.device.register_raw(bytes.as_mut_slice().into(), (bytes, owner)) }?;
        drop((rig.device.alloc(64)?, rig.device.alloc_exported(64)?, pin, idle));
        let registered = rig.device.register(vec![0])?;
        let unpinning = thread::spawn(|| registered.into_inner());
        thread::sleep(Duration::from_millis(50));
        let left = || (rig.faults.device_bytes(), Arc::strong_count(&pinned) - 1);
        assert_eq!(left(), (128, 1));
        assert!(!rig.state.destroyed.load(SeqCst) && !unpinning.is_finished());

        // Neither end needs the lock.
        let guard = driver_lock::lock();
        if aborts {
            thread::scope(|scope| _ = scope.spawn(|| communicator.abort()));
        } else {
            rig.state.gate.lock().unwrap().take();
        }
        assert_eq!(pending.wait(), if aborts { Err(Error::Aborted) } else { Ok(()) });
        assert_eq!(left(), (128, 1));
        drop(guard);
        eventually(|| left() == (0, 0) && rig.state.destroyed.load(SeqCst));
        assert_eq!(unpinning.join().unwrap()?, [0]);
    }
    Ok(())
}

#[test]
fn frees_wait_for_work_in_flight_with_our_lock() -> Result<()> {
    if in_own_process(|_| {}) { frees_wait_for_work_in_flight() } else { Ok(()) }
}

#[test]
fn frees_wait_for_work_in_flight_with_an_applications_lock() -> Result<()> {
    if in_own_process(|_| {}) {
        driver_lock::install(ApplicationLock::default())?;
        frees_wait_for_work_in_flight()?;
    }
    Ok(())
}

#[test]
fn an_asynchronous_error_a_deadline_and_a_drop_each_abort() -> Result<()> {
    if in_own_process(|_| {}) {
        let rig = Rig::new();
        let communicator = rig.join()?;
        let pending = rig.launch(&communicator, LONG)?;
        rig.state.broken.store(true, SeqCst);
        assert!(matches!(communicator.check(), Err(Error::Driver { code: 6, .. })));
        assert_eq!(pending.wait(), communicator.check());

        let rig = Rig::new();
        let pending = rig.launch(&rig.join()?, LONG)?;
        assert_eq!(pending.wait(), Err(Error::Aborted));

        let communicator = rig.join()?;
        rig.state.stalled.store(true, SeqCst);
        let late = rig.launch(&communicator, Duration::from_millis(10));
        assert!(matches!(late, Err(Error::Timeout { .. })));
        drop(rig.device.alloc(64)?);
        eventually(|| rig.faults.device_bytes() == 0);
    }
    Ok(())
}

#[test]
fn a_join_ends_at_its_deadline_or_with_an_abort_or_a_drop() -> Result<()> {
    if in_own_process(|_| {}) {
        let rig = Rig::new();
        rig.state.stalled.store(true, SeqCst);
        let id = rig.device.communicator_id()?;
        let start = |timeout| rig.device.communicator(&id, 0, 2, timeout);
        let late = await_join(&rig.device, &start(Duration::from_millis(10))?);
        assert!(matches!(late, Err(Error::Timeout { .. })));

        let (aborted, dropped) = (start(Duration::MAX)?, start(Duration::MAX)?);
        aborted.abort();
        assert_eq!(await_join(&rig.device, &aborted), Err(Error::Aborted));
        drop((rig.device.alloc(64)?, dropped));
        eventually(|| rig.faults.device_bytes() == 0);
    }
    Ok(())
}

#[test]
fn the_host_has_no_collective_library() {
    assert!(matches!(Device::host().communicator_id(), Err(Error::Unsupported { .. })));
}
