//! Fingerprints on a device with no kernel for them: each chunk is copied to the host and summed.

use std::{
    slice,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use super::{Outcome, sum::sum};
use crate::{Address, Device, DevicePtr, PinnedMemory, Result, Stream, StreamId, sync::lock};

const CHUNK: usize = 4 << 20;

/// A pinned buffer for one chunk. One stream uses it at a time, so stream order keeps the chunks apart.
struct Staging {
    device: Device,
    /// Locked while chunks are queued, so that no other thread comes between a copy and its sum.
    memory: Mutex<PinnedMemory>,
}

/// Every staging buffer, with the stream that used it last. A buffer is idle if only this list holds
/// it.
static STAGINGS: Mutex<Vec<(StreamId, Arc<Staging>)>> = Mutex::new(Vec::new());

fn staging_for(stream: &Stream) -> Result<Arc<Staging>> {
    let device = stream.device();
    let mut all = lock(&STAGINGS);
    let is_idle = |it: &Arc<Staging>| it.device == *device && Arc::strong_count(it) == 1;
    let own = all.iter().position(|(user, _)| *user == stream.id());
    if let Some(at) = own.or_else(|| all.iter().position(|(_, it)| is_idle(it))) {
        all[at].0 = stream.id();
        return Ok(all[at].1.clone());
    }
    // Pinning takes the driver lock, whose holder may be waiting for the list.
    drop(all);
    let new = Arc::new(Staging { device: device.clone(), memory: device.pinned(CHUNK)?.into() });
    lock(&STAGINGS).push((stream.id(), new.clone()));
    Ok(new)
}

/// # Safety
///
/// As for [`Stream::fingerprint_raw`].
pub(super) unsafe fn queue(stream: &Stream, src: DevicePtr, len: usize) -> Result<Outcome> {
    let (staging, total) = (staging_for(stream)?, Arc::new(AtomicU64::new(0)));
    let memory = lock(&staging.memory);
    let host = DevicePtr::of_host(memory.host_ptr());
    let queued = (0..len).step_by(CHUNK).try_for_each(|offset| {
        let (len, total) = (CHUNK.min(len - offset), total.clone());
        let (to, from) = (Address::Host(host.as_ptr()), Address::Device(src.add(offset)));
        // SAFETY: the caller vouches for the source. The staging is never freed, and is this
        // stream's for as long as the outcome lives.
        unsafe { stream.copy_raw(to, from, len) }?;
        stream.call(move || {
            // SAFETY: the copy has ended, and the next one waits for this function.
            let chunk = unsafe { slice::from_raw_parts(host.as_ptr(), len) };
            total.fetch_add(sum(chunk, offset), SeqCst);
        })
    });
    drop(memory);
    // Even an error is reported only after the stream's work, since earlier chunks still use the
    // buffer.
    Ok(Box::new(move || {
        drop(staging);
        queued.map(|()| total.load(SeqCst))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Gate, pattern};

    #[test]
    fn streams_that_are_busy_at_once_have_a_staging_each() -> Result<()> {
        let (device, bytes) = (Device::host(), pattern(CHUNK + 1001, 1));
        let streams = [device.stream()?, device.stream()?];
        let mut memory = device.alloc(bytes.len())?;
        streams[0].write(&mut memory, &bytes)?;
        for _round in 0..2 {
            let gates = [Gate::hold(&streams[0])?, Gate::hold(&streams[1])?];
            // SAFETY: the memory outlives the waits below.
            let start = |skip: usize| unsafe {
                queue(&streams[skip % 2], memory.ptr().add(skip), bytes.len() - skip)
            };
            let outcomes = (0..4).map(start).collect::<Result<Vec<_>>>()?;
            gates.into_iter().for_each(Gate::open);
            streams.iter().try_for_each(Stream::synchronize)?;
            for (skip, outcome) in outcomes.into_iter().enumerate() {
                assert_eq!(outcome()?, sum(&bytes[skip..], 0));
            }
            assert_eq!(lock(&STAGINGS).len(), 2);
        }
        Ok(())
    }
}
