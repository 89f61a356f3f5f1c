//! The chains for quarantined devices outside tunnels.
//!
//! A quarantined device may use DHCP, resolve the gateway, and reach the gateway's SSH port. Each
//! exemption is bound to its destination, and is rate-limited by the field that the block
//! matches, which the device cannot vary.

use std::time::Duration;

use super::Ruleset;
use super::syntax::{self, Family, NDP_TARGET, Sender, format_set};
use crate::enforce::{DesiredState, Network};
use crate::engine::{Block, Target};

/// Longer than TCP retransmits a segment.
pub const SEVERED_TIMEOUT: Duration = Duration::from_mins(20);
pub const MAX_SEVERED_CONNECTIONS: u32 = 262_144;
/// Longer than any token bucket takes to refill.
const LIMIT_TIMEOUT: Duration = Duration::from_mins(10);
const MAX_LIMITED_SENDERS: u32 = 65_536;
/// Shared by all devices. Above it, segments are dropped without a reset.
const RESET_RATE: &str = "2000/second burst 2000 packets";

/// A token bucket per sender.
#[derive(Clone, Copy)]
pub struct RateLimit {
    pub name: &'static str,
    pub rate: &'static str,
}

const DHCP_LIMIT: RateLimit = RateLimit {
    name: "dhcp",
    rate: "2/second burst 10 packets",
};
pub const RESOLUTION_LIMIT: RateLimit = RateLimit {
    name: "resolution",
    rate: "5/second burst 10 packets",
};
const SSH_CONNECTION_LIMIT: RateLimit = RateLimit {
    name: "ssh_connection",
    rate: "6/minute burst 5 packets",
};
const SSH_PACKET_LIMIT: RateLimit = RateLimit {
    name: "ssh_packet",
    rate: "100/second burst 200 packets",
};
/// Keeps one device from filling a shared set of severed connections.
pub const SEVER_LIMIT: RateLimit = RateLimit {
    name: "sever",
    rate: "1/second burst 1000 packets",
};

impl RateLimit {
    /// Declares the set of buckets. `key_type` starts with `type` or `typeof`.
    pub fn add_set(self, ruleset: &mut Ruleset, suffix: &str, key_type: &str) {
        let name = format!("{}_limit_{suffix}", self.name);
        ruleset.add_dynamic_set(name, key_type, LIMIT_TIMEOUT, MAX_LIMITED_SENDERS);
    }

    /// Returns a statement that takes a token from the bucket for `key`, or ends the rule.
    pub fn format_statement(self, suffix: &str, key: &str) -> String {
        let Self { name, rate } = self;
        format!("update @{name}_limit_{suffix} {{ {key} limit rate {rate} }}")
    }

    pub fn format_for_sender(self, sender: Sender) -> String {
        self.format_statement(sender.get_suffix(), sender.get_expression())
    }
}

/// Adds the addresses that a device which is contained by MAC may claim.
pub fn add_own_addresses(ruleset: &mut Ruleset, block: &Block) {
    let Target::Mac(mac) = block.target else {
        return;
    };
    for &address in &block.addresses {
        let family = Family::of(address);
        ruleset.add_element(format!("own_{family}"), format!("{mac} . {address}"));
        if family == Family::V6 {
            let target = syntax::format_raw_address(address);
            ruleset.add_element("own_ndp_target".into(), format!("{mac} . {target}"));
        }
    }
}

pub fn add_chains(ruleset: &mut Ruleset, desired: &DesiredState) {
    for family in Family::ALL {
        ruleset.add_static_set(
            format!("own_{family}"),
            &format!("ether saddr . {family} saddr"),
        );
    }
    ruleset.add_static_set(
        "own_ndp_target".into(),
        &format!("ether saddr . {NDP_TARGET}"),
    );
    for sender in Sender::ALL {
        let suffix = sender.get_suffix();
        for limit in [
            DHCP_LIMIT,
            RESOLUTION_LIMIT,
            SSH_CONNECTION_LIMIT,
            SSH_PACKET_LIMIT,
            SEVER_LIMIT,
        ] {
            limit.add_set(ruleset, suffix, &format!("type {}", sender.get_type()));
        }
        let mut rules = vec![format!("jump dhcp_{suffix}"), format!("jump ssh_{suffix}")];
        if sender == Sender::Mac {
            rules.push("jump resolve_gateway".into());
        }
        rules.push(format!("goto sever_{suffix}"));
        ruleset.add_chain(format!("quarantine_{suffix}"), rules);
        add_dhcp_chain(ruleset, &desired.network, sender);
        add_ssh_chain(ruleset, desired, sender);
        add_sever_chain(ruleset, sender);
    }
    ruleset.add_chain("resolve_gateway", format_resolution_rules(&desired.network));
    let reset =
        format!("tcp flags & (syn | rst) == 0 limit rate {RESET_RATE} reject with tcp reset");
    ruleset.add_chain("reset_connection", vec![reset, "drop".into()]);
}

/// Returns the rules that keep severed connections blocked after a release, until a new SYN.
pub fn format_classifier_rules() -> Vec<String> {
    let mut rules = Vec::new();
    for sender in Sender::ALL {
        for &family in sender.get_families() {
            let guard = family.format_guard();
            let (set, key) = format_severed_lookup(sender, family);
            rules.push(format!(
                "{guard} tcp flags & (syn | ack) == syn delete @{set} {{ {key} }}"
            ));
            rules.push(format!(
                "{guard} {key} @{set} goto sever_{}",
                sender.get_suffix()
            ));
        }
    }
    rules
}

/// Adds the chain that accepts DHCP as a link broadcast or to the gateway, and otherwise returns.
/// A client of another server keeps its lease by rebinding, which is a broadcast.
fn add_dhcp_chain(ruleset: &mut Ruleset, network: &Network, sender: Sender) {
    let accept = format!("{} accept", DHCP_LIMIT.format_for_sender(sender));
    let mut rules = Vec::new();
    let mut unicast_rules = Vec::from_iter(format_local_delivery_rule(network));
    for &family in sender.get_families() {
        let (ports, all_servers) = match family {
            Family::V4 => (
                "udp sport 68 udp dport 67",
                "ip daddr 255.255.255.255 ether daddr ff:ff:ff:ff:ff:ff",
            ),
            Family::V6 => (
                "udp sport 546 udp dport 547",
                "ip6 daddr ff02::1:2 ether daddr 33:33:00:01:00:02",
            ),
        };
        rules.push(format!(
            "{} {ports} {all_servers} {accept}",
            family.format_guard()
        ));
        if let Some(to_gateway) = format_gateway_match(network, family) {
            unicast_rules.push(format!("{to_gateway} {ports} {accept}"));
        }
    }
    rules.extend(unicast_rules);
    ruleset.add_chain(format!("dhcp_{}", sender.get_suffix()), rules);
}

/// Adds the chain that decides on SSH to the gateway, and returns for other packets.
fn add_ssh_chain(ruleset: &mut Ruleset, desired: &DesiredState, sender: Sender) {
    let port = desired.settings.ssh_port;
    let connection_limit = SSH_CONNECTION_LIMIT.format_for_sender(sender);
    let packet_limit = SSH_PACKET_LIMIT.format_for_sender(sender);
    let mut rules = Vec::from_iter(format_local_delivery_rule(&desired.network));
    for &family in sender.get_families() {
        if let Some(to_gateway) = format_gateway_match(&desired.network, family)
            && port != 0
        {
            let mut ssh = format!("{to_gateway} tcp dport {port}");
            if sender == Sender::Mac {
                ssh += &format!(" ether saddr . {family} saddr @own_{family}");
            }
            rules.push(format!(
                "{ssh} tcp flags & (syn | ack) == syn {connection_limit} accept"
            ));
            rules.push(format!("{ssh} tcp flags & syn == 0 {packet_limit} accept"));
            // Above the limit the session is slowed down, and not severed.
            rules.push(format!("{ssh} drop"));
        }
    }
    ruleset.add_chain(format!("ssh_{}", sender.get_suffix()), rules);
}

/// Returns the rule that leaves a chain for a frame that a bridge would forward, whatever its IP
/// destination. It does not match on links without an Ethernet header.
fn format_local_delivery_rule(network: &Network) -> Option<String> {
    Some(format!(
        "ether daddr != {} return",
        format_set(&network.gateway_macs)?
    ))
}

fn format_gateway_match(network: &Network, family: Family) -> Option<String> {
    let addresses = format_set(family.filter_addresses(&network.gateway_addresses))?;
    Some(format!(
        "{} {family} daddr {addresses}",
        family.format_guard()
    ))
}

/// Returns the rules for ARP and NDP with the gateway and the next hops. The device can claim
/// only its own addresses.
fn format_resolution_rules(network: &Network) -> Vec<String> {
    let routers = [&network.gateway_addresses[..], &network.next_hops].concat();
    let mut matches = Vec::new();
    if let Some(addresses) = format_set(Family::V4.filter_addresses(&routers)) {
        matches.push(format!(
            "meta protocol arp arp daddr ip {addresses} ether saddr . arp saddr ip @own_ip"
        ));
    }
    let own_source = "meta protocol ip6 ether saddr . ip6 saddr @own_ip6";
    for address in Family::V6.filter_addresses(&routers) {
        let target = syntax::format_raw_address(address);
        let multicast = syntax::get_solicited_node_address(address);
        matches.push(format!(
            "{own_source} ip6 daddr {{ {address}, {multicast} }} icmpv6 type nd-neighbor-solicit {NDP_TARGET} {target}"
        ));
        matches.push(format!(
            "{own_source} ip6 daddr {address} icmpv6 type nd-neighbor-advert ether saddr . {NDP_TARGET} @own_ndp_target"
        ));
    }
    let limit = RESOLUTION_LIMIT.format_for_sender(Sender::Mac);
    let rules = matches.iter();
    rules
        .map(|packet| format!("{packet} {limit} accept"))
        .collect()
}

/// Adds the chain that records and resets a TCP connection. Otherwise TCP would deliver all
/// queued data after a release, and the sender may ignore the reset.
fn add_sever_chain(ruleset: &mut Ruleset, sender: Sender) {
    let mut rules = Vec::new();
    for &family in sender.get_families() {
        let (set, key) = format_severed_lookup(sender, family);
        let segment = format!("{} tcp flags & (syn | rst) == 0", family.format_guard());
        let record = format!("update @{set} {{ {key} }} goto reset_connection");
        rules.push(format!("{segment} {key} @{set} {record}"));
        rules.push(format!(
            "{segment} {} {record}",
            SEVER_LIMIT.format_for_sender(sender)
        ));
        let key_type = format!(
            "type iface_index . {} . inet_service . {} . inet_service",
            sender.get_type(),
            family.get_address_type()
        );
        ruleset.add_dynamic_set(set, &key_type, SEVERED_TIMEOUT, MAX_SEVERED_CONNECTIONS);
    }
    rules.push("goto reset_connection".into());
    ruleset.add_chain(format!("sever_{}", sender.get_suffix()), rules);
}

/// Returns the name and key of a set of severed connections. The key has the port and the blocked
/// identity, so a segment with a forged source cannot sever another device's connection.
fn format_severed_lookup(sender: Sender, family: Family) -> (String, String) {
    let identity = sender.get_expression();
    (
        format!("severed_{}_{family}", sender.get_suffix()),
        format!("iif . {identity} . tcp sport . {family} daddr . tcp dport"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enforce::desired_state::tests::*;

    #[test]
    fn ssh_port_zero_removes_the_exemption() {
        let mut desired = create_state(Vec::new());
        let has_exemption = |desired: &DesiredState| {
            let script = Ruleset::new(desired, true).render_replacement();
            script.contains("update @ssh_")
        };
        assert!(has_exemption(&desired));
        desired.settings.ssh_port = 0;
        assert!(!has_exemption(&desired));
    }

    #[test]
    fn neighbor_solicitation_is_bound_to_the_gateway() {
        let network = Network {
            gateway_addresses: vec![parse_address("fd00::12:3456:789a")],
            ..Network::default()
        };
        let rules = format_resolution_rules(&network);
        assert!(rules[0].contains("ip6 daddr { fd00::12:3456:789a, ff02::1:ff56:789a }"));
    }
}
