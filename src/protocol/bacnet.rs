//! BACnet/IP (ASHRAE 135, annex J): the operations in requests.
//!
//! [`Operation::code`] is a confirmed service choice, `0x100 | choice` for an unconfirmed service,
//! or `0x200 | function` for a link-layer function. [`Operation::addresses`] is an object identifier.

use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, be16, be32};

const BVLC_TYPE: u8 = 0x81;
const BVLC_LENGTH_OFFSET: usize = 2;
const BVLC_HEADER_BYTES: usize = 4;
const WRITE_BROADCAST_TABLE: u8 = 0x01;
const FORWARDED_NPDU: u8 = 0x04;
const FORWARDED_HEADER_BYTES: usize = 10;
const DISTRIBUTE_BROADCAST: u8 = 0x09;
const ORIGINAL_BROADCAST: u8 = 0x0b;

const NPDU_VERSION: u8 = 1;
const NETWORK_MESSAGE_FLAG: u8 = 0x80;
const DESTINATION_FLAG: u8 = 0x20;
const SOURCE_FLAG: u8 = 0x08;
const HOP_COUNT_BYTES: usize = 1;

pub(super) const CONFIRMED_REQUEST: u8 = 0;
pub(super) const UNCONFIRMED_REQUEST: u8 = 1;
pub(super) const COMPLEX_ACK: u8 = 3;
const SEGMENTED_FLAG: u8 = 0x08;
/// The sequence number and the window size of a segmented message.
const SEGMENT_FIELD_BYTES: usize = 2;
/// Context tag 0 with a length of 4.
const OBJECT_ID_TAG: u8 = 0x0c;

const UNCONFIRMED_CODE: u16 = 0x100;
const LINK_FUNCTION_CODE: u16 = 0x200;

/// The BACnet parser. It has no state.
#[derive(Default)]
pub(super) struct Bacnet;

impl ProtocolParser for Bacnet {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];

    fn get_ports(config: &config::Readings) -> &[u16] {
        &config.bacnet_ports
    }

    fn probe(payload: &[u8]) -> bool {
        Apdu::parse(payload).is_some()
            && be16(payload, BVLC_LENGTH_OFFSET).map(usize::from) == Some(payload.len())
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if let Some(operation) = parse_operation(input.bytes) {
            emit(Observation::Operation(operation));
        }
        Interest::Continue
    }
}

/// An application message that has a service choice.
pub(super) struct Apdu<'a> {
    pub pdu_type: u8,
    pub service: u8,
    /// The tagged parameters. They are empty for a segmented message.
    pub parameters: &'a [u8],
    /// The network number and the address of a source behind a BACnet router.
    pub source: Option<(u16, &'a [u8])>,
    /// Whether a broadcast management device sent this on behalf of another device.
    pub is_forwarded: bool,
}

impl<'a> Apdu<'a> {
    pub fn parse(datagram: &'a [u8]) -> Option<Self> {
        let header_length = match *datagram.first_chunk()? {
            [BVLC_TYPE, FORWARDED_NPDU] => FORWARDED_HEADER_BYTES,
            [BVLC_TYPE, DISTRIBUTE_BROADCAST..=ORIGINAL_BROADCAST] => BVLC_HEADER_BYTES,
            _ => return None,
        };
        let (&[version, control], mut rest) = datagram.get(header_length..)?.split_first_chunk()?;
        if version != NPDU_VERSION || control & NETWORK_MESSAGE_FLAG != 0 {
            return None;
        }
        if control & DESTINATION_FLAG != 0 {
            take_network_address(&mut rest)?;
        }
        let mut source = None;
        if control & SOURCE_FLAG != 0 {
            source = Some(take_network_address(&mut rest)?);
        }
        if control & DESTINATION_FLAG != 0 {
            rest = rest.get(HOP_COUNT_BYTES..)?;
        }
        let flags = *rest.first()?;
        let pdu_type = flags >> 4;
        let is_segmented = pdu_type != UNCONFIRMED_REQUEST && flags & SEGMENTED_FLAG != 0;
        let fixed_length = match pdu_type {
            CONFIRMED_REQUEST => 3,
            UNCONFIRMED_REQUEST => 1,
            COMPLEX_ACK => 2,
            _ => return None,
        };
        let service_offset = fixed_length + SEGMENT_FIELD_BYTES * usize::from(is_segmented);
        let (&service, parameters) = rest.get(service_offset..)?.split_first()?;
        Some(Self {
            pdu_type,
            service,
            parameters: if is_segmented { &[] } else { parameters },
            source,
            is_forwarded: header_length == FORWARDED_HEADER_BYTES,
        })
    }
}

fn take_network_address<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let (&[high, low, length], rest) = bytes.split_first_chunk()?;
    let (address, rest) = rest.split_at_checked(length.into())?;
    *bytes = rest;
    Some((u16::from_be_bytes([high, low]), address))
}

fn parse_operation(datagram: &[u8]) -> Option<Operation> {
    let build_operation = |code, (class, name), object_id: Option<u32>| Operation {
        protocol: IndustrialProtocol::Bacnet,
        class,
        name,
        code,
        unit: None,
        addresses: object_id.map(|id| id..=id),
    };
    if datagram.starts_with(&[BVLC_TYPE, WRITE_BROADCAST_TABLE]) {
        let code = LINK_FUNCTION_CODE | u16::from(WRITE_BROADCAST_TABLE);
        return Some(build_operation(
            code,
            (Program, "write broadcast table"),
            None,
        ));
    }
    let apdu = Apdu::parse(datagram)?;
    match apdu.pdu_type {
        CONFIRMED_REQUEST => {
            let object_id = match (apdu.service, apdu.parameters) {
                (8 | 9 | 12 | 14..=16 | 26, [OBJECT_ID_TAG, id @ ..]) => be32(id, 0),
                _ => None,
            };
            let description = describe_confirmed_service(apdu.service)?;
            Some(build_operation(apdu.service.into(), description, object_id))
        }
        UNCONFIRMED_REQUEST => {
            let code = UNCONFIRMED_CODE | u16::from(apdu.service);
            Some(build_operation(
                code,
                describe_unconfirmed_service(apdu.service)?,
                None,
            ))
        }
        _ => None,
    }
}

/// Returns `None` for notifications.
fn describe_confirmed_service(service: u8) -> Option<(OperationClass, &'static str)> {
    Some(match service {
        1 | 2 | 31 | 32 => return None,
        0 => (Write, "acknowledge alarm"),
        3 | 4 | 29 | 33 => (Read, "get event information"),
        5 | 28 | 30 => (Read, "subscribe to changes"),
        6 => (Program, "read file"),
        7 => (Program, "write file"),
        8 => (Write, "add list element"),
        9 => (Write, "remove list element"),
        10 => (Program, "create object"),
        11 => (Program, "delete object"),
        12 | 13 => (Read, "read property"),
        14 => (Read, "read multiple properties"),
        15 => (Write, "write property"),
        16 => (Write, "write multiple properties"),
        17 => (Control, "control device communication"),
        18 => (Write, "private transfer"),
        20 => (Control, "reinitialize device"),
        21..=23 => (Program, "virtual terminal"),
        26 => (Read, "read range"),
        27 => (Control, "life safety operation"),
        _ => (Write, "unknown function"),
    })
}

/// Returns `None` for announcements and notifications.
fn describe_unconfirmed_service(service: u8) -> Option<(OperationClass, &'static str)> {
    Some(match service {
        0..=3 | 5 | 11..=13 => return None,
        4 => (Write, "private transfer"),
        6 | 9 => (Write, "synchronize time"),
        7 => (Read, "who has"),
        8 => (Read, "who is"),
        10 => (Write, "write group"),
        14 => (Program, "assign device id"),
        _ => (Write, "unknown function"),
    })
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    fn build_datagram(npdu: &[u8]) -> Vec<u8> {
        [&[0x81, 0x0a, 0, 4 + npdu.len() as u8], npdu].concat()
    }

    #[test]
    fn requests_are_classified_on_any_port() {
        for (npdu, expected) in [
            (
                &b"\x01\x04\0\x05\x01\x0f\x0c\0\0\0\x07\x19\x55"[..],
                "write: write property code=15 unit=None Some(7..=7)",
            ),
            (
                b"\x01\x2c\0\x05\x01\x09\0\x06\x01\x03\xff\0\x05\x01\x14\x09\0",
                "control: reinitialize device code=20 unit=None None",
            ),
            (
                b"\x01\x04\x0c\x05\x01\0\x04\x07\xc4",
                "program: write file code=7 unit=None None",
            ),
            (b"\x01\0\x10\x08", "read: who is code=264 unit=None None"),
        ] {
            for port in [47_808, 47_809] {
                assert_eq!(
                    TestFlow::udp(port).send_from_client(&build_datagram(npdu)),
                    [expected]
                );
            }
        }
    }

    #[test]
    fn responses_and_announcements_are_not_operations() {
        let mut flow = TestFlow::udp(47_808);
        assert!(
            flow.send_from_server(&build_datagram(b"\x01\0\x30\x01\x0c"))
                .is_empty()
        );
        assert!(
            flow.send_from_server(&build_datagram(b"\x01\0\x10\0"))
                .is_empty()
        );
    }
}
