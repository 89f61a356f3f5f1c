//! MQTT logins: the credential in CONNECT, and the reason code in CONNACK.

use super::client_hello::split_vector16;
use super::mqtt::parse_varint;
use super::observation::{LoginOutcome, LoginProtocol};
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::PacketKind;

const CONNECT: u8 = 0x10;
const CONNACK: u8 = 0x20;
const VERSION_5: u8 = 5;
const BRIDGE_FLAG: u8 = 0x80;
const WILL_FLAG: u8 = 0x04;
const PASSWORD_FLAG: u8 = 0x40;
const USER_NAME_FLAG: u8 = 0x80;

const ACCEPTED: u8 = 0;
const BAD_CREDENTIALS: u8 = 4;
const NOT_AUTHORIZED: u8 = 5;
const V5_BAD_CREDENTIALS: u8 = 0x86;
const V5_NOT_AUTHORIZED: u8 = 0x87;

const MAX_CONNECT_BYTES: usize = 2048;
/// Inspection ends after this much client data without a CONNACK, as on a one-way tap.
const MAX_CLIENT_BYTES: usize = 1 << 20;

/// The login state of one MQTT connection, until the broker's first message.
#[derive(Default)]
pub(super) struct MqttLogin {
    /// The start of the CONNECT message, until the credential is hashed.
    connect: Vec<u8>,
    credential: Option<u32>,
    client_bytes: usize,
}

impl ProtocolParser for MqttLogin {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Tcp];
    const SNAP_LENGTH: usize = MAX_CONNECT_BYTES;

    fn get_ports(config: &config::Readings) -> &[u16] {
        &config.mqtt_ports
    }

    fn probe(payload: &[u8]) -> bool {
        parse_body(payload, CONNECT).is_some_and(|body| {
            body.starts_with(b"\0\x04MQTT") || body.starts_with(b"\0\x06MQIsdp")
        })
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if !input.from_client {
            if let Some(outcome) = parse_outcome(input.bytes) {
                emit(input.build_login_result(LoginProtocol::Mqtt, outcome, self.credential));
            }
            return Interest::Done;
        }
        if self.client_bytes == 0 && input.bytes.first() != Some(&CONNECT) {
            return Interest::Done;
        }
        let is_contiguous = !input.follows_gap && self.connect.len() == self.client_bytes;
        if is_contiguous && self.connect.len() < MAX_CONNECT_BYTES {
            self.connect.extend_from_slice(input.bytes);
            if let Some(credential) = parse_credential(&self.connect) {
                self.credential = Some(input.hash_credential(credential));
                self.connect = Vec::new();
            }
        }
        self.client_bytes += input.wire_length;
        if self.client_bytes > MAX_CLIENT_BYTES {
            Interest::Done
        } else {
            Interest::Continue
        }
    }

    fn count_buffered_bytes(&self) -> usize {
        self.connect.capacity()
    }
}

/// Returns what follows the fixed header, if the message has type `first_byte`.
fn parse_body(message: &[u8], first_byte: u8) -> Option<&[u8]> {
    Some(parse_varint(message.strip_prefix(&[first_byte])?).ok()?.1)
}

fn parse_outcome(message: &[u8]) -> Option<LoginOutcome> {
    match parse_body(message, CONNACK)? {
        [0 | 1, ACCEPTED, ..] => Some(LoginOutcome::Success),
        [
            0,
            BAD_CREDENTIALS | NOT_AUTHORIZED | V5_BAD_CREDENTIALS | V5_NOT_AUTHORIZED,
            ..,
        ] => Some(LoginOutcome::Failure),
        _ => None,
    }
}

/// Returns the user name and the password of a CONNECT message. An absent field is empty.
fn parse_credential(message: &[u8]) -> Option<[&[u8]; 2]> {
    let (_protocol_name, rest) = split_vector16(parse_body(message, CONNECT)?)?;
    let (&[version, flags, _, _], rest) = rest.split_first_chunk()?;
    let has_properties = version & !BRIDGE_FLAG == VERSION_5;
    let (_client_id, mut rest) = split_vector16(skip_properties(rest, has_properties)?)?;
    if flags & WILL_FLAG != 0 {
        let (_topic, after_topic) = split_vector16(skip_properties(rest, has_properties)?)?;
        (_, rest) = split_vector16(after_topic)?;
    }
    let mut fields = [&[][..]; 2];
    for (field, flag) in fields.iter_mut().zip([USER_NAME_FLAG, PASSWORD_FLAG]) {
        if flags & flag != 0 {
            (*field, rest) = split_vector16(rest)?;
        }
    }
    Some(fields)
}

fn skip_properties(bytes: &[u8], has_properties: bool) -> Option<&[u8]> {
    if !has_properties {
        return Some(bytes);
    }
    let (length, rest) = parse_varint(bytes).ok()?;
    rest.get(length..)
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;
    use super::*;

    #[test]
    fn credential_is_independent_of_client_id_version_and_segments() {
        let mut flow = TestFlow::tcp(1883);
        for (connect, connack, expected) in [
            (
                &b"\x10\x13\0\x04MQTT\x04\xc2\0\x3c\0\x01a\0\x01u\0\x01p"[..],
                &b"\x20\x02\0\x05"[..],
                "MQTT Failure",
            ),
            (
                b"\x10\x1b\0\x04MQTT\x05\xc6\0\x3c\0\0\x01b\0\0\x01t\0\x01w\0\x01u\0\x01p",
                b"\x20\x03\0\x86\0",
                "MQTT Failure",
            ),
            (
                b"\x10\x13\0\x04MQTT\x04\xc2\0\x3c\0\x01a\0\x01u\0\x01q",
                b"\x20\x02\0\0",
                "MQTT Success",
            ),
        ] {
            flow.reconnect();
            for segment in connect.chunks(7) {
                flow.send_from_client(segment);
            }
            assert_eq!(flow.send_from_server(connack), [expected]);
            assert_eq!(flow.interest, Interest::Done);
        }
        assert_eq!(flow.credentials[0], flow.credentials[1]);
        assert_ne!(flow.credentials[1], flow.credentials[2]);
    }

    #[test]
    fn unavailable_broker_is_not_a_failure() {
        let mut flow = TestFlow::tcp(11_883);
        flow.send_from_client(b"\x10\x0c\0\x04MQTT\x04\x02\0\x3c\0\0");
        assert_eq!(flow.interest, Interest::Continue);
        assert!(flow.send_from_server(b"\x20\x02\0\x03").is_empty());
    }

    #[test]
    fn established_connection_needs_no_state() {
        let mut flow = TestFlow::tcp(1883);
        flow.is_midstream = true;
        flow.send_from_client(b"\x30\x04\0\x01t1");
        assert_eq!(flow.interest, Interest::Done);
        assert_eq!(flow.inspector.get_state_bytes(), 0);
    }
}
