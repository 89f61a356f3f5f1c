//! Decides how much of each payload live capture keeps, from the parsers' declarations.

use super::parser::WHOLE_PAYLOAD;
use super::registry::{ParserId, ParserPorts};
use super::{Protocol, ProtocolPortMap};
use crate::config;
use crate::packet::{FlowKey, Packet};

/// Payload bytes that are kept of every packet, which is enough for every probe.
const MIN_SNAP_LENGTH: usize = 96;
/// How many packets after a probe match may continue the matched message.
const MAX_CONTINUATION_PACKETS: u8 = 16;
const CONTINUATION_SLOT_COUNT: usize = 1024;

/// The snap lengths of one capture thread.
pub struct SnapPolicy {
    reading_ports: ProtocolPortMap,
    parser_ports: ParserPorts,
    /// A direct-mapped cache of the flow directions in which a probe matched recently.
    continuations: Box<[Option<Continuation>]>,
}

#[derive(Clone, Copy)]
struct Continuation {
    flow: FlowKey,
    parser: ParserId,
    remaining_packets: u8,
}

impl SnapPolicy {
    /// The number of payload bytes that are kept of every packet.
    pub const MIN_LENGTH: usize = MIN_SNAP_LENGTH;

    /// Returns the ports on which whole payloads are parsed, for the kernel's capture filter.
    pub fn get_whole_payload_ports(config: &config::Readings) -> Vec<u16> {
        let mut ports = [
            &config.mqtt_ports[..],
            &config.coap_ports,
            &config.modbus_ports,
        ]
        .concat();
        for (port, parser) in ParserPorts::new(config).iter() {
            if parser.get_snap_length() == WHOLE_PAYLOAD {
                ports.push(port);
            }
        }
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// Returns the largest snap length of the parsers that do not read whole payloads.
    pub fn get_max_bounded_length() -> usize {
        let lengths = ParserId::ALL.iter().map(|parser| parser.get_snap_length());
        lengths
            .filter(|&length| length != WHOLE_PAYLOAD)
            .fold(MIN_SNAP_LENGTH, usize::max)
    }

    /// Creates the policy for the ports in `config`.
    pub fn new(config: &config::Readings) -> Self {
        Self {
            reading_ports: ProtocolPortMap::new(config),
            parser_ports: ParserPorts::new(config),
            continuations: vec![None; CONTINUATION_SLOT_COUNT].into(),
        }
    }

    /// Returns how many bytes of `payload` the parsers need.
    #[inline]
    pub fn get_snap_length(&mut self, packet: &Packet, payload: &[u8]) -> usize {
        if payload.is_empty() {
            return 0;
        }
        if let Some((protocol, _)) = self.reading_ports.classify(packet)
            && protocol != Protocol::Encrypted
        {
            return WHOLE_PAYLOAD;
        }
        let parsers = [
            self.parser_ports.find_parser(packet.kind, packet.dst_port),
            self.parser_ports.find_parser(packet.kind, packet.src_port),
            self.find_probed_parser(packet, payload),
        ];
        parsers
            .into_iter()
            .flatten()
            .map(ParserId::get_snap_length)
            .fold(MIN_SNAP_LENGTH, usize::max)
    }

    #[inline]
    fn find_probed_parser(&mut self, packet: &Packet, payload: &[u8]) -> Option<ParserId> {
        let index = (packet.flow.0 as usize) << 1 | usize::from(packet.from_lower);
        let slot = &mut self.continuations[index % CONTINUATION_SLOT_COUNT];
        if let Some(parser) = ParserId::probe(packet.kind, payload) {
            *slot = Some(Continuation {
                flow: packet.flow,
                parser,
                remaining_packets: MAX_CONTINUATION_PACKETS,
            });
            return Some(parser);
        }
        let continuation = slot.as_mut().filter(|entry| entry.flow == packet.flow)?;
        continuation.remaining_packets = continuation.remaining_packets.checked_sub(1)?;
        Some(continuation.parser)
    }
}
