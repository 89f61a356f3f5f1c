//! The nft expressions that differ between address families and kinds of sender.

use std::fmt::Display;

use ipnet::IpNet;

use crate::types::address::{Addr, Subnet};

/// The target address of an IPv6 neighbor solicitation or advertisement. nft 1.0.6 has no name
/// for this field.
pub const NDP_TARGET: &str = "@th,64,128";

/// An IP version. It displays as nft's protocol keyword.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Family {
    #[strum(serialize = "ip")]
    V4,
    #[strum(serialize = "ip6")]
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: Addr) -> Self {
        if address.is_v4() { Self::V4 } else { Self::V6 }
    }

    pub fn get_address_type(self) -> &'static str {
        match self {
            Self::V4 => "ipv4_addr",
            Self::V6 => "ipv6_addr",
        }
    }

    /// Returns the match that must open a rule for this family. Without it, nft derives a match
    /// on the EtherType from any `ether` expression, and that fails for VLAN-tagged frames.
    pub fn format_guard(self) -> String {
        format!("meta protocol {self}")
    }

    /// Returns the members of `addresses` that belong to this family.
    pub fn filter_addresses(self, addresses: &[Addr]) -> impl Iterator<Item = Addr> {
        let addresses = addresses.iter().copied();
        addresses.filter(move |address| Self::of(*address) == self)
    }
}

/// The header field that identifies a device outside a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Mac,
    Address(Family),
}

impl Sender {
    pub const ALL: [Self; 3] = [
        Self::Mac,
        Self::Address(Family::V4),
        Self::Address(Family::V6),
    ];

    /// Returns the suffix of the names of this kind's sets and chains.
    pub fn get_suffix(self) -> &'static str {
        match self {
            Self::Mac => "mac",
            Self::Address(Family::V4) => "address4",
            Self::Address(Family::V6) => "address6",
        }
    }

    pub fn get_expression(self) -> &'static str {
        match self {
            Self::Mac => "ether saddr",
            Self::Address(Family::V4) => "ip saddr",
            Self::Address(Family::V6) => "ip6 saddr",
        }
    }

    pub fn get_type(self) -> &'static str {
        match self {
            Self::Mac => "ether_addr",
            Self::Address(family) => family.get_address_type(),
        }
    }

    /// Returns the families of the packets that this field can identify.
    pub fn get_families(self) -> &'static [Family] {
        match self {
            Self::Mac => &Family::ALL,
            Self::Address(Family::V4) => &[Family::V4],
            Self::Address(Family::V6) => &[Family::V6],
        }
    }
}

/// Formats an anonymous set. Returns `None` for no `items`, which nft rejects.
pub fn format_set(items: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

/// Formats `address` for comparison with a raw payload expression.
pub fn format_raw_address(address: Addr) -> String {
    match Family::of(address) {
        Family::V4 => format!("{:#x}", address.bits() as u32),
        Family::V6 => format!("{:#x}", address.bits()),
    }
}

/// Returns the match of the address `field` against `subnet`. A raw payload expression needs a mask.
pub fn format_subnet_match(field: &str, subnet: Subnet) -> String {
    let prefix = IpNet::from(subnet).trunc();
    if !field.starts_with('@') {
        return format!("{field} {prefix}");
    }
    match prefix {
        IpNet::V4(net) => format!(
            "{field} & {:#x} == {:#x}",
            net.netmask().to_bits(),
            net.addr().to_bits()
        ),
        IpNet::V6(net) => format!(
            "{field} & {:#x} == {:#x}",
            net.netmask().to_bits(),
            net.addr().to_bits()
        ),
    }
}

/// Returns the solicited-node multicast address of `address` (RFC 4291, section 2.7.1).
pub fn get_solicited_node_address(address: Addr) -> std::net::Ipv6Addr {
    const PREFIX: u128 = 0xff02_0000_0000_0000_0000_0001_ff00_0000;
    (PREFIX | address.bits() & 0x00ff_ffff).into()
}
