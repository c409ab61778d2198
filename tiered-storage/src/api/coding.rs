//! When a store codes its copies.

use std::str::FromStr;

use crate::Error;

/// Whether copies on the host and in spill files are kept in a
/// [lossless code](device_backend::codec), in which bf16 weights take about 0.67 of their size.
///
/// Coded bytes cross the link and the disk, so they arrive sooner, and a budget holds more of them.
/// A lease always sees plain bytes, and a saved checkpoint is always plain.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Coding {
    /// Codes buffers of 512 KiB and more that shrink by at least a tenth. Buffers that are
    /// repeatedly gathered, scattered or leased on the host stay plain.
    #[default]
    Auto,
    /// Codes every buffer that shrinks at all.
    Always,
    /// Codes no buffer.
    Never,
}

impl FromStr for Coding {
    type Err = Error;

    /// Takes `auto`, `always` or `never`.
    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(Error::Invalid(format!(
                "`coding` must be \"auto\", \"always\" or \"never\", not {text:?}"
            ))),
        }
    }
}
