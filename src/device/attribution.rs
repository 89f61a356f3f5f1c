//! Decides which device sent a packet. It is the link identity on the capturing interface, except
//! for a host that is known to be behind that identity.

use super::{Attachment, DeviceTable};
use crate::packet::{Direction, Packet, PacketRef};
use crate::protocol::DhcpRequest;
use crate::types::address::{Identity, Mac};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::text::sanitize_text;
use crate::types::time::Time;

/// The sender of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribution {
    /// `owns_source` says whether the device is the owner of the packet's source address.
    Device { id: DeviceId, owns_source: bool },
    /// A remote host, or a device that does not fit in the table. Its packets still answer others.
    Unknown,
    /// The packet was captured before, on its way into a bridge.
    Duplicate,
    /// A tunnel packet whose sender has forged a peer's address. Only its length is counted.
    Ignored,
}

impl DeviceTable {
    /// Counts `packet` for its sender, which is added if necessary. A correct `hint` saves the lookup.
    #[inline]
    pub fn attribute(
        &mut self,
        packet: PacketRef<'_>,
        hint: Option<DeviceId>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Attribution {
        let id = match packet.tunnel() {
            None if packet.direction == Direction::Out && self.topology.gateway.is_some() => {
                match self.attribute_outgoing(packet, containments, now) {
                    Ok(id) => Some(id),
                    Err(attribution) => return attribution,
                }
            }
            None => hint
                .filter(|&id| self.is_direct_sender(id, packet))
                .or_else(|| self.attribute_on_link(packet, containments, now)),
            Some(tunnel) => match self.attribute_tunneled(packet, tunnel, containments, now) {
                Ok(id) => Some(id),
                Err(attribution) => return attribution,
            },
        };
        let Some(id) = id else {
            return Attribution::Unknown;
        };
        let device = &mut self[id];
        device.count_packet(packet.length, now);
        let has_other_vlan = packet.vlan != device.vlan;
        let owns_source = match device.addresses.get_mut(packet.src) {
            Some(entry) if entry.owned && !packet.is_neighbor_discovery() => {
                entry.last = now;
                if !packet.is_likely_routed() {
                    entry.sourced = now;
                }
                true
            }
            _ => self.learn_address(id, packet, now),
        };
        if has_other_vlan {
            self.record_other_vlan(id, packet.vlan);
        }
        Attribution::Device { id, owns_source }
    }

    #[inline]
    fn is_direct_sender(&self, id: DeviceId, packet: PacketRef<'_>) -> bool {
        self.get(id).is_some_and(|device| {
            matches!(device.attachment, Attachment::Interface(interface) if interface == packet.port)
                && device.mac() == Some(packet.src_mac)
                && packet.src_mac.is_unicast()
                && !device.relays
        })
    }

    pub(super) fn attribute_on_link(
        &mut self,
        packet: PacketRef<'_>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        if !packet.src_mac.is_unicast() {
            return self.attribute_by_address(packet, None, containments, now);
        }
        let attachment = Attachment::Interface(packet.port);
        let id = self.find_or_insert(
            Identity::Mac(packet.src_mac),
            attachment,
            packet,
            containments,
            now,
        )?;
        if !self[id].relays || !packet.src.is_v4() || !self.is_behind_relay(id, packet) {
            return Some(id);
        }
        let Some(host_id) = self.attribute_by_address(packet, Some(id), containments, now) else {
            return Some(id);
        };
        self[id].count_packet(packet.length, now);
        Some(host_id)
    }

    /// Whether the source of `packet` is a host behind the device `relay_id`. The address of any
    /// other device is not, or a relay could have that device blocked.
    fn is_behind_relay(&self, relay_id: DeviceId, packet: PacketRef<'_>) -> bool {
        let relay = &self[relay_id];
        let is_router = relay.role.is_router();
        match self.find_owner(packet.src) {
            Some(owner) if owner.id == relay_id && is_router => {
                !self.is_own_address(relay_id, packet.src)
            }
            Some(owner) if owner.id == relay_id => {
                let mut later_entries = relay
                    .addresses
                    .iter()
                    .skip_while(|entry| !entry.addr.is_v4())
                    .skip(1);
                later_entries.any(|entry| entry.addr == packet.src && entry.has_connected)
            }
            Some(owner) if owner.mac().is_none() && !owner.is_subscriber() => {
                owner.relay_mac == packet.src_mac || owner.relay_mac == Mac::NONE || is_router
            }
            Some(_) => false,
            None => is_router,
        }
    }

    pub(super) fn attribute_by_address(
        &mut self,
        packet: PacketRef<'_>,
        relay_id: Option<DeviceId>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        let identity = Identity::Address(packet.src);
        let attachment = Attachment::Interface(packet.port);
        let id = match self.find(identity, attachment) {
            Some(id) => id,
            None if self.is_active_subscriber(packet.src, now) => return None,
            None if self.is_local(packet.src) => {
                self.find_or_insert(identity, attachment, packet, containments, now)?
            }
            None => return None,
        };
        if let Some(relay_id) = relay_id
            && self[id].relay_mac != packet.src_mac
        {
            let relay = &self[relay_id];
            let entry = relay.addresses.get(packet.src);
            self[id].is_alias = !relay.role.is_router()
                && entry.is_some_and(|entry| entry.claimed && !entry.is_leased);
            self[id].relay_mac = packet.src_mac;
            self.add_address(id, super::AddressUse::new(packet.src, now));
        }
        Some(id)
    }

    /// What the gateway sends or routes is its own. What it bridges was counted on its way in.
    fn attribute_outgoing(
        &mut self,
        packet: PacketRef<'_>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Result<DeviceId, Attribution> {
        let identity = match packet.src_mac {
            Mac::NONE if self.topology.is_gateway_address(packet.src) => {
                Identity::Address(packet.src)
            }
            mac if self.topology.is_gateway_mac(mac) => Identity::Mac(mac),
            mac if self.find_primary(Identity::Mac(mac)).is_some() => {
                return Err(Attribution::Duplicate);
            }
            _ => return Err(Attribution::Unknown),
        };
        // Every bridge port sends IPv6 multicast from a MAC of its own, which does not make it a device.
        if packet.dst_mac.is_multicast() && !packet.src.is_v4() {
            return self
                .find(identity, Attachment::Gateway)
                .ok_or(Attribution::Unknown);
        }
        self.find_or_insert(identity, Attachment::Gateway, packet, containments, now)
            .ok_or(Attribution::Unknown)
    }

    #[inline]
    pub(super) fn find_or_insert(
        &mut self,
        identity: Identity,
        attachment: Attachment,
        packet: PacketRef<'_>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        if let Some(id) = self.find(identity, attachment) {
            return Some(id);
        }
        let id = self.insert_device(identity, attachment, containments, now)?;
        self[id].is_encapsulated = match (packet.tunnel(), attachment) {
            (Some(tunnel), Attachment::Tunnel { .. }) => tunnel.nested || packet.has_shim_header,
            (Some(_), _) => true,
            (None, _) => packet.has_shim_header && matches!(identity, Identity::Address(_)),
        };
        Some(id)
    }

    /// Returns the record of a request's receiver, which is created before its first packet if necessary.
    pub fn find_or_insert_receiver(
        &mut self,
        packet: PacketRef<'_>,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        let identity = match packet.dst_mac {
            Mac::NONE if self.is_local(packet.dst) => Identity::Address(packet.dst),
            mac if mac.is_unicast() => Identity::Mac(mac),
            _ => return None,
        };
        // A sweep of unused addresses must not fill the table.
        match self.find_receiver(&packet) {
            None if self.len() < self.limit / 2 => {
                self.insert_device(identity, Attachment::Unattached, containments, now)
            }
            receiver => receiver,
        }
    }

    /// Names `sender` from its own mDNS record, unless it already has a name.
    pub fn record_mdns_name(&mut self, sender: DeviceId, name: &[u8]) {
        if self[sender].name.is_none() && !name.is_empty() {
            self[sender].name = Some(sanitize_text(name).into());
        }
    }

    /// Names the client of a DHCP `request` that `sender` sent in `packet`. Only a router relays for others.
    pub fn record_dhcp_name(
        &mut self,
        sender: DeviceId,
        packet: &Packet,
        request: &DhcpRequest<'_>,
    ) {
        let client = if request.client_mac == packet.src_mac {
            Some(sender)
        } else if self[sender].role.is_router() {
            self.find_primary(Identity::Mac(request.client_mac))
        } else {
            None
        };
        if let Some(id) = client
            && !request.host_name.is_empty()
        {
            self[id].name = Some(sanitize_text(request.host_name).into());
        }
    }
}
