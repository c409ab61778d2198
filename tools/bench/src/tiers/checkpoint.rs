//! Our side of `checkpoint-to-device` and `cached-to-device`: open a safetensors file and load all
//! of it.

use std::{fs::File, os::unix::fs::FileExt};

use memlane_cli::scratch::Generated;
use safetensors::tensor::Metadata;
use tiered_storage::{Checkpoint, Tier};

use super::rig::{Rig, need_ram};
use crate::{
    Result,
    harness::{Settings, Side},
    raw::drop_from_cache,
};

struct Expected {
    name: String,
    len: usize,
    crc: u32,
}

/// What the page cache has of the file when a round starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cached {
    Nothing,
    /// It has just been written and read, as after a download.
    All,
}

pub(super) struct OpenAndLoad {
    /// What the last round loaded.
    model: Option<Checkpoint>,
    rig: Rig,
    file: Generated,
    cached: Cached,
    tensors: Vec<Expected>,
}

impl OpenAndLoad {
    pub(super) fn new(settings: &Settings, cached: Cached) -> Result<Self> {
        let rig = Rig::new(settings, Tier::File)?;
        if cached == Cached::All {
            need_ram(settings.size.saturating_mul(if settings.device.is_host() { 2 } else { 1 }))?;
        }
        let dir = &settings.dir;
        let file = Generated::write(dir, settings.size as u64, 1)
            .map_err(|error| format!("can't write a checkpoint in {}: {error}", dir.display()))?;
        Ok(Self { model: None, rig, tensors: checksums(file.file())?, file, cached })
    }

    pub(super) fn file(&self) -> &File {
        self.file.file()
    }
}

impl Side for OpenAndLoad {
    fn round(&mut self) -> Result<f64> {
        let Self { model, rig, file, cached, tensors } = self;
        *model = None;
        rig.wipe_device()?;
        if *cached == Cached::Nothing {
            drop_from_cache(file.file())?;
        }
        let path = file.path();
        let bytes = tensors.iter().map(|tensor| tensor.len).sum();
        rig.time(&[(Tier::File, Tier::Device)], bytes, || {
            rig.load(model.insert(rig.store.open_checkpoint(path)?).buffers())
        })
    }

    fn verify(&mut self) -> Result {
        let model = self.model.as_ref().ok_or("no checkpoint was loaded")?;
        let longest = self.tensors.iter().map(|tensor| tensor.len).max().unwrap_or(0);
        let mut found = self.rig.stream.device().pinned(longest)?;
        for Expected { name, len, crc } in &self.tensors {
            let tensor = model.get(name).ok_or_else(|| format!("{name} is missing"))?;
            self.rig.read(tensor.buffer(), &mut found[..*len])?;
            if crc32fast::hash(&found[..*len]) != *crc {
                return Err(format!("{name} holds the wrong bytes").into());
            }
        }
        Ok(())
    }
}

/// Reads the file without our libraries, while it is still in the page cache.
fn checksums(file: &File) -> Result<Vec<Expected>> {
    let mut header_len = [0; 8];
    file.read_exact_at(&mut header_len, 0)?;
    let mut header = vec![0; usize::from_le_bytes(header_len)];
    file.read_exact_at(&mut header, 8)?;

    let (mut tensors, mut chunk) = (Vec::new(), vec![0; 1 << 20]);
    for (name, info) in serde_json::from_slice::<Metadata>(&header)?.tensors() {
        let (start, end) = info.data_offsets;
        let mut crc = crc32fast::Hasher::new();
        for at in (start..end).step_by(chunk.len()) {
            let len = chunk.len().min(end - at);
            file.read_exact_at(&mut chunk[..len], (8 + header.len() + at) as u64)?;
            crc.update(&chunk[..len]);
        }
        tensors.push(Expected { name, len: end - start, crc: crc.finalize() });
    }
    Ok(tensors)
}
