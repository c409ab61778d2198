//! The lasting cache, for tensors of any library and for raw spans.

mod call;
mod keys;
mod page;
mod spans;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
};

use device_backend::{Stream, process::Birth};
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyTuple},
};

use self::{
    call::{CacheCall, Puts},
    keys::{Key, Keys},
    page::CachePage,
    spans::Spans,
};
use crate::{
    device::{self, Budget, Coding, Place, Size},
    dlpack::Import,
    error::{Result, invalid},
    lock,
    process::Local,
    wait::{self, wait},
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Cache>()?;
    module.add_class::<CacheCall>()?;
    module.add_class::<CachePage>()?;
    module.add_class::<Hold>()?;
    module.add_function(wrap_pyfunction!(flush_caches, module)?)
}

/// The handles that are open, each with the process that opened it. Only the GIL's holder locks it,
/// so a forked child finds it free.
static OPEN: Mutex<Vec<(Birth, Weak<Open>)>> = Mutex::new(Vec::new());

/// Flushes every cache that this process has open, and then raises the first failure.
#[pyfunction]
fn flush_caches(py: Python<'_>) -> Result<()> {
    let open: Vec<_> = {
        let all = lock(&OPEN);
        all.iter().filter(|it| !it.0.is_inherited()).filter_map(|it| it.1.upgrade()).collect()
    };
    let flushes: Vec<_> = open.iter().map(|it| py.detach(|| it.flush())).collect();
    let results: Vec<_> = flushes.into_iter().map(|it| wait(py, it)).collect();
    results.into_iter().collect()
}

struct Open {
    cache: tiered_storage::Cache,
    place: Place,
    /// Tensors that come through DLPack are made ready on it.
    stream: Stream,
    namespace: String,
    /// All handles of a cache share them.
    puts: Arc<Puts>,
}

impl Open {
    /// Blocks until the puts in progress have finished, and then starts a flush.
    fn flush(&self) -> tiered_storage::Pending<()> {
        self.puts.finish();
        self.cache.flush()
    }

    fn put(&self, py: Python<'_>, keys: &Keys, spans: Spans) -> CacheCall {
        py.detach(|| spans.put(&self.cache, &keys.0))
    }

    fn load(&self, py: Python<'_>, keys: &Keys, spans: Spans) -> CacheCall {
        py.detach(|| spans.load(&self.cache, &keys.0))
    }
}

/// A key-value cache of pages, in pinned host memory and in a directory that outlasts the process.
///
/// `disk_budget` and `host_budget` limit its size, and a full cache evicts pages. Keys are bytes or
/// strings, and belong to a `namespace`. `stripes` lists directories on further disks. A call fails
/// once it has made no progress for `timeout` seconds.
#[pyclass(frozen, weakref, module = "memlane")]
pub(crate) struct Cache(Local<Mutex<Option<Arc<Open>>>>);

impl Cache {
    fn of(py: Python<'_>, open: Open) -> Result<Self> {
        py.import("memlane._cache")?.call_method0("flush_at_exit")?;
        let (open, mut all) = (Arc::new(open), lock(&OPEN));
        all.retain(|it| it.1.strong_count() > 0);
        all.push((Birth::now(), Arc::downgrade(&open)));
        Ok(Self(Local::new(Mutex::new(Some(open)))))
    }

    fn open(&self) -> Result<Arc<Open>> {
        lock(self.0.get()?).clone().ok_or_else(|| invalid("the cache is closed"))
    }

    fn take(&self) -> Option<Arc<Open>> {
        self.0.get().ok().and_then(|open| lock(open).take())
    }

    /// Runs a short call without the GIL.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&tiered_storage::Cache) -> T + Send,
    ) -> Result<T> {
        let open = self.open()?;
        Ok(py.detach(move || call(&open.cache)))
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        drop_detached(self.take());
    }
}

/// Dropping the last handle of a cache flushes it, and other threads shouldn't stand still for that.
fn drop_detached<T: Send>(value: Option<T>) {
    if let Some(value) = value {
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

#[pymethods]
impl Cache {
    #[new]
    #[pyo3(signature = (
        directory, *, disk_budget = None, host_budget = Budget((1 << 30).into()),
        namespace = String::new(), device = None, stripes = Vec::new(),
        coding = Coding::default(), timeout = 30.0
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        py: Python<'_>,
        directory: PathBuf,
        disk_budget: Option<Size>,
        host_budget: Budget,
        namespace: String,
        device: Option<Bound<'_, PyAny>>,
        stripes: Vec<PathBuf>,
        coding: Coding,
        timeout: f64,
    ) -> Result<Self> {
        let place = Place::named(py, device.map(|name| name.to_string()).as_deref())?;
        let mut builder = tiered_storage::Cache::builder(&place.device, directory)
            .host_budget(host_budget.on_host()?)
            .namespace(&namespace)
            .coding(coding.0)
            .timeout(device::seconds(timeout)?);
        builder = disk_budget.into_iter().fold(builder, |it, size| it.disk_budget(size.0));
        builder = stripes.into_iter().fold(builder, |it, dir| it.stripe(dir));
        let open = move || {
            let (cache, stream) = (builder.open()?, place.device.stream()?);
            Ok(Open { cache, place, stream, namespace, puts: Arc::default() })
        };
        Self::of(py, wait::run(py, open)?)
    }

    /// The device whose memory it copies from and to, as PyTorch names it.
    #[getter]
    fn device(&self) -> Result<String> {
        Ok(self.open()?.place.name())
    }

    #[getter]
    fn namespace(&self) -> Result<String> {
        Ok(self.open()?.namespace.clone())
    }

    /// Returns a handle to the same cache that uses the keys of another namespace. Each handle is
    /// closed separately.
    fn in_namespace(&self, py: Python<'_>, namespace: String) -> Result<Self> {
        let open = self.open()?;
        let cache = py.detach(|| open.cache.in_namespace(&namespace))?;
        let (place, stream) = (open.place.clone(), open.stream.clone());
        Self::of(py, Open { cache, place, stream, namespace, puts: open.puts.clone() })
    }

    /// Stores a copy of a CPU or GPU tensor under `key`, with its type and shape. It replaces any page
    /// with that key.
    fn put(&self, py: Python<'_>, key: Key, tensor: Bound<'_, PyAny>) -> Result<()> {
        let open = self.open()?;
        let source = Import::of(&tensor, &open.place, &open.stream)?;
        let labelled = open.cache.labelled(page::label(&source.layout).as_bytes())?;
        let spans = Spans::of_any_tensor(py, source, &open.stream)?;
        py.detach(move || spans.put(&labelled, &[key])).wait(py).map(drop)
    }

    /// Returns a CPU copy of the key's page, which `from_dlpack` accepts, or `None` if there is no such
    /// page.
    fn get(&self, py: Python<'_>, key: Key) -> Result<Option<CachePage>> {
        let open = self.open()?;
        Ok(wait::run(py, move || Ok(open.cache.get(key)?))?.map(CachePage::new))
    }

    /// Starts to copy pages from the caller's memory into the cache. `spans[i]` lists the address and
    /// the length of each piece of page `i`. `owner` must keep that memory valid, and the cache holds a
    /// reference to it until the call has finished.
    #[pyo3(signature = (keys, spans, *, owner, on_device = false, stream = None))]
    fn put_spans(
        &self,
        keys: Keys,
        spans: Vec<Vec<(usize, usize)>>,
        owner: Bound<'_, PyAny>,
        on_device: bool,
        stream: Option<usize>,
    ) -> Result<CacheCall> {
        let (py, open) = (owner.py(), self.open()?);
        let spans = Spans::of_addresses(&open, spans, owner.unbind(), on_device, stream)?;
        let call = open.put(py, &keys, spans.one_for_each(&keys)?);
        open.puts.add(&call).map(|()| call)
    }

    /// Starts to copy pages into the caller's memory, which is given as for `put_spans`.
    #[pyo3(signature = (keys, spans, *, owner, on_device = false, stream = None))]
    fn load_spans(
        &self,
        keys: Keys,
        spans: Vec<Vec<(usize, usize)>>,
        owner: Bound<'_, PyAny>,
        on_device: bool,
        stream: Option<usize>,
    ) -> Result<CacheCall> {
        let (py, open) = (owner.py(), self.open()?);
        let spans = Spans::of_addresses(&open, spans, owner.unbind(), on_device, stream)?;
        Ok(open.load(py, &keys, spans.one_for_each(&keys)?))
    }

    /// Stores a page under each key. A page is a tensor or a list of tensors.
    fn put_pages(&self, keys: Keys, pages: Bound<'_, PyAny>) -> Result<Vec<bool>> {
        let (py, open) = (pages.py(), self.open()?);
        let spans = Spans::of_tensors(&open, &pages, Import::of)?;
        open.put(py, &keys, spans.one_for_each(&keys)?).wait(py)
    }

    /// Loads each key's page into contiguous tensors, and returns for each key whether its page was
    /// found.
    fn load_pages(&self, keys: Keys, pages: Bound<'_, PyAny>) -> Result<Vec<bool>> {
        let (py, open) = (pages.py(), self.open()?);
        let spans = Spans::of_tensors(&open, &pages, Import::to_fill)?;
        open.load(py, &keys, spans.one_for_each(&keys)?).wait(py)
    }

    /// Returns the number of leading keys that have a page.
    fn longest_prefix(&self, py: Python<'_>, keys: Keys) -> Result<usize> {
        self.with(py, |cache| cache.longest_prefix(&keys.0))
    }

    /// Whether each key has a page.
    fn contains(&self, py: Python<'_>, keys: Keys) -> Result<Vec<bool>> {
        self.with(py, |cache| cache.contains(&keys.0))
    }

    /// Keeps the longest cached prefix of the keys from being evicted.
    fn hold(&self, py: Python<'_>, keys: Keys) -> Result<Hold> {
        let hold = self.with(py, |cache| cache.hold(&keys.0))?;
        Ok(Hold { len: hold.len(), held: Local::new(Mutex::new(Some(hold))) })
    }

    /// Marks the keys of a prefix as just used. Its later pages are evicted before its earlier ones.
    fn touch(&self, py: Python<'_>, keys: Keys) -> Result<()> {
        self.with(py, |cache| cache.touch(&keys.0))
    }

    /// Drops the keys' pages.
    fn remove(&self, py: Python<'_>, keys: Keys) -> Result<()> {
        wait(py, self.with(py, |cache| cache.remove(&keys.0))?)
    }

    /// Drops every page of this namespace.
    fn clear(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.with(py, tiered_storage::Cache::clear)?)
    }

    /// Blocks until every page that has been put is safely on disk.
    fn flush(&self, py: Python<'_>) -> Result<()> {
        let open = self.open()?;
        wait(py, py.detach(|| open.flush()))
    }

    /// Returns the cache's counters for this process, over all namespaces.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let stats = self.with(py, tiered_storage::Cache::stats)?;
        let fields = [
            ("host_hits", stats.host_hits),
            ("disk_hits", stats.disk_hits),
            ("misses", stats.misses),
            ("damaged", stats.damaged),
            ("evicted", stats.evicted),
            ("dropped", stats.dropped),
            ("host_used", stats.host_used),
            ("host_peak", stats.host_peak),
            ("written", stats.written),
            ("written_stored", stats.written_stored),
        ];
        let class = py.import("memlane._cache")?.getattr("CacheStats")?;
        Ok(class.call((), Some(&fields.into_py_dict(py)?))?)
    }

    /// Flushes the cache and closes this handle. The cache's memory is freed when its last handle is
    /// closed.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Some(open) = self.take() else { return Ok(()) };
        wait::run(py, move || Ok(open.flush().wait()?))
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        this.get().open().map(|_| this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> Result<()> {
        self.close(py)
    }
}

/// Keeps a prefix from being evicted until it is released. `len(hold)` is the number of pages held.
#[pyclass(frozen, module = "memlane")]
pub(crate) struct Hold {
    held: Local<Mutex<Option<tiered_storage::Hold>>>,
    len: usize,
}

#[pymethods]
impl Hold {
    /// Lets the pages be evicted again.
    fn release(&self) {
        drop_detached(self.held.get().ok().and_then(|held| lock(held).take()));
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        this.get().held.get()?;
        Ok(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.release();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}
