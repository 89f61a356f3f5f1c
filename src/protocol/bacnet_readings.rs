//! The present values of analog objects in BACnet read responses and change notifications.

use std::io::Write;

use super::bacnet::{Apdu, COMPLEX_ACK, CONFIRMED_REQUEST, UNCONFIRMED_REQUEST};
use super::fields::Fields;

const CONFIRMED_NOTIFICATION: u8 = 1;
const UNCONFIRMED_NOTIFICATION: u8 = 2;
const READ_PROPERTY: u8 = 12;
const READ_MULTIPLE_PROPERTIES: u8 = 14;

const PRESENT_VALUE: u8 = 85;
const REAL_TAG: u8 = 4;
const INSTANCE_BITS: u32 = 22;
/// The names of object types 0, 1 and 2.
const ANALOG_TYPE_NAMES: [&str; 3] = ["analog-input", "analog-output", "analog-value"];

const CONTEXT_FLAG: u8 = 0x08;
const LENGTH_MASK: u8 = 0x07;
const BOOLEAN_TAG: u8 = 1;
const EXTENDED_NUMBER: u8 = 15;
const EXTENDED_LENGTH: u8 = 5;
const OPENING: u8 = 6;
const CLOSING: u8 = 7;
const TWO_BYTE_LENGTH: u8 = 254;

enum Tag<'a> {
    Application(u8, &'a [u8]),
    Context(u8, &'a [u8]),
    Opening,
    Closing,
}

/// The context tag numbers of a service's fields.
struct Layout {
    /// The object identifier, which is at depth 0.
    object_tag: u8,
    property_tag: u8,
    property_depth: usize,
}

/// Appends the present values in `datagram` to `fields`, and writes their source to `channel`.
pub(super) fn read_present_values(
    datagram: &[u8],
    channel: &mut Vec<u8>,
    fields: &mut Fields,
) -> Option<()> {
    let apdu = Apdu::parse(datagram).filter(|apdu| !apdu.is_forwarded)?;
    let layout = get_layout(&apdu)?;
    channel.clear();
    channel.extend_from_slice(b"bacnet");
    if let Some((network, address)) = apdu.source {
        write!(channel, " {network}:").ok()?;
        for byte in address {
            write!(channel, "{byte:02x}").ok()?;
        }
    }
    let mut remaining = apdu.parameters;
    let mut depth = 0_usize;
    let mut object_id = None;
    let mut is_present_value = false;
    while let Some(tag) = take_tag(&mut remaining) {
        match tag {
            Tag::Opening => depth += 1,
            Tag::Closing => depth = depth.checked_sub(1)?,
            Tag::Context(number, id) if depth == 0 && number == layout.object_tag => {
                object_id = Some(u32::from_be_bytes(id.try_into().ok()?));
            }
            Tag::Context(number, id)
                if depth == layout.property_depth && number == layout.property_tag =>
            {
                is_present_value = id == [PRESENT_VALUE];
            }
            Tag::Application(REAL_TAG, value)
                if is_present_value && depth == layout.property_depth + 1 =>
            {
                let id = object_id?;
                if let Some(type_name) = ANALOG_TYPE_NAMES.get((id >> INSTANCE_BITS) as usize) {
                    let name = format!("{type_name}-{}", id & ((1 << INSTANCE_BITS) - 1));
                    fields.push(
                        name.as_bytes(),
                        f32::from_be_bytes(value.try_into().ok()?).into(),
                    );
                }
            }
            _ => {}
        }
    }
    Some(())
}

fn get_layout(apdu: &Apdu<'_>) -> Option<Layout> {
    let (object_tag, property_tag, property_depth) = match (apdu.pdu_type, apdu.service) {
        (COMPLEX_ACK, READ_PROPERTY) => (0, 1, 0),
        (COMPLEX_ACK, READ_MULTIPLE_PROPERTIES) => (0, 2, 1),
        (CONFIRMED_REQUEST, CONFIRMED_NOTIFICATION)
        | (UNCONFIRMED_REQUEST, UNCONFIRMED_NOTIFICATION) => (2, 0, 1),
        _ => return None,
    };
    Some(Layout {
        object_tag,
        property_tag,
        property_depth,
    })
}

/// Removes one tag and its content from the front of `bytes`.
fn take_tag<'a>(bytes: &mut &'a [u8]) -> Option<Tag<'a>> {
    let first = *bytes.split_off_first()?;
    let is_context = first & CONTEXT_FLAG != 0;
    let number = match first >> 4 {
        EXTENDED_NUMBER => *bytes.split_off_first()?,
        number => number,
    };
    let length = match first & LENGTH_MASK {
        OPENING => return Some(Tag::Opening),
        CLOSING => return Some(Tag::Closing),
        // A boolean stores its value in the length field.
        _ if !is_context && number == BOOLEAN_TAG => 0,
        EXTENDED_LENGTH => match *bytes.split_off_first()? {
            TWO_BYTE_LENGTH => u16::from_be_bytes(bytes.split_off(..2)?.try_into().ok()?),
            length @ ..TWO_BYTE_LENGTH => length.into(),
            _ => return None,
        },
        length => length.into(),
    };
    let content = bytes.split_off(..usize::from(length))?;
    Some(if is_context {
        Tag::Context(number, content)
    } else {
        Tag::Application(number, content)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_values(npdu: &[u8]) -> Vec<String> {
        let mut channel = Vec::new();
        let mut fields = Fields::default();
        read_present_values(&[b"\x81\x0a\0\0", npdu].concat(), &mut channel, &mut fields);
        let format_field = |(name, value): (&[u8], f64)| {
            format!("{} {}={value}", channel.escape_ascii(), name.escape_ascii())
        };
        fields.iter().map(format_field).collect()
    }

    #[test]
    fn responses_and_notifications_yield_present_values() {
        let routed =
            b"\x01\x08\0\x07\x01\x04\x30\x01\x0c\x0c\0\0\0\x09\x19\x55\x3e\x44\x41\xac\0\0\x3f";
        assert_eq!(read_values(routed), ["bacnet 7:04 analog-input-9=21.5"]);
        let multiple = b"\x01\0\x30\x01\x0e\x0c\0\x80\0\x02\x1e\x29\x45\x4e\x44\x42\xc8\0\0\x4f\x29\x55\x4e\x44\x40\0\0\0\x4f\x1f";
        assert_eq!(read_values(multiple), ["bacnet analog-value-2=2"]);
        let notification = b"\x01\0\x10\x02\x09\x01\x1c\x02\0\0\x01\x2c\0\0\0\x03\x39\0\x4e\x09\x55\x2e\x44\x40\x40\0\0\x2f\x4f";
        assert_eq!(read_values(notification), ["bacnet analog-input-3=3"]);
    }

    #[test]
    fn write_request_is_not_a_reading() {
        assert!(
            read_values(b"\x01\x04\0\x05\x01\x0f\x0c\0\0\0\x09\x19\x55\x3e\x44\x41\xac\0\0\x3f")
                .is_empty()
        );
    }
}
