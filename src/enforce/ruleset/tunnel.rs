//! The chains for subscribers in GTP-U tunnels (3GPP TS 29.281).
//!
//! nft 1.0.6 cannot parse GTP-U, so the rules use raw offsets from the outer UDP header.

use std::time::Duration;

use super::Ruleset;
use super::quarantine::{MAX_SEVERED_CONNECTIONS, SEVER_LIMIT, SEVERED_TIMEOUT};
use super::restriction::{DeviceKind, FragmentFields, PacketFields, TCP};
use super::syntax::Family;
use crate::types::address::Addr;
use crate::types::ports::GTP_U;

const UDP_HEADER_BYTES: u32 = 8;
const TEID: &str = "@th,96,32";
const MESSAGE_TYPE: &str = "@th,72,8";
/// The message type that carries a subscriber's packet.
const G_PDU: u8 = 255;
const FRAGMENT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_FRAGMENTED_PACKETS: u32 = 65_536;
const TCP_FLAGS_OFFSET: u32 = 13;
const TCP_SYN: u8 = 0x02;

/// The supported lengths of the GTP-U header in bytes, each with the match that identifies it:
/// no optional fields, no extension header, and one extension header of 4 or 8 bytes.
const HEADER_VARIANTS: [(u32, &str); 4] = [
    (8, "@th,64,8 & 0x07 == 0"),
    (12, "@th,64,8 & 0x07 != 0 @th,152,8 0"),
    (
        16,
        "@th,64,8 & 0x04 != 0 @th,152,8 != 0 @th,160,8 1 @th,184,8 0",
    ),
    (
        20,
        "@th,64,8 & 0x04 != 0 @th,152,8 != 0 @th,160,8 2 @th,216,8 0",
    ),
];

/// The position and family of the packet inside a tunnel.
#[derive(Clone, Copy)]
struct InnerPacket {
    header_bytes: u32,
    header_match: &'static str,
    family: Family,
}

impl InnerPacket {
    fn get_variants() -> impl Iterator<Item = Self> {
        HEADER_VARIANTS
            .into_iter()
            .flat_map(|(header_bytes, header_match)| {
                Family::ALL.map(|family| Self {
                    header_bytes,
                    header_match,
                    family,
                })
            })
    }

    /// Returns the match for this variant. An IPv4 header with options matches none.
    fn format_guard(self) -> String {
        let version = match self.family {
            Family::V4 => "0x45",
            Family::V6 => "& 0xf0 == 0x60",
        };
        format!(
            "{} {} {version}",
            self.header_match,
            self.format_ip_field(0, 1)
        )
    }

    fn format_protocol(self) -> String {
        match self.family {
            Family::V4 => self.format_ip_field(9, 1),
            Family::V6 => self.format_ip_field(6, 1),
        }
    }

    fn get_fields(self) -> PacketFields {
        let destination = match self.family {
            Family::V4 => self.format_ip_field(16, 4),
            Family::V6 => self.format_ip_field(24, 16),
        };
        // An IPv6 fragment header would move the transport header, so only IPv4 is supported.
        let flags_and_offset = self.format_ip_field(6, 2);
        let fragments = (self.family == Family::V4).then(|| FragmentFields {
            is_first: format!("{flags_and_offset} & 0x3fff == 0x2000"),
            is_later: format!("{flags_and_offset} & 0x1fff != 0"),
            key: format!("{TEID} . {destination} . {}", self.format_ip_field(4, 2)),
        });
        PacketFields {
            guard: self.format_guard(),
            family: self.family,
            is_raw: true,
            destination,
            protocol: self.format_protocol(),
            source_port: self.format_transport_field(0, 2),
            destination_port: self.format_transport_field(2, 2),
            tcp_flags: self.format_transport_field(TCP_FLAGS_OFFSET, 1),
            icmp_type: self.format_transport_field(0, 1),
            fragments,
        }
    }

    /// Returns the expression for `length` bytes at `offset` in the inner IP header.
    fn format_ip_field(self, offset: u32, length: u32) -> String {
        let start = UDP_HEADER_BYTES + self.header_bytes + offset;
        format!("@th,{},{}", 8 * start, 8 * length)
    }

    /// Returns the expression for `length` bytes at `offset` in the inner transport header.
    fn format_transport_field(self, offset: u32, length: u32) -> String {
        let ip_header_bytes = match self.family {
            Family::V4 => 20,
            Family::V6 => 40,
        };
        self.format_ip_field(ip_header_bytes + offset, length)
    }
}

/// Returns the suffix of the sets for a tunnel, and its key in them.
pub fn format_key(receiver: Addr, teid: u32) -> (&'static str, String) {
    (
        get_suffix(Family::of(receiver)),
        format!("{receiver} . {teid:#x}"),
    )
}

/// Describes a restricted subscriber's packets.
pub fn get_device_kind() -> DeviceKind {
    DeviceKind {
        suffix: "tunnel",
        key: TEID,
        packets: InnerPacket::get_variants()
            .map(InnerPacket::get_fields)
            .collect(),
    }
}

/// Returns the rule that accepts the base station's own messages on a restricted tunnel.
pub fn format_signaling_rule() -> String {
    format!("{MESSAGE_TYPE} != {G_PDU} accept")
}

/// Returns the rules that every packet on a port with tunnels traverses.
pub fn format_classifier_rules() -> Vec<String> {
    let mut rules = Vec::new();
    for family in Family::ALL {
        let FragmentFields { is_later, key, .. } = get_outer_fragment_fields(family);
        rules.push(format!(
            "{is_later} {key} @fragments_{} drop",
            get_suffix(family)
        ));
    }
    rules.push(format!("udp dport {GTP_U} jump classify_tunnel"));
    rules
}

/// Only the first fragment of a tunnel packet has the TEID. It records the key of the others.
fn get_outer_fragment_fields(family: Family) -> FragmentFields {
    let (is_first, is_later, id) = match family {
        Family::V4 => (
            "ip frag-off & 0x3fff == 0x2000",
            "ip frag-off & 0x1fff != 0",
            "ip id",
        ),
        Family::V6 => (
            "frag frag-off 0 frag more-fragments 1",
            "frag frag-off != 0",
            "frag id",
        ),
    };
    FragmentFields {
        is_first: is_first.into(),
        is_later: is_later.into(),
        key: format!("{family} saddr . {family} daddr . {id}"),
    }
}

pub fn add_chains(ruleset: &mut Ruleset) {
    let mut rules = Vec::new();
    for outer_family in Family::ALL {
        let suffix = get_suffix(outer_family);
        let tunnel = format!("{outer_family} daddr . {TEID}");
        let FragmentFields { is_first, key, .. } = get_outer_fragment_fields(outer_family);
        let fragments = format!("fragments_{suffix}");
        // Another subscriber's packet may reuse the fragment id.
        rules.push(format!("{is_first} delete @{fragments} {{ {key} }}"));
        rules.extend(ruleset.add_quarantine_lookups(suffix, &tunnel));
        let record_fragment = format!("{is_first} update @{fragments} {{ {key} }}");
        add_sever_chains(ruleset, suffix, &tunnel, record_fragment);
        ruleset.add_dynamic_set(
            fragments,
            &format!("typeof {key}"),
            FRAGMENT_TIMEOUT,
            MAX_FRAGMENTED_PACKETS,
        );
        rules.push(format!(
            "{} jump check_severed_{suffix}",
            outer_family.format_guard()
        ));
        rules.extend(ruleset.add_restriction_lookups(suffix, &tunnel));
    }
    ruleset.add_chain("classify_tunnel", rules);
}

/// Adds the chain that drops a quarantined subscriber's packets and records its TCP connections,
/// and the chain that keeps those blocked after a release.
fn add_sever_chains(ruleset: &mut Ruleset, suffix: &str, tunnel: &str, first_rule: String) {
    let set = format!("severed_{suffix}");
    let mut quarantine_rules = vec![first_rule];
    let mut check_rules = Vec::new();
    for inner in InnerPacket::get_variants() {
        let tcp = format!("{} {} {TCP}", inner.format_guard(), inner.format_protocol());
        let syn = format!(
            "{} & {TCP_SYN}",
            inner.format_transport_field(TCP_FLAGS_OFFSET, 1)
        );
        let key = format!("{tunnel} . {}", inner.format_transport_field(0, 4));
        let record = format!("update @{set} {{ {key} }} drop");
        let limit = SEVER_LIMIT.format_statement(suffix, tunnel);
        quarantine_rules.push(format!("{tcp} {key} @{set} {record}"));
        quarantine_rules.push(format!("{tcp} {syn} == 0 {limit} {record}"));
        check_rules.push(format!("{tcp} {syn} != 0 delete @{set} {{ {key} }}"));
        check_rules.push(format!("{tcp} {key} @{set} {record}"));
    }
    quarantine_rules.push("drop".into());
    ruleset.add_chain(format!("quarantine_{suffix}"), quarantine_rules);
    ruleset.add_chain(format!("check_severed_{suffix}"), check_rules);
    SEVER_LIMIT.add_set(ruleset, suffix, &format!("typeof {tunnel}"));
    // Only the length of the last field, which holds both ports, matters for the type.
    let key_type = format!("typeof {tunnel} . @th,0,32");
    ruleset.add_dynamic_set(set, &key_type, SEVERED_TIMEOUT, MAX_SEVERED_CONNECTIONS);
}

fn get_suffix(outer_family: Family) -> &'static str {
    match outer_family {
        Family::V4 => "tunnel4",
        Family::V6 => "tunnel6",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inner_ports_follow_the_gtp_and_ip_headers() {
        let offsets: Vec<String> = InnerPacket::get_variants()
            .map(|inner| inner.format_transport_field(0, 4))
            .collect();
        assert_eq!(offsets[..3], ["@th,288,32", "@th,448,32", "@th,320,32"]);
    }
}
