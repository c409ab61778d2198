//! Owned memory on a device and on the host, and the way that it goes back to the driver.

pub(crate) mod buffer;
pub(crate) mod device_memory;
pub(crate) mod ipc;
pub(crate) mod mapping;
pub(crate) mod pinned;
pub(crate) mod pinner;
pub(crate) mod populate;
pub(crate) mod reclaim;
pub(crate) mod reservation;
