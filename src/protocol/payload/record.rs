//! The keys of a JSON or CBOR map that describe its numbers, and SenML records (RFC 8428).

use super::{Fields, is_metadata_key};
use crate::protocol::quantity::{KeyKind, Unit};

/// The LwM2M resource that holds the unit of the other resources of its object instance.
const LWM2M_UNITS_RESOURCE: &[u8] = b"5701";
const MAX_LWM2M_UNITS: usize = 32;

/// What a key says about its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Key {
    Plain,
    /// An element of an array, or the root.
    Element,
    /// A timestamp or a sequence number.
    Metadata,
    Name,
    BaseName,
    Value,
    BaseValue,
    /// SenML's string, Boolean and data values, which may look like numbers.
    TextValue,
    Unit,
    BaseUnit,
    Quantity,
    /// At the top level, it names the sensor of the whole message.
    Subject,
    Identifier,
    TextIdentifier,
    AmbiguousIdentifier,
}

impl Key {
    /// Classifies the key `name` of a map at `depth`, which is 1 for the top level.
    #[inline]
    pub fn classify(name: &str, depth: u8) -> Self {
        match name {
            "n" | "name" => Self::Name,
            "bn" => Self::BaseName,
            "v" | "value" => Self::Value,
            "bv" => Self::BaseValue,
            "bu" => Self::BaseUnit,
            "vs" | "vd" | "vb" | "sv" if depth > 1 => Self::TextValue,
            // Saved stream keys depend on exactly this list. Other spellings go in the vocabulary.
            "sensor" | "sensor_id" | "sensorId" | "device" | "device_id" | "deviceId"
            | "dev_eui" | "node" => Self::Subject,
            "Name" | "NAME" => Self::TextIdentifier,
            _ => match KeyKind::find(name.as_bytes()) {
                Some(KeyKind::Identifier) => Self::Identifier,
                Some(KeyKind::TextIdentifier) => Self::TextIdentifier,
                Some(KeyKind::AmbiguousIdentifier) => Self::AmbiguousIdentifier,
                Some(KeyKind::Quantity) => Self::Quantity,
                Some(KeyKind::Unit) => Self::Unit,
                None if is_metadata_key(name.as_bytes()) => Self::Metadata,
                None => Self::Plain,
            },
        }
    }
}

/// SenML's base fields, which apply to all later records of a message.
#[derive(Default)]
pub(super) struct PackState {
    pub base_name: Vec<u8>,
    pub base_unit: Vec<u8>,
    pub base_value: f64,
    /// The path and the unit of each LwM2M object instance that has declared one.
    lwm2m_units: Vec<(Vec<u8>, Unit)>,
}

impl PackState {
    /// Applies the LwM2M units, which may follow the values that they describe.
    #[inline]
    pub fn finish(&self, fields: &mut Fields) {
        for (prefix, unit) in &self.lwm2m_units {
            fields.inherit_unit(0, prefix, *unit);
        }
    }

    fn resolve_name(&self, name: &[u8]) -> Vec<u8> {
        let joins_numbers = self.base_name.last().is_some_and(u8::is_ascii_digit)
            && name.first().is_some_and(u8::is_ascii_digit);
        let separator: &[u8] = if joins_numbers { b"/" } else { b"" };
        [&self.base_name, separator, name].concat()
    }
}

/// The descriptive entries of one map. The vectors are unallocated in ordinary maps.
#[derive(Default)]
pub(super) struct MapState {
    pub name: Vec<u8>,
    pub unit: Vec<u8>,
    pub quantity: Vec<u8>,
    pub text_value: Vec<u8>,
    pub value: Option<f64>,
    /// Whether it has a key that only SenML uses.
    pub is_senml: bool,
}

impl MapState {
    /// Applies the entries at the end of the map. `first` is the index of the map's first field,
    /// and the path of `fields` is the name for a value that has none.
    #[inline]
    pub fn finish(
        &self,
        pack: &mut PackState,
        fields: &mut Fields,
        first: usize,
        is_array_element: bool,
    ) {
        let is_named = !self.name.is_empty() || !pack.base_name.is_empty();
        if self.is_senml
            || self.value.is_some() && (is_named || is_array_element && !self.unit.is_empty())
        {
            fields.discard_from(first, |name| {
                matches!(get_last_key(name), b"t" | b"bt" | b"ut" | b"bver")
            });
        } else if is_array_element {
            fields.discard_from(first, |name| match get_last_key(name) {
                b"bver" => true,
                b"bt" => self.value.is_some() || !pack.base_unit.is_empty(),
                _ => false,
            });
        }
        if !self.unit.is_empty() {
            fields.inherit_unit(first, b"", Unit::parse(&self.unit));
        }
        // A name identifies the sensor, unless it only labels the map's value.
        let is_record =
            self.is_senml || self.value.is_some() && (is_array_element || fields.len() == first);
        if !self.name.is_empty() && !is_record {
            fields.push_identifier(b"name", &self.name, None, false);
        }
        match self.value {
            Some(value) => self.push_value(value, is_named, pack, fields),
            None if self.is_senml => {
                if let Some(prefix) = pack
                    .resolve_name(&self.name)
                    .strip_suffix(LWM2M_UNITS_RESOURCE)
                    && pack.lwm2m_units.len() < MAX_LWM2M_UNITS
                {
                    pack.lwm2m_units
                        .push((prefix.into(), Unit::parse(&self.text_value)));
                }
            }

            None => {}
        }
    }

    fn push_value(&self, value: f64, is_named: bool, pack: &PackState, fields: &mut Fields) {
        let unit = if self.unit.is_empty() {
            &pack.base_unit
        } else {
            &self.unit
        };
        if is_named {
            fields.push_with_unit(
                &pack.resolve_name(&self.name),
                pack.base_value + value,
                unit,
            );
        } else {
            fields.push_at_path(value, unit);
        }
        if !self.quantity.is_empty() {
            fields.push_identifier(b"type", &self.quantity, None, false);
        }
    }
}

fn get_last_key(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'.').next().unwrap_or(path)
}
