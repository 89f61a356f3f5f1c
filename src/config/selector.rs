//! Device selectors in the config.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::types::address::{Identity, Mac, Subnet, stored_as_text};
use crate::types::imsi::Imsi;

/// One entry of `protect`, or of the `devices` of a group or an exemption.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Selector {
    /// One MAC address.
    Mac(Mac),
    /// One mobile subscriber.
    Imsi(Imsi),
    /// One IP address, or a range.
    Subnet(Subnet),
    /// A VLAN id.
    Vlan(u16),
    /// The name of a port or a bridge.
    Interface(String),
    /// A name from `[names]`. Self-assigned device names never match.
    Name(String),
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match text.split_once(':') {
            Some((kind, id)) if kind.eq_ignore_ascii_case("vlan") => (id.trim().parse().ok())
                .filter(|id| (1..4095).contains(id))
                .map(Self::Vlan)
                .ok_or_else(|| format!("`{text}`: a VLAN is a number from 1 to 4094")),
            Some((kind, name)) if kind.eq_ignore_ascii_case("interface") => {
                Ok(Self::Interface(name.trim().into()))
            }
            _ => match text.parse() {
                Ok(Identity::Mac(mac)) => Ok(Self::Mac(mac)),
                Ok(Identity::Imsi(imsi)) => Ok(Self::Imsi(imsi)),
                Err(error) if Imsi::has_prefix(text) => Err(error),
                Err(_) if !text.contains('/') => Ok(Self::Name(text.into())),
                _ => text.parse().map(Self::Subnet),
            },
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mac(mac) => mac.fmt(f),
            Self::Imsi(imsi) => Identity::Imsi(*imsi).fmt(f),
            Self::Subnet(subnet) => subnet.fmt(f),
            Self::Vlan(id) => write!(f, "vlan:{id}"),
            Self::Interface(name) => write!(f, "interface:{name}"),
            Self::Name(name) => name.fmt(f),
        }
    }
}

stored_as_text!(Selector);
