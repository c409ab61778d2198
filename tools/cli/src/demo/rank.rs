//! One process of `--ranks`: it streams its share, hands it to the next rank, and checks what the
//! rank before hands to it.

use std::{path::Path, time::Duration};

use device_backend::{Device, Stream};
use local_coll::{Error, FallbackKind, Group, TensorSpec};
use serde::{Deserialize, Serialize};
use tiered_storage::{Store, Tensor};

use super::{
    Result, budgets::Budgets, figures::Figures, footprint::Footprint, options::Options, passes,
    progress, shares, verify::Checker,
};
use crate::output;

/// What a rank tells the launcher, as JSON on its standard output.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// With the checksums of the whole model, in its order.
    Done(Box<Figures>, Vec<u32>),
    Failed(String),
    /// It failed because another rank did, whose error is the one to show.
    LostPeer(String),
}

pub(crate) fn serve(group: &str, rank: usize, options: &Options) -> Result {
    if rank != 0 {
        progress::hide();
    }
    let outcome = run(group, rank, options).unwrap_or_else(|error| match error.downcast_ref() {
        Some(Error::Died { .. } | Error::Left { .. } | Error::PeerFailed { .. }) => {
            Outcome::LostPeer(error.to_string())
        }
        _ => Outcome::Failed(error.to_string()),
    });
    output::print(&serde_json::to_string(&outcome)?)
}

fn run(group: &str, rank: usize, options: &Options) -> Result<Outcome> {
    let (path, budgets) = given(options).ok_or("a rank needs a checkpoint and both budgets")?;
    let (device, size) = (Device::auto()?, options.ranks);
    let stream = device.stream()?;
    // A peer's passes may take any time, and its death is noticed without a deadline.
    let mut group = Group::builder(group, rank, size).timeout(Duration::MAX).join()?;
    // The driver counts for the whole GPU, so no rank allocates until all have asked it.
    let before = Footprint::now(&device)?;
    group.barrier()?;

    let store = super::build_store(&device, budgets, options)?;
    let model = options.open(&store, path)?;
    let shares = shares::of(&model, size);
    group.barrier()?;
    let (passes, _) = passes::run(&store, shares[rank], &stream, options)?;
    let timed = store.stats();
    group.barrier()?;

    // A large send waits for its receive, so neighbours take turns. A rank then holds one tensor at
    // a time, and any budget that fits the largest is enough.
    let ring = Ring { group: &group, store: &store, stream: &stream };
    let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
    let sends_first = rank.is_multiple_of(2);
    if sends_first {
        ring.send(shares[rank], next)?;
    }
    let checked = ring.receive(shares[previous], previous)?;
    if !sends_first {
        ring.send(shares[rank], next)?;
    }

    // Rank 0 checked the last share, so that one is gathered first.
    let mut counts: Vec<_> = shares.iter().map(|share| share.len()).collect();
    counts.rotate_right(1);
    let mut checksums = vec![0; model.len()];
    group.all_gather_uneven_into(&checked, &mut checksums, &counts)?;
    checksums.rotate_left(counts[0]);

    let after = Footprint::now(&device)?;
    group.barrier()?;
    let (mut figures, channels) =
        (Figures::new(passes, &timed, &store.stats(), [before, after]), group.stats());
    figures.ipc_messages = channels.ipc_messages();
    let no_ipc =
        channels.fallbacks().iter().filter(|it| it.kind() == FallbackKind::MessagesThroughHost);
    figures.fallbacks.extend(no_ipc.map(ToString::to_string));
    Ok(Outcome::Done(Box::new(figures), checksums))
}

/// What the launcher has decided.
fn given(options: &Options) -> Option<(&Path, Budgets)> {
    let budgets = Budgets { device: options.device_budget?.0, host: options.host_budget?.0 };
    Some((options.checkpoint.as_deref()?, budgets))
}

/// Tensors go from device memory to device memory, each with its name as the key.
struct Ring<'a> {
    group: &'a Group,
    store: &'a Store,
    stream: &'a Stream,
}

impl Ring<'_> {
    fn send(&self, tensors: &[Tensor], to: usize) -> Result {
        let bar = progress::bar("Handing on".into(), shares::bytes(tensors));
        let _plan = self.store.schedule(tensors.iter().map(Tensor::buffer))?;
        for tensor in tensors {
            let lease = tensor.buffer().read(self.stream)?;
            self.group.sender(tensor.name(), to)?.send_device(
                &spec(tensor)?,
                &lease,
                self.stream,
            )?;
            bar.inc(lease.len() as u64);
        }
        Ok(())
    }

    /// Returns the CRC-32 of each tensor, once it has been compared with the checkpoint.
    fn receive(&self, tensors: &[Tensor], from: usize) -> Result<Vec<u32>> {
        let mut checker = Checker::new(self.stream, shares::bytes(tensors))?;
        let receive = |tensor: &Tensor| {
            // Memory from the store, so that what arrives counts against the budget too.
            let buffer = self.store.buffer(tensor.buffer().len())?;
            let mut lease = buffer.write(self.stream)?;
            let receiver = self.group.receiver(tensor.name(), from)?.expecting(spec(tensor)?);
            receiver.recv_device(&mut lease, self.stream)?;
            checker.check(tensor, &lease)
        };
        tensors.iter().map(receive).collect()
    }
}

fn spec(tensor: &Tensor) -> Result<TensorSpec> {
    let span = [tensor.buffer().len() * 8 / tensor.dtype().bits()];
    // A strided tensor goes as the row of elements that its buffer holds.
    TensorSpec::new(tensor.dtype(), if tensor.is_contiguous() { tensor.shape() } else { &span })
        .map_err(|error| format!("can't hand on tensor {:?}: {error}", tensor.name()).into())
}
