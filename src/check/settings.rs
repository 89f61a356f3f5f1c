//! The settings that the config and the device's role give to one device.

use enumset::EnumSet;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{Config, Group};
use crate::device::{Device, DeviceTable, InfrastructureRole, TypeId};
use crate::packet::InterfaceId;
use crate::peers::GroupId;
use crate::types::address::Identity;
use crate::types::finding_kind::FindingKind;

/// The result of matching the config's selectors against one device.
#[derive(Clone, Copy, Default)]
pub struct DeviceSettings {
    /// Its `[[group]]`.
    pub group: Option<GroupId>,
    /// Its type.
    pub type_id: Option<TypeId>,
    /// The interface that it is captured on.
    pub interface: Option<InterfaceId>,
    pub exempt_kinds: EnumSet<FindingKind>,
    /// The key by which peer samples select devices.
    pub identity_hash: u32,
    /// Whether its group restricts a device that sends a new industrial operation.
    pub restricts_new_operations: bool,
}

impl DeviceSettings {
    /// Computes the settings of `device`.
    pub fn new(config: &Config, devices: &DeviceTable, device: &Device) -> Self {
        // Other devices determine how much infrastructure sends, and also when a router does.
        let mut exempt_kinds = match devices.get_role(device) {
            None => EnumSet::empty(),
            Some(InfrastructureRole::Server) => FindingKind::Outlier | FindingKind::Pattern,
            Some(_) => FindingKind::Outlier | FindingKind::Pattern | FindingKind::Silence,
        };
        for exemption in &config.excuses {
            if !exemption.is_limited()
                && devices
                    .topology
                    .matches_any(config, &exemption.devices, device)
            {
                exempt_kinds.extend(exemption.from.iter().copied());
            }
        }
        let group = devices.topology.find_group(config, device);
        let identity_hash = match device.identity {
            Identity::Mac(mac) => xxh3_64(&mac.bits().to_le_bytes()),
            Identity::Imsi(imsi) => xxh3_64(&imsi.to_bits().to_le_bytes()),
            Identity::Address(addr) => xxh3_64(&addr.bits().to_le_bytes()),
        };
        Self {
            group: group.map(|(index, _)| GroupId::named(index as u8)),
            type_id: device.type_id,
            interface: device.attachment.port(),
            exempt_kinds,
            restricts_new_operations: group.is_some_and(|(_, group)| group.restrict_new_operations),
            identity_hash: identity_hash as u32,
        }
    }

    /// Returns its `[[group]]`.
    #[inline]
    pub fn get_group<'a>(&self, config: &'a Config) -> Option<&'a Group> {
        config.groups.get(self.group?.named_index()?)
    }
}
