//! Derives a product name from what a device announces.

use serde::{Deserialize, Serialize};

use crate::protocol::AttributeKind;
use crate::types::text::sanitize_text;

const MAX_NAME_CHARS: usize = 48;
/// A hexadecimal suffix of at least this length is a serial number.
const MIN_SERIAL_DIGITS: usize = 6;
/// A decimal suffix of at most this length is a unit number.
const MAX_UNIT_DIGITS: usize = 3;
/// Vendor classes with these prefixes name a DHCP client, not a product.
const GENERIC_VENDOR_CLASSES: [&str; 6] = [
    "udhcp",
    "dhcpcd",
    "msft",
    "android-dhcp",
    "linux",
    "pxeclient",
];
/// A name with one of these is probably a time server, which says nothing about the product.
const TIME_SERVER_WORDS: [&str; 2] = ["ntp", "time"];

/// Where a `ProductName` comes from, least specific first. State files store the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum NameSource {
    /// The first domain that the device uses.
    Domain,
    /// A UPnP device type.
    UpnpType,
    /// The DHCP vendor class.
    VendorClass,
    /// A DHCP host name that looks like a factory default.
    HostName,
    /// An mDNS model record.
    Model,
}

/// A sanitized name for a kind of product.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProductName {
    /// The origin of `text`.
    pub source: NameSource,
    /// The name.
    pub text: Box<str>,
}

impl ProductName {
    fn new(source: NameSource, text: &str) -> Option<Self> {
        let text: String = sanitize_text(text.trim().as_bytes())
            .chars()
            .take(MAX_NAME_CHARS)
            .collect();
        (!text.is_empty()).then(|| Self {
            source,
            text: text.into(),
        })
    }

    /// Returns the product that an attribute names, if any.
    pub fn from_attribute(kind: AttributeKind, value: &str) -> Option<Self> {
        match kind {
            AttributeKind::MdnsModel => Self::new(NameSource::Model, value),
            AttributeKind::DhcpHostName => {
                let stem = strip_serial_number(value);
                let digit_count = stem.bytes().filter(u8::is_ascii_digit).count();
                let is_product_code = (1..MIN_SERIAL_DIGITS).contains(&digit_count)
                    && !stem.contains(|c: char| c.is_lowercase());
                if stem.len() == value.len() && !is_product_code {
                    return None;
                }
                Self::new(NameSource::HostName, stem)
            }
            AttributeKind::DhcpVendorClass => {
                let lowercase = value.to_lowercase();
                if GENERIC_VENDOR_CLASSES
                    .iter()
                    .any(|prefix| lowercase.starts_with(prefix))
                {
                    return None;
                }
                Self::new(NameSource::VendorClass, value)
            }
            AttributeKind::SsdpType => {
                let (authority, rest) = value.strip_prefix("urn:")?.split_once(":device:")?;
                let device_type = rest.split(':').next()?;
                match authority {
                    "schemas-upnp-org" if device_type.eq_ignore_ascii_case("basic") => None,
                    "schemas-upnp-org" => Self::new(NameSource::UpnpType, device_type),
                    _ => Self::new(NameSource::UpnpType, &format!("{authority} {device_type}")),
                }
            }
            _ => None,
        }
    }

    /// Names a product after the registrable `domain` of a `name` that it uses.
    pub fn from_domain(name: &str, domain: &str) -> Option<Self> {
        if TIME_SERVER_WORDS.iter().any(|word| name.contains(word)) {
            return None;
        }
        Self::new(NameSource::Domain, &format!("{domain} client"))
    }
}

/// Removes a suffix that differs between units, as in `ESP_06D902` or `sensor-12`.
pub fn strip_serial_number(host_name: &str) -> &str {
    let Some((stem, suffix)) = host_name.rsplit_once(['-', '_', ' ']) else {
        return host_name;
    };
    let is_serial =
        suffix.len() >= MIN_SERIAL_DIGITS && suffix.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_unit_number = (1..=MAX_UNIT_DIGITS).contains(&suffix.len())
        && suffix.bytes().all(|byte| byte.is_ascii_digit())
        && stem.contains(|c: char| c.is_lowercase());
    if !stem.is_empty() && (is_serial || is_unit_number) {
        stem
    } else {
        host_name
    }
}

#[cfg(test)]
mod tests {
    use super::AttributeKind::*;
    use super::*;

    #[test]
    fn from_attribute_accepts_only_product_names() {
        for (kind, value, expected) in [
            (DhcpHostName, "ESP_06D902", Some("ESP")),
            (DhcpHostName, "sensor-12", Some("sensor")),
            (DhcpHostName, "CAM-930", Some("CAM-930")),
            (DhcpHostName, "kitchen-plug", None),
            (DhcpHostName, "AB1234567", None),
            (DhcpVendorClass, "udhcp 1.22.1", None),
            (DhcpVendorClass, "Acme PLC", Some("Acme PLC")),
            (SsdpType, "urn:Acme:device:socket:1", Some("Acme socket")),
            (SsdpType, "urn:schemas-upnp-org:device:Basic:1", None),
            (MdnsModel, "a\x1bb", Some("a\u{fffd}b")),
            (MdnsModel, " ", None),
        ] {
            let name = ProductName::from_attribute(kind, value);
            assert_eq!(name.as_ref().map(|name| &*name.text), expected, "{value}");
        }
    }
}
