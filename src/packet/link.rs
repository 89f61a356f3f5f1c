//! Wired link layers, capture pseudo-headers, and the VLAN, PPPoE and MPLS headers before IP.

use std::fmt;

use super::{DecodeContext, Direction, Packet, PacketKind, Payload, be16, be32, le16};
use crate::types::address::{Addr, Mac};

/// A link type, by its number in capture files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkType(pub u16);

impl LinkType {
    /// BSD loopback.
    pub const NULL: Self = Self(0);
    /// Ethernet.
    pub const ETHERNET: Self = Self(1);
    /// PPP.
    pub const PPP: Self = Self(9);
    /// The number that libpcap uses for [`Self::RAW`] on Linux.
    pub const RAW_LINUX: Self = Self(12);
    /// The number that libpcap uses for [`Self::RAW`] on OpenBSD.
    pub const RAW_OPENBSD: Self = Self(14);
    /// PPP in HDLC-like framing.
    pub const PPP_HDLC: Self = Self(50);
    /// PPPoE without an Ethernet header.
    pub const PPPOE: Self = Self(51);
    /// IPv4 or IPv6 without a link header.
    pub const RAW: Self = Self(101);
    /// 802.11.
    pub const WIFI: Self = Self(105);
    /// OpenBSD loopback.
    pub const LOOP: Self = Self(108);
    /// Linux cooked capture, version 1.
    pub const SLL: Self = Self(113);
    /// 802.11 with a radiotap header.
    pub const RADIOTAP: Self = Self(127);
    /// 802.15.4 with its checksum.
    pub const WPAN_WITH_FCS: Self = Self(195);
    /// IPv4 without a link header.
    pub const IPV4: Self = Self(228);
    /// IPv6 without a link header.
    pub const IPV6: Self = Self(229);
    /// 802.15.4 without its checksum.
    pub const WPAN: Self = Self(230);
    /// Netfilter log messages.
    pub const NFLOG: Self = Self(239);
    /// Linux cooked capture, version 2.
    pub const SLL2: Self = Self(276);
    /// 802.15.4 with a TAP header.
    pub const WPAN_TAP: Self = Self(283);
}

impl fmt::Display for LinkType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match pcap::Linktype(self.0.into()).get_name() {
            Ok(name) => write!(f, "{} ({name})", self.0),
            Err(_) => self.0.fmt(f),
        }
    }
}

pub(super) mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const ETHERNET: u16 = 0x6558;
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
    pub const MPLS: u16 = 0x8847;
    pub const MPLS_MULTICAST: u16 = 0x8848;
    pub const PPPOE: u16 = 0x8864;
    pub const PPP: u16 = 0x880b;
    pub const QINQ: u16 = 0x88a8;
    pub const QINQ_OLD: u16 = 0x9100;
    /// Values up to this are an 802.3 length, and LLC follows.
    pub const MAX_802_3_BYTES: u16 = 1500;
}

pub(super) const ETHER_TYPE_OFFSET: usize = 12;
const ETHERNET_HEADER_BYTES: usize = 14;
const SRC_MAC_OFFSET: usize = 6;
const LOOPBACK_HEADER_BYTES: usize = 4;
const NFLOG_HEADER_BYTES: usize = 4;
const WPAN_TAP_LENGTH_OFFSET: usize = 2;
const PPPOE_HEADER_BYTES: usize = 6;
const VLAN_TAG_BYTES: usize = 4;
const VLAN_ID_MASK: u16 = 0x0fff;
/// An LLC header that announces SNAP, and the first two bytes of the SNAP organization code.
const SNAP_PREFIX: [u8; 5] = [0xaa, 0xaa, 3, 0, 0];
const SNAP_TYPE_OFFSET: usize = 6;
const MAC_BYTES: u8 = 6;
/// The maximum number of VLAN tags, or of MPLS labels, in one frame.
const MAX_TAGS: usize = 8;

/// Field offsets in a Linux cooked capture header.
struct CookedLayout {
    packet_type: usize,
    address_length: usize,
    address: usize,
    protocol: usize,
    payload: usize,
    interface_index: Option<usize>,
}

const SLL_LAYOUT: CookedLayout = CookedLayout {
    packet_type: 1,
    address_length: 5,
    address: 6,
    protocol: 14,
    payload: 16,
    interface_index: None,
};

const SLL2_LAYOUT: CookedLayout = CookedLayout {
    protocol: 0,
    packet_type: 10,
    address_length: 11,
    address: 12,
    payload: 20,
    interface_index: Some(4),
};

impl DecodeContext<'_> {
    #[inline]
    pub(super) fn decode_link<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        if self.packet.link == LinkType::ETHERNET {
            self.decode_ethernet(bytes)
        } else {
            self.decode_other_link(bytes)
        }
    }

    fn decode_other_link<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        use LinkType as L;
        match self.packet.link {
            L::RAW | L::RAW_LINUX | L::RAW_OPENBSD | L::IPV4 | L::IPV6 => self.decode_ip(bytes),
            // The address family's number and byte order vary by system, so the IP version is used.
            L::NULL | L::LOOP => self.decode_ip(bytes.get(LOOPBACK_HEADER_BYTES..)?),
            L::PPP | L::PPP_HDLC => self.decode_ppp(bytes),
            L::PPPOE => self.decode_network(ether_type::PPPOE, bytes),
            L::SLL => self.decode_cooked(&SLL_LAYOUT, bytes),
            L::SLL2 => self.decode_cooked(&SLL2_LAYOUT, bytes),
            L::NFLOG => self.decode_nflog(bytes.get(NFLOG_HEADER_BYTES..)?),
            L::WIFI => self.decode_wifi(bytes, false),
            L::RADIOTAP => self.decode_radiotap(bytes),
            L::WPAN | L::WPAN_WITH_FCS => self.decode_wpan(bytes),
            L::WPAN_TAP => {
                let header_length = usize::from(le16(bytes, WPAN_TAP_LENGTH_OFFSET)?);
                self.decode_wpan(bytes.get(header_length..)?)
            }
            LinkType(other) => {
                self.decoder.unsupported_link_types.insert(other);
                None
            }
        }
    }

    #[inline]
    pub(super) fn decode_ethernet<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let (header, rest) = bytes.split_first_chunk::<ETHERNET_HEADER_BYTES>()?;
        self.packet.dst_mac = Mac::at(header, 0)?;
        self.packet.src_mac = Mac::at(header, SRC_MAC_OFFSET)?;
        match be16(header, ETHER_TYPE_OFFSET)? {
            ether_type::IPV4 => self.decode_ipv4(rest),
            other => self.decode_network(other, rest),
        }
    }

    /// Decodes `bytes`, whose EtherType is `protocol`.
    pub(super) fn decode_network<'a>(
        &mut self,
        mut protocol: u16,
        mut bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        use ether_type::*;
        for _ in 0..MAX_TAGS {
            let type_offset = match protocol {
                IPV4 => return self.decode_ipv4(bytes),
                IPV6 => return self.decode_ipv6(bytes),
                ARP => return self.decode_arp(bytes),
                PPP => return self.decode_ppp(bytes),
                MPLS | MPLS_MULTICAST => return self.decode_mpls(bytes),
                PPPOE => {
                    self.packet.has_shim_header = true;
                    return self.decode_ppp(bytes.get(PPPOE_HEADER_BYTES..)?);
                }
                VLAN | QINQ | QINQ_OLD => {
                    if self.packet.vlan == 0 {
                        self.packet.vlan = be16(bytes, 0)? & VLAN_ID_MASK;
                    } else {
                        self.packet.has_shim_header = true;
                    }
                    size_of::<u16>()
                }
                ..=MAX_802_3_BYTES if bytes.starts_with(&SNAP_PREFIX) => SNAP_TYPE_OFFSET,
                _ => return None,
            };
            protocol = be16(bytes, type_offset)?;
            bytes = &bytes[type_offset + size_of::<u16>()..];
        }
        None
    }

    fn decode_cooked<'a>(&mut self, layout: &CookedLayout, bytes: &'a [u8]) -> Option<Payload<'a>> {
        const BROADCAST: u8 = 1;
        const MULTICAST: u8 = 2;
        const OUTGOING: u8 = 4;
        let address = Mac::at(bytes, layout.address)?;
        if *bytes.get(layout.address_length)? == MAC_BYTES {
            self.packet.src_mac = address;
        }
        match *bytes.get(layout.packet_type)? {
            BROADCAST | MULTICAST => self.packet.dst_mac = Mac::BROADCAST,
            OUTGOING => self.packet.direction = Direction::Out,
            _ => {}
        }
        let protocol = be16(bytes, layout.protocol)?;
        let mut network_bytes = bytes.get(layout.payload..)?;
        let payload = self.decode_network(protocol, network_bytes);
        if protocol == ether_type::VLAN {
            network_bytes = network_bytes.get(VLAN_TAG_BYTES..)?;
        }
        let interface_index = layout
            .interface_index
            .and_then(|offset| be32(bytes, offset));
        let filter = self.decoder.cooked_filter.get_or_insert_default();
        if filter.is_redundant(
            self.packet,
            interface_index,
            network_bytes,
            payload.as_deref().unwrap_or_default(),
        ) {
            // It still counts in the capture's totals, but belongs to no device or flow.
            *self.packet = Packet {
                time: self.packet.time,
                link: self.packet.link,
                port: self.packet.port,
                length: self.packet.length,
                ..Packet::default()
            };
            *self.tunnel = None;
            return None;
        }
        payload
    }

    fn decode_nflog<'a>(&mut self, mut bytes: &'a [u8]) -> Option<Payload<'a>> {
        const ATTRIBUTE_HEADER_BYTES: usize = 4;
        const TYPE_OFFSET: usize = 2;
        const HARDWARE_ADDRESS: u16 = 8;
        const ADDRESS_OFFSET: usize = 4;
        const PAYLOAD: u16 = 9;
        loop {
            // Attributes use the capturing host's byte order. All attribute types are below 256.
            let read_u16 = if *bytes.get(TYPE_OFFSET)? == 0 {
                be16
            } else {
                le16
            };
            let length = usize::from(read_u16(bytes, 0)?).max(ATTRIBUTE_HEADER_BYTES);
            let value = bytes.get(ATTRIBUTE_HEADER_BYTES..length.min(bytes.len()))?;
            match read_u16(bytes, TYPE_OFFSET)? {
                HARDWARE_ADDRESS if be16(value, 0) == Some(MAC_BYTES.into()) => {
                    self.packet.src_mac = Mac::at(value, ADDRESS_OFFSET)?;
                }
                PAYLOAD => return self.decode_ip(value),
                _ => {}
            }
            bytes = bytes.get(length.next_multiple_of(4)..)?;
        }
    }

    fn decode_ppp<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        const HDLC_HEADER: [u8; 2] = [0xff, 0x03];
        const IPV4: u8 = 0x21;
        const IPV6: u8 = 0x57;
        const MPLS: [u8; 2] = [0x02, 0x81];
        const MPLS_MULTICAST: [u8; 2] = [0x02, 0x83];
        match bytes.strip_prefix(&HDLC_HEADER).unwrap_or(bytes) {
            [0, IPV4 | IPV6, rest @ ..] | [IPV4 | IPV6, rest @ ..] => self.decode_ip(rest),
            [high, low, rest @ ..] if matches!([*high, *low], MPLS | MPLS_MULTICAST) => {
                self.decode_mpls(rest)
            }
            _ => None,
        }
    }

    fn decode_mpls<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        const LABEL_BYTES: usize = 4;
        const BOTTOM_OF_STACK: u32 = 0x100;
        self.packet.has_shim_header = true;
        let (labels, _) = bytes.as_chunks::<LABEL_BYTES>();
        let bottom_index = labels
            .iter()
            .take(MAX_TAGS)
            .position(|&label| u32::from_be_bytes(label) & BOTTOM_OF_STACK != 0)?;
        self.decode_ip(bytes.get(LABEL_BYTES * (bottom_index + 1)..)?)
    }

    fn decode_arp<'a>(&mut self, bytes: &[u8]) -> Option<Payload<'a>> {
        const MESSAGE_BYTES: usize = 28;
        const SENDER_ADDRESS_OFFSET: usize = 14;
        const TARGET_ADDRESS_OFFSET: usize = 24;
        const IPV4_BYTES: u8 = 4;
        const REQUEST: u8 = 1;
        const REPLY: u8 = 2;
        let message = bytes.first_chunk::<MESSAGE_BYTES>()?;
        let [_, _, 0x08, 0x00, MAC_BYTES, IPV4_BYTES, 0, operation, ..] = *message else {
            return None;
        };
        self.packet.kind = match operation {
            REQUEST => PacketKind::NeighborQuery,
            REPLY => PacketKind::NeighborReply,
            _ => return None,
        };
        self.packet.src = Addr::v4(be32(message, SENDER_ADDRESS_OFFSET)?);
        self.packet.dst = Addr::v4(be32(message, TARGET_ADDRESS_OFFSET)?);
        None
    }
}
