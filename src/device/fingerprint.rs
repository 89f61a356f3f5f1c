//! A device's fingerprint: a bounded set of hashed features that it shows in its traffic.
//!
//! Every feature is the device's own claim, so a fingerprint never grants a role or a protection.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};
use strum::VariantArray;
use thin_vec::ThinVec;
use xxhash_rust::xxh3::xxh3_64;

use crate::protocol::AttributeKind;

const HASH_BITS: u32 = 27;

/// The source of a [`Feature`]. State files store the position, so new variants go at the end.
#[derive(Debug, enumset::EnumSetType, strum::Display, VariantArray)]
pub enum FeatureKind {
    /// The first three bytes of a globally administered MAC.
    Oui,
    /// DHCP option 12, without a serial number.
    #[strum(serialize = "DHCP host name")]
    HostName,
    /// DHCP option 60.
    #[strum(serialize = "DHCP vendor class")]
    VendorClass,
    /// DHCP option 55.
    #[strum(serialize = "DHCP parameter list")]
    ParameterList,
    /// The order of DHCP options.
    #[strum(serialize = "DHCP option order")]
    OptionList,
    /// A model in an mDNS record.
    #[strum(serialize = "mDNS model")]
    Model,
    /// A manufacturer in an mDNS record.
    Manufacturer,
    /// A service that it advertises by mDNS or SSDP.
    Service,
    /// A service that it searches for by mDNS or SSDP.
    Search,
    /// A `Server` or `User-Agent` header.
    Software,
    /// A TLS ClientHello.
    TlsClient,
    /// A name that it resolves or connects to.
    Name,
    /// The registrable domain of such a name.
    Domain,
    /// A port that it connects to.
    ClientPort,
    /// A port on which it answers.
    ServerPort,
}

impl FeatureKind {
    /// The weight in [`compute_similarity`]. It is higher for kinds that fewer products share.
    fn get_weight(self) -> u32 {
        match self {
            Self::Model => 8,
            Self::HostName => 5,
            Self::VendorClass | Self::ParameterList | Self::Software => 3,
            Self::Oui | Self::OptionList | Self::Manufacturer | Self::Service => 2,
            Self::TlsClient | Self::Name | Self::Domain => 2,
            Self::Search | Self::ClientPort | Self::ServerPort => 1,
        }
    }

    /// The number of features of this kind that one fingerprint holds.
    fn get_quota(self) -> usize {
        match self {
            Self::Name | Self::Service | Self::ClientPort => 12,
            Self::Domain | Self::ServerPort => 8,
            _ => 4,
        }
    }
}

impl From<AttributeKind> for FeatureKind {
    fn from(kind: AttributeKind) -> Self {
        match kind {
            AttributeKind::DhcpHostName => Self::HostName,
            AttributeKind::DhcpVendorClass => Self::VendorClass,
            AttributeKind::DhcpParameterList => Self::ParameterList,
            AttributeKind::DhcpOptionList => Self::OptionList,
            AttributeKind::MdnsModel => Self::Model,
            AttributeKind::MdnsManufacturer => Self::Manufacturer,
            AttributeKind::MdnsService | AttributeKind::SsdpType => Self::Service,
            AttributeKind::MdnsQuery | AttributeKind::SsdpSearch => Self::Search,
            AttributeKind::SsdpServer
            | AttributeKind::HttpUserAgent
            | AttributeKind::HttpServer => Self::Software,
            AttributeKind::TlsClient => Self::TlsClient,
        }
    }
}

/// A kind in the high bits, and the hash of a value in the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Feature(u32);

impl Feature {
    /// Hashes `value`.
    #[inline]
    pub fn new(kind: FeatureKind, value: &[u8]) -> Self {
        Self((kind as u32) << HASH_BITS | xxh3_64(value) as u32 >> (u32::BITS - HASH_BITS))
    }

    /// Returns its kind. That of a newer version's feature is read as the weakest kind.
    pub fn get_kind(self) -> FeatureKind {
        let kind = FeatureKind::VARIANTS.get((self.0 >> HASH_BITS) as usize);
        kind.copied().unwrap_or(FeatureKind::Search)
    }
}

/// A sorted set of features.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(ThinVec<Feature>);

impl Fingerprint {
    /// Whether it holds `feature`.
    #[inline]
    pub fn contains(&self, feature: Feature) -> bool {
        self.0.binary_search(&feature).is_ok()
    }

    /// Adds `feature`. Returns false if it is present, or the quota of its kind is used up.
    pub fn insert(&mut self, feature: Feature) -> bool {
        let Err(index) = self.0.binary_search(&feature) else {
            return false;
        };
        let kind = feature.get_kind();
        if self.count_features(kind) >= kind.get_quota() {
            return false;
        }
        self.0.insert(index, feature);
        true
    }

    /// Counts the features of `kind`.
    pub fn count_features(&self, kind: FeatureKind) -> usize {
        let find_start = |kind: u32| {
            self.0
                .partition_point(|feature| feature.0 >> HASH_BITS < kind)
        };
        find_start(kind as u32 + 1) - find_start(kind as u32)
    }
}

/// Returns the weighted Jaccard index of two fingerprints, from 0 to 1. It is 0 if they share only
/// a vendor, or announce different models.
pub fn compute_similarity(left: &Fingerprint, right: &Fingerprint) -> f32 {
    let mut left_index = 0;
    let mut right_index = 0;
    let mut shared_weight = 0;
    let mut shared_kinds = enumset::EnumSet::empty();
    while let Some(feature) = left.0.get(left_index)
        && let Some(other) = right.0.get(right_index)
    {
        let ordering = feature.cmp(other);
        if ordering == Ordering::Equal {
            shared_weight += feature.get_kind().get_weight();
            shared_kinds |= feature.get_kind();
        }
        left_index += usize::from(ordering.is_le());
        right_index += usize::from(ordering.is_ge());
    }
    let has_model = |fingerprint: &Fingerprint| fingerprint.count_features(FeatureKind::Model) > 0;
    let models_differ =
        !shared_kinds.contains(FeatureKind::Model) && has_model(left) && has_model(right);
    if models_differ || (shared_kinds - FeatureKind::Oui).is_empty() {
        return 0.0;
    }
    let features = left.0.iter().chain(&right.0);
    let total_weight: u32 = features
        .map(|feature| feature.get_kind().get_weight())
        .sum();
    shared_weight as f32 / (total_weight - shared_weight) as f32
}

#[cfg(test)]
pub(super) mod tests {
    use super::FeatureKind::*;
    use super::*;

    pub fn build_fingerprint(features: &[(FeatureKind, &str)]) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        for (kind, value) in features {
            fingerprint.insert(Feature::new(*kind, value.as_bytes()));
        }
        fingerprint
    }

    #[test]
    fn similarity_is_weighted_by_kind() {
        let left = build_fingerprint(&[(HostName, "plug"), (ClientPort, "53")]);
        let right = build_fingerprint(&[(HostName, "plug"), (Domain, "example.com")]);
        assert_eq!(compute_similarity(&left, &right), 5.0 / 8.0);
        assert_eq!(compute_similarity(&left, &left), 1.0);
    }

    #[test]
    fn different_models_or_vendor_alone_do_not_match() {
        let siren = build_fingerprint(&[(HostName, "home"), (Model, "S220")]);
        let sensor = build_fingerprint(&[(HostName, "home"), (Model, "S160")]);
        assert_eq!(compute_similarity(&siren, &sensor), 0.0);
        let vendor = build_fingerprint(&[(Oui, "abc")]);
        assert_eq!(compute_similarity(&vendor, &vendor), 0.0);
    }

    #[test]
    fn port_scan_fills_only_its_own_quota() {
        let mut fingerprint = Fingerprint::default();
        for port in 0..1000_u16 {
            fingerprint.insert(Feature::new(ClientPort, &port.to_be_bytes()));
        }
        assert_eq!(fingerprint.0.len(), ClientPort.get_quota());
        assert!(fingerprint.insert(Feature::new(Model, b"S220")));
    }
}
