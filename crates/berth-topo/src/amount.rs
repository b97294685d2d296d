//! Quantities of resources, and how they are written.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

/// A number of cores, GPUs or custom units. Fixed point, so that shares add up exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct Amount(#[n(0)] pub u64);

impl Amount {
    /// Four decimals: a ten-thousandth of a core is far below any useful share.
    pub const PARTS: u64 = 10_000;
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(Self::PARTS);

    pub fn units(count: u64) -> Self {
        Self(count.saturating_mul(Self::PARTS))
    }

    pub fn whole(self) -> u64 {
        self.0 / Self::PARTS
    }

    /// What is left over after the whole units, in parts.
    pub fn fraction(self) -> u64 {
        self.0 % Self::PARTS
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / Self::PARTS as f64
    }
}

impl FromStr for Amount {
    type Err = String;

    /// Further decimals are cut, not rounded, so that three times `0.33333` fits into one.
    fn from_str(text: &str) -> Result<Self, String> {
        let (whole, decimals) = text.split_once('.').unwrap_or((text, ""));
        let digits = format!("{whole}{decimals}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(format!("`{text}` is not a number such as 4 or 0.25"));
        }
        match format!("{whole}{decimals:0<4.4}").parse() {
            Ok(0) if digits.bytes().any(|byte| byte != b'0') => Err("the smallest share is 0.0001".into()),
            Ok(parts) => Ok(Self(parts)),
            Err(_) => Err(format!("{text} is too large")),
        }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}.{:04}", self.whole(), self.fraction());
        f.write_str(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

/// A number of bytes, written in binary units: `4G` is 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let unit = text[number.len()..].to_ascii_uppercase();
        let not_a_size = || format!("`{text}` is not a size such as 500M or 4G");
        let count: Amount = number.trim().parse().map_err(|_| not_a_size())?;
        if unit.is_empty() && count != Amount::ZERO {
            // Slurm reads a bare number as megabytes, most other programs as bytes.
            return Err(format!("`{text}` needs a unit, as in {text}M or {text}G"));
        }
        let prefix = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
        let power = ["", "K", "M", "G", "T", "P"].iter().position(|known| *known == prefix);
        let bytes = (u128::from(count.0) << (10 * power.ok_or_else(not_a_size)?)) / u128::from(Amount::PARTS);
        i64::try_from(bytes).map(|bytes| Self(bytes as u64)).map_err(|_| format!("{text} is too large"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1);
        let number = format!("{:.1}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        write!(f, "{} {}", number.trim_end_matches(".0"), SIZE_UNITS[power])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_exact() {
        assert_eq!("0.25".parse(), Ok(Amount(2_500)));
        assert_eq!(".5".parse(), Ok(Amount(5_000)));
        assert_eq!("0.33333".parse(), Ok(Amount(3_333)));
        assert_eq!(Amount(100_000).to_string(), "10");
        assert_eq!(Amount::ZERO.to_string(), "0");
        for bad in ["", ".", "-1", "1e3", "0,5", "0.00001", "99999999999999999999"] {
            assert!(bad.parse::<Amount>().is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes_are_binary_and_need_a_unit() {
        for text in ["4G", "4GiB", "4gb", "4 G", "4096M"] {
            assert_eq!(text.parse(), Ok(Size(4 << 30)), "{text}");
        }
        assert_eq!("1.5K".parse(), Ok(Size(1536)));
        assert!("4000".parse::<Size>().unwrap_err().contains("needs a unit"));
        assert!("4X".parse::<Size>().is_err());
        assert!("99999999P".parse::<Size>().is_err());
        assert_eq!(Size(1536 << 20).to_string(), "1.5 GiB");
    }
}
