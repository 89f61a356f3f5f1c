//! Parses the numbers and times in the cells of a sensor CSV file.

use anyhow::{Context, Result, bail};

use crate::protocol::payload::parse_number;
use crate::types::text::sanitize_text;

const MISSING_VALUES: [&str; 7] = ["", "na", "n/a", "nan", "null", "none", "-"];
const MAX_MAGNITUDE: f64 = 1e12;
/// A larger Unix time is in milliseconds.
const MAX_UNIX_SECONDS: f64 = 1e11;

/// The character before a number's fraction. The other one may group thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    /// Returns the mark that `cell` must be using, if only one gives a valid number.
    pub fn detect(cell: &str) -> Option<Self> {
        if !cell.contains(['.', ',']) {
            return None;
        }
        match (
            Self::Point.parse_number(cell),
            Self::Comma.parse_number(cell),
        ) {
            (Some(_), None) => Some(Self::Point),
            (None, Some(_)) => Some(Self::Comma),
            _ => None,
        }
    }

    fn parse_number(self, cell: &str) -> Option<f64> {
        let [mark, separator] = if self == Self::Point {
            ['.', ',']
        } else {
            [',', '.']
        };
        let (integer, fraction) = cell.split_once(mark).unwrap_or((cell, ""));
        if fraction.contains([mark, separator])
            || integer.contains(separator) && !has_valid_groups(integer, separator)
        {
            return None;
        }
        let normalized = cell.replace(separator, "").replace(mark, ".");
        parse_number(&normalized).map(|(value, _)| value)
    }
}

fn has_valid_groups(integer: &str, separator: char) -> bool {
    let count_digits = |group: &str| group.bytes().take_while(u8::is_ascii_digit).count();
    let mut groups = integer.trim_start_matches(['-', '+']).split(separator);
    let first = groups.next().unwrap_or_default();
    (1..=3).contains(&count_digits(first))
        && !first.starts_with('0')
        && groups.all(|group| count_digits(group) == 3)
}

/// Parses a reading, which is NaN if it is missing. `mark` is that of its column, if known.
pub(super) fn parse_value(cell: &str, mark: Option<DecimalMark>) -> Result<f32> {
    let format_cell = || sanitize_text(cell.as_bytes());
    let number = match DecimalMark::detect(cell).or(mark) {
        Some(mark) => mark.parse_number(cell),
        None => match (
            DecimalMark::Point.parse_number(cell),
            DecimalMark::Comma.parse_number(cell),
        ) {
            (Some(with_point), Some(with_comma)) if with_point != with_comma => bail!(
                "`{}` is ambiguous: it may be {with_point} or {with_comma}; save the file with commas between fields and no thousands separators",
                format_cell()
            ),
            (number, _) => number,
        },
    };
    match number {
        Some(number) if number.abs() < MAX_MAGNITUDE => Ok(number as f32),
        _ if MISSING_VALUES.contains(&cell.to_lowercase().as_str()) => Ok(f32::NAN),
        _ => bail!("`{}` is not a number", format_cell()),
    }
}

/// Parses a time to Unix seconds. A date without an offset is in UTC.
pub(super) fn parse_time(cell: &str) -> Result<f64> {
    match cell.parse::<f64>() {
        Ok(seconds) if (0.0..MAX_UNIX_SECONDS).contains(&seconds) => Ok(seconds),
        Ok(milliseconds)
            if (MAX_UNIX_SECONDS..1000.0 * MAX_UNIX_SECONDS).contains(&milliseconds) =>
        {
            Ok(milliseconds / 1000.0)
        }
        _ => ["", "Z", "T00:00Z"]
            .into_iter()
            .find_map(|suffix| format!("{cell}{suffix}").parse::<jiff::Timestamp>().ok())
            .map(|time| time.as_duration().as_secs_f64())
            .with_context(|| {
                format!(
                    "`{}` is not a time; use Unix seconds or 2025-06-16 08:30:00",
                    sanitize_text(cell.as_bytes())
                )
            }),
    }
}
