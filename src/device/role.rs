//! Infrastructure roles. A role comes only from connections that other devices open, and it expires
//! when they stop. Replies are no evidence, since a device can provoke those.

use std::time::Duration;

use smallvec::SmallVec;

use super::{Attachment, Device, DeviceTable};
use crate::packet::Packet;
use crate::types::address::{Addr, Identity};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::record::{persist_enum, persist_struct};
use crate::types::time::Time;

/// How long a role lasts without new evidence.
pub const ROLE_LIFETIME: Duration = Duration::from_secs(86_400);
/// The clients that make a server, and those that suffice for DNS, DHCP, NTP or MQTT.
const MIN_CLIENTS: usize = 6;
const MIN_ESSENTIAL_CLIENTS: usize = 2;
/// The local addresses that others must reach through a MAC, without ARP or NDP, to make it a router.
const MIN_ROUTED_ADDRESSES: usize = 3;
/// A MAC that carries the connections of this many IPv4 addresses at once has hosts behind it.
const MIN_RELAYED_ADDRESSES: usize = 3;
const ADDRESS_ACTIVE_WINDOW: Duration = Duration::from_secs(120);
/// How long that must last if the MAC answers ARP for them, as a host with several addresses does.
const MIN_RELAY_DURATION: Duration = Duration::from_secs(300);
/// A device that appears later than this after a candidate gives evidence only from the second age on,
/// so that a candidate cannot create its own clients.
const MAX_CLIENT_LAG: Duration = Duration::from_secs(60);
const MIN_CLIENT_AGE: Duration = Duration::from_secs(600);

/// Why a device is infrastructure, strongest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum InfrastructureRole {
    #[strum(serialize = "this gateway")]
    Gateway,
    Router,
    #[strum(serialize = "tunnel endpoint")]
    TunnelEndpoint,
    Server,
}

persist_enum!(InfrastructureRole => InfrastructureRoleRecord {
    Gateway,
    Router,
    TunnelEndpoint,
    Server,
});

/// A device's role, and the evidence for one.
#[derive(Clone, Debug, Default)]
pub struct Role {
    pub kind: Option<InfrastructureRole>,
    pub expires: Time,
    evidence: Option<Box<RoleEvidence>>,
}

persist_struct!(Role => RoleRecord {
    kind: Option<InfrastructureRole>,
    expires: Time,
    ..Role::default()
});

#[derive(Clone, Debug, Default)]
struct RoleEvidence {
    clients: RecentSet<DeviceId, MIN_CLIENTS>,
    essential_clients: RecentSet<DeviceId, MIN_ESSENTIAL_CLIENTS>,
    routed_addresses: RecentSet<Addr, MIN_ROUTED_ADDRESSES>,
    /// Until then it diverts traffic, by false claims or as a rogue server, and earns nothing by it.
    diverts_until: Time,
    /// Until then it is known to pass on packets that others address to it.
    forwards_until: Time,
    /// Since when it has carried the connections of several addresses.
    relays_since: Option<Time>,
    /// Whether an address that it claimed has been evicted from its list.
    has_lost_claims: bool,
}

/// The `N` most recently seen distinct keys.
#[derive(Clone, Debug)]
struct RecentSet<K, const N: usize>(SmallVec<(K, Time), 1>);

impl<K, const N: usize> Default for RecentSet<K, N> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<K: Copy + PartialEq, const N: usize> RecentSet<K, N> {
    /// Adds `key`. If the set is full, returns when its oldest key was seen.
    fn insert(&mut self, key: K, now: Time) -> Option<Time> {
        self.0.retain(|(known, _)| *known != key);
        if self.0.len() == N {
            self.0.remove(0);
        }
        self.0.push((key, now));
        (self.0.len() == N).then(|| self.0[0].1)
    }
}

impl Role {
    /// Whether it forwards packets between networks.
    pub fn is_router(&self) -> bool {
        self.kind
            .is_some_and(|kind| kind <= InfrastructureRole::Router)
    }

    /// Whether packets from other hosts' addresses are expected from it.
    pub fn is_forwarder(&self, now: Time) -> bool {
        self.kind
            .is_some_and(|kind| kind != InfrastructureRole::Server)
            || self
                .evidence
                .as_ref()
                .is_some_and(|evidence| now < evidence.forwards_until)
    }

    /// Records that it has passed on a packet that another device addressed to it.
    pub fn record_forwarding(&mut self, now: Time) {
        self.evidence.get_or_insert_default().forwards_until = now + ROLE_LIFETIME;
    }

    /// Prevents it from earning a role before `end`.
    pub fn record_diversion(&mut self, end: Time) {
        let diverts_until = &mut self.evidence.get_or_insert_default().diverts_until;
        *diverts_until = end.max(*diverts_until);
    }

    pub(super) fn record_lost_claim(&mut self) {
        self.evidence.get_or_insert_default().has_lost_claims = true;
    }
}

/// A packet that has opened or advanced a flow, as evidence about its receiver.
#[derive(Clone, Copy)]
pub struct PacketDelivery<'a> {
    pub packet: &'a Packet,
    pub sender: Option<DeviceId>,
    pub receiver: DeviceId,
    /// Whether it opens a connection from the sender's own address, or is routed by this gateway.
    pub is_request: bool,
    /// Whether it establishes a TCP or UDP flow.
    pub is_connection: bool,
}

impl DeviceTable {
    /// Returns the role of `device`. A router may move, so its secondary records share its role.
    pub fn get_role(&self, device: &Device) -> Option<InfrastructureRole> {
        let is_gateway = match device.identity {
            Identity::Mac(mac) => {
                device.attachment == Attachment::Unattached && self.topology.is_gateway_mac(mac)
            }
            Identity::Imsi(_) => false,
            Identity::Address(addr) => {
                !device.is_subscriber() && self.topology.is_gateway_address(addr)
            }
        };
        if is_gateway {
            return Some(InfrastructureRole::Gateway);
        }
        device.role.kind.or_else(|| {
            let primary = self.get(device.primary_id?)?;
            match primary.role.kind? {
                InfrastructureRole::Gateway if !self.watches_mirror => None,
                // A copy of an active MAC on another interface is a forgery, except on a mirror port.
                kind => {
                    (self.watches_mirror || primary.last_seen <= device.first_seen).then_some(kind)
                }
            }
        })
    }

    /// Gives the device a role until `expires`, or renews it.
    pub(super) fn assign_role(
        &mut self,
        id: DeviceId,
        kind: InfrastructureRole,
        expires: Time,
        containments: &ContainmentTable,
        now: Time,
    ) {
        let role = &mut self[id].role;
        if role.kind == Some(kind) {
            role.expires = role.expires.max(expires);
            return;
        }
        let is_diverting = role
            .evidence
            .as_ref()
            .is_some_and(|evidence| now < evidence.diverts_until);
        if role.kind.is_none_or(|current| kind < current)
            && now < expires
            && !is_diverting
            && !containments.contains(id)
        {
            role.kind = Some(kind);
            role.expires = expires;
            if role.is_router() && !self.router_ids.contains(&id) {
                self.router_ids.push(id);
            }
            self.mark_changed(id);
        }
    }

    /// Whether a device other than this gateway is a router.
    pub fn has_router(&self) -> bool {
        let mut routers = self.router_ids.iter().filter_map(|&id| self.get(id));
        routers.any(|router| router.role.kind == Some(InfrastructureRole::Router))
    }

    /// Iterates over the addresses of this gateway and of the routers.
    pub fn iter_router_addresses(&self) -> impl Iterator<Item = Addr> {
        let gateway = self
            .topology
            .gateway
            .iter()
            .flat_map(|gateway| gateway.addresses.iter().chain(&gateway.next_hops));
        let routers = self
            .router_ids
            .iter()
            .filter_map(|&id| self.get(id))
            .flat_map(|router| router.addresses.iter());
        gateway.copied().chain(
            routers
                .filter(|entry| entry.owned && (entry.claimed || entry.sourced != Time::ZERO))
                .map(|entry| entry.addr),
        )
    }

    /// Renews the role of a router through which an older connection is still active.
    pub fn renew_router(&mut self, id: DeviceId, now: Time) {
        if let Some(device) = self.get_mut(id)
            && device.role.kind == Some(InfrastructureRole::Router)
        {
            device.role.expires = now + ROLE_LIFETIME;
        }
    }

    /// Ends the roles that have had no evidence for [`ROLE_LIFETIME`].
    pub fn expire_roles(&mut self, now: Time) {
        let is_expired =
            |device: &&Device| device.role.kind.is_some() && device.role.expires <= now;
        for id in Vec::from_iter(self.iter().filter(is_expired).map(|device| device.id)) {
            self[id].role.kind = None;
            self.mark_changed(id);
        }
        self.router_ids = self
            .iter()
            .filter(|device| device.role.is_router())
            .map(|device| device.id)
            .collect();
    }

    /// Returns the device to which `packet` is addressed on the link.
    pub fn find_receiver(&self, packet: &Packet) -> Option<DeviceId> {
        let find_by_address = || self.find_primary(Identity::Address(packet.dst));
        if !packet.dst_mac.is_unicast() {
            return find_by_address().or_else(|| self.find_owner(packet.dst).map(|owner| owner.id));
        }
        let id = self.find_primary(Identity::Mac(packet.dst_mac))?;
        if self[id].relays
            && let Some(host_id) = find_by_address()
            && self[host_id].relay_mac == packet.dst_mac
        {
            return Some(host_id);
        }
        Some(id)
    }

    /// Whether the connections that `client` opens are evidence about `candidate`.
    fn is_independent(
        &self,
        client: DeviceId,
        candidate: DeviceId,
        containments: &ContainmentTable,
        now: Time,
    ) -> bool {
        let (Some(client), Some(candidate)) = (self.get(client), self.get(candidate)) else {
            return false;
        };
        let is_old_enough = client.attachment == Attachment::Gateway
            || client.first_seen <= candidate.first_seen + MAX_CLIENT_LAG
            || now.since(client.first_seen) >= MIN_CLIENT_AGE;
        is_old_enough
            && client.identity != candidate.identity
            && Some(client.relay_mac) != candidate.mac()
            && !containments.contains(client.id)
    }

    /// Learns what a delivery shows of its receiver. Returns whether it is evidence of a router.
    pub fn record_delivery(
        &mut self,
        delivery: PacketDelivery<'_>,
        containments: &ContainmentTable,
        now: Time,
    ) -> bool {
        let PacketDelivery {
            packet,
            sender,
            receiver,
            ..
        } = delivery;
        let is_from_itself =
            sender.is_some_and(|sender| self[sender].identity == self[receiver].identity);
        if is_from_itself || !packet.dst.is_host() {
            return false;
        }
        let is_request = delivery.is_request
            && sender
                .is_some_and(|sender| self.is_independent(sender, receiver, containments, now));
        self.confirm_address(receiver, packet.dst, is_request, containments, now);
        if !packet.dst_mac.is_unicast() || self[receiver].mac().is_none() {
            return false;
        }
        self.confirm_vlan(receiver, packet.vlan, now);
        if packet.is_neighbor_discovery() {
            return false;
        }
        let is_from_gateway =
            sender.is_some_and(|sender| self[sender].attachment == Attachment::Gateway);
        let is_router =
            self.is_routed_delivery(receiver, packet.dst, is_request, is_from_gateway, now);
        if is_router {
            self.assign_role(
                receiver,
                InfrastructureRole::Router,
                now + ROLE_LIFETIME,
                containments,
                now,
            );
        }
        if delivery.is_connection || is_router {
            self.update_relaying(receiver, packet.dst, now);
        }
        is_router
    }

    fn is_routed_delivery(
        &mut self,
        id: DeviceId,
        dst: Addr,
        is_request: bool,
        is_from_gateway: bool,
        now: Time,
    ) -> bool {
        let device = &self[id];
        if device.attachment == Attachment::Gateway
            || device.addresses.get(dst).is_some_and(|entry| entry.claimed)
        {
            return false;
        }
        // The gateway's own routing table vouches for a next hop, if that is the device's established address.
        if is_from_gateway
            && !self.topology.is_next_hop(dst)
            && device.addresses.iter().any(|entry| {
                entry.owned && entry.is_established && self.topology.is_next_hop(entry.addr)
            })
        {
            return true;
        }
        if !is_request {
            return false;
        }
        if !self.is_local(dst) {
            // Any host can attract IPv6 traffic with a router advertisement.
            return dst.is_v4()
                || device.role.is_router()
                || !self.iter_router_addresses().any(Addr::is_v4);
        }
        let evidence = self[id].role.evidence.get_or_insert_default();
        dst.is_v4()
            && !evidence.has_lost_claims
            && evidence
                .routed_addresses
                .insert(dst, now)
                .is_some_and(|oldest| now.since(oldest) < ROLE_LIFETIME)
    }

    /// Starts tracking the hosts behind a MAC by address. That gives the MAC no protection.
    fn update_relaying(&mut self, id: DeviceId, dst: Addr, now: Time) {
        let device = &mut self[id];
        if let Some(entry) = device.addresses.get_mut(dst) {
            entry.has_connected = true;
        }
        if device.relays || device.attachment == Attachment::Gateway {
            return;
        }
        let active = SmallVec::<_, 4>::from_iter(device.addresses.iter().filter(|entry| {
            entry.has_connected
                && entry.owned
                && entry.addr.is_v4()
                && now.since(entry.last) < ADDRESS_ACTIVE_WINDOW
        }));
        // Hosts behind a relay are active at the same time; addresses that one host used in turn are not.
        if active.len() < MIN_RELAYED_ADDRESSES
            || active.is_sorted_by_key(|entry| entry.last) && !device.role.is_router()
        {
            return;
        }
        let is_router = device.role.is_router();
        let since = *device
            .role
            .evidence
            .get_or_insert_default()
            .relays_since
            .get_or_insert(now);
        device.relays = is_router || now.since(since) >= MIN_RELAY_DURATION;
    }

    /// Records that `server` has answered a connection that `client` opened.
    pub fn record_client(
        &mut self,
        server: DeviceId,
        client: DeviceId,
        is_essential: bool,
        containments: &ContainmentTable,
        now: Time,
    ) {
        if !self.is_independent(client, server, containments, now) || self[server].role.is_router()
        {
            return;
        }
        let evidence = self[server].role.evidence.get_or_insert_default();
        let mut oldest = evidence.clients.insert(client, now);
        if is_essential {
            oldest = oldest.max(evidence.essential_clients.insert(client, now));
        }
        if let Some(oldest) = oldest {
            self.assign_role(
                server,
                InfrastructureRole::Server,
                oldest + ROLE_LIFETIME,
                containments,
                now,
            );
        }
    }
}
