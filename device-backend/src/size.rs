//! Byte counts as people read and write them.

use std::{fmt, str::FromStr};

/// A number of bytes that prints and parses with a unit.
///
/// `KiB`, `MiB` and so on to `EiB` are powers of 1024, and so are the bare letters `k`, `m`, `g` and
/// `t`. `kB`, `MB`, `GB` and `TB` are powers of 1000. Case doesn't matter, and a fraction of a byte
/// is rounded down.
///
/// ```
/// use device_backend::ByteSize;
///
/// assert_eq!("1.5 GB".parse(), Ok(ByteSize(1_500_000_000)));
/// assert_eq!("8g".parse(), Ok(ByteSize(8 << 30)));
/// assert_eq!(ByteSize(3 << 29).to_string(), "1.50 GiB");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

/// Text that is not a [`ByteSize`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {reason}; write it like 512MiB, 1.5 GB, 8g or 4096")]
pub struct ParseSizeError {
    text: String,
    reason: &'static str,
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() / 10;
        let (unit, name) = (1u64 << (10 * power), UNITS[power as usize]);
        if self.0.is_multiple_of(unit) {
            f.pad(&format!("{} {name}", self.0 / unit))
        } else {
            f.pad(&format!("{:.2} {name}", self.0 as f64 / unit as f64))
        }
    }
}

impl FromStr for ByteSize {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse(text.trim())
            .map(Self)
            .map_err(|reason| ParseSizeError { text: text.chars().take(64).collect(), reason })
    }
}

fn parse(text: &str) -> Result<u64, &'static str> {
    const TOO_LARGE: &str = "it is too large";
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err("it doesn't start with a number");
    }
    let unit: u128 = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" if fraction.is_empty() => 1,
        "" | "b" => return Err("a fraction needs a unit"),
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        // Sizes print in these too.
        "pib" => 1 << 50,
        "eib" => 1 << 60,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err("its unit is unknown"),
    };
    // Integers throughout: a float would lose bytes above 2^53.
    let (mut scaled, mut scale) = (0u128, 1u128);
    for digit in whole.bytes() {
        scaled = scaled * 10 + u128::from(digit - b'0');
        u64::try_from(scaled).map_err(|_| TOO_LARGE)?;
    }
    for digit in fraction.bytes().take(18) {
        (scaled, scale) = (scaled * 10 + u128::from(digit - b'0'), scale * 10);
    }
    scaled.checked_mul(unit).and_then(|n| u64::try_from(n / scale).ok()).ok_or(TOO_LARGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_every_spelling() {
        for (text, bytes) in [
            ("0", 0),
            (" 4096 ", 4096),
            ("512MiB", 512 << 20),
            ("1.5 GB", 1_500_000_000),
            ("8g", 8 << 30),
            (".5K", 512),
            ("2Gi", 2 << 30),
            ("1.50 PiB", 3 << 49),
            ("15 EiB", 15 << 60),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused_with_the_text() {
        for text in ["", "GiB", "-1", "1.5", "1,5g", "1.2.3m", "8 gigs", "1e9", "16777216t", "."] {
            let error = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
        assert!("9".repeat(100).parse::<ByteSize>().is_err());
    }

    #[test]
    fn mutated_sizes_are_refused_or_print_as_text_that_parses() {
        let samples = ["4096", "512MiB", "1.5 GB", " .25k ", "16777215.999999999999999999999t"];
        crate::testing::fuzz::text(&samples, |text| {
            let Ok(ByteSize(bytes)) = text.parse() else { return false };
            assert_eq!(bytes.to_string().parse(), Ok(ByteSize(bytes)));
            // Printing keeps two decimals, which can round the very largest out of range.
            let printed = ByteSize(bytes.min(15 << 60));
            let ByteSize(again) = printed.to_string().parse().unwrap();
            assert!(again.abs_diff(printed.0) <= printed.0 / 200 + 1);
            true
        });
    }

    #[test]
    fn sizes_print_in_their_largest_unit() {
        for (bytes, text) in [(0, "0 B"), (1023, "1023 B"), (4097, "4.00 KiB"), (1 << 30, "1 GiB")]
        {
            assert_eq!(ByteSize(bytes).to_string(), text);
        }
    }
}
