//! Converts between devices and the text that names them.

use super::{Attachment, Device, DeviceTable, get_configured_name};
use crate::config::Config;
use crate::types::address::Identity;
use crate::types::device_id::DeviceId;
use crate::types::text::sanitize_text;

/// Starts the id of a subscriber whose last address has been reassigned.
const DETACHED_PREFIX: &str = "subscriber-";

/// Why a text does not name one device.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("no device is known as `{0}`; `edgetrust status` lists them")]
    Unknown(String),
    #[error("`{0}` names {1} devices; give a MAC or an address")]
    Ambiguous(String, usize),
}

/// Parses a MAC, an address, or a name from the config.
pub fn parse_identity(config: &Config, text: &str) -> Option<Identity> {
    text.parse().ok().or_else(|| {
        let (identity, _) = config
            .names
            .iter()
            .find(|(_, name)| name.eq_ignore_ascii_case(text.trim()))?;
        Some(*identity)
    })
}

impl Device {
    /// Returns its name in the config, or else the name that it announces.
    pub fn get_display_name(&self, config: &Config) -> Option<String> {
        get_configured_name(config, self)
            .or(self.name.as_deref())
            .map(String::from)
    }
}

impl DeviceTable {
    /// Finds a device by its MAC, an address, its name in the config, or the name that it announces.
    pub fn resolve(&self, config: &Config, text: &str) -> Result<DeviceId, LookupError> {
        let format_text = || sanitize_text(text.as_bytes());
        // A device could announce another's MAC or address as its name, so those never match names.
        if let Some(identity) = parse_identity(config, text) {
            return self
                .find_by_identity(identity)
                .ok_or_else(|| LookupError::Unknown(format_text()));
        }
        if text.contains('@') || text.starts_with(DETACHED_PREFIX) {
            let mut devices = self.iter();
            if let Some(device) =
                devices.find(|device| self.format_id(device).eq_ignore_ascii_case(text))
            {
                return Ok(device.id);
            }
        }
        let has_name = |device: &&Device| {
            device.primary_id.is_none()
                && device
                    .name
                    .as_ref()
                    .is_some_and(|name| name.eq_ignore_ascii_case(text))
        };
        let ids: Vec<DeviceId> = self
            .iter()
            .filter(has_name)
            .map(|device| device.id)
            .collect();
        match ids[..] {
            [id] => Ok(id),
            [] => Err(LookupError::Unknown(format_text())),
            _ => Err(LookupError::Ambiguous(format_text(), ids.len())),
        }
    }

    /// Like [`Self::resolve`], without the names that devices announce.
    pub fn resolve_identity(&self, config: &Config, text: &str) -> Option<DeviceId> {
        self.find_by_identity(parse_identity(config, text)?)
    }

    /// Returns the primary record of `identity`, or of the device that owns that address.
    pub fn find_by_identity(&self, identity: Identity) -> Option<DeviceId> {
        let primary_id = self.find_primary(identity);
        let Identity::Address(addr) = identity else {
            return primary_id;
        };
        match primary_id {
            Some(id) if !self.is_superseded(&self[id]) => Some(id),
            _ => self
                .find_owner(addr)
                .map(|owner| owner.primary_id.unwrap_or(owner.id)),
        }
    }

    /// Whether the address that identifies `device` has been assigned to a subscriber with an IMSI.
    fn is_superseded(&self, device: &Device) -> bool {
        let Identity::Address(addr) = device.identity else {
            return false;
        };
        device.packets > 0
            && self.find_owner(addr).is_some_and(|owner| {
                owner.get_imsi().is_some()
                    && (owner.packets > 0 || device.attachment.port().is_none())
            })
    }

    /// An id appears in metric labels, so that of a subscriber is its address and never its IMSI.
    fn format_subscriber_id(&self, device: &Device) -> String {
        match (
            device.iter_session_addresses().next(),
            device.attachment.get_tunnel(),
        ) {
            (Some(entry), _) if entry.owned => entry.addr.to_string(),
            (Some(entry), Some(tunnel)) => format!("{}@{:#x}", entry.addr, tunnel.teid),
            _ => format!("{DETACHED_PREFIX}{}", device.id.index()),
        }
    }

    /// Returns the device's id in results and events. That of a secondary record includes its attachment.
    pub fn format_id(&self, device: &Device) -> String {
        let identity = device.identity;
        if device.get_imsi().is_some() {
            return self.format_subscriber_id(device);
        }
        let is_superseded = self.is_superseded(device);
        match (
            device.primary_id.is_some() || is_superseded,
            device.attachment,
            self.topology.port(device),
        ) {
            (_, Attachment::Unattached, _) if is_superseded => format!("{identity}@detached"),
            (false, ..) | (_, Attachment::Unattached, _) => identity.to_string(),
            (_, Attachment::Tunnel { teid, .. }, _) => format!("{identity}@{teid:#x}"),
            (_, _, Some(interface)) => format!("{identity}@{}", interface.name),
            (_, Attachment::Interface(interface_id), None) => {
                format!("{identity}@{}", interface_id.0)
            }
            (_, Attachment::Gateway, None) => format!("{identity}@gateway"),
        }
    }
}
