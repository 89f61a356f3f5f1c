//! Which device owns an address, and which addresses and VLAN the config's selectors may match.
//!
//! A device chooses what it claims, so a claim alone establishes only its first address. Later
//! addresses need a lease, a connection that another device opened, or a day without the old one.

use std::time::Duration;

use super::addresses::is_same_scope;
use super::{AddressUse, Attachment, Device, DeviceTable};
use crate::packet::{PacketKind, PacketRef};
use crate::types::address::{Addr, Identity};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// An address passes to another device once its owner has not used it for this long.
const ADDRESS_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// After this long without its established address or VLAN, a device has been reconfigured.
const RENUMBERING_DELAY: Duration = Duration::from_secs(86_400);
const MAX_PREFIXES: usize = 64;

fn get_prefix(addr: Addr) -> u64 {
    (addr.bits() >> 64) as u64
}

impl DeviceTable {
    /// Returns the device that owns `addr`.
    pub fn find_owner(&self, addr: Addr) -> Option<&Device> {
        self.get(*self.owners.get(&addr)?)
    }

    /// Whether `addr` is in a local subnet, in an IPv6 prefix that NDP has shown, or owned by a device.
    pub fn is_local(&self, addr: Addr) -> bool {
        self.topology.is_local(addr)
            || !addr.is_v4() && self.prefixes.contains(&get_prefix(addr))
            || self.owners.contains_key(&addr)
    }

    /// Whether `addr` is the device's own address, as opposed to one that it forwards or forges.
    pub fn is_own_address(&self, id: DeviceId, addr: Addr) -> bool {
        let Some(device) = self.get(id) else {
            return false;
        };
        let is_forwarded = || {
            device.role.is_router()
                && device
                    .addresses
                    .get(addr)
                    .is_some_and(|entry| !entry.claimed && entry.sourced == Time::ZERO)
        };
        device.addresses.iter_credible().any(|own| own == addr) && !is_forwarded()
    }

    /// Records the address that `packet` comes from or claims. Returns whether its sender owns that.
    pub(super) fn learn_address(&mut self, id: DeviceId, packet: PacketRef<'_>, now: Time) -> bool {
        if self[id].is_subscriber() && self.is_session_source(id, packet, now) {
            return true;
        }
        let addr = packet.get_endpoints().0;
        let claimed = packet.is_neighbor_discovery();
        let sourced = if claimed || packet.is_likely_routed() {
            Time::ZERO
        } else {
            now
        };
        if let Some(entry) = self[id].addresses.get_mut(addr) {
            let is_new_claim = claimed && !entry.claimed;
            entry.last = now;
            entry.sourced = entry.sourced.max(sourced);
            entry.claimed |= claimed;
            if entry.owned {
                if is_new_claim {
                    self.mark_changed(id);
                }
                return true;
            }
        } else if !addr.is_host() || packet.kind == PacketKind::NotIp {
            return true;
        } else if !claimed && !self.is_local(addr) {
            return false;
        }
        let is_routed_by_gateway =
            self[id].attachment == Attachment::Gateway && !self.topology.is_gateway_address(addr);
        if !is_routed_by_gateway && (claimed || sourced == now || self.find_owner(addr).is_none()) {
            self.add_address(
                id,
                AddressUse {
                    sourced,
                    claimed,
                    ..AddressUse::new(addr, now)
                },
            );
        }
        self[id]
            .addresses
            .get(addr)
            .is_some_and(|entry| entry.owned)
    }

    /// Adds an address to a device's list, and makes the device its owner unless it is in use.
    pub(super) fn add_address(&mut self, id: DeviceId, entry: AddressUse) {
        let addr = entry.addr;
        if entry.claimed
            && !addr.is_v4()
            && !self.is_local(addr)
            && self.prefixes.len() < MAX_PREFIXES
        {
            self.prefixes.push(get_prefix(addr));
        }
        if self[id].addresses.get(addr).is_none() {
            let evicted = self[id].addresses.insert(entry);
            if evicted.is_some_and(|evicted| evicted.claimed) {
                self[id].role.record_lost_claim();
            }
            self.remove_ownership(evicted);
            self.mark_changed(id);
        }
        if self.is_address_available(&self[id], addr, entry.last) {
            self.transfer_ownership(id, addr);
        }
    }

    fn is_address_available(&self, device: &Device, addr: Addr, now: Time) -> bool {
        if self.topology.is_gateway_address(addr) && device.attachment != Attachment::Gateway {
            return false;
        }
        let Some(owner) = self.find_owner(addr) else {
            return true;
        };
        if self.subscribers.sessions.has_session(owner.id) && owner.has_session_address(addr) {
            return false;
        }
        let Some(current) = owner.addresses.get(addr) else {
            return true;
        };
        // A router is always active, but seldom from its own address.
        let last_use = if owner.role.kind.is_some() {
            owner.last_seen
        } else {
            current.last
        };
        let is_behind_owner =
            device.identity == Identity::Address(addr) && owner.mac() == Some(device.relay_mac);
        let is_returning = device
            .addresses
            .get(addr)
            .is_some_and(|entry| entry.is_established);
        now.since(last_use) >= ADDRESS_IDLE_TIMEOUT
            || is_behind_owner
            || is_returning && !current.is_established
    }

    pub(super) fn transfer_ownership(&mut self, id: DeviceId, addr: Addr) {
        if let Some(previous_id) = self.owners.insert(addr, id)
            && let Some(previous) = self.get_mut(previous_id)
            && let Some(entry) = previous.addresses.get_mut(addr)
        {
            entry.owned = false;
            self.mark_changed(previous_id);
        }
        let addresses = &mut self[id].addresses;
        let is_first = addresses
            .iter()
            .all(|other| other.addr == addr || other.addr.is_link_local());
        if let Some(entry) = addresses.get_mut(addr) {
            entry.owned = true;
            entry.is_established |= is_first;
        }
        self.mark_changed(id);
    }

    /// Records that another device has sent a packet for `addr` to the device `id`. `is_request` says
    /// that this opened a connection.
    pub(super) fn confirm_address(
        &mut self,
        id: DeviceId,
        addr: Addr,
        is_request: bool,
        containments: &ContainmentTable,
        now: Time,
    ) {
        let addresses = &mut self[id].addresses;
        let Some(entry) = addresses.get_mut(addr) else {
            return;
        };
        let was_confirmed = std::mem::replace(&mut entry.confirmed, true);
        let may_establish = entry.owned && !entry.is_established && !containments.contains(id);
        let is_renumbered = || {
            let mut previous = addresses
                .iter()
                .filter(|other| other.is_established && is_same_scope(other.addr, addr));
            previous.all(|other| now.since(other.last) >= RENUMBERING_DELAY)
        };
        let is_established = may_establish
            && (is_request || !addresses.has_established_alternative(addr) || is_renumbered());
        if is_established && let Some(entry) = addresses.get_mut(addr) {
            entry.is_established = true;
        }
        if is_established || !was_confirmed {
            self.mark_changed(id);
        }
    }

    /// Records that a trusted DHCP server has leased `addr` to the device `id`.
    pub fn record_lease(&mut self, id: DeviceId, addr: Addr, now: Time) {
        self.add_address(id, AddressUse::new(addr, now));
        if !self.topology.is_gateway_address(addr)
            && self
                .find_owner(addr)
                .is_none_or(|owner| owner.mac().is_some())
        {
            self.transfer_ownership(id, addr);
        }
        if let Some(entry) = self[id].addresses.get_mut(addr) {
            entry.confirmed = true;
            entry.is_leased = true;
            entry.is_established = true;
        }
    }

    /// Records that `packet`, from another device, has reached the device `id` in its VLAN.
    pub(super) fn confirm_vlan(&mut self, id: DeviceId, vlan: u16, now: Time) {
        let device = &mut self[id];
        let is_first = device.vlan_confirmed == Time::ZERO;
        if device.vlan == vlan {
            device.vlan_confirmed = now;
        } else if is_first && vlan != 0
            || !is_first && now.since(device.vlan_confirmed) >= RENUMBERING_DELAY
        {
            device.vlan = vlan;
            device.vlan_confirmed = now;
            self.mark_changed(id);
        }
    }

    /// Handles a frame whose tag differs from the device's VLAN. Until the network has confirmed a
    /// VLAN, the device has one only while all of its frames carry that tag.
    #[cold]
    pub(super) fn record_other_vlan(&mut self, id: DeviceId, vlan: u16) {
        let device = &mut self[id];
        if device.vlan_confirmed == Time::ZERO && (device.packets == 1 || device.vlan != 0) {
            device.vlan = if device.packets == 1 { vlan } else { 0 };
            self.mark_changed(id);
        }
    }

    /// Removes the addresses that a device has only forged.
    pub fn drop_unproven_addresses(&mut self, id: DeviceId) {
        let credible: Vec<Addr> = self[id].addresses.iter_credible().collect();
        let removed = self[id]
            .addresses
            .remove_if(|entry| !entry.is_established && !credible.contains(&entry.addr));
        self.remove_ownership(removed);
    }

    pub(super) fn remove_ownership(&mut self, entries: impl IntoIterator<Item = AddressUse>) {
        for entry in entries {
            if entry.owned {
                self.owners.remove(&entry.addr);
            }
        }
    }
}
