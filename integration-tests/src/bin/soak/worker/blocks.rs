//! A device pool that grows and shrinks, whose blocks pass between streams.

use device_backend::{Device, DeviceMemory, Stream};
use fastrand::Rng;
use pool_alloc::{Block, Pool};

use super::{contents::Contents, faults::cause};
use crate::Result;

const MOST_LIVE: usize = 16;

pub(super) struct Blocks {
    pool: Pool<DeviceMemory>,
    live: Vec<(Block<DeviceMemory>, Contents)>,
}

impl Blocks {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let pool = Pool::device(device).capacity(2 << 20).grow_by(2 << 20).grow_to(256 << 20);
        Ok(Self { pool: pool.build()?, live: Vec::new() })
    }

    pub(super) fn alloc(&self, len: usize, stream: &Stream) -> Result<Block<DeviceMemory>> {
        Ok(self.pool.alloc_on(len, stream)?)
    }

    pub(super) fn upload(&self, bytes: &[u8], stream: &Stream) -> Result<Block<DeviceMemory>> {
        let mut block = self.alloc(bytes.len(), stream)?;
        stream.write(&mut block, bytes)?;
        Ok(block)
    }

    pub(super) fn step(&mut self, stream: &Stream, rng: &mut Rng) -> Result {
        if rng.u32(..32) == 0 {
            self.pool.trim();
        }
        if rng.usize(..MOST_LIVE) >= self.live.len() {
            let contents = Contents::random(1 << 20, rng);
            self.live.push((self.upload(&contents.bytes(), stream)?, contents));
            return Ok(());
        }
        let (block, contents) = self.live.swap_remove(rng.usize(..self.live.len()));
        let copying = stream.copy(block, self.alloc(contents.len, stream)?);
        // A copy that is left in flight must not reach the memory's next owner.
        if rng.u32(..4) == 0 {
            return Ok(());
        }
        contents.verify_on("a block", &copying.wait().map_err(cause)?.1, stream)
    }
}
