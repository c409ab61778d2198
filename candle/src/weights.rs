//! A checkpoint under a budget: the layers that are made from it, and where their weights then live.

use std::{
    collections::HashMap,
    fmt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use candle_core::{DType, Result, Tensor, bail};
use tiered_storage::{
    Buffer, BufferId, Checkpoint, Device, Plan, RowCache, Store, Tensor as StoredTensor, Tier,
};

use crate::{
    Bridge,
    division::{Division, Need, Place, divide},
    error::During,
    loading::{dtype_of, find, load},
};

/// How far ahead streamed weights are uploaded, if the window has the room.
const LOOK_AHEAD: u64 = 256 << 20;

/// The settings of [`Weights`].
#[derive(Debug, Clone)]
#[must_use]
pub struct WeightsBuilder {
    bridge: Bridge,
    device_budget: Option<u64>,
    host_budget: Option<u64>,
    dtype: Option<DType>,
}

impl WeightsBuilder {
    /// The device memory for weights. The default is what the device can spare now.
    ///
    /// Activations come on top, and so do the weights of the layer that is running if they must be copied or converted.
    pub fn device_budget(mut self, bytes: u64) -> Self {
        self.device_budget = Some(bytes);
        self
    }

    /// The most pinned host memory for the weights that don't stay on the device. The rest are read from their files at
    /// each use. The default is what the host can spare, or none on the CPU.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.host_budget = Some(bytes);
        self
    }

    /// The type to which floating-point weights are converted. By default each keeps its own.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Opens a file or a model's folder, as [`Store::open_checkpoint`] does. It reads only the headers.
    pub fn open(self, path: impl AsRef<Path>) -> Result<Weights> {
        let Self { bridge, device_budget, host_budget, dtype } = self;
        let spare = |device: &Device| {
            device.memory_info().map(|it| it.spare()).during("asking for free memory")
        };
        let budget = device_budget.map_or_else(|| spare(bridge.device()), Ok)?;
        let host_budget = host_budget.or(bridge.device().is_host().then_some(0));
        let store = Store::builder(bridge.device())
            .host_budget(host_budget.map_or_else(|| spare(&Device::host()), Ok)?)
            .look_ahead(LOOK_AHEAD.min(budget / 4))
            .build()
            .during("making a store")?;
        let checkpoint = store.open_checkpoint(path).during("opening a checkpoint")?.state_dict();
        let (wanted, placed) = Default::default();
        let model = Model { bridge, store, checkpoint, budget, dtype, wanted, placed };
        Ok(Weights { model: Arc::new(model), prefix: String::new() })
    }
}

/// A checkpoint's weights under a device budget. Make layers from it as from a `VarBuilder`.
///
/// Make all layers before you run any, in about the order of their use. The first run, or [`load`](Self::load), divides
/// the budget: as many weights as fit stay on the device, and the others are uploaded ahead of each use.
#[derive(Debug, Clone)]
pub struct Weights {
    pub(crate) model: Arc<Model>,
    prefix: String,
}

/// How [`Weights`] has divided its budget, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The weights that stay on the device.
    pub staying: u64,
    /// The store's device budget, through which the others pass.
    pub store: u64,
    /// The weights that are uploaded whole in each pass, as they are stored.
    pub streamed: u64,
}

pub(crate) struct Model {
    pub(crate) bridge: Bridge,
    pub(crate) store: Store,
    checkpoint: Checkpoint,
    budget: u64,
    dtype: Option<DType>,
    wanted: Mutex<Wanted>,
    placed: OnceLock<Placed>,
}

#[derive(Default)]
struct Wanted {
    entries: Vec<(StoredTensor, Need)>,
    /// The index in `entries`, by buffer and shape. Tied weights have several names and one entry.
    indices: HashMap<(BufferId, Vec<usize>), usize>,
    /// The bytes of the tensors that the caller has loaded for good.
    loaded: u64,
}

struct Placed {
    homes: Vec<Home>,
    usage: Usage,
    _plan: Plan,
}

/// Where a weight lives.
pub(crate) enum Home {
    Stays(Tensor),
    /// It has a cache if a layer takes rows of it.
    Streams(Buffer, Option<RowCache>),
}

impl Weights {
    /// Starts the settings.
    pub fn builder(bridge: &Bridge) -> WeightsBuilder {
        WeightsBuilder {
            bridge: bridge.clone(),
            device_budget: None,
            host_budget: None,
            dtype: None,
        }
    }

    /// The weights whose names go on with `prefix` and a dot, as `VarBuilder::pp` gives.
    #[must_use]
    pub fn pp(&self, prefix: impl fmt::Display) -> Self {
        Self { model: self.model.clone(), prefix: format!("{}{prefix}.", self.prefix) }
    }

    /// Whether the checkpoint has a tensor of that name.
    pub fn contains(&self, name: &str) -> bool {
        self.stored(name).is_ok()
    }

    /// Loads a tensor now and for good, such as a norm's weight. It counts against the budget.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (Model { bridge, store, .. }, stored) = (&*self.model, self.stored(name)?);
        let (dtype, mut wanted) = (self.model.dtype_for(stored)?, self.model.still_open(stored)?);
        let tensor = load(bridge, store, &[(stored, dtype)])?.remove(0);
        wanted.loaded += (tensor.elem_count() * dtype.size_in_bytes()) as u64;
        Ok(tensor)
    }

    /// Divides the budget and loads the weights, unless a layer has run already.
    ///
    /// # Errors
    ///
    /// If the budget can't hold the largest weight. The error says how much would do.
    pub fn load(&self) -> Result<Usage> {
        Ok(self.model.placed()?.usage)
    }

    /// The store through which weights stream, for its statistics.
    pub fn store(&self) -> &Store {
        &self.model.store
    }

    /// Such a weight means nothing without its scales, which our layers don't apply.
    pub(crate) fn unquantized(&self, name: &str) -> Result<&StoredTensor> {
        let stored = self.stored(name)?;
        if !matches!(dtype_of(stored)?, DType::BF16 | DType::F16 | DType::F32 | DType::F64) {
            bail!(
                "{} is quantized as {}; take it with `weight`, and apply its scales",
                stored.name(),
                stored.dtype()
            );
        }
        Ok(stored)
    }

    pub(crate) fn stored(&self, name: &str) -> Result<&StoredTensor> {
        find(&self.model.checkpoint, &format!("{}{name}", self.prefix))
    }
}

impl Model {
    /// The type in which layers get that tensor.
    pub(crate) fn dtype_for(&self, stored: &StoredTensor) -> Result<DType> {
        dtype_of(stored).map(|own| self.dtype.filter(|_| own.is_float()).unwrap_or(own))
    }

    /// Notes a layer's use of a weight, and gives the number of its [`home`](Self::home).
    pub(crate) fn want(
        &self,
        stored: &StoredTensor,
        note: impl FnOnce(&mut Need),
    ) -> Result<usize> {
        let (len, dtype) = (stored.buffer().len(), self.dtype_for(stored)?);
        if len == 0 {
            bail!("{} is empty", stored.name());
        }
        let Wanted { entries, indices, .. } = &mut *self.still_open(stored)?;
        let key = (stored.buffer().id(), stored.shape().to_vec());
        let index = *indices.entry(key).or_insert_with(|| {
            let converted = stored.shape().iter().product::<usize>() * dtype.size_in_bytes();
            entries.push((stored.clone(), Need { stored: len, converted, ..Need::default() }));
            entries.len() - 1
        });
        note(&mut entries[index].1);
        Ok(index)
    }

    pub(crate) fn home(&self, index: usize) -> Result<&Home> {
        Ok(&self.placed()?.homes[index])
    }

    fn wanted(&self) -> MutexGuard<'_, Wanted> {
        self.wanted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn still_open(&self, stored: &StoredTensor) -> Result<MutexGuard<'_, Wanted>> {
        let wanted = self.wanted();
        if self.placed.get().is_some() {
            bail!(
                "{} comes after the budget was divided; make all layers before you run any",
                stored.name()
            );
        }
        Ok(wanted)
    }

    fn placed(&self) -> Result<&Placed> {
        if let Some(placed) = self.placed.get() {
            return Ok(placed);
        }
        let wanted = self.wanted();
        match self.placed.get() {
            Some(placed) => Ok(placed),
            None => self.place(&wanted).map(|placed| self.placed.get_or_init(|| placed)),
        }
    }

    fn place(&self, Wanted { entries, loaded, .. }: &Wanted) -> Result<Placed> {
        let (needs, budget) = (Vec::from_iter(entries.iter().map(|it| it.1)), self.budget);
        let Division { places, store } = match divide(&needs, budget.saturating_sub(*loaded)) {
            Ok(division) if *loaded <= budget => division,
            other => {
                let least = loaded + other.err().unwrap_or(0);
                bail!(
                    "a device budget of {budget} bytes is too small for these layers; raise it to {least}"
                )
            }
        };

        let staying = entries.iter().zip(&places).filter(|it| *it.1 == Place::Stays);
        let staying = staying.map(|((stored, _), _)| Ok((stored, self.dtype_for(stored)?)));
        let mut tensors =
            load(&self.bridge, &self.store, &staying.collect::<Result<Vec<_>>>()?)?.into_iter();

        self.store.set_device_budget(store).wait().during("taking the device budget")?;
        let mut usage = Usage { staying: *loaded, store, streamed: 0 };
        let (mut homes, mut order) = (Vec::new(), Vec::new());
        for ((stored, need), place) in entries.iter().zip(places) {
            let Place::Streams { slots } = place else {
                usage.staying += need.converted as u64;
                homes.extend(tensors.next().map(Home::Stays));
                continue;
            };
            let cache = need
                .rows
                .map(|rows| self.store.row_cache(stored.buffer(), need.stored / rows, slots));
            let cache =
                cache.transpose().during(format_args!("making a cache for {}", stored.name()))?;
            homes.push(Home::Streams(stored.buffer().clone(), cache));
            usage.streamed += need.stored as u64 * u64::from(need.uses);
            order.extend((need.uses > 0).then(|| stored.buffer()));
        }
        // This waits until they are coded, so the first passes are as fast as the later ones.
        let stats = self.store.stats();
        if stats.used(Tier::Host) + 2 * usage.streamed <= stats.budget(Tier::Host) {
            let moved = self.store.move_to(order.iter().copied(), Tier::Host);
            moved.wait().during("loading the streamed weights to the host")?;
        }
        Ok(Placed {
            homes,
            usage,
            _plan: self.store.learn_from(order).during("planning the uploads")?,
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("budget", &self.budget).finish_non_exhaustive()
    }
}
