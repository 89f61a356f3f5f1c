//! The operations in DNP3 (IEEE 1815) requests. [`Operation::code`] is the application function code.

use std::ops::RangeInclusive;

use super::framer::MessageLength;
use super::message_stream::MessageStream;
use super::observation::OperationClass::{Control, Program, Read, Write};
use super::observation::{IndustrialProtocol, Observation, Operation, OperationClass};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, le16};
use crate::types::ports;

const START_BYTES: [u8; 2] = [0x05, 0x64];
const LENGTH_OFFSET: usize = 2;
const DESTINATION_OFFSET: usize = 4;
const HEADER_CRC_OFFSET: usize = 8;
const HEADER_BYTES: usize = 10;
/// The length field counts this many header bytes, and the user data without its CRCs.
const COUNTED_HEADER_BYTES: usize = 5;
const BLOCK_BYTES: usize = 16;
const CRC_BYTES: usize = 2;
const CRC_POLYNOMIAL: u16 = 0xa6bc;
const FIRST_SEGMENT_FLAG: u8 = 0x40;

/// The frames of one DNP3 flow. Either end may open the connection, so both directions are parsed.
#[derive(Default)]
pub(super) struct Dnp3 {
    streams: [MessageStream; 2],
}

impl ProtocolParser for Dnp3 {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp, PacketKind::Udp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::DNP3]
    }

    fn probe(payload: &[u8]) -> bool {
        matches!(measure_frame(payload, true), MessageLength::Message(_))
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        self.streams[usize::from(input.from_client)].feed(input, measure_frame, |frame| {
            if let Some(operation) = parse_operation(frame) {
                emit(Observation::Operation(operation));
            }
        });
        Interest::Continue
    }

    fn count_buffered_bytes(&self) -> usize {
        self.streams
            .iter()
            .map(MessageStream::count_buffered_bytes)
            .sum()
    }
}

fn measure_frame(bytes: &[u8], _resynchronizing: bool) -> MessageLength {
    let Some(header) = bytes.first_chunk::<HEADER_BYTES>() else {
        return MessageLength::Incomplete;
    };
    let is_valid = header.starts_with(&START_BYTES)
        && le16(header, HEADER_CRC_OFFSET) == Some(compute_crc(&header[..HEADER_CRC_OFFSET]));
    match usize::from(header[LENGTH_OFFSET]).checked_sub(COUNTED_HEADER_BYTES) {
        Some(data_bytes) if is_valid => MessageLength::Message(
            HEADER_BYTES + data_bytes + CRC_BYTES * data_bytes.div_ceil(BLOCK_BYTES),
        ),
        _ => MessageLength::Invalid,
    }
}

fn compute_crc(bytes: &[u8]) -> u16 {
    let mut crc = 0;
    for &byte in bytes {
        crc ^= u16::from(byte);
        for _ in 0..u8::BITS {
            crc = (crc >> 1) ^ ((crc & 1) * CRC_POLYNOMIAL);
        }
    }
    !crc
}

fn parse_operation(frame: &[u8]) -> Option<Operation> {
    let data_bytes = usize::from(*frame.get(LENGTH_OFFSET)?).checked_sub(COUNTED_HEADER_BYTES)?;
    let data = frame.get(HEADER_BYTES..)?;
    let first_block = &data[..data.len().min(data_bytes).min(BLOCK_BYTES)];
    let [
        transport_header,
        _application_control,
        function,
        objects @ ..,
    ] = first_block
    else {
        return None;
    };
    if transport_header & FIRST_SEGMENT_FLAG == 0 {
        return None;
    }
    let (class, name) = describe_function(*function)?;
    Some(Operation {
        protocol: IndustrialProtocol::Dnp3,
        class,
        name,
        code: (*function).into(),
        unit: le16(frame, DESTINATION_OFFSET),
        addresses: parse_point_range(objects),
    })
}

/// Returns `None` for confirmations and responses.
fn describe_function(function: u8) -> Option<(OperationClass, &'static str)> {
    Some(match function {
        0 | 0x80.. => return None,
        1 => (Read, "read"),
        2 => (Write, "write"),
        3 => (Write, "select"),
        4 => (Write, "operate"),
        5 | 6 => (Write, "direct operate"),
        7 | 8 | 11 | 12 => (Write, "freeze counters"),
        9 | 10 => (Write, "freeze and clear counters"),
        13 => (Control, "cold restart"),
        14 => (Control, "warm restart"),
        15 => (Control, "initialize data"),
        16 => (Control, "initialize application"),
        17 => (Control, "start application"),
        18 => (Control, "stop application"),
        19 => (Program, "save configuration"),
        20 => (Read, "enable unsolicited responses"),
        21 => (Control, "disable unsolicited responses"),
        22 => (Write, "assign class"),
        23 => (Read, "measure delay"),
        24 => (Read, "record current time"),
        25 => (Program, "open file"),
        26 => (Program, "close file"),
        27 => (Program, "delete file"),
        28 => (Read, "get file information"),
        29 => (Program, "authenticate file"),
        30 => (Program, "abort file transfer"),
        31 => (Program, "activate configuration"),
        32 | 33 => (Read, "authenticate"),
        _ => (Write, "unknown function"),
    })
}

/// Returns the range of the first object header, or the index of its first object.
fn parse_point_range(objects: &[u8]) -> Option<RangeInclusive<u32>> {
    const RANGE_8_BIT: u8 = 0x00;
    const RANGE_16_BIT: u8 = 0x01;
    const INDICES_8_BIT: u8 = 0x17;
    const INDICES_16_BIT: u8 = 0x28;
    let [_group, _variation, qualifier, range @ ..] = objects else {
        return None;
    };
    let (first, last) = match (*qualifier, range) {
        (RANGE_8_BIT, &[first, last, ..]) => (first.into(), last.into()),
        (RANGE_16_BIT, _) => (le16(range, 0)?, le16(range, 2)?),
        (INDICES_8_BIT, &[_count, index, ..]) => (index.into(), index.into()),
        (INDICES_16_BIT, _) => (le16(range, 2)?, le16(range, 2)?),
        _ => return None,
    };
    (first <= last).then(|| first.into()..=last.into())
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;
    use super::*;

    fn build_frame(application_data: &[u8]) -> Vec<u8> {
        let data = [&[0xc0, 0xc0], application_data].concat();
        let header = [0x05, 0x64, 5 + data.len() as u8, 0xc4, 10, 0, 1, 0];
        let mut frame = Vec::new();
        for block in [&header[..]].into_iter().chain(data.chunks(BLOCK_BYTES)) {
            frame.extend(block);
            frame.extend(compute_crc(block).to_le_bytes());
        }
        frame
    }

    #[test]
    fn crc_has_standard_check_value() {
        assert_eq!(compute_crc(b"123456789"), 0xea82);
    }

    #[test]
    fn requests_are_classified_on_any_port_and_transport() {
        let operate = build_frame(b"\x04\x0c\x01\x28\x01\0\x07\0\x03\x01\x64\0\0\0\x64\0\0\0\0");
        let frames = [operate, build_frame(&[0x81, 0, 0]), build_frame(&[13])].concat();
        for mut flow in [
            TestFlow::tcp(20_000),
            TestFlow::udp(20_000),
            TestFlow::tcp(20_001),
        ] {
            assert_eq!(
                flow.send_from_client(&frames),
                [
                    "write: operate code=4 unit=Some(10) Some(7..=7)",
                    "control: cold restart code=13 unit=Some(10) None"
                ]
            );
        }
    }

    #[test]
    fn frame_with_wrong_header_crc_is_skipped() {
        let mut frames = [build_frame(&[13]), build_frame(&[1])].concat();
        frames[HEADER_CRC_OFFSET] ^= 1;
        assert_eq!(
            TestFlow::tcp(20_000).send_from_client(&frames),
            ["read: read code=1 unit=Some(10) None"]
        );
    }
}
