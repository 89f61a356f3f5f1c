//! TCP, UDP and ICMP.

use pnet::packet::tcp::TcpPacket;
use pnet::packet::udp::UdpPacket;

use super::{DecodeContext, PacketKind, Payload, TcpFlags, be16};

pub(super) const ICMP: u8 = 1;
pub(super) const IPV4_IN_IP: u8 = 4;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;
pub(super) const IPV6_IN_IP: u8 = 41;
const GRE: u8 = 47;
pub(super) const ICMPV6: u8 = 58;

const TCP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
pub(super) const ICMP_ID_OFFSET: usize = 4;
const NDP_TARGET_RANGE: std::ops::Range<usize> = 8..24;

pub(super) mod icmp {
    pub const ECHO_REPLY: u8 = 0;
    pub const UNREACHABLE: u8 = 3;
    pub const ECHO_REQUEST: u8 = 8;
    pub const TIMESTAMP_REQUEST: u8 = 13;
    pub const TIMESTAMP_REPLY: u8 = 14;
}

pub(super) mod icmpv6 {
    pub const UNREACHABLE: u8 = 1;
    pub const ECHO_REQUEST: u8 = 128;
    pub const ECHO_REPLY: u8 = 129;
    pub const ROUTER_ADVERTISEMENT: u8 = 134;
    pub const NEIGHBOR_SOLICITATION: u8 = 135;
    pub const NEIGHBOR_ADVERTISEMENT: u8 = 136;
}

impl DecodeContext<'_> {
    #[inline]
    pub(super) fn decode_transport<'a>(
        &mut self,
        protocol: u8,
        bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        match protocol {
            TCP => self.decode_tcp(bytes),
            UDP => self.decode_udp(bytes),
            ICMP | ICMPV6 => self.decode_icmp(protocol, bytes),
            GRE | IPV4_IN_IP | IPV6_IN_IP => self.decode_ip_tunnel(protocol, bytes),
            _ => None,
        }
    }

    #[inline]
    fn decode_tcp<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let header = TcpPacket::new(bytes.first_chunk::<TCP_HEADER_BYTES>()?)?;
        let header_length = (usize::from(header.get_data_offset()) * 4).max(TCP_HEADER_BYTES);
        self.packet.kind = PacketKind::Tcp;
        self.packet.src_port = header.get_source();
        self.packet.dst_port = header.get_destination();
        self.packet.seq = header.get_sequence();
        self.packet.ack = header.get_acknowledgement();
        self.packet.flags = TcpFlags(header.get_flags());
        self.extract_payload(bytes, header_length)
    }

    #[inline]
    fn decode_udp<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let (header, body) = bytes.split_first_chunk::<UDP_HEADER_BYTES>()?;
        let header = UdpPacket::new(header)?;
        if let Some(inner) = self.parse_udp_tunnel(header.get_destination(), body) {
            return self.decode_encapsulated(inner);
        }
        self.packet.kind = PacketKind::Udp;
        self.packet.src_port = header.get_source();
        self.packet.dst_port = header.get_destination();
        self.extract_payload(bytes, UDP_HEADER_BYTES)
    }

    /// An echo's identifier is stored as both ports. The payload of neighbor discovery is its target
    /// address, and that of an error or a router advertisement is the whole ICMP message.
    fn decode_icmp<'a>(&mut self, protocol: u8, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let id = be16(bytes, ICMP_ID_OFFSET)?;
        self.packet.kind = match (protocol, bytes[0]) {
            (ICMP, icmp::ECHO_REQUEST | icmp::TIMESTAMP_REQUEST)
            | (ICMPV6, icmpv6::ECHO_REQUEST) => PacketKind::EchoRequest,
            (ICMP, icmp::ECHO_REPLY | icmp::TIMESTAMP_REPLY) | (ICMPV6, icmpv6::ECHO_REPLY) => {
                PacketKind::EchoReply
            }
            (ICMP, icmp::UNREACHABLE) | (ICMPV6, icmpv6::UNREACHABLE) => {
                self.packet.kind = PacketKind::Unreachable;
                return Some(Payload::Borrowed(bytes));
            }
            (ICMPV6, icmpv6::ROUTER_ADVERTISEMENT) => {
                self.packet.kind = PacketKind::RouterAdvertisement;
                return Some(Payload::Borrowed(bytes));
            }
            (ICMPV6, icmpv6::NEIGHBOR_SOLICITATION) => {
                return self.decode_ndp(PacketKind::NeighborQuery, bytes);
            }
            (ICMPV6, icmpv6::NEIGHBOR_ADVERTISEMENT) => {
                return self.decode_ndp(PacketKind::NeighborReply, bytes);
            }
            _ => return None,
        };
        self.packet.src_port = id;
        self.packet.dst_port = id;
        None
    }

    fn decode_ndp<'a>(&mut self, kind: PacketKind, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let target = bytes.get(NDP_TARGET_RANGE)?;
        self.packet.kind = kind;
        Some(Payload::Borrowed(target))
    }

    #[inline]
    fn extract_payload<'a>(
        &mut self,
        bytes: &'a [u8],
        header_length: usize,
    ) -> Option<Payload<'a>> {
        let wire_length = (bytes.len() as u32).saturating_add(self.uncaptured_bytes);
        self.packet.payload_length = wire_length.saturating_sub(header_length as u32);
        bytes.get(header_length..).map(Payload::Borrowed)
    }
}
