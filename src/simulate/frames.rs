//! Builds Ethernet frames with correct lengths and checksums.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use pnet::packet::ip::{IpNextHeaderProtocol, IpNextHeaderProtocols as Protocols};
use pnet::packet::ipv4::{self, MutableIpv4Packet};
use pnet::packet::ipv6::MutableIpv6Packet;
use pnet::packet::tcp::MutableTcpPacket;
use pnet::packet::util;

use crate::packet::TcpFlags;
use crate::types::address::{Addr, Mac};
use crate::types::ports;

/// One endpoint of a flow, as it appears on the captured link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    /// Link address.
    pub mac: Mac,
    /// IP address.
    pub addr: Addr,
    /// TCP or UDP port.
    pub port: u16,
    /// TTL or hop limit of the packets that it sends.
    pub hop_limit: u8,
}

impl Host {
    /// The broadcast destination.
    pub const BROADCAST: Self = Self {
        mac: Mac::BROADCAST,
        addr: Addr::v4(u32::MAX),
        port: 0,
        hop_limit: 0,
    };

    /// The `n`th host of 10.0.0.0/8.
    pub const fn numbered(n: u32) -> Self {
        Self {
            mac: Mac::from_bits(0x0200_0000_0000 | n as u64),
            addr: Addr::v4(0x0a00_0000 | n),
            port: 0,
            hop_limit: 64,
        }
    }

    /// Returns this host with another `port`.
    #[must_use]
    pub const fn with_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Returns this host with another IP address.
    #[must_use]
    pub const fn at(self, addr: Addr) -> Self {
        Self { addr, ..self }
    }

    /// The `n`th host of a unique local IPv6 network, on this MAC.
    #[must_use]
    pub fn at_v6(self, n: u32) -> Self {
        self.at(Addr::v6((0xfd00_u128 << 112 | u128::from(n)).to_be_bytes()))
    }

    /// Returns the `n`th remote host behind this router, from the documentation address ranges.
    #[must_use]
    pub const fn remote(self, n: u32) -> Self {
        let network = [0xc000_0200, 0xc633_6400, 0xcb00_7100][(n / 254 % 3) as usize];
        Self {
            addr: Addr::v4(network + 1 + n % 254),
            hop_limit: 55,
            ..self
        }
    }
}

/// The transport-layer content of a frame.
#[derive(Clone, Copy)]
pub enum TransportPayload<'a> {
    Tcp {
        flags: TcpFlags,
        seq: u32,
        ack: u32,
        payload: &'a [u8],
    },
    Udp(&'a [u8]),
    Echo {
        reply: bool,
    },
    /// ARP or NDP, by the family of the addresses.
    NeighborQuery,
    NeighborReply,
    /// An IPv6 advertisement of a default router.
    RouterAdvertisement,
}

impl TransportPayload<'_> {
    /// Returns a TCP segment without payload.
    pub const fn bare(flags: TcpFlags, seq: u32, ack: u32) -> Self {
        Self::Tcp {
            flags,
            seq,
            ack,
            payload: &[],
        }
    }
}

/// Appends a frame to `out`.
pub fn build(out: &mut Vec<u8>, from: Host, to: Host, payload: TransportPayload<'_>) {
    out.extend(to.mac.octets().into_iter().chain(from.mac.octets()));
    match (from.addr.ip(), to.addr.ip(), payload) {
        (
            IpAddr::V4(sender),
            IpAddr::V4(target),
            TransportPayload::NeighborQuery | TransportPayload::NeighborReply,
        ) => {
            let is_reply = matches!(payload, TransportPayload::NeighborReply);
            out.extend([
                0x08,
                0x06,
                0,
                1,
                0x08,
                0x00,
                6,
                4,
                0,
                1 + u8::from(is_reply),
            ]);
            out.extend(from.mac.octets().into_iter().chain(sender.octets()));
            out.extend(
                if is_reply { to.mac } else { Mac::NONE }
                    .octets()
                    .into_iter()
                    .chain(target.octets()),
            );
        }
        _ => {
            out.extend(if from.addr.is_v4() {
                [0x08, 0x00]
            } else {
                [0x86, 0xdd]
            });
            write_ip(out, from, to, payload);
        }
    }
}

/// Appends a frame that carries the packet in a GTP-U tunnel between the two `carriers`.
pub fn build_in_gtp(
    out: &mut Vec<u8>,
    carriers: (Host, Host),
    teid: u32,
    uplink: bool,
    packet: (Host, Host, TransportPayload<'_>),
) {
    let datagram = encode_gtp(teid, Some(uplink), packet);
    build(
        out,
        carriers.0.with_port(ports::GTP_U),
        carriers.1.with_port(ports::GTP_U),
        TransportPayload::Udp(&datagram),
    );
}

/// Returns a GTP-U message that carries the packet. With `is_uplink`, it has a 5G session container.
pub fn encode_gtp(
    teid: u32,
    is_uplink: Option<bool>,
    (from, to, payload): (Host, Host, TransportPayload<'_>),
) -> Vec<u8> {
    const USER_DATA: u8 = 0xff;
    const SESSION_CONTAINER: u8 = 0x85;
    let mut body = Vec::new();
    if let Some(is_uplink) = is_uplink {
        body.extend([
            0,
            0,
            0,
            SESSION_CONTAINER,
            1,
            u8::from(is_uplink) << 4,
            9,
            0,
        ]);
    }
    write_ip(&mut body, from, to, payload);
    encode_gtp_message(USER_DATA, is_uplink.is_some(), teid, &body)
}

/// Returns the GTP-U message that ends a tunnel's data after a handover.
pub fn encode_end_marker(teid: u32) -> Vec<u8> {
    const END_MARKER: u8 = 0xfe;
    encode_gtp_message(END_MARKER, false, teid, &[])
}

fn encode_gtp_message(message_type: u8, has_extension: bool, teid: u32, body: &[u8]) -> Vec<u8> {
    let flags = if has_extension { 0x34 } else { 0x30 };
    [
        &[flags, message_type],
        &(body.len() as u16).to_be_bytes(),
        &teid.to_be_bytes()[..],
        body,
    ]
    .concat()
}

fn write_ip(out: &mut Vec<u8>, from: Host, to: Host, payload: TransportPayload<'_>) {
    let start = out.len();
    let header = if from.addr.is_v4() { 20 } else { 40 };
    out.resize(start + header, 0);
    let (protocol, checksum_at) = write_transport(out, from, to, payload);
    let (header, body) = out[start..].split_at_mut(header);
    let checksum = match (from.addr.ip(), to.addr.ip()) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => {
            write_ipv4_header(header, body, (src, dst), protocol, from.hop_limit)
        }
        _ => {
            let hop_limit = if matches!(
                payload,
                TransportPayload::NeighborQuery
                    | TransportPayload::NeighborReply
                    | TransportPayload::RouterAdvertisement
            ) {
                255
            } else {
                from.hop_limit
            };
            write_ipv6_header(
                header,
                body,
                (from.addr.bits().into(), to.addr.bits().into()),
                protocol,
                hop_limit,
            )
        }
    };
    let checksum = if checksum == 0 && protocol == Protocols::Udp {
        u16::MAX
    } else {
        checksum
    };
    body[checksum_at..][..2].copy_from_slice(&checksum.to_be_bytes());
}

/// Fills in the header, and returns the checksum for the body.
fn write_ipv4_header(
    header: &mut [u8],
    body: &[u8],
    (src, dst): (Ipv4Addr, Ipv4Addr),
    protocol: IpNextHeaderProtocol,
    ttl: u8,
) -> u16 {
    let mut packet = MutableIpv4Packet::new(header).expect("buffer has the size of an IPv4 header");
    packet.set_version(4);
    packet.set_header_length(5);
    packet.set_total_length(20 + body.len() as u16);
    packet.set_ttl(ttl);
    packet.set_next_level_protocol(protocol);
    packet.set_source(src);
    packet.set_destination(dst);
    packet.set_checksum(ipv4::checksum(&packet.to_immutable()));
    if protocol == Protocols::Icmp {
        util::checksum(body, 1)
    } else {
        util::ipv4_checksum(body, body.len(), &[], &src, &dst, protocol)
    }
}

fn write_ipv6_header(
    header: &mut [u8],
    body: &[u8],
    (src, dst): (Ipv6Addr, Ipv6Addr),
    protocol: IpNextHeaderProtocol,
    hop_limit: u8,
) -> u16 {
    let mut packet = MutableIpv6Packet::new(header).expect("buffer has the size of an IPv6 header");
    packet.set_version(6);
    packet.set_payload_length(body.len() as u16);
    packet.set_next_header(protocol);
    packet.set_hop_limit(hop_limit);
    packet.set_source(src);
    packet.set_destination(dst);
    util::ipv6_checksum(body, body.len(), &[], &src, &dst, protocol)
}

/// Appends the transport header and payload. Returns the protocol and the checksum offset.
fn write_transport(
    out: &mut Vec<u8>,
    from: Host,
    to: Host,
    payload: TransportPayload<'_>,
) -> (IpNextHeaderProtocol, usize) {
    match payload {
        TransportPayload::Tcp {
            flags,
            seq,
            ack,
            payload,
        } => {
            let mut header = [0; 20];
            let mut segment =
                MutableTcpPacket::new(&mut header).expect("buffer has the size of a TCP header");
            segment.set_source(from.port);
            segment.set_destination(to.port);
            segment.set_sequence(seq);
            segment.set_acknowledgement(ack);
            segment.set_data_offset(5);
            segment.set_flags(flags.0);
            segment.set_window(u16::MAX);
            out.extend_from_slice(&header);
            out.extend_from_slice(payload);
            (Protocols::Tcp, 16)
        }
        TransportPayload::Udp(payload) => {
            out.extend_from_slice(
                [from.port, to.port, 8 + payload.len() as u16, 0]
                    .map(u16::to_be_bytes)
                    .as_flattened(),
            );
            out.extend_from_slice(payload);
            (Protocols::Udp, 6)
        }
        TransportPayload::Echo { reply } => {
            let (kinds, protocol) = if from.addr.is_v4() {
                ([8, 0], Protocols::Icmp)
            } else {
                ([128, 129], Protocols::Icmpv6)
            };
            out.extend([kinds[usize::from(reply)], 0, 0, 0, 0, 1, 0, 1]);
            (protocol, 2)
        }
        TransportPayload::RouterAdvertisement => {
            const LIFETIME_SECONDS: u16 = 1800;
            out.extend([134, 0, 0, 0, 64, 0]);
            out.extend(LIFETIME_SECONDS.to_be_bytes().into_iter().chain([0; 8]));
            (Protocols::Icmpv6, 2)
        }
        TransportPayload::NeighborQuery | TransportPayload::NeighborReply => {
            let (kind, target, option) = if matches!(payload, TransportPayload::NeighborQuery) {
                (135, to.addr, 1)
            } else {
                (136, from.addr, 2)
            };
            out.extend(
                [kind, 0, 0, 0, 0, 0, 0, 0]
                    .into_iter()
                    .chain(target.bits().to_be_bytes()),
            );
            out.extend([option, 1].into_iter().chain(from.mac.octets()));
            (Protocols::Icmpv6, 2)
        }
    }
}
