//! Memory budgets, as sizes or percentages, and how much memory to leave free beside one.

use std::str::FromStr;

use crate::{ByteSize, Device, MemoryInfo, ParseSizeError, Result};

/// A share is counted in millionths.
const WHOLE: u64 = 1_000_000;

/// A size, or a share of all of a device's memory.
///
/// The host's memory is that of [`Device::host`], which counts no more than the limit of this
/// process's control group.
///
/// ```
/// use device_backend::{Budget, Device};
///
/// let host = Device::host();
/// assert_eq!("8g".parse::<Budget>()?.on(&host)?, 8 << 30);
/// assert_eq!("50%".parse::<Budget>()?.on(&host)?, host.memory_info()?.total / 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Budget(Amount);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Amount {
    Bytes(u64),
    Share(u64),
}

impl Budget {
    /// Returns the budget in bytes on `device`.
    ///
    /// # Errors
    ///
    /// Fails if the budget is a share and the device can't report its memory.
    pub fn on(self, device: &Device) -> Result<u64> {
        Ok(match self.0 {
            Amount::Bytes(bytes) => bytes,
            Amount::Share(share) => {
                let total = device.memory_info()?.total;
                total / WHOLE * share + total % WHOLE * share / WHOLE
            }
        })
    }
}

impl From<u64> for Budget {
    fn from(bytes: u64) -> Self {
        Self(Amount::Bytes(bytes))
    }
}

impl FromStr for Budget {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some(percent) = text.trim().strip_suffix('%') else {
            return text.parse().map(|ByteSize(bytes)| bytes.into());
        };
        let percent = percent.trim_end().parse::<f64>().ok();
        let percent = percent.filter(|it| (0.0..=100.0).contains(it));
        let percent = percent.ok_or_else(|| ParseSizeError::new(text, "a share is 0% to 100%"))?;
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "in range")]
        Ok(Self(Amount::Share((percent * (WHOLE / 100) as f64).round() as u64)))
    }
}

impl MemoryInfo {
    /// How many bytes to leave free for the rest of a program: an eighth of the memory, and at least
    /// 512 MiB unless that is over a quarter.
    pub fn headroom(&self) -> u64 {
        (self.total / 8).max((self.total / 4).min(512 << 20))
    }

    /// How many bytes to leave free for the driver and its libraries alone, in a program that announces
    /// its own large allocations: a thirty-second of the memory, from 512 MiB to 2 GiB.
    pub fn least_headroom(&self) -> u64 {
        (self.total / 32).clamp(512 << 20, 2 << 30).min(self.headroom())
    }

    /// How many bytes are free beyond the [headroom](Self::headroom).
    pub fn spare(&self) -> u64 {
        self.free.saturating_sub(self.headroom())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_parse_up_to_the_whole() {
        for (text, share) in [("80%", 800_000), (" 12.5 % ", 125_000), ("100%", WHOLE), ("0%", 0)] {
            assert_eq!(text.parse(), Ok(Budget(Amount::Share(share))));
        }
        for text in ["%", "101%", "-1%", "nan%", "inf%", "80%%", "8g%", "0.8"] {
            let error = text.parse::<Budget>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
    }

    #[test]
    fn the_headroom_is_never_spared() {
        let spare = |free: u64, total: u64| MemoryInfo::new(free << 20, total << 20).spare() >> 20;
        assert_eq!([spare(60_000, 80_000), spare(9000, 80_000)], [50_000, 0]);
        assert_eq!([spare(3000, 3000), spare(400, 400)], [3000 - 512, 300]);
    }
}
