//! Reduces a capture of all interfaces (`tcpdump -i any`) to what the local bridge would show.
//!
//! Such a capture has a frame once for each interface that it crosses, and has the WAN side of each
//! translated flow too.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{Direction, Packet, PacketKind, TcpFlags, be16};
use crate::types::address::Addr;
use crate::types::time::Time;

const TABLE_SLOTS: usize = 4096;
const MAX_WAN_ADDRESSES: usize = 8;
const MAX_LAN_ADDRESSES: usize = 65_536;
/// The kernel passes a frame between stacked interfaces at once.
const MAX_STACK_DELAY_SECONDS: f32 = 0.002;
/// A forwarded frame may wait in a queue.
const MAX_FORWARDING_DELAY_SECONDS: f32 = 0.1;
/// A received frame may cross a VLAN interface and a bridge after its port. The limit keeps a flood
/// of identical frames visible where the capture has no interface indexes.
const MAX_RECEIVED_COPIES: u8 = 2;
const HASHED_BYTES: usize = 128;

/// The first sighting of a frame.
#[derive(Clone, Copy, Default)]
struct Sighting {
    hash: u64,
    time: Time,
    interface_index: Option<u32>,
    is_outgoing: bool,
    copy_count: u8,
}

/// A received packet, which the gateway may forward with other addresses.
#[derive(Clone, Copy, Default)]
struct Arrival {
    hash: u64,
    time: Time,
    src: Addr,
    dst: Addr,
}

/// The recent frames of a Linux cooked capture, and the addresses on each side of the gateway.
pub(super) struct CookedFilter {
    sightings: Vec<Sighting>,
    arrivals: Vec<Arrival>,
    /// The addresses that the gateway translates sources to.
    wan_addresses: Vec<Addr>,
    /// Hosts whose frames are bridged or translated.
    lan_addresses: ahash::HashSet<Addr>,
}

impl Default for CookedFilter {
    fn default() -> Self {
        Self {
            sightings: vec![Sighting::default(); TABLE_SLOTS],
            arrivals: vec![Arrival::default(); TABLE_SLOTS],
            wan_addresses: Vec::new(),
            lan_addresses: ahash::HashSet::default(),
        }
    }
}

impl CookedFilter {
    /// Whether a capture on the bridge would lack this frame. `network_bytes` starts at its network
    /// header, and `payload` is its transport payload.
    pub fn is_redundant(
        &mut self,
        packet: &Packet,
        interface_index: Option<u32>,
        network_bytes: &[u8],
        payload: &[u8],
    ) -> bool {
        if self.is_copy(packet, interface_index, network_bytes) {
            return true;
        }
        let is_forwarded = self.track_forwarding(packet, network_bytes, payload);
        if packet.direction == Direction::Out {
            let is_from_lan =
                is_forwarded && self.lan_addresses.contains(&packet.src) && packet.dst.is_host();
            (is_from_lan || self.wan_addresses.contains(&packet.src))
                && !self.lan_addresses.contains(&packet.dst)
        } else {
            self.wan_addresses.contains(&packet.dst) && !self.lan_addresses.contains(&packet.src)
        }
    }

    fn is_copy(
        &mut self,
        packet: &Packet,
        interface_index: Option<u32>,
        network_bytes: &[u8],
    ) -> bool {
        let hash = xxh3_64_with_seed(trim_padding(packet, network_bytes), packet.src_mac.bits());
        let is_outgoing = packet.direction == Direction::Out;
        let first = &mut self.sightings[hash as usize % TABLE_SLOTS];
        let is_same_direction = first.is_outgoing == is_outgoing;
        let max_delay = if is_outgoing && (!is_same_direction || interface_index.is_some()) {
            MAX_FORWARDING_DELAY_SECONDS
        } else {
            MAX_STACK_DELAY_SECONDS
        };
        let is_other_interface = match interface_index {
            Some(_) => interface_index != first.interface_index,
            None => is_outgoing || first.copy_count < MAX_RECEIVED_COPIES,
        };
        let is_copy = first.hash == hash
            && packet.time.secs_since(first.time) <= max_delay
            && (is_other_interface || !is_same_direction);
        if !is_copy {
            *first = Sighting {
                hash,
                time: packet.time,
                interface_index,
                is_outgoing,
                copy_count: 0,
            };
            return false;
        }
        first.copy_count = first.copy_count.saturating_add(1);
        if !first.is_outgoing && !packet.is_likely_routed() {
            self.add_lan_address(packet.src);
        }
        true
    }

    /// Returns whether `packet` is the forwarded form of a received one, and learns from the
    /// translation between the two.
    fn track_forwarding(&mut self, packet: &Packet, network_bytes: &[u8], payload: &[u8]) -> bool {
        if matches!(
            packet.kind,
            PacketKind::NotIp | PacketKind::NeighborQuery | PacketKind::NeighborReply
        ) {
            return false;
        }
        let hash = hash_untranslated_fields(packet, network_bytes, payload);
        let slot = &mut self.arrivals[hash as usize % TABLE_SLOTS];
        if packet.direction != Direction::Out {
            *slot = Arrival {
                hash,
                time: packet.time,
                src: packet.src,
                dst: packet.dst,
            };
            return false;
        }
        let arrival = *slot;
        if arrival.hash != hash
            || packet.time.secs_since(arrival.time) > MAX_FORWARDING_DELAY_SECONDS
        {
            return false;
        }
        // Source NAT changes the client's address. Port forwarding changes the server's.
        let translation = match (
            arrival.src == packet.src,
            arrival.dst == packet.dst,
            is_from_client(packet),
        ) {
            (false, true, Some(true)) => Some((arrival.src, packet.src)),
            (true, false, Some(false)) => Some((packet.dst, arrival.dst)),
            _ => None,
        };
        if let Some((lan_address, wan_address)) = translation {
            self.add_lan_address(lan_address);
            if !self.wan_addresses.contains(&wan_address) {
                self.wan_addresses.truncate(MAX_WAN_ADDRESSES - 1);
                self.wan_addresses.insert(0, wan_address);
            }
        }
        true
    }

    fn add_lan_address(&mut self, address: Addr) {
        if address.is_host() && self.lan_addresses.len() < MAX_LAN_ADDRESSES {
            self.lan_addresses.insert(address);
        }
    }
}

/// Returns `None` if the packet does not show which end opened its flow.
fn is_from_client(packet: &Packet) -> Option<bool> {
    match packet.kind {
        PacketKind::Tcp if packet.flags.has(TcpFlags::SYN) => {
            Some(!packet.flags.has(TcpFlags::ACK))
        }
        PacketKind::Tcp | PacketKind::Udp if packet.src_port != packet.dst_port => {
            Some(packet.src_port > packet.dst_port)
        }
        PacketKind::EchoRequest => Some(true),
        PacketKind::EchoReply => Some(false),
        _ => None,
    }
}

/// Returns the start of the packet without link padding, which only some of its copies have.
fn trim_padding<'a>(packet: &Packet, network_bytes: &'a [u8]) -> &'a [u8] {
    const IPV4_LENGTH_OFFSET: usize = 2;
    const ARP_BYTES: usize = 28;
    let length = match packet.kind {
        PacketKind::NeighborQuery | PacketKind::NeighborReply if packet.src.is_v4() => ARP_BYTES,
        _ if is_ipv4(network_bytes) => be16(network_bytes, IPV4_LENGTH_OFFSET)
            .filter(|length| *length > 0)
            .map_or(HASHED_BYTES, usize::from),
        _ => HASHED_BYTES,
    };
    &network_bytes[..length.min(HASHED_BYTES).min(network_bytes.len())]
}

fn is_ipv4(network_bytes: &[u8]) -> bool {
    network_bytes.first().is_some_and(|byte| byte >> 4 == 4)
}

/// Hashes the fields that neither routing nor NAT changes.
fn hash_untranslated_fields(packet: &Packet, network_bytes: &[u8], payload: &[u8]) -> u64 {
    const IPV4_ID_OFFSET: usize = 4;
    let ip_id = if is_ipv4(network_bytes) {
        be16(network_bytes, IPV4_ID_OFFSET).unwrap_or(0)
    } else {
        0
    };
    let header = [
        packet.seq,
        packet.payload_length,
        ip_id.into(),
        packet.flags.0.into(),
        packet.kind as u32,
    ];
    let header_hash = xxh3_64(header.map(u32::to_le_bytes).as_flattened());
    xxh3_64_with_seed(&payload[..payload.len().min(HASHED_BYTES)], header_hash)
}
