//! One direction between two ranks on the network, which all their keys share.
//!
//! It has a communicator of its own, because launches on one run in turn: a receive that waits would
//! hold up a send. Connecting and launching block, so a thread does them, one job at a time.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use device_backend::{Operation, freeing_later};

use crate::{
    DEFAULT_TIMEOUT, DeviceError, Pending, Result,
    error::failed,
    message::Name,
    sync::lock,
    transport::{
        network::{Deadline, NetworkGroup, Wire},
        shm::control::{Bell, Doorbell, WAITER},
    },
};

/// A channel set's way to the network.
#[derive(Debug)]
pub(crate) struct Uplink {
    pub(crate) network: Arc<NetworkGroup>,
    pub(crate) bell: Arc<AtomicU32>,
}

impl Drop for Uplink {
    /// The last endpoint has gone, and the group before it.
    fn drop(&mut self) {
        self.network.close();
    }
}

type Job = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub(super) struct Connection {
    jobs: mpsc::Sender<Job>,
    bell: Arc<AtomicU32>,
    /// The connection's thread holds this while a job is in progress.
    end: Arc<Mutex<Option<ConnectionEnd>>>,
    under_way: Option<Pending<()>>,
    is_abandoned: Arc<AtomicBool>,
}

/// What a job works with.
#[derive(Debug)]
pub(super) struct ConnectionEnd {
    pub(super) wire: Wire,
    pub(super) network: Arc<NetworkGroup>,
    pub(super) rank_there: usize,
    /// How many times the ends have [shaken hands](Self::shake_hands).
    pub(super) handshakes: u64,
}

impl Connection {
    /// Starts to connect.
    pub(super) fn open(uplink: &Uplink, name: &Name, is_sender: bool) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let thread = thread::Builder::new().name("memlane-network".into());
        let serve = move || freeing_later(|| inbox.into_iter().for_each(|job| job()));
        thread.spawn(serve).map_err(failed("start a thread"))?;
        let (bell, peer) = (uplink.bell.clone(), name.peer);
        let (end, is_abandoned) = Default::default();
        let mut connection = Self { jobs, bell, end, under_way: None, is_abandoned };
        let (network, is_abandoned) = (uplink.network.clone(), connection.is_abandoned.clone());
        connection.start_with(move |end| {
            ConnectionEnd::connect(&network, peer, is_sender, is_abandoned, end)
                .map_err(|error| network.fail(error))
        });
        Ok(connection)
    }

    /// Nobody waits for the job until the next [`is_free`](Self::is_free), so the peer may leave.
    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, SeqCst);
    }

    /// Whether the last job has ended.
    pub(super) fn is_free(&mut self) -> Result<bool> {
        self.is_abandoned.store(false, SeqCst);
        if self.under_way.as_ref().is_some_and(|job| !job.is_done()) {
            return Ok(false);
        }
        self.settle().map(|()| true)
    }

    /// Waits for the last job, which is brief once the network group has failed.
    pub(super) fn settle(&mut self) -> Result<()> {
        self.under_way.take().map_or(Ok(()), Pending::wait)
    }

    /// For a connection that is [free](Self::is_free).
    pub(super) fn with<R>(&mut self, look: impl FnOnce(&mut ConnectionEnd) -> R) -> Result<R> {
        Ok(look(lock(&self.end).as_mut().ok_or(DeviceError::Aborted)?))
    }

    /// For a connection that is [free](Self::is_free). An error ends the network group.
    pub(super) fn start(
        &mut self,
        job: impl FnOnce(&mut ConnectionEnd) -> Result<()> + Send + 'static,
    ) {
        self.start_with(|end| {
            let end = end.as_mut().ok_or(DeviceError::Aborted)?;
            job(end).map_err(|error| end.network.fail(error))
        });
    }

    fn start_with(
        &mut self,
        job: impl FnOnce(&mut Option<ConnectionEnd>) -> Result<()> + Send + 'static,
    ) {
        let ((under_way, completer), end, bell) =
            (Pending::channel(), self.end.clone(), self.bell.clone());
        self.under_way = Some(under_way);
        // If the thread has gone, the completer is dropped, which is an error.
        let _ = self.jobs.send(Box::new(move || {
            let result = job(&mut lock(&end));
            drop(end);
            completer.complete(result);
            Doorbell(&bell).ring_if(WAITER);
        }));
    }
}

impl Drop for Connection {
    /// Lets the wire close here and not on the thread, which the process's exit might outrun.
    fn drop(&mut self) {
        let _ = self.under_way.as_ref().map(|job| job.wait_timeout(Duration::from_secs(2)));
    }
}

impl ConnectionEnd {
    /// The id is made only once both ends are there, since an unused one is never freed.
    fn connect(
        network: &Arc<NetworkGroup>,
        peer: usize,
        is_sender: bool,
        is_abandoned: Arc<AtomicBool>,
        end: &mut Option<Self>,
    ) -> Result<()> {
        let ranks = if is_sender { [network.rank, peer] } else { [peer, network.rank] };
        let [knock, invitation] =
            ["knock", "id"].map(|what| format!("{what}-{}-{}", ranks[0], ranks[1]));
        let (_watch, go_on) = (network.watch(), || network.check());
        let mut join = |id: &_| {
            // A wait with no deadline gets one here, since the peer was there a moment ago.
            let deadline = Deadline::after(DEFAULT_TIMEOUT);
            let wire = Wire::open(network, id, &ranks, is_abandoned.clone(), deadline)?;
            let (network, rank_there) = (network.clone(), usize::from(is_sender));
            // The first use of each direction connects it, and later launches don't block.
            end.insert(Self { wire, network, rank_there, handshakes: 0 })
                .shake_hands(peer, deadline)
        };
        if is_sender {
            join(
                &network.showing((&knock, ""), &go_on, || {
                    network.await_invitation(&invitation, &go_on)
                })?,
            )
        } else {
            network.await_record(&knock, &go_on)?;
            network.inviting(&invitation, &go_on, join)
        }
    }

    /// Each end confirms to the other that all its work so far has succeeded. This is needed because a
    /// sender that aborts can deliver garbage to a receive, which then completes with no error.
    pub(super) fn shake_hands(&mut self, rank: usize, deadline: Deadline) -> Result<()> {
        const LEN: usize = size_of::<u64>();
        self.handshakes += 1;
        let (mark, peer) = (self.network.mark(self.handshakes).to_le_bytes(), self.rank_there);
        self.wire.host()[..LEN].copy_from_slice(&mark);
        let (src, dst) = (self.wire.upload(0..LEN)?, self.wire.staged(&(LEN..2 * LEN)));
        let both =
            [Operation::Send { src, len: LEN, peer }, Operation::Recv { dst, len: LEN, peer }];
        // SAFETY: it is all staging, and the other end does the same.
        unsafe { self.wire.run(&both, deadline) }?;
        let is_sound = self.wire.download(LEN..2 * LEN)? == mark;
        if is_sound { Ok(()) } else { Err(self.network.garbled(rank)) }
    }
}
