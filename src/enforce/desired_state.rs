//! What the firewall should block, and which backend can do it completely.

use std::time::Duration;

use super::ruleset;
use crate::config::{self, FirewallKind};
use crate::engine::{Block, Target};
use crate::types::address::{Addr, Mac, Subnet};

/// Blocks are renewed this many times within their timeout.
const RENEWALS_PER_TIMEOUT: u32 = 3;

/// An interface on which packets can be dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The kernel's interface index.
    pub index: u32,
    /// The interface name.
    pub name: String,
}

/// The interfaces and addresses of this machine that the rules depend on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    /// The ports on which blocks apply.
    pub ports: Vec<Port>,
    /// Ports that are not in `ports` because their interface has gained a default route.
    pub suspended_ports: Vec<String>,
    /// The names of the mirror ports.
    pub mirrors: Vec<String>,
    /// This machine's addresses.
    pub gateway_addresses: Vec<Addr>,
    /// The MACs of the ports and their bridges, at which frames are delivered locally.
    pub gateway_macs: Vec<Mac>,
    /// The next hops on the watched links.
    pub next_hops: Vec<Addr>,
    /// The connected subnets of the watched Ethernet links.
    pub ethernet_subnets: Vec<Subnet>,
}

/// The complete state that the firewall should have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredState {
    /// False removes every block.
    pub enforce: bool,
    /// The `[firewall]` table.
    pub settings: config::Firewall,
    /// The machine's interfaces and addresses.
    pub network: Network,
    /// Whether tunnel peers are configured.
    pub has_tunnel_peers: bool,
    /// One entry per contained device.
    pub blocks: Vec<Block>,
}

/// A mechanism that applies blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    /// The table `netdev edgetrust`.
    Nftables,
    /// The program in `firewall.hook`.
    Hook,
}

/// The reason why some of a device's packets escape the nftables rules for its block.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnforcementGap {
    /// There is no interface to attach the rules to.
    #[error("no watched interface is present")]
    NoPorts,
    /// The device's interface is not a port.
    #[error("its interface {0} is missing or no longer watched")]
    MissingPort(String),
    /// A port's name cannot be written as an nft string.
    #[error("nft cannot match the interface name {0:?}; rename the interface")]
    InvalidPortName(String),
    /// A host on an Ethernet link is matched by one address only.
    #[error(
        "only packets from this address are dropped; the host can use ARP and other addresses until its own MAC is known"
    )]
    UnknownMac,
    /// A subscriber is known only from PFCP, and its tunnel does not end on a watched link.
    #[error(
        "its tunnel to {0} has not been seen on a watched interface; add the N3 or S1-U interface to `interfaces`"
    )]
    UnwatchedTunnel(Addr),
}

impl DesiredState {
    /// Returns the backend for `block`, or the reason why none can apply it.
    pub fn select_backend(&self, block: &Block) -> Result<BackendKind, &'static str> {
        let backend = self.select_target_backend(block)?;
        let is_supported = block.restriction.is_none() || self.settings.hook_supports_restricted;
        if backend == BackendKind::Hook && !is_supported {
            return Err(
                "the hook receives restrictions only with firewall.hook-supports-restricted",
            );
        }
        Ok(backend)
    }

    /// Returns the backend that can match the device of `block`, whatever the action.
    pub fn select_target_backend(&self, block: &Block) -> Result<BackendKind, &'static str> {
        if !self.enforce {
            return Err("the agent is only observing; start it with --enforce");
        }
        if self.is_suspended(block) {
            return Err(
                "its interface carries the default route; remove the route, or set firewall.allow-default-route",
            );
        }
        if self.settings.kind == FirewallKind::Hook {
            return Ok(BackendKind::Hook);
        }
        match self.check_nftables_support(block) {
            Ok(()) => Ok(BackendKind::Nftables),
            Err(reason) if self.settings.hook.is_empty() => Err(reason),
            Err(_) => Ok(BackendKind::Hook),
        }
    }

    /// Returns the reason why `block` is assigned to nftables but cannot be confirmed.
    pub fn find_gap(&self, block: &Block) -> Option<EnforcementGap> {
        if self.select_backend(block) != Ok(BackendKind::Nftables) {
            return None;
        }
        let ports = &self.network.ports;
        let scope = get_scope(block);
        let mut names = ports
            .iter()
            .map(|port| port.name.as_str())
            .filter(|name| scope.is_none_or(|scope| scope == *name))
            .peekable();
        if names.peek().is_none() {
            return Some(scope.map_or(EnforcementGap::NoPorts, |name| {
                EnforcementGap::MissingPort(name.into())
            }));
        }
        if let Some(name) = names.find(|name| !ruleset::is_literal_name(name)) {
            return Some(EnforcementGap::InvalidPortName(name.into()));
        }
        let is_on_link = |address| {
            self.network
                .ethernet_subnets
                .iter()
                .any(|subnet| subnet.contains(address))
        };
        match block.target {
            Target::Address(address) if is_on_link(address) => Some(EnforcementGap::UnknownMac),
            Target::Tunnel { receiver, .. } if !block.has_packets && !is_on_link(receiver) => {
                Some(EnforcementGap::UnwatchedTunnel(receiver))
            }
            _ => None,
        }
    }

    /// Returns true if the nftables table should exist.
    pub fn uses_nftables(&self) -> bool {
        self.enforce && self.settings.kind == FirewallKind::Nftables
    }

    pub(super) fn get_blocks(&self, backend: BackendKind) -> impl Iterator<Item = &Block> {
        self.blocks
            .iter()
            .filter(move |block| self.select_backend(block) == Ok(backend))
    }

    pub(super) fn get_renewal_interval(&self) -> Duration {
        self.settings.block_timeout / RENEWALS_PER_TIMEOUT
    }

    fn is_suspended(&self, block: &Block) -> bool {
        let network = &self.network;
        match &block.interface {
            Some(name) => network.suspended_ports.contains(name),
            None => network.ports.is_empty() && !network.suspended_ports.is_empty(),
        }
    }

    fn check_nftables_support(&self, block: &Block) -> Result<(), &'static str> {
        let network = &self.network;
        let is_on_mirror = match &block.interface {
            Some(name) => network.mirrors.contains(name),
            None => network.ports.is_empty() && !network.mirrors.is_empty(),
        };
        if is_on_mirror {
            Err("its traffic is only mirrored to this machine; set firewall.hook")
        } else if matches!(block.target, Target::Mac(mac) if !mac.is_ethernet()) {
            Err("nftables cannot match its link address, which is not Ethernet; set firewall.hook")
        } else if block.is_encapsulated {
            Err(
                "nftables cannot match its packets, which are encapsulated (tunnel, PPPoE or MPLS); set firewall.hook",
            )
        } else {
            Ok(())
        }
    }
}

/// Returns the interface that `block` is limited to, or `None` if it applies on every port.
pub(super) fn get_scope(block: &Block) -> Option<&str> {
    if block.everywhere {
        None
    } else {
        block.interface.as_deref()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::policy::{DefaultAction, Restriction, Rule};
    use crate::types::device_id::DeviceId;
    use crate::types::endpoint::{EndpointDirection, Transport};

    pub const DEVICE_MAC: &str = "02:00:00:00:00:0a";

    pub fn parse_address(text: &str) -> Addr {
        text.parse::<std::net::IpAddr>().unwrap().into()
    }

    /// Returns an automatic quarantine of `target` on the port `p1`.
    pub fn create_block(target: Target) -> Block {
        Block {
            id: DeviceId::from_index(1),
            device: DEVICE_MAC.into(),
            target,
            other_tunnels: Vec::new(),
            imsi: None,
            interface: Some("p1".into()),
            everywhere: false,
            addresses: vec![parse_address("10.0.0.10")],
            is_encapsulated: false,
            has_packets: true,
            reason: "scan: example".into(),
            restriction: None,
        }
    }

    pub fn create_mac_block() -> Block {
        create_block(Target::Mac(DEVICE_MAC.parse().unwrap()))
    }

    /// Returns a restriction to MQTT at 10.0.0.2.
    pub fn create_restricted_block() -> Block {
        let broker = parse_address("10.0.0.2");
        let rule = Rule {
            peer: Some(broker),
            transport: Transport::Tcp,
            port: Some(1883),
            direction: EndpointDirection::Out,
            max_packets_per_second: None,
        };
        let restriction = Restriction {
            allowed: vec![rule],
            allowed_subnets: Vec::new(),
            denied: Vec::new(),
            neighbors: vec![broker],
            default: DefaultAction::Drop,
        };
        Block {
            restriction: Some(restriction),
            ..create_mac_block()
        }
    }

    /// Returns the state of a gateway at 10.0.0.1/24 with the port `p1`.
    pub fn create_state(blocks: Vec<Block>) -> DesiredState {
        DesiredState {
            enforce: true,
            network: Network {
                ports: vec![Port {
                    index: 7,
                    name: "p1".into(),
                }],
                gateway_addresses: vec![parse_address("10.0.0.1")],
                gateway_macs: vec!["02:00:00:00:00:01".parse().unwrap()],
                ethernet_subnets: vec!["10.0.0.0/24".parse().unwrap()],
                ..Network::default()
            },
            blocks,
            ..DesiredState::default()
        }
    }

    #[test]
    fn encapsulated_device_needs_the_hook() {
        let mut desired = create_state(Vec::new());
        let mut block = create_mac_block();
        assert_eq!(desired.select_backend(&block), Ok(BackendKind::Nftables));
        block.is_encapsulated = true;
        assert!(desired.select_backend(&block).is_err());
        desired.settings.hook = vec!["true".into()];
        assert_eq!(desired.select_backend(&block), Ok(BackendKind::Hook));
    }

    #[test]
    fn address_block_has_a_gap_only_on_an_ethernet_subnet() {
        let desired = create_state(Vec::new());
        let find_gap = |text| desired.find_gap(&create_block(Target::Address(parse_address(text))));
        assert_eq!(find_gap("10.0.0.10"), Some(EnforcementGap::UnknownMac));
        assert_eq!(find_gap("10.9.0.10"), None);
    }

    #[test]
    fn tunnel_block_has_a_gap_until_its_tunnel_is_seen() {
        let receiver = parse_address("192.0.2.9");
        let mut block = create_block(Target::Tunnel { receiver, teid: 7 });
        let state = create_state(Vec::new());
        assert_eq!(state.find_gap(&block), None);
        block.has_packets = false;
        assert_eq!(
            state.find_gap(&block),
            Some(EnforcementGap::UnwatchedTunnel(receiver))
        );
    }

    #[test]
    fn block_has_a_gap_if_a_port_in_its_scope_has_no_rules() {
        let mut desired = create_state(Vec::new());
        desired.network.ports.push(Port {
            index: 8,
            name: "p*".into(),
        });
        let mut block = create_mac_block();
        assert_eq!(desired.find_gap(&block), None);
        block.interface = Some("p2".into());
        let expected = EnforcementGap::MissingPort("p2".into());
        assert_eq!(desired.find_gap(&block), Some(expected));
        block.everywhere = true;
        let expected = EnforcementGap::InvalidPortName("p*".into());
        assert_eq!(desired.find_gap(&block), Some(expected));
    }
}
