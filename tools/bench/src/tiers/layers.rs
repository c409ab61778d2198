//! Our side of the cases that take a model's layers between host and device.

use device_backend::{ByteSize, Device};
use memlane_cli::ram;
use tiered_storage::{Buffer, Plan, Sleep, Tier};

use super::{
    contents::Contents,
    rig::{Budgets, Rig, settles},
};
use crate::{
    Result,
    harness::{Settings, Side, gb_per_second},
    pattern::PIECE,
};

pub(super) const LAYERS: usize = 64;

const UP: (Tier, Tier) = (Tier::Host, Tier::Device);
const DOWN: (Tier, Tier) = (Tier::Device, Tier::Host);

pub(super) fn layer_len(settings: &Settings) -> usize {
    (settings.size / LAYERS).min(PIECE)
}

struct Model {
    layers: Vec<Buffer>,
    rig: Rig,
    contents: Contents,
}

impl Model {
    /// The host has room for every layer, and the device for half of them.
    fn half_fitting(settings: &Settings) -> Result<Self> {
        let len = layer_len(settings);
        let budgets = Budgets { device: LAYERS / 2 * len, host: LAYERS * len, stable: 0 };
        // At full size this is the default.
        let rig = Rig::with(settings, budgets, |builder| builder.look_ahead(2 * len as u64))?;
        let mut model =
            Self { layers: rig.buffers(LAYERS, len)?, contents: Contents::new(&rig)?, rig };
        for half in model.layers.chunks(LAYERS / 2) {
            model.contents.rewrite(&model.rig, half)?;
            model.rig.store.move_to(half, Tier::Host).wait()?;
        }
        Ok(model)
    }

    fn len(&self) -> usize {
        self.layers.iter().map(Buffer::len).sum()
    }

    fn verify(&self) -> Result {
        self.contents.verify(&self.rig, &self.layers)
    }
}

/// The device is full of modified layers, and each that is loaded must first evict one of them.
pub(super) struct Swap(Model);

impl Swap {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        Model::half_fitting(settings).map(Self)
    }
}

impl Side for Swap {
    fn round(&mut self) -> Result<f64> {
        let half = self.0.len() / 2;
        let Model { layers, rig, contents } = &mut self.0;
        layers.rotate_left(LAYERS / 2);
        let (leaving, coming) = layers.split_at(LAYERS / 2);
        contents.rewrite(rig, leaving)?;
        let stats = || rig.store.stats();
        if !settles(|| stats().used(Tier::Host) == half as u64) {
            return Err("the modified layers kept their stale copies".into());
        }
        rig.time(&[UP, DOWN], half, || rig.load(coming))
    }

    fn verify(&mut self) -> Result {
        self.0.verify()
    }
}

/// A pass over every layer, in a declared order. The figure counts them all, loaded or not.
pub(super) struct Scan {
    _plan: Plan,
    model: Model,
}

impl Scan {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let model = Model::half_fitting(settings)?;
        let scan = Self { _plan: model.rig.store.schedule(&model.layers)?, model };
        scan.pass()?;
        Ok(scan)
    }

    fn pass(&self) -> Result {
        let Model { layers, rig, .. } = &self.model;
        for layer in layers {
            drop(layer.read(&rig.stream)?);
        }
        rig.stream.synchronize()?;
        // The loads ahead for the next pass are paid for here, or they would run in the peer's turn.
        let is_idle = || layers.iter().all(|layer| layer.state().moving().is_none());
        let is_ahead = || layers[..2].iter().all(|layer| layer.state().is_in(Tier::Device));
        if settles(|| is_ahead() && is_idle()) {
            Ok(())
        } else {
            Err("the plan didn't load ahead".into())
        }
    }
}

impl Side for Scan {
    fn round(&mut self) -> Result<f64> {
        gb_per_second(self.model.len(), || self.pass())
    }

    fn verify(&mut self) -> Result {
        self.model.verify()
    }
}

/// Stable layers come back from a sleep on the host, to memory that has to be mapped again.
pub(super) struct Wake(Model);

impl Wake {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let len = layer_len(settings);
        let budgets = Budgets { device: 0, host: LAYERS * len, stable: LAYERS * len };
        let rig = Rig::with(settings, budgets, |builder| builder)?;
        let layers = (0..LAYERS).map(|_| rig.store.build_buffer(len).stable().build());
        let layers = layers.collect::<tiered_storage::Result<_>>()?;
        let mut model = Model { layers, contents: Contents::new(&rig)?, rig };
        // A first sleep pins the host tier, which would otherwise hide what a sleep gives back.
        model.contents.rewrite(&model.rig, &model.layers)?;
        model.rig.store.sleep(&model.layers, Sleep::Host).wait()?;
        Ok(Self(model))
    }
}

impl Side for Wake {
    fn round(&mut self) -> Result<f64> {
        let len = self.0.len();
        let Model { layers, rig, contents } = &mut self.0;
        contents.rewrite(rig, layers)?;
        let awake = in_use(rig.stream.device())?;
        rig.store.sleep(&*layers, Sleep::Host).wait()?;
        let freed = awake.saturating_sub(in_use(rig.stream.device())?);
        // The figures cover more than the layers, and the rest may have grown a little.
        if freed < (len - len / 50) as u64 {
            let (freed, len) = (ByteSize(freed), ByteSize(len as u64));
            return Err(format!("the sleep gave back {freed} of {len}").into());
        }
        rig.time(&[UP], len, || Ok(rig.store.wake(&*layers).wait()?))
    }

    fn verify(&mut self) -> Result {
        self.0.verify()
    }
}

/// Device memory by the driver's count. On the host backend that is the kernel's, for this process.
fn in_use(device: &Device) -> Result<u64> {
    if device.is_host() {
        return Ok(ram::resident().ok_or("the kernel doesn't say what is resident")?);
    }
    let info = device.memory_info()?;
    Ok(info.total - info.free)
}
