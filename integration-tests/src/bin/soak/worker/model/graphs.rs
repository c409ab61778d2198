//! A pass and a gather of rows that are captured in one graph, and replayed.

use device_backend::{Address, DeviceMemory, Graph, Stream};
use fastrand::Rng;
use tiered_storage::{Gather, IndexType, Recording, RowCache};

use super::{Layer, Model, rows::Rows};
use crate::{
    Result,
    work::Work,
    worker::{
        budget,
        contents::{download, verify},
    },
};

const GATHERED: usize = 6;

/// What the graph knows only by address.
struct Memory {
    /// In place of kernels, the graph copies each layer here.
    layers: DeviceMemory,
    indices: DeviceMemory,
    rows: DeviceMemory,
}

impl Model {
    pub(in crate::worker) fn replay(
        &self,
        streams: &[Stream; 2],
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let (device, layers) = (self.store.device(), self.some_layers(rng));
        let expected = layers.iter().map(|it| &*it.matrix.bytes).collect::<Vec<_>>().concat();
        let table = self.any_layer(rng);
        let cache = Some(self.row_cache(table, rng)?).filter(RowCache::is_capturable);
        let mut memory = Memory {
            layers: device.alloc(expected.len())?,
            indices: device.alloc(GATHERED * IndexType::I64.size())?,
            rows: device.alloc(GATHERED * table.matrix.row_len)?,
        };
        let (recording, graph) = self.capture(layers, cache.as_ref(), &memory, rng)?;

        // The host backend takes turns between two orders of a graph's nodes.
        for _ in 0..2 {
            let (stream, rows) = (&streams[rng.usize(..2)], Rows::random(table, GATHERED, rng));
            stream.write(&mut memory.indices, &rows.to_bytes())?;
            stream.write(&mut memory.layers, &vec![0; expected.len()])?;
            let bracket = cache.as_ref().map(|it| it.replay(stream)).transpose()?;
            // SAFETY: the launch is inside both brackets, and the memory outlives the wait below.
            let replayed = recording.replay(stream, || unsafe { graph.launch(stream) });
            drop(bracket);
            stream.synchronize()?;
            replayed.wait()?;

            verify("a replayed pass", &download(&memory.layers, stream)?, &expected)?;
            Work::GraphReplays.count();
            if let Some(cache) = &cache {
                cache.check()?;
                rows.verify(&memory.rows, stream)?;
                Work::CapturedGathers.count();
            }
            // Neither call may give away memory that the graph uses.
            budget::change(&self.store, is_faulty, rng)?;
            self.store.trim().wait()?;
        }
        Ok(())
    }

    fn capture(
        &self,
        layers: &[Layer],
        cache: Option<&RowCache>,
        memory: &Memory,
        rng: &mut Rng,
    ) -> Result<(Recording, Graph)> {
        // Other steps leave work in flight that still marks the worker's streams.
        let stream = self.store.device().stream()?;
        // SAFETY: the stream is new, and gets only the store's loads, raw copies and a gather.
        let capturing = unsafe { stream.begin_capture() }?;
        let capture = self.store.capture(&stream, rng.usize(1..=4) * (128 << 10))?;
        capture.plan(layers.iter().map(Layer::buffer), 1)?;
        let mut offset = 0;
        for layer in layers {
            let read = capture.read(layer.buffer())?;
            let [to, from] = [memory.layers.ptr().add(offset), read.ptr()].map(Address::Device);
            // SAFETY: the read is alive, and the memory has room for all layers.
            unsafe { stream.copy_raw(to, from, read.len()) }?;
            offset += read.len();
        }
        if let Some(cache) = cache {
            let gather =
                Gather::new(memory.indices.ptr(), IndexType::I64, GATHERED, memory.rows.ptr());
            // SAFETY: the graph is launched only in the cache's bracket, while the memory lives.
            unsafe { cache.gather_captured(&gather, stream.raw()) }?;
        }
        Ok((capture.finish()?, capturing.end()?))
    }
}
