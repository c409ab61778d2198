//! Gathers of a layer's rows through a row cache.

use device_backend::{DeviceBuffer, Stream};
use fastrand::Rng;
use tiered_storage::{Error, Failed, IndexType, RowCache};

use super::{Layer, Model};
use crate::{
    Result,
    work::Work,
    worker::{
        blocks::Blocks,
        budget,
        contents::{download, verify},
    },
};

const MOST_SLOTS: usize = 8;

impl Model {
    pub(in crate::worker) fn gather(
        &self,
        blocks: &Blocks,
        streams: &[Stream; 2],
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let layer = self.any_layer(rng);
        let cache = self.row_cache(layer, rng)?;
        for _ in 0..8 {
            let (stream, count) = (&streams[rng.usize(..2)], rng.usize(1..=2 * MOST_SLOTS));
            let mut rows = Rows::random(layer, count, rng);
            let is_out_of_range = rng.u32(..8) == 0;
            if is_out_of_range {
                rows.indices[rng.usize(..count)] = layer.matrix.rows + rng.usize(..2);
            }
            let indices = blocks.upload(&rows.to_bytes(), stream)?;
            let out = blocks.alloc(count * layer.matrix.row_len, stream)?;
            let gathered = cache.gather(indices, IndexType::I64, out, stream).wait();
            let out = match gathered.map_err(Failed::into_parts) {
                Ok(_) if is_out_of_range => return Err("an index out of range passed".into()),
                Ok((_, out)) => out,
                Err((Error::NoSuchRow { .. }, Some((_, out)))) if is_out_of_range => out,
                Err((error, _)) => return Err(error.into()),
            };
            rows.verify(&out, stream)?;
            Work::RowGathers.count();
            match rng.u32(..16) {
                0 => cache.resize(rng.usize(..=MOST_SLOTS))?,
                1 => budget::change(&self.store, is_faulty, rng)?,
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn row_cache(&self, layer: &Layer, rng: &mut Rng) -> Result<RowCache> {
        Ok(self.store.row_cache(layer.buffer(), layer.matrix.row_len, rng.usize(..=MOST_SLOTS))?)
    }
}

/// The rows that one gather asks for.
pub(super) struct Rows<'a> {
    layer: &'a Layer,
    indices: Vec<usize>,
}

impl<'a> Rows<'a> {
    /// Half of them come from the first few rows, so that there are hits and repeats.
    pub(super) fn random(layer: &'a Layer, count: usize, rng: &mut Rng) -> Self {
        let ends = [layer.matrix.rows, layer.matrix.rows.min(MOST_SLOTS)];
        Self { layer, indices: (0..count).map(|at| rng.usize(..ends[at % 2])).collect() }
    }

    /// The indices, as `IndexType::I64`.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        self.indices.iter().flat_map(|&it| (it as u64).to_ne_bytes()).collect()
    }

    /// An index out of range gives a row of zeros.
    pub(super) fn verify(&self, out: &impl DeviceBuffer, stream: &Stream) -> Result {
        let (matrix, zeros) = (&self.layer.matrix, vec![0; self.layer.matrix.row_len]);
        let row = |&index: &usize| if index < matrix.rows { matrix.row(index) } else { &zeros };
        let expected = self.indices.iter().map(row).collect::<Vec<_>>().concat();
        verify("gathered rows", &download(out, stream)?, &expected)
    }
}
