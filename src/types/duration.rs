//! Durations as text, such as `90s` or `1h 30m`.
//!
//! jiff parses and prints hours and smaller units. It gives calendar units no length without a
//! reference date, so their fixed lengths are defined here.

use std::time::Duration;

use jiff::fmt::friendly::{SpanParser, SpanPrinter};
use serde::{Deserialize, Deserializer, Serializer, de};

const SECONDS_PER_DAY: u32 = 86_400;
/// The spellings and length in seconds of each calendar unit. A month is 30.44 days, and a year
/// is 365.25 days.
const CALENDAR_UNITS: [(&[&str], u32); 4] = [
    (&["d", "day", "days"], SECONDS_PER_DAY),
    (&["w", "wk", "wks", "week", "weeks"], 7 * SECONDS_PER_DAY),
    (&["M", "month", "months"], 2_630_016),
    (&["y", "yr", "yrs", "year", "years"], 31_557_600),
];

/// The text is not a sequence of numbers with units, or its value overflows.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{0}` is not a valid duration; write it as 90s, 10m or 1h 30m")]
pub struct ParseDurationError(String);

/// Parses a sum of terms such as `1h 30m`, in any order. Whitespace is ignored.
pub fn parse_duration(text: &str) -> Result<Duration, ParseDurationError> {
    let compact: String = text.split_whitespace().collect();
    sum_terms(&compact).ok_or_else(|| ParseDurationError(text.into()))
}

fn sum_terms(mut text: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    if text == "0" {
        return Some(total);
    }
    loop {
        let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let unit_length = rest.find(|c: char| !c.is_alphabetic());
        let (unit, rest) = rest.split_at(unit_length.unwrap_or(rest.len()));
        total = total.checked_add(parse_term(number, unit)?)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

fn parse_term(number: &str, unit: &str) -> Option<Duration> {
    let calendar_unit = CALENDAR_UNITS
        .iter()
        .find(|(spellings, _)| spellings.contains(&unit));
    let (unit, multiplier) = calendar_unit.map_or((unit, 1), |&(_, seconds)| ("s", seconds));
    SpanParser::new()
        .parse_unsigned_duration(format!("{number}{unit}"))
        .ok()?
        .checked_mul(multiplier)
}

/// Formats the two largest units of `duration`, such as `1h 30m`, ignoring fractions of a second.
pub fn format_duration(duration: Duration) -> String {
    let text = format_exact(Duration::from_secs(duration.as_secs()));
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Formats `duration` so that [`parse_duration`] returns the same value.
fn format_exact(duration: Duration) -> String {
    let day_count = duration.as_secs() / u64::from(SECONDS_PER_DAY);
    let remainder = duration - Duration::from_secs(day_count * u64::from(SECONDS_PER_DAY));
    let remainder_text = SpanPrinter::new().unsigned_duration_to_string(&remainder);
    match day_count {
        0 => remainder_text,
        _ if remainder.is_zero() => format!("{day_count}d"),
        _ => format!("{day_count}d {remainder_text}"),
    }
}

/// Serializes a field marked `#[serde(with = "duration")]`.
pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format_exact(*duration))
}

/// Deserializes a field marked `#[serde(with = "duration")]`.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(deserializer)?).map_err(de::Error::custom)
}

/// The serde adapter for an `Option<Duration>` field that also has `#[serde(default)]`.
pub mod optional {
    use super::{Deserializer, Duration, Serializer};

    /// Serializes `Some` as text.
    pub fn serialize<S: Serializer>(
        duration: &Option<Duration>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        match duration {
            Some(duration) => super::serialize(duration, serializer),
            None => serializer.serialize_none(),
        }
    }

    /// Deserializes text as `Some`.
    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Duration>, D::Error> {
        super::deserialize(deserializer).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_accepts_every_unit_spelling_of_release_0_1() {
        let second = 1_000_000_000;
        for (spellings, nanoseconds) in [
            ("nanos nsec ns", 1),
            ("usec us µs", 1000),
            ("millis msec ms", 1_000_000),
            ("seconds second secs sec s", second),
            ("minutes minute mins min m", 60 * second),
            ("hours hour hrs hr h", 3600 * second),
            ("days day d", 86_400 * second),
            ("weeks week wks wk w", 604_800 * second),
            ("months month M", 2_630_016 * second),
            ("years year yrs yr y", 31_557_600 * second),
        ] {
            for unit in spellings.split(' ') {
                let expected = Duration::from_nanos(3 * nanoseconds);
                assert_eq!(parse_duration(&format!("3{unit}")), Ok(expected));
            }
        }
    }

    #[test]
    fn parse_sums_fractional_repeated_and_unordered_terms() {
        for (text, seconds) in [
            ("0", 0),
            (" 1 h 30 m ", 5400),
            ("30m1h", 5400),
            ("1.5h 10s", 5410),
            ("1.5d", 129_600),
            ("1m 1m", 120),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
        }
    }

    #[test]
    fn parse_rejects_malformed_and_overflowing_text() {
        let overflow = "99999999999999999y";
        for text in [
            "", "10", "h", "-1h", "1h ago", "1h 5", "1,5h", "1.s", overflow,
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn format_keeps_the_two_largest_units() {
        for (seconds, expected) in [
            (0, "0s"),
            (5405, "1h 30m"),
            (86_400, "1d"),
            (90_061, "1d 1h"),
        ] {
            assert_eq!(format_duration(Duration::from_secs(seconds)), expected);
        }
    }

    #[test]
    fn exact_format_round_trips() {
        for duration in [
            Duration::ZERO,
            Duration::new(90_061, 1_002_003),
            Duration::MAX,
        ] {
            assert_eq!(parse_duration(&format_exact(duration)), Ok(duration));
        }
    }
}
