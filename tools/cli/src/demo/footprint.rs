//! The memory in use by the kernel's and the driver's count, which the store can't flatter.

use device_backend::Device;
use serde::{Deserialize, Serialize};

use crate::{Result, ram};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Footprint {
    /// The most that the process has had resident, if the kernel says.
    pub(crate) peak_rss: Option<u64>,
    /// What is in use on the whole GPU, by any process. The host backend has none.
    pub(crate) gpu: Option<u64>,
}

impl Footprint {
    pub(crate) fn now(device: &Device) -> Result<Self> {
        let info = (!device.is_host()).then(|| device.memory_info()).transpose()?;
        Ok(Self { peak_rss: ram::peak_resident(), gpu: info.map(|info| info.total - info.free) })
    }
}
