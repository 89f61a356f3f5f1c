//! Containments in the form that a firewall needs.

use super::Restriction;
use crate::device::{Attachment, Device, DeviceTable};
use crate::packet::TunnelId;
use crate::types::address::{Addr, Identity, Mac};
use crate::types::containment::Containment;
use crate::types::device_id::DeviceId;
use crate::types::imsi::Imsi;

/// What a firewall must match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Mac(Mac),
    Address(Addr),
    Tunnel {
        receiver: Addr,
        teid: u32,
    },
    /// A subscriber without a session, which has no packets to match.
    Imsi(Imsi),
}

impl From<&Device> for Target {
    fn from(device: &Device) -> Self {
        match (device.attachment, device.identity) {
            (Attachment::Tunnel { receiver, teid, .. }, _) => Self::Tunnel { receiver, teid },
            (_, Identity::Imsi(imsi)) => Self::Imsi(imsi),
            (_, Identity::Mac(mac)) => Self::Mac(mac),
            (_, Identity::Address(addr)) => Self::Address(addr),
        }
    }
}

/// One containment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub id: DeviceId,
    /// The device's id in events.
    pub device: String,
    pub target: Target,
    /// A subscriber's uplink tunnels other than `target`.
    pub other_tunnels: Vec<TunnelId>,
    pub imsi: Option<Imsi>,
    /// The interface that the device is attached to.
    pub interface: Option<String>,
    /// Whether the block applies on every interface, as an operator's does.
    pub everywhere: bool,
    /// The addresses that the device owns.
    pub addresses: Vec<Addr>,
    /// Whether its packets have an encapsulation that nftables cannot parse.
    pub is_encapsulated: bool,
    /// Whether any of its packets has been captured.
    pub has_packets: bool,
    pub reason: String,
    /// What a restricted device may still send, or `None` for a quarantine.
    pub restriction: Option<Restriction>,
}

impl Block {
    /// Iterates over everything that a firewall must match.
    pub fn iter_targets(&self) -> impl Iterator<Item = Target> {
        let tunnels = self
            .other_tunnels
            .iter()
            .map(|&TunnelId { receiver, teid }| Target::Tunnel { receiver, teid });
        std::iter::once(self.target).chain(tunnels)
    }

    /// Describes the `containment` of `device`.
    pub fn new(
        devices: &DeviceTable,
        device: &Device,
        containment: &Containment,
        restriction: Option<Restriction>,
    ) -> Self {
        let is_owned = |addr: &Addr| device.addresses.get(*addr).is_some_and(|entry| entry.owned);
        Self {
            id: device.id,
            device: devices.format_id(device),
            target: device.into(),
            other_tunnels: devices.list_other_tunnels(device, !containment.is_automatic()),
            imsi: device.get_imsi(),
            interface: devices
                .topology
                .port(device)
                .map(|interface| interface.name.clone()),
            everywhere: !containment.is_automatic() && !device.is_subscriber(),
            addresses: device.addresses.iter_credible().filter(is_owned).collect(),
            is_encapsulated: device.is_encapsulated,
            has_packets: device.packets > 0,
            reason: containment.reason.clone(),
            restriction,
        }
    }
}
