//! The numbers of one message, with their names, units and sensor identifiers.

use std::ops::Range;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Protocol;
use super::quantity::Unit;
use crate::types::text::sanitize_text;
use crate::types::time::Time;

/// Further numbers in one message are ignored.
pub const MAX_FIELDS: usize = 2048;
const MAX_IDENTIFIERS: usize = 2048;
const MAX_NAME_BYTES: usize = 128;
const MAX_IDENTIFIER_BYTES: usize = 48;

/// A message that has at least one number.
pub struct Message<'a> {
    /// The capture time.
    pub time: Time,
    /// The protocol that carried it.
    pub protocol: Protocol,
    /// The topic, the path or the Modbus unit.
    pub channel: &'a [u8],
    /// The MQTT client, where one device runs several.
    pub client: &'a [u8],
    /// Its numbers.
    pub fields: &'a Fields,
}

/// The unit that a message gives for a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeclaredUnit {
    /// The unit, if the vocabulary has it.
    pub unit: Unit,
    /// A hash of the dimension, or of the text of an unknown unit. It is zero if the number has no
    /// unit, or only inherits one from its map, which may be meant for another quantity.
    pub dimension_tag: u16,
}

/// One number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    /// Always finite.
    pub value: f64,
    /// A hash of its name. Saved stream keys depend on it.
    pub name_hash: u32,
    /// Its unit.
    pub unit: DeclaredUnit,
    /// The innermost map around it that has identifiers.
    pub scope: ScopeId,
    name: Span,
    unit_text: Span,
}

/// A map that has identifiers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScopeId(u16);

impl ScopeId {
    /// The whole message.
    pub const ROOT: Self = Self(0);
    /// The scope of an identifier whose map has not ended yet.
    const OPEN: Self = Self(u16::MAX);

    /// Returns a small number that is unique within the message.
    pub fn get_index(self) -> usize {
        self.0.into()
    }
}

/// Hashes of the identifiers of one scope. A hash is zero if there is no such identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScopeHashes {
    /// The path of the map.
    pub path: u64,
    /// The identifiers that always name a sensor.
    pub names: u64,
    /// The identifiers that may be message counters.
    pub ambiguous: u64,
}

/// A key and a value that may distinguish the sensors that report on one channel.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Identifier {
    /// The key, `=`, and the value unless that is a number.
    text: Span,
    number: Option<f64>,
    is_ambiguous: bool,
    scope: ScopeId,
}

/// A range of `Fields::text`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Span {
    start: u32,
    length: u8,
}

/// The counts of fields and identifiers at the start of a map.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub field_count: usize,
    identifier_count: usize,
}

/// Named numbers. The buffers are reused for each message.
#[derive(Debug, Default)]
pub struct Fields {
    text: Vec<u8>,
    fields: Vec<Field>,
    identifiers: Vec<Identifier>,
    /// The path hash and the identifiers of each scope but the root.
    scopes: Vec<(u64, Range<usize>)>,
    /// The sensor that a top-level key such as `sensor_id` names.
    pub subject: Vec<u8>,
    /// The decoder's current path.
    pub(super) path: Vec<u8>,
}

impl Fields {
    /// Removes all contents.
    pub fn clear(&mut self) {
        self.text.clear();
        self.fields.clear();
        self.identifiers.clear();
        self.scopes.clear();
        self.subject.clear();
        self.path.clear();
    }

    /// Returns the number of fields.
    pub fn len(&self) -> usize {
        self.fields.len()
    }

    /// Whether there is no field.
    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// Iterates over the names and values.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], f64)> {
        self.fields
            .iter()
            .map(|field| (self.get_name(field), field.value))
    }

    /// Returns the fields in message order.
    #[inline]
    pub fn as_slice(&self) -> &[Field] {
        &self.fields
    }

    /// Returns the path of `field` within the message.
    pub fn get_name(&self, field: &Field) -> &[u8] {
        self.get_text(field.name)
    }

    /// Returns the unit of `field` as the message spells it.
    pub fn get_unit_text(&self, field: &Field) -> &[u8] {
        self.get_text(field.unit_text)
    }

    /// Whether any map of the message has an identifier.
    #[inline]
    pub fn has_identifiers(&self) -> bool {
        !self.identifiers.is_empty()
    }

    /// Hashes the identifiers of `scope`, independently of their order.
    pub fn hash_scope(&self, scope: ScopeId) -> ScopeHashes {
        let (path, identifiers) = self.get_scope(scope);
        let mut hashes = ScopeHashes {
            path,
            ..ScopeHashes::default()
        };
        for identifier in identifiers {
            let hash = xxh3_64_with_seed(
                self.get_text(identifier.text),
                identifier.number.map_or(0, f64::to_bits),
            );
            let sum = if identifier.is_ambiguous {
                &mut hashes.ambiguous
            } else {
                &mut hashes.names
            };
            *sum = sum.wrapping_add(hash);
        }
        hashes
    }

    /// Formats each identifier of `scope` as `key=value`.
    pub fn format_identifiers(
        &self,
        scope: ScopeId,
        includes_ambiguous: bool,
    ) -> impl Iterator<Item = String> {
        let identifiers = self
            .get_scope(scope)
            .1
            .filter(move |identifier| includes_ambiguous || !identifier.is_ambiguous);
        identifiers.map(|identifier| {
            let text = sanitize_text(self.get_text(identifier.text));
            match identifier.number {
                Some(number) if number.abs() < 1e20 && number.fract() == 0.0 => {
                    format!("{text}{number}")
                }
                Some(number) => format!("{text}{number:?}"),
                None => text,
            }
        })
    }

    fn get_scope(&self, scope: ScopeId) -> (u64, impl Iterator<Item = &Identifier>) {
        let (path, range) = match usize::from(scope.0).checked_sub(1) {
            Some(index) => self.scopes[index].clone(),
            None => (0, 0..self.identifiers.len()),
        };
        let is_member = move |identifier: &&Identifier| {
            identifier.scope == scope || identifier.scope == ScopeId::OPEN && scope == ScopeId::ROOT
        };
        (path, self.identifiers[range].iter().filter(is_member))
    }

    fn get_text(&self, span: Span) -> &[u8] {
        &self.text[span.start as usize..][..span.length.into()]
    }

    #[inline]
    fn store_text(&mut self, text: &[u8], max_bytes: usize) -> Span {
        let text = &text[..text.len().min(max_bytes)];
        let span = Span {
            start: self.text.len() as u32,
            length: text.len() as u8,
        };
        self.text.extend_from_slice(text);
        span
    }

    /// Adds a number with no unit, unless it is NaN or infinite.
    #[inline]
    pub(super) fn push(&mut self, name: &[u8], value: f64) {
        self.push_with_unit(name, value, b"");
    }

    /// Adds a number, unless it is NaN or infinite. `unit` may be empty.
    #[inline]
    pub(super) fn push_with_unit(&mut self, name: &[u8], value: f64, unit: &[u8]) {
        if !value.is_finite() || self.fields.len() >= MAX_FIELDS {
            return;
        }
        let name = self.store_text(name, MAX_NAME_BYTES);
        let mut field = Field {
            value: normalize_zero(value),
            name_hash: (xxh3_64(self.get_text(name)) >> 32) as u32,
            unit: DeclaredUnit::default(),
            scope: ScopeId::ROOT,
            name,
            unit_text: Span::default(),
        };
        if !unit.is_empty() {
            let known_unit = Unit::parse(unit);
            let dimension = if known_unit == Unit::UNKNOWN {
                unit
            } else {
                known_unit.get_dimension().as_bytes()
            };
            field.unit = DeclaredUnit {
                unit: known_unit,
                dimension_tag: xxh3_64(dimension) as u16 | 1,
            };
            field.unit_text = self.store_text(unit, MAX_IDENTIFIER_BYTES);
        }
        self.fields.push(field);
    }

    /// Adds a number whose name is the current path.
    #[inline]
    pub(super) fn push_at_path(&mut self, value: f64, unit: &[u8]) {
        let path = std::mem::take(&mut self.path);
        self.push_with_unit(&path, value, unit);
        self.path = path;
    }

    /// Adds an identifier to the open map. Its value is `number`, or else `text`.
    pub(super) fn push_identifier(
        &mut self,
        key: &[u8],
        text: &[u8],
        number: Option<f64>,
        is_ambiguous: bool,
    ) {
        if self.identifiers.len() >= MAX_IDENTIFIERS {
            return;
        }
        let mut span = self.store_text(key, MAX_IDENTIFIER_BYTES);
        span.length += self.store_text(b"=", 1).length;
        span.length += self.store_text(text, MAX_IDENTIFIER_BYTES).length;
        self.identifiers.push(Identifier {
            text: span,
            number: number.map(normalize_zero),
            is_ambiguous,
            scope: ScopeId::OPEN,
        });
    }

    #[inline]
    pub(super) fn get_mark(&self) -> Mark {
        Mark {
            field_count: self.fields.len(),
            identifier_count: self.identifiers.len(),
        }
    }

    /// Ends the nested map that began at `start`, whose path is the current one. Its identifiers
    /// apply to its numbers. If it has no numbers they pass to its parent, unless that is an array.
    #[inline]
    pub(super) fn close_scope(&mut self, start: Mark, is_array_element: bool) {
        let range = start.identifier_count..self.identifiers.len();
        if !self.identifiers[range.clone()]
            .iter()
            .any(|identifier| identifier.scope == ScopeId::OPEN)
        {
            return;
        }
        if start.field_count == self.fields.len() {
            if is_array_element {
                self.identifiers.truncate(range.start);
            }
            return;
        }
        self.scopes.push((xxh3_64(&self.path), range.clone()));
        let scope = ScopeId(self.scopes.len() as u16);
        for identifier in &mut self.identifiers[range] {
            if identifier.scope == ScopeId::OPEN {
                identifier.scope = scope;
            }
        }
        for field in &mut self.fields[start.field_count..] {
            if field.scope == ScopeId::ROOT {
                field.scope = scope;
            }
        }
    }

    /// Gives `unit` to each field from index `first` on that has none and whose name has `prefix`.
    pub(super) fn inherit_unit(&mut self, first: usize, prefix: &[u8], unit: Unit) {
        for index in first..self.fields.len() {
            let field = &self.fields[index];
            if field.unit == DeclaredUnit::default() && self.get_name(field).starts_with(prefix) {
                self.fields[index].unit.unit = unit;
            }
        }
    }

    /// Removes each field from index `first` on whose name matches `is_discarded`.
    pub(super) fn discard_from(&mut self, first: usize, is_discarded: impl Fn(&[u8]) -> bool) {
        let mut kept_count = first;
        for index in first..self.fields.len() {
            if !is_discarded(self.get_name(&self.fields[index])) {
                self.fields.swap(kept_count, index);
                kept_count += 1;
            }
        }
        self.fields.truncate(kept_count);
    }

    /// Iterates over the field values, followed by the number of each identifier.
    pub(super) fn iter_numbers(&self) -> impl Iterator<Item = Option<f64>> {
        let values = self.fields.iter().map(|field| Some(field.value));
        values.chain(self.identifiers.iter().map(|identifier| identifier.number))
    }

    /// Replaces the number at `index` of [`Self::iter_numbers`] with the finite `value`.
    #[inline]
    pub(super) fn set_number(&mut self, index: usize, value: f64) {
        match self.fields.get_mut(index) {
            Some(field) => field.value = normalize_zero(value),
            None => {
                self.identifiers[index - self.fields.len()].number = Some(normalize_zero(value))
            }
        }
    }

    /// Returns the size of the stored names, units and identifiers.
    pub(super) fn count_text_bytes(&self) -> usize {
        self.text.len()
    }
}

/// Compares the decoded contents, and not the decoder's working state.
impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.subject == other.subject
            && self.text == other.text
            && self.fields == other.fields
            && self.identifiers == other.identifiers
            && self.scopes == other.scopes
    }
}

/// Maps `-0` to `0`. Parsers differ on its sign, and the replay check compares bits.
#[inline]
fn normalize_zero(value: f64) -> f64 {
    value + 0.0
}
