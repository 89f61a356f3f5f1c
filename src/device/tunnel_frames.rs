//! Attributes the outer frame of a tunnel packet, and checks that its sender is the tunnel peer.

use std::time::Duration;

use super::role::ROLE_LIFETIME;
use super::subscriber::is_routable;
use super::tunnel_endpoints::LinkSource;
use super::{AddressUse, Attachment, Attribution, DeviceTable, InfrastructureRole};
use crate::packet::{Direction, PacketRef, Tunnel};
use crate::types::address::{Addr, Identity, Mac};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// The owner of a peer's address keeps others from sending as that peer for this long.
const OWNER_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

impl DeviceTable {
    /// Returns the sender of a decapsulated packet, or why it has none.
    pub(super) fn attribute_tunneled(
        &mut self,
        packet: PacketRef<'_>,
        tunnel: &Tunnel,
        containments: &ContainmentTable,
        now: Time,
    ) -> Result<DeviceId, Attribution> {
        let is_outgoing = packet.direction == Direction::Out && self.topology.gateway.is_some();
        self.attribute_outer_frame(packet, tunnel, is_outgoing, containments, now)?;
        let id = match tunnel.gtp {
            Some(gtp) => self.attribute_gtp(packet, gtp, is_outgoing, containments, now),
            None if is_outgoing => None,
            None => self.attribute_on_link(packet, containments, now),
        };
        id.ok_or(Attribution::Unknown)
    }

    /// Counts the frame for its link sender, and checks that this may send as the tunnel peer.
    fn attribute_outer_frame(
        &mut self,
        packet: PacketRef<'_>,
        tunnel: &Tunnel,
        is_outgoing: bool,
        containments: &ContainmentTable,
        now: Time,
    ) -> Result<(), Attribution> {
        let mac = tunnel.outer_src_mac;
        let identity = if mac == Mac::NONE {
            Identity::Address(tunnel.outer_src)
        } else {
            Identity::Mac(mac)
        };
        let is_own =
            self.topology.is_gateway_mac(mac) || self.topology.is_gateway_address(tunnel.outer_src);
        let sender = match (is_outgoing, is_own) {
            (true, true) => {
                self.find_or_insert(identity, Attachment::Gateway, packet, containments, now)
            }
            (true, false) if self.find_primary(identity).is_some() => {
                return Err(Attribution::Duplicate);
            }
            (true, false) => None,
            (false, _) => self.find_or_insert(
                identity,
                Attachment::Interface(packet.port),
                packet,
                containments,
                now,
            ),
        };
        let is_authorized = mac == Mac::NONE
            || self.authorize_peer(tunnel.outer_src, LinkSource::Mac(mac), sender, now);
        self.subscribers.endpoints.record_delivery(
            tunnel.outer_dst,
            tunnel.outer_dst_mac,
            is_authorized,
            now,
        );
        if is_outgoing && !is_authorized {
            return Err(Attribution::Duplicate);
        }
        if let Some(id) = sender {
            self[id].count_packet(packet.length, now);
            self[id].is_encapsulated = false;
        }
        if !is_authorized {
            return Err(Attribution::Ignored);
        }
        if let Some(id) = sender {
            let is_new = self[id].role.kind.is_none();
            self.assign_role(
                id,
                InfrastructureRole::TunnelEndpoint,
                now + ROLE_LIFETIME,
                containments,
                now,
            );
            if is_new && self.topology.is_local(tunnel.outer_src) {
                self.add_address(
                    id,
                    AddressUse {
                        sourced: now,
                        ..AddressUse::new(tunnel.outer_src, now)
                    },
                );
            }
        }
        Ok(())
    }

    /// Returns whether `source`, which is the device `sender`, may send as the tunnel peer `addr`.
    pub(super) fn authorize_peer(
        &mut self,
        addr: Addr,
        source: LinkSource,
        sender: Option<DeviceId>,
        now: Time,
    ) -> bool {
        if self.subscribers.endpoints.renew_source(addr, source, now) {
            return true;
        }
        let endpoints = &self.subscribers.endpoints;
        let is_in_use = endpoints.is_in_use(addr, now);
        let is_authorized = match sender.map(|id| &self[id]) {
            Some(device) if device.attachment == Attachment::Gateway => {
                !is_in_use || self.topology.is_gateway_address(addr)
            }
            _ if self.topology.is_gateway_address(addr) => {
                self.watches_mirror || matches!(source, LinkSource::Interface(_)) && !is_in_use
            }
            Some(device) if device.role.is_router() => true,
            Some(device) => {
                let has_other_owner = self.find_owner(addr).is_some_and(|owner| {
                    owner.mac().is_some()
                        && owner.identity != device.identity
                        && now.since(owner.last_seen) < OWNER_IDLE_TIMEOUT
                });
                let first_address = device
                    .addresses
                    .iter()
                    .find(|entry| is_routable(entry.addr));
                let is_peer = first_address.is_none_or(|entry| endpoints.is_peer(entry.addr));
                is_peer && !is_in_use && !has_other_owner
            }
            None => !is_in_use,
        };
        if is_authorized {
            self.subscribers.endpoints.bind_source(addr, source, now);
        }
        is_authorized
    }
}
