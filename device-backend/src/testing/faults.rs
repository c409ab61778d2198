//! A backend that wraps another and makes it slow or unreliable.

use std::{
    collections::HashMap,
    ptr::NonNull,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{
    Address, Device, DevicePtr, Error, MemoryInfo, RawStream, Result,
    backend::{Backend, HostFn, RawEvent},
    sync::lock,
};

/// A kind of driver call that can be made to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Allocating device memory. It fails as out of memory.
    Alloc,
    /// Pinning host memory.
    Register,
    /// Making a stream.
    CreateStream,
    /// Making or recording an event.
    Record,
    /// Making a stream wait for an event.
    WaitEvent,
    /// Queueing a copy or a fill.
    Copy,
}

/// The controls of a wrapped device.
///
/// ```
/// use device_backend::{Device, testing::{Call, Faults}};
///
/// let (device, faults) = Faults::wrap(&Device::host());
/// faults.fail_nth(Call::Alloc, 0);
/// assert!(device.alloc(64).is_err());
/// assert!(device.alloc(64).is_ok());
/// ```
#[derive(Debug, Clone)]
pub struct Faults(Arc<Mutex<Plan>>);

#[derive(Debug, Default)]
struct Plan {
    rules: HashMap<Call, Rule>,
    calls: HashMap<Call, u64>,
    delay: Duration,
    lost: bool,
    injected: u64,
    device_bytes: usize,
}

#[derive(Debug)]
enum Rule {
    At(u64),
    Random { one_in: u64, seed: u64 },
}

impl Faults {
    /// A device that does what `device` does, until told otherwise. Memory and streams of the two
    /// don't mix.
    pub fn wrap(device: &Device) -> (Device, Self) {
        let faults = Self(Arc::default());
        (Device::from_backend(Faulty { inner: device.clone(), faults: faults.clone() }), faults)
    }

    /// Fails one call of this kind, after letting `n` more through.
    pub fn fail_nth(&self, call: Call, n: u64) {
        let at = self.calls(call) + n;
        lock(&self.0).rules.insert(call, Rule::At(at));
    }

    /// Fails about one in `one_in` calls of this kind.
    pub fn fail_randomly(&self, call: Call, one_in: u64, seed: u64) {
        lock(&self.0).rules.insert(call, Rule::Random { one_in, seed: super::mix(seed) });
    }

    /// Holds the stream for `delay` before each copy.
    pub fn delay_copies(&self, delay: Duration) {
        lock(&self.0).delay = delay;
    }

    /// Acts as after a crashed kernel, for good: new work is refused, and every wait fails.
    pub fn lose_device(&self) {
        lock(&self.0).lost = true;
    }

    /// Ends all delays and planned failures.
    pub fn clear(&self) {
        let mut plan = lock(&self.0);
        plan.rules.clear();
        plan.delay = Duration::ZERO;
    }

    /// How many calls of this kind have been made, failed ones included.
    pub fn calls(&self, call: Call) -> u64 {
        lock(&self.0).calls.get(&call).copied().unwrap_or(0)
    }

    /// How many planned failures have happened.
    pub fn injected(&self) -> u64 {
        lock(&self.0).injected
    }

    /// The device memory that is allocated through the wrapper now.
    pub fn device_bytes(&self) -> usize {
        lock(&self.0).device_bytes
    }

    fn alive(&self) -> Result<()> {
        if lock(&self.0).lost { Err(injected("the device was lost")) } else { Ok(()) }
    }

    fn attempt(&self, call: Call) -> Result<()> {
        self.alive()?;
        let mut plan = lock(&self.0);
        let index = *plan.calls.entry(call).and_modify(|n| *n += 1).or_insert(1) - 1;
        let fails = plan.rules.get(&call).is_some_and(|rule| match *rule {
            Rule::At(at) => at == index,
            Rule::Random { one_in, seed } => {
                super::mix(seed.wrapping_add(index)).is_multiple_of(one_in)
            }
        });
        plan.injected += u64::from(fails);
        if fails { Err(injected(&format!("a planned failure of {call:?}"))) } else { Ok(()) }
    }
}

fn injected(message: &str) -> Error {
    Error::Driver { call: "an injected fault", code: -1, message: message.into() }
}

struct Faulty {
    inner: Device,
    faults: Faults,
}

impl Faulty {
    fn inner(&self) -> &dyn Backend {
        self.inner.backend()
    }

    fn attempt_alloc(&self, len: usize) -> Result<()> {
        let out_of_memory = Error::OutOfMemory { kind: "device", asked: len as u64, free: 0 };
        self.faults.attempt(Call::Alloc).map_err(|_| out_of_memory)
    }

    /// # Safety
    ///
    /// The stream must be alive.
    unsafe fn before_copy(&self, stream: RawStream) -> Result<()> {
        self.faults.attempt(Call::Copy)?;
        let delay = lock(&self.faults.0).delay;
        if delay.is_zero() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner().call(stream, Box::new(move || std::thread::sleep(delay))) }
    }
}

// SAFETY: a call fails before it reaches the inner backend, or is passed on unchanged. Waits fail
// only after the inner wait has returned.
#[expect(clippy::undocumented_unsafe_blocks, reason = "each passes on its caller's promise")]
unsafe impl Backend for Faulty {
    fn name(&self) -> &'static str {
        self.inner().name()
    }

    fn description(&self) -> String {
        format!("{}, with injected faults", self.inner().description())
    }

    fn is_host(&self) -> bool {
        self.inner().is_host()
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        self.inner().memory_info()
    }

    fn alloc(&self, len: usize) -> Result<DevicePtr> {
        self.attempt_alloc(len)?;
        self.inner().alloc(len).inspect(|_| lock(&self.faults.0).device_bytes += len)
    }

    unsafe fn free(&self, ptr: DevicePtr, len: usize) -> Result<()> {
        unsafe { self.inner().free(ptr, len) }.map(|()| lock(&self.faults.0).device_bytes -= len)
    }

    unsafe fn register(&self, host: NonNull<u8>, len: usize) -> Result<DevicePtr> {
        self.faults.attempt(Call::Register)?;
        unsafe { self.inner().register(host, len) }
    }

    unsafe fn unregister(&self, host: NonNull<u8>) -> Result<()> {
        unsafe { self.inner().unregister(host) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.faults.attempt(Call::CreateStream)?;
        self.inner().create_stream()
    }

    unsafe fn accept_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().accept_stream(stream) }
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().destroy_stream(stream) }
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<()> {
        unsafe { self.inner().sync_stream(stream) }.and_then(|()| self.faults.alive())
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.faults.attempt(Call::Record)?;
        self.inner().create_event()
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        unsafe { self.inner().destroy_event(event) }
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.faults.attempt(Call::Record)?;
        unsafe { self.inner().record_event(event, stream) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        self.faults.attempt(Call::WaitEvent)?;
        unsafe { self.inner().wait_event(stream, event) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        self.faults.alive()?;
        unsafe { self.inner().query_event(event) }
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<()> {
        unsafe { self.inner().sync_event(event) }.and_then(|()| self.faults.alive())
    }

    unsafe fn copy(&self, stream: RawStream, dst: Address, src: Address, len: usize) -> Result<()> {
        unsafe { self.before_copy(stream).and_then(|()| self.inner().copy(stream, dst, src, len)) }
    }

    unsafe fn fill(&self, stream: RawStream, dst: DevicePtr, byte: u8, len: usize) -> Result<()> {
        unsafe { self.before_copy(stream).and_then(|()| self.inner().fill(stream, dst, byte, len)) }
    }

    unsafe fn call(&self, stream: RawStream, function: HostFn) -> Result<()> {
        self.faults.alive()?;
        unsafe { self.inner().call(stream, function) }
    }
}
