//! The controls that make a wrapped device slow, small or unreliable.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::faulty::Faulty;
use crate::{
    Device, Error, MemoryInfo, Result,
    backend::{CodecKernels, Collectives, RowKernels},
    sync::lock,
};

/// A kind of driver call that can be made to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Allocating device memory, exported or not. It fails as out of memory.
    Alloc,
    /// Pinning host memory.
    Register,
    /// Making a stream.
    CreateStream,
    /// Making or recording an event.
    Record,
    /// Making a stream wait for an event.
    WaitEvent,
    /// Queueing a copy, a fill, a reduction, a coder's work, a graph, or a kernel's spans, of which
    /// the first half is queued even so.
    Copy,
    /// Mapping a piece of a reservation. It fails as out of memory.
    Map,
    /// Reading or writing a direct file.
    DirectIo,
    /// Importing exported memory.
    Import,
}

/// An optional ability that can be hidden.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ability {
    /// Reservations.
    VirtualMemory,
    /// The kernels that copy spans, reduce and code.
    Kernels,
    /// Direct files.
    DirectIo,
    /// Exporting and importing memory.
    Ipc,
    /// Capturing graphs.
    Graphs,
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
    limit: Option<usize>,
    hidden: Vec<Ability>,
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
        Self::wrap_parts(device, None, None, None)
    }

    /// As [`wrap`](Self::wrap), with a collective library of the test's own.
    pub fn wrap_with_collectives(
        device: &Device,
        library: impl Collectives + 'static,
    ) -> (Device, Self) {
        Self::wrap_parts(device, Some(Box::new(library)), None, None)
    }

    /// As [`wrap`](Self::wrap), with the lossless code's kernels replaced by the test's own.
    #[cfg(test)]
    pub(crate) fn wrap_with_codec(
        device: &Device,
        kernels: impl CodecKernels + 'static,
    ) -> (Device, Self) {
        Self::wrap_parts(device, None, Some(Box::new(kernels)), None)
    }

    /// As [`wrap`](Self::wrap), with a row cache's kernels replaced by the test's own.
    #[cfg(test)]
    pub(crate) fn wrap_with_rows(
        device: &Device,
        kernels: impl RowKernels + 'static,
    ) -> (Device, Self) {
        Self::wrap_parts(device, None, None, Some(Box::new(kernels)))
    }

    fn wrap_parts(
        device: &Device,
        collectives: Option<Box<dyn Collectives>>,
        codec: Option<Box<dyn CodecKernels>>,
        rows: Option<Box<dyn RowKernels>>,
    ) -> (Device, Self) {
        let faults = Self(Arc::default());
        let faulty =
            Faulty { inner: device.clone(), faults: faults.clone(), collectives, codec, rows };
        (Device::on_node(Box::new(faulty), device.node().cloned()), faults)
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

    /// Refuses whatever would take [`device_bytes`](Self::device_bytes) past `bytes`, as out of
    /// memory. The device reports no more than that as its memory.
    pub fn limit_memory(&self, bytes: usize) {
        lock(&self.0).limit = Some(bytes);
    }

    /// Makes an ability absent, for good. Call it before the device is used.
    pub fn hide(&self, ability: Ability) {
        lock(&self.0).hidden.push(ability);
    }

    /// Acts as after a crashed kernel, for good: new work is refused, and every wait fails.
    pub fn lose_device(&self) {
        lock(&self.0).lost = true;
    }

    /// Ends all delays, planned failures and the limit on memory.
    pub fn clear(&self) {
        let mut plan = lock(&self.0);
        plan.rules.clear();
        plan.limit = None;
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

    /// The device memory that is allocated or mapped through the wrapper now.
    pub fn device_bytes(&self) -> usize {
        lock(&self.0).device_bytes
    }

    pub(super) fn shows(&self, ability: Ability) -> bool {
        !lock(&self.0).hidden.contains(&ability)
    }

    pub(super) fn delay(&self) -> Duration {
        lock(&self.0).delay
    }

    pub(super) fn limited(&self, info: MemoryInfo) -> MemoryInfo {
        let plan = lock(&self.0);
        let limit = plan.limit.unwrap_or(usize::MAX);
        let free = limit.saturating_sub(plan.device_bytes);
        MemoryInfo::new(info.free.min(free as u64), info.total.min(limit as u64))
    }

    /// Counts `len` bytes as taken, unless the plan, the limit or `take` refuses.
    pub(super) fn charge<T>(
        &self,
        call: Call,
        len: usize,
        take: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let out_of_memory = |free: usize| Error::OutOfMemory {
            kind: "device",
            asked: len as u64,
            free: Some(free as u64),
        };
        self.attempt(call).map_err(|_| out_of_memory(0))?;
        {
            let mut plan = lock(&self.0);
            let free = plan.limit.unwrap_or(usize::MAX).saturating_sub(plan.device_bytes);
            if len > free {
                return Err(out_of_memory(free));
            }
            plan.device_bytes += len;
        }
        take().inspect_err(|_| self.refund(len))
    }

    pub(super) fn refund(&self, len: usize) {
        lock(&self.0).device_bytes -= len;
    }

    pub(super) fn alive(&self) -> Result<()> {
        if lock(&self.0).lost { Err(injected("the device was lost")) } else { Ok(()) }
    }

    pub(super) fn attempt(&self, call: Call) -> Result<()> {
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
