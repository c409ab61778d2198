//! A collective library over Unix sockets for the host backend, which is as unkind as NCCL.
//!
//! Joining, and the first use of a peer, last until the peer does its part. There are no tags. A
//! send ends early only if the socket holds it. Work that waits for a lost peer waits until it is
//! aborted, and then leaves garbage and no error. Operations that don't match abort the process.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::{
        fd::AsRawFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use device_backend::{
    CommunicatorId, DType, Device, DevicePtr, Error, Op, Operation, RawStream, Reduction, Result,
    backend::{Collectives, RawCommunicator},
};

const GARBAGE: u8 = 0xee;
const HEADER: usize = 8;
/// Where [`Quirk::Garbles`] stops a send.
const STALL_AT: usize = 1 << 20;

/// Set once [`Quirk::Garbles`] has stopped a send of this process's.
pub(crate) static HAS_STALLED: AtomicBool = AtomicBool::new(false);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// A closed connection is an asynchronous error, once work waits on it.
    Notices,
    /// A closed connection never shows.
    Silent,
    /// As `Silent`, but once the sender is aborted, all work with it ends, and receives get garbage.
    /// That rank's large sends stop midway, for the abort to find them there.
    Garbles { is_sender: bool },
}

pub(crate) struct StandIn {
    quirk: Quirk,
    ends: Mutex<HashMap<usize, End>>,
    made: AtomicUsize,
}

/// One rank's end of a communicator.
struct End {
    name: String,
    rank: usize,
    size: usize,
    wires: BTreeMap<Way, Wire>,
    /// A launch that waits for its connections.
    held: Option<(RawStream, Vec<Operation>)>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    queued: AtomicU64,
    ended: AtomicU64,
    is_aborted: AtomicBool,
    is_broken: AtomicBool,
}

/// One direction between this rank and a peer, which may be itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Way {
    peer: usize,
    is_out: bool,
    is_collective: bool,
}

enum Wire {
    Dialling,
    Listening(UnixListener),
    Open(Arc<UnixStream>),
}

/// What one operation moves over one wire: a hash of the operation, and then the bytes.
struct Frame {
    header: [u8; HEADER],
    found: [u8; HEADER],
    ptr: DevicePtr,
    len: usize,
    done: usize,
}

fn doze_while(waits: impl Fn() -> bool) {
    while waits() {
        thread::sleep(Duration::from_micros(200));
    }
}

impl StandIn {
    pub(crate) fn new(quirk: Quirk) -> Self {
        Self { quirk, ends: Mutex::default(), made: 0.into() }
    }

    fn with<T>(&self, raw: RawCommunicator, call: impl FnOnce(&mut End) -> T) -> T {
        call(self.ends.lock().unwrap().get_mut(&raw.0).expect("a live communicator"))
    }
}

impl End {
    fn address(&self, way: Way) -> SocketAddr {
        let (from, to) = if way.is_out { (self.rank, way.peer) } else { (way.peer, self.rank) };
        let name = format!("{}-{from}-{to}-{}", self.name, way.is_collective);
        SocketAddr::from_abstract_name(name).unwrap()
    }

    fn want(&mut self, way: Way) {
        let address = self.address(way);
        self.wires.entry(way).or_insert_with(|| match way.is_out {
            true => Wire::Dialling,
            false => {
                let listener = UnixListener::bind_addr(&address).expect("one claim of a rank");
                listener.set_nonblocking(true).unwrap();
                Wire::Listening(listener)
            }
        });
    }

    /// Whether every wire is open.
    fn connect(&mut self) -> bool {
        for way in Vec::from_iter(self.wires.keys().copied()) {
            let socket = match &self.wires[&way] {
                Wire::Dialling => UnixStream::connect_addr(&self.address(way)),
                Wire::Listening(listener) => listener.accept().map(|(socket, _)| socket),
                Wire::Open(_) => continue,
            };
            if let Ok(socket) = socket {
                self.wires.insert(way, Wire::Open(Arc::new(socket)));
            }
        }
        self.wires.values().all(|wire| matches!(wire, Wire::Open(_)))
    }

    /// # Safety
    ///
    /// As for [`Collectives::launch`].
    unsafe fn queue(
        &self,
        quirk: Quirk,
        stream: RawStream,
        operations: &[Operation],
    ) -> Result<()> {
        let mut plan = Plan::default();
        operations.iter().for_each(|&operation| plan.add(operation, self.rank, self.size));
        let Plan { frames, targets, reductions, scratch } = plan;
        let queues = frames.into_iter().map(|(way, frames)| match &self.wires[&way] {
            Wire::Open(socket) => (way, socket.clone(), frames),
            _ => unreachable!("a launch is held until its wires are open"),
        });
        let queues = Vec::from_iter(queues);

        // SAFETY: the caller keeps the stream alive, and it is the host's under its wrapper.
        let stream = unsafe { Device::host().adopt_stream(stream, ()) }?;
        let (progress, turn) = (self.progress.clone(), self.progress.queued.fetch_add(1, SeqCst));
        stream.call(move || {
            doze_while(|| progress.ended.load(SeqCst) < turn && !progress.is_aborted.load(SeqCst));
            exchange(queues, quirk, &progress);
        })?;
        for (dst, sources, count, dtype, op) in reductions {
            // SAFETY: the caller vouches for `dst`, and the last function below owns the sources.
            unsafe { stream.reduce_raw(Reduction::new(dst, &sources, count, dtype, op)) }?;
        }
        let progress = self.progress.clone();
        stream.call(move || {
            if progress.is_aborted.load(SeqCst) {
                for (ptr, len) in targets {
                    // SAFETY: the caller keeps the range valid until the stream has passed this.
                    unsafe { ptr.as_ptr().write_bytes(GARBAGE, len) };
                }
            }
            drop(scratch);
            progress.ended.fetch_add(1, SeqCst);
        })
    }
}

/// A launch as frames. In a collective every rank sends every rank one, if only an empty one.
#[derive(Default)]
struct Plan {
    frames: BTreeMap<Way, VecDeque<Frame>>,
    targets: Vec<(DevicePtr, usize)>,
    reductions: Vec<(DevicePtr, Vec<DevicePtr>, usize, DType, Op)>,
    scratch: Vec<Vec<u64>>,
}

impl Plan {
    fn add(&mut self, operation: Operation, rank: usize, size: usize) {
        use Operation::*;
        let all = |peer, is_out| Way { peer, is_out, is_collective: true };
        match operation {
            Send { src: ptr, len, peer } | Recv { dst: ptr, len, peer } => {
                let is_out = matches!(operation, Send { .. });
                self.frame(Way { peer, is_out, is_collective: false }, (), ptr, len);
                self.targets.extend((!is_out).then_some((ptr, len)));
            }
            AllGather { src, dst, len } => {
                for peer in 0..size {
                    self.frame(all(peer, true), "gather", src, len);
                    self.frame(all(peer, false), "gather", dst.add(peer * len), len);
                }
                self.targets.push((dst, size * len));
            }
            Broadcast { src, dst, len, root } => {
                for peer in 0..size {
                    self.frame(all(peer, true), (len, root), src, len * usize::from(rank == root));
                    self.frame(all(peer, false), (len, root), dst, len * usize::from(peer == root));
                }
                self.targets.push((dst, len));
            }
            AllReduce { src, dst, count, dtype, op }
            | Reduce { src, dst, count, dtype, op, .. }
            | ReduceScatter { src, dst, count, dtype, op } => {
                let root = if let Reduce { root, .. } = operation { Some(root) } else { None };
                let len = count * dtype.bits() / 8;
                let step = if let ReduceScatter { .. } = operation { len } else { 0 };
                let len_for = |peer| if root.is_none_or(|root| root == peer) { len } else { 0 };
                let (what, mut sources) = (format!("{count} {dtype} {op} {root:?} {step}"), vec![]);
                // Not in rank order, which the library doesn't promise.
                for peer in (0..size).rev() {
                    let mut room = vec![0u64; len_for(rank).div_ceil(8)];
                    let at = DevicePtr::new(room.as_mut_ptr().expose_provenance() as u64);
                    self.frame(all(peer, true), &what, src.add(peer * step), len_for(peer));
                    self.frame(all(peer, false), &what, at, len_for(rank));
                    self.scratch.push(room);
                    sources.push(at);
                }
                if len_for(rank) > 0 {
                    self.reductions.push((dst, sources, count, dtype, op));
                    self.targets.push((dst, len));
                }
            }
            _ => unreachable!("the stand-in lacks {operation:?}"),
        }
    }

    fn frame(&mut self, way: Way, what: impl Hash, ptr: DevicePtr, len: usize) {
        let mut hasher = DefaultHasher::new();
        (what, len).hash(&mut hasher);
        let (header, found) = (hasher.finish().to_le_bytes(), [0; HEADER]);
        self.frames.entry(way).or_default().push_back(Frame { header, found, ptr, len, done: 0 });
    }
}

/// Moves all the wires' frames together, until they have ended or the communicator is aborted.
fn exchange(mut queues: Vec<(Way, Arc<UnixStream>, VecDeque<Frame>)>, quirk: Quirk, on: &Progress) {
    while !on.is_aborted.load(SeqCst) && queues.iter().any(|(.., frames)| !frames.is_empty()) {
        let mut waits = Vec::new();
        for (way, socket, frames) in &mut queues {
            while let Some(frame) = frames.front_mut() {
                match frame.advance(socket, *way, quirk) {
                    Ok(()) => drop(frames.pop_front_if(|frame| frame.done == HEADER + frame.len)),
                    Err(io::ErrorKind::WouldBlock) => {
                        let events = if way.is_out { libc::POLLOUT } else { libc::POLLIN };
                        waits.push(libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 });
                        break;
                    }
                    Err(_) if quirk == (Quirk::Garbles { is_sender: false }) => {
                        if !way.is_out {
                            // SAFETY: the launch was given that range.
                            unsafe { frame.ptr.as_ptr().write_bytes(GARBAGE, frame.len) };
                        }
                        frames.pop_front();
                    }
                    Err(_) => {
                        on.is_broken.store(quirk == Quirk::Notices, SeqCst);
                        break;
                    }
                }
            }
        }
        if queues.iter().any(|(.., frames)| !frames.is_empty()) {
            // SAFETY: the pointer and the count are one vector's.
            unsafe { libc::poll(waits.as_mut_ptr(), waits.len() as _, 10) };
        }
    }
}

impl Frame {
    /// Moves some bytes. Any error but `WouldBlock` means that no more will move.
    fn advance(
        &mut self,
        socket: &UnixStream,
        way: Way,
        quirk: Quirk,
    ) -> Result<(), io::ErrorKind> {
        let header = if way.is_out { &mut self.header } else { &mut self.found };
        let (at, mut left) = match self.done.checked_sub(HEADER) {
            None => (header[self.done..].as_mut_ptr(), HEADER - self.done),
            Some(done) => (self.ptr.add(done).as_ptr(), self.len - done),
        };
        if way.is_out && quirk == (Quirk::Garbles { is_sender: true }) {
            left = left.min(STALL_AT - self.done);
            if left == 0 {
                HAS_STALLED.store(true, SeqCst);
                return Err(io::ErrorKind::Other);
            }
        }
        let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        // SAFETY: `at` has `left` bytes, of the header or of a range that the launch was given.
        self.done += unsafe {
            match if way.is_out {
                libc::send(fd, at.cast(), left, flags)
            } else {
                libc::recv(fd, at.cast(), left, flags)
            } {
                ..0 => return Err(io::Error::last_os_error().kind()),
                0 => return Err(io::ErrorKind::UnexpectedEof),
                moved => moved.cast_unsigned(),
            }
        };
        if !way.is_out && self.done >= HEADER && self.found != self.header {
            eprintln!("the peer launched something else than these {} bytes: {way:?}", self.len);
            process::abort();
        }
        Ok(())
    }
}

// SAFETY: a launch has settled once its functions are on the stream. They touch only its ranges,
// and end once `is_aborted` is set.
unsafe impl Collectives for StandIn {
    fn unique_id(&self) -> Result<CommunicatorId> {
        CommunicatorId::from_bytes(&fastrand::u128(..).to_le_bytes())
    }

    fn check_reduction(&self, dtype: DType, op: Op) -> Result<()> {
        use DType::*;
        let is_float = matches!(dtype, F16 | BF16 | F32 | F64);
        let has_type = is_float || matches!(dtype, I8 | U8 | I32 | U32 | I64 | U64);
        match op {
            Op::Sum | Op::Product | Op::Min | Op::Max if has_type => Ok(()),
            Op::Average if is_float => Ok(()),
            _ => Err(Error::Unsupported {
                ability: "the collective library",
                reason: format!("it has no {op} of {dtype}"),
            }),
        }
    }

    fn create(&self, id: &CommunicatorId, rank: usize, size: usize) -> Result<RawCommunicator> {
        let mut hasher = DefaultHasher::new();
        (id, size).hash(&mut hasher);
        let name = format!("memlane-stand-in-{:x}", hasher.finish());
        let (wires, progress) = Default::default();
        let mut end = End { name, rank, size, wires, held: None, progress };
        for (peer, is_out) in (0..size).flat_map(|peer| [(peer, false), (peer, true)]) {
            end.want(Way { peer, is_out, is_collective: true });
        }
        let raw = self.made.fetch_add(1, SeqCst);
        self.ends.lock().unwrap().insert(raw, end);
        Ok(RawCommunicator(raw))
    }

    unsafe fn launch(&self, raw: RawCommunicator, on: RawStream, all: &[Operation]) -> Result<()> {
        self.with(raw, |end| {
            for operation in all {
                if let Operation::Send { peer, .. } | Operation::Recv { peer, .. } = *operation {
                    let is_out = matches!(operation, Operation::Send { .. });
                    end.want(Way { peer, is_out, is_collective: false });
                }
            }
            assert!(end.held.replace((on, all.to_vec())).is_none(), "the last hasn't settled");
        });
        Ok(())
    }

    unsafe fn poll(&self, raw: RawCommunicator) -> Result<bool> {
        self.with(raw, |end| {
            if end.progress.is_broken.load(SeqCst) {
                let message = "a connection was closed".into();
                return Err(Error::Driver { call: "the communicator", code: 6, message });
            }
            let is_connected = end.connect();
            if let Some((stream, operations)) = end.held.take_if(|_| is_connected) {
                // SAFETY: the launch's promises hold until it has settled.
                unsafe { end.queue(self.quirk, stream, &operations) }?;
            }
            Ok(is_connected)
        })
    }

    unsafe fn abort(&self, raw: RawCommunicator) -> Result<()> {
        let end = self.ends.lock().unwrap().remove(&raw.0).expect("a live communicator");
        end.progress.is_aborted.store(true, SeqCst);
        // NCCL frees its memory here, which waits for every kernel.
        let is_busy =
            |end: &End| end.progress.ended.load(SeqCst) < end.progress.queued.load(SeqCst);
        doze_while(|| self.ends.lock().unwrap().values().any(is_busy));
        Ok(())
    }

    unsafe fn destroy(&self, raw: RawCommunicator) -> Result<()> {
        // SAFETY: the caller's promise. This frees too, so it waits as an abort does.
        unsafe { self.abort(raw) }
    }
}
