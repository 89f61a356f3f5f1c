//! ARP, NDP, multicast membership and EAPOL for devices that are restricted by MAC.

use super::Ruleset;
use super::quarantine::{RESOLUTION_LIMIT, RateLimit};
use super::syntax::{self, Family, NDP_TARGET, Sender};
use crate::types::address::{Addr, Mac, Subnet};

/// Accepts or drops the packets that it recognizes, and returns for the others. It also returns
/// for the resolution of an unknown address, to which the restriction's default action applies.
pub const CHAIN: &str = "restricted_link_layer";
/// High enough for a hub that resolves all of its neighbors at once.
const NEIGHBOR_LIMIT: RateLimit = RateLimit {
    name: "neighbor",
    rate: "100/second burst 500 packets",
};
const ARP: &str = "meta protocol arp";
const SOLICITATION: &str = "meta protocol ip6 icmpv6 type nd-neighbor-solicit";
const ADVERTISEMENT: &str = "meta protocol ip6 icmpv6 type nd-neighbor-advert";
/// The first 64 bits of the IPv6 destination address.
const DESTINATION_PREFIX: &str = "@nh,192,64";

/// Records which addresses the device with `mac` may resolve, and the prefixes of its own.
pub fn add_neighbors(ruleset: &mut Ruleset, mac: Mac, own_addresses: &[Addr], neighbors: &[Addr]) {
    for &address in neighbors {
        let family = Family::of(address);
        ruleset.add_element(format!("neighbor_{family}"), format!("{mac} . {address}"));
        if family == Family::V6 {
            let target = syntax::format_raw_address(address);
            ruleset.add_element("neighbor_ndp_target".into(), format!("{mac} . {target}"));
        }
    }
    for address in Family::V6.filter_addresses(own_addresses) {
        ruleset.add_element(
            "own_prefix".into(),
            format!("{mac} . {:#x}", address.bits() >> 64),
        );
    }
}

/// Returns the rule that allows the resolution of any address in `subnet`, after [`CHAIN`].
pub fn format_subnet_rule(subnet: Subnet) -> String {
    let (packet, target) = if subnet.is_v4() {
        (ARP, "arp daddr ip")
    } else {
        (SOLICITATION, NDP_TARGET)
    };
    format!(
        "{packet} {} accept",
        syntax::format_subnet_match(target, subnet)
    )
}

/// Returns the match, set name and target expression of address resolution under the throttle.
pub fn get_throttle_classes() -> [(String, String, String); 2] {
    [
        (ARP.into(), "ip_host".into(), "arp daddr ip".into()),
        (SOLICITATION.into(), "ndp_target".into(), NDP_TARGET.into()),
    ]
}

pub fn add_chain(ruleset: &mut Ruleset) {
    for (name, field) in [
        ("neighbor_ip", "ip daddr"),
        ("neighbor_ip6", "ip6 daddr"),
        ("neighbor_ndp_target", NDP_TARGET),
        ("own_prefix", DESTINATION_PREFIX),
    ] {
        ruleset.add_static_set(name.into(), &format!("ether saddr . {field}"));
    }
    NEIGHBOR_LIMIT.add_set(ruleset, Sender::Mac.get_suffix(), "type ether_addr");
    let accept = format!("{} accept", NEIGHBOR_LIMIT.format_for_sender(Sender::Mac));
    let accept_slowly = format!("{} accept", RESOLUTION_LIMIT.format_for_sender(Sender::Mac));
    let own_advertisement = format!("{ADVERTISEMENT} ether saddr . {NDP_TARGET} @own_ndp_target");
    let known_solicitation =
        format!("{SOLICITATION} ether saddr . {NDP_TARGET} @neighbor_ndp_target");
    let multicast_control =
        "{ nd-router-solicit, mld-listener-report, mld-listener-done, mld2-listener-report }";
    let rules = vec![
        // The device can claim only its own addresses.
        format!("{ARP} ether saddr . arp saddr ip != @own_ip drop"),
        format!("{ARP} arp operation reply {accept}"),
        format!("{ARP} ether saddr . arp daddr ip @own_ip {accept}"),
        format!("{ARP} ether saddr . arp daddr ip @neighbor_ip {accept}"),
        format!("{SOLICITATION} ether saddr . ip6 saddr != @own_ip6 drop"),
        // The destinations are on the link, so that a router does not forward these packets.
        format!("{known_solicitation} ip6 daddr ff02::1:ff00:0/104 {accept}"),
        format!("{known_solicitation} ether saddr . ip6 daddr @neighbor_ip6 {accept}"),
        format!("{own_advertisement} ip6 daddr {{ fe80::/10, ff02::1 }} {accept}"),
        format!("{own_advertisement} ether saddr . {DESTINATION_PREFIX} @own_prefix {accept}"),
        format!("{own_advertisement} ether saddr . ip6 daddr @neighbor_ip6 {accept}"),
        "jump resolve_gateway".into(),
        format!(
            "{SOLICITATION} ip6 daddr != ff02::1:ff00:0/104 ether saddr . {DESTINATION_PREFIX} != @own_prefix drop"
        ),
        "meta protocol ip6 icmpv6 type { nd-neighbor-advert, nd-router-advert, nd-redirect } drop"
            .into(),
        // Without these, switches stop forwarding multicast to it, and 802.1X sessions expire.
        format!(
            "meta protocol ip6 ip6 daddr ff00::/8 icmpv6 type {multicast_control} {accept_slowly}"
        ),
        format!("meta protocol ip ip daddr 224.0.0.0/4 ip protocol igmp {accept_slowly}"),
        format!("meta protocol {:#x} {accept_slowly}", libc::ETH_P_PAE),
    ];
    ruleset.add_chain(CHAIN, rules);
}
