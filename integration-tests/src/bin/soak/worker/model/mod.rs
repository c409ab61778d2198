//! A store that streams the run's checkpoint, in each of the ways that a model's pass can.

mod derived;
mod graphs;
mod plans;
mod rows;
mod staying;

use device_backend::{Device, Stream};
use fastrand::Rng;
use tiered_storage::{Buffer, Coding, Store, Tensor, Tier};

use super::{
    FOREVER, budget,
    contents::{download, verify},
    faults::Injector,
};
use crate::{
    Result,
    checkpoint::{self, LAYERS, Matrix},
    options::Assignment,
};

pub(super) struct Model {
    pub(super) store: Store,
    layers: Vec<Layer>,
}

struct Layer {
    tensor: Tensor,
    matrix: Matrix,
}

impl Model {
    pub(super) fn new(device: &Device, assignment: &Assignment, faults: &Injector) -> Result<Self> {
        let store = Store::builder(device)
            .device_budget(budget::LEAST)
            .stable_budget(128 << 20)
            // A rank keeps its settings, since their threads and descriptors would look like growth.
            .coding([Coding::Auto, Coding::Always, Coding::Never][assignment.rank % 3])
            .direct_io(assignment.rank.is_multiple_of(2))
            // A graph needs room here for every layer.
            .host_budget(12 << 20)
            .ring_size(3 << 20)
            .spill_dir(&assignment.dir)
            .lease_timeout(FOREVER)
            .io_faults(&faults.io)
            .build()?;
        let file = store.open_checkpoint(checkpoint::path(&assignment.dir))?;
        let layer = |matrix: Matrix| Layer { tensor: file[&matrix.name].clone(), matrix };
        Ok(Self { store, layers: (0..LAYERS).map(Matrix::of_layer).map(layer).collect() })
    }

    /// Some layers in a row. A few are first sent back to the file, or else no pass would read it.
    fn some_layers(&self, rng: &mut Rng) -> &[Layer] {
        let count = rng.usize(3..=LAYERS);
        let layers = &self.layers[rng.usize(..=LAYERS - count)..][..count];
        let evicted = layers.iter().filter(|_| rng.u32(..4) == 0).map(Layer::buffer);
        drop(self.store.move_to(evicted, Tier::File));
        layers
    }

    fn any_layer(&self, rng: &mut Rng) -> &Layer {
        &self.layers[rng.usize(..LAYERS)]
    }
}

impl Layer {
    fn buffer(&self) -> &Buffer {
        self.tensor.buffer()
    }
}

fn read(what: &str, buffer: &Buffer, expected: &[u8], stream: &Stream) -> Result {
    let lease = buffer.read(stream)?;
    let found = download(&lease, stream)?;
    lease.arrived().wait()?;
    verify(what, &found, expected)
}
