//! Decodes frames into [`Packet`] summaries.
//!
//! Each layer checks its length, fills in its fields and calls the next layer. A frame that cannot
//! be decoded completely keeps the fields of its outer layers.

mod batch;
mod cooked;
mod flow_key;
mod fragment;
mod icmp;
mod ip;
mod link;
mod ring;
mod summary;
#[cfg(test)]
mod tests;
mod transport;
mod tunnel;
mod wireless;

use std::collections::BTreeSet;

pub use self::batch::{Batch, PacketRef};
pub use self::flow_key::FlowKey;
pub use self::icmp::QuotedPacket;
pub use self::link::LinkType;
pub use self::ring::{RingCounts, RingId};
pub use self::summary::{Direction, FrameMetadata, InterfaceId, Packet, PacketKind, TcpFlags};
pub use self::tunnel::{Gtp, Tunnel, TunnelId};
use crate::types::address::{Addr, Subnet};

/// The maximum depth of tunnels and reassembled datagrams in one frame.
const MAX_NESTING: u8 = 4;

/// Decodes the frames of one capture source, and holds its incomplete IP datagrams.
#[derive(Default)]
pub struct Decoder {
    tunnel_peers: Vec<Subnet>,
    fragments: fragment::Reassembler,
    unsupported_link_types: BTreeSet<u16>,
    cooked_filter: Option<cooked::CookedFilter>,
}

impl Decoder {
    /// Creates a decoder that decapsulates only tunnels between `tunnel_peers`.
    pub fn new(tunnel_peers: Vec<Subnet>) -> Self {
        Self {
            tunnel_peers,
            ..Self::default()
        }
    }

    /// The link types seen so far whose frames could not be decoded.
    pub fn iter_unsupported_links(&self) -> impl Iterator<Item = LinkType> {
        self.unsupported_link_types.iter().copied().map(LinkType)
    }

    /// Decodes `bytes` into `packet` and `tunnel`, and returns the transport payload.
    #[inline]
    fn decode<'a>(
        &mut self,
        packet: &mut Packet,
        bytes: &'a [u8],
        tunnel: &mut Option<Tunnel>,
    ) -> Payload<'a> {
        let uncaptured_bytes = packet.length.saturating_sub(bytes.len() as u32);
        let mut context = DecodeContext {
            decoder: self,
            packet,
            tunnel,
            uncaptured_bytes,
            depth: 0,
        };
        context.decode_link(bytes).unwrap_or(Payload::Borrowed(&[]))
    }

    fn is_tunnel_peer(&self, addr: Addr) -> bool {
        self.tunnel_peers.iter().any(|peer| peer.contains(addr))
    }
}

/// A transport payload. It is owned only if it was reassembled from fragments.
type Payload<'a> = std::borrow::Cow<'a, [u8]>;

/// The decoder's state for one frame. Each `decode_*` method returns the transport payload, if any.
struct DecodeContext<'d> {
    decoder: &'d mut Decoder,
    packet: &'d mut Packet,
    tunnel: &'d mut Option<Tunnel>,
    /// Bytes of the current layer that were on the wire, but were not captured.
    uncaptured_bytes: u32,
    depth: u8,
}

impl DecodeContext<'_> {
    /// Returns `None` once the depth exceeds [`MAX_NESTING`].
    fn increment_depth(&mut self) -> Option<()> {
        self.depth += 1;
        (self.depth <= MAX_NESTING).then_some(())
    }
}

/// Reads a big-endian `u16` at `offset`.
#[inline]
pub(crate) fn be16(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Reads a big-endian `u32` at `offset`.
#[inline]
pub(crate) fn be32(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Reads a little-endian `u16` at `offset`.
#[inline]
pub(crate) fn le16(bytes: &[u8], offset: usize) -> Option<u16> {
    be16(bytes, offset).map(u16::swap_bytes)
}

/// Reads a little-endian `u32` at `offset`.
#[inline]
pub(crate) fn le32(bytes: &[u8], offset: usize) -> Option<u32> {
    be32(bytes, offset).map(u32::swap_bytes)
}

/// Reads an IPv6 address at `offset`.
#[inline]
pub(crate) fn addr6(bytes: &[u8], offset: usize) -> Option<Addr> {
    Some(Addr::v6(*bytes.get(offset..)?.first_chunk()?))
}
