//! Formatting of untrusted text and of measured values.

/// The maximum length of a sanitized name or topic.
const MAX_TEXT_CHARS: usize = 160;

/// Decodes `bytes`, and replaces control characters and bidirectional formatting characters.
pub fn sanitize_text(bytes: &[u8]) -> String {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let text = String::from_utf8_lossy(bytes);
    text.chars()
        .take(MAX_TEXT_CHARS)
        .map(|c| if is_unsafe(c) { '\u{fffd}' } else { c })
        .collect()
}

/// Formats `value` with about three significant digits.
pub fn format_number(value: f32) -> String {
    match value.abs() {
        0.0 => "0".into(),
        magnitude if !(0.001..1e7).contains(&magnitude) => format!("{value:.2e}"),
        magnitude if magnitude >= 100.0 => format!("{value:.0}"),
        magnitude if magnitude >= 10.0 => format!("{value:.1}"),
        magnitude if magnitude >= 0.1 => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}
