//! The permanent identifier of a mobile subscriber.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

const DIGIT_COUNTS: RangeInclusive<usize> = 6..=15;

/// An IMSI, or the digits of a SUPI. It is personal data, and must not appear in metric labels.
///
/// The value is the decimal digits after a leading 1, which preserves leading zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Imsi(u64);

impl Imsi {
    /// Creates an IMSI from 6 to 15 ASCII digits.
    pub fn from_digits(digits: &[u8]) -> Option<Self> {
        if !DIGIT_COUNTS.contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
            return None;
        }
        let append_digit = |value, digit: &u8| 10 * value + u64::from(digit - b'0');
        Some(Self(digits.iter().fold(1, append_digit)))
    }

    /// Whether `text` starts with `imsi:`, or with `imsi-` as a SUPI does.
    pub fn has_prefix(text: &str) -> bool {
        strip_prefix(text).is_some()
    }

    /// A unique integer for this IMSI.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}

fn strip_prefix(text: &str) -> Option<&str> {
    let (name, digits) = text.trim().split_once([':', '-'])?;
    let is_supi = digits.bytes().all(|byte| byte.is_ascii_digit());
    (name.eq_ignore_ascii_case("imsi") && (is_supi || text.contains(':'))).then(|| digits.trim())
}

/// Parses `imsi:DIGITS` or `imsi-DIGITS`.
impl FromStr for Imsi {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        strip_prefix(text)
            .and_then(|digits| Self::from_digits(digits.as_bytes()))
            .ok_or_else(|| {
                format!("`{text}` is not an IMSI of 6 to 15 digits, such as imsi:001010000000001")
            })
    }
}

/// Writes only the digits.
impl fmt::Display for Imsi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_string()[1..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsing_keeps_leading_zeros_and_rejects_other_text() {
        for text in [
            "imsi:001010000021309",
            " IMSI: 001010000021309",
            "imsi-001010000021309",
        ] {
            assert_eq!(text.parse::<Imsi>().unwrap().to_string(), "001010000021309");
        }
        for text in [
            "001010000021309",
            "imsi:",
            "imsi:12345",
            "imsi:0010100000213090",
            "imsi:+0101000",
        ] {
            assert!(text.parse::<Imsi>().is_err(), "{text}");
        }
    }
}
