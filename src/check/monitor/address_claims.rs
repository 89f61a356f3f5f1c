//! Handles the use of an address that belongs to another device, or to none.

use std::time::Duration;

use ahash::HashMap;

use super::{Monitor, PacketContext};
use crate::check::behavior::Claim;
use crate::device::is_same_scope;
use crate::flow::Flow;
use crate::packet::{PacketKind, PacketRef};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// A reply within this time of a query is solicited. Linux delays proxy ARP by up to 0.8 s.
const REPLY_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long an address counts as in use, and a claimant earns no role.
const ADDRESS_ACTIVE_WINDOW: Duration = Duration::from_secs(120);
/// A claimant's other address counts for this long in a unicast claim, which has no benign cause.
const OTHER_ADDRESS_WINDOW: Duration = Duration::from_secs(3600);
/// A receiver tries to resolve a packet's source for this long, with TCP's retransmissions.
const RESOLUTION_WINDOW: Duration = Duration::from_secs(70);
const MAX_FORGED_SOURCES: usize = 32_768;

/// The local source addresses that devices have recently used without owning them. Their receivers
/// send ARP or NDP queries for them, which are not the receivers' doing.
#[derive(Default)]
pub(super) struct ForgedSources {
    sources: HashMap<Addr, (Option<DeviceId>, Time)>,
    /// Until then any address may have been used, by this device, because the table overflowed.
    overflow: (Option<DeviceId>, Time),
}

impl ForgedSources {
    fn insert(&mut self, addr: Addr, sender: Option<DeviceId>, now: Time) {
        if self.sources.len() >= MAX_FORGED_SOURCES {
            if self
                .sources
                .values()
                .any(|(_, time)| now.since(*time) < RESOLUTION_WINDOW)
            {
                self.overflow = (sender, now + RESOLUTION_WINDOW);
            }
            self.sources = HashMap::default();
        }
        self.sources.insert(addr, (sender, now));
    }

    /// Whether a device other than `id` has sent from `addr`.
    pub fn was_used_by_other(&self, addr: Addr, id: DeviceId, now: Time) -> bool {
        let (overflow_sender, overflow_end) = self.overflow;
        now < overflow_end && overflow_sender != Some(id)
            || self.sources.get(&addr).is_some_and(|&(sender, time)| {
                sender != Some(id) && now.since(time) < RESOLUTION_WINDOW
            })
    }
}

impl Monitor<'_> {
    /// Records the source of a new flow whose sender does not own it.
    pub(super) fn record_unowned_source(
        &mut self,
        addr: Addr,
        sender: Option<DeviceId>,
        now: Time,
    ) {
        if self.devices.is_local(addr) {
            self.state.forged_sources.insert(addr, sender, now);
        }
    }

    /// Handles an ARP or NDP packet that claims an address which its sender does not own.
    pub(super) fn check_claim(&mut self, flow: &Flow, context: PacketContext<'_>) {
        let PacketContext { packet, now, .. } = context;
        let gap_end = self.state.losses.get_last_loss();
        let may_miss_query = now <= gap_end + REPLY_TIMEOUT && gap_end != self.state.capture_start;
        let (addr, recipient) = packet.get_endpoints();
        let is_reply = packet.kind == PacketKind::NeighborReply;
        let is_announcement = addr == recipient;
        let is_solicited = is_reply
            && !is_announcement
            && flow
                .pending
                .is_some_and(|query| now.since(query.since) < REPLY_TIMEOUT);
        let Some(id) = context.sender else {
            return;
        };
        // A device that returns to its own address takes nothing over, whoever has claimed it meanwhile.
        if may_miss_query
            || self.devices[id]
                .addresses
                .get(addr)
                .is_some_and(|entry| entry.is_established)
        {
            return;
        }
        let Some(claim) = self.describe_claim(id, addr, packet, now) else {
            return;
        };
        // Even a solicited claim to a router's address attracts the traffic that would earn a role.
        if claim.is_router_address
            || claim.is_unicast
            || claim.has_other_address && !claim.uses_address
        {
            self.devices[id]
                .role
                .record_diversion(now + ADDRESS_ACTIVE_WINDOW);
        }
        if !is_solicited {
            let finding = self
                .state
                .get_stats_mut(id)
                .behavior
                .record_claim(claim, now);
            self.report(id, finding, now);
        }
    }

    fn describe_claim(
        &self,
        id: DeviceId,
        addr: Addr,
        packet: PacketRef<'_>,
        now: Time,
    ) -> Option<Claim> {
        let device = &self.devices[id];
        let is_unicast = packet.dst_mac.is_unicast();
        let (owner_active, is_router_address) = match self.devices.find_owner(addr) {
            _ if self.devices.topology.is_gateway_address(addr) => (now, true),
            Some(owner) if owner.identity != device.identity => {
                // A router is always active, but seldom from its own address.
                let last_use = owner
                    .addresses
                    .get(addr)
                    .map_or(Time::ZERO, |entry| entry.last);
                let is_router = owner.role.is_router();
                (
                    if owner.role.kind.is_some() && is_unicast {
                        owner.last_seen
                    } else {
                        last_use
                    },
                    is_router,
                )
            }
            _ => return None,
        };
        let uses_address = device
            .addresses
            .get(addr)
            .is_some_and(|entry| now.since(entry.sourced) < ADDRESS_ACTIVE_WINDOW);
        let window = if uses_address && !is_unicast {
            REPLY_TIMEOUT * 10
        } else {
            OTHER_ADDRESS_WINDOW
        };
        let has_other_address = device.addresses.iter().any(|entry| {
            entry.owned
                && entry.addr != addr
                && (is_same_scope(entry.addr, addr)
                    || !addr.is_v4() && !entry.addr.is_v4() && !entry.addr.is_link_local())
                && !entry.addr.is_link_local()
                && now.since(entry.last) < window
        });
        // A host with a duplicate address confirms its neighbors with unicast queries too.
        let is_reply = packet.kind == PacketKind::NeighborReply;
        let is_unicast = is_unicast && (is_reply || !uses_address && has_other_address);
        Some(Claim {
            addr,
            owner_active,
            is_router_address,
            is_unicast,
            uses_address,
            has_other_address,
        })
    }

    /// Handles a packet in a tunnel whose source its sender does not own.
    pub fn check_subscriber(&mut self, id: DeviceId, packet: PacketRef<'_>, now: Time) {
        let sender = &self.devices[id];
        let Some(victim) = self.devices.find_owner(packet.src) else {
            return;
        };
        if !sender.is_subscriber() || !victim.is_subscriber() || victim.identity == sender.identity
        {
            return;
        }
        let own_address_used = sender
            .addresses
            .iter()
            .next()
            .map_or(Time::ZERO, |entry| entry.last);
        let last_legitimate = victim.last_seen.max(own_address_used);
        let finding = self.state.get_stats_mut(id).behavior.record_impersonation(
            packet.src,
            last_legitimate,
            now,
        );
        self.report(id, finding, now);
    }
}
