//! The chains for restricted devices.
//!
//! Each restricted device has a chain with its own rules, selected through a verdict map. The
//! ingress hook has no connection tracking, so the rules match each packet by itself. A packet
//! that is not allowed is dropped without a reset, and its retransmission passes once the engine
//! has added the endpoint.

use std::time::Duration;

use super::quarantine::RateLimit;
use super::syntax::{self, Family, Sender};
use super::{Ruleset, link_layer, tunnel};
use crate::engine::{Block, Target};
use crate::policy::{DefaultAction, Restriction, Rule};
use crate::types::endpoint::{EndpointDirection, Transport};

/// Williamson's virus throttle: the rate of new destinations under [`DefaultAction::Throttle`].
const THROTTLE_LIMIT: RateLimit = RateLimit {
    name: "throttle",
    rate: "1/second burst 5 packets",
};
/// An admitted destination is removed after this long without a packet.
const ADMISSION_TIMEOUT: Duration = Duration::from_mins(10);
const MAX_ADMITTED_DESTINATIONS: u32 = 262_144;
/// Later fragments pass for this long after an allowed first fragment.
const FRAGMENT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_FRAGMENTED_PACKETS: u32 = 65_536;
/// The smallest burst of a rate-limited rule, which leaves room for a TCP handshake.
const MIN_BURST_PACKETS: u32 = 5;
const ACCEPT_CHAIN: &str = "accept_restricted";

const ICMP: u8 = 1;
pub const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const TCP_ACK_OR_RST: u8 = 0x14;

/// The nft expressions for the headers of one kind of packet, either native or in a tunnel.
pub struct PacketFields {
    /// Matches the packets that the other expressions are valid for.
    pub guard: String,
    pub family: Family,
    /// Whether `destination` is a raw payload expression, which takes a number.
    pub is_raw: bool,
    pub destination: String,
    pub protocol: String,
    pub source_port: String,
    pub destination_port: String,
    pub tcp_flags: String,
    pub icmp_type: String,
    /// `None` if fragments are not supported.
    pub fragments: Option<FragmentFields>,
}

/// The expressions that associate later fragments, which have no ports, with the first one.
pub struct FragmentFields {
    pub is_first: String,
    pub is_later: String,
    /// Identifies the fragmented packet.
    pub key: String,
}

/// How one kind of restricted device is identified, and the kinds of packets that it sends.
pub struct DeviceKind {
    /// The suffix of its shared sets and chains.
    pub suffix: &'static str,
    /// The expression that identifies the device.
    pub key: &'static str,
    pub packets: Vec<PacketFields>,
}

impl DeviceKind {
    fn from_sender(sender: Sender) -> Self {
        let families = sender.get_families().iter();
        Self {
            suffix: sender.get_suffix(),
            key: sender.get_expression(),
            packets: families.map(|&family| get_native_fields(family)).collect(),
        }
    }
}

/// Adds the sets and chains that all restricted devices share.
pub fn add_shared_chains(ruleset: &mut Ruleset) {
    let mut accept_rules = Vec::new();
    let kinds = Sender::ALL.map(DeviceKind::from_sender);
    for kind in kinds.iter().chain([&tunnel::get_device_kind()]) {
        add_throttle_chain(ruleset, kind);
        for packet in &kind.packets {
            let Some(FragmentFields { is_first, key, .. }) = &packet.fragments else {
                continue;
            };
            let set = format_fragment_set(packet);
            let rule = format!("{} {is_first} update @{set} {{ {key} }}", packet.guard);
            if !accept_rules.contains(&rule) {
                accept_rules.push(rule);
            }
            ruleset.add_dynamic_set(
                set,
                &format!("typeof {key}"),
                FRAGMENT_TIMEOUT,
                MAX_FRAGMENTED_PACKETS,
            );
        }
    }
    accept_rules.push("accept".into());
    ruleset.add_chain(ACCEPT_CHAIN, accept_rules);
}

/// Adds the chain of one device, and returns its name.
pub fn add_device_chain(ruleset: &mut Ruleset, block: &Block, restriction: &Restriction) -> String {
    let (kind, mut rules) = match block.target {
        Target::Mac(mac) => {
            link_layer::add_neighbors(ruleset, mac, &block.addresses, &restriction.neighbors);
            let mut rules = vec![
                "jump dhcp_mac".into(),
                format!("jump {}", link_layer::CHAIN),
            ];
            rules.extend(
                restriction
                    .allowed_subnets
                    .iter()
                    .copied()
                    .map(link_layer::format_subnet_rule),
            );
            (DeviceKind::from_sender(Sender::Mac), rules)
        }
        Target::Address(address) => {
            let kind = DeviceKind::from_sender(Sender::Address(Family::of(address)));
            let rules = vec![format!("jump dhcp_{}", kind.suffix)];
            (kind, rules)
        }
        Target::Tunnel { .. } | Target::Imsi(_) => (
            tunnel::get_device_kind(),
            vec![tunnel::format_signaling_rule()],
        ),
    };
    for packet in &kind.packets {
        rules.extend(format_packet_rules(packet, restriction));
    }
    rules.push(match restriction.default {
        DefaultAction::Drop => "drop".into(),
        DefaultAction::Throttle => format!("goto throttle_{}", kind.suffix),
    });
    let name = format!("restrict_{}_{}", kind.suffix, block.id.index());
    ruleset.add_chain(name.clone(), rules);
    name
}

fn format_packet_rules(packet: &PacketFields, restriction: &Restriction) -> Vec<String> {
    let mut rules = Vec::new();
    for &subnet in &restriction.allowed_subnets {
        if subnet.is_v4() == (packet.family == Family::V4) {
            let destination = syntax::format_subnet_match(&packet.destination, subnet);
            rules.push(format!("{} {destination} accept", packet.guard));
        }
    }
    if let Some(FragmentFields { is_later, key, .. }) = &packet.fragments {
        let set = format_fragment_set(packet);
        rules.push(format!("{} {is_later} {key} @{set} accept", packet.guard));
        rules.push(format!("{} {is_later} drop", packet.guard));
    }
    for rule in &restriction.allowed {
        let Some(condition) = format_match(packet, rule) else {
            continue;
        };
        if let Some(rate) = rule.max_packets_per_second {
            let limit = format!(
                "{}/second burst {} packets",
                rate.max(1),
                rate.max(MIN_BURST_PACKETS)
            );
            rules.push(format!("{condition} limit rate over {limit} drop"));
        }
        rules.push(format!("{condition} goto {ACCEPT_CHAIN}"));
    }
    let denied = restriction
        .denied
        .iter()
        .filter_map(|rule| format_match(packet, rule));
    rules.extend(denied.map(|condition| format!("{condition} drop")));
    rules
}

/// Returns the match for `rule`, or `None` if its peer is of another family.
fn format_match(packet: &PacketFields, rule: &Rule) -> Option<String> {
    let mut terms = vec![packet.guard.clone()];
    match rule.peer {
        Some(peer) if Family::of(peer) != packet.family => return None,
        Some(peer) if packet.is_raw => {
            terms.push(format!(
                "{} {}",
                packet.destination,
                syntax::format_raw_address(peer)
            ));
        }
        Some(peer) => terms.push(format!("{} {peer}", packet.destination)),
        None => {}
    }
    let protocol = match (rule.transport, packet.family) {
        (Transport::Tcp, _) => TCP,
        (Transport::Udp, _) => UDP,
        (Transport::Icmp, Family::V4) => ICMP,
        (Transport::Icmp, Family::V6) => ICMPV6,
    };
    terms.push(format!("{} {protocol}", packet.protocol));
    match (rule.transport, rule.direction, rule.port) {
        (Transport::Icmp, direction, _) => {
            terms.push(format!(
                "{} {}",
                packet.icmp_type,
                get_echo_type(packet.family, direction)
            ));
        }
        (_, EndpointDirection::Out, Some(port)) => {
            terms.push(format!("{} {port}", packet.destination_port))
        }
        (_, EndpointDirection::In, Some(port)) => {
            terms.push(format!("{} {port}", packet.source_port))
        }
        (_, _, None) => {}
    }
    // Otherwise a server could open connections to anywhere from its service port.
    if rule.transport == Transport::Tcp && rule.direction == EndpointDirection::In {
        terms.push(format!("{} & {TCP_ACK_OR_RST:#x} != 0", packet.tcp_flags));
    }
    Some(terms.join(" "))
}

/// Returns the ICMP type of an echo request for `Out`, and of an echo reply for `In`.
fn get_echo_type(family: Family, direction: EndpointDirection) -> u8 {
    match (family, direction) {
        (Family::V4, EndpointDirection::Out) => 8,
        (Family::V4, EndpointDirection::In) => 0,
        (Family::V6, EndpointDirection::Out) => 128,
        (Family::V6, EndpointDirection::In) => 129,
    }
}

/// Adds the chain that passes admitted destinations, and admits new ones at a limited rate. For
/// TCP and UDP a destination includes the port, so a port scan is throttled too.
fn add_throttle_chain(ruleset: &mut Ruleset, kind: &DeviceKind) {
    let DeviceKind {
        suffix,
        key: device,
        ..
    } = *kind;
    // Each class is a match, the name of a set, and the destination's expression.
    let mut classes = Vec::new();
    if suffix == Sender::Mac.get_suffix() {
        classes.extend(link_layer::get_throttle_classes());
    }
    for packet in &kind.packets {
        let PacketFields {
            guard,
            family,
            destination,
            protocol,
            destination_port,
            ..
        } = packet;
        for number in [TCP, UDP] {
            let service = format!("{destination} . {destination_port}");
            classes.push((
                format!("{guard} {protocol} {number}"),
                format!("{family}_service"),
                service,
            ));
        }
        classes.push((guard.clone(), format!("{family}_host"), destination.clone()));
    }
    let limit = THROTTLE_LIMIT.format_statement(suffix, device);
    let mut rules = Vec::new();
    for (condition, name, destination) in classes {
        let set = format!("admitted_{suffix}_{name}");
        let key = format!("{device} . {destination}");
        let admit = format!("update @{set} {{ {key} }} goto {ACCEPT_CHAIN}");
        rules.push(format!("{condition} {key} @{set} {admit}"));
        rules.push(format!("{condition} {limit} {admit}"));
        rules.push(format!("{condition} drop"));
        ruleset.add_dynamic_set(
            set,
            &format!("typeof {key}"),
            ADMISSION_TIMEOUT,
            MAX_ADMITTED_DESTINATIONS,
        );
    }
    rules.push("drop".into());
    THROTTLE_LIMIT.add_set(ruleset, suffix, &format!("typeof {device}"));
    ruleset.add_chain(format!("throttle_{suffix}"), rules);
}

fn format_fragment_set(packet: &PacketFields) -> String {
    let location = if packet.is_raw { "tunnel" } else { "native" };
    format!("fragments_{location}_{}", packet.family)
}

fn get_native_fields(family: Family) -> PacketFields {
    let (is_first, is_later, id) = match family {
        Family::V4 => (
            "ip frag-off & 0x3fff == 0x2000",
            "ip frag-off & 0x1fff != 0",
            "ip id",
        ),
        Family::V6 => ("frag frag-off 0", "frag frag-off != 0", "frag id"),
    };
    PacketFields {
        guard: family.format_guard(),
        family,
        is_raw: false,
        destination: format!("{family} daddr"),
        protocol: "meta l4proto".into(),
        source_port: "th sport".into(),
        destination_port: "th dport".into(),
        tcp_flags: "@th,104,8".into(),
        icmp_type: "@th,0,8".into(),
        fragments: Some(FragmentFields {
            is_first: is_first.into(),
            is_later: is_later.into(),
            key: format!("iif . {family} saddr . {family} daddr . {id}"),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::enforce::desired_state::tests::*;

    fn create_restriction() -> Restriction {
        create_restricted_block().restriction.unwrap()
    }

    #[test]
    fn rule_with_a_peer_applies_to_its_family_only() {
        let rule = create_restriction().allowed[0];
        let expected = "meta protocol ip ip daddr 10.0.0.2 meta l4proto 6 th dport 1883";
        assert_eq!(
            format_match(&get_native_fields(Family::V4), &rule).unwrap(),
            expected
        );
        assert_eq!(format_match(&get_native_fields(Family::V6), &rule), None);
    }

    #[test]
    fn inbound_tcp_rule_excludes_a_bare_syn() {
        let mut rule = create_restriction().allowed[0];
        rule.direction = EndpointDirection::In;
        let condition = format_match(&get_native_fields(Family::V4), &rule).unwrap();
        assert!(
            condition.ends_with("th sport 1883 @th,104,8 & 0x14 != 0"),
            "{condition}"
        );
    }

    #[test]
    fn rate_limit_precedes_acceptance_and_denial_follows() {
        let mut restriction = create_restriction();
        restriction.denied = restriction.allowed.clone();
        restriction.allowed[0].max_packets_per_second = Some(20);
        let rules = format_packet_rules(&get_native_fields(Family::V4), &restriction);
        let actions: Vec<&str> = rules
            .iter()
            .filter_map(|rule| Some(rule.split_once("1883 ")?.1))
            .collect();
        let limit = "limit rate over 20/second burst 20 packets drop";
        assert_eq!(actions, [limit, "goto accept_restricted", "drop"]);
    }
}
