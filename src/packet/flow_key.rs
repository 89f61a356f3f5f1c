//! The key that both directions of a flow share.

use std::sync::LazyLock;

use ahash::RandomState;

use super::{Packet, PacketKind};
use crate::types::address::Addr;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Replaces a multicast or broadcast destination, because any host may respond.
const ANY_ENDPOINT: (Addr, u16) = (Addr::NONE, 0);

/// A keyed 64-bit hash of both endpoints. Collisions are treated as impossible.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FlowKey(pub u64);

impl FlowKey {
    /// Returns the packet's key, and whether its source is the lower of the two endpoints.
    #[inline]
    pub(super) fn from_packet(packet: &Packet, payload: &[u8]) -> (Self, bool) {
        let (src, dst) = packet.get_flow_endpoints(payload);
        let kind = match packet.kind {
            PacketKind::EchoReply => PacketKind::EchoRequest,
            PacketKind::NeighborReply => PacketKind::NeighborQuery,
            kind => kind,
        };
        let is_multicast =
            dst.is_group() || packet.dst_mac.is_multicast() && kind == PacketKind::Udp;
        let destination = if is_multicast {
            ANY_ENDPOINT
        } else {
            (dst, packet.dst_port)
        };
        Self::from_endpoints(kind, (src, packet.src_port), destination)
    }

    /// The key of all multicast and broadcast UDP traffic from `addr` and `port`.
    pub fn for_multicast_source(addr: Addr, port: u16) -> Self {
        Self::from_endpoints(PacketKind::Udp, (addr, port), ANY_ENDPOINT).0
    }

    #[inline(always)]
    fn from_endpoints(
        kind: PacketKind,
        source: (Addr, u16),
        destination: (Addr, u16),
    ) -> (Self, bool) {
        // Two IPv4 endpoints fit in one input word of the hasher, which halves its work.
        if source.0.is_v4() && destination.0.is_v4() {
            let [source, destination] = [source, destination]
                .map(|(addr, port)| u64::from(addr.bits() as u32) << 16 | u64::from(port));
            let low = source.min(destination) | (kind as u64) << 48;
            let hash = HASHER.hash_one(u128::from(low) << 64 | u128::from(source.max(destination)));
            return (Self(hash), source <= destination);
        }
        let from_lower = source <= destination;
        let hash = HASHER.hash_one((source.min(destination), source.max(destination), kind));
        (Self(hash), from_lower)
    }
}
