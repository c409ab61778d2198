//! Tests each device's coding kernels on a known pattern before they are used.

use std::sync::Mutex;

use super::{Gpu, LIMITS, slots::Slots};
use crate::{
    Device, Error, Result, Stream,
    backend::CodecKernels,
    codec::{
        BLOCK, Header, Queued,
        header::{SHAPES, Shape},
    },
    contract::ability::CODING,
    sync::lock,
};

/// The devices that have been tried, with their verdicts. Even one that failed keeps its memory.
static TRIED: Mutex<Vec<(Device, Gpu, Result<()>)>> = Mutex::new(Vec::new());

/// The kind of each block of the pattern.
const KINDS: [u8; 7] = [1, 2, Header::PLAIN.kind, 3, 4, Header::ZEROS.kind, 5];
const LEN: usize = KINDS.len() * BLOCK + 77;

impl Gpu {
    /// Tests the device's `kernels`, once, and returns them if they pass.
    pub(in crate::codec) fn if_trusted(
        device: &Device,
        kernels: &dyn CodecKernels,
    ) -> Result<Self> {
        if let Some(gpu) = kernels.wrapped().map(Device::coder).transpose()?.and_then(|it| it.gpu) {
            return Ok(gpu);
        }
        if let Some((_, gpu, verdict)) = lock(&TRIED).iter().find(|(tried, ..)| tried == device) {
            return verdict.clone().map(|()| gpu.clone());
        }
        // `TRIED` isn't locked here, since pinning takes the driver lock. Threads that race only repeat
        // the test.
        let gpu = Self { slots: Slots::new(device), limits: LIMITS };
        let verdict = gpu.first_mistake(&device.stream()?)?.map_or(Ok(()), |kernel| {
            let reason = format!("{kernel} got a known pattern wrong on {}", device.description());
            Err(Error::Unsupported { ability: CODING, reason })
        });
        lock(&TRIED).push((device.clone(), gpu.clone(), verdict.clone()));
        verdict.map(|()| gpu)
    }

    /// Names the first kernel whose result isn't the CPU's. The pattern lies in slots, so that the
    /// trial frees nothing.
    fn first_mistake(&self, stream: &Stream) -> Result<Option<&'static str>> {
        let (pattern, mut plain) = (pattern(), self.slots.pinned(LEN, 0)?);
        let mut memory = self.slots.pinned(LEN, 0xa5)?;
        plain.bytes().copy_from_slice(&pattern);

        // SAFETY: slots are aligned, and outlive the wait.
        let recipe = ended(stream, unsafe { self.survey(stream, plain.device_ptr(), LEN) })?;
        let expected = recipe.and_then(|recipe| {
            let mut stored = vec![0; recipe.layout().stored_len()];
            recipe.encode(&pattern, 0..stored.len(), &mut stored).ok()?;
            recipe.headers().iter().map(|it| it.kind).eq(KINDS).then_some((recipe, stored))
        });
        let Some((recipe, stored)) = expected else { return Ok(Some("the survey")) };

        let (layout, out) = (recipe.layout(), memory.device_ptr().add(recipe.layout().saved()));
        // SAFETY: as above, and the stored bytes end with the slot.
        let queued =
            unsafe { self.encode(stream, plain.device_ptr(), &recipe, 0..stored.len(), out) };
        if ended(stream, queued)?.is_none() || memory.bytes()[layout.saved()..] != stored {
            return Ok(Some("the encoder"));
        }

        // SAFETY: as above.
        let expanded = ended(stream, unsafe { self.expand(stream, memory.device_ptr(), layout) })?;
        Ok((expanded.is_none() || memory.bytes() != pattern).then_some("the decoder"))
    }
}

/// Waits for work. A driver's failure is an error, and one that the kernel reports is `None`.
fn ended<T>(stream: &Stream, work: Queued<T>) -> Result<Option<T>> {
    stream.synchronize()?;
    if work.is_queued() { Ok(work.outcome().ok()) } else { work.outcome().map(Some) }
}

/// Noise, in which each symbol is half as common as the one before, so that every level has some.
pub(crate) fn pattern() -> Vec<u8> {
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 32) as u32
    };
    let mut bytes: Vec<_> = (0..LEN).map(|_| random().to_le_bytes()[3]).collect();
    for (block, kind) in bytes.chunks_exact_mut(BLOCK).zip(KINDS) {
        let Some(shape) = usize::from(kind).checked_sub(1) else {
            block.fill(0);
            continue;
        };
        let Some(&Shape { width, extra }) = SHAPES.get(shape) else { continue };
        // The symbol lies below the sign.
        let at = 8 * width + extra - 9;
        for value in block.chunks_exact_mut(width) {
            let symbol = 15 - random().leading_zeros().min(15);
            let bits = random() & !(0xff >> extra << at) | symbol << at;
            value.copy_from_slice(&bits.to_le_bytes()[..width]);
        }
    }
    bytes
}
