//! Planned passes over a checkpoint of tiny tensors, a quarter of which fit on the device.

use std::time::Instant;

use safetensors::{Dtype, tensor::TensorView};
use tempfile::TempDir;
use tiered_storage::{Buffer, Plan};

use super::{Scale, lease_each};
use crate::{
    Result,
    harness::{Settings, Side},
    tiers::rig::{Budgets, Rig},
};

const LEN: usize = 512;
/// The tensors of a layer are neighbours in the file. As in a real model, neither the layers nor
/// the tensors of one are used in the file's order.
const LAYER: usize = 100;

pub(super) struct Passes {
    _plan: Plan,
    /// In their order of use.
    buffers: Vec<Buffer>,
    /// The number of each of those in the file.
    numbers: Vec<usize>,
    bytes: Vec<u8>,
    passes: usize,
    rig: Rig,
    _dir: TempDir,
}

impl Passes {
    pub(super) fn new(settings: &Settings, Scale { count, divisor }: Scale) -> Result<Self> {
        let name = |number: usize| format!("layers.{}.experts.{}", number / LAYER, number % LAYER);
        let mut bytes = vec![0; count * LEN];
        fastrand::fill(&mut bytes);
        let view =
            |(number, bytes)| Ok((name(number), TensorView::new(Dtype::U8, vec![LEN], bytes)?));
        let views = bytes.chunks(LEN).enumerate().map(view).collect::<Result<Vec<_>>>()?;
        let dir = tempfile::tempdir_in(&settings.dir)?;
        let path = dir.path().join("model.safetensors");
        safetensors::serialize_to_file(views, None, &path)?;

        let mut layers: Vec<_> = Vec::from_iter(0..count).chunks(LAYER).map(Vec::from).collect();
        layers.iter_mut().for_each(|layer| fastrand::shuffle(layer));
        fastrand::shuffle(&mut layers);
        let numbers = layers.concat();

        let budgets = Budgets { device: count / 4 * LEN, ..Budgets::default() };
        let rig = Rig::with(settings, budgets, |builder| builder)?;
        let model = rig.store.open_checkpoint(path)?;
        let buffers: Vec<_> = numbers.iter().map(|&it| model[&name(it)].buffer().clone()).collect();
        let plan = rig.store.schedule(&buffers)?;
        Ok(Self { _plan: plan, buffers, numbers, bytes, passes: divisor, rig, _dir: dir })
    }
}

impl Side for Passes {
    fn round(&mut self) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..self.passes {
            lease_each(&self.rig, self.buffers.iter())?;
        }
        Ok(start.elapsed().as_secs_f64() * 1e3)
    }

    fn verify(&mut self) -> Result {
        self.rig.verify_small(&self.buffers, |at| &self.bytes[self.numbers[at] * LEN..][..LEN])
    }
}
