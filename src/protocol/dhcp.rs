//! DHCP (RFC 2131 and RFC 2132): what clients say of themselves, and what servers assign.

use smallvec::SmallVec;

use super::observation::{AttributeKind, DhcpReply, DhcpReplyKind, DhcpRequest, Observation};
use super::parser::{Emit, Input, Interest, ProtocolParser, emit_attribute};
use crate::config;
use crate::packet::{PacketKind, be32};
use crate::types::address::{Addr, Mac};
use crate::types::ports;

const TRANSACTION_ID_OFFSET: usize = 4;
const ASSIGNED_ADDRESS_OFFSET: usize = 16;
const RELAY_ADDRESS_OFFSET: usize = 24;
const CLIENT_MAC_OFFSET: usize = 28;
const COOKIE_OFFSET: usize = 236;
const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];

const BOOTREQUEST: u8 = 1;
const BOOTREPLY: u8 = 2;
const DHCPOFFER: u8 = 2;
const DHCPACK: u8 = 5;

mod option {
    pub const PAD: u8 = 0;
    pub const ROUTER: u8 = 3;
    pub const DNS_SERVERS: u8 = 6;
    pub const HOST_NAME: u8 = 12;
    pub const NTP_SERVERS: u8 = 42;
    pub const REQUESTED_ADDRESS: u8 = 50;
    pub const MESSAGE_TYPE: u8 = 53;
    pub const SERVER_ID: u8 = 54;
    pub const PARAMETER_LIST: u8 = 55;
    pub const VENDOR_CLASS: u8 = 60;
    pub const RELAY_INFORMATION: u8 = 82;
    pub const END: u8 = 255;
}

/// The DHCP parser. It has no state.
#[derive(Default)]
pub(super) struct Dhcp;

impl ProtocolParser for Dhcp {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::DHCP_SERVER]
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        match Message::parse(input.bytes) {
            Some(message) if message.opcode == BOOTREQUEST => message.emit_request(input, emit),
            Some(message) if message.opcode == BOOTREPLY => message.emit_reply(emit),
            _ => {}
        }
        Interest::Continue
    }
}

struct Message<'a> {
    opcode: u8,
    transaction_id: u32,
    assigned_address: Addr,
    is_relayed: bool,
    client_mac: Mac,
    options: &'a [u8],
}

impl<'a> Message<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(Self {
            options: bytes.get(COOKIE_OFFSET..)?.strip_prefix(&MAGIC_COOKIE)?,
            opcode: *bytes.first()?,
            transaction_id: be32(bytes, TRANSACTION_ID_OFFSET)?,
            assigned_address: Addr::v4(be32(bytes, ASSIGNED_ADDRESS_OFFSET)?),
            is_relayed: be32(bytes, RELAY_ADDRESS_OFFSET)? != 0,
            client_mac: Mac::at(bytes, CLIENT_MAC_OFFSET)?,
        })
    }

    /// Iterates over the code and value of each complete option.
    fn iter_options(&self) -> impl Iterator<Item = (u8, &'a [u8])> {
        let mut remaining = self.options;
        std::iter::from_fn(move || {
            while let [option::PAD, rest @ ..] = remaining {
                remaining = rest;
            }
            let (&[code, length], rest) = remaining.split_first_chunk()?;
            let (value, rest) = rest.split_at_checked(length.into())?;
            remaining = rest;
            (code != option::END).then_some((code, value))
        })
    }

    /// Returns the value of option `code`, which is empty if the option is absent.
    fn get_option(&self, code: u8) -> &'a [u8] {
        self.iter_options()
            .find(|option| option.0 == code)
            .map_or(&[], |option| option.1)
    }

    /// Returns a text option without the NUL terminator that some clients append.
    fn get_text_option(&self, code: u8) -> &'a [u8] {
        let value = self.get_option(code);
        &value[..memchr::memchr(0, value).unwrap_or(value.len())]
    }

    fn iter_addresses(&self, code: u8) -> impl Iterator<Item = Addr> {
        let (addresses, _) = self.get_option(code).as_chunks();
        addresses
            .iter()
            .map(|&octets| Addr::v4(u32::from_be_bytes(octets)))
    }

    fn emit_request(&self, input: &Input<'_>, emit: &mut impl Emit) {
        let request = DhcpRequest {
            client_mac: self.client_mac,
            transaction_id: self.transaction_id,
            is_relayed: self.is_relayed,
            host_name: self.get_text_option(option::HOST_NAME),
            parameter_list: self.get_option(option::PARAMETER_LIST),
            vendor_class: self.get_text_option(option::VENDOR_CLASS),
        };
        emit(Observation::DhcpRequest(request));
        // Attributes describe the sender, and a relay agent is not the client.
        if self.client_mac != input.packet.src_mac {
            return;
        }
        emit_attribute(AttributeKind::DhcpHostName, request.host_name, emit);
        emit_attribute(AttributeKind::DhcpVendorClass, request.vendor_class, emit);
        let parameters = format_codes(request.parameter_list.iter().copied());
        emit_attribute(
            AttributeKind::DhcpParameterList,
            parameters.as_bytes(),
            emit,
        );
        if !input.is_truncated() {
            // These options depend on the state of the lease or on the network, not on the client.
            const VARIABLE_OPTIONS: [u8; 3] = [
                option::REQUESTED_ADDRESS,
                option::SERVER_ID,
                option::RELAY_INFORMATION,
            ];
            let codes = self.iter_options().map(|(code, _)| code);
            let codes = format_codes(codes.filter(|code| !VARIABLE_OPTIONS.contains(code)));
            emit_attribute(AttributeKind::DhcpOptionList, codes.as_bytes(), emit);
        }
    }

    fn emit_reply(&self, emit: &mut impl Emit) {
        let kind = match self.get_option(option::MESSAGE_TYPE) {
            [DHCPOFFER] => DhcpReplyKind::Offer,
            [DHCPACK] => DhcpReplyKind::Ack,
            _ => return,
        };
        let dns_servers: SmallVec<Addr, 4> = self.iter_addresses(option::DNS_SERVERS).collect();
        let ntp_servers: SmallVec<Addr, 4> = self.iter_addresses(option::NTP_SERVERS).collect();
        emit(Observation::DhcpReply(DhcpReply {
            kind,
            client_mac: self.client_mac,
            transaction_id: self.transaction_id,
            is_relayed: self.is_relayed,
            address: self.assigned_address,
            server_id: self.iter_addresses(option::SERVER_ID).next(),
            router: self.iter_addresses(option::ROUTER).next(),
            dns_servers: &dns_servers,
            ntp_servers: &ntp_servers,
        }));
    }
}

/// Formats option codes as comma-separated decimal numbers.
fn format_codes(codes: impl Iterator<Item = u8>) -> String {
    const MAX_CODES: usize = 64;
    Vec::from_iter(codes.take(MAX_CODES).map(|code| code.to_string())).join(",")
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::{CLIENT, TestFlow};
    use super::*;

    fn build_message(opcode: u8, client_mac: Mac, relay: [u8; 4], options: &[u8]) -> Vec<u8> {
        let mut message = vec![0; COOKIE_OFFSET];
        message[..8].copy_from_slice(&[opcode, 1, 6, 0, 0, 0, 0, 7]);
        message[16..20].copy_from_slice(&[10, 0, 0, 50]);
        message[24..28].copy_from_slice(&relay);
        message[28..34].copy_from_slice(&client_mac.octets());
        [&message, &MAGIC_COOKIE[..], options].concat()
    }

    const REQUEST_OPTIONS: &[u8] =
        b"\x35\x01\x03\0\x32\x04\x0a\0\0\x32\x0c\x05lamp\0\x37\x03\x01\x03\x06\x3c\x05udhcp\xff";

    #[test]
    fn request_yields_client_options_and_attributes() {
        let mut flow = TestFlow::udp(ports::DHCP_SERVER);
        let request = build_message(BOOTREQUEST, CLIENT.mac, [0; 4], REQUEST_OPTIONS);
        assert_eq!(
            flow.send_from_client(&request),
            [
                "dhcp-request 02:00:00:00:01:01 xid=7 relayed=false lamp [1, 3, 6] udhcp",
                "dhcp-host-name lamp",
                "dhcp-vendor-class udhcp",
                "dhcp-parameter-list 1,3,6",
                "dhcp-option-list 53,12,55,60",
            ]
        );
    }

    #[test]
    fn relayed_request_yields_no_attributes_of_relay() {
        let mut flow = TestFlow::udp(ports::DHCP_SERVER);
        let request = build_message(
            BOOTREQUEST,
            Mac::from_bits(9),
            [10, 0, 0, 1],
            REQUEST_OPTIONS,
        );
        assert_eq!(
            flow.send_from_client(&request),
            ["dhcp-request 00:00:00:00:00:09 xid=7 relayed=true lamp [1, 3, 6] udhcp"]
        );
    }

    #[test]
    fn ack_yields_lease_and_nak_yields_nothing() {
        let mut flow = TestFlow::udp(ports::DHCP_SERVER);
        let options = b"\x35\x01\x05\x03\x04\x0a\0\0\x01\x06\x08\x0a\0\0\x02\x0a\0\0\x03\xff";
        assert_eq!(
            flow.send_from_server(&build_message(BOOTREPLY, CLIENT.mac, [0; 4], options)),
            ["dhcp-Ack 02:00:00:00:01:01 xid=7 10.0.0.50 Some(10.0.0.1) [10.0.0.2, 10.0.0.3]"]
        );
        let nak = build_message(BOOTREPLY, CLIENT.mac, [0; 4], b"\x35\x01\x06\xff");
        assert!(flow.send_from_server(&nak).is_empty());
    }
}
