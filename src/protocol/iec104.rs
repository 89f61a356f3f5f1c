//! The operations that an IEC 60870-5-104 controlling station sends.
//!
//! [`Operation::code`] is the ASDU type id, or `0x100 | control` for the STOPDT control frame.

use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, le16};
use crate::types::ports;

const START_BYTE: u8 = 0x68;
const CONTROL_OFFSET: usize = 2;
const CONTROL_BYTES: u8 = 4;
const MAX_LENGTH: u8 = 253;
const NOT_INFORMATION_FLAG: u8 = 0x01;
const STOP_DATA_TRANSFER: u8 = 0x13;
const CONTROL_FRAME_CODE: u16 = 0x100;
const TYPE_ID_OFFSET: usize = 6;
const COMMON_ADDRESS_OFFSET: usize = 10;
const OBJECT_ADDRESS_OFFSET: usize = 12;

/// The request stream of one IEC 104 connection.
#[derive(Default)]
pub(super) struct Iec104 {
    requests: MessageStream,
}

impl ProtocolParser for Iec104 {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::IEC_104]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.requests.feed(input, measure_frame, |frame| {
                if let Some(operation) = parse_operation(frame) {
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

fn measure_frame(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    match bytes.first_chunk() {
        Some(
            &[
                START_BYTE,
                length @ CONTROL_BYTES..=MAX_LENGTH,
                control,
                _,
                receive_sequence,
                _,
            ],
        ) => {
            // Only information frames carry data, and sequence numbers have a zero low bit.
            let is_information = control & NOT_INFORMATION_FLAG == 0;
            let is_plausible =
                is_information == (length > CONTROL_BYTES) && receive_sequence & 1 == 0;
            if resynchronizing && !is_plausible {
                return MessageLength::Invalid;
            }
            MessageLength::Message(CONTROL_OFFSET + usize::from(length))
        }
        Some(_) => MessageLength::Invalid,
        None => MessageLength::Incomplete,
    }
}

fn parse_operation(frame: &[u8]) -> Option<Operation> {
    let control = *frame.get(CONTROL_OFFSET)?;
    let (code, (class, name)) = if control & NOT_INFORMATION_FLAG == 0 {
        let type_id = *frame.get(TYPE_ID_OFFSET)?;
        (type_id.into(), describe_type(type_id)?)
    } else if control == STOP_DATA_TRANSFER {
        (
            CONTROL_FRAME_CODE | u16::from(control),
            (Control, "stop data transfer"),
        )
    } else {
        return None;
    };
    let object_address = match frame.get(OBJECT_ADDRESS_OFFSET..) {
        Some(&[low, middle, high, ..]) => Some(u32::from_le_bytes([low, middle, high, 0])),
        _ => None,
    };
    Some(Operation {
        protocol: IndustrialProtocol::Iec104,
        class,
        name,
        code,
        unit: le16(frame, COMMON_ADDRESS_OFFSET),
        addresses: object_address.map(|address| address..=address),
    })
}

/// Returns `None` for monitoring data.
fn describe_type(type_id: u8) -> Option<(OperationClass, &'static str)> {
    Some(match type_id {
        ..=44 | 70 => return None,
        45 | 58 => (Write, "single command"),
        46 | 59 => (Write, "double command"),
        47 | 60 => (Write, "regulating step command"),
        48..=50 | 61..=63 => (Write, "set-point command"),
        51 | 64 => (Write, "bit string command"),
        81..=95 => (Read, "authenticate"),
        100 => (Read, "interrogation"),
        101 => (Read, "counter interrogation"),
        102 => (Read, "read"),
        103 => (Write, "synchronize clock"),
        104 | 106 | 107 => (Read, "test"),
        105 => (Control, "reset process"),
        110..=113 => (Program, "set parameter"),
        120..=127 => (Program, "file transfer"),
        _ => (Write, "unknown function"),
    })
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    const COMMAND: &[u8] = b"\x68\x0e\x02\0\x02\0\x2d\x01\x06\0\x0a\0\x01\x02\0\x01";
    const COMMAND_SUMMARY: &str = "write: single command code=45 unit=Some(10) Some(513..=513)";

    #[test]
    fn commands_and_stop_are_operations_and_acknowledgements_are_not() {
        let mut flow = TestFlow::tcp(2404);
        let frames = [
            b"\x68\x04\x07\0\0\0",
            COMMAND,
            b"\x68\x04\x01\0\x02\0",
            b"\x68\x04\x13\0\0\0",
        ];
        assert_eq!(
            flow.send_from_client(&frames.concat()),
            [
                COMMAND_SUMMARY,
                "control: stop data transfer code=275 unit=None None"
            ]
        );
        assert!(flow.send_from_server(COMMAND).is_empty());
    }

    #[test]
    fn midstream_capture_synchronizes() {
        let mut flow = TestFlow::tcp(2404);
        flow.is_midstream = true;
        assert_eq!(
            flow.send_from_client(&[b"\x68\x20\x01\0\x01\0", COMMAND].concat()),
            [COMMAND_SUMMARY]
        );
    }
}
