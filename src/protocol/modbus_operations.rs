//! The operations in Modbus/TCP requests. [`Operation::code`] is the function code.

use std::ops::RangeInclusive;

use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, be16};

const UNIT_OFFSET: usize = 6;
const FUNCTION_OFFSET: usize = 7;
const DATA_OFFSET: usize = 8;
/// The position of the written range in the data of function 23.
const WRITE_RANGE_OFFSET: usize = 4;
const UNKNOWN_FUNCTION: &str = "unknown function";

/// The request stream of one Modbus connection.
#[derive(Default)]
pub(super) struct ModbusOperations {
    requests: MessageStream,
}

impl ProtocolParser for ModbusOperations {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];

    fn get_ports(config: &config::Readings) -> &[u16] {
        &config.modbus_ports
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.requests.feed(input, measure_request, |request| {
                if let Some(operation) = parse_operation(request) {
                    emit(Observation::Operation(operation));
                }
            });
        }
        Interest::Continue
    }

    fn count_buffered_bytes(&self) -> usize {
        self.requests.count_buffered_bytes()
    }
}

fn measure_request(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    match bytes.first_chunk() {
        Some(&[_, _, 0, 0, 0, length @ 2..=254, _, function]) => {
            // Register values can resemble a header, so the length must suit the function.
            let is_plausible = match function {
                1..=6 => length == 6,
                _ => describe_function(function, &[]).1 != UNKNOWN_FUNCTION,
            };
            if resynchronizing && !is_plausible {
                return MessageLength::Invalid;
            }
            MessageLength::Message(UNIT_OFFSET + usize::from(length))
        }
        Some(_) => MessageLength::Invalid,
        None => MessageLength::Incomplete,
    }
}

fn parse_operation(request: &[u8]) -> Option<Operation> {
    let function = *request.get(FUNCTION_OFFSET)?;
    let data = &request[DATA_OFFSET..];
    let (class, name) = describe_function(function, data);
    Some(Operation {
        protocol: IndustrialProtocol::Modbus,
        class,
        name,
        code: function.into(),
        unit: Some(request[UNIT_OFFSET].into()),
        addresses: parse_addresses(function, data),
    })
}

fn describe_function(function: u8, data: &[u8]) -> (OperationClass, &'static str) {
    match function {
        1 => (Read, "read coils"),
        2 => (Read, "read discrete inputs"),
        3 => (Read, "read holding registers"),
        4 => (Read, "read input registers"),
        5 => (Write, "write single coil"),
        6 => (Write, "write single register"),
        7 => (Read, "read exception status"),
        8 => match be16(data, 0) {
            Some(1) => (Control, "restart communications"),
            Some(3) => (Control, "change input delimiter"),
            Some(4) => (Control, "force listen-only mode"),
            Some(10 | 20) => (Control, "clear counters"),
            _ => (Read, "diagnostics"),
        },
        11 => (Read, "get event counter"),
        12 => (Read, "get event log"),
        15 => (Write, "write multiple coils"),
        16 => (Write, "write multiple registers"),
        17 => (Read, "report server id"),
        20 => (Read, "read file record"),
        21 => (Program, "write file record"),
        22 => (Write, "mask write register"),
        23 => (Write, "read and write registers"),
        24 => (Read, "read queue"),
        43 if data.first() == Some(&14) => (Read, "read device identification"),
        43 => (Write, "encapsulated interface transport"),
        90 => (Program, "engineering function"),
        _ => (Write, UNKNOWN_FUNCTION),
    }
}

fn parse_addresses(function: u8, data: &[u8]) -> Option<RangeInclusive<u32>> {
    let (first, count) = match function {
        1..=4 | 15 | 16 => (be16(data, 0)?, be16(data, 2)?),
        5 | 6 | 22 | 24 => (be16(data, 0)?, 1),
        23 => (
            be16(data, WRITE_RANGE_OFFSET)?,
            be16(data, WRITE_RANGE_OFFSET + 2)?,
        ),
        _ => return None,
    };
    Some(first.into()..=u32::from(first) + u32::from(count.checked_sub(1)?))
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    const READ: &[u8] = b"\0\x01\0\0\0\x06\x07\x03\0\x0a\0\x05";
    const READ_SUMMARY: &str = "read: read holding registers code=3 unit=Some(7) Some(10..=14)";
    const WRITE: &[u8] = b"\0\x02\0\0\0\x0b\x07\x10\0\x01\0\x02\x04\0\0\0\0";
    const WRITE_SUMMARY: &str = "write: write multiple registers code=16 unit=Some(7) Some(1..=2)";

    #[test]
    fn requests_are_framed_and_responses_are_ignored() {
        let mut flow = TestFlow::tcp(502);
        assert_eq!(
            flow.send_from_client(&[READ, &WRITE[..9]].concat()),
            [READ_SUMMARY]
        );
        assert_eq!(flow.send_from_client(&WRITE[9..]), [WRITE_SUMMARY]);
        assert!(flow.send_from_server(READ).is_empty());
        assert_eq!(
            flow.send_from_client(b"\0\x03\0\0\0\x06\x07\x08\0\x04\0\0"),
            ["control: force listen-only mode code=8 unit=Some(7) None"]
        );
    }

    #[test]
    fn retransmission_is_not_a_new_operation() {
        let mut flow = TestFlow::tcp(502);
        flow.send_from_client(WRITE);
        flow.seek_client(-(WRITE.len() as i32));
        assert_eq!(
            flow.send_from_client(&[WRITE, READ].concat()),
            [READ_SUMMARY]
        );
    }

    #[test]
    fn high_sequence_number_does_not_hide_later_requests() {
        let mut flow = TestFlow::tcp(502);
        flow.send_from_client(READ);
        flow.seek_client(5000);
        flow.send_from_client(&READ[..9]);
        flow.seek_client(-5009);
        assert_eq!(flow.send_from_client(WRITE), [WRITE_SUMMARY]);
    }

    #[test]
    fn truncated_requests_yield_operations() {
        let mut flow = TestFlow::tcp(502);
        flow.captured_bytes = 12;
        assert_eq!(flow.send_from_client(WRITE), [WRITE_SUMMARY]);
        assert_eq!(flow.send_from_client(WRITE), [WRITE_SUMMARY]);
    }

    #[test]
    fn midstream_response_does_not_reverse_roles() {
        let mut flow = TestFlow::tcp(502);
        flow.is_midstream = true;
        assert!(flow.send_from_server(READ).is_empty());
        assert_eq!(
            flow.send_from_client(&[&WRITE[11..], READ].concat()),
            [READ_SUMMARY]
        );
    }
}
