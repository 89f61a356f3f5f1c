//! The content of ICMP errors and router advertisements, which is parsed on demand.

use std::time::Duration;

use pnet::packet::ipv4::Ipv4Packet;

use super::ip::{IPV6_HEADER_BYTES, ipv6_offset};
use super::transport::{ICMP, ICMP_ID_OFFSET, ICMPV6, TCP, UDP, icmp, icmpv6};
use super::{FlowKey, Packet, PacketKind, PacketRef, addr6, be16};
use crate::types::address::Addr;

const CODE_OFFSET: usize = 1;
const ROUTER_LIFETIME_OFFSET: usize = 6;
const QUOTE_OFFSET: usize = 8;
const DST_PORT_OFFSET: usize = 2;

/// The packet that a destination-unreachable message reports. The message's sender can forge it.
#[derive(Clone, Copy, Debug)]
pub struct QuotedPacket {
    /// The key of the quoted packet's flow.
    pub flow: FlowKey,
    /// Whether the quoted source is the lower of the flow's endpoints.
    pub from_lower: bool,
    /// The quoted destination address.
    pub dst: Addr,
    /// The code of the message, which differs between ICMP and ICMPv6.
    pub icmp_code: u8,
}

impl PacketRef<'_> {
    /// Returns the TCP, UDP or echo request packet that a [`PacketKind::Unreachable`] message
    /// quotes, provided that the message is addressed to the quoted source.
    pub fn parse_quoted_packet(self) -> Option<QuotedPacket> {
        if self.kind != PacketKind::Unreachable {
            return None;
        }
        let quote = self.payload().get(QUOTE_OFFSET..)?;
        let mut packet = Packet::default();
        let (protocol, header_length) = if self.src.is_v4() {
            let header =
                Ipv4Packet::new(quote).filter(|header| header.get_fragment_offset() == 0)?;
            packet.src = header.get_source().into();
            packet.dst = header.get_destination().into();
            (
                header.get_next_level_protocol().0,
                4 * usize::from(header.get_header_length()),
            )
        } else {
            packet.src = addr6(quote, ipv6_offset::SOURCE)?;
            packet.dst = addr6(quote, ipv6_offset::DESTINATION)?;
            (quote[ipv6_offset::NEXT_HEADER], IPV6_HEADER_BYTES)
        };
        let transport = quote.get(header_length..)?;
        let (kind, src_port_offset, dst_port_offset) = match (protocol, *transport.first()?) {
            (TCP, _) => (PacketKind::Tcp, 0, DST_PORT_OFFSET),
            (UDP, _) => (PacketKind::Udp, 0, DST_PORT_OFFSET),
            (ICMP, icmp::ECHO_REQUEST) | (ICMPV6, icmpv6::ECHO_REQUEST) => {
                (PacketKind::EchoRequest, ICMP_ID_OFFSET, ICMP_ID_OFFSET)
            }
            _ => return None,
        };
        packet.kind = kind;
        packet.src_port = be16(transport, src_port_offset)?;
        packet.dst_port = be16(transport, dst_port_offset)?;
        let (flow, from_lower) = FlowKey::from_packet(&packet, &[]);
        (packet.src == self.dst).then_some(QuotedPacket {
            flow,
            from_lower,
            dst: packet.dst,
            icmp_code: self.payload()[CODE_OFFSET],
        })
    }

    /// Returns the router lifetime of a [`PacketKind::RouterAdvertisement`]. It is zero if the sender
    /// is not a default router, as with a Thread border router that only advertises routes.
    pub fn get_router_lifetime(self) -> Option<Duration> {
        if self.kind != PacketKind::RouterAdvertisement {
            return None;
        }
        let seconds = be16(self.payload(), ROUTER_LIFETIME_OFFSET)?;
        Some(Duration::from_secs(seconds.into()))
    }
}
