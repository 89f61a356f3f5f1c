//! The operations in CIP explicit messages over EtherNet/IP.
//!
//! [`Operation::code`] is the CIP service code. Services that only wrap other requests are replaced
//! by those requests.

use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, le16, le32};
use crate::types::ports;

const HEADER_BYTES: usize = 24;
const LENGTH_OFFSET: usize = 2;
const STATUS_OFFSET: usize = 8;
const OPTIONS_OFFSET: usize = 20;
const SEND_UNCONNECTED_DATA: u16 = 0x6f;
const SEND_CONNECTED_DATA: u16 = 0x70;
/// The header, the interface handle, the timeout and the item count precede the items.
const ITEMS_OFFSET: usize = HEADER_BYTES + 8;
const CONNECTED_DATA_ITEM: u16 = 0xb1;
const UNCONNECTED_DATA_ITEM: u16 = 0xb2;
const SEQUENCE_COUNT_BYTES: usize = 2;

const RESPONSE_FLAG: u8 = 0x80;
const MULTIPLE_SERVICE_PACKET: u8 = 0x0a;
const UNCONNECTED_SEND: u8 = 0x52;
/// The priority, the timeout and the length precede the request in an Unconnected Send.
const EMBEDDED_REQUEST_OFFSET: usize = 4;
const CLASS_SEGMENT_8_BIT: u8 = 0x20;
const CLASS_SEGMENT_16_BIT: u8 = 0x21;
const CONNECTION_MANAGER_CLASS: u16 = 0x06;
const PCCC_CLASS: u16 = 0x67;
const MAX_NESTING: u8 = 4;

/// The request stream of one EtherNet/IP connection.
#[derive(Default)]
pub(super) struct EthernetIp {
    requests: MessageStream,
}

impl ProtocolParser for EthernetIp {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::ETHERNET_IP]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.requests.feed(input, measure_message, |message| {
                if let Some(request) = find_cip_request(message) {
                    emit_operations(request, 0, emit);
                }
            });
        }
        Interest::Continue
    }

    fn count_buffered_bytes(&self) -> usize {
        self.requests.count_buffered_bytes()
    }
}

fn has_cip_data(message: &[u8]) -> bool {
    matches!(
        le16(message, 0),
        Some(SEND_UNCONNECTED_DATA | SEND_CONNECTED_DATA)
    )
}

fn measure_message(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    let (Some(length), Some(options)) = (le16(bytes, LENGTH_OFFSET), le32(bytes, OPTIONS_OFFSET))
    else {
        return MessageLength::Incomplete;
    };
    let is_plausible = has_cip_data(bytes) && options == 0 && le32(bytes, STATUS_OFFSET) == Some(0);
    if resynchronizing && !is_plausible {
        return MessageLength::Invalid;
    }
    MessageLength::Message(HEADER_BYTES + usize::from(length))
}

fn find_cip_request(message: &[u8]) -> Option<&[u8]> {
    if !has_cip_data(message) {
        return None;
    }
    let mut items = message.get(ITEMS_OFFSET..)?;
    loop {
        let (header, rest) = items.split_first_chunk::<4>()?;
        let (data, rest) = rest.split_at(rest.len().min(le16(header, 2)?.into()));
        match le16(header, 0)? {
            CONNECTED_DATA_ITEM => return data.get(SEQUENCE_COUNT_BYTES..),
            UNCONNECTED_DATA_ITEM => return Some(data),
            _ => items = rest,
        }
    }
}

fn emit_operations(request: &[u8], depth: u8, emit: &mut impl Emit) -> Option<()> {
    let (&[service, path_words], rest) = request.split_first_chunk()?;
    if service & RESPONSE_FLAG != 0 {
        return None;
    }
    let (path, data) = rest.split_at(rest.len().min(2 * usize::from(path_words)));
    let class_id = match path {
        [CLASS_SEGMENT_8_BIT, class_id, ..] => Some((*class_id).into()),
        [CLASS_SEGMENT_16_BIT, _, class_id @ ..] => le16(class_id, 0),
        _ => None,
    };
    match (service, class_id) {
        (UNCONNECTED_SEND, Some(CONNECTION_MANAGER_CLASS)) if depth < MAX_NESTING => {
            emit_operations(data.get(EMBEDDED_REQUEST_OFFSET..)?, depth + 1, emit);
        }
        (MULTIPLE_SERVICE_PACKET, _) if depth < MAX_NESTING => {
            // The data is a count, then the offset of each request. Offsets must ascend, which
            // keeps the requests disjoint and the work linear.
            let count = usize::from(le16(data, 0)?);
            let get_offset = |index: usize| le16(data, 2 * (index + 1)).map(usize::from);
            for index in 0..count {
                let end = if index + 1 < count {
                    get_offset(index + 1)?
                } else {
                    data.len()
                };
                emit_operations(
                    data.get(get_offset(index)?..end.min(data.len()))?,
                    depth + 1,
                    emit,
                );
            }
        }
        _ => {
            let (class, name) = describe_service(service, class_id, data);
            emit(Observation::Operation(Operation {
                protocol: IndustrialProtocol::EthernetIp,
                class,
                name,
                code: service.into(),
                unit: None,
                addresses: None,
            }));
        }
    }
    Some(())
}

fn describe_service(
    service: u8,
    class_id: Option<u16>,
    data: &[u8],
) -> (OperationClass, &'static str) {
    match (service, class_id) {
        (0x01 | 0x03 | 0x0e | 0x18, _) => (Read, "get attributes"),
        (0x02 | 0x04 | 0x10 | 0x19, _) => (Write, "set attributes"),
        (0x05, _) => (Control, "reset"),
        (0x06, _) => (Control, "start"),
        (0x07, _) => (Control, "stop"),
        (0x08 | 0x1a, _) => (Program, "create object"),
        (0x09 | 0x1b, _) => (Program, "delete object"),
        (0x0d, _) => (Program, "apply attributes"),
        (0x11, _) => (Read, "find next object"),
        (0x15, _) => (Program, "restore"),
        (0x16, _) => (Program, "save"),
        (0x17, _) => (Read, "no operation"),
        (0x4e, Some(CONNECTION_MANAGER_CLASS)) => (Read, "forward close"),
        (0x54 | 0x5b, Some(CONNECTION_MANAGER_CLASS)) => (Read, "forward open"),
        (0x56 | 0x57 | 0x5a, Some(CONNECTION_MANAGER_CLASS)) => (Read, "get connection data"),
        (0x4b, Some(PCCC_CLASS)) => describe_pccc_command(data),
        // The tag services of Logix controllers.
        (0x4c | 0x52, _) => (Read, "read tag"),
        (0x4d | 0x53, _) => (Write, "write tag"),
        (0x4e, _) => (Write, "read, modify and write tag"),
        (0x55, _) => (Read, "list tags"),
        _ => (Write, "unknown function"),
    }
}

/// PCCC is the protocol of older Allen-Bradley controllers. A length-prefixed requester id precedes
/// the command, status, transaction number and function.
fn describe_pccc_command(data: &[u8]) -> (OperationClass, &'static str) {
    let command = data
        .first()
        .and_then(|&id_length| data.get(id_length.into()..));
    match command.unwrap_or_default() {
        [0x06, ..] | [0x0f, _, _, _, 0x01 | 0x68 | 0xa1 | 0xa2, ..] => (Read, "read data file"),
        [0x0f, _, _, _, 0x3a | 0x80, ..] => (Control, "change controller mode"),
        _ => (Write, "write data file"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    const STOP: &[u8] = b"\x07\x02\x20\x8e\x24\x01";
    const STOP_SUMMARY: &str = "control: stop code=7 unit=None None";

    fn build_message(request: &[u8]) -> Vec<u8> {
        let length = request.len() as u8;
        let items = [2, 0, 0, 0, 0, 0, 0xb2, 0, length, 0];
        [&[0x6f, 0, 16 + length, 0][..], &[0; 26], &items, request].concat()
    }

    #[test]
    fn wrapped_requests_are_unwrapped() {
        let multiple = [
            b"\x0a\x02\x20\x02\x24\x01\x02\0\x06\0\x0c\0\x4c\x02\x91\x01t\0",
            STOP,
        ]
        .concat();
        let request = [&b"\x52\x02\x20\x06\x24\x01\x07\xe9\x18\0"[..], &multiple].concat();
        assert_eq!(
            TestFlow::tcp(44_818).send_from_client(&build_message(&request)),
            ["read: read tag code=76 unit=None None", STOP_SUMMARY]
        );
    }

    #[test]
    fn service_code_depends_on_class() {
        let mut flow = TestFlow::tcp(44_818);
        let close = flow.send_from_client(&build_message(b"\x4e\x02\x20\x06\x24\x01"));
        assert_eq!(close, ["read: forward close code=78 unit=None None"]);
        let modify = flow.send_from_client(&build_message(b"\x4e\x02\x91\x01t\0"));
        assert_eq!(
            modify,
            ["write: read, modify and write tag code=78 unit=None None"]
        );
    }

    #[test]
    fn parsing_resumes_after_gap() {
        let mut flow = TestFlow::tcp(44_818);
        let message = build_message(STOP);
        flow.send_from_client(&message[..30]);
        flow.seek_client(100);
        assert_eq!(
            flow.send_from_client(&[&message[9..], &message].concat()),
            [STOP_SUMMARY]
        );
    }
}
