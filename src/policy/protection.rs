//! The devices that are never contained automatically.

use std::fmt;

use crate::config::Config;
use crate::device::{Device, DeviceTable, InfrastructureRole};

/// Why a device is protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// A selector in `protect` matches it.
    Configured,
    /// It has this role.
    Infrastructure(InfrastructureRole),
}

impl Protection {
    /// An operator may contain a server or a router, but not this machine or what `protect` lists.
    pub fn overrides_operator(self) -> bool {
        matches!(
            self,
            Self::Configured | Self::Infrastructure(InfrastructureRole::Gateway)
        )
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Configured => f.write_str("it is on the protect list"),
            Self::Infrastructure(role) => write!(f, "it is infrastructure ({role})"),
        }
    }
}

/// Returns the protection of `device`, if it has any.
pub fn find_protection(
    devices: &DeviceTable,
    config: &Config,
    device: &Device,
) -> Option<Protection> {
    if devices
        .topology
        .matches_any(config, &config.protect, device)
    {
        return Some(Protection::Configured);
    }
    devices.get_role(device).map(Protection::Infrastructure)
}
