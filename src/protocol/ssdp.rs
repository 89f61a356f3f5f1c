//! SSDP: the UPnP types that a device advertises or searches for, and its software.

use super::http::{RESPONSE_PREFIX, find_header};
use super::observation::AttributeKind;
use super::parser::{Emit, Input, Interest, ProtocolParser, emit_attribute};
use crate::config;
use crate::packet::PacketKind;
use crate::types::ports;

const SEARCH_PREFIX: &[u8] = b"M-SEARCH * ";
const NOTIFY_PREFIX: &[u8] = b"NOTIFY * ";

/// The SSDP parser. It has no state.
#[derive(Default)]
pub(super) struct Ssdp;

impl ProtocolParser for Ssdp {
    const TRANSPORTS: &[PacketKind] = &[PacketKind::Udp];
    const SNAP_LENGTH: usize = 1024;

    fn get_ports(_config: &config::Readings) -> &[u16] {
        &[ports::SSDP]
    }

    fn probe(payload: &[u8]) -> bool {
        [SEARCH_PREFIX, NOTIFY_PREFIX, RESPONSE_PREFIX]
            .iter()
            .any(|prefix| payload.starts_with(prefix))
    }

    fn parse(&mut self, input: &Input<'_>, emit: &mut impl Emit) -> Interest {
        if !Self::probe(input.bytes) {
            return Interest::Continue;
        }
        let find_value = |names: [&str; 2]| {
            let value = names.iter().find_map(|name| find_header(input.bytes, name));
            value.unwrap_or_default()
        };
        emit_attribute(
            AttributeKind::SsdpServer,
            find_value(["server", "user-agent"]),
            emit,
        );
        let target = find_value(["nt", "st"]);
        // A UUID identifies one unit, and says nothing about its type.
        if !target.starts_with(b"uuid:") {
            let kind = if input.bytes.starts_with(SEARCH_PREFIX) {
                AttributeKind::SsdpSearch
            } else {
                AttributeKind::SsdpType
            };
            emit_attribute(kind, target, emit);
        }
        Interest::Continue
    }
}

#[cfg(test)]
mod tests {
    use super::super::test_flow::TestFlow;

    #[test]
    fn messages_yield_types_and_software() {
        let mut flow = TestFlow::udp(1900);
        let notify = b"NOTIFY * HTTP/1.1\r\nNTS: ssdp:alive\r\nNT: urn:acme:device:plug:1\r\nSERVER: Plug/2\r\n\r\n";
        assert_eq!(
            flow.send_from_client(notify),
            ["ssdp-server Plug/2", "ssdp-type urn:acme:device:plug:1"]
        );
        let search = b"M-SEARCH * HTTP/1.1\r\nST:ssdp:all\r\n\r\n";
        assert_eq!(flow.send_from_client(search), ["ssdp-search ssdp:all"]);
        let response = b"HTTP/1.1 200 OK\r\nST: uuid:1234\r\nServer: Plug/2\r\n\r\n";
        assert_eq!(
            TestFlow::udp(40_000).send_from_client(response),
            ["ssdp-server Plug/2"]
        );
    }
}
