//! Our side of the cases that move 64 MiB buffers to the device, and away from it.

use std::fs;

use tempfile::TempDir;
use tiered_storage::{Buffer, DType, Tier};

use super::{contents::Contents, rig::Rig};
use crate::{
    Result,
    harness::{Settings, Side},
    pattern::PIECE,
};

/// A case's size in buffers whose content is known.
struct Data {
    buffers: Vec<Buffer>,
    rig: Rig,
    contents: Contents,
}

impl Data {
    fn new(settings: &Settings, other: Tier) -> Result<Self> {
        let rig = Rig::new(settings, other)?;
        let buffers = rig.buffers(settings.size / PIECE, PIECE)?;
        Ok(Self { buffers, contents: Contents::new(&rig)?, rig })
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
    pub(super) fn new(settings: &Settings, from: Tier) -> Result<Self> {
        let mut data = Data::new(settings, from)?;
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
    pub(super) fn new(settings: &Settings, to: Tier) -> Result<Self> {
        Ok(Self { data: Data::new(settings, to)?, to })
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

/// From the device to a new safetensors file, until that is durable.
pub(super) struct Save {
    data: Data,
    dir: TempDir,
}

impl Save {
    const NAME: &str = "saved.safetensors";

    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let mut data = Data::new(settings, Tier::File)?;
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
