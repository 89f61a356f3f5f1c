//! A fast path for JSON. Firmware repeats the same text with other numbers in it, so a message that
//! matches the template of an earlier one needs no parsing.

use super::{Fields, Format, decode};

const MAX_TEMPLATES: usize = 8;
/// The maximum size of a template's message, and of its names.
const MAX_TEMPLATE_BYTES: usize = 2048;
const MAX_NUMBERS: usize = 128;
/// Building a template costs two more parses, so only one unmatched message in this many gets one.
const MISSES_PER_TEMPLATE: u32 = 64;

/// A cache that gives exactly the result of [`decode`].
#[derive(Default)]
pub struct JsonTemplates {
    /// A template moves one position forward with each match.
    templates: Vec<Template>,
    miss_count: u32,
}

struct Template {
    /// For each number: the text before it, and its index in `Fields::iter_numbers`, if it has one.
    numbers: Vec<(Box<[u8]>, Option<u8>)>,
    suffix: Box<[u8]>,
    fields: Fields,
}

impl JsonTemplates {
    /// Returns the numbers in `bytes`. `spare` is filled if no template matches.
    #[inline]
    pub fn decode<'a>(
        &'a mut self,
        format: Format,
        bytes: &[u8],
        spare: &'a mut Fields,
    ) -> &'a Fields {
        let is_json = format == Format::Unknown && matches!(bytes, [b'{' | b'[', ..]);
        if is_json
            && let Some(index) = self
                .templates
                .iter_mut()
                .position(|template| template.fill(bytes).is_some())
        {
            if index > 0 {
                self.templates.swap(index, index - 1);
            }
            return &self.templates[index.saturating_sub(1)].fields;
        }
        decode(format, bytes, spare);
        if is_json && !spare.is_empty() && bytes.len() <= MAX_TEMPLATE_BYTES {
            if self.miss_count.is_multiple_of(MISSES_PER_TEMPLATE)
                && let Some(template) = Template::build(bytes)
            {
                self.templates.truncate(MAX_TEMPLATES - 1);
                self.templates.reserve_exact(1);
                self.templates.push(template);
            }
            self.miss_count = self.miss_count.wrapping_add(1);
        }
        spare
    }
}

impl Template {
    /// Only the parser knows what a number means. So the message is parsed twice, with its numbers
    /// replaced by markers that count up from two starts, and each result must equal one marker.
    #[cold]
    fn build(valid_json: &[u8]) -> Option<Self> {
        const MARKER_STARTS: [usize; 2] = [1000, 5000];
        let (prefixes, suffix) = split_at_numbers(valid_json)?;
        let [fields, shifted_fields] = MARKER_STARTS.map(|start| {
            let mut json = Vec::new();
            for (prefix, marker) in prefixes.iter().zip(start..) {
                json.extend_from_slice(prefix);
                json.extend_from_slice(marker.to_string().as_bytes());
            }
            json.extend_from_slice(suffix);
            let mut fields = Fields::default();
            decode(Format::Unknown, &json, &mut fields);
            fields
        });
        let mut numbers =
            Vec::from_iter(prefixes.into_iter().map(|prefix| (Box::from(prefix), None)));
        for (index, pair) in fields
            .iter_numbers()
            .zip(shifted_fields.iter_numbers())
            .enumerate()
        {
            let (Some(marker), Some(shifted_marker)) = pair else {
                continue;
            };
            if shifted_marker - marker != (MARKER_STARTS[1] - MARKER_STARTS[0]) as f64 {
                return None;
            }
            let position = (marker as usize).checked_sub(MARKER_STARTS[0])?;
            numbers.get_mut(position)?.1 = Some(index.try_into().ok()?);
        }
        let is_usable = fields.count_text_bytes() <= MAX_TEMPLATE_BYTES
            && fields.subject == shifted_fields.subject;
        is_usable.then(|| Self {
            numbers,
            suffix: suffix.into(),
            fields,
        })
    }

    /// Copies the numbers of `json` to the fields. Returns `None` if `json` does not match.
    #[inline]
    fn fill(&mut self, mut json: &[u8]) -> Option<()> {
        for (prefix, index) in &self.numbers {
            let (value, rest) = parse_plain_number(json.strip_prefix(&prefix[..])?)?;
            if let Some(index) = *index {
                self.fields.set_number(index.into(), value);
            }
            json = rest;
        }
        (*json == *self.suffix).then_some(())
    }
}

/// Returns the text before each number, and the text after the last one.
fn split_at_numbers(valid_json: &[u8]) -> Option<(Vec<&[u8]>, &[u8])> {
    let mut prefixes = Vec::new();
    let mut rest = valid_json;
    let mut offset = 0;
    let mut is_in_string = false;
    while let Some(&byte) = rest.get(offset) {
        if !is_in_string && matches!(byte, b'-' | b'0'..=b'9') {
            prefixes.push(&rest[..offset]);
            rest = parse_plain_number(&rest[offset..])?.1;
            offset = 0;
            if matches!(rest, [b'e' | b'E', ..]) {
                return None;
            }
        } else {
            is_in_string ^= byte == b'"';
            offset += 1 + usize::from(byte == b'\\');
        }
    }
    (prefixes.len() <= MAX_NUMBERS).then_some((prefixes, rest))
}

/// Parses a JSON number that has no exponent and fits in 64 bits. Also returns the text after it.
#[inline(always)]
fn parse_plain_number(text: &[u8]) -> Option<(f64, &[u8])> {
    const SCALES: [f64; 8] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7];
    const MAX_DIGITS: usize = 18;
    /// A mantissa of this many digits is exact in an `f64`, so dividing it rounds correctly.
    const MAX_EXACT_DIGITS: usize = 15;
    let is_negative = *text.first()? == b'-';
    let unsigned = &text[usize::from(is_negative)..];
    let mut mantissa = 0_i64;
    let mut length = 0;
    let mut point_index = None;
    for &byte in unsigned {
        match byte {
            b'0'..=b'9' => mantissa = mantissa.wrapping_mul(10).wrapping_add((byte - b'0').into()),
            b'.' if point_index.is_none() => point_index = Some(length),
            _ => break,
        }
        length += 1;
    }
    let integer_digits = point_index.unwrap_or(length);
    let digit_count = length - usize::from(point_index.is_some());
    if integer_digits == 0
        || integer_digits + 1 == length
        || integer_digits > 1 && unsigned[0] == b'0'
    {
        return None;
    }
    let (number, rest) = unsigned.split_at(length);
    let value = match SCALES.get(digit_count - integer_digits) {
        Some(scale) if digit_count <= MAX_EXACT_DIGITS => mantissa as f64 / scale,
        _ if digit_count <= MAX_DIGITS => fast_float2::parse(number).ok()?,
        _ => return None,
    };
    Some((if is_negative { -value } else { value }, rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each message, and whether a template can be made from it.
    const MESSAGES: [(&str, bool); 10] = [
        (r#"{"temperature":#,"co2":#,"ts":#}"#, true),
        (
            r##"{ "a\"1": [#, #], "b": {"value": #}, "c": "1 2", "d": true } "##,
            true,
        ),
        (
            r#"[{"bn":"dev/","n":"t","v":#,"t":#},{"n":"h","v":#}]"#,
            true,
        ),
        (r#"{"sensor":"north","t":#,"t":#,"id":#}"#, true),
        (r#"{"id":#,"a":{"channel":#,"t":#},"TempUnit":"F"}"#, true),
        (r#"{"sensor":#,"t":#,"h":#}"#, false),
        (r#"[{"bv":#,"n":"t","v":#},{"n":"h","v":#}]"#, false),
        (r#"{"t":"1000","ts":#,"h":#,"p":#}"#, false),
        (r#"{"t":"7e99","h":#,"p":#,"q":#}"#, false),
        (r#"{"t":#,"h":#,"p":#,"q":1e3}"#, false),
    ];

    fn fill_numbers(message: &str, numbers: &[impl AsRef<str>]) -> String {
        numbers.iter().fold(message.into(), |text: String, number| {
            text.replacen('#', number.as_ref(), 1)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn template_result_equals_parser_result(
            (message, learnable) in prop::sample::select(&MESSAGES[..]),
            numbers in prop::array::uniform3("-?[0-9]{1,9}(\\.[0-9]{1,10})?|[-+.eE019]{1,5}|[1-9]{17,20}|NaN|inf|-0"),
        ) {
            let mut templates = JsonTemplates::default();
            let mut spare = Fields::default();
            let mut parsed = Fields::default();
            templates.decode(Format::Unknown, fill_numbers(message, &["0", "21.5", "-3"]).as_bytes(), &mut spare);
            prop_assert_eq!(templates.templates.len(), usize::from(learnable));
            let json = fill_numbers(message, &numbers);
            decode(Format::Unknown, json.as_bytes(), &mut parsed);
            prop_assert_eq!(templates.decode(Format::Unknown, json.as_bytes(), &mut spare), &parsed);
        }
    }
}
