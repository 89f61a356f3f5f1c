//! Loads `vocabulary.toml`, and gives typed access to its quantities, units and keys.

use crate::types::wildcard::Wildcard;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use ahash::HashMap;
use serde::Deserialize;

/// No key or unit in the table is longer.
const MAX_TERM_BYTES: usize = 24;

pub(super) static VOCABULARY: LazyLock<Vocabulary> = LazyLock::new(|| {
    let table = toml::from_str(include_str!("vocabulary.toml"));
    Vocabulary::new(table.expect("vocabulary.toml must match the Table type"))
});

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
struct Table {
    generic: Vec<String>,
    qualifiers: Vec<String>,
    unconstrained: Vec<String>,
    link: Vec<String>,
    metadata_topics: Vec<String>,
    error_values: Vec<f32>,
    keys: BTreeMap<KeyKind, Vec<String>>,
    lwm2m: Lwm2mTable,
    quantity: Vec<QuantityEntry>,
    unit: Vec<UnitEntry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(super) struct Lwm2mTable {
    pub value_resources: Vec<u32>,
    pub objects: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields, default)]
struct QuantityEntry {
    name: String,
    dimension: String,
    words: Vec<String>,
    words_with_unit: BTreeMap<String, String>,
    tolerance: f32,
    range: Option<[f32; 2]>,
    error_values: Vec<f32>,
    derived: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct UnitEntry {
    dimension: String,
    spellings: Vec<String>,
    scale: Option<f32>,
    offset: f32,
    implies: Option<String>,
    assumed: Option<[f32; 2]>,
    plausible: Option<[f32; 2]>,
}

/// What a map's key says about the numbers beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyKind {
    /// Its text or number identifies a sensor.
    Identifier,
    /// Its text identifies a sensor.
    TextIdentifier,
    /// It identifies either a sensor or a message.
    AmbiguousIdentifier,
    /// It names the quantity of the map's value.
    Quantity,
    /// It names a unit.
    Unit,
}

/// The meaning of one word of a name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Meaning {
    Generic,
    Qualifier,
    Unconstrained,
    Link,
    Quantity(Quantity, Unit),
}

/// The table and its indexes. Entry 0 of `quantities` and of `units` stands for "unknown".
pub(super) struct Vocabulary {
    pub words: HashMap<String, Meaning>,
    pub metadata_topics: Vec<Wildcard>,
    pub lwm2m: Lwm2mTable,
    error_values: Vec<f32>,
    keys: HashMap<Vec<u8>, KeyKind>,
    quantities: Vec<QuantityEntry>,
    units: Vec<UnitEntry>,
    unit_spellings: HashMap<Vec<u8>, Unit>,
}

impl Vocabulary {
    fn new(mut table: Table) -> Self {
        table.quantity.insert(0, QuantityEntry::default());
        table.unit.insert(0, UnitEntry::default());
        let mut unit_spellings = HashMap::default();
        for (index, unit) in (0..).zip(&table.unit) {
            for spelling in &unit.spellings {
                unit_spellings.insert(spelling.clone().into_bytes(), Unit(index));
            }
        }
        let mut words = HashMap::default();
        for (list, meaning) in [
            (table.generic, Meaning::Generic),
            (table.qualifiers, Meaning::Qualifier),
            (table.unconstrained, Meaning::Unconstrained),
            (table.link, Meaning::Link),
        ] {
            words.extend(list.into_iter().map(|word| (word, meaning)));
        }
        for (index, quantity) in (0..).zip(&table.quantity) {
            for word in &quantity.words {
                words.insert(
                    word.clone(),
                    Meaning::Quantity(Quantity(index), Unit::UNKNOWN),
                );
            }
            for (word, unit) in &quantity.words_with_unit {
                let unit = unit_spellings[unit.as_bytes()];
                words.insert(word.clone(), Meaning::Quantity(Quantity(index), unit));
            }
        }
        let mut keys = HashMap::default();
        for (kind, list) in table.keys {
            keys.extend(list.into_iter().map(|key| (key.into_bytes(), kind)));
        }
        Self {
            words,
            metadata_topics: table
                .metadata_topics
                .iter()
                .map(|topic| Wildcard::new(topic))
                .collect(),
            lwm2m: table.lwm2m,
            error_values: table.error_values,
            keys,
            quantities: table.quantity,
            units: table.unit,
            unit_spellings,
        }
    }

    /// Iterates over the words that name a quantity and no unit, in table order.
    pub fn iter_quantity_words(&self) -> impl Iterator<Item = &str> {
        self.quantities
            .iter()
            .flat_map(|quantity| &quantity.words)
            .map(String::as_str)
    }
}

/// Writes `term` to `buffer` in lower case, without separators.
#[inline]
fn normalize_term<'a>(term: &[u8], buffer: &'a mut [u8; MAX_TERM_BYTES]) -> Option<&'a [u8]> {
    let mut length = 0;
    for byte in term
        .iter()
        .filter(|byte| !matches!(byte, b'_' | b'-' | b' '))
    {
        *buffer.get_mut(length)? = byte.to_ascii_lowercase();
        length += 1;
    }
    Some(&buffer[..length])
}

impl KeyKind {
    /// Looks `key` up, in any case and with any separators.
    #[inline]
    pub fn find(key: &[u8]) -> Option<Self> {
        VOCABULARY
            .keys
            .get(normalize_term(key, &mut [0; MAX_TERM_BYTES])?)
            .copied()
    }
}

/// A unit of the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unit(u8);

impl Unit {
    /// Converts every value to itself.
    pub const UNKNOWN: Self = Self(0);

    /// Looks up a spelling such as `°F`, `degC`, `Cel` or `%RH`.
    pub fn parse(text: &[u8]) -> Self {
        let mut buffer = [0; MAX_TERM_BYTES];
        let mut term = normalize_term(text, &mut buffer).unwrap_or_default();
        for affix in ["°", "º", "*", "degrees", "degree", "deg"].map(str::as_bytes) {
            term = term
                .strip_prefix(affix)
                .or(term.strip_suffix(affix))
                .unwrap_or(term);
        }
        VOCABULARY
            .unit_spellings
            .get(term)
            .copied()
            .unwrap_or_default()
    }

    #[inline]
    fn get_entry(self) -> &'static UnitEntry {
        &VOCABULARY.units[usize::from(self.0)]
    }

    /// Returns the name of its dimension, which is empty for [`Self::UNKNOWN`].
    pub fn get_dimension(self) -> &'static str {
        &self.get_entry().dimension
    }

    /// Returns the conversion to the first unit of its dimension.
    #[inline]
    pub fn get_conversion(self) -> Conversion {
        if self == Self::UNKNOWN {
            return Conversion {
                scale: 1.0,
                offset: 0.0,
            };
        }
        let entry = self.get_entry();
        Conversion {
            scale: entry.scale.unwrap_or(1.0),
            offset: entry.offset,
        }
    }

    /// Returns the quantity that this unit implies, or [`Quantity::UNKNOWN`].
    pub fn get_implied_quantity(self) -> Quantity {
        let name = self.get_entry().implies.as_ref();
        let index = VOCABULARY
            .quantities
            .iter()
            .position(|quantity| Some(&quantity.name) == name);
        Quantity(index.unwrap_or(0) as u8)
    }
}

/// An affine map between two units.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conversion {
    /// The factor for values and for differences.
    pub scale: f32,
    /// Added to values after scaling.
    pub offset: f32,
}

impl Conversion {
    /// Returns the conversion of values in `source` to values in `target`.
    pub fn between(source: Unit, target: Unit) -> Self {
        let source = source.get_conversion();
        let target = target.get_conversion();
        Self {
            scale: source.scale / target.scale,
            offset: target.revert(source.offset),
        }
    }

    /// Converts `value`.
    #[inline]
    pub fn apply(self, value: f32) -> f32 {
        value * self.scale + self.offset
    }

    /// Converts `value` in the opposite direction.
    #[inline]
    pub fn revert(self, value: f32) -> f32 {
        (value - self.offset) / self.scale
    }
}

/// A quantity of the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quantity(u8);

impl Quantity {
    /// Has no dimension, tolerance or range.
    pub const UNKNOWN: Self = Self(0);

    fn get_entry(self) -> &'static QuantityEntry {
        &VOCABULARY.quantities[usize::from(self.0)]
    }

    /// Returns its name, such as `temperature`.
    pub fn get_name(self) -> &'static str {
        &self.get_entry().name
    }

    /// Returns how far two healthy sensors may differ, in the base unit, or zero if unknown.
    pub fn get_tolerance(self) -> f32 {
        self.get_entry().tolerance
    }

    /// Whether firmware computes it from other quantities.
    pub fn is_derived(self) -> bool {
        self.get_entry().derived
    }

    /// Whether it can be expressed in `unit`.
    pub fn accepts_unit(self, unit: Unit) -> bool {
        unit != Unit::UNKNOWN && unit.get_dimension() == self.get_entry().dimension
    }

    /// Whether `base_value` is physically possible.
    pub fn is_possible(self, base_value: f32) -> bool {
        self.get_entry()
            .range
            .is_none_or(|range| is_in_range(Some(range), base_value))
    }

    /// Whether failed sensor chips for this quantity return `base_value`.
    pub fn is_chip_error(self, base_value: f32) -> bool {
        contains_value(&self.get_entry().error_values, base_value)
    }

    fn iter_units(self) -> impl Iterator<Item = Unit> {
        (0..VOCABULARY.units.len() as u8)
            .map(Unit)
            .filter(move |unit| self.accepts_unit(*unit))
    }

    /// Returns the unit to assume for a stream that declares none and reads `value`.
    pub fn assume_unit(self, value: f32) -> Unit {
        self.iter_units()
            .find(|unit| is_in_range(unit.get_entry().assumed, value))
            .unwrap_or_default()
    }

    /// Iterates over the units in which `value` is an ordinary reading.
    pub fn iter_plausible_units(self, value: f32) -> impl Iterator<Item = Unit> {
        self.iter_units()
            .filter(move |unit| is_in_range(unit.get_entry().plausible, value))
    }
}

/// Whether firmware uses `raw_value` to mean "no reading", for any quantity.
pub fn is_error_value(raw_value: f32) -> bool {
    contains_value(&VOCABULARY.error_values, raw_value)
}

fn is_in_range(range: Option<[f32; 2]>, value: f32) -> bool {
    range.is_some_and(|[low, high]| (low..=high).contains(&value))
}

/// A fractional entry also matches when firmware has rounded it to one decimal.
fn contains_value(entries: &[f32], value: f32) -> bool {
    entries.iter().any(|entry| {
        let distance = (entry - value).abs();
        distance <= 0.06 && (distance <= 0.002 || (entry * 10.0).fract() != 0.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unit_spellings_convert_to_base_unit() {
        for (spelling, value, expected) in [
            ("°F", 212.0, 100.0),
            ("degF", -40.0, -40.0),
            ("Degrees Fahrenheit", 32.0, 0.0),
            ("K", 293.15, 20.0),
            ("Cel", 21.5, 21.5),
            ("/", 0.45, 45.0),
            ("inHg", 29.92, 1013.21),
        ] {
            let unit = Unit::parse(spelling.as_bytes());
            assert_ne!(unit, Unit::UNKNOWN, "{spelling}");
            assert!(
                (unit.get_conversion().apply(value) - expected).abs() < 0.01,
                "{spelling}"
            );
        }
        assert_eq!(Unit::parse(b"lat"), Unit::UNKNOWN);
    }

    #[test]
    fn conversion_between_units_matches_definition() {
        let conversion = Conversion::between(Unit::parse(b"K"), Unit::parse(b"F"));
        assert!((conversion.apply(373.15) - 212.0).abs() < 0.01);
    }

    #[test]
    fn key_lookup_ignores_case_and_separators() {
        for key in ["devEUI", "DevEui", "dev-eui", "DEV_EUI"] {
            assert_eq!(KeyKind::find(key.as_bytes()), Some(KeyKind::Identifier));
        }
        assert_eq!(KeyKind::find(b"temperature"), None);
    }
}
