//! Tunnels. They are decapsulated only between configured peers, because otherwise any device
//! could encapsulate a packet with another device's source address.

use super::ip::{IPV4_HEADER_BYTES, IPV6_HEADER_BYTES};
use super::link::{ETHER_TYPE_OFFSET, ether_type};
use super::transport::{IPV4_IN_IP, IPV6_IN_IP};
use super::{DecodeContext, PacketKind, Payload, be16, be32};
use crate::types::address::{Addr, Mac};
use crate::types::ports;

/// The encapsulation that a packet arrived in.
#[derive(Clone, Copy, Debug)]
pub struct Tunnel {
    /// The source MAC of the outermost frame.
    pub outer_src_mac: Mac,
    /// The source address of the outermost packet.
    pub outer_src: Addr,
    /// The destination MAC of the outermost frame.
    pub outer_dst_mac: Mac,
    /// The destination address of the outermost packet.
    pub outer_dst: Addr,
    /// The innermost encapsulation, if that is GTP-U.
    pub gtp: Option<Gtp>,
    /// Whether there are several encapsulations, as when GTP-U is mirrored through ERSPAN.
    pub nested: bool,
}

/// The fields of a GTP-U header.
#[derive(Clone, Copy, Debug)]
pub struct Gtp {
    /// The source address of the outer packet.
    pub sender: Addr,
    /// The destination address of the outer packet.
    pub receiver: Addr,
    /// The tunnel endpoint identifier.
    pub teid: u32,
    /// The direction in the 5G PDU session container, if there is one.
    pub uplink: Option<bool>,
}

impl Gtp {
    /// The tunnel that the packet is in.
    pub fn get_tunnel_id(self) -> TunnelId {
        TunnelId {
            receiver: self.receiver,
            teid: self.teid,
        }
    }
}

/// Identifies one direction of a GTP-U tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TunnelId {
    /// The endpoint that receives the tunnel's packets.
    pub receiver: Addr,
    /// The id that the receiver has allocated.
    pub teid: u32,
}

/// The inner packet or frame of a tunnel.
pub(super) struct Encapsulated<'a> {
    ether_type: u16,
    bytes: &'a [u8],
    gtp: Option<Gtp>,
}

impl<'a> Encapsulated<'a> {
    fn new(ether_type: u16, bytes: &'a [u8]) -> Self {
        Self {
            ether_type,
            bytes,
            gtp: None,
        }
    }

    fn from_ip(bytes: &'a [u8]) -> Option<Self> {
        match bytes.first()? >> 4 {
            4 if bytes.len() >= IPV4_HEADER_BYTES => Some(Self::new(ether_type::IPV4, bytes)),
            6 if bytes.len() >= IPV6_HEADER_BYTES => Some(Self::new(ether_type::IPV6, bytes)),
            _ => None,
        }
    }
}

impl DecodeContext<'_> {
    /// Tunnels inside GTP-U are a subscriber's own traffic, whichever addresses they use.
    #[inline]
    fn is_trusted_tunnel(&self) -> bool {
        self.decoder.is_tunnel_peer(self.packet.src)
            && self.decoder.is_tunnel_peer(self.packet.dst)
            && self.tunnel.is_none_or(|tunnel| tunnel.gtp.is_none())
    }

    pub(super) fn decode_ip_tunnel<'a>(
        &mut self,
        protocol: u8,
        bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        if !self.is_trusted_tunnel() {
            self.packet.kind = PacketKind::OpaqueTunnel;
            return None;
        }
        let inner = match protocol {
            IPV4_IN_IP | IPV6_IN_IP => Encapsulated::from_ip(bytes)?,
            _ => parse_gre(bytes)?,
        };
        self.decode_encapsulated(inner)
    }

    #[inline]
    pub(super) fn parse_udp_tunnel<'a>(
        &self,
        dst_port: u16,
        bytes: &'a [u8],
    ) -> Option<Encapsulated<'a>> {
        use ether_type::{ARP, IPV4, IPV6, VLAN};
        if !self.is_trusted_tunnel() {
            return None;
        }
        match dst_port {
            ports::GTP_U => parse_gtp_u(bytes, self.packet.src, self.packet.dst),
            ports::VXLAN | ports::VXLAN_LINUX => parse_vxlan(bytes),
            ports::GENEVE => parse_geneve(bytes),
            ports::TZSP => parse_tzsp(bytes),
            // TZSP senders use any port. On other ports the inner EtherType must be a known one.
            _ => parse_tzsp(bytes).filter(|inner| {
                matches!(
                    be16(inner.bytes, ETHER_TYPE_OFFSET),
                    Some(IPV4 | IPV6 | ARP | VLAN)
                )
            }),
        }
    }

    pub(super) fn decode_encapsulated<'a>(
        &mut self,
        inner: Encapsulated<'a>,
    ) -> Option<Payload<'a>> {
        self.increment_depth()?;
        let packet = &mut *self.packet;
        *self.tunnel = Some(match *self.tunnel {
            Some(outer) => Tunnel {
                gtp: inner.gtp,
                nested: true,
                ..outer
            },
            None => Tunnel {
                outer_src_mac: packet.src_mac,
                outer_src: packet.src,
                outer_dst_mac: packet.dst_mac,
                outer_dst: packet.dst,
                gtp: inner.gtp,
                nested: false,
            },
        });
        packet.src_mac = Mac::NONE;
        packet.dst_mac = Mac::NONE;
        packet.src = Addr::NONE;
        packet.dst = Addr::NONE;
        packet.kind = PacketKind::NotIp;
        match inner.ether_type {
            ether_type::ETHERNET => self.decode_ethernet(inner.bytes),
            other => self.decode_network(other, inner.bytes),
        }
    }
}

fn parse_gre(bytes: &[u8]) -> Option<Encapsulated<'_>> {
    const HEADER_BYTES: usize = 4;
    const PROTOCOL_OFFSET: usize = 2;
    const CHECKSUM: u16 = 0x8000;
    const KEY: u16 = 0x2000;
    const SEQUENCE: u16 = 0x1000;
    const ACKNOWLEDGEMENT: u16 = 0x0080;
    const ERSPAN_1_OR_2: u16 = 0x88be;
    const ERSPAN_2_HEADER_BYTES: usize = 8;
    const ERSPAN_3: u16 = 0x22eb;
    const ERSPAN_3_HEADER_BYTES: usize = 12;
    const ERSPAN_3_SUBHEADER_BYTES: usize = 8;
    let flags = be16(bytes, 0)?;
    let option_count = (flags & (CHECKSUM | KEY | SEQUENCE | ACKNOWLEDGEMENT)).count_ones();
    let body = bytes.get(HEADER_BYTES + 4 * option_count as usize..)?;
    let erspan_length = match be16(bytes, PROTOCOL_OFFSET)? {
        ERSPAN_1_OR_2 if flags & SEQUENCE == 0 => 0,
        ERSPAN_1_OR_2 => ERSPAN_2_HEADER_BYTES,
        ERSPAN_3 => {
            let has_subheader = body.get(ERSPAN_3_HEADER_BYTES - 1)? & 1 != 0;
            ERSPAN_3_HEADER_BYTES + ERSPAN_3_SUBHEADER_BYTES * usize::from(has_subheader)
        }
        protocol => return Some(Encapsulated::new(protocol, body)),
    };
    Some(Encapsulated::new(
        ether_type::ETHERNET,
        body.get(erspan_length..)?,
    ))
}

fn parse_vxlan(bytes: &[u8]) -> Option<Encapsulated<'_>> {
    const HEADER_BYTES: usize = 8;
    const HAS_NETWORK_ID: u8 = 0x08;
    let (header, body) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    (header[0] & HAS_NETWORK_ID != 0).then(|| Encapsulated::new(ether_type::ETHERNET, body))
}

fn parse_geneve(bytes: &[u8]) -> Option<Encapsulated<'_>> {
    const HEADER_BYTES: usize = 8;
    const PROTOCOL_OFFSET: usize = 2;
    const VERSION_MASK: u8 = 0xc0;
    let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    if header[0] & VERSION_MASK != 0 {
        return None;
    }
    let options_length = 4 * usize::from(header[0]);
    Some(Encapsulated::new(
        be16(header, PROTOCOL_OFFSET)?,
        rest.get(options_length..)?,
    ))
}

fn parse_tzsp(bytes: &[u8]) -> Option<Encapsulated<'_>> {
    const VERSION: u8 = 1;
    const RECEIVED: u8 = 0;
    const TRANSMITTED: u8 = 1;
    const ETHERNET: u8 = 1;
    const PADDING: u8 = 0;
    const END: u8 = 1;
    let ([VERSION, RECEIVED | TRANSMITTED, 0, ETHERNET], mut tags) = bytes.split_first_chunk()?
    else {
        return None;
    };
    loop {
        tags = match tags {
            [END, frame @ ..] => return Some(Encapsulated::new(ether_type::ETHERNET, frame)),
            [PADDING, rest @ ..] => rest,
            [_, length, rest @ ..] => rest.get(usize::from(*length)..)?,
            _ => return None,
        };
    }
}

#[inline]
fn parse_gtp_u(bytes: &[u8], sender: Addr, receiver: Addr) -> Option<Encapsulated<'_>> {
    const HEADER_BYTES: usize = 8;
    const TEID_OFFSET: usize = 4;
    const VERSION_MASK: u8 = 0xf0;
    const GTP_VERSION_1: u8 = 0x30;
    const USER_DATA: u8 = 0xff;
    const HAS_EXTENSION: u8 = 0x04;
    const HAS_OPTIONAL_FIELDS: u8 = 0x07;
    const SESSION_CONTAINER: u8 = 0x85;
    const UPLINK_PDU: u8 = 1;
    let (header, mut body) = bytes.split_first_chunk::<HEADER_BYTES>()?;
    let [flags, message_type, ..] = *header;
    if flags & VERSION_MASK != GTP_VERSION_1 || message_type != USER_DATA {
        return None;
    }
    let mut uplink = None;
    if flags & HAS_OPTIONAL_FIELDS != 0 {
        let (&[_, _, _, mut extension_type], rest) = body.split_first_chunk()?;
        body = rest;
        while flags & HAS_EXTENSION != 0 && extension_type != 0 {
            let (extension, rest) = body.split_at_checked(4 * usize::from(*body.first()?))?;
            if extension_type == SESSION_CONTAINER {
                uplink = Some(extension.get(1)? >> 4 == UPLINK_PDU);
            }
            extension_type = *extension.last()?;
            body = rest;
        }
    }
    Some(Encapsulated {
        gtp: Some(Gtp {
            sender,
            receiver,
            teid: be32(header, TEID_OFFSET)?,
            uplink,
        }),
        ..Encapsulated::from_ip(body)?
    })
}
