//! The switch that turns device IPC off.

use std::env;

use crate::{DeviceError, Error, Result};

const VARIABLE: &str = "MEMLANE_DEVICE_IPC";

/// Whether the environment allows it.
pub(crate) fn is_allowed() -> Result<bool> {
    let value = env::var_os(VARIABLE).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "1" | "on" | "true" => Ok(true),
        "0" | "off" | "false" => Ok(false),
        other => {
            Err(Error::Invalid(format!("{VARIABLE} is {other:?}; set it to 0 or 1, or unset it")))
        }
    }
}

/// Refuses as a device without IPC would, so that the data takes the other route.
pub(crate) fn require(is_on: bool) -> Result<(), DeviceError> {
    is_on.then_some(()).ok_or_else(|| DeviceError::Unsupported {
        ability: "IPC",
        reason: format!("it is turned off, by {VARIABLE} or `device_ipc`"),
    })
}
