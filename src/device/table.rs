//! The bounded device table.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use ahash::HashMap;

use super::index::{AttachmentKey, DeviceIndex};
use super::subscriber::SubscriberState;
use super::{AddressUse, Attachment, Device, InfrastructureRole, Topology};
use crate::config::Config;
use crate::types::address::{Addr, Identity};
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::prefetch::prefetch;
use crate::types::time::Time;

/// A full table evicts a record that has been idle for this long, and for longer than it was active.
const MIN_EVICTION_IDLE_TIME: Duration = Duration::from_secs(60);
/// The records that one insertion into a full table examines.
const EVICTION_CANDIDATES: usize = 8;
/// A record with fewer packets expires after a day, and can be evicted however long it was active.
const MIN_RETAINED_PACKETS: u64 = 16;
const DAY: Duration = Duration::from_secs(86_400);

/// All devices, with indexes by attachment, identity and address.
#[derive(Default)]
pub struct DeviceTable {
    pub topology: Topology,
    pub(super) watches_mirror: bool,
    /// The devices that have been routers, oldest first.
    pub(super) router_ids: Vec<DeviceId>,
    devices: Vec<Option<Device>>,
    free_list: Vec<DeviceId>,
    pub(super) limit: usize,
    by_attachment: DeviceIndex<AttachmentKey>,
    primaries: DeviceIndex<Identity>,
    pub(super) owners: HashMap<Addr, DeviceId>,
    /// The IPv6 /64 prefixes in which NDP has shown a host.
    pub(super) prefixes: Vec<u64>,
    pub subscribers: SubscriberState,
    /// The next index that eviction examines.
    eviction_cursor: usize,
    /// The number of records on each interface.
    interface_counts: Vec<usize>,
    /// When the oldest device that has been in the table was first seen.
    start_time: Option<Time>,
    /// The records that are not the first of their identity.
    pub secondary_ids: BTreeSet<DeviceId>,
    /// The devices whose attachment, addresses or role have changed.
    pub changed: Vec<DeviceId>,
    /// The packets whose sender did not fit in the table.
    pub rejected_count: u64,
}

impl DeviceTable {
    /// Applies `config`, and marks every device as changed.
    pub fn configure(&mut self, config: &Config) {
        self.topology.configure(config);
        self.subscribers.configure(config);
        self.limit = config.max_devices;
        self.watches_mirror = !config.mirrors.is_empty();
        self.changed = self.iter().map(|device| device.id).collect();
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.devices.len() - self.free_list.len()
    }

    /// Whether there is no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Iterates in the order of indices.
    pub fn iter(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().flatten()
    }

    /// Returns the record at `index`, of whichever generation.
    pub fn at(&self, index: usize) -> Option<&Device> {
        self.devices.get(index)?.as_ref()
    }

    /// Returns a record, unless it has been removed.
    #[inline]
    pub fn get(&self, id: DeviceId) -> Option<&Device> {
        self.at(id.index()).filter(|device| device.id == id)
    }

    /// Like [`Self::get`].
    #[inline]
    pub fn get_mut(&mut self, id: DeviceId) -> Option<&mut Device> {
        self.devices
            .get_mut(id.index())?
            .as_mut()
            .filter(|device| device.id == id)
    }

    /// Prefetches the fields that every packet touches.
    #[inline]
    pub fn prefetch(&self, id: DeviceId) {
        prefetch(
            &self.devices,
            id.index(),
            std::mem::offset_of!(Device, role),
        );
    }

    /// Returns the first record of `identity`.
    pub fn find_primary(&self, identity: Identity) -> Option<DeviceId> {
        self.primaries.find(identity, &self.devices)
    }

    /// Returns the record of `identity` at `attachment`.
    #[inline]
    pub fn find(&self, identity: Identity, attachment: Attachment) -> Option<DeviceId> {
        self.by_attachment
            .find(AttachmentKey::new(identity, attachment), &self.devices)
    }

    /// Iterates over a primary record and its secondary ones.
    pub fn iter_records(&self, primary_id: DeviceId) -> impl Iterator<Item = DeviceId> {
        let secondary_ids = self.secondary_ids.iter().copied();
        std::iter::once(primary_id)
            .chain(secondary_ids.filter(move |&id| self[id].primary_id == Some(primary_id)))
    }

    /// Whether `device` has been active for a day, or for half of the time that the site has been
    /// observed. A MAC that was made up to exhaust a limit has not.
    pub fn is_senior(&self, device: &Device, now: Time) -> bool {
        let site_age = now.since(self.start_time.unwrap_or(now));
        device.is_established()
            && device.last_seen.since(device.first_seen) >= DAY.min(site_age / 2)
    }

    pub(super) fn mark_changed(&mut self, id: DeviceId) {
        if self.changed.last() != Some(&id) {
            self.changed.push(id);
        }
    }

    /// Creates a record, or attaches the one that an operator or a request has created in advance.
    pub fn insert_device(
        &mut self,
        identity: Identity,
        attachment: Attachment,
        containments: &ContainmentTable,
        now: Time,
    ) -> Option<DeviceId> {
        if let Some(id) = self.find_primary(identity)
            && self[id].attachment == Attachment::Unattached
        {
            self.attach(id, attachment);
            if self[id].packets == 0 {
                self[id].first_seen = now;
            }
            self.initialize_attachment(id, now);
            return Some(id);
        }
        if self.len() >= self.limit && !self.evict_device(attachment, containments, now) {
            self.rejected_count += 1;
            return None;
        }
        self.insert_over_limit(identity, attachment, now)
    }

    /// Creates a record even in a full table, so that a decision is never lost.
    pub fn insert_over_limit(
        &mut self,
        identity: Identity,
        attachment: Attachment,
        now: Time,
    ) -> Option<DeviceId> {
        if self.len() >= DeviceId::MAX_COUNT {
            return None;
        }
        let id = self
            .free_list
            .pop()
            .unwrap_or_else(|| DeviceId::from_index(self.devices.len()));
        self.insert(Device {
            primary_id: self.find_primary(identity),
            ..Device::new(id, identity, attachment, now)
        });
        self.initialize_attachment(id, now);
        Some(id)
    }

    fn initialize_attachment(&mut self, id: DeviceId, now: Time) {
        let device = &mut self[id];
        if device.attachment == Attachment::Gateway {
            device.role.kind = Some(InfrastructureRole::Gateway);
            device.role.expires = Time::NEVER;
        }
        if let Identity::Address(addr) = device.identity
            && device.attachment != Attachment::Unattached
        {
            self.add_address(
                id,
                AddressUse {
                    is_established: true,
                    ..AddressUse::new(addr, now)
                },
            );
        }
    }

    /// Inserts a saved record under a new id, unless its identity and attachment are taken. Its role
    /// does not age during the `downtime` since it was saved.
    pub fn restore(&mut self, mut device: Device, downtime: Duration) -> Option<DeviceId> {
        if self.find(device.identity, device.attachment).is_some() {
            return None;
        }
        device.role.expires = device.role.expires + downtime;
        let id = DeviceId::from_index(self.devices.len());
        self.insert(Device {
            id,
            primary_id: self.find_primary(device.identity),
            ..device
        });
        Some(id)
    }

    fn insert(&mut self, device: Device) {
        let id = device.id;
        let is_secondary = device.primary_id.is_some();
        self.owners.extend(
            device
                .addresses
                .iter()
                .filter(|entry| entry.owned)
                .map(|entry| (entry.addr, id)),
        );
        self.start_time = Some(
            device
                .first_seen
                .min(self.start_time.unwrap_or(Time::NEVER)),
        );
        self.adjust_interface_count(device.attachment, 1);
        self.mark_changed(id);
        self.router_ids
            .extend(device.role.is_router().then_some(id));
        if self.devices.len() <= id.index() {
            self.devices.resize_with(id.index() + 1, || None);
        }
        self.devices[id.index()] = Some(device);
        self.by_attachment.insert(id, &self.devices);
        if is_secondary {
            self.secondary_ids.insert(id);
        } else {
            self.primaries.insert(id, &self.devices);
        }
    }

    fn adjust_interface_count(&mut self, attachment: Attachment, change: isize) {
        if let Some(interface) = attachment.port() {
            let index = usize::from(interface.0);
            self.interface_counts
                .resize(self.interface_counts.len().max(index + 1), 0);
            self.interface_counts[index] =
                self.interface_counts[index].saturating_add_signed(change);
        }
    }

    fn get_interface_count(&self, attachment: Attachment) -> usize {
        let count = attachment
            .port()
            .and_then(|interface| self.interface_counts.get(usize::from(interface.0)));
        count.copied().unwrap_or(0)
    }

    /// Removes and returns a record.
    pub fn remove(&mut self, id: DeviceId) -> Option<Device> {
        self.get(id)?;
        let device = self.devices[id.index()].take()?;
        self.free_list.push(id.get_next_generation());
        self.by_attachment
            .remove(id, AttachmentKey::new(device.identity, device.attachment));
        self.adjust_interface_count(device.attachment, -1);
        self.remove_ownership(device.addresses.iter().copied());
        if !self.secondary_ids.remove(&id) {
            self.primaries.remove(id, device.identity);
            self.promote_secondary(id);
        }
        Some(device)
    }

    /// Removes the devices that have been idle too long, and returns their ids. A replay keeps every
    /// device until the table is nearly full.
    pub fn remove_expired(
        &mut self,
        config: &Config,
        containments: &ContainmentTable,
        now: Time,
    ) -> Vec<DeviceId> {
        if self.topology.gateway.is_none() && self.len() < config.max_devices / 10 * 9 {
            return Vec::new();
        }
        let is_expired = |device: &&Device| {
            let is_retained = device.is_established() && device.packets >= MIN_RETAINED_PACKETS;
            let timeout = if is_retained {
                config.forget_after
            } else {
                config.forget_after.min(DAY)
            };
            !containments.contains(device.id) && now.since(device.last_seen) > timeout
        };
        let ids = Vec::from_iter(self.iter().filter(is_expired).map(|device| device.id));
        for &id in &ids {
            self.remove(id);
        }
        ids
    }

    fn promote_secondary(&mut self, removed_id: DeviceId) {
        let ids = Vec::from_iter(self.iter_records(removed_id).skip(1));
        let Some((&new_primary_id, other_ids)) = ids.split_first() else {
            return;
        };
        self.secondary_ids.remove(&new_primary_id);
        self.primaries.insert(new_primary_id, &self.devices);
        self[new_primary_id].primary_id = None;
        for &id in other_ids {
            self[id].primary_id = Some(new_primary_id);
        }
    }

    /// Moves a device to the attachment of its secondary record, and removes that record.
    pub fn merge_secondary(&mut self, secondary_id: DeviceId) {
        let Some(secondary) = self.remove(secondary_id) else {
            return;
        };
        let Some(id) = secondary.primary_id else {
            return;
        };
        let primary = &mut self[id];
        primary.former = Some(Box::new(primary.attachment));
        primary.packets += secondary.packets;
        primary.bytes += secondary.bytes;
        primary.last_seen = secondary.last_seen;
        primary.is_encapsulated = secondary.is_encapsulated;
        self.attach(id, secondary.attachment);
    }

    pub(super) fn attach(&mut self, id: DeviceId, attachment: Attachment) {
        let previous = std::mem::replace(&mut self[id].attachment, attachment);
        self.by_attachment
            .remove(id, AttachmentKey::new(self[id].identity, previous));
        self.by_attachment.insert(id, &self.devices);
        self.adjust_interface_count(previous, -1);
        self.adjust_interface_count(attachment, 1);
        self.mark_changed(id);
    }

    /// Evicts a record for a new device at `attachment`: one that is idle, or a recent one from an
    /// interface that has far more than its share. Contained devices and infrastructure stay.
    fn evict_device(
        &mut self,
        attachment: Attachment,
        containments: &ContainmentTable,
        now: Time,
    ) -> bool {
        for _ in 0..EVICTION_CANDIDATES {
            self.eviction_cursor = (self.eviction_cursor + 1) % self.devices.len().max(1);
            let Some(device) = self.at(self.eviction_cursor) else {
                continue;
            };
            let active_time = device.last_seen.since(device.first_seen);
            let is_idle = now.since(device.last_seen) >= MIN_EVICTION_IDLE_TIME
                && (device.packets < MIN_RETAINED_PACKETS
                    || now.since(device.last_seen) >= active_time.max(DAY));
            let is_over_share = !self.is_senior(device, now)
                && self.get_interface_count(device.attachment)
                    > 2 * self.get_interface_count(attachment) + 1;
            if (is_idle || is_over_share)
                && device.role.kind.is_none()
                && !containments.contains(device.id)
            {
                return self.remove(device.id).is_some();
            }
        }
        false
    }
}

impl Index<DeviceId> for DeviceTable {
    type Output = Device;

    #[inline]
    fn index(&self, id: DeviceId) -> &Device {
        self.get(id)
            .expect("the id was checked after the latest removal")
    }
}

impl IndexMut<DeviceId> for DeviceTable {
    #[inline]
    fn index_mut(&mut self, id: DeviceId) -> &mut Device {
        self.get_mut(id)
            .expect("the id was checked after the latest removal")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::InterfaceId;
    use crate::types::address::Mac;

    fn insert_mac(
        table: &mut DeviceTable,
        number: u64,
        interface: u16,
        seconds: u64,
    ) -> Option<DeviceId> {
        let identity = Identity::Mac(Mac::from_bits(number));
        let attachment = Attachment::Interface(InterfaceId(interface));
        table.insert_device(
            identity,
            attachment,
            &ContainmentTable::default(),
            Time::from_secs(seconds),
        )
    }

    fn build_full_table() -> DeviceTable {
        let mut table = DeviceTable::default();
        table.configure(&Config {
            max_devices: 32,
            ..Config::default()
        });
        for number in 1..=32 {
            insert_mac(&mut table, number, 0, 1000).unwrap();
        }
        table
    }

    #[test]
    fn full_table_evicts_idle_records() {
        let mut table = build_full_table();
        assert_eq!(insert_mac(&mut table, 100, 0, 1001), None);
        assert!(insert_mac(&mut table, 100, 0, 1060).is_some());
        assert_eq!(table.len(), 32);
    }

    #[test]
    fn one_interface_cannot_fill_table_for_others() {
        let mut table = build_full_table();
        assert!((100..108).all(|number| insert_mac(&mut table, number, 1, 1001).is_some()));
    }

    #[test]
    fn removing_primary_promotes_secondary() {
        let mut table = DeviceTable::default();
        table.configure(&Config::default());
        let [primary, second, third] =
            [0, 1, 2].map(|interface| insert_mac(&mut table, 7, interface, 1).unwrap());
        table.remove(primary);
        assert_eq!(
            table.find_primary(Identity::Mac(Mac::from_bits(7))),
            Some(second)
        );
        assert_eq!(table[third].primary_id, Some(second));
    }
}
