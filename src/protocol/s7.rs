//! The operations in S7comm requests, which TPKT (RFC 1006) and COTP carry.
//!
//! [`Operation::code`] is a job's function code, or `0x1000 | group << 8 | subfunction` for user data.

use std::ops::RangeInclusive;

use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, be16};
use crate::types::ports;

const TPKT_VERSION: u8 = 3;
const TPKT_HEADER_BYTES: usize = 4;
const COTP_DATA_LENGTH: u8 = 2;
const COTP_DATA: u8 = 0xf0;
const S7_PROTOCOL_ID: u8 = 0x32;
const JOB: u8 = 1;
const USER_DATA: u8 = 7;
const PARAMETER_LENGTH_OFFSET: usize = 6;
const PARAMETERS_OFFSET: usize = 10;

const USER_DATA_CODE: u16 = 0x1000;
const USER_DATA_GROUP_OFFSET: usize = 5;
const USER_DATA_RESPONSE: u8 = 0x80;
const USER_DATA_GROUP_MASK: u8 = 0x0f;

const READ_VARIABLE: u8 = 0x04;
const WRITE_VARIABLE: u8 = 0x05;
/// The start of a variable specification that holds an S7ANY pointer.
const ANY_POINTER_PREFIX: [u8; 3] = [0x12, 0x0a, 0x10];
const FIRST_ITEM_OFFSET: usize = 2;
const BLOCK_NUMBER_OFFSET: usize = 3;

/// The request stream of one S7 connection.
#[derive(Default)]
pub(super) struct S7 {
    requests: MessageStream,
}

impl ProtocolParser for S7 {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::S7]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if input.from_client {
            self.requests.feed(input, measure_tpkt, |tpkt| {
                if let Some(operation) = parse_operation(tpkt) {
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

fn measure_tpkt(bytes: &[u8], resynchronizing: bool) -> MessageLength {
    let Some(&[version, _, high, low, cotp_length, cotp_type]) = bytes.first_chunk() else {
        return MessageLength::Incomplete;
    };
    let length = usize::from(u16::from_be_bytes([high, low]));
    let is_data = cotp_length == COTP_DATA_LENGTH && cotp_type == COTP_DATA;
    if version != TPKT_VERSION || length <= TPKT_HEADER_BYTES || resynchronizing && !is_data {
        return MessageLength::Invalid;
    }
    MessageLength::Message(length)
}

fn parse_operation(tpkt: &[u8]) -> Option<Operation> {
    let [COTP_DATA_LENGTH, COTP_DATA, _, message @ ..] = tpkt.get(TPKT_HEADER_BYTES..)? else {
        return None;
    };
    let parameters = message.get(PARAMETERS_OFFSET..)?;
    let parameter_length = usize::from(be16(message, PARAMETER_LENGTH_OFFSET)?);
    let parameters = &parameters[..parameters.len().min(parameter_length)];
    let (code, (class, name)) = match *message.first_chunk()? {
        [S7_PROTOCOL_ID, JOB] => ((*parameters.first()?).into(), describe_job(parameters)),
        [S7_PROTOCOL_ID, USER_DATA] => {
            let &[type_and_group, subfunction] =
                parameters.get(USER_DATA_GROUP_OFFSET..)?.first_chunk()?;
            if type_and_group & USER_DATA_RESPONSE != 0 {
                return None;
            }
            let group = type_and_group & USER_DATA_GROUP_MASK;
            let code = USER_DATA_CODE | u16::from_be_bytes([group, subfunction]);
            (code, describe_user_data(group, subfunction))
        }
        _ => return None,
    };
    Some(Operation {
        protocol: IndustrialProtocol::S7,
        class,
        name,
        code,
        unit: None,
        addresses: parse_block_number(parameters),
    })
}

fn describe_job(parameters: &[u8]) -> (OperationClass, &'static str) {
    match parameters {
        [0xf0, ..] => (Read, "set up communication"),
        [READ_VARIABLE, ..] => (Read, "read variable"),
        [WRITE_VARIABLE, ..] => (Write, "write variable"),
        [0x1a..=0x1c, ..] => (Program, "download block"),
        [0x1d..=0x1f, ..] => (Program, "upload block"),
        // A program invocation ends with the name of its service.
        [0x28, ..] if parameters.ends_with(b"P_PROGRAM") => (Control, "start controller"),
        [0x28, ..] if parameters.ends_with(b"_INSE") => (Program, "activate block"),
        [0x28, ..] if parameters.ends_with(b"_DELE") => (Program, "delete block"),
        [0x28, ..] if parameters.ends_with(b"_GARB") => (Program, "compress memory"),
        [0x28, ..] if parameters.ends_with(b"_MODU") => (Program, "copy RAM to ROM"),
        [0x28, ..] => (Control, "invoke program service"),
        [0x29, ..] => (Control, "stop controller"),
        _ => (Write, "unknown function"),
    }
}

fn describe_user_data(group: u8, subfunction: u8) -> (OperationClass, &'static str) {
    match (group, subfunction) {
        (1, 0x01 | 0x02 | 0x0e | 0x0f | 0x10 | 0x13) => (Read, "monitor program"),
        (1, _) => (Program, "programmer command"),
        (2, _) => (Read, "cyclic read"),
        (3, _) => (Read, "list blocks"),
        (4, 1) => (Read, "read system status list"),
        (4, _) => (Read, "message service"),
        (5, _) => (Program, "send password"),
        (6, _) => (Write, "send data block"),
        (7, 1 | 3) => (Read, "read clock"),
        (7, _) => (Write, "set clock"),
        _ => (Write, "unknown function"),
    }
}

/// Returns the data block number of the first variable in a read or write job.
fn parse_block_number(parameters: &[u8]) -> Option<RangeInclusive<u32>> {
    if !matches!(*parameters.first()?, READ_VARIABLE | WRITE_VARIABLE) {
        return None;
    }
    let pointer = parameters
        .get(FIRST_ITEM_OFFSET..)?
        .strip_prefix(&ANY_POINTER_PREFIX)?;
    let block_number = u32::from(be16(pointer, BLOCK_NUMBER_OFFSET)?);
    Some(block_number..=block_number)
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;
    use super::*;

    fn build_request(message_type: u8, parameters: &[u8]) -> Vec<u8> {
        let length = parameters.len() as u8;
        let header = [
            3,
            0,
            0,
            17 + length,
            2,
            0xf0,
            0x80,
            0x32,
            message_type,
            0,
            0,
            0,
            1,
            0,
            length,
            0,
            0,
        ];
        [&header, parameters].concat()
    }

    #[test]
    fn jobs_and_user_data_are_classified() {
        let mut flow = TestFlow::tcp(102);
        for (message_type, parameters, expected) in [
            (
                JOB,
                &b"\x05\x01\x12\x0a\x10\x02\0\x01\0\x09\x84\0\0\0"[..],
                "write: write variable code=5 unit=None Some(9..=9)",
            ),
            (
                JOB,
                b"\x29\0\0\0\0\0\x09P_PROGRAM",
                "control: stop controller code=41 unit=None None",
            ),
            (
                JOB,
                b"\x28\0\0\0\0\0\0\xfd\0\0\x05_DELE",
                "program: delete block code=40 unit=None None",
            ),
            (
                USER_DATA,
                b"\0\x01\x12\x04\x11\x47\x02\0",
                "write: set clock code=5890 unit=None None",
            ),
        ] {
            assert_eq!(
                flow.send_from_client(&build_request(message_type, parameters)),
                [expected]
            );
        }
    }

    #[test]
    fn parsing_resumes_after_gap() {
        let mut flow = TestFlow::tcp(102);
        let request = build_request(JOB, b"\x1a\0");
        flow.send_from_client(&request[..10]);
        flow.seek_client(50);
        assert_eq!(
            flow.send_from_client(&[&request[5..], &request].concat()),
            ["program: download block code=26 unit=None None"]
        );
    }
}
