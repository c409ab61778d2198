//! What a rank makes at its first call on a device, and the routes that the ranks agree on there.

use std::{fmt, mem, sync::Arc};

use device_backend::{Device, Stream, drop_later, freeing_later};

use super::{blocks::Blocks, probe::Means, work::Work};
use crate::{
    DType, DeviceError, Error, FallbackKind, Op, Result,
    call::Call,
    memory::Memory,
    transport::shm::{HostMember, Link},
};

pub(super) struct DeviceState {
    member: Arc<HostMember>,
    device: Device,
    /// `None` only while it is dropped.
    held: Option<DeviceResources>,
    /// Whether every rank has a kernel to reduce exported blocks with.
    has_kernel: bool,
}

struct DeviceResources {
    stream: Stream,
    exported: Option<Blocks>,
    /// Made by the first call that needs them.
    shared: Option<Blocks>,
}

impl DeviceState {
    pub(super) fn new(link: &mut Link, device: &Device) -> Result<Self> {
        // Frees are deferred, so that an error isn't delayed by a free that waits for other streams'
        // kernels.
        freeing_later(|| Self::agree_on_routes(link, device))
    }

    fn agree_on_routes(link: &mut Link, device: &Device) -> Result<Self> {
        let (member, stream) = (link.member.clone(), device.stream()?);
        let fallbacks = &member.counters.fallbacks;
        let (exported, has_kernel) = match try_exported(link, &stream)? {
            Err(reason) => {
                fallbacks.note(FallbackKind::CollectivesThroughHost, reason);
                fallbacks.note_quietly(
                    FallbackKind::CpuReductions,
                    "the data is staged on the host".into(),
                );
                (None, false)
            }
            Ok((blocks, Err(reason))) => {
                fallbacks.note(FallbackKind::CpuReductions, reason);
                (Some(blocks), false)
            }
            Ok((blocks, Ok(()))) => (Some(blocks), true),
        };
        let held = Some(DeviceResources { stream, exported, shared: None });
        Ok(Self { member, device: device.clone(), held, has_kernel })
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    /// The group's own stream, and the blocks that this call goes through.
    pub(super) fn route(&mut self, link: &mut Link, call: Call) -> Result<(&Stream, &Blocks)> {
        let DeviceResources { stream, exported, shared } =
            self.held.as_mut().expect("it isn't dropped");
        let blocks = match (exported, shared) {
            (Some(blocks), _) if self.has_kernel || !call.reduces() => blocks,
            (_, Some(blocks)) => blocks,
            (_, none) => none.insert(freeing_later(|| Blocks::shared(link, &self.device))?),
        };
        Ok((stream, blocks))
    }
}

/// What all ranks have, or else why some rank lacks it.
type Agreed<T> = Result<T, String>;

/// Exported blocks that every rank has read a pattern from, and whether a kernel can reduce them.
fn try_exported(link: &mut Link, stream: &Stream) -> Result<Agreed<(Blocks, Agreed<()>)>> {
    let blocks = match Blocks::exported(link, stream.device())? {
        Ok(blocks) => blocks,
        Err(reason) => return Ok(Err(reason)),
    };
    let kernel = try_kernel(link, stream, &blocks)?;
    let mut means = vec![Means::CopyEngine];
    means.extend(stream.device().has_kernels().then_some(Means::CopyKernel));
    means.extend(kernel.is_ok().then_some(Means::ReduceKernel));
    Ok(blocks.probe(link, stream, &means)?.map(|()| (blocks, kernel)))
}

/// Whether every rank has the reduce kernel, which a backend shows only by running it.
fn try_kernel(link: &mut Link, stream: &Stream, blocks: &Blocks) -> Result<Agreed<()>> {
    let (mut work, byte) = (Work::new(stream), blocks.half(link.rank, 0).part(0, 1));
    let outcome = match work.reduce(byte, [byte.readable()].into_iter(), DType::U8, Op::Sum) {
        Err(Error::Device(error @ DeviceError::Unsupported { .. })) => Err(error.to_string()),
        other => Ok(other?),
    };
    work.finish(link)?;
    link.agree(outcome, "reduce on its device")
}

impl Drop for DeviceState {
    fn drop(&mut self) {
        match self.member.is_inherited() {
            // A forked child may not call the driver.
            true => mem::forget(self.held.take()),
            // A free waits for every kernel, also for one that has just made a call time out.
            false => drop_later(self.held.take()),
        }
    }
}

impl fmt::Debug for DeviceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceState").field("device", &self.device).finish_non_exhaustive()
    }
}
