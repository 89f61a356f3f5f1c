//! What is known of the network before any packet is seen.

use super::Device;
use crate::config::{Config, Group, Selector};
use crate::packet::InterfaceId;
use crate::types::address::{Addr, Identity, Mac, Subnet};
use crate::types::record::persist_struct;

/// The private, shared, benchmark and loopback ranges. Link-local addresses are always local.
const ASSUMED_LOCAL: [&str; 8] = [
    "10.0.0.0/8",
    "192.168.0.0/16",
    "172.16.0.0/12",
    "100.64.0.0/10",
    "198.18.0.0/15",
    "127.0.0.0/8",
    "fc00::/7",
    "::1/128",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// The bridge that it is a port of.
    pub bridge: Option<String>,
}

/// The configuration of the machine that the agent runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gateway {
    pub macs: Vec<Mac>,
    pub addresses: Vec<Addr>,
    pub next_hops: Vec<Addr>,
    /// The subnets of the watched interfaces, and those routed through them.
    pub subnets: Vec<Subnet>,
}

#[derive(Default)]
pub struct Topology {
    /// `None` in a replay.
    pub gateway: Option<Gateway>,
    /// Indexed by [`InterfaceId`].
    pub ports: Vec<Interface>,
    local: Vec<Subnet>,
}

impl Topology {
    /// Renames an interface. An earlier interface with `new_name` gets `old_name`, so that names stay unique.
    pub fn rename_interface(&mut self, old_name: &str, new_name: &str) {
        for interface in &mut self.ports {
            if interface.name == old_name {
                interface.name = new_name.into();
            } else if interface.name == new_name {
                interface.name = old_name.into();
            }
        }
    }

    /// Adds or updates an interface, and returns its id. A name keeps its id.
    pub fn register_interface(&mut self, interface: Interface) -> InterfaceId {
        let index = self
            .ports
            .iter()
            .position(|known| known.name == interface.name)
            .unwrap_or(self.ports.len());
        match self.ports.get_mut(index) {
            Some(known) => *known = interface,
            None => self.ports.push(interface),
        }
        InterfaceId(index as u16)
    }

    pub fn configure(&mut self, config: &Config) {
        self.local = match &self.gateway {
            Some(gateway)
                if gateway.subnets.iter().any(Subnet::is_v4) && config.mirrors.is_empty() =>
            {
                gateway.subnets.clone()
            }
            // A mirror port and a bare bridge have no subnet to go by, like a file.
            gateway => {
                let assumed = ASSUMED_LOCAL.iter().filter_map(|range| range.parse().ok());
                assumed
                    .chain(gateway.iter().flat_map(|gateway| gateway.subnets.clone()))
                    .collect()
            }
        };
        self.local.extend(&config.lan);
    }

    #[inline]
    pub fn is_local(&self, addr: Addr) -> bool {
        addr.is_host()
            && (self.local.iter().any(|subnet| subnet.contains(addr)) || addr.is_link_local())
    }

    pub fn is_gateway_address(&self, addr: Addr) -> bool {
        self.gateway
            .as_ref()
            .is_some_and(|gateway| gateway.addresses.contains(&addr))
    }

    /// Whether `mac` belongs to this machine.
    pub fn is_gateway_mac(&self, mac: Mac) -> bool {
        self.gateway
            .as_ref()
            .is_some_and(|gateway| gateway.macs.contains(&mac))
    }

    /// Whether this machine has a route through `addr`.
    pub fn is_next_hop(&self, addr: Addr) -> bool {
        self.gateway
            .as_ref()
            .is_some_and(|gateway| gateway.next_hops.contains(&addr))
    }

    /// The local ranges.
    pub fn local_subnets(&self) -> &[Subnet] {
        &self.local
    }

    /// Returns the first `[[group]]` that matches `device`, and its index.
    pub fn find_group<'a>(
        &self,
        config: &'a Config,
        device: &Device,
    ) -> Option<(usize, &'a Group)> {
        config
            .groups
            .iter()
            .enumerate()
            .find(|(_, group)| self.matches_any(config, &group.devices, device))
    }

    /// Returns the interface that `device` is attached to.
    pub fn port(&self, device: &Device) -> Option<&Interface> {
        self.ports.get(usize::from(device.attachment.port()?.0))
    }

    /// Whether any of `selectors` matches the device.
    pub fn matches_any(&self, config: &Config, selectors: &[Selector], device: &Device) -> bool {
        selectors.iter().any(|selector| match selector {
            Selector::Mac(mac) => device.mac() == Some(*mac),
            Selector::Imsi(imsi) => device.get_imsi() == Some(*imsi),
            Selector::Subnet(subnet) => device
                .addresses
                .iter_established()
                .any(|addr| subnet.contains(addr)),
            Selector::Vlan(id) => device.vlan == *id,
            Selector::Interface(name) => self
                .port(device)
                .is_some_and(|port| port.name == *name || port.bridge.as_ref() == Some(name)),
            Selector::Name(name) => get_configured_name(config, device)
                .is_some_and(|given| given.eq_ignore_ascii_case(name)),
        })
    }
}

/// The name that the config gives to the device, or to one of its addresses.
pub fn get_configured_name<'a>(config: &'a Config, device: &Device) -> Option<&'a str> {
    let identities = std::iter::once(device.identity)
        .chain(device.addresses.iter_established().map(Identity::Address));
    identities
        .into_iter()
        .find_map(|identity| config.names.get(&identity))
        .map(String::as_str)
}

persist_struct!(Interface => InterfaceRecord {
    name: String,
    bridge: Option<String>,
});
