//! Byte counts as people read and write them.

use std::{
    fmt,
    iter::{repeat, repeat_n},
    str::FromStr,
};

/// A number of bytes that prints and parses with a unit.
///
/// `KiB`, `MiB` and so on to `EiB` are powers of 1024, and so are the bare letters `k`, `m`, `g` and
/// `t`. `kB`, `MB`, `GB` and `TB` are powers of 1000. Case doesn't matter, and the number may have
/// an exponent. A fraction of a byte is rounded down, except that a small one such as `1.5` is
/// refused, since its unit was surely forgotten.
///
/// ```
/// use device_backend::ByteSize;
///
/// assert_eq!("1.5 GB".parse(), Ok(ByteSize(1_500_000_000)));
/// assert_eq!("8g".parse(), Ok(ByteSize(8 << 30)));
/// assert_eq!("2e9".parse(), Ok(ByteSize(2_000_000_000)));
/// assert_eq!(ByteSize(3 << 29).to_string(), "1.50 GiB");
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

/// Text that is not a [`ByteSize`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ParseSizeError {
    text: String,
    reason: &'static str,
}

impl ParseSizeError {
    pub(crate) fn new(text: &str, reason: &'static str) -> Self {
        Self { text: text.chars().take(64).collect(), reason }
    }
}

impl fmt::Display for ParseSizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { text, reason } = self;
        write!(f, "{text:?} is not a size: {reason}; write it like 512MiB, 1.5 GB, 8g or 4096")
    }
}

impl std::error::Error for ParseSizeError {}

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
        parse(text.trim()).map(Self).map_err(|reason| ParseSizeError::new(text, reason))
    }
}

fn parse(text: &str) -> Result<u64, &'static str> {
    const TOO_LARGE: &str = "it is too large";
    const DECIMALS: u32 = 18;
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return Err("it doesn't start with a number");
    }
    let (exponent, unit) = split_exponent(unit)?;
    let unit: u128 = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        // `Display` uses these units, so they must parse too.
        "pib" => 1 << 50,
        "eib" => 1 << 60,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err("its unit is unknown"),
    };
    // Integers throughout: a float would lose bytes above 2^53.
    let point = whole.len().saturating_add_signed(exponent.into());
    let zeros = (-isize::from(exponent)).max(0).unsigned_abs().saturating_sub(whole.len());
    let written = whole.bytes().chain(fraction.bytes()).map(|digit| u128::from(digit - b'0'));
    let mut digits = repeat_n(0, zeros).chain(written).chain(repeat(0));
    let mut whole = 0u128;
    for digit in digits.by_ref().take(point) {
        whole = whole * 10 + digit;
        u64::try_from(whole).map_err(|_| TOO_LARGE)?;
    }
    let fraction = digits.take(DECIMALS as usize).fold(0, |sum, digit| sum * 10 + digit);
    if unit == 1 && fraction != 0 && whole < 1024 {
        return Err("a fraction needs a unit");
    }
    u64::try_from(whole * unit + fraction * unit / 10u128.pow(DECIMALS)).map_err(|_| TOO_LARGE)
}

/// Splits an exponent such as `e9` or `E+16` from the unit after it. The `E` of `EiB` starts none.
fn split_exponent(text: &str) -> Result<(i8, &str), &'static str> {
    let Some(signed) = text.strip_prefix(['e', 'E']) else { return Ok((0, text)) };
    let digits = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    let unit = digits.trim_start_matches(|c: char| c.is_ascii_digit());
    if unit.len() == digits.len() {
        return Ok((0, text));
    }
    let exponent = signed[..signed.len() - unit.len()].parse();
    Ok((exponent.map_err(|_| "its exponent is out of range")?, unit))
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
            ("1EiB", 1 << 60),
            ("2e9", 2_000_000_000),
            ("1.25E+16", 12_500_000_000_000_000),
            ("5e-3 GB", 5_000_000),
            ("1500e-3k", 1536),
            ("0.0", 0),
            ("1610612736.0", 3 << 29),
            ("322122547.2", 322_122_547),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused_with_the_text() {
        let exponents = ["1e", "e9", "1e+", "1e20", "1e999", "1e-3", "1e9.5", "inf", "nan"];
        let others = ["", "GiB", "-1", "1.5", "1,5g", "1.2.3m", "8 gigs", "16777216t", "."];
        for text in exponents.into_iter().chain(others) {
            let error = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(error.contains(&format!("{text:?}")), "{error}");
        }
        assert!("9".repeat(100).parse::<ByteSize>().is_err());
    }

    #[test]
    fn mutated_sizes_are_refused_or_print_as_text_that_parses() {
        let samples = ["4096", "512MiB", "1.5e3 GB", " .25k ", "16777215.999999999999999999999t"];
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
