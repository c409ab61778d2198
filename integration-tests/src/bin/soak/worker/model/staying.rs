//! A pass in which some buffers stay on the device, and the others stream beside them.

use device_backend::{DeviceMemory, Stream};
use fastrand::Rng;
use tiered_storage::{Choice, Item, Kept, Tier};

use super::{Model, read};
use crate::{
    Result,
    work::Work,
    worker::{
        budget,
        contents::{Contents, download, verify},
    },
};

impl Model {
    pub(in crate::worker) fn keep(
        &self,
        stream: &Stream,
        is_faulty: bool,
        rng: &mut Rng,
    ) -> Result {
        let layers = self.some_layers(rng);
        // Whole slices can be written to with no change to the layers.
        let buffers = layers.iter().map(|it| it.buffer().slice(0..it.matrix.bytes.len()));
        let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let item = |len: usize| Item { len: len.next_multiple_of(512) as u64, uses: 1 };
        let items: Vec<_> = buffers.iter().map(|it| item(it.len())).collect();
        let Choice { stays, window } = Choice::new(&items, budget::LEAST);
        let (staying, streaming): (Vec<_>, Vec<_>) = (0..layers.len()).partition(|&it| stays[it]);

        let asked: Vec<_> = staying.iter().map(|&it| buffers[it].clone()).collect();
        let kept = self.store.keep(&asked, window, stream)?;
        let unplaced = staying.iter().zip(&kept).filter(|it| it.1.is_none()).map(|it| it.0);
        for &index in streaming.iter().chain(unplaced) {
            read("a streamed layer", &buffers[index], &layers[index].matrix.bytes, stream)?;
        }
        // Kept memory must outlast a budget that falls.
        budget::change(&self.store, is_faulty, rng)?;

        let mut ended = Vec::new();
        for (&index, kept) in staying.iter().zip(kept) {
            let Some(kept) = kept else { continue };
            let (buffer, bytes) = (kept.buffer().clone(), &layers[index].matrix.bytes);
            if let Some(written) = use_and_end(kept, bytes, stream, is_faulty, rng)? {
                ended.push((buffer, written));
            }
        }
        ended.into_iter().try_for_each(|(buffer, written)| {
            buffer.move_to(if rng.bool() { Tier::Host } else { Tier::File }).wait()?;
            read("a buffer that was written while kept", &buffer, &written.bytes(), stream)?;
            Work::KeptWrites.count();
            Ok(())
        })
    }
}

/// Verifies the bytes at the address, and sometimes replaces them. Returns what it wrote.
fn use_and_end(
    kept: Kept,
    expected: &[u8],
    stream: &Stream,
    is_faulty: bool,
    rng: &mut Rng,
) -> Result<Option<Contents>> {
    let len = expected.len();
    // SAFETY: only blocking copies use the memory, and they end before `kept` does.
    let mut memory = unsafe { DeviceMemory::from_raw(stream.device(), kept.ptr(), len, ()) };
    verify("a kept buffer", &download(&memory, stream)?, expected)?;
    Work::KeptBuffers.count();
    let written = (rng.u32(..4) == 0).then(|| Contents { len, seed: rng.u64(..) });
    written.map_or(Ok(()), |it| it.write(&mut memory, stream))?;
    drop(memory);
    // A fingerprint that fails counts as a write.
    let was_written = kept.end()?;
    if was_written != written.is_some() && !(was_written && is_faulty) {
        return Err(format!("`Kept::end` was wrong about a write of {written:?}").into());
    }
    Ok(written)
}
