//! The timed part: every tensor comes to the device in turn, as in a forward pass.

use std::time::{Duration, Instant};

use device_backend::Stream;
use tiered_storage::{Plan, Store, Tensor};

use super::{Result, options::Options, progress, shares};

/// Returns each pass's time, and the plan, which goes on prefetching for as long as it is kept.
pub(crate) fn run(
    store: &Store,
    tensors: &[Tensor],
    stream: &Stream,
    options: &Options,
) -> Result<(Vec<Duration>, Plan)> {
    let (buffers, bytes) = (tensors.iter().map(Tensor::buffer), shares::bytes(tensors));
    let mut times = Vec::new();
    // Prefetching begins with the plan and never pauses, so neither does the clock.
    let mut start = Instant::now();
    let plan = store.schedule(buffers.clone())?;
    for pass in 1..=options.passes.get() {
        let bar = progress::bar(format!("Pass {pass} of {}", options.passes), bytes);
        for buffer in buffers.clone() {
            // A real program queues its kernels on `stream` while it holds the lease.
            if options.rewrite {
                drop(buffer.write(stream)?);
            } else {
                drop(buffer.read(stream)?);
            }
            bar.inc(buffer.len() as u64);
        }
        // A lease may be granted while its copy is still queued.
        stream.synchronize()?;
        let end = Instant::now();
        times.push(end - start);
        start = end;
    }
    Ok((times, plan))
}
