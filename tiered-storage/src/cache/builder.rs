//! A cache's settings.

use std::{
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use device_backend::{ByteSize, Device};

use super::{
    Cache, Owner,
    directory::{Directory, LEAST_BUDGET, Wish},
    host::{Host, PASSING},
    key::{self, Namespace},
    shared::Shared,
    writer::Writer,
};
use crate::{Coding, Error, Result, Store, StoreBuilder};

/// The settings of a [`Cache`].
#[derive(Debug)]
#[must_use]
pub struct CacheBuilder {
    store: StoreBuilder,
    directory: PathBuf,
    wish: Wish,
    host_budget: u64,
    namespace: String,
    coding: Coding,
    timeout: Duration,
}

impl CacheBuilder {
    pub(super) fn new(device: &Device, directory: PathBuf) -> Self {
        Self {
            // Pages are read into the host's own memory, so only small and coded ones need the ring.
            store: Store::builder(device).coding(Coding::Never).ring_size(32 << 20),
            directory,
            wish: Wish::default(),
            host_budget: 1 << 30,
            namespace: String::new(),
            coding: Coding::default(),
            timeout: Duration::from_secs(30),
        }
    }

    /// The most bytes that the cache's files take, for all processes together: at least 1 MiB.
    ///
    /// A new directory needs a budget. For an existing one, the default is the budget that it has.
    /// The budget can be raised at any time. It can be lowered only while no one else has the cache
    /// open, which drops the pages at the ends of the files.
    pub fn disk_budget(mut self, bytes: u64) -> Self {
        self.wish.disk_budget = Some(bytes);
        self
    }

    /// The most host memory that this process's pages take. The default is 1 GiB, pinned as it is needed.
    ///
    /// Pages that are larger than this budget pass through 32 MiB of temporary memory and aren't
    /// kept on the host. So a budget of 0 gives a cache that is only on disk.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.host_budget = bytes;
        self
    }

    /// The namespace of the keys, in at most 1,024 bytes. Name all that a page's bytes depend on besides
    /// its key: the model, its revision, the type and the layout. The default is the empty name.
    pub fn namespace(mut self, name: &str) -> Self {
        self.namespace = name.into();
        self
    }

    /// Adds a directory on another disk, which takes its share of the pages. The cache remembers it.
    pub fn stripe(mut self, directory: impl Into<PathBuf>) -> Self {
        self.wish.stripes.push(directory.into());
        self
    }

    /// Whether pages are coded on disk. By default those of 32 KiB and more are, if they shrink by a tenth.
    pub fn coding(mut self, coding: Coding) -> Self {
        self.coding = coding;
        self
    }

    /// How long a call waits with no progress before it fails with [`Error::Timeout`]. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes reads and writes of pages fail as `faults` plans.
    #[cfg(feature = "testing")]
    pub fn io_faults(mut self, faults: &crate::testing::IoFaults) -> Self {
        self.store = self.store.io_faults(faults);
        self
    }

    /// Opens the cache, or makes it. One whose index is damaged starts empty.
    pub fn open(self) -> Result<Cache> {
        let Self { store, directory, wish, host_budget, namespace, coding, timeout } = self;
        let namespace = Namespace::new(&namespace)?;
        if let Some(budget) = wish.disk_budget.filter(|&it| it < LEAST_BUDGET) {
            let (least, budget) = (ByteSize(LEAST_BUDGET), ByteSize(budget));
            return Err(Error::Invalid(format!(
                "`disk_budget` must be at least {least}, not {budget}"
            )));
        }
        if timeout.is_zero() {
            return Err(Error::Invalid("a cache's `timeout` must be more than zero".into()));
        }
        let store = store.host_budget(host_budget.max(PASSING)).build()?;
        let (writer, inbox) = mpsc::channel();
        let shared = Arc::new(Shared {
            directory: Directory::open(&directory, &wish, &store, timeout)?,
            host: Host::new(&store, host_budget),
            store,
            coding,
            timeout,
            writer,
            next_stamp: (key::random() >> 1).into(),
            clock: Default::default(),
            progress: Default::default(),
            touched: Default::default(),
            outdated: Default::default(),
            stats: Default::default(),
        });
        let theirs = shared.clone();
        (thread::Builder::new().name("memlane-writer".into()).spawn(|| Writer::run(theirs, inbox)))
            .map_err(|error| Error::io("start the writer of", &directory, error))?;
        Ok(Cache { owner: Arc::new(Owner::new(shared)), namespace, label: Arc::new([]) })
    }
}
