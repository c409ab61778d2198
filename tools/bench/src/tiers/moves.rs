//! Our side of the cases that move 64 MiB buffers to the device, and away from it.

use std::fs;

use device_backend::ByteSize;
use tempfile::TempDir;
use tiered_storage::{Buffer, DType, Tier};

use super::{
    contents::Contents,
    rig::{Budgets, Rig, need_ram, settles},
};
use crate::{
    Result,
    harness::{Comparison, Samples, Settings, Side, Skipped, Unit},
    pattern::{PIECE, Pattern},
};

/// A case's size in buffers whose content is known.
struct Data {
    buffers: Vec<Buffer>,
    rig: Rig,
    contents: Contents,
}

impl Data {
    fn new(rig: Rig, size: usize, pattern: Pattern) -> Result<Self> {
        let buffers = rig.buffers(size / PIECE, PIECE)?;
        Ok(Self { buffers, contents: Contents::of(&rig, pattern)?, rig })
    }

    fn len(&self) -> usize {
        self.buffers.len() * PIECE
    }

    fn rewrite(&mut self) -> Result {
        self.contents.rewrite(&self.rig, &self.buffers)
    }

    fn move_to(&self, tier: Tier) -> Result {
        Ok(self.rig.store.move_to(&self.buffers, tier).wait()?)
    }

    fn verify_on_device(&self) -> Result {
        self.contents.verify(&self.rig, &self.buffers)
    }
}

/// From a lower tier to the device.
pub(super) struct Load {
    data: Data,
    from: Tier,
}

impl Load {
    pub(super) fn new(settings: &Settings, from: Tier, pattern: Pattern) -> Result<Self> {
        Self::of(Data::new(Rig::new(settings, from)?, settings.size, pattern)?, from)
    }

    /// From spill on a tmpfs.
    pub(super) fn from_ram(settings: &Settings) -> Result<Self> {
        let (dir, size) = (&settings.ram_dir, settings.size);
        let has_room = |free| free >= size as u64;
        if !tiered_storage::probe(dir)
            .is_ok_and(|it| it.in_ram() && it.free_bytes().is_none_or(has_room))
        {
            let (dir, size) = (dir.display(), ByteSize(size as u64));
            let why = format!("{dir} is no tmpfs with {size} free; set --ram-dir or lower --size");
            return Err(Skipped(why).into());
        }
        need_ram(size.saturating_mul(if settings.device.is_host() { 2 } else { 1 }))?;
        let rig = Rig::spilling_to(settings, Tier::File, dir)?;
        Self::of(Data::new(rig, size, Pattern::new())?, Tier::File)
    }

    fn of(mut data: Data, from: Tier) -> Result<Self> {
        data.rewrite()?;
        Ok(Self { data, from })
    }
}

impl Side for Load {
    fn round(&mut self) -> Result<f64> {
        let Data { rig, buffers, .. } = &self.data;
        // A load keeps its source as a clean copy, so only the first of these writes anything.
        self.data.move_to(self.from)?;
        rig.wipe_device()?;
        rig.time(&[(self.from, Tier::Device)], self.data.len(), || rig.load(buffers))
    }

    fn verify(&mut self) -> Result {
        self.data.verify_on_device()
    }
}

/// From the device to a lower tier.
pub(super) struct Offload {
    data: Data,
    to: Tier,
}

impl Offload {
    pub(super) fn new(settings: &Settings, to: Tier, pattern: Pattern) -> Result<Self> {
        Ok(Self { data: Data::new(Rig::new(settings, to)?, settings.size, pattern)?, to })
    }
}

impl Side for Offload {
    fn round(&mut self) -> Result<f64> {
        self.data.rewrite()?;
        let data = &self.data;
        data.rig.time(&[(Tier::Device, self.to)], data.len(), || data.move_to(self.to))
    }

    fn verify(&mut self) -> Result {
        self.data.rig.wipe_device()?;
        self.data.rig.load(&self.data.buffers)?;
        self.data.verify_on_device()
    }
}

/// What weights take of the host's budget once they have left the device. One round tells.
pub(super) fn stored_size(settings: &Settings) -> Result<Comparison> {
    let size = settings.size.min(1 << 30);
    let rig = Rig::with(settings, Budgets { device: size, host: size, stable: 0 }, |it| it)?;
    let mut data = Data::new(rig, size, Pattern::weights())?;
    data.rewrite()?;
    data.move_to(Tier::Host)?;
    let stats = || data.rig.store.stats();
    if !settles(|| stats().used(Tier::Device) == 0 && stats().plain(Tier::Host) >= size as u64) {
        return Err("the weights aren't on the host alone".into());
    }
    let [ours, theirs] =
        [stats().used(Tier::Host), size as u64].map(|bytes| Samples::new(vec![bytes as f64]));
    data.rig.wipe(size / PIECE, PIECE)?;
    data.verify_on_device()?;
    Ok(Comparison { unit: Unit::BYTES, ours, peer: "their plain size".into(), theirs })
}

/// From the device to a new safetensors file, until that is durable.
pub(super) struct Save {
    data: Data,
    dir: TempDir,
}

impl Save {
    const NAME: &str = "saved.safetensors";

    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let mut data = Data::new(Rig::new(settings, Tier::File)?, settings.size, Pattern::new())?;
        data.rewrite()?;
        Ok(Self { data, dir: tempfile::tempdir_in(&settings.dir)? })
    }
}

impl Side for Save {
    fn round(&mut self) -> Result<f64> {
        let (Data { rig, buffers, .. }, path) = (&self.data, self.dir.path().join(Self::NAME));
        let _ = fs::remove_file(&path);
        let save = (0..).zip(buffers).fold(rig.store.save(path), |save, (n, buffer)| {
            save.tensor(format!("layers.{n}"), DType::U8, [PIECE], buffer)
        });
        rig.time(&[(Tier::Device, Tier::File)], self.data.len(), || Ok(save.write().wait()?))
    }

    fn verify(&mut self) -> Result {
        let Data { rig, buffers, .. } = &self.data;
        let saved = rig.store.open_checkpoint(self.dir.path().join(Self::NAME))?;
        for (buffer, saved) in buffers.iter().zip(saved.buffers()) {
            buffer.swap(saved).wait()?;
        }
        drop(saved);
        self.data.verify_on_device()
    }
}
