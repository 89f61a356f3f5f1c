//! The encodings of sensor payloads.

mod cbor_tags;
mod json_cbor;
mod json_template;
mod record;
pub(crate) mod sparkplug;
#[cfg(test)]
mod tests;
mod text;
mod tlv;

pub use self::json_template::JsonTemplates;
pub(super) use self::sparkplug::{SparkplugAliases, is_sparkplug};
pub(crate) use self::text::parse_number;
use super::Fields;

/// The encoding that the transport declares for a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// JSON, text or CBOR, distinguished by the first byte.
    Unknown,
    /// CBOR, including SenML CBOR.
    Cbor,
    /// The TLV encoding of LwM2M.
    Lwm2mTlv,
}

impl Format {
    pub(super) fn of_coap(content_format: Option<u32>) -> Self {
        const CBOR: u32 = 60;
        const SENML_CBOR: u32 = 112;
        const SENSML_CBOR: u32 = 113;
        const LWM2M_TLV: u32 = 11542;
        const LWM2M_TLV_LEGACY: u32 = 1542;
        match content_format {
            Some(CBOR | SENML_CBOR | SENSML_CBOR) => Self::Cbor,
            Some(LWM2M_TLV | LWM2M_TLV_LEGACY) => Self::Lwm2mTlv,
            _ => Self::Unknown,
        }
    }
}

/// Replaces `fields` with the numbers in `bytes`. A malformed payload has none.
#[inline]
pub fn decode(format: Format, bytes: &[u8], fields: &mut Fields) {
    fields.clear();
    let result = match (format, bytes.first()) {
        (Format::Lwm2mTlv, _) => tlv::decode(bytes, fields),
        // CBOR arrays, maps and floats. No UTF-8 text starts with these bytes.
        (Format::Cbor, _) | (_, Some(0x80..=0xbf | 0xf9..=0xfb)) => {
            json_cbor::decode_cbor(bytes, fields)
        }
        // A CBOR tag, or the first byte of a non-ASCII letter.
        (_, Some(0xc0..=0xdb)) => json_cbor::decode_cbor(bytes, fields).or_else(|| {
            fields.clear();
            decode_text(bytes, fields)
        }),
        _ => decode_text(bytes, fields),
    };
    if result.is_none() {
        fields.clear();
    }
}

#[inline]
fn decode_text(bytes: &[u8], fields: &mut Fields) -> Option<()> {
    // Firmware written in C often sends the string's terminator too.
    match bytes.strip_suffix(&[0]).unwrap_or(bytes).trim_ascii() {
        json @ [b'{' | b'[' | b'"', ..] => json_cbor::decode_json(json, fields),
        text => {
            text::decode(std::str::from_utf8(text).ok()?, fields);
            Some(())
        }
    }
}

/// Whether a number with this key describes the message, and is not a reading.
#[inline]
fn is_metadata_key(key: &[u8]) -> bool {
    is_stamp(key)
        || matches!(
            key,
            b"id" | b"ID" | b"Id" | [.., b'_', b'i', b'd'] | [.., b'a'..=b'z', b'I', b'd' | b'D']
        )
}

/// Whether a value with this key is a timestamp or a sequence number.
#[inline]
pub(super) fn is_stamp(key: &[u8]) -> bool {
    matches!(
        key,
        b"ts" | b"seq" | b"Seq" | b"time" | b"Time" | b"bdSeq" | b"epoch" | b"msgid"
    ) || matches!(
        key,
        b"sequence" | b"timestamp" | b"Timestamp" | b"timeStamp"
    )
}
