//! Our side of `derived/*`: derive one buffer from a file, and load it.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use memlane_cli::scratch::Generated;
use tiered_storage::{Buffer, DType, Tier};

use super::{
    checkpoint::Cached,
    rig::{Rig, need_ram},
};
use crate::{
    Result,
    harness::{Settings, Side},
    raw::drop_from_cache,
};

/// Where the bytes start: inside a block, as a checkpoint's tensors do.
const START: usize = 1000;
const EXPERT: usize = 3 << 20;
/// 8,192 values of 16 bits, and the second of two ranks' share of them.
const ROW: usize = 16 << 10;
const SHARD: Range<usize> = ROW / 2..ROW;

#[derive(Clone, Copy)]
pub(super) enum Cut {
    /// Ranges that are joined in another order than the file's.
    Experts,
    /// Half of each row. The figure counts whole rows, since the gaps are read too.
    Columns,
}

pub(super) struct DeriveAndLoad {
    /// What the last round loaded.
    buffer: Option<Buffer>,
    rig: Rig,
    file: Generated,
    cut: Cut,
    cached: Cached,
    /// The buffer's runs in the file.
    runs: Vec<Range<usize>>,
}

impl DeriveAndLoad {
    pub(super) fn new(settings: &Settings, cut: Cut, cached: Cached) -> Result<Self> {
        let (rig, dir) = (Rig::new(settings, Tier::File)?, &settings.dir);
        if cached == Cached::All {
            need_ram(settings.size.saturating_mul(if settings.device.is_host() { 2 } else { 1 }))?;
        }
        let file = Generated::write(dir, settings.size as u64, 1)
            .map_err(|error| format!("can't write a checkpoint in {}: {error}", dir.display()))?;
        let len = usize::try_from(file.file().metadata()?.len())?.min(settings.size) - START;
        let (step, part) = match cut {
            Cut::Experts => (EXPERT, 0..EXPERT),
            Cut::Columns => (ROW, SHARD),
        };
        let starts = (0..len / step).map(|index| START + index * step);
        let mut runs: Vec<_> = starts.map(|at| at + part.start..at + part.end).collect();
        if let Cut::Experts = cut {
            fastrand::Rng::with_seed(1).shuffle(&mut runs);
        }
        Ok(Self { buffer: None, rig, file, cut, cached, runs })
    }

    pub(super) fn file(&self) -> &File {
        self.file.file()
    }

    fn derive(&self) -> Result<Buffer> {
        let (store, path, rows) = (&self.rig.store, self.file.path(), self.runs.len());
        let wide = |range: &Range<usize>| range.start as u64..range.end as u64;
        Ok(match self.cut {
            Cut::Experts => store.concat(store.lend_file(path, self.runs.iter().map(wide))?)?,
            Cut::Columns => {
                let whole = store.lend_file(path, [wide(&(START..START + rows * ROW))])?;
                whole[0].as_tensor(DType::U8, &[rows, ROW])?.slice(1, SHARD)?.buffer().clone()
            }
        })
    }
}

impl Side for DeriveAndLoad {
    fn round(&mut self) -> Result<f64> {
        self.buffer = None;
        self.rig.wipe_device()?;
        if self.cached == Cached::Nothing {
            drop_from_cache(self.file.file())?;
        }
        let (bytes, mut buffer) = (self.runs.iter().map(Range::len).sum(), None);
        let speed = self.rig.time(&[(Tier::File, Tier::Device)], bytes, || {
            self.rig.load([&*buffer.insert(self.derive()?)])
        })?;
        self.buffer = buffer;
        Ok(match self.cut {
            Cut::Experts => speed,
            Cut::Columns => speed * ROW as f64 / SHARD.len() as f64,
        })
    }

    fn verify(&mut self) -> Result {
        let buffer = self.buffer.as_ref().filter(|it| it.state().is_in(Tier::Device));
        let (buffer, len) = (buffer.ok_or("nothing was loaded")?, self.runs[0].len());
        let (count, mut wanted) = ((16 * EXPERT) / len, vec![0; len]);
        let mut found = vec![0; count * len];
        for (runs, at) in self.runs.chunks(count).zip((0..).step_by(count * len)) {
            buffer.read_into(at, &mut found[..runs.len() * len])?;
            for (run, found) in runs.iter().zip(found.chunks(len)) {
                self.file().read_exact_at(&mut wanted, run.start as u64)?;
                if found != wanted {
                    return Err(format!("bytes {run:?} of the file were loaded wrongly").into());
                }
            }
        }
        Ok(())
    }
}
