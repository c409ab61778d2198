//! What channels need of a device: a stream to copy on, pinned rings, and memory to export.
//!
//! Making any of the last two takes the driver lock, which another thread may hold for as long as a
//! kernel runs. So each is made on a thread of its own, and meanwhile other keys move and
//! deadlines hold.

use std::{
    collections::{HashMap, hash_map::Entry},
    ptr::{self, NonNull},
    sync::{Arc, Mutex, OnceLock},
    thread,
};

use device_backend::{Address, Exported, Imported, Registration, drop_later, freeing_later};
use pool_alloc::Ranges;

use super::{
    lock,
    rings::{RingId, Rings},
};
use crate::{
    Device, DeviceError, FallbackKind, Result, Stream,
    error::failed,
    transport::{
        device::{
            ipc,
            packed_handle::PackedHandle,
            probe::{self, Means},
        },
        shm::heap::Mapping,
    },
};

/// The most that one copy moves. Processes take turns on a GPU, and each turn costs as much as
/// copying hundreds of megabytes.
pub(super) const IPC_CHUNK: usize = 64 << 20;
/// The exported memory has a test pattern after that many bytes.
const STAGING_LEN: usize = 2 * IPC_CHUNK;

#[derive(Debug)]
pub(super) struct Background<T: Send + Sync + 'static>(Arc<OnceLock<Result<T>>>);

impl<T: Send + Sync + 'static> Background<T> {
    fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let result = Arc::<OnceLock<_>>::default();
        let shared = result.clone();
        let thread = thread::Builder::new().name("memlane-set-up".into());
        if let Err(error) = thread.spawn(move || _ = shared.set(work())) {
            let _ = result.set(Err(failed("start a thread")(error)));
        }
        Self(result)
    }

    /// `None` until it has ended.
    pub(super) fn result(&self) -> Option<Result<&T>> {
        self.0.get().map(|result| result.as_ref().map_err(Clone::clone))
    }
}

impl<T: Send + Sync + 'static> Drop for Background<T> {
    fn drop(&mut self) {
        drop_later(std::mem::take(&mut self.0));
    }
}

#[derive(Debug)]
pub(super) struct Devices {
    copiers: Mutex<Vec<Arc<Copier>>>,
    may_use_ipc: bool,
}

impl Devices {
    pub(super) fn new(may_use_ipc: bool) -> Self {
        Self { copiers: Mutex::default(), may_use_ipc }
    }

    /// An import keeps its exporter's memory alive, so those of ranks that have gone must go too.
    pub(super) fn drop_imports(&self, rings: &Rings) {
        for copier in &*lock(&self.copiers) {
            lock(&copier.imports).retain(|&(rank, _), _| !rings.member.control.has_gone(rank));
        }
    }

    pub(super) fn copier(&self, device: &Device) -> Result<Arc<Copier>> {
        let mut all = lock(&self.copiers);
        if let Some(copier) = all.iter().find(|copier| copier.stream.device() == device) {
            return Ok(copier.clone());
        }
        let (staging, imports, pins) = Default::default();
        let (stream, may_use_ipc) = (device.stream()?, self.may_use_ipc);
        let copier = Arc::new(Copier { stream, may_use_ipc, staging, imports, pins });
        all.push(copier.clone());
        Ok(copier)
    }
}

/// A rank, and the handle of its memory.
type Export = (usize, PackedHandle);

/// The stream and the pinned rings of one device.
#[derive(Debug)]
pub(super) struct Copier {
    /// A copy is queued only when it can run, so nothing here waits long.
    pub(super) stream: Stream,
    may_use_ipc: bool,
    staging: OnceLock<Background<IpcStaging>>,
    imports: Mutex<HashMap<Export, Arc<Background<Imported>>>>,
    /// They are kept for the next key that gets the ring, as unpinning waits for every kernel.
    pins: Mutex<HashMap<RingId, Background<Pin>>>,
}

/// All keys share it. Only a message whose receiver is waiting gets a part, and one that
/// gets none goes on through its ring, so no key can hold up another.
#[derive(Debug)]
pub(super) struct IpcStaging {
    pub(super) memory: Exported,
    pub(super) handle: PackedHandle,
    pub(super) ranges: Mutex<Ranges>,
}

impl Copier {
    pub(super) fn staging(&self) -> Option<Result<&IpcStaging>> {
        let start = || {
            let (stream, may_use_ipc) = (self.stream.clone(), self.may_use_ipc);
            let ranges = Mutex::new(Ranges::new(0..STAGING_LEN as u64));
            Background::start(move || {
                ipc::require(may_use_ipc)?;
                let memory = stream.device().alloc_exported(STAGING_LEN + probe::LEN)?;
                // SAFETY: the range lies in the new memory.
                unsafe { probe::write(&stream, memory.ptr().add(STAGING_LEN)) }?;
                let handle = PackedHandle::new(&memory.handle().to_bytes())?;
                Ok(IpcStaging { memory, handle, ranges })
            })
        };
        self.staging.get_or_init(start).result()
    }

    pub(super) fn import(&self, rank: usize, handle: PackedHandle) -> Arc<Background<Imported>> {
        let start = || {
            let (stream, handle) = (self.stream.clone(), handle.clone());
            let allowed = ipc::require(self.may_use_ipc);
            // A free would wait for every kernel, and the message with it.
            let import = move || freeing_later(|| import_and_check(&stream, &handle));
            Arc::new(Background::start(move || Ok(allowed.and_then(|()| import())?)))
        };
        lock(&self.imports).entry((rank, handle.clone())).or_insert_with(start).clone()
    }

    /// The pinned address of a byte in a ring, once there is one.
    pub(super) fn pinned(
        &self,
        rings: &Rings,
        ring_id: RingId,
        offset: usize,
    ) -> Result<Option<Address>> {
        let mut pins = lock(&self.pins);
        let pinning = match pins.entry(ring_id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => {
                let (mapping, device) = (rings.map_again(ring_id)?, self.stream.device().clone());
                room.insert(Background::start(move || Pin::new(&device, mapping)))
            }
        };
        let start = pinning.result().transpose().map(|pin| pin.map(|pin| pin.start));
        // The next transfer tries again.
        let start = start.inspect_err(|_| _ = pins.remove(&ring_id))?;
        Ok(start.map(|start| Address::Host(ptr::with_exposed_provenance_mut(start + offset))))
    }
}

/// Imports a sender's staging memory, if a copy, which is how messages are read, finds its pattern.
fn import_and_check(stream: &Stream, handle: &PackedHandle) -> Result<Imported, DeviceError> {
    let memory = stream.device().import(&handle.unpack()?)?;
    let (len, expected) = (memory.len(), STAGING_LEN + probe::LEN);
    if len != expected {
        let reason = format!("the sender stages {len} bytes, not {expected}");
        return Err(DeviceError::Unsupported { ability: "IPC", reason });
    }
    let scratch = stream.device().alloc(probe::LEN)?;
    // SAFETY: both have that length, and the scratch memory is new.
    unsafe {
        probe::check(stream, memory.ptr().add(STAGING_LEN), scratch.ptr(), Means::CopyEngine)
    }?;
    Ok(memory)
}

#[derive(Debug)]
struct Pin {
    start: usize,
    /// The lock is never taken. It makes the value `Sync`.
    _registration: Mutex<Registration>,
}

impl Pin {
    fn new(device: &Device, mapping: Mapping) -> Result<Self> {
        let bytes = mapping.addresses();
        let start = NonNull::new(ptr::with_exposed_provenance_mut(bytes.start));
        let range =
            NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), bytes.len());
        // SAFETY: the range is the mapping, which the registration owns.
        let registration = unsafe { device.register_raw(range, mapping) }?;
        Ok(Self { start: bytes.start, _registration: Mutex::new(registration) })
    }
}

/// Logs, once, that large messages go through host memory.
#[cold]
pub(super) fn note_no_ipc(rings: &Rings, error: &crate::Error) {
    rings.member.counters.fallbacks.note(FallbackKind::MessagesThroughHost, error.to_string());
}
