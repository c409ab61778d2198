//! Budgets that are smaller than the model, hold its largest tensor, and fit the machine.

use device_backend::{ByteSize, Device};
use tiered_storage::Checkpoint;

use super::{Result, options::Options, shares};

/// More than this only lengthens the start, since the host tier must be pinned.
const MOST_BY_DEFAULT: u64 = 4 << 30;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Budgets {
    pub(crate) device: u64,
    pub(crate) host: u64,
}

impl Budgets {
    /// Takes the user's budgets, and fills in those that weren't given. They are each rank's.
    pub(crate) fn choose(model: &Checkpoint, options: &Options, device: &Device) -> Result<Self> {
        let (size, ranks) = (shares::most_bytes(model, options.ranks), options.ranks as u64);
        let (name, largest) = (model.tensors().iter())
            .map(|tensor| (tensor.name(), tensor.buffer().len() as u64))
            .max_by_key(|&(_, len)| len)
            .ok_or("the checkpoint has no tensors")?;

        let on_device = match options.device_budget {
            Some(ByteSize(given)) => given,
            None => default_device(size, largest, device.memory_info()?.free / ranks),
        };
        if on_device < largest {
            return Err(format!(
                "tensor {name:?} has {} ({largest} bytes), over the device budget of {} ({on_device} \
                 bytes); raise --device-budget",
                ByteSize(largest),
                ByteSize(on_device)
            )
            .into());
        }

        let free = Device::host().memory_info()?.free;
        let left = (free / ranks).checked_sub(if device.is_host() { on_device } else { 0 });
        let host = match options.host_budget {
            Some(ByteSize(given)) => given,
            None => default_host(size, on_device, left.unwrap_or(0)),
        };
        // Linux would grant the memory, and kill the process when it came to use it.
        if left.is_none_or(|left| host > left) {
            let each =
                if ranks > 1 { format!(", for each of {ranks} ranks,") } else { String::new() };
            return Err(format!(
                "budgets of {} on the device and {} on the host{each} don't fit in the {} of host \
                 memory that is free; lower them",
                ByteSize(on_device),
                ByteSize(host),
                ByteSize(free)
            )
            .into());
        }
        Ok(Self { device: on_device, host })
    }
}

fn default_device(size: u64, largest: u64, free: u64) -> u64 {
    // With room for the largest tensor twice, the next one loads while it is in use.
    let wanted = (2 * largest).clamp(size / 4, size / 2).min(MOST_BY_DEFAULT).min(free / 2);
    wanted.max(largest).max(1).next_multiple_of(step(size))
}

fn default_host(size: u64, on_device: u64, free: u64) -> u64 {
    // The two together stay under the model's size, so that every pass reaches the disk.
    let wanted = (size / 4).min(size.saturating_sub(on_device) / 2);
    wanted.min(MOST_BY_DEFAULT).min(free / 4) / step(size) * step(size)
}

/// Budgets are whole numbers of this, which makes them easy to read and a multiple of any block.
fn step(size: u64) -> u64 {
    if size >= 32 << 20 { 2 << 20 } else { 4 << 10 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_hold_the_largest_tensor_and_stay_under_the_model_and_the_free_memory() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let size = random.u64(1 << 20..2 << 20) << random.u32(..20);
            let largest = size * random.u64(1..=90) / 100;
            let free = largest + random.u64(8 << 20..1 << 36);
            let device = default_device(size, largest, free);
            let host = default_host(size, device, free - device);
            assert!(device >= largest, "{size} {largest} {free}");
            assert!(device + host < size.min(free), "{size} {largest} {free}");
        }
    }
}
