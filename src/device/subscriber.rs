//! Attributes the packets inside GTP-U. The sender is the subscriber that owns the uplink.

use std::collections::BTreeSet;
use std::time::Duration;

use super::session_table::SessionTable;
use super::tunnel_endpoints::{DirectionEvidence, TunnelEndpoints};
use super::{AddressUse, Attachment, Device, DeviceTable};
use crate::config::Config;
use crate::flow::FirstPacketKind;
use crate::packet::{Gtp, InterfaceId, PacketRef, TunnelId};
use crate::types::address::{Addr, Identity};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::imsi::Imsi;
use crate::types::time::Time;

/// Without PFCP, a tunnel or an address that is reused after this long has a new subscriber.
pub(super) const REUSE_DELAY: Duration = Duration::from_secs(30);
/// A subscriber's record moves to another interface after this much silence.
const INTERFACE_CHANGE_DELAY: Duration = Duration::from_secs(1);
/// A core passes an uplink packet on within this time.
const MAX_CORE_DELAY: Duration = Duration::from_secs(1);

/// The device table's state for tunnels and their subscribers.
#[derive(Default)]
pub struct SubscriberState {
    pub(super) endpoints: TunnelEndpoints,
    pub(super) sessions: SessionTable,
    /// Pairs of a subscriber and a secondary record that may be another of its LTE bearers.
    bearers: BTreeSet<(DeviceId, DeviceId)>,
    has_overlapping_pools: bool,
    /// Records without an IMSI whose address has passed to another subscriber.
    pub reassigned: Vec<DeviceId>,
}

impl SubscriberState {
    pub(super) fn configure(&mut self, config: &Config) {
        self.endpoints.configure(config);
        self.has_overlapping_pools = config.subscribers.overlapping_pools;
    }
}

impl Attachment {
    /// Returns the attachment of a subscriber whose uplink `tunnel` is captured on `port`.
    pub(super) fn from_tunnel(tunnel: TunnelId, port: InterfaceId) -> Self {
        Self::Tunnel {
            port,
            receiver: tunnel.receiver,
            teid: tunnel.teid,
        }
    }

    /// Returns the uplink tunnel of a subscriber.
    pub fn get_tunnel(self) -> Option<TunnelId> {
        match self {
            Self::Tunnel { receiver, teid, .. } => Some(TunnelId { receiver, teid }),
            _ => None,
        }
    }
}

impl Device {
    /// Returns the IMSI, if the control plane has shown it.
    pub fn get_imsi(&self) -> Option<Imsi> {
        match self.identity {
            Identity::Imsi(imsi) => Some(imsi),
            _ => None,
        }
    }

    /// Iterates over the addresses of a subscriber's sessions, as opposed to those that it forges or routes.
    pub(super) fn iter_session_addresses(&self) -> impl Iterator<Item = &AddressUse> {
        let is_assigned =
            |entry: &&AddressUse| entry.is_leased || self.identity == Identity::Address(entry.addr);
        self.addresses.iter().filter(is_assigned)
    }

    pub(super) fn has_session_address(&self, addr: Addr) -> bool {
        self.iter_session_addresses()
            .any(|entry| entry.addr == addr)
    }

    /// A session has one IPv4 address and one IPv6 /64 prefix.
    fn has_session_prefix(&self, addr: Addr) -> bool {
        let has_same_prefix = |own: Addr| !own.is_v4() && own.bits() >> 64 == addr.bits() >> 64;
        !addr.is_v4()
            && self
                .iter_session_addresses()
                .any(|entry| has_same_prefix(entry.addr))
    }
}

/// Whether `addr` can identify a subscriber. Link-local addresses repeat across sessions.
pub(super) fn is_routable(addr: Addr) -> bool {
    addr.is_host() && !addr.is_link_local()
}

impl DeviceTable {
    /// Returns the subscriber that sent an uplink packet, or the local server that sent a downlink one.
    pub(super) fn attribute_gtp(
        &mut self,
        packet: PacketRef<'_>,
        gtp: Gtp,
        is_outgoing: bool,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        let uplink = Attachment::from_tunnel(gtp.get_tunnel_id(), packet.port);
        let binding = self.subscribers.sessions.find_binding(gtp.get_tunnel_id());
        let binding = binding.filter(|binding| self.get(binding.device).is_some());
        let holder = binding.map(|binding| binding.device);
        if let Some(id) = holder.or_else(|| self.find(Identity::Address(packet.src), uplink)) {
            if binding.is_some() && self.is_forwarded_copy(id, packet, gtp) {
                return None;
            }
            let is_authoritative = binding.is_some_and(|binding| !binding.is_restored);
            if self.accept_source(id, packet.src, is_authoritative, containments, now) {
                self.record_uplink_packet(id, packet, gtp, now);
                return Some(id);
            }
            self.vacate_tunnel(gtp.get_tunnel_id());
        }
        if !is_routable(packet.src) {
            // A host that announces itself on its link is listed by its address, but holds no session.
            let has_ports = matches!(
                packet.kind,
                crate::packet::PacketKind::Tcp | crate::packet::PacketKind::Udp
            );
            return (has_ports && !packet.dst.is_host() && !is_outgoing)
                .then(|| self.attribute_by_address(packet, None, containments, now))?;
        }
        let source_holder = self
            .find_session_holder(packet.src)
            .map(|device| (device.identity, device.attachment));
        if let Some(tunnel) = source_holder.and_then(|(_, attachment)| attachment.get_tunnel()) {
            // The subscriber's core is passing the packet on, or its base station is during a handover.
            let is_forwarded = tunnel.receiver == gtp.sender
                || tunnel.receiver != gtp.receiver
                    && self.subscribers.endpoints.is_base_station(gtp.receiver);
            if is_forwarded
                && self
                    .subscribers
                    .endpoints
                    .is_confirmed_core(tunnel.receiver)
            {
                return None;
            }
        }
        if self.is_uplink(packet, gtp, source_holder.is_some()) {
            // An IMSI is never inferred from an address, which another subscriber can forge.
            let identity = match source_holder {
                Some((identity @ Identity::Address(_), _)) => identity,
                _ => Identity::Address(packet.src),
            };
            return self.insert_subscriber(identity, packet, gtp, containments, now);
        }
        if is_outgoing || self.find_session_holder(packet.src).is_some() {
            return None;
        }
        self.attribute_by_address(packet, None, containments, now)
    }

    fn insert_subscriber(
        &mut self,
        identity: Identity,
        packet: PacketRef<'_>,
        gtp: Gtp,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        let uplink = Attachment::from_tunnel(gtp.get_tunnel_id(), packet.port);
        let id = self.find_or_insert(identity, uplink, packet, containments, now)?;
        self.check_reassignment(id, now);
        self.add_session_address(id, packet.src, now);
        self.subscribers
            .endpoints
            .record_uplink(gtp.sender, gtp.receiver, gtp.uplink.is_some());
        self.record_uplink_packet(id, packet, gtp, now);
        Some(id)
    }

    /// Queues the release of a record whose address is in a new session after a long gap.
    pub(super) fn check_reassignment(&mut self, id: DeviceId, now: Time) {
        if self[id].packets > 0 && now.since(self[id].last_seen) > REUSE_DELAY {
            self.subscribers.reassigned.push(id);
        }
    }

    /// Whether `addr` has just sent through its tunnel, so that a packet from it outside a tunnel is
    /// the core's decapsulated copy.
    pub(super) fn is_active_subscriber(&self, addr: Addr, now: Time) -> bool {
        self.find_session_holder(addr).is_some_and(|holder| {
            holder.packets > 0 && now.since(holder.last_seen) < MAX_CORE_DELAY
        })
    }

    /// Returns the attached subscriber that has `addr` as a session address.
    fn find_session_holder(&self, addr: Addr) -> Option<&Device> {
        self.find_owner(addr).filter(|owner| {
            owner.attachment.get_tunnel().is_some() && owner.has_session_address(addr)
        })
    }

    /// Whether a packet in a tunnel of subscriber `id` has passed another core already, or is downlink
    /// data that a base station forwards through the core during a handover.
    fn is_forwarded_copy(&mut self, id: DeviceId, packet: PacketRef<'_>, gtp: Gtp) -> bool {
        let device = &self[id];
        let is_downlink =
            !device.has_session_address(packet.src) && device.has_session_address(packet.dst);
        if is_downlink
            || gtp.uplink == Some(false)
            || self.subscribers.endpoints.receives_uplink(gtp.sender)
        {
            return true;
        }
        self.subscribers
            .endpoints
            .record_uplink(gtp.sender, gtp.receiver, true);
        false
    }

    /// Returns whether a packet from `addr` in the tunnel of subscriber `id` is that subscriber's, and
    /// adds the address to its session if it belongs there.
    fn accept_source(
        &mut self,
        id: DeviceId,
        addr: Addr,
        is_authoritative: bool,
        containments: &ContainmentTable,
        now: Time,
    ) -> bool {
        let device = &self[id];
        if device.has_session_address(addr) || !is_routable(addr) {
            return true;
        }
        let is_contained = containments.contains(id);
        let is_new_family = device
            .iter_session_addresses()
            .all(|entry| entry.addr.is_v4() != addr.is_v4());
        if is_new_family || device.has_session_prefix(addr) {
            let has_other_holder = self
                .find_session_holder(addr)
                .is_some_and(|holder| holder.identity != device.identity);
            // A new address could match `protect`, and so end a containment.
            if !has_other_holder && !is_contained {
                self.add_session_address(id, addr, now);
            }
            return true;
        }
        // A contained subscriber must not be released by avoiding its own addresses.
        let last_use = match device
            .iter_session_addresses()
            .map(|entry| entry.last)
            .max()
        {
            Some(time) if !is_contained => time,
            _ => device.last_seen,
        };
        is_authoritative || now.since(last_use) < REUSE_DELAY
    }

    /// Adds an address to a subscriber's session. Selectors match the first one of each family that it owns.
    fn add_session_address(&mut self, id: DeviceId, addr: Addr, now: Time) {
        self.add_address(id, AddressUse::new(addr, now));
        let is_first_of_family = !self[id].addresses.has_established_alternative(addr);
        if let Some(entry) = self[id].addresses.get_mut(addr) {
            entry.is_leased = true;
            entry.confirmed = true;
            entry.is_established |= entry.owned && is_first_of_family;
        }
    }

    /// Returns true if `packet` of subscriber `id` has a source that needs no further checks.
    pub(super) fn is_session_source(
        &mut self,
        id: DeviceId,
        packet: PacketRef<'_>,
        now: Time,
    ) -> bool {
        let is_own = self[id].has_session_address(packet.src);
        if is_own && let Some(entry) = self[id].addresses.get_mut(packet.src) {
            entry.last = now;
        }
        is_own
            || !is_routable(packet.src)
            || packet.is_neighbor_discovery()
            || self[id].has_session_prefix(packet.src)
    }

    fn record_uplink_packet(&mut self, id: DeviceId, packet: PacketRef<'_>, gtp: Gtp, now: Time) {
        let device = &self[id];
        let is_idle = device.packets == 0 || now.since(device.last_seen) >= INTERFACE_CHANGE_DELAY;
        if is_idle && let Some(tunnel) = device.attachment.get_tunnel() {
            let attachment = Attachment::from_tunnel(tunnel, packet.port);
            let is_encapsulated =
                packet.has_shim_header || packet.tunnel().is_some_and(|tunnel| tunnel.nested);
            if device.attachment != attachment || device.is_encapsulated != is_encapsulated {
                self[id].is_encapsulated = is_encapsulated;
                self.attach(id, attachment);
            }
        }
        // A 5G session has one uplink tunnel, so only a tunnel without a session container can be a bearer.
        if let Some(primary_id) = self[id].primary_id
            && gtp.uplink.is_none()
            && self.subscribers.bearers.insert((primary_id, id))
        {
            self.mark_changed(primary_id);
        }
    }

    fn is_uplink(&mut self, packet: PacketRef<'_>, gtp: Gtp, is_from_subscriber: bool) -> bool {
        let configured = self
            .subscribers
            .endpoints
            .get_configured_direction(gtp.sender, gtp.receiver);
        if let Some(is_uplink) = configured.or(gtp.uplink) {
            return is_uplink;
        }
        let is_site_address = |addr: Addr| addr.is_private() || self.topology.is_local(addr);
        let is_source_local = is_site_address(packet.src);
        let destination = if is_from_subscriber {
            None
        } else {
            self.find_session_holder(packet.dst)
        };
        let destination_tunnel = destination.and_then(|device| device.attachment.get_tunnel());
        let evidence = DirectionEvidence {
            sender: gtp.sender,
            tunnel: gtp.get_tunnel_id(),
            inner_src: packet.src,
            inner_dst: packet.dst,
            is_source_local: (is_source_local != is_site_address(packet.dst))
                .then_some(is_source_local),
            destination_core: destination_tunnel.map(|tunnel| tunnel.receiver),
            is_request: match FirstPacketKind::from(&*packet) {
                FirstPacketKind::Midstream => packet.src_port > packet.dst_port,
                kind => kind == FirstPacketKind::Request,
            },
        };
        let inference = self.subscribers.endpoints.infer_direction(&evidence);
        if let Some(base_station) = inference.demoted_core {
            self.detach_subscribers_of(base_station);
        }
        inference.is_uplink
    }

    /// Detaches the hosts whose sides were swapped while `base_station` was taken for a core.
    #[cold]
    fn detach_subscribers_of(&mut self, base_station: Addr) {
        let tunnels = self
            .iter()
            .filter_map(|device| device.attachment.get_tunnel());
        for tunnel in Vec::from_iter(tunnels.filter(|tunnel| tunnel.receiver == base_station)) {
            self.vacate_tunnel(tunnel);
        }
        let servers = self.iter().filter(|device| {
            device.is_encapsulated && device.mac().is_none() && !device.is_subscriber()
        });
        for id in Vec::from_iter(servers.map(|device| device.id)) {
            self.attach(id, Attachment::Unattached);
        }
    }

    /// Returns a subscriber's uplink tunnels other than that of its attachment.
    ///
    /// Without PFCP, another LTE tunnel with the same address and core may be a bearer or a forgery. It is
    /// included only for an operator's command, which names the address.
    pub fn list_other_tunnels(&self, device: &Device, is_operator_command: bool) -> Vec<TunnelId> {
        let own_tunnel = device.attachment.get_tunnel();
        let mut tunnels = Vec::from_iter(self.subscribers.sessions.iter_tunnels(device.id));
        if is_operator_command && tunnels.is_empty() && !self.subscribers.has_overlapping_pools {
            let pairs = self
                .subscribers
                .bearers
                .range((device.id, DeviceId::from_index(0))..);
            let records = pairs
                .take_while(|pair| pair.0 == device.id)
                .filter_map(|pair| self.get(pair.1));
            tunnels.extend(
                records
                    .filter_map(|record| record.attachment.get_tunnel())
                    .filter(|tunnel| {
                        own_tunnel.is_some_and(|own| own.receiver == tunnel.receiver)
                            && self.subscribers.sessions.find_binding(*tunnel).is_none()
                    }),
            );
        }
        tunnels.retain(|&tunnel| Some(tunnel) != own_tunnel);
        tunnels
    }

    /// Removes the tunnel state of devices and peers that are gone.
    pub fn prune_subscriber_state(&mut self, now: Time) {
        self.subscribers.endpoints.remove_expired(now);
        let mut bearers = std::mem::take(&mut self.subscribers.bearers);
        bearers.retain(|&(primary_id, id)| {
            self.get(id)
                .is_some_and(|device| device.primary_id == Some(primary_id))
        });
        self.subscribers.bearers = bearers;
        self.prune_sessions(now);
    }
}
