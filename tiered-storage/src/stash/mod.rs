//! Bytes that live for one pass, such as the activations of a step of training.

mod order;

use std::{
    fmt,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use self::order::ReadOrder;
use crate::{
    Buffer, DeviceBuffer, DeviceBufferMut, DevicePtr, Error, Plan, Result, Store, Stream,
    device_backend::{Address, DeviceMemory, codec::BLOCK},
    lock,
    space::footprint,
};

/// A piece crosses the link at its full speed, and several fit the window.
const LONGEST_PIECE: u64 = 32 << 20;
const PIECES_IN_WINDOW: u64 = 4;
/// Reads are planned anew once one copy in so many is missing from the plan.
const MOST_FOR_AN_UNPLANNED: usize = 16;

/// Saves copies of device memory in one half of a pass, such as the forward one, and reads them
/// back in the other.
///
/// A copy leaves the device at once, in pieces, and is coded where that pays. The first read after
/// a push starts prefetching. If the previous pass had as many copies, they are prefetched in the
/// order in which that pass read them, and otherwise from the newest to the oldest. Another order
/// costs only speed. Clones name the same stash.
///
/// ```
/// # use tiered_storage::{Device, Store};
/// # let device = Device::host();
/// # let stream = device.stream()?;
/// let store = Store::builder(&device).device_budget(1 << 20).host_budget(64 << 20).build()?;
/// let (stash, mut activation) = (store.stash(), device.alloc(4 << 20)?);
/// let mut saved = Vec::new();
/// for layer in 0..8 {
///     stream.write(&mut activation, &vec![layer; 4 << 20])?;
///     saved.push(stash.push(&activation, &stream)?);
/// }
/// while let Some(last) = saved.pop() {
///     last.read(&mut activation, &stream)?;
///     # let mut bytes = vec![0; 4 << 20];
///     # stream.read(&activation, &mut bytes)?;
///     # assert!(bytes.iter().all(|&it| usize::from(it) == saved.len()));
/// }
/// # Ok::<(), tiered_storage::Error>(())
/// ```
#[derive(Clone)]
pub struct Stash(Arc<Shared>);

struct Shared {
    store: Store,
    window: AtomicU64,
    pass: Mutex<Pass>,
}

#[derive(Default)]
struct Pass {
    /// In the order of their pushes.
    entries: Vec<Weak<Entry>>,
    order: ReadOrder,
    plan: Option<Plan>,
    /// How many entries have come since the plan was made.
    unplanned: usize,
}

struct Entry {
    pieces: Vec<Buffer>,
    /// Among the entries that the plan was made for.
    place: AtomicUsize,
}

/// One copy in a [`Stash`]. It may be read any number of times, and dropping it frees its memory.
pub struct Stashed {
    stash: Stash,
    entry: Arc<Entry>,
}

impl Store {
    /// A stash in this store, which shares its budgets.
    pub fn stash(&self) -> Stash {
        let window = self.runtime().lock_if_ours().map_or(0, |it| it.device_budget()).into();
        Stash(Arc::new(Shared { store: self.clone(), window, pass: Mutex::default() }))
    }
}

impl Stash {
    /// Sets how much of the device budget copies can pass through. At first that is all of it, so
    /// call this if the budget changes, or if [buffers stay](Store::keep). With too little, copies
    /// go straight to the host and back, uncoded, and calls wait for them.
    pub fn set_window(&self, bytes: u64) {
        self.0.window.store(bytes, Relaxed);
    }

    /// Saves a copy of `source` after the work that is queued on `stream`, and waits for the
    /// stream.
    ///
    /// # Errors
    ///
    /// As for [a lease](Buffer#leases). The stash then holds nothing of the copy.
    pub fn push(&self, source: &impl DeviceBuffer, stream: &Stream) -> Result<Stashed> {
        self.0.store.runtime().check_stream(stream)?;
        self.0.store.runtime().check_device(source.device(), "the source")?;
        source.order_on(stream)?;
        // SAFETY: the memory is borrowed until the stream has passed.
        let pushed = unsafe { self.push_raw(source.ptr(), source.len(), stream) };
        let passed = stream.synchronize();
        pushed.and_then(|it| Ok(passed.map(|()| it)?))
    }

    /// As [`push`](Self::push), but it waits only while earlier pieces fill the window.
    ///
    /// # Safety
    ///
    /// The range must be memory of the store's device, which stays valid and unchanged until `stream`
    /// has passed this call, even if that fails.
    pub unsafe fn push_raw(&self, at: DevicePtr, len: usize, stream: &Stream) -> Result<Stashed> {
        let Shared { store, window, pass } = &*self.0;
        store.runtime().check_stream(stream)?;
        let longest = piece_len(window.load(Relaxed));
        let piece = |start: usize| {
            let piece = store.buffer(longest.min(len - start))?;
            store.runtime().lock().leave_once_written(piece.id());
            // SAFETY: the caller's promise.
            unsafe { store.fill_from(&piece, at.add(start), window.load(Relaxed), stream) }?;
            Ok(piece)
        };
        let pieces = (0..len).step_by(longest).map(piece).collect::<Result<_>>()?;
        let entry = Arc::new(Entry { pieces, place: usize::MAX.into() });

        let mut pass = lock(pass);
        if pass.entries.len() == pass.entries.capacity() {
            pass.entries.retain(|it| it.strong_count() > 0);
            let live = pass.entries.len();
            pass.entries.reserve(live);
        }
        pass.entries.push(Arc::downgrade(&entry));
        pass.unplanned += 1;
        Ok(Stashed { stash: self.clone(), entry })
    }

    /// Plans the reads if need be, and learns from this one.
    fn note_read(&self, entry: &Entry) -> Result<()> {
        let mut pass = lock(&self.0.pass);
        // Each live copy holds a clone of the stash, so the count is about their number. Planning
        // anew for every push among many would take quadratic time.
        if pass.unplanned * MOST_FOR_AN_UNPLANNED < Arc::strong_count(&self.0) {
            pass.order.note(entry.place.load(Relaxed));
            return Ok(());
        }
        let live: Vec<_> = pass.entries.iter().filter_map(Weak::upgrade).collect();
        pass.entries = live.iter().map(Arc::downgrade).collect();
        live.iter().enumerate().for_each(|(place, it)| it.place.store(place, Relaxed));
        pass.unplanned = 0;
        let order = pass.order.begin(live.len());
        pass.order.note(entry.place.load(Relaxed));
        // Making a plan and dropping a buffer may run wakers.
        drop(pass);
        let pieces = order.into_iter().flat_map(|place| &live[place].pieces);
        let plan = self.0.store.schedule_for_device(pieces)?;
        let other = lock(&self.0.pass).plan.replace(plan);
        drop(other);
        Ok(())
    }
}

impl Stashed {
    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.entry.pieces.iter().map(Buffer::len).sum()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.entry.pieces.is_empty()
    }

    /// Copies the bytes into `target`, which has their length, and waits for `stream`.
    ///
    /// # Errors
    ///
    /// As for [a lease](Buffer#leases), or its upload. The target then holds unspecified bytes.
    pub fn read(&self, target: &mut impl DeviceBufferMut, stream: &Stream) -> Result<()> {
        self.stash.0.store.runtime().check_stream(stream)?;
        self.stash.0.store.runtime().check_device(target.device(), "the target")?;
        if let (len, room) = (self.len(), target.len())
            && len != room
        {
            return Err(Error::Invalid(format!("{len} bytes can't be read into {room}")));
        }
        target.order_on(stream)?;
        // SAFETY: the memory is borrowed exclusively until the stream has passed.
        let queued = unsafe { self.read_raw(target.ptr(), stream) };
        queued.and(stream.synchronize().map_err(Into::into))
    }

    /// As [`read`](Self::read), but it waits only until the pieces have reached the device.
    ///
    /// # Safety
    ///
    /// The [`len`](Self::len) bytes from `to` on must be memory of the store's device. It must stay
    /// valid, and nothing else may touch it, until `stream` has passed this call, even if that fails.
    pub unsafe fn read_raw(&self, mut to: DevicePtr, stream: &Stream) -> Result<()> {
        let Shared { store, window, .. } = &*self.stash.0;
        store.runtime().check_stream(stream)?;
        self.stash.note_read(&self.entry)?;
        let mut uploads = Vec::with_capacity(self.entry.pieces.len());
        for piece in &self.entry.pieces {
            if let Some(lease) = within(window.load(Relaxed), piece, || piece.read(stream))? {
                let (to, from) = (Address::Device(to), Address::Device(lease.ptr()));
                // SAFETY: the caller's promise, and the lease ends behind the copy.
                unsafe { stream.copy_raw(to, from, piece.len()) }?;
                uploads.push(lease.arrived());
            } else {
                // SAFETY: the caller's promise, and the transfer ends here.
                let span = unsafe { DeviceMemory::from_raw(store.device(), to, piece.len(), ()) };
                store.scatter([piece], vec![vec![span]], stream).wait()?;
            }
            to = to.add(piece.len());
        }
        uploads.into_iter().try_for_each(|it| it.wait())
    }
}

impl Store {
    /// Fills a buffer that holds no data from the device memory at `from`, after the work that is
    /// queued on `stream`. If the buffer fits in `window` bytes of the device budget, it is filled
    /// on the device and the call waits only for that room. Otherwise the bytes are
    /// [gathered](Self::gather), and the call waits until they have been read.
    ///
    /// # Errors
    ///
    /// As for [a lease](Buffer#leases). The buffer's bytes are then unspecified.
    ///
    /// # Safety
    ///
    /// As for [`Stash::push_raw`], with the buffer's length.
    pub unsafe fn fill_from(
        &self,
        buffer: &Buffer,
        from: DevicePtr,
        window: u64,
        stream: &Stream,
    ) -> Result<()> {
        self.runtime().ids([buffer])?;
        let Some(lease) = within(window, buffer, || buffer.write_uninit(stream))? else {
            // SAFETY: the caller's promise, and the transfer ends here.
            let span = unsafe { DeviceMemory::from_raw(self.device(), from, buffer.len(), ()) };
            return Ok(self.gather([buffer], vec![vec![span]], stream).wait().map(drop)?);
        };
        let (to, from) = (Address::Device(lease.ptr()), Address::Device(from));
        // SAFETY: the caller's promise, and the lease ends behind the copy.
        Ok(unsafe { stream.copy_raw(to, from, buffer.len()) }?)
    }
}

/// `None` if the buffer doesn't fit the window, or if no room can be made there.
fn within<T>(window: u64, buffer: &Buffer, lease: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    match (footprint(buffer.len() as u64) <= window).then(lease) {
        Some(Err(
            Error::TooLarge { .. }
            | Error::NoRoom { .. }
            | Error::NoSpillDir { .. }
            | Error::DiskFull { .. },
        )) => Ok(None),
        other => other.transpose(),
    }
}

/// Whole blocks of the code. If not even one fits, pieces don't pass through the window.
fn piece_len(window: u64) -> usize {
    let most = match window {
        _ if window < BLOCK as u64 => LONGEST_PIECE,
        _ => (window / PIECES_IN_WINDOW).min(LONGEST_PIECE),
    };
    (usize::try_from(most).unwrap_or(BLOCK) / BLOCK).max(1) * BLOCK
}

impl fmt::Debug for Stash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stash").field("window", &self.0.window).finish_non_exhaustive()
    }
}

impl fmt::Debug for Stashed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stashed").field("len", &self.len()).finish_non_exhaustive()
    }
}
