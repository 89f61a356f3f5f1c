//! PFCP (3GPP TS 29.244), by which a mobile core's control plane programs its user plane.

use super::client_hello::{split_vector8, split_vector16};
use super::observation::Observation;
use super::parser::{Emit, Input, Interest, ProtocolParser};
use crate::config;
use crate::packet::{PacketKind, TunnelId, addr6, be16, be32};
use crate::types::address::Addr;
use crate::types::imsi::Imsi;
use crate::types::ports;

const VERSION_MASK: u8 = 0xe0;
const VERSION_1: u8 = 0x20;
const HAS_SESSION_ID: u8 = 0x01;
const HAS_NEXT_MESSAGE: u8 = 0x04;
const ACCESS_INTERFACE: u8 = 0;
const INTERFACE_MASK: u8 = 0x0f;
const REQUEST_ACCEPTED: u8 = 1;
/// Further rules, addresses and forwarding tunnels of one message are ignored.
const MAX_LIST_LENGTH: usize = 64;
const MAX_DNN_BYTES: usize = 100;

/// Information element types.
mod element {
    pub const CREATE_PDR: u16 = 1;
    pub const PDI: u16 = 2;
    pub const CREATE_FAR: u16 = 3;
    pub const FORWARDING_PARAMETERS: u16 = 4;
    pub const CREATED_PDR: u16 = 8;
    pub const UPDATE_PDR: u16 = 9;
    pub const UPDATE_FAR: u16 = 10;
    pub const UPDATE_FORWARDING_PARAMETERS: u16 = 11;
    pub const REMOVE_PDR: u16 = 15;
    pub const CAUSE: u16 = 19;
    pub const SOURCE_INTERFACE: u16 = 20;
    pub const F_TEID: u16 = 21;
    pub const NETWORK_INSTANCE: u16 = 22;
    pub const PDR_ID: u16 = 56;
    pub const OUTER_HEADER_CREATION: u16 = 84;
    pub const UE_IP_ADDRESS: u16 = 93;
    pub const USER_ID: u16 = 141;
    pub const APN_DNN: u16 = 159;
    pub const UPDATED_PDR: u16 = 256;
}

/// The procedure that a [`PfcpMessage`] belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PfcpProcedure {
    /// Session establishment.
    Establishment,
    /// Session modification.
    Modification,
    /// Session deletion.
    Deletion,
    /// Heartbeats, associations and reports.
    #[default]
    Other,
}

/// A packet detection rule that a message creates or updates.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DetectionRule {
    /// The rule's id within its session.
    pub id: u16,
    /// Whether the rule matches packets from the radio side. Responses do not say.
    pub is_access: Option<bool>,
    /// The tunnel that the rule matches, for each address family of the user plane. It is empty in a
    /// request that lets the user plane choose.
    pub tunnels: Vec<TunnelId>,
}

/// The parts of a PFCP message that identify a session's subscriber and uplink tunnels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PfcpMessage {
    /// The procedure.
    pub procedure: PfcpProcedure,
    /// Whether this is a response.
    pub is_response: bool,
    /// The receiver's id of the session.
    pub session_id: u64,
    /// The number that a response shares with its request.
    pub sequence_number: u32,
    /// Whether the cause of a response is success.
    pub is_accepted: bool,
    /// The subscriber.
    pub imsi: Option<Imsi>,
    /// The encoded DNN, APN or network instance of the subscriber's addresses.
    pub dnn: Vec<u8>,
    /// The subscriber's addresses.
    pub addresses: Vec<Addr>,
    /// The rules that are created or updated.
    pub rules: Vec<DetectionRule>,
    /// The ids of the rules that are removed.
    pub removed_rule_ids: Vec<u16>,
    /// The tunnels into which the user plane forwards the session's packets.
    pub forwarding_tunnels: Vec<TunnelId>,
}

/// The PFCP parser. It has no state.
#[derive(Default)]
pub(super) struct Pfcp;

impl ProtocolParser for Pfcp {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::PFCP]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        let mut remaining = input.bytes;
        while let Some((&[flags, message_type], rest)) = remaining.split_first_chunk()
            && flags & VERSION_MASK == VERSION_1
            && let Some((body, rest)) = split_vector16(rest)
            && let Some(message) = parse_message(flags, message_type, body)
        {
            emit(Observation::Pfcp(&message));
            remaining = if flags & HAS_NEXT_MESSAGE == 0 {
                &[]
            } else {
                rest
            };
        }
        Interest::Continue
    }
}

fn parse_message(flags: u8, message_type: u8, body: &[u8]) -> Option<PfcpMessage> {
    let procedure = match message_type {
        _ if flags & HAS_SESSION_ID == 0 => return Some(PfcpMessage::default()),
        50 | 51 => PfcpProcedure::Establishment,
        52 | 53 => PfcpProcedure::Modification,
        54 | 55 => PfcpProcedure::Deletion,
        _ => return Some(PfcpMessage::default()),
    };
    let (session_id, rest) = body.split_first_chunk()?;
    let (&[high, middle, low, _priority], elements) = rest.split_first_chunk()?;
    let mut message = PfcpMessage {
        procedure,
        is_response: message_type % 2 == 1,
        session_id: u64::from_be_bytes(*session_id),
        sequence_number: u32::from_be_bytes([0, high, middle, low]),
        ..PfcpMessage::default()
    };
    for (element_type, value) in iter_elements(elements) {
        message.add_element(element_type, value);
    }
    message.addresses.truncate(MAX_LIST_LENGTH);
    message.rules.truncate(MAX_LIST_LENGTH);
    message.removed_rule_ids.truncate(MAX_LIST_LENGTH);
    message.forwarding_tunnels.truncate(MAX_LIST_LENGTH);
    message.dnn.truncate(MAX_DNN_BYTES);
    Some(message)
}

impl PfcpMessage {
    /// Ignores an element that is unknown or malformed.
    fn add_element(&mut self, element_type: u16, value: &[u8]) -> Option<()> {
        use element::*;
        match element_type {
            CAUSE => self.is_accepted = value.first() == Some(&REQUEST_ACCEPTED),
            USER_ID => self.imsi = parse_user_id(value),
            APN_DNN => self.dnn = value.to_vec(),
            CREATE_PDR | UPDATE_PDR => {
                self.add_rule(parse_rule_id(value)?, find_element(value, PDI)?)
            }
            CREATED_PDR | UPDATED_PDR => self.add_rule(parse_rule_id(value)?, value),
            REMOVE_PDR => self.removed_rule_ids.push(parse_rule_id(value)?),
            CREATE_FAR | UPDATE_FAR => {
                let parameters = find_element(value, FORWARDING_PARAMETERS)
                    .or_else(|| find_element(value, UPDATE_FORWARDING_PARAMETERS))?;
                let header = find_element(parameters, OUTER_HEADER_CREATION)?;
                self.forwarding_tunnels.extend(parse_outer_header(header)?);
            }
            _ => {}
        }
        Some(())
    }

    fn add_rule(&mut self, id: u16, elements: &[u8]) {
        for (element_type, value) in iter_elements(elements) {
            if element_type != element::UE_IP_ADDRESS {
                continue;
            }
            for address in parse_subscriber_addresses(value).unwrap_or_default() {
                if self.addresses.len() < MAX_LIST_LENGTH && !self.addresses.contains(&address) {
                    self.addresses.push(address);
                }
            }
            if self.dnn.is_empty() {
                self.dnn
                    .extend(find_element(elements, element::NETWORK_INSTANCE).unwrap_or_default());
            }
        }
        let interface = find_element(elements, element::SOURCE_INTERFACE).and_then(<[u8]>::first);
        self.rules.push(DetectionRule {
            id,
            is_access: interface.map(|interface| interface & INTERFACE_MASK == ACCESS_INTERFACE),
            tunnels: find_element(elements, element::F_TEID)
                .and_then(parse_f_teid)
                .unwrap_or_default(),
        });
    }
}

fn iter_elements(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (element_type, rest) = bytes.split_first_chunk()?;
        let (value, rest) = split_vector16(rest)?;
        bytes = rest;
        Some((u16::from_be_bytes(*element_type), value))
    })
}

fn find_element(bytes: &[u8], element_type: u16) -> Option<&[u8]> {
    Some(
        iter_elements(bytes)
            .find(|element| element.0 == element_type)?
            .1,
    )
}

fn parse_rule_id(rule: &[u8]) -> Option<u16> {
    be16(find_element(rule, element::PDR_ID)?, 0)
}

/// Parses an optional IPv4 address that is followed by an optional IPv6 address.
fn parse_addresses(bytes: &[u8], has_v4: bool, has_v6: bool) -> Option<Vec<Addr>> {
    let mut addresses = Vec::new();
    if has_v4 {
        addresses.push(Addr::v4(be32(bytes, 0)?));
    }
    if has_v6 {
        addresses.push(addr6(bytes, size_of::<u32>() * usize::from(has_v4))?);
    }
    addresses.retain(|address| address.is_host());
    Some(addresses)
}

fn parse_subscriber_addresses(value: &[u8]) -> Option<Vec<Addr>> {
    const HAS_V6: u8 = 0x01;
    const HAS_V4: u8 = 0x02;
    let (flags, addresses) = value.split_first()?;
    parse_addresses(addresses, flags & HAS_V4 != 0, flags & HAS_V6 != 0)
}

/// Parses a tunnel id and the addresses after it. `flags` says which addresses are present.
fn parse_tunnels(flags: u8, bytes: &[u8]) -> Option<Vec<TunnelId>> {
    const HAS_V4: u8 = 0x01;
    const HAS_V6: u8 = 0x02;
    let (teid, addresses) = bytes.split_first_chunk()?;
    let teid = u32::from_be_bytes(*teid);
    let receivers = parse_addresses(addresses, flags & HAS_V4 != 0, flags & HAS_V6 != 0)?;
    Some(
        receivers
            .into_iter()
            .map(|receiver| TunnelId { receiver, teid })
            .collect(),
    )
}

fn parse_f_teid(value: &[u8]) -> Option<Vec<TunnelId>> {
    const USER_PLANE_CHOOSES: u8 = 0x04;
    let (&flags, rest) = value.split_first()?;
    if flags & USER_PLANE_CHOOSES != 0 {
        return None;
    }
    parse_tunnels(flags, rest)
}

fn parse_outer_header(value: &[u8]) -> Option<Vec<TunnelId>> {
    let (&[flags, _], rest) = value.split_first_chunk()?;
    parse_tunnels(flags, rest)
}

/// A User ID has one length-prefixed field for each flag, from the lowest bit up.
fn parse_user_id(value: &[u8]) -> Option<Imsi> {
    const HAS_IMSI: u8 = 0x01;
    const HAS_SUPI: u8 = 0x10;
    const FILLER_DIGIT: u8 = 0x0f;
    let (&flags, mut fields) = value.split_first()?;
    if flags & HAS_IMSI != 0 {
        let (packed, _) = split_vector8(fields)?;
        let digits = packed.iter().flat_map(|byte| [byte & 0x0f, byte >> 4]);
        let digits = digits.take_while(|&digit| digit != FILLER_DIGIT);
        return Imsi::from_digits(&Vec::from_iter(digits.map(|digit| b'0' + digit)));
    }
    if flags & HAS_SUPI == 0 {
        return None;
    }
    for _ in 0..(flags & (HAS_SUPI - 1)).count_ones() {
        (_, fields) = split_vector8(fields)?;
    }
    let (supi, _) = split_vector8(fields)?;
    Imsi::from_digits(supi.strip_prefix(b"imsi-").unwrap_or(supi))
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;
    use super::*;
    use crate::simulate::pfcp::Session;

    fn create_session() -> Session {
        Session {
            id: 9,
            imsi: Some("001010000021309".into()),
            dnn: "internet",
            addresses: vec![Addr::v4(0x0a2d_0002), Addr::v6([0x20; 16])],
            tunnels: vec![TunnelId {
                receiver: Addr::v4(0x0a00_0004),
                teid: 0x101,
            }],
        }
    }

    #[test]
    fn establishment_yields_subscriber_and_tunnel() {
        let [request, response] = create_session().encode_establishment();
        let mut flow = TestFlow::udp(ports::PFCP);
        assert_eq!(
            flow.send_from_client(&request),
            [
                "Establishment 001010000021309 [10.45.0.2, 2020:2020:2020:2020:2020:2020:2020:2020] [(Some(true), [])]"
            ]
        );
        assert_eq!(
            flow.send_from_server(&response),
            ["Establishment  [] [(None, [TunnelId { receiver: 10.0.0.4, teid: 257 }])]"]
        );
    }

    #[test]
    fn truncated_message_yields_nothing() {
        let [request, _] = create_session().encode_establishment();
        let mut flow = TestFlow::udp(ports::PFCP);
        flow.captured_bytes = request.len() - 1;
        assert!(flow.send_from_client(&request).is_empty());
    }

    #[test]
    fn user_id_has_imsi_or_supi() {
        let parse = |value: &[u8]| parse_user_id(value).map(|imsi| imsi.to_string());
        assert_eq!(parse(b"\x01\x04\x00\x01\x21\xf3").unwrap(), "0010123");
        assert_eq!(parse(b"\x12\x01\x55\x0cimsi-0010123").unwrap(), "0010123");
        assert_eq!(parse(b"\x02\x04\x00\x01\x21\xf3"), None);
    }
}
