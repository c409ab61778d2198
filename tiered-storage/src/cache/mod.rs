//! A persistent cache of pages under keys, which several processes can share.
//!
//! A [`put`] copies pages to the [`host`], from where the [`writer`] takes them to the files of the
//! [`directory`]. Its [`index`] says where each lies. A [`load`] copies them from the host, where it first
//! [`read`]s those that are only on disk. The memory, the streams and the disk's thread are a store's.

mod builder;
mod calls;
mod coding;
mod copier;
mod deadline;
mod directory;
mod host;
mod index;
mod key;
mod line;
mod load;
mod policy;
mod put;
mod read;
mod record;
mod reports;
mod shared;
mod transfers;
mod upkeep;
mod writer;

use std::{fmt, mem::ManuallyDrop, path::PathBuf, sync::Arc};

use device_backend::Device;

pub use self::{
    builder::CacheBuilder,
    reports::{CacheStats, Contents, NamespaceContents, Page, Verified},
};
use self::{
    calls::Calls,
    directory::Locks,
    key::{Hash, Namespace},
    record::LONGEST_LABEL,
    shared::Shared,
    writer::Order,
};
use crate::{Error, Result, lock};

/// Pages of bytes under your keys, in host memory and in a directory that processes share and that
/// outlasts them. It is made for the KV cache of a server.
///
/// A full cache drops its least useful pages. A page is whole or absent: one that is damaged is a miss.
///
/// ```
/// use tiered_storage::{Cache, Device};
///
/// # let dir = tempfile::tempdir().unwrap();
/// let device = Device::auto()?;
/// let stream = device.stream()?;
/// let cache = Cache::builder(&device, dir.path())
///     .disk_budget(64 << 20)
///     .namespace("my-model, bf16")
///     .open()?;
///
/// let mut slot = device.alloc(1 << 20)?;
/// stream.write(&mut slot, &vec![7u8; 1 << 20])?;
/// let slots = cache.put(&["the first block"], vec![vec![slot]], &stream).wait()?;
///
/// let keys = ["the first block", "the second block"];
/// let found = cache.hold(&keys);
/// assert_eq!(found.len(), 1);
/// cache.load(&keys[..found.len()], slots, &stream).wait()?;
/// # Ok::<(), tiered_storage::Error>(())
/// ```
///
/// Clones share it. The last one's drop waits for a [`flush`](Self::flush).
#[derive(Clone)]
pub struct Cache {
    owner: Arc<Owner>,
    namespace: Namespace,
    label: Arc<[u8]>,
}

/// Handles, calls and holds keep this, and the writer doesn't.
struct Owner {
    shared: ManuallyDrop<Arc<Shared>>,
    calls: ManuallyDrop<Calls>,
}

impl Owner {
    fn new(shared: Arc<Shared>) -> Self {
        Self { shared: ManuallyDrop::new(shared), calls: ManuallyDrop::default() }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A forked child has none of the threads, and the files are its parent's to close.
        if self.shared.store.runtime().check_process().is_err() {
            return;
        }
        // SAFETY: neither is used again.
        let (shared, _calls) =
            unsafe { (ManuallyDrop::take(&mut self.shared), ManuallyDrop::take(&mut self.calls)) };
        if let Err(error) = shared.wait_for(&shared.order(Order::Close)) {
            tracing::warn!(%error, "a cache was closed with pages unwritten");
        }
    }
}

impl Cache {
    /// The settings of a cache in `directory`, which is made if it is missing. It must be on a local
    /// file system.
    pub fn builder(device: &Device, directory: impl Into<PathBuf>) -> CacheBuilder {
        CacheBuilder::new(device, directory.into())
    }

    /// The device whose memory the cache copies to and from.
    pub fn device(&self) -> &Device {
        self.owner.shared.store.device()
    }

    /// The same cache and budgets, with keys in another [namespace](CacheBuilder::namespace).
    pub fn in_namespace(&self, name: &str) -> Result<Self> {
        Ok(Self { namespace: Namespace::new(name)?, ..self.clone() })
    }

    /// A handle whose puts give each page this label of at most 128 bytes, such as its type and shape.
    /// [`get`](Self::get) gives it back.
    pub fn labelled(&self, label: &[u8]) -> Result<Self> {
        if label.len() > LONGEST_LABEL {
            let len = label.len();
            let reason = format!("a label can have at most {LONGEST_LABEL} bytes, not {len}");
            return Err(Error::Invalid(reason));
        }
        Ok(Self { label: label.into(), ..self.clone() })
    }

    /// How many keys at the start of the list have pages. Any of those may be evicted before it is
    /// loaded, unless it is [held](Self::hold). If the lookup fails or times out, the remaining
    /// keys count as missing.
    pub fn longest_prefix<K: AsRef<[u8]>>(&self, keys: &[K]) -> usize {
        self.owner.shared.prefix_of(&self.namespace.hashes(keys))
    }

    /// Whether each key has a page.
    pub fn contains<K: AsRef<[u8]>>(&self, keys: &[K]) -> Vec<bool> {
        self.owner.shared.has(&self.namespace.hashes(keys), false)
    }

    /// Finds the longest prefix, and keeps every process from evicting its pages until the hold is
    /// dropped, or this process ends.
    pub fn hold<K: AsRef<[u8]>>(&self, keys: &[K]) -> Hold {
        let mut hashes = self.namespace.hashes(keys);
        let locks = self.owner.shared.hold(&mut hashes);
        Hold { locks, hashes, owner: self.owner.clone() }
    }

    /// Marks the keys' pages as just used, with the first key as the most recent. After you add to
    /// a prefix or use it from your own memory, pass all of its keys, so that its first pages are
    /// evicted last.
    pub fn touch<K: AsRef<[u8]>>(&self, keys: &[K]) {
        if let Ok(shared) = self.shared() {
            let uses = (0..).map(shared.clock.uses(keys.len(), false));
            shared.touch(&self.namespace.hashes(keys).into_iter().zip(uses).collect::<Vec<_>>());
        }
    }

    /// What this process has done with the cache.
    pub fn stats(&self) -> CacheStats {
        let Ok(shared) = self.shared() else { return CacheStats::default() };
        let (host_used, host_peak) = shared.host.usage();
        CacheStats { host_used, host_peak, ..*lock(&shared.stats) }
    }

    fn shared(&self) -> Result<&Shared> {
        let inherited = |_| Error::Invalid("a forked child can't use its parent's cache".into());
        self.owner.shared.store.runtime().check_process().map_err(inherited)?;
        Ok(&self.owner.shared)
    }

    /// Runs `work` and then `finish` on another thread. That thread drops its handle between the
    /// two, so a caller who gets the result and drops the last handle has closed the cache.
    fn call<T>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
        finish: impl FnOnce(T) + Send + 'static,
    ) {
        let cache = self.clone();
        self.owner.calls.run(move || {
            let outcome = work(&cache);
            drop(cache);
            finish(outcome);
        });
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Cache").field("directory", &self.owner.shared.directory.path))
            .field("namespace", &self.namespace.name)
            .finish_non_exhaustive()
    }
}

/// Keeps the pages of a prefix from being evicted. It keeps the cache open too.
#[must_use = "the pages can be evicted as soon as it is dropped"]
pub struct Hold {
    locks: Option<Arc<Locks>>,
    hashes: Vec<Hash>,
    owner: Arc<Owner>,
}

impl Hold {
    /// How many keys at the start of the list have their pages held.
    pub fn len(&self) -> usize {
        self.hashes.len()
    }

    /// Whether the first key had no page.
    pub fn is_empty(&self) -> bool {
        self.hashes.is_empty()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let (Some(locks), Ok(())) =
            (&self.locks, self.owner.shared.store.runtime().check_process())
        {
            locks.release(&self.hashes);
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("len", &self.len()).finish_non_exhaustive()
    }
}
