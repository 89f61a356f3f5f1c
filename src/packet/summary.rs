//! The decoded fields of one frame.

use serde::{Deserialize, Serialize};

use super::{FlowKey, LinkType, addr6};
use crate::types::address::{Addr, Mac};
use crate::types::endpoint::Transport;
use crate::types::time::Time;

/// The interface that a frame was captured on, as an index into the engine's list of interfaces.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct InterfaceId(pub u16);

/// The direction of a frame on its capture interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    /// Not recorded, as in most capture files and on mirror ports.
    #[default]
    Unknown,
    /// Towards the gateway.
    In,
    /// Sent, routed or bridged by the gateway.
    Out,
}

/// The capture metadata of one frame.
#[derive(Clone, Copy, Debug)]
pub struct FrameMetadata {
    /// The capture time, or zero if the capture has none.
    pub time: Time,
    /// The link type of the frame.
    pub link: LinkType,
    /// The capture interface.
    pub port: InterfaceId,
    /// The direction on the capture interface.
    pub direction: Direction,
    /// The frame's length on the wire, which may exceed the captured length.
    pub length: u32,
}

/// The network or transport protocol of a packet.
///
/// The discriminants are hashed into saved state, so new variants are appended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum PacketKind {
    /// A frame without a decodable IP or ARP header.
    #[default]
    NotIp,
    /// An ARP request or a neighbour solicitation.
    NeighborQuery,
    /// An ARP reply or a neighbour advertisement.
    NeighborReply,
    /// A TCP segment.
    Tcp,
    /// A UDP datagram.
    Udp,
    /// An ICMP echo or timestamp request.
    EchoRequest,
    /// An ICMP echo or timestamp reply.
    EchoReply,
    /// GRE or IP-in-IP between hosts that are not tunnel peers.
    OpaqueTunnel,
    /// Any other IP packet, or a fragment that does not complete its datagram.
    OtherIp,
    /// An IPv6 router advertisement.
    RouterAdvertisement,
    /// An ICMP or ICMPv6 destination-unreachable message.
    Unreachable,
}

/// The flags byte of a TCP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    /// The FIN flag.
    pub const FIN: Self = Self(0x01);
    /// The SYN flag.
    pub const SYN: Self = Self(0x02);
    /// The RST flag.
    pub const RST: Self = Self(0x04);
    /// The ACK flag.
    pub const ACK: Self = Self(0x10);
    /// SYN and ACK.
    pub const SYN_ACK: Self = Self(0x12);
    /// PSH and ACK.
    pub const PUSH_ACK: Self = Self(0x18);
    /// FIN and ACK.
    pub const FIN_ACK: Self = Self(0x11);
    /// RST and ACK.
    pub const RST_ACK: Self = Self(0x14);

    /// Whether any of `flags` is set.
    pub fn has(self, flags: Self) -> bool {
        self.0 & flags.0 != 0
    }

    /// Whether FIN or RST is set.
    pub fn ends_connection(self) -> bool {
        self.has(Self::FIN) || self.has(Self::RST)
    }
}

/// A range of a batch's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    pub start: u32,
    pub length: u32,
}

impl Span {
    #[inline]
    pub fn new(start: usize, length: usize) -> Self {
        Self {
            start: start as u32,
            length: length as u32,
        }
    }

    #[inline]
    pub fn get_bytes(self, buffer: &[u8]) -> &[u8] {
        &buffer[self.start as usize..][..self.length as usize]
    }
}

/// The summary of one frame. After decapsulation it describes the innermost packet.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Packet {
    /// The capture time, or zero if the capture has none.
    pub time: Time,
    /// The key of the packet's flow.
    pub flow: FlowKey,
    /// The source address, or the sender's protocol address in ARP.
    pub src: Addr,
    /// The destination address, or the target's protocol address in ARP.
    pub dst: Addr,
    /// The source MAC, or [`Mac::NONE`].
    pub src_mac: Mac,
    /// The destination MAC, or [`Mac::NONE`].
    pub dst_mac: Mac,
    /// The frame's length on the wire, which may exceed the captured length.
    pub length: u32,
    /// The transport payload's length on the wire.
    pub payload_length: u32,
    /// The TCP sequence number.
    pub seq: u32,
    /// The TCP acknowledgement number.
    pub ack: u32,
    pub(super) frame: Span,
    pub(super) payload: Span,
    /// One more than the index of its tunnel in the batch, or zero.
    pub(super) tunnel: u32,
    /// The source port, or the ICMP echo identifier.
    pub src_port: u16,
    /// The destination port, or the ICMP echo identifier.
    pub dst_port: u16,
    /// The capture interface.
    pub port: InterfaceId,
    /// The outermost VLAN id, or zero.
    pub vlan: u16,
    /// The link type of the frame.
    pub link: LinkType,
    /// The network or transport protocol.
    pub kind: PacketKind,
    /// The TCP flags.
    pub flags: TcpFlags,
    /// The TTL or hop limit.
    pub hop_limit: u8,
    /// The direction on the capture interface.
    pub direction: Direction,
    /// Whether PPPoE or MPLS hides the IP header from a firewall's address match.
    pub has_shim_header: bool,
    /// Whether the source is the lower of its flow's two endpoints.
    pub from_lower: bool,
    pub(super) is_reassembled: bool,
}

impl Packet {
    /// The assumed size of the segments in a frame that was captured before segmentation offload.
    const OFFLOAD_SEGMENT_BYTES: u32 = 1448;
    const MAX_ETHERNET_SEGMENT_BYTES: u32 = 1460;

    #[inline]
    pub(super) fn new(frame: FrameMetadata) -> Self {
        let FrameMetadata {
            time,
            link,
            port,
            direction,
            length,
        } = frame;
        Self {
            time,
            link,
            port,
            direction,
            length,
            ..Self::default()
        }
    }

    /// The capture metadata of the frame.
    pub fn get_metadata(&self) -> FrameMetadata {
        FrameMetadata {
            time: self.time,
            link: self.link,
            port: self.port,
            direction: self.direction,
            length: self.length,
        }
    }

    /// How many packets this frame was on the wire, and their total length.
    #[inline]
    pub fn count_segments(&self) -> (u32, u32) {
        if self.payload_length <= Self::MAX_ETHERNET_SEGMENT_BYTES || self.kind != PacketKind::Tcp {
            return (1, self.length);
        }
        let count = self.payload_length.div_ceil(Self::OFFLOAD_SEGMENT_BYTES);
        let header_bytes = self.length.saturating_sub(self.payload_length);
        (
            count,
            self.length
                .saturating_add(header_bytes.saturating_mul(count - 1)),
        )
    }

    /// The source and destination of the flow. The `payload` of an NDP message is its target address.
    #[inline]
    pub(super) fn get_flow_endpoints(&self, payload: &[u8]) -> (Addr, Addr) {
        match self.kind {
            PacketKind::NeighborQuery => (self.src, addr6(payload, 0).unwrap_or(self.dst)),
            PacketKind::NeighborReply => (addr6(payload, 0).unwrap_or(self.src), self.dst),
            _ => (self.src, self.dst),
        }
    }

    /// Whether this is an ARP or NDP message.
    #[inline]
    pub fn is_neighbor_discovery(&self) -> bool {
        matches!(
            self.kind,
            PacketKind::NeighborQuery | PacketKind::NeighborReply
        )
    }

    /// Whether the hop limit is just below a common initial value. The sender controls this.
    #[inline]
    pub fn is_likely_routed(&self) -> bool {
        self.hop_limit != 64 && matches!(self.hop_limit, 33..=59 | 61..=63 | 97..=127 | 224..=254)
    }
}

impl PacketKind {
    /// Returns the transport of the endpoints that such packets belong to.
    pub fn get_transport(self) -> Option<Transport> {
        match self {
            Self::Tcp => Some(Transport::Tcp),
            Self::Udp => Some(Transport::Udp),
            Self::EchoRequest | Self::EchoReply => Some(Transport::Icmp),
            _ => None,
        }
    }
}
