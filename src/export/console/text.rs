//! Formats values for the templates, which pass arguments by value or by reference.

use std::borrow::Borrow;

use crate::engine::DeviceView;
use crate::types::time::Time;

/// Inserts thousands separators.
pub fn format_count(count: impl ToString) -> String {
    let mut text = count.to_string();
    for index in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(index, ',');
    }
    text
}

pub fn format_bytes(bytes: impl Borrow<u64>) -> String {
    let mut value = *bytes.borrow() as f64;
    for unit in ["B", "kB", "MB", "GB"] {
        if value < 999.5 {
            let precision = usize::from(value < 9.95 && unit != "B");
            return format!("{value:.precision$} {unit}");
        }
        value /= 1000.0;
    }
    format!("{value:.1} TB")
}

pub fn format_age(seconds: f64) -> String {
    match seconds as u64 {
        ..60 => "just now".into(),
        seconds @ ..3600 => format!("{} min ago", seconds / 60),
        seconds @ ..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}

pub fn format_utc(unix_seconds: impl Borrow<f64>) -> String {
    Time::from_secs_f64(*unix_seconds.borrow()).to_string()
}

/// Returns the best short name of a device.
pub fn get_title(device: &DeviceView) -> &str {
    device
        .name
        .as_deref()
        .or(device.get_main_address())
        .unwrap_or(&device.id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_grouped_and_scaled() {
        assert_eq!(
            [0, 999, 1000, 1_234_567].map(format_count),
            ["0", "999", "1,000", "1,234,567"]
        );
        assert_eq!(
            [5_u64, 1500, 999_999].map(format_bytes),
            ["5 B", "1.5 kB", "1.0 MB"]
        );
    }
}
