//! Selects a parser for each flow, and feeds it the flow's payloads.

use std::time::Duration;

use ahash::RandomState;

use super::flow_states::FlowStates;
use super::observation::Observation;
use super::parser::{Emit, Input, Interest};
use super::registry::{ParserId, ParserPorts, ParserState};
use crate::config::Config;
use crate::packet::{Packet, PacketKind, PacketRef};
use crate::types::address::Identity;
use crate::types::time::Time;

const MAX_STATE_BYTES: usize = 8 << 20;
/// Longer than the login grace time of SSH servers.
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// Applies to UDP flows, to closed TCP flows and to flows without a parser.
const SHORT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many payloads of a TCP client are probed while the server has sent none.
const MAX_PROBED_PAYLOADS: u8 = 4;
/// A sequence number further than this from the expected one belongs to another connection.
const MAX_SEQUENCE_DISTANCE: u32 = 1 << 22;

/// What the flow table knows about a packet's flow.
#[derive(Clone, Copy, Debug)]
pub struct FlowInfo {
    /// Whether the sender of the flow's first packet sent this one.
    pub from_initiator: bool,
    /// The server's port. It is an estimate if `is_midstream` is set.
    pub service_port: u16,
    /// Whether the flow's first captured packet was not a SYN or a UDP request.
    pub is_midstream: bool,
}

/// Extracts [`Observation`]s from TCP and UDP payloads.
pub struct Inspector {
    ports: ParserPorts,
    flows: FlowStates<FlowState>,
    credential_hasher: RandomState,
}

enum FlowState {
    /// No probe has matched this many client payloads.
    Unidentified(u8),
    Identified(Session),
}

struct Session {
    parser: ParserState,
    client_is_lower: bool,
    is_closed: bool,
    /// The latest contiguous TCP data of the server, and of the client.
    received: [Option<SequenceRange>; 2],
}

#[derive(Clone, Copy)]
struct SequenceRange {
    start: u32,
    end: u32,
}

impl SequenceRange {
    fn contains(self, seq: u32) -> bool {
        seq.wrapping_sub(self.start) < self.end.wrapping_sub(self.start)
    }
}

impl Inspector {
    /// Creates an inspector for the ports in `config`.
    pub fn new(config: &Config) -> Self {
        Self {
            ports: ParserPorts::new(&config.readings),
            flows: FlowStates::new(MAX_STATE_BYTES),
            credential_hasher: RandomState::new(),
        }
    }

    /// Applies the ports of a reloaded `config` to new flows.
    pub fn configure(&mut self, config: &Config) {
        self.ports = ParserPorts::new(&config.readings);
    }

    /// The memory used for per-flow state, in bytes.
    pub fn get_state_bytes(&self) -> usize {
        self.flows.get_used_bytes()
    }

    /// Removes the state of idle flows.
    pub fn remove_expired(&mut self, now: Time) {
        self.flows.remove_expired(now);
    }

    /// Inspects a TCP or UDP packet that has a payload, or a TCP packet that closes its flow.
    ///
    /// After [`Interest::Done`], the flow's remaining packets must not be passed in.
    pub fn inspect(
        &mut self,
        packet: PacketRef<'_>,
        flow: FlowInfo,
        now: Time,
        mut emit: impl FnMut(Observation<'_>),
    ) -> Interest {
        let (state, owner) = match self.flows.take(packet.flow) {
            Some((state, owner)) => (Some(state), owner),
            // A FIN or RST may be forged or close one direction, so it does not end inspection.
            None if packet.payload_length == 0 => return Interest::Continue,
            None => (None, Identity::from_source(packet.src_mac, packet.src)),
        };
        let context = Context {
            packet,
            flow,
            now,
            credential_hasher: &self.credential_hasher,
        };
        let state = match state {
            Some(FlowState::Identified(mut session)) if !session.is_replaced_by(&packet) => {
                match session.feed(&context, &mut emit) {
                    Interest::Continue => Some(FlowState::Identified(session)),
                    Interest::Done => None,
                }
            }
            Some(FlowState::Unidentified(count)) => self.identify(&context, count, &mut emit),
            _ => self.identify(&context, 0, &mut emit),
        };
        let Some(state) = state else {
            // All multicast traffic of one socket is one flow, whatever its destination ports.
            let is_multicast = packet.dst.is_group() || packet.dst_mac.is_multicast();
            return if is_multicast {
                Interest::Continue
            } else {
                Interest::Done
            };
        };
        let (heap_bytes, timeout) = match &state {
            FlowState::Unidentified(_) => (0, SHORT_IDLE_TIMEOUT),
            FlowState::Identified(session) => {
                let is_tcp = packet.kind == PacketKind::Tcp;
                if !is_tcp && !session.parser.has_datagram_state() {
                    return Interest::Continue;
                }
                let timeout = if is_tcp && !session.is_closed {
                    TCP_IDLE_TIMEOUT
                } else {
                    SHORT_IDLE_TIMEOUT
                };
                (session.parser.count_heap_bytes(), timeout)
            }
        };
        self.flows
            .insert(packet.flow, state, owner, heap_bytes, now, timeout);
        Interest::Continue
    }

    /// Selects a parser by port or else by probe, and feeds it the packet.
    /// Returns `None` if the flow needs no further inspection.
    fn identify(
        &self,
        context: &Context<'_>,
        probed_count: u8,
        emit: &mut impl Emit,
    ) -> Option<FlowState> {
        let Context { packet, flow, .. } = *context;
        if packet.payload_length == 0 {
            return Some(FlowState::Unidentified(probed_count));
        }
        let by_port = self.find_parser_by_port(&packet, flow);
        if let Some((parser, server_port)) = by_port
            && let Some(session) = Session::start(parser, server_port, context, emit)
        {
            return Some(FlowState::Identified(session));
        }
        match ParserId::probe(packet.kind, packet.payload()) {
            Some(parser) if by_port.is_none_or(|(declared, _)| declared != parser) => {
                Session::start(parser, flow.service_port, context, emit).map(FlowState::Identified)
            }
            // The client chooses its first bytes, so the server's first payload is probed too.
            None if packet.kind == PacketKind::Tcp
                && flow.from_initiator
                && !flow.is_midstream
                && probed_count < MAX_PROBED_PAYLOADS =>
            {
                Some(FlowState::Unidentified(probed_count + 1))
            }
            _ => None,
        }
    }

    /// Returns the parser that declares one of the packet's ports, and that port.
    fn find_parser_by_port(&self, packet: &Packet, flow: FlowInfo) -> Option<(ParserId, u16)> {
        let find = |port| Some((self.ports.find_parser(packet.kind, port)?, port));
        if packet.kind == PacketKind::Tcp && !flow.is_midstream {
            // The source port of a SYN is the client's choice.
            return find(flow.service_port);
        }
        if packet.src_port == flow.service_port {
            find(packet.src_port).or_else(|| find(packet.dst_port))
        } else {
            find(packet.dst_port).or_else(|| find(packet.src_port))
        }
    }
}

/// The arguments of one call of [`Inspector::inspect`].
struct Context<'a> {
    packet: PacketRef<'a>,
    flow: FlowInfo,
    now: Time,
    credential_hasher: &'a RandomState,
}

impl Session {
    /// Feeds the first packet to a new parser. Returns `None` if the parser is already done.
    fn start(
        parser: ParserId,
        server_port: u16,
        context: &Context<'_>,
        emit: &mut impl Emit,
    ) -> Option<Self> {
        let packet = context.packet;
        let from_client = if packet.src_port == packet.dst_port {
            context.flow.from_initiator
        } else {
            packet.dst_port == server_port
        };
        let mut session = Self {
            parser: parser.create_state(),
            client_is_lower: from_client == packet.from_lower,
            is_closed: false,
            received: [None; 2],
        };
        (session.feed(context, emit) == Interest::Continue).then_some(session)
    }

    /// Whether `packet` belongs to a new TCP connection between the same ports.
    fn is_replaced_by(&self, packet: &Packet) -> bool {
        let from_client = packet.from_lower == self.client_is_lower;
        let Some(received) = self.received[usize::from(from_client)] else {
            return false;
        };
        let distance = packet.seq.wrapping_sub(received.end).cast_signed();
        packet.payload_length > 0
            && self.is_closed
            && (packet.seq == received.start || distance.unsigned_abs() > MAX_SEQUENCE_DISTANCE)
    }

    fn feed(&mut self, context: &Context<'_>, emit: &mut impl Emit) -> Interest {
        let packet = context.packet;
        let payload = packet.payload();
        let snap_length = self.parser.get_id().get_snap_length();
        let mut input = Input {
            packet: &packet,
            bytes: &payload[..payload.len().min(snap_length)],
            wire_length: packet.payload_length as usize,
            seq: packet.seq,
            from_client: packet.from_lower == self.client_is_lower,
            follows_gap: false,
            is_midstream: context.flow.is_midstream,
            now: context.now,
            credential_hasher: context.credential_hasher,
        };
        if packet.kind == PacketKind::Tcp && input.wire_length > 0 {
            self.remove_retransmitted_bytes(&mut input);
        }
        if input.wire_length > 0 && self.parser.parse(&input, emit) == Interest::Done {
            return Interest::Done;
        }
        // The session outlives a FIN, because the other direction may still carry data.
        if packet.flags.ends_connection() {
            self.is_closed = true;
            self.parser.close(&input, emit);
        }
        Interest::Continue
    }

    /// Only data within the latest contiguous range counts as retransmitted. Otherwise one segment
    /// with a high sequence number would hide all the data that follows it.
    fn remove_retransmitted_bytes(&mut self, input: &mut Input<'_>) {
        let received = &mut self.received[usize::from(input.from_client)];
        let start = input.seq;
        let end = start.wrapping_add(input.wire_length as u32);
        match received {
            Some(range) if start == range.end || range.contains(start) => {
                let repeated = input
                    .wire_length
                    .min(range.end.wrapping_sub(start) as usize);
                input.bytes = input.bytes.get(repeated..).unwrap_or_default();
                input.wire_length -= repeated;
                input.seq = range.end;
                if input.wire_length > 0 {
                    range.end = end;
                }
                if range.end.wrapping_sub(range.start) > MAX_SEQUENCE_DISTANCE {
                    range.start = range.end.wrapping_sub(MAX_SEQUENCE_DISTANCE);
                }
            }
            _ => {
                input.follows_gap = received.is_some();
                *received = Some(SequenceRange { start, end });
            }
        }
    }
}
