//! A stream's sensor, quantity, unit and role.
//!
//! A stream keeps its state in the unit that its device sends, so that each number in a finding is
//! one from the packets. Values are converted to the base unit only for comparison with peers.

use xxhash_rust::xxh3::xxh3_64;

use super::drift::DriftDetector;
use super::stream::{Origin, Stream};
use crate::protocol::DeclaredUnit;
use crate::protocol::quantity::{Conversion, Description, Quantity, StreamRole, Unit};

/// An undeclared unit is inferred again when the stream is this many tolerances from its peers.
const MIN_MISMATCH_TOLERANCES: f32 = 15.0;
/// The inferred unit must bring it within this many tolerances of them.
const MAX_MATCH_TOLERANCES: f32 = 5.0;
/// A step that is within this many tolerances of a unit conversion may be one.
const MAX_CONVERSION_ERROR_TOLERANCES: f32 = 1.5;

/// How a stream's unit is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum UnitSource {
    /// From its values.
    #[default]
    Inferred,
    /// From its name, which overrides a unit that it inherits from its map.
    Name,
    Message,
    /// From a message that replaced an earlier unit. Some firmware changes only its display then.
    ChangedMessage,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StreamIdentity {
    /// The unit in the latest message. `None` until the stream has been identified.
    pub latest_declared: Option<DeclaredUnit>,
    /// The first dimension that a message declared. Another dimension is another stream.
    pub dimension_tag: u16,
    pub sensor: u32,
    pub quantity: Quantity,
    pub role: StreamRole,
    /// Whether its messages name a sensor, which its device then only relays.
    pub is_relayed: bool,
    /// Whether it may have the readings of several sensors.
    pub may_be_merged: bool,
    pub unit: Unit,
    unit_source: UnitSource,
}

pub(super) fn hash_peer_name(name: &str) -> u32 {
    xxh3_64(name.as_bytes()) as u32
}

impl Stream {
    /// Sets the identity of a new or restored stream.
    pub(super) fn set_identity(
        &mut self,
        description: &Description,
        declared: DeclaredUnit,
        is_relayed: bool,
    ) {
        let is_unconstrained = matches!(
            description.role,
            StreamRole::Unconstrained | StreamRole::Link | StreamRole::Metadata
        );
        if self.is_unconstrained && !is_unconstrained {
            // An unconstrained stream has learned no baseline.
            *self = Self::new(self.key, self.origin);
        }
        self.is_unconstrained = is_unconstrained;
        let peer_hash = hash_peer_name(&description.peer_name);
        let is_same_quantity = std::mem::replace(&mut self.peer_hash, peer_hash) == peer_hash;
        self.identity = StreamIdentity {
            latest_declared: Some(declared),
            dimension_tag: declared.dimension_tag,
            sensor: description.sensor,
            quantity: description.quantity,
            role: description.role,
            is_relayed,
            ..StreamIdentity::default()
        };
        if description.unit != Unit::UNKNOWN {
            self.identity.unit = description.unit;
            self.identity.unit_source = UnitSource::Name;
        }
        if self.is_applicable(declared) {
            self.identity.unit = declared.unit;
            self.identity.unit_source = UnitSource::Message;
        }
        if self.count > 0 {
            self.assume_unit(self.latest());
        }
        self.update_tolerance();
        if !is_same_quantity || self.get_conversion() != Unit::UNKNOWN.get_conversion() {
            self.drift = DriftDetector::default();
        }
    }

    fn is_applicable(&self, declared: DeclaredUnit) -> bool {
        let is_overridden =
            declared.dimension_tag == 0 && self.identity.unit_source == UnitSource::Name;
        !is_overridden && self.identity.quantity.accepts_unit(declared.unit)
    }

    /// Handles a message whose unit differs from that of the previous message.
    pub(super) fn update_unit(&mut self, declared: DeclaredUnit) {
        self.identity.latest_declared = Some(declared);
        if self.identity.dimension_tag == 0 {
            self.identity.dimension_tag = declared.dimension_tag;
        }
        if !self.is_applicable(declared) {
            return;
        }
        let previous_unit = std::mem::replace(&mut self.identity.unit, declared.unit);
        if self.identity.unit_source == UnitSource::Inferred {
            self.identity.unit_source = UnitSource::Message;
        } else if previous_unit != declared.unit {
            self.identity.unit_source = UnitSource::ChangedMessage;
            self.convert_state(Conversion::between(previous_unit, declared.unit));
        }
        self.update_tolerance();
    }

    /// Infers an undeclared unit from one `value`.
    pub(super) fn assume_unit(&mut self, value: f32) {
        if self.identity.unit_source == UnitSource::Inferred {
            self.identity.unit = self.identity.quantity.assume_unit(value);
            self.update_tolerance();
        }
    }

    /// Infers an undeclared unit again if the stream is far from `peer_level`, in the base unit.
    #[inline]
    pub(super) fn match_unit_to_peers(&mut self, peer_level: f32) {
        let conversion = self.get_conversion();
        let tolerance = self.baseline.tolerance * conversion.scale;
        let is_mismatch = (conversion.apply(self.latest()) - peer_level).abs()
            > MIN_MISMATCH_TOLERANCES * tolerance;
        if is_mismatch
            && tolerance > 0.0
            && self.identity.unit_source == UnitSource::Inferred
            && self.anomaly.is_none()
            && let Some(unit) = self.find_unit(self.latest(), peer_level, MAX_MATCH_TOLERANCES)
        {
            self.identity.unit = unit;
            self.update_tolerance();
            self.drift = DriftDetector::default();
        }
    }

    /// Whether a step may be a change of unit that no message has declared reliably.
    pub(super) fn may_be_unit_change(&self, from: f32, to: f32) -> bool {
        matches!(
            self.identity.unit_source,
            UnitSource::Inferred | UnitSource::ChangedMessage
        ) && self
            .find_unit(
                to,
                self.get_conversion().apply(from),
                MAX_CONVERSION_ERROR_TOLERANCES,
            )
            .is_some()
    }

    /// Returns a unit in which `value` is within `tolerances` of `base_level`.
    fn find_unit(&self, value: f32, base_level: f32, tolerances: f32) -> Option<Unit> {
        let quantity = self.identity.quantity;
        quantity.iter_plausible_units(value).find(|unit| {
            (unit.get_conversion().apply(value) - base_level).abs()
                < tolerances * quantity.get_tolerance()
        })
    }

    fn update_tolerance(&mut self) {
        let tolerance = self.identity.quantity.get_tolerance() / self.get_conversion().scale;
        self.baseline.set_tolerance(tolerance);
    }

    /// Returns the conversion of its values to the base unit.
    #[inline]
    pub(super) fn get_conversion(&self) -> Conversion {
        self.identity.unit.get_conversion()
    }

    /// Whether its device answers for its values.
    pub(super) fn is_attributable(&self, is_strict: bool, trusts_subscription: bool) -> bool {
        match self.origin {
            Origin::Report => true,
            Origin::Register => is_strict,
            Origin::Subscription => trusts_subscription,
        }
    }
}
