//! Rewrites CBOR without its tags (RFC 8949, section 3.4), which the serde decoder rejects.

use minicbor::Decoder;
use minicbor::data::Type;

const EPOCH_TIME: u64 = 1;
const DECIMAL_FRACTION: u64 = 4;
const BIGFLOAT: u64 = 5;
const DAYS_SINCE_EPOCH: u64 = 100;
const NULL: u8 = 0xf6;
const FLOAT_64: u8 = 0xfb;

/// Returns `bytes` with each tag removed, or `None` if they are malformed or have no tag. A tagged
/// time becomes null, and a tagged fraction becomes a float.
pub(super) fn remove_tags(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut decoder = Decoder::new(bytes);
    let mut output = Vec::with_capacity(bytes.len());
    let mut has_tag = false;
    while decoder.position() < bytes.len() {
        let start = decoder.position();
        match decoder.datatype().ok()? {
            Type::Tag => {
                has_tag = true;
                replace_tag(&mut decoder, &mut output)?;
                continue;
            }
            Type::Array | Type::ArrayIndef => _ = decoder.array().ok()?,
            Type::Map | Type::MapIndef => _ = decoder.map().ok()?,
            Type::Break => decoder.set_position(start + 1),
            _ => decoder.skip().ok()?,
        }
        output.extend_from_slice(&bytes[start..decoder.position()]);
    }
    has_tag.then_some(output)
}

fn replace_tag(decoder: &mut Decoder<'_>, output: &mut Vec<u8>) -> Option<()> {
    match decoder.tag().ok()?.as_u64() {
        EPOCH_TIME | DAYS_SINCE_EPOCH => {
            decoder.skip().ok()?;
            output.push(NULL);
        }
        tag @ (DECIMAL_FRACTION | BIGFLOAT) => {
            if decoder.array().ok()? != Some(2) {
                return None;
            }
            let exponent = decoder.i16().ok()?;
            let mantissa = decoder.i64().ok()? as f64;
            let base: f64 = if tag == BIGFLOAT { 2.0 } else { 10.0 };
            let power = base.powi(exponent.unsigned_abs().into());
            // Division by an exact power rounds correctly, unlike multiplication by its inverse.
            let value = if exponent < 0 {
                mantissa / power
            } else {
                mantissa * power
            };
            output.push(FLOAT_64);
            output.extend(value.to_be_bytes());
        }
        _ => {}
    }
    Some(())
}
