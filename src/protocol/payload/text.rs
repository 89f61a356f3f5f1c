//! Numbers in plain text: `21.5`, `21,5`, `60%`, `Current temperature: 20.5`, `t=21.5;h=40`.

use std::fmt::NumBuffer;

use super::{Fields, is_metadata_key};
use crate::protocol::quantity::{KeyKind, Unit};

const MAX_UNIT_BYTES: usize = 8;
const ASSIGNMENTS: [char; 2] = [':', '='];

pub(super) fn decode(text: &str, fields: &mut Fields) {
    if let Some((value, unit)) = parse_number(text) {
        return fields.push_with_unit(b"", value, unit.as_bytes());
    }
    let mut inherited_unit = Unit::UNKNOWN;
    let items = text.split([';', '&', '\n']).flat_map(split_at_commas);
    for (index, item) in items.enumerate() {
        let Some((key, value)) = item.split_once(ASSIGNMENTS) else {
            if let Some((value, unit)) = parse_number(item) {
                fields.push_with_unit(
                    index.format_into(&mut NumBuffer::new()).as_bytes(),
                    value,
                    unit.as_bytes(),
                );
            }
            continue;
        };
        let key = key.trim();
        let value = value.trim();
        match (KeyKind::find(key.as_bytes()), parse_number(value)) {
            (Some(KeyKind::Unit), None) => inherited_unit = Unit::parse(value.as_bytes()),
            (Some(kind @ (KeyKind::Identifier | KeyKind::AmbiguousIdentifier)), _)
            | (Some(kind @ KeyKind::TextIdentifier), None) => {
                fields.push_identifier(
                    key.as_bytes(),
                    value.as_bytes(),
                    None,
                    kind == KeyKind::AmbiguousIdentifier,
                );
            }
            (_, Some((value, unit)))
                if key.starts_with(char::is_alphabetic) && !is_metadata_key(key.as_bytes()) =>
            {
                fields.push_with_unit(key.as_bytes(), value, unit.as_bytes());
            }
            _ => {}
        }
    }
    fields.inherit_unit(0, b"", inherited_unit);
}

/// Splits `text` at each comma that is not a decimal comma. A comma is decimal in a number that
/// has a key, and in a number that is the whole of `text`.
fn split_at_commas(text: &str) -> impl Iterator<Item = &str> {
    let mut remainder = Some(text);
    std::iter::from_fn(move || {
        let rest = remainder?;
        let mut commas = rest.match_indices(',').map(|(offset, _)| offset);
        let first_end = commas.next().unwrap_or(rest.len());
        let pair = &rest[..commas.next().unwrap_or(rest.len())];
        let is_decimal = match pair.split_once(ASSIGNMENTS) {
            Some((key, value)) => key.len() < first_end && parse_number(value).is_some(),
            None => pair.len() == text.len() && parse_number(pair).is_some(),
        };
        let end = if is_decimal { pair.len() } else { first_end };
        remainder = rest.get(end + 1..);
        Some(&rest[..end])
    })
}

/// Parses a number and its unit, which may be empty. Dates, versions and identifiers are not
/// numbers, and neither is `1,234`, whose comma may group thousands.
#[inline]
pub(crate) fn parse_number(text: &str) -> Option<(f64, &str)> {
    let text = text.trim_ascii();
    let starts_like_number = matches!(text.as_bytes(), [b'0'..=b'9' | b'-' | b'+' | b'.', ..]);
    let is_zero_padded = matches!(
        text.as_bytes(),
        [b'0', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', ..]
    );
    if !starts_like_number || is_zero_padded {
        return None;
    }
    let (mut value, mut length) = fast_float2::parse_partial(text).ok()?;
    if let Some(fraction) = text[length..].strip_prefix(',') {
        let integer = &text[..length];
        let digit_count = fraction.bytes().take_while(u8::is_ascii_digit).count();
        let magnitude: f64 = f64::abs(value);
        if digit_count == 0 || digit_count == 3 && (1.0..1000.0).contains(&magnitude) {
            return None;
        }
        value = fast_float2::parse(format!("{integer}.{}", &fraction[..digit_count])).ok()?;
        length += 1 + digit_count;
    }
    let unit = text[length..].trim_ascii_start();
    // As in m3 and µg/m3.
    let letters = unit
        .strip_suffix("m3")
        .or_else(|| unit.strip_suffix("m2"))
        .unwrap_or(unit);
    let is_unit = unit.len() <= MAX_UNIT_BYTES
        && letters
            .chars()
            .all(|c| c.is_alphabetic() || "%°/²³℃℉".contains(c));
    is_unit.then_some((value, unit))
}
