//! One visitor for JSON and CBOR. A number is named by its path.
//!
//! A map with a name and a value, as in SenML, is a record: one number under that name.

use std::fmt::{self, NumBuffer};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::record::{Key, MapState, PackState};
use super::{Fields, cbor_tags, text};

const MAX_NESTING: u8 = 16;
const MAX_KEY_BYTES: usize = 96;

#[inline]
pub(super) fn decode_json(text: &[u8], fields: &mut Fields) -> Option<()> {
    // Firmware prints NaN for a failed probe, and its other readings still count.
    let mut parser = jiter::serde::JiterDeserializer::new(text).with_allow_inf_nan();
    traverse_message(&mut parser, fields).ok()?;
    parser.finish().ok()
}

pub(super) fn decode_cbor(bytes: &[u8], fields: &mut Fields) -> Option<()> {
    decode_untagged_cbor(bytes, fields).or_else(|| {
        fields.clear();
        decode_untagged_cbor(&cbor_tags::remove_tags(bytes)?, fields)
    })
}

fn decode_untagged_cbor(bytes: &[u8], fields: &mut Fields) -> Option<()> {
    let mut parser = minicbor_serde::Deserializer::new(bytes);
    traverse_message(&mut parser, fields).ok()?;
    (parser.decoder().position() == bytes.len()).then_some(())
}

#[inline]
fn traverse_message<'de, D: Deserializer<'de>>(
    parser: D,
    fields: &mut Fields,
) -> Result<(), D::Error> {
    let mut traversal = Traversal {
        fields,
        depth: 0,
        pack: PackState::default(),
    };
    let root = Node {
        traversal: &mut traversal,
        map: &mut MapState::default(),
        key: Key::Element,
        key_start: 0,
    };
    root.deserialize(parser)?;
    traversal.pack.finish(traversal.fields);
    Ok(())
}

/// The state of one message.
struct Traversal<'f> {
    fields: &'f mut Fields,
    depth: u8,
    pack: PackState,
}

impl Traversal<'_> {
    /// Returns the length of the container's own path.
    #[inline]
    fn enter_container<E: de::Error>(&mut self) -> Result<usize, E> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(E::custom("nesting exceeds MAX_NESTING"));
        }
        Ok(self.fields.path.len())
    }

    /// Sets the path to its first `parent_length` bytes and `name`. Returns the offset of `name`.
    #[inline]
    fn set_path(&mut self, parent_length: usize, name: &[u8]) -> usize {
        let path = &mut self.fields.path;
        path.truncate(parent_length);
        if parent_length > 0 {
            path.push(b'.');
        }
        let name_start = path.len();
        path.extend_from_slice(&name[..name.len().min(MAX_KEY_BYTES)]);
        name_start
    }
}

/// The visitor of one value.
struct Node<'a, 'f> {
    traversal: &'a mut Traversal<'f>,
    /// The innermost map around the value.
    map: &'a mut MapState,
    key: Key,
    /// The offset of the value's key in the path.
    key_start: usize,
}

impl Node<'_, '_> {
    fn push_identifier(self, text: &[u8], number: Option<f64>) {
        let fields = &mut *self.traversal.fields;
        let path = std::mem::take(&mut fields.path);
        fields.push_identifier(
            &path[self.key_start..],
            text,
            number,
            self.key == Key::AmbiguousIdentifier,
        );
        fields.path = path;
    }

    #[inline]
    fn handle_number(self, value: f64, unit: &[u8]) {
        let fields = &mut *self.traversal.fields;
        match self.key {
            Key::Value => {
                self.map.value = Some(value);
                if !unit.is_empty() {
                    unit.clone_into(&mut self.map.unit);
                }
            }
            Key::BaseValue => self.traversal.pack.base_value = value,
            Key::Subject if self.traversal.depth == 1 => {
                fields.subject.extend_from_slice(
                    (value as i64).format_into(&mut NumBuffer::new()).as_bytes(),
                );
            }
            Key::Subject | Key::Identifier | Key::AmbiguousIdentifier if value.is_finite() => {
                self.push_identifier(b"", Some(value));
            }
            Key::Metadata | Key::TextValue => {}
            _ => fields.push_at_path(value, unit),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_, '_> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Node<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    #[inline]
    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.handle_number(value, b"");
        Ok(())
    }

    #[inline]
    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    #[inline]
    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.visit_f64(value as f64)
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        let bytes = &text.as_bytes()[..text.len().min(MAX_KEY_BYTES)];
        match self.key {
            Key::Subject if self.traversal.depth == 1 => {
                self.traversal.fields.subject.extend_from_slice(bytes)
            }
            Key::Name | Key::Subject => bytes.clone_into(&mut self.map.name),
            Key::BaseName => {
                bytes.clone_into(&mut self.traversal.pack.base_name);
                self.map.is_senml = true;
            }
            Key::BaseUnit => bytes.clone_into(&mut self.traversal.pack.base_unit),
            Key::Unit if text::parse_number(text).is_none() => bytes.clone_into(&mut self.map.unit),
            Key::Quantity => bytes.clone_into(&mut self.map.quantity),
            Key::TextValue => {
                bytes.clone_into(&mut self.map.text_value);
                self.map.is_senml = true;
            }
            Key::Identifier | Key::AmbiguousIdentifier => self.push_identifier(bytes, None),
            Key::TextIdentifier if !text.contains('.') || text::parse_number(text).is_none() => {
                self.push_identifier(bytes, None);
            }
            Key::BaseValue | Key::Metadata => {}
            Key::Element | Key::Plain | Key::Value | Key::Unit | Key::TextIdentifier => {
                if let Some((value, unit)) = text::parse_number(text) {
                    self.handle_number(value, unit.as_bytes());
                }
            }
        }
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        self.map.is_senml |= self.key == Key::TextValue;
        Ok(())
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<(), E> {
        self.map.is_senml |= self.key == Key::TextValue;
        if matches!(self.key, Key::Identifier | Key::AmbiguousIdentifier) {
            let hex: String = bytes
                .iter()
                .take(MAX_KEY_BYTES)
                .map(|byte| format!("{byte:02x}"))
                .collect();
            self.push_identifier(hex.as_bytes(), None);
        }
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let Self { traversal, map, .. } = self;
        let parent_length = traversal.enter_container()?;
        for index in 0_u32.. {
            let key_start = traversal.set_path(
                parent_length,
                index.format_into(&mut NumBuffer::new()).as_bytes(),
            );
            if items
                .next_element_seed(Node {
                    traversal,
                    map,
                    key: Key::Element,
                    key_start,
                })?
                .is_none()
            {
                break;
            }
        }
        traversal.depth -= 1;
        Ok(())
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let Self {
            traversal,
            key: parent_key,
            ..
        } = self;
        let parent_length = traversal.enter_container()?;
        let start = traversal.fields.get_mark();
        let mut map = MapState::default();
        while let Some((key, key_start)) = entries.next_key_seed(KeyVisitor {
            traversal,
            parent_length,
        })? {
            entries.next_value_seed(Node {
                traversal,
                map: &mut map,
                key,
                key_start,
            })?;
        }
        traversal.set_path(parent_length, b"value");
        let is_array_element = parent_key == Key::Element && traversal.depth > 1;
        map.finish(
            &mut traversal.pack,
            traversal.fields,
            start.field_count,
            is_array_element,
        );
        traversal.fields.path.truncate(parent_length);
        traversal.depth -= 1;
        if traversal.depth > 0 {
            traversal.fields.close_scope(start, is_array_element);
        }
        Ok(())
    }
}

/// The visitor of one key. It sets the path, and yields the key's meaning and its offset there.
struct KeyVisitor<'a, 'f> {
    traversal: &'a mut Traversal<'f>,
    parent_length: usize,
}

impl<'de> DeserializeSeed<'de> for KeyVisitor<'_, '_> {
    type Value = (Key, usize);

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl Visitor<'_> for KeyVisitor<'_, '_> {
    type Value = (Key, usize);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    #[inline]
    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        let key_start = self.traversal.set_path(self.parent_length, name.as_bytes());
        Ok((Key::classify(name, self.traversal.depth), key_start))
    }

    /// The labels of SenML in CBOR are small integers (RFC 8428, section 6).
    fn visit_i64<E: de::Error>(self, label: i64) -> Result<Self::Value, E> {
        let mut digits = NumBuffer::new();
        let is_in_pack = self.traversal.depth == 2;
        if is_in_pack && label == 1 {
            return Ok((Key::Unit, self.traversal.set_path(self.parent_length, b"1")));
        }
        self.visit_str(match label {
            -5 if is_in_pack => "bv",
            -4 if is_in_pack => "bu",
            -3 if is_in_pack => "bt",
            -2 if is_in_pack => "bn",
            -1 if is_in_pack => "bver",
            0 if is_in_pack => "n",

            2 if is_in_pack => "v",
            3 if is_in_pack => "vs",
            6 if is_in_pack => "t",
            7 if is_in_pack => "ut",
            _ => label.format_into(&mut digits),
        })
    }

    fn visit_u64<E: de::Error>(self, label: u64) -> Result<Self::Value, E> {
        self.visit_i64(label as i64)
    }
}
