//! Link and network addresses, in the compact forms that the packet path compares.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::imsi::Imsi;

/// A link address: a 48-bit MAC, or the 64-bit address of an 802.15.4 radio.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mac(u64);

impl Mac {
    /// The address on a link without addresses. Loopback uses the same all-zero value.
    pub const NONE: Self = Self(0);
    /// The Ethernet broadcast address.
    pub const BROADCAST: Self = Self(0xffff_ffff_ffff);

    /// Creates an address from its integer value.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The integer value.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// Reads the six bytes at `offset`.
    #[inline]
    pub fn at(bytes: &[u8], offset: usize) -> Option<Self> {
        let &[a, b, c, d, e, f] = bytes.get(offset..)?.first_chunk()?;
        Some(Self(u64::from_be_bytes([0, 0, a, b, c, d, e, f])))
    }

    /// The low six bytes, in transmission order.
    pub fn octets(self) -> [u8; 6] {
        let [_, _, octets @ ..] = self.0.to_be_bytes();
        octets
    }

    /// Whether this is a 48-bit address.
    pub fn is_ethernet(self) -> bool {
        self.0 >> 48 == 0
    }

    /// Whether this is an Ethernet multicast or broadcast address.
    pub fn is_multicast(self) -> bool {
        self.is_ethernet() && self.0 & (1 << 40) != 0
    }

    /// Whether this is an Ethernet address that no vendor assigned, such as a random one.
    pub fn is_locally_administered(self) -> bool {
        self.is_ethernet() && self.0 & (1 << 41) != 0
    }

    /// Whether this is the address of one station.
    pub fn is_unicast(self) -> bool {
        self != Self::NONE && !self.is_multicast()
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = [b':'; 23];
        for (digits, byte) in text.chunks_mut(3).zip(self.0.to_be_bytes()) {
            [digits[0], digits[1]] =
                [byte >> 4, byte & 0xf].map(|nibble| b"0123456789abcdef"[usize::from(nibble)]);
        }
        f.write_str(
            str::from_utf8(&text[if self.is_ethernet() { 6 } else { 0 }..])
                .map_err(|_| fmt::Error)?,
        )
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Accepts `aa:bb:..`, `AA-BB-..`, `a:b:..`, `aabb.ccdd.eeff`, `aabbcc-ddeeff` and bare digits.
impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let groups: Vec<&str> = text.trim().split([':', '-', '.', ' ']).collect();
        let format_error = || format!("`{text}` is not a MAC address such as 02:00:00:00:01:01");
        let digit_counts = match groups.len() {
            6 | 8 => 1..=2,
            3 => 4..=4,
            2 => 6..=6,
            1 => 12..=12,
            _ => return Err(format_error()),
        };
        let mut bits = 0;
        for group in groups {
            if !digit_counts.contains(&group.len()) || !group.bytes().all(|b| b.is_ascii_hexdigit())
            {
                return Err(format_error());
            }
            let value = u64::from_str_radix(group, 16).map_err(|_| format_error())?;
            bits = bits << (4 * digit_counts.end()) | value;
        }
        Ok(Self(bits))
    }
}

/// An IP address of either family. IPv4 is held in its IPv6-mapped form.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Addr {
    high: u64,
    low: u64,
}

impl Addr {
    /// The address of a frame without an IP header.
    pub const NONE: Self = Self { high: 0, low: 0 };

    /// Creates an IPv4 address from its integer value.
    pub const fn v4(bits: u32) -> Self {
        Self {
            high: 0,
            low: 0xffff_0000_0000 | bits as u64,
        }
    }

    /// Creates an IPv6 address. An IPv4-mapped one becomes [`Self::NONE`], so that it cannot
    /// impersonate the IPv4 host.
    #[inline]
    pub fn v6(bytes: [u8; 16]) -> Self {
        let bits = u128::from_be_bytes(bytes);
        let addr = Self {
            high: (bits >> 64) as u64,
            low: bits as u64,
        };
        if addr.is_v4() { Self::NONE } else { addr }
    }

    /// The integer value of the IPv6 or IPv4-mapped address.
    pub fn bits(self) -> u128 {
        u128::from(self.high) << 64 | u128::from(self.low)
    }

    /// Whether the family is IPv4.
    pub fn is_v4(self) -> bool {
        self.high == 0 && self.low >> 32 == 0xffff
    }

    /// Whether this is `0.0.0.0` or `::`.
    pub fn is_unspecified(self) -> bool {
        self == Self::NONE || self == Self::v4(0)
    }

    /// Multicast, or the limited broadcast address.
    pub fn is_group(self) -> bool {
        let v4 = self.low as u32;
        if self.is_v4() {
            v4 >> 28 == 0xe || v4 == u32::MAX
        } else {
            self.high >> 56 == 0xff
        }
    }

    /// Whether this is the address of one host.
    pub fn is_host(self) -> bool {
        !self.is_unspecified() && !self.is_group()
    }

    /// Whether this is in `169.254.0.0/16` or `fe80::/10`.
    pub fn is_link_local(self) -> bool {
        if self.is_v4() {
            self.low as u32 >> 16 == 0xa9fe
        } else {
            self.high >> 54 == 0x3fa
        }
    }

    /// Whether this is in a private, shared or unique local range.
    pub fn is_private(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
            IpAddr::V6(ip) => ip.is_unique_local(),
        }
    }

    /// The address folded to 64 bits, as input to a hash.
    pub fn fold_to_u64(self) -> u64 {
        self.high
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            ^ self.low
    }

    /// Converts to the standard library's type.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.bits()).to_canonical()
    }
}

impl From<IpAddr> for Addr {
    fn from(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            IpAddr::V4(v4) => v4.into(),
            IpAddr::V6(v6) => Self::v6(v6.octets()),
        }
    }
}

impl From<Ipv4Addr> for Addr {
    fn from(ip: Ipv4Addr) -> Self {
        Self::v4(ip.into())
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A range of addresses. A bare address is a range of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Subnet {
    first: Addr,
    last: Addr,
    net: IpNet,
}

impl Subnet {
    /// Whether the family is IPv4.
    pub fn is_v4(&self) -> bool {
        self.first.is_v4()
    }

    /// Whether `addr` is in the range and of the same family.
    #[inline]
    pub fn contains(&self, addr: Addr) -> bool {
        (self.first..=self.last).contains(&addr) && addr.is_v4() == self.first.is_v4()
    }
}

impl From<Subnet> for IpNet {
    fn from(subnet: Subnet) -> Self {
        subnet.net
    }
}

impl From<IpNet> for Subnet {
    fn from(net: IpNet) -> Self {
        Self {
            first: net.network().into(),
            last: net.broadcast().into(),
            net,
        }
    }
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        (text
            .parse::<IpNet>()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from)))
        .map(Self::from)
        .map_err(|_| format!("`{text}` is not an address or a range such as 10.0.0.0/24"))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.net.fmt(f)
    }
}

/// The identifier of a device: its MAC where the link has one, and otherwise its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Identity {
    /// A device on a link with MAC addresses.
    Mac(Mac),
    /// A device behind a router, in a tunnel, or on a link without MAC addresses.
    Address(Addr),
    /// A mobile subscriber whose sessions are visible in PFCP.
    Imsi(Imsi),
}

impl Identity {
    /// The identity of a packet's sender: `mac` if the link has addresses, and otherwise `addr`.
    pub fn from_source(mac: Mac, addr: Addr) -> Self {
        if mac.is_unicast() {
            Self::Mac(mac)
        } else {
            Self::Address(addr)
        }
    }
}

impl FromStr for Identity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if Imsi::has_prefix(text) {
            return text.parse().map(Self::Imsi);
        }
        // Eight groups of two digits are valid IPv6 too, but are far more likely an 802.15.4 address.
        let is_extended_mac = text.len() == 23 && text.split(':').all(|group| group.len() == 2);
        match text.trim().trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) if !is_extended_mac => Ok(Self::Address(ip.into())),
            _ => (text.parse().map(Self::Mac))
                .map_err(|_| format!("`{text}` is neither a MAC nor an IP address")),
        }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => mac.fmt(f),
            Self::Address(addr) => addr.fmt(f),
            Self::Imsi(imsi) => write!(f, "imsi:{imsi}"),
        }
    }
}

/// Implements the `String` conversions through which serde uses `Display` and `FromStr`.
macro_rules! stored_as_text {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    )*};
}
pub(crate) use stored_as_text;

stored_as_text!(Subnet, Identity);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identity_parses_common_mac_formats() {
        for text in [
            "0a:bb:cc:0d:ee:ff",
            "0A-BB-CC-0D-EE-FF",
            "a:bb:cc:d:ee:ff",
            "0abb.cc0d.eeff",
            "0abbcc-0deeff",
            " 0ABBCC0DEEFF ",
            "0a bb cc 0d ee ff",
        ] {
            assert_eq!(
                text.parse::<Identity>().unwrap().to_string(),
                "0a:bb:cc:0d:ee:ff",
                "{text}"
            );
        }
        for text in [
            "",
            "aa:bb:cc",
            "aa:bb:cc:dd:ee:fg",
            "+a:bb:cc:dd:ee:ff",
            "10.0.0.256",
        ] {
            assert!(text.parse::<Identity>().is_err(), "{text}");
        }
    }

    #[test]
    fn subnet_contains_only_its_own_family() {
        let all_v6: Subnet = "::/0".parse().unwrap();
        let lan: Subnet = "10.0.0.7/24".parse().unwrap();
        assert!(lan.contains(Addr::v4(0x0a00_00ff)) && !lan.contains(Addr::v4(0x0a00_0100)));
        assert!(!all_v6.contains(Addr::v4(0x0a00_0001)));
        assert!(all_v6.contains(Addr::v6(Ipv6Addr::LOCALHOST.octets())));
    }
}
