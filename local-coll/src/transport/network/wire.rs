//! One communicator, with a stream of its own and the memory that host data passes through.

use std::{
    mem,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use device_backend::{Address, CommunicatorId, DevicePtr, Operation, PinnedMemory, drop_later};

use super::{Deadline, NetworkGroup, group::Comm};
use crate::{DeviceError, DeviceMemory, Error, Result, Stream};

const TICK: Duration = Duration::from_millis(20);

/// Enough for every header and step of a small group.
const LEAST_STAGING: usize = 64 << 10;

/// How long a drop waits for the communicator to close. That sends what the library still holds, and
/// keeps the process from exiting under its threads. But it waits for every kernel on the device.
const CLOSE_FOR: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Wire {
    network: Arc<NetworkGroup>,
    /// `None` only while it is dropped.
    held: Option<WireResources>,
}

#[derive(Debug)]
struct WireResources {
    comm: Arc<Comm>,
    stream: Stream,
    /// The host's and the device's staging have the same layout, and bytes are copied between equal
    /// offsets.
    host: PinnedMemory,
    device: DeviceMemory,
}

impl Wire {
    /// Starts to join the communicator of `ranks`, which the first [`run`](Self::run) waits for. While
    /// `is_abandoned` is set, a broken connection goes unnoticed.
    pub(crate) fn open(
        network: &Arc<NetworkGroup>,
        id: &CommunicatorId,
        ranks: &[usize],
        is_abandoned: Arc<AtomicBool>,
        deadline: Deadline,
    ) -> Result<Self> {
        let device = &network.device;
        let (stream, host) = (device.stream()?, device.pinned(LEAST_STAGING)?);
        let staging = device.alloc(LEAST_STAGING)?;
        let rank = ranks.iter().take_while(|&&rank| rank != network.rank).count();
        let communicator = device.communicator(id, rank, ranks.len(), deadline.left())?;
        let peers = ranks.iter().copied().filter(|&rank| rank != network.rank).collect();
        let comm = Arc::new(Comm { communicator, peers, is_busy: false.into(), is_abandoned });
        network.adopt(&comm);
        Ok(Self {
            network: network.clone(),
            held: Some(WireResources { comm, stream, host, device: staging }),
        })
    }

    fn held(&self) -> &WireResources {
        self.held.as_ref().expect("it isn't dropped")
    }

    fn held_mut(&mut self) -> &mut WireResources {
        self.held.as_mut().expect("it isn't dropped")
    }

    /// Makes the staging at least that long. What it held is lost.
    pub(crate) fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.held().device.len() {
            let (len, device) = (len.next_power_of_two(), self.network.device.clone());
            let held = self.held_mut();
            held.stream.synchronize()?;
            drop_later(mem::replace(&mut held.host, device.pinned(len)?));
            drop_later(mem::replace(&mut held.device, device.alloc(len)?));
        }
        Ok(())
    }

    /// The host's side of the staging. What is being uploaded must be left alone until a `run`.
    pub(crate) fn host(&mut self) -> &mut [u8] {
        &mut self.held_mut().host
    }

    /// The address of that range of the device's side.
    pub(crate) fn staged(&self, range: &Range<usize>) -> DevicePtr {
        let WireResources { device, host, .. } = self.held();
        assert!(range.start <= range.end && range.end <= device.len().min(host.len()));
        device.ptr().add(range.start)
    }

    /// Queues the copy of a range to the device's side.
    pub(crate) fn upload(&mut self, range: Range<usize>) -> Result<DevicePtr> {
        let (to, from) = (self.staged(&range), self.host()[range.clone()].as_mut_ptr());
        // SAFETY: both are staging, which is freed only once the stream has ended.
        unsafe { self.copy(to, Address::Host(from), range.len()) }.map(|()| to)
    }

    /// Fetches a range from the device's side.
    pub(crate) fn download(&mut self, range: Range<usize>) -> Result<&[u8]> {
        let (from, to) = (self.staged(&range), self.host()[range.clone()].as_mut_ptr());
        let WireResources { stream, host, .. } = self.held();
        // SAFETY: as in `upload`.
        unsafe { stream.copy_raw(Address::Host(to), Address::Device(from), range.len()) }?;
        stream.synchronize()?;
        Ok(&host[range])
    }

    /// Queues a copy, unless the bytes are in place.
    ///
    /// # Safety
    ///
    /// As for [`Stream::copy_raw`], until the next [`drain`](Self::drain) or [`run`](Self::run).
    pub(crate) unsafe fn copy(&self, to: DevicePtr, from: Address, len: usize) -> Result<()> {
        if Address::Device(to) != from {
            // SAFETY: the caller's promise.
            unsafe { self.held().stream.copy_raw(Address::Device(to), from, len) }?;
        }
        Ok(())
    }

    pub(crate) fn drain(&self) -> Result<()> {
        Ok(self.held().stream.synchronize()?)
    }

    /// Runs operations together, and returns when nothing is left on the stream.
    ///
    /// [`DeviceError::Unsupported`] has changed nothing. Any other error has ended the network group.
    ///
    /// # Safety
    ///
    /// As for [`launch_raw`](device_backend::Communicator::launch_raw), until this returns.
    pub(crate) unsafe fn run(&self, operations: &[Operation], deadline: Deadline) -> Result<()> {
        let (WireResources { comm, stream, .. }, network) = (self.held(), &self.network);
        let (_watch, late) = (network.watch(), || deadline.missed(comm.peers.clone()));
        let explain = |error| match error {
            DeviceError::Unsupported { .. } => Error::Device(error),
            DeviceError::Timeout { .. } => network.fail(late()),
            _ => network.lose(comm, error),
        };
        comm.is_busy.store(true, SeqCst);
        let go_on = || {
            let reason = network.check().and_then(|()| deadline.check(|| comm.peers.clone()));
            // This communicator may have been created after the failure, which then didn't abort it.
            reason.map_err(|error| network.fail(error)).inspect_err(|_| comm.communicator.abort())
        };
        let ran = go_on().and_then(|()| {
            // SAFETY: the caller's promise.
            let launched =
                unsafe { comm.communicator.launch_raw(stream, operations, deadline.left()) };
            let work = launched.map_err(explain)?;
            while !work.wait_timeout(deadline.left().min(TICK)) {
                go_on()?;
            }
            work.wait().map_err(explain)
        });
        comm.is_busy.store(false, SeqCst);
        ran.inspect_err(|_| _ = self.drain())
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let held = self.held.take();
        // A forked child may not call the driver.
        if self.network.is_inherited() {
            return mem::forget(held);
        }
        let _ = held.as_ref().map(|held| held.stream.synchronize());
        let (closing, closed) = mpsc::channel::<()>();
        drop_later((held, closing));
        let _ = closed.recv_timeout(CLOSE_FOR);
    }
}
