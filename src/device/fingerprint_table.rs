//! Collects each device's fingerprint from observations, and detects abrupt changes.

use std::collections::VecDeque;
use std::time::Duration;

use enumset::{EnumSet, enum_set};
use serde::{Deserialize, Serialize};

use super::Device;
use super::fingerprint::{Feature, FeatureKind, Fingerprint};
use super::product_name::{ProductName, strip_serial_number};
use crate::packet::{Packet, PacketKind, TcpFlags};
use crate::protocol::{AttributeKind, Observation, get_registrable_domain};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

const MIN_EPHEMERAL_PORT: u16 = 32_768;
/// The kinds that stay constant in normal use.
const STABLE_KINDS: EnumSet<FeatureKind> = enum_set!(
    FeatureKind::HostName
        | FeatureKind::VendorClass
        | FeatureKind::ParameterList
        | FeatureKind::OptionList
        | FeatureKind::Model
);
/// An abrupt change includes one of these and one more kind. A rename, or a new version number in
/// the vendor class, is therefore none.
const DECISIVE_KINDS: EnumSet<FeatureKind> =
    enum_set!(FeatureKind::ParameterList | FeatureKind::Model);
/// A boot loader and its firmware may show different values within this time of the first one.
const SETTLING_TIME: Duration = Duration::from_secs(60);
/// Changes within this time of each other are one change.
const CHANGE_WINDOW: Duration = Duration::from_secs(120);
const MIN_ALERT_INTERVAL: Duration = Duration::from_hours(1);

/// One device's fingerprint. This is also its stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FingerprintEntry {
    /// The features.
    pub fingerprint: Fingerprint,
    /// `None` until it shows an attribute or a name.
    announced: Option<Box<Announced>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Announced {
    product: Option<ProductName>,
    settled_at: Option<Time>,
    #[serde(skip)]
    changed_kinds: EnumSet<FeatureKind>,
    #[serde(skip)]
    changed_at: Time,
    #[serde(skip)]
    next_alert_at: Time,
}

impl FingerprintEntry {
    /// Returns the most specific product name that the device has announced.
    pub fn get_product(&self) -> Option<&ProductName> {
        self.announced.as_ref()?.product.as_ref()
    }

    fn offer_product(&mut self, product: Option<ProductName>) {
        let known_source = self.get_product().map(|known| known.source);
        if product.as_ref().map(|product| product.source) > known_source {
            self.announced.get_or_insert_default().product = product;
        }
    }

    /// Records a new value of a stable `kind`. Returns the changed kinds if the change is abrupt.
    fn record_change(&mut self, kind: FeatureKind, now: Time) -> Option<EnumSet<FeatureKind>> {
        let announced = self.announced.get_or_insert_default();
        let settled_at = *announced.settled_at.get_or_insert(now + SETTLING_TIME);
        if now < settled_at || self.fingerprint.count_features(kind) == 0 {
            return None;
        }
        if now.since(announced.changed_at) > CHANGE_WINDOW {
            announced.changed_kinds.clear();
        }
        announced.changed_at = now;
        announced.changed_kinds |= kind;
        let kinds = announced.changed_kinds;
        if kinds.len() < 2 || kinds.is_disjoint(DECISIVE_KINDS) || now < announced.next_alert_at {
            return None;
        }
        announced.next_alert_at = now + MIN_ALERT_INTERVAL;
        Some(kinds)
    }
}

struct Slot {
    id: DeviceId,
    is_queued: bool,
    entry: FingerprintEntry,
}

/// All fingerprints, indexed like the device table.
#[derive(Default)]
pub struct FingerprintTable {
    slots: Vec<Option<Slot>>,
    /// The indexes of the slots that have changed. Each occurs at most once.
    queue: VecDeque<u32>,
    /// Devices whose fingerprints have changed abruptly, and the kinds that did.
    pub abrupt_changes: Vec<(DeviceId, EnumSet<FeatureKind>)>,
}

impl FingerprintTable {
    /// Returns the device's fingerprint.
    pub fn get(&self, id: DeviceId) -> Option<&FingerprintEntry> {
        let slot = self.slots.get(id.index())?.as_ref()?;
        (slot.id == id).then_some(&slot.entry)
    }

    /// Adds the vendor of a new or changed `device`, and queues it for classification.
    pub fn register_device(&mut self, device: &Device) {
        if let Some(mac) = device.mac()
            && mac.is_ethernet()
            && !mac.is_locally_administered()
        {
            self.insert_feature(
                device.id,
                Feature::new(FeatureKind::Oui, &mac.octets()[..3]),
            );
        }
        self.enqueue(device.id);
    }

    /// Sets a saved fingerprint.
    pub fn restore(&mut self, id: DeviceId, entry: FingerprintEntry) {
        self.get_slot(id).entry = entry;
    }

    /// Takes the next device whose fingerprint has changed.
    pub fn poll_changed(&mut self) -> Option<DeviceId> {
        let slot = self.slots[self.queue.pop_front()? as usize].as_mut()?;
        slot.is_queued = false;
        Some(slot.id)
    }

    /// Whether [`Self::poll_changed`] has a result.
    pub fn has_changes(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Adds the features of an observation in `packet`, which the device `id` sent.
    pub fn record_observation(
        &mut self,
        id: DeviceId,
        observation: &Observation<'_>,
        packet: &Packet,
        now: Time,
    ) {
        match observation {
            Observation::DeviceAttribute(attribute) => {
                self.record_attribute(id, attribute.kind, attribute.value, Some(now));
            }
            // A wireless repeater replaces the source MAC. It may have several clients, so a
            // different value is no change.
            Observation::DhcpRequest(request)
                if !request.is_relayed && request.client_mac != packet.src_mac =>
            {
                self.record_attribute(id, AttributeKind::DhcpHostName, request.host_name, None);
                self.record_attribute(
                    id,
                    AttributeKind::DhcpVendorClass,
                    request.vendor_class,
                    None,
                );
                self.insert_feature(
                    id,
                    Feature::new(FeatureKind::ParameterList, request.parameter_list),
                );
            }
            Observation::DnsQuery(query) => self.record_name(id, query.name),
            Observation::ServerName(server) => self.record_name(id, server.name),
            _ => {}
        }
    }

    /// Adds the port of the first `packet` that the device `id` sent in a flow.
    pub fn record_flow(&mut self, id: DeviceId, packet: &Packet, service_port: u16) {
        let is_transport = matches!(packet.kind, PacketKind::Tcp | PacketKind::Udp);
        // A reset answers a scan of a closed port.
        if !is_transport || packet.kind == PacketKind::Tcp && packet.flags.has(TcpFlags::RST) {
            return;
        }
        let (kind, port) = if packet.src_port == service_port {
            (FeatureKind::ServerPort, service_port)
        } else if service_port < MIN_EPHEMERAL_PORT {
            (FeatureKind::ClientPort, service_port)
        } else if packet.src_port < MIN_EPHEMERAL_PORT && packet.kind == PacketKind::Udp {
            // The reply to a multicast request opens a flow of its own.
            (FeatureKind::ServerPort, packet.src_port)
        } else {
            return;
        };
        let [high, low] = port.to_be_bytes();
        let is_tcp = packet.kind == PacketKind::Tcp;
        self.insert_feature(id, Feature::new(kind, &[is_tcp.into(), high, low]));
    }

    /// Without `now`, a new value does not count as a change.
    fn record_attribute(
        &mut self,
        id: DeviceId,
        attribute: AttributeKind,
        value: &[u8],
        now: Option<Time>,
    ) {
        let kind = FeatureKind::from(attribute);
        let text = String::from_utf8_lossy(value);
        let normalized = match kind {
            FeatureKind::HostName => strip_serial_number(&text),
            _ => &text,
        };
        let feature = Feature::new(kind, normalized.as_bytes());
        let entry = &mut self.get_slot(id).entry;
        if value.is_empty() || entry.fingerprint.contains(feature) {
            return;
        }
        entry.offer_product(ProductName::from_attribute(attribute, &text));
        if let Some(now) = now
            && STABLE_KINDS.contains(kind)
            && let Some(kinds) = entry.record_change(kind, now)
        {
            self.abrupt_changes.push((id, kinds));
        }
        self.insert_feature(id, feature);
    }

    fn record_name(&mut self, id: DeviceId, name: &str) {
        if !name.contains('.') || name.ends_with(".arpa") || name.ends_with(".local") {
            return;
        }
        // Servers of one pool differ in their digits.
        let pattern: smallvec::SmallVec<u8, 64> =
            name.bytes().filter(|byte| !byte.is_ascii_digit()).collect();
        if self.insert_feature(id, Feature::new(FeatureKind::Name, &pattern)) {
            let domain = get_registrable_domain(name);
            self.insert_feature(id, Feature::new(FeatureKind::Domain, domain.as_bytes()));
            self.get_slot(id)
                .entry
                .offer_product(ProductName::from_domain(name, domain));
        }
    }

    fn insert_feature(&mut self, id: DeviceId, feature: Feature) -> bool {
        let is_inserted = self.get_slot(id).entry.fingerprint.insert(feature);
        if is_inserted {
            self.enqueue(id);
        }
        is_inserted
    }

    fn enqueue(&mut self, id: DeviceId) {
        if !std::mem::replace(&mut self.get_slot(id).is_queued, true) {
            self.queue.push_back(id.index() as u32);
        }
    }

    /// Returns the slot of `id`, and discards the entry of an earlier device at its index.
    fn get_slot(&mut self, id: DeviceId) -> &mut Slot {
        if self.slots.len() <= id.index() {
            self.slots.resize_with(id.index() + 1, || None);
        }
        let slot = self.slots[id.index()].get_or_insert_with(|| Slot {
            id,
            is_queued: false,
            entry: FingerprintEntry::default(),
        });
        if slot.id != id {
            slot.id = id;
            slot.entry = FingerprintEntry::default();
        }
        slot
    }
}

#[cfg(test)]
mod tests {
    use super::AttributeKind::*;
    use super::*;

    fn count_alerts(steps: &[(u64, AttributeKind, &str)]) -> usize {
        let mut table = FingerprintTable::default();
        let initial = [
            (0, DhcpHostName, "plug"),
            (0, DhcpVendorClass, "udhcp 1.19"),
            (0, DhcpParameterList, "1,3,6"),
        ];
        for (seconds, kind, value) in initial.iter().chain(steps) {
            let now = Some(Time::from_secs(1000 + seconds));
            table.record_attribute(DeviceId::from_index(0), *kind, value.as_bytes(), now);
        }
        table.abrupt_changes.len()
    }

    #[test]
    fn different_dhcp_client_alerts_once() {
        let steps = [
            (600, DhcpHostName, "laptop"),
            (600, DhcpParameterList, "1,28,2"),
            (601, DhcpVendorClass, "MSFT 5.0"),
        ];
        assert_eq!(count_alerts(&steps), 1);
    }

    #[test]
    fn rename_update_and_boot_loader_do_not_alert() {
        assert_eq!(
            count_alerts(&[
                (600, DhcpHostName, "lamp"),
                (600, DhcpVendorClass, "udhcp 1.22")
            ]),
            0
        );
        assert_eq!(
            count_alerts(&[(5, DhcpHostName, "lamp"), (5, DhcpParameterList, "1,3")]),
            0
        );
        assert_eq!(
            count_alerts(&[
                (600, DhcpHostName, "lamp"),
                (9000, DhcpParameterList, "1,3")
            ]),
            0
        );
    }

    #[test]
    fn reused_index_starts_empty_and_is_queued_once() {
        let mut table = FingerprintTable::default();
        let old_id = DeviceId::from_index(3);
        let new_id = old_id.get_next_generation();
        table.record_attribute(old_id, MdnsModel, b"S220", None);
        table.record_name(new_id, "0.pool.ntp.org");
        assert!(table.get(old_id).is_none());
        assert_eq!(table.get(new_id).unwrap().get_product(), None);
        assert_eq!(
            [table.poll_changed(), table.poll_changed()],
            [Some(new_id), None]
        );
    }
}
