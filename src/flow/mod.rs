//! Connection state, and TCP reassembly.
//!
//! A flow counts as answered only when a packet of the responder was captured. Nothing that the
//! initiator sends can establish it.

mod reassembly;
mod table;

use enumset::{EnumSet, EnumSetType};

pub use self::reassembly::{Segment, StreamEvent, TcpReassembler};
pub use self::table::{FlowTable, Hint};
use crate::packet::{FlowKey, Packet, PacketKind, TcpFlags};
use crate::types::device_id::DeviceId;
use crate::types::ports::is_udp_service_port;
use crate::types::time::Time;

const CLOSED_TIMEOUT_SECONDS: u32 = 5;
const HALF_OPEN_TIMEOUT_SECONDS: u32 = 30;
const ESTABLISHED_TIMEOUT_SECONDS: u32 = 900;
/// A request in an unanswered flow is a new attempt after this pause, or at this age of the flow.
/// A one-way UDP stream has no such age.
const REPEAT_IDLE_SECONDS: u32 = 5;
const REPEAT_AGE: std::time::Duration = std::time::Duration::from_secs(10);

/// The index of the initiator in a flow's per-side arrays.
pub const INITIATOR: usize = 0;
/// The index of the responder.
pub const RESPONDER: usize = 1;

/// What the first captured packet of a flow looks like. Its sender chooses this, so it only says
/// which side is probably the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstPacketKind {
    Request,
    /// A reply whose request was not captured.
    Reply,
    /// A segment of a TCP connection that began earlier.
    Midstream,
}

impl From<&Packet> for FirstPacketKind {
    fn from(packet: &Packet) -> Self {
        match packet.kind {
            PacketKind::Tcp if packet.flags.has(TcpFlags::RST) => Self::Reply,
            PacketKind::Tcp if !packet.flags.has(TcpFlags::ACK) => Self::Request,
            PacketKind::Tcp if !packet.flags.has(TcpFlags::SYN) => Self::Midstream,
            PacketKind::Udp
                if is_udp_service_port(packet.src_port)
                    && !is_udp_service_port(packet.dst_port) =>
            {
                Self::Reply
            }
            PacketKind::Udp | PacketKind::EchoRequest | PacketKind::NeighborQuery => Self::Request,
            _ => Self::Reply,
        }
    }
}

/// The progress of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectionState {
    Unanswered,
    Refused,
    /// A SYN-ACK was seen, but not the ACK that follows it.
    Accepted,
    Established,
}

/// The boolean properties of a flow.
#[derive(Debug, EnumSetType)]
pub enum FlowFlag {
    InitiatorIsLower,
    InitiatorSentAck,
    InitiatorSentPayload,
    /// The initiator's address belongs to the device that sends from it.
    InitiatorOwnsAddress,
    ResponderOwnsAddress,
    ReplySeen,
    /// A reply was addressed to the link address of the initiator.
    ReplyReturned,
    Closed,
    /// The responder is outside the local network.
    Remote,
    /// The protocol parsers need no further packets.
    InspectionDone,
    /// Its bytes are added to the profiles in every window, however few they are.
    Watched,
    /// The initiator of a flow that did not start with a request is its server.
    InitiatorIsServer,
    /// It is evidence that its server has clients.
    ProvesServer,
    /// It is evidence that its responder's link address belongs to a router.
    ProvesRouter,
    /// Its first packet went to a multicast or broadcast link address.
    Multicast,
}

/// A request within a flow that awaits its response.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(2))]
pub struct PendingRequest {
    pub since: Time,
    pub size: u16,
    /// The requests a second that its receiver had at the time.
    pub load: u16,
    pub from_initiator: bool,
}

/// One connection, or one exchange of datagrams. It fills one cache line.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub struct Flow {
    pub key: FlowKey,
    pub started: Time,
    /// The wrapping second of its latest packet.
    last_second: u32,
    /// The device that sends each side's packets, or to which they are addressed.
    pub devices: [Option<DeviceId>; 2],
    /// The id of the flow's endpoint in each of those devices' profiles, or zero.
    pub endpoint_ids: [u8; 2],
    /// The payload bytes from each side that are not yet in the profiles.
    pub unrecorded_bytes: [u32; 2],
    pub pending: Option<PendingRequest>,
    /// The wrapping count of the initiator's packets before the flow was established.
    pub unanswered_count: u16,
    /// The RTP sequence number of the latest sampled datagram.
    pub media_sequence: u16,
    pub service_port: u16,
    pub kind: PacketKind,
    pub first_packet: FirstPacketKind,
    pub state: ConnectionState,
    pub flags: EnumSet<FlowFlag>,
}

/// The effect of one packet on its flow.
#[derive(Clone, Copy, Debug)]
pub struct FlowTransition {
    pub from_initiator: bool,
    pub is_new: bool,
    pub previous_state: ConnectionState,
}

impl Flow {
    fn new(key: FlowKey, packet: &Packet, sender: Option<DeviceId>, now: Time) -> Self {
        let first_packet = FirstPacketKind::from(packet);
        let service_port = match first_packet {
            FirstPacketKind::Request => packet.dst_port,
            FirstPacketKind::Reply => packet.src_port,
            FirstPacketKind::Midstream => packet.dst_port.min(packet.src_port),
        };
        let mut flow = Self {
            key,
            started: now,
            last_second: now.secs() as u32,
            devices: [sender, None],
            endpoint_ids: [0; 2],
            unrecorded_bytes: [0; 2],
            pending: None,
            unanswered_count: 0,
            media_sequence: 0,
            service_port,
            kind: packet.kind,
            first_packet,
            state: ConnectionState::Unanswered,
            flags: EnumSet::empty(),
        };
        flow.set_flag(FlowFlag::InitiatorIsLower, packet.from_lower);
        flow.set_flag(FlowFlag::Multicast, packet.dst_mac.is_multicast());
        flow.set_flag(FlowFlag::InitiatorIsServer, service_port != packet.dst_port);
        flow
    }

    /// Whether `flag` is set.
    #[inline]
    pub fn has(&self, flag: FlowFlag) -> bool {
        self.flags.contains(flag)
    }

    /// Sets `flag` if `condition` holds. It never clears it.
    #[inline]
    pub fn set_flag(&mut self, flag: FlowFlag, condition: bool) {
        if condition {
            self.flags |= flag;
        }
    }

    /// Returns the side that sent `packet`.
    #[inline]
    pub fn get_side(&self, packet: &Packet) -> usize {
        usize::from(packet.from_lower != self.has(FlowFlag::InitiatorIsLower))
    }

    /// Returns the side that is the client.
    pub fn get_client_side(&self) -> usize {
        usize::from(self.has(FlowFlag::InitiatorIsServer))
    }

    /// Makes the client the server, whose port is `service_port`.
    pub fn swap_roles(&mut self, service_port: u16) {
        self.flags ^= FlowFlag::InitiatorIsServer;
        self.service_port = service_port;
    }

    /// Whether the address of `side` belongs to the device on that side.
    pub fn owns_address(&self, side: usize) -> bool {
        self.has(if side == INITIATOR {
            FlowFlag::InitiatorOwnsAddress
        } else {
            FlowFlag::ResponderOwnsAddress
        })
    }

    #[inline]
    fn advance(&mut self, packet: &Packet, is_new: bool, now: Time) -> FlowTransition {
        let side = self.get_side(packet);
        let transition = FlowTransition {
            from_initiator: side == INITIATOR,
            is_new,
            previous_state: self.state,
        };
        self.last_second = now.secs() as u32;
        self.unrecorded_bytes[side] =
            self.unrecorded_bytes[side].saturating_add(packet.payload_length);
        self.set_flag(FlowFlag::Closed, packet.flags.ends_connection());
        if self.state != ConnectionState::Established {
            self.advance_handshake(packet, transition.from_initiator);
        }
        transition
    }

    fn advance_handshake(&mut self, packet: &Packet, from_initiator: bool) {
        let is_reset = packet.flags.has(TcpFlags::RST);
        if from_initiator {
            let is_ack = packet.flags.has(TcpFlags::ACK) && !is_reset;
            self.unanswered_count = self.unanswered_count.wrapping_add(1);
            self.set_flag(FlowFlag::InitiatorSentAck, is_ack);
            self.set_flag(FlowFlag::InitiatorSentPayload, packet.payload_length > 0);
            if is_ack && self.state == ConnectionState::Accepted {
                self.state = ConnectionState::Established;
            }
            return;
        }
        self.flags |= FlowFlag::ReplySeen;
        self.state = self.state.max(if is_reset {
            ConnectionState::Refused
        } else if packet.flags.has(TcpFlags::SYN) {
            ConnectionState::Accepted
        } else {
            ConnectionState::Established
        });
    }

    /// Whether `packet` repeats a request that has failed, as a scanner does in its next round.
    fn is_repeated_by(&self, packet: &Packet, now: Time) -> bool {
        let is_due = self.get_idle_seconds(now) >= REPEAT_IDLE_SECONDS
            || self.kind != PacketKind::Udp && now.since(self.started) >= REPEAT_AGE;
        is_due
            && self.get_side(packet) == INITIATOR
            && FirstPacketKind::from(packet) == FirstPacketKind::Request
    }

    /// Whether `packet` starts a new connection or a new attempt on the same ports.
    #[inline]
    fn is_replaced_by(&self, packet: &Packet, now: Time) -> bool {
        self.state < ConnectionState::Accepted && self.is_repeated_by(packet, now)
            || packet.flags.0 & TcpFlags::SYN_ACK.0 == TcpFlags::SYN.0
                && (self.has(FlowFlag::Closed)
                    || self.state == ConnectionState::Established
                    || self.first_packet != FirstPacketKind::Request)
    }

    /// Whether it has been idle for longer than its state allows.
    pub fn is_expired(&self, now: Time) -> bool {
        let timeout = match self.state {
            _ if self.has(FlowFlag::Closed) => CLOSED_TIMEOUT_SECONDS,
            ConnectionState::Established => ESTABLISHED_TIMEOUT_SECONDS,
            _ => HALF_OPEN_TIMEOUT_SECONDS,
        };
        self.get_idle_seconds(now) > timeout
    }

    fn get_idle_seconds(&self, now: Time) -> u32 {
        (now.secs() as u32).wrapping_sub(self.last_second)
    }
}

const _: () = assert!(size_of::<Flow>() == 64);

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn build_segment(from_lower: bool, flags: TcpFlags) -> Packet {
        let mut packet = Packet::default();
        packet.kind = PacketKind::Tcp;
        packet.from_lower = from_lower;
        packet.flags = flags;
        packet
    }

    fn get_final_state(segments: &[(bool, TcpFlags)]) -> ConnectionState {
        let mut flow = Flow::new(
            FlowKey(1),
            &build_segment(true, segments[0].1),
            None,
            Time::ZERO,
        );
        for &(from_initiator, flags) in segments {
            flow.advance(&build_segment(from_initiator, flags), false, Time::ZERO);
        }
        flow.state
    }

    #[test]
    fn handshake_establishes_flow() {
        let segments = [
            (true, TcpFlags::SYN),
            (false, TcpFlags::SYN_ACK),
            (true, TcpFlags::ACK),
        ];
        assert_eq!(get_final_state(&segments[..2]), ConnectionState::Accepted);
        assert_eq!(get_final_state(&segments), ConnectionState::Established);
    }

    #[test]
    fn blind_ack_does_not_establish_flow() {
        let segments = [
            (true, TcpFlags::SYN),
            (true, TcpFlags::ACK),
            (false, TcpFlags::RST),
            (true, TcpFlags::ACK),
        ];
        assert_eq!(get_final_state(&segments[..2]), ConnectionState::Unanswered);
        assert_eq!(get_final_state(&segments), ConnectionState::Refused);
    }
}
