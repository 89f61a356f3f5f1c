//! IPv4 and IPv6, with extension headers and fragments.

use pnet::packet::ipv4::{Ipv4Flags, Ipv4Packet};

use super::fragment::FragmentHeader;
use super::{DecodeContext, PacketKind, Payload, addr6, be16, be32};

pub(super) const IPV4_HEADER_BYTES: usize = 20;
pub(super) const IPV6_HEADER_BYTES: usize = 40;

/// Field offsets in the IPv6 header.
pub(super) mod ipv6_offset {
    pub const PAYLOAD_LENGTH: usize = 4;
    pub const NEXT_HEADER: usize = 6;
    pub const HOP_LIMIT: usize = 7;
    pub const SOURCE: usize = 8;
    pub const DESTINATION: usize = 24;
}

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSION_HEADERS: usize = 16;

const FRAGMENT_HEADER_BYTES: usize = 8;
const FRAGMENT_POSITION_OFFSET: usize = 2;
const FRAGMENT_ID_OFFSET: usize = 4;
const FRAGMENT_OFFSET_MASK: u16 = 0xfff8;
const MORE_FRAGMENTS_FLAG: u16 = 1;

impl DecodeContext<'_> {
    pub(super) fn decode_ip<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        if bytes.first()? >> 4 == 6 {
            self.decode_ipv6(bytes)
        } else {
            self.decode_ipv4(bytes)
        }
    }

    #[inline]
    pub(super) fn decode_ipv4<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let header = Ipv4Packet::new(bytes.first_chunk::<IPV4_HEADER_BYTES>()?)?;
        let header_length = usize::from(header.get_header_length()) * 4;
        if header.get_version() != 4 || header_length < IPV4_HEADER_BYTES {
            return None;
        }
        self.packet.kind = PacketKind::OtherIp;
        self.packet.src = header.get_source().into();
        self.packet.dst = header.get_destination().into();
        self.packet.hop_limit = header.get_ttl();
        let body = self
            .trim_trailer(bytes, header.get_total_length().into())
            .get(header_length..)?;
        let protocol = header.get_next_level_protocol().0;
        let has_more = header.get_flags() & Ipv4Flags::MoreFragments != 0;
        let offset = usize::from(header.get_fragment_offset()) * 8;
        if has_more || offset != 0 {
            let fragment = FragmentHeader {
                id: header.get_identification().into(),
                protocol,
                offset,
                has_more,
            };
            return self.decode_fragment(fragment, body);
        }
        self.decode_transport(protocol, body)
    }

    pub(super) fn decode_ipv6<'a>(&mut self, bytes: &'a [u8]) -> Option<Payload<'a>> {
        let (header, body) = bytes.split_first_chunk::<IPV6_HEADER_BYTES>()?;
        if header[0] >> 4 != 6 {
            return None;
        }
        self.packet.kind = PacketKind::OtherIp;
        self.packet.src = addr6(header, ipv6_offset::SOURCE)?;
        self.packet.dst = addr6(header, ipv6_offset::DESTINATION)?;
        self.packet.hop_limit = header[ipv6_offset::HOP_LIMIT];
        let body = self.trim_trailer(body, be16(header, ipv6_offset::PAYLOAD_LENGTH)?.into());
        self.decode_extensions(header[ipv6_offset::NEXT_HEADER], body)
    }

    fn decode_extensions<'a>(
        &mut self,
        mut protocol: u8,
        mut bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        for _ in 0..MAX_EXTENSION_HEADERS {
            let length = match protocol {
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => (usize::from(*bytes.get(1)?) + 1) * 8,
                AUTHENTICATION => (usize::from(*bytes.get(1)?) + 2) * 4,
                FRAGMENT => {
                    let (header, body) = bytes.split_first_chunk::<FRAGMENT_HEADER_BYTES>()?;
                    let position = be16(header, FRAGMENT_POSITION_OFFSET)?;
                    let fragment = FragmentHeader {
                        id: be32(header, FRAGMENT_ID_OFFSET)?,
                        protocol: header[0],
                        offset: usize::from(position & FRAGMENT_OFFSET_MASK),
                        has_more: position & MORE_FRAGMENTS_FLAG != 0,
                    };
                    return self.decode_fragment(fragment, body);
                }
                _ => return self.decode_transport(protocol, bytes),
            };
            protocol = bytes[0];
            bytes = bytes.get(length..)?;
        }
        None
    }

    /// Removes link padding and checksums. Under segmentation offload `declared_length` is zero.
    #[inline]
    fn trim_trailer<'a>(&mut self, bytes: &'a [u8], declared_length: usize) -> &'a [u8] {
        if declared_length == 0 {
            return bytes;
        }
        let missing_bytes = declared_length.saturating_sub(bytes.len()) as u32;
        self.uncaptured_bytes = self.uncaptured_bytes.min(missing_bytes);
        &bytes[..declared_length.min(bytes.len())]
    }

    /// The fragment that completes a datagram is decoded as the whole datagram.
    #[cold]
    fn decode_fragment<'a>(
        &mut self,
        header: FragmentHeader,
        bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        self.increment_depth()?;
        if self.uncaptured_bytes > 0 {
            // A truncated datagram cannot be reassembled, but its first fragment has the ports.
            return if header.offset == 0 {
                self.decode_extensions(header.protocol, bytes)
            } else {
                None
            };
        }
        let datagram = self
            .decoder
            .fragments
            .add_fragment(self.packet, header, bytes)?;
        let payload = self.decode_extensions(header.protocol, &datagram)?;
        Some(Payload::Owned(payload.into_owned()))
    }
}
