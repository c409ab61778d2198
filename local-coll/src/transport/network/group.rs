//! A rank's place in a group on the network, and how it fails.
//!
//! Aborting a communicator frees memory, which waits for every kernel on the device and may hold up
//! launches meanwhile. Another wire's receive could keep that waiting for ever. So the first failure
//! aborts them all.

use std::{
    sync::{
        Arc, Mutex, Once, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use device_backend::{Communicator, CommunicatorId, freeing_later, process::Birth};

use super::{
    Store, note,
    store::{GoOn, briefly, poll},
};
use crate::{Device, DeviceError, Error, Result, error::failed, sync::lock};

/// How often the library is asked for errors while a call waits, and how often the store.
const CHECK_EVERY: Duration = Duration::from_millis(20);
const READ_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(crate) struct NetworkGroup {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Tells this group from every other, earlier ones of its name included.
    pub(crate) token: u128,
    pub(crate) device: Device,
    /// The ranks that share memory with this one, as their own group numbers them.
    pub(crate) neighbours: Vec<usize>,
    store: Store,
    birth: Birth,
    failure: OnceLock<Failure>,
    ended: Once,
    is_closed: AtomicBool,
    comms: Mutex<Vec<Weak<Comm>>>,
    /// One for each wait that is under way.
    watches: Mutex<usize>,
    sentry: OnceLock<Thread>,
}

#[derive(Debug)]
struct Failure {
    error: Error,
    is_news: bool,
}

/// A communicator, and the ranks at its other ends.
#[derive(Debug)]
pub(super) struct Comm {
    pub(super) communicator: Communicator,
    pub(super) peers: Vec<usize>,
    /// Errors matter only while this is set, since a peer with nothing left to send may leave.
    pub(super) is_busy: AtomicBool,
    /// Errors are also ignored while no call waits for the queued work, which can't be cancelled.
    pub(super) is_abandoned: Arc<AtomicBool>,
}

/// While a `Watch` lives, the sentry thread checks for failures.
pub(crate) struct Watch(Arc<NetworkGroup>);

impl NetworkGroup {
    pub(crate) fn start(
        store: Store,
        device: Device,
        token: u128,
        (rank, size): (usize, usize),
        neighbours: Vec<usize>,
    ) -> Result<Arc<Self>> {
        let (failure, is_closed, comms, watches, sentry) = Default::default();
        let (birth, ended) = (Birth::now(), Once::new());
        #[rustfmt::skip]
        let network = Arc::new(Self {
            rank, size, token, device, neighbours, store, birth, failure, ended, is_closed, comms,
            watches, sentry,
        });
        let (watched, sentry) = (Arc::downgrade(&network), thread::Builder::new());
        let sentry = sentry.name("memlane-sentry".into());
        let sentry = sentry.spawn(move || freeing_later(|| stand_guard(&watched)));
        let _ = network.sentry.set(sentry.map_err(failed("start a thread"))?.thread().clone());
        Ok(network)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.birth.is_inherited()
    }

    /// A word that stale or garbled memory is unlikely to hold, and that differs for each number.
    pub(crate) fn mark(&self, number: u64) -> u64 {
        bytemuck::cast::<_, [u64; 2]>(self.token)[0] ^ number
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => Err(failure.error.clone()),
            None if self.is_closed.load(SeqCst) => Err(Error::Left { rank: self.rank }),
            None => Ok(()),
        }
    }

    pub(crate) fn watch(self: &Arc<Self>) -> Watch {
        *lock(&self.watches) += 1;
        self.sentry.get().inspect(|sentry| sentry.unpark());
        Watch(self.clone())
    }

    /// Ends the waits that are left over when the rank leaves. That is no failure.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        let comms = self.comms();
        comms.iter().filter(|it| it.is_busy.load(SeqCst)).for_each(|it| it.communicator.abort());
    }

    /// Tells the peers, aborts every wire, and returns the first failure.
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.is_closed.load(SeqCst) {
            return error;
        }
        self.end(Failure { error, is_news: true })
    }

    /// [`fail`](Self::fail), without waiting for the store.
    pub(crate) fn abort(self: &Arc<Self>) {
        let (this, error) = (self.clone(), Error::Aborted { rank: self.rank });
        let _ = self.failure.set(Failure { error: error.clone(), is_news: true });
        let (fail, thread) = (error.clone(), thread::Builder::new().name("memlane-abort".into()));
        if thread.spawn(move || freeing_later(|| this.fail(fail))).is_err() {
            self.fail(error);
        }
    }

    /// [`fail`](Self::fail), for an error of the library's. A peer's note may explain it.
    pub(super) fn lose(&self, comm: &Comm, source: DeviceError) -> Error {
        if let Err(known) = self.check() {
            return self.fail(known);
        }
        self.heed_note()
            .err()
            .unwrap_or_else(|| self.fail(Error::Unreachable { ranks: comm.peers.clone(), source }))
    }

    /// [`fail`](Self::fail), for bytes from `rank` that it can't have meant to send.
    pub(crate) fn garbled(&self, rank: usize) -> Error {
        let garbage =
            || Error::Corrupt { reason: format!("what came from rank {rank} is garbled") };
        self.heed_note().err().unwrap_or_else(|| self.fail(garbage()))
    }

    fn heed_note(&self) -> Result<()> {
        let note = self.get(note::KEY, &briefly()).ok().flatten();
        let error = note.and_then(|note| note::read(&note, self.size));
        error.map_or(Ok(()), |error| Err(self.end(Failure { error, is_news: false })))
    }

    fn end(&self, failure: Failure) -> Error {
        let Failure { error, is_news } = self.failure.get_or_init(|| failure);
        self.ended.call_once(|| {
            // First, so that it is there when a peer finds its connection closed.
            if *is_news {
                let _ = self.set(note::KEY, &note::write(self.rank, error), &briefly());
            }
            self.comms().iter().for_each(|comm| comm.communicator.abort());
        });
        error.clone()
    }

    /// From now on a failure aborts it. One that came before shows in [`check`](Self::check).
    pub(super) fn adopt(&self, comm: &Arc<Comm>) {
        lock(&self.comms).push(Arc::downgrade(comm));
    }

    fn comms(&self) -> Vec<Arc<Comm>> {
        lock(&self.comms).iter().filter_map(Weak::upgrade).collect()
    }

    /// Publishes `record` in the store while `wait` runs.
    pub(crate) fn showing<T>(
        &self,
        (key, record): (&str, &str),
        go_on: GoOn<'_>,
        wait: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = self.set(key, record, go_on).and_then(|()| wait());
        self.store.remove(key);
        result
    }

    /// Makes a communicator's id, and shows it for as long as `join` takes.
    pub(crate) fn inviting<T>(
        &self,
        key: &str,
        go_on: GoOn<'_>,
        join: impl FnOnce(&CommunicatorId) -> Result<T>,
    ) -> Result<T> {
        let id = self.device.communicator_id()?;
        let bytes: Vec<_> = id.as_bytes().iter().map(u8::to_string).collect();
        self.showing((key, &bytes.join(" ")), go_on, || join(&id))
    }

    pub(crate) fn await_record(&self, key: &str, go_on: GoOn<'_>) -> Result<String> {
        poll(go_on, || self.get(key, go_on))
    }

    pub(crate) fn await_invitation(&self, key: &str, go_on: GoOn<'_>) -> Result<CommunicatorId> {
        let record = self.await_record(key, go_on)?;
        let bytes: Option<Vec<u8>> = record.split(' ').map(|byte| byte.parse().ok()).collect();
        let id = bytes.and_then(|bytes| CommunicatorId::from_bytes(&bytes).ok());
        id.ok_or_else(|| Error::Corrupt {
            reason: "the rendezvous holds no communicator's id".into(),
        })
    }

    fn set(&self, key: &str, record: &str, go_on: GoOn<'_>) -> Result<()> {
        self.store.set(key, &format!("{}\n{record}", self.token), go_on)
    }

    /// An earlier group's record counts as absent.
    fn get(&self, key: &str, go_on: GoOn<'_>) -> Result<Option<String>> {
        let (record, ours) = (self.store.get(key, go_on)?, format!("{}\n", self.token));
        Ok(record.and_then(|record| Some(record.strip_prefix(&ours)?.into())))
    }
}

/// The sentry's thread. A call can't check for failures itself while it is blocked in a launch.
fn stand_guard(network: &Weak<NetworkGroup>) {
    let mut last_read = Instant::now();
    loop {
        thread::sleep(CHECK_EVERY);
        let Some(network) = network.upgrade().filter(|it| it.check().is_ok()) else { return };
        if *lock(&network.watches) == 0 {
            drop(network);
            thread::park();
            last_read = Instant::now();
            continue;
        }
        let matters =
            |comm: &&Arc<Comm>| comm.is_busy.load(SeqCst) && !comm.is_abandoned.load(SeqCst);
        for comm in network.comms().iter().filter(matters) {
            match comm.communicator.check() {
                // The call that timed out says so itself, unless the abort keeps it waiting.
                Err(DeviceError::Timeout { waited, .. }) => {
                    network.fail(Error::Timeout { missing: comm.peers.clone(), waited });
                }
                Err(error) => _ = network.lose(comm, error),
                Ok(()) => {}
            }
        }
        if last_read.elapsed() >= READ_EVERY {
            let _ = network.heed_note();
            last_read = Instant::now();
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        *lock(&self.0.watches) -= 1;
    }
}

impl Drop for NetworkGroup {
    fn drop(&mut self) {
        if let Some(sentry) = self.sentry.get().filter(|_| !self.is_inherited()) {
            sentry.unpark();
        }
    }
}
