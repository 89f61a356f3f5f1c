//! Sparkplug B. A birth message defines each metric's name, type and unit. A data message may give
//! only the alias or only the name.

use std::collections::BTreeMap;

use prost::Message as _;
use xxhash_rust::xxh3::xxh3_64;

use super::{Fields, is_metadata_key};

const NAMESPACE: &[u8] = b"spBv1.0/";
/// The name of a metric whose birth message was not captured is this prefix and its alias.
pub const UNNAMED_METRIC_PREFIX: &str = "alias ";
const MAX_DEFINITIONS: usize = 4096;
const MAX_NAME_BYTES: usize = 128;
const MAX_UNIT_BYTES: usize = 24;
/// The estimated memory of one definition.
const DEFINITION_BYTES: usize = 128;
const UNIT_PROPERTY: &str = "engUnit";

const INT8: u32 = 1;
const INT16: u32 = 2;
const INT32: u32 = 3;
const INT64: u32 = 4;
const DATE_TIME: u32 = 13;

/// The fields of Sparkplug's `Payload` that are read.
#[derive(prost::Message)]
pub(crate) struct Payload {
    #[prost(message, repeated, tag = "2")]
    pub metrics: Vec<Metric>,
}

#[derive(prost::Message)]
pub(crate) struct Metric {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(uint64, optional, tag = "2")]
    pub alias: Option<u64>,
    #[prost(uint32, optional, tag = "4")]
    pub datatype: Option<u32>,
    /// Sent late from a store, possibly between current values.
    #[prost(bool, tag = "5")]
    pub is_historical: bool,
    #[prost(bool, tag = "7")]
    pub is_null: bool,
    #[prost(message, optional, tag = "9")]
    pub properties: Option<PropertySet>,
    #[prost(uint32, optional, tag = "10")]
    pub int_value: Option<u32>,
    #[prost(uint64, optional, tag = "11")]
    pub long_value: Option<u64>,
    #[prost(float, optional, tag = "12")]
    pub float_value: Option<f32>,
    #[prost(double, optional, tag = "13")]
    pub double_value: Option<f64>,
}

#[derive(prost::Message)]
pub(crate) struct PropertySet {
    #[prost(string, repeated, tag = "1")]
    pub keys: Vec<String>,
    #[prost(message, repeated, tag = "2")]
    pub values: Vec<PropertyValue>,
}

#[derive(prost::Message)]
pub(crate) struct PropertyValue {
    #[prost(uint32, optional, tag = "1")]
    pub datatype: Option<u32>,
    #[prost(string, optional, tag = "8")]
    pub string_value: Option<String>,
}

/// Whether `topic` is in the Sparkplug B namespace.
#[inline]
pub fn is_sparkplug(topic: &[u8]) -> bool {
    topic.starts_with(NAMESPACE)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MetricKey {
    Alias(u64),
    NameHash(u64),
}

#[derive(Clone)]
struct Definition {
    name: Box<str>,
    datatype: Option<u32>,
    unit: Box<str>,
}

/// The metric definitions of one device, by a hash of the channel and by metric.
#[derive(Default)]
pub struct SparkplugAliases(BTreeMap<(u64, MetricKey), Definition>);

impl SparkplugAliases {
    /// Fills `fields`, and sets `channel` to the topic without its message type.
    pub fn decode(
        &mut self,
        topic: &[u8],
        bytes: &[u8],
        channel: &mut Vec<u8>,
        fields: &mut Fields,
    ) -> Option<()> {
        fields.clear();
        let mut levels = topic[NAMESPACE.len()..].splitn(3, |&byte| byte == b'/');
        let group = levels.next()?;
        let is_birth = match levels.next()? {
            b"NBIRTH" | b"DBIRTH" => true,
            b"NDATA" | b"DDATA" => false,
            _ => return None,
        };
        *channel = [NAMESPACE, group, b"/", levels.next()?].concat();
        let source = xxh3_64(channel);
        for metric in Payload::decode(bytes).ok()?.metrics {
            self.define_metric(source, &metric, is_birth);
            let definition = metric
                .iter_keys()
                .find_map(|key| self.0.get(&(source, key)));
            let Some(value) = metric.get_value(metric.datatype.or_else(|| definition?.datatype))
            else {
                continue;
            };
            let unit = metric
                .get_unit()
                .or_else(|| Some(&definition?.unit))
                .unwrap_or_default();
            match metric.name.as_deref().or_else(|| Some(&definition?.name)) {
                Some(name) if is_metadata_key(name.as_bytes()) => {}
                Some(name) => fields.push_with_unit(name.as_bytes(), value, unit.as_bytes()),
                None => fields.push(
                    format!("{UNNAMED_METRIC_PREFIX}{}", metric.alias.unwrap_or(0)).as_bytes(),
                    value,
                ),
            }
        }
        Some(())
    }

    /// A birth message replaces a definition. A data message only supplies a missing alias.
    fn define_metric(&mut self, source: u64, metric: &Metric, is_birth: bool) {
        let Some(name) = metric
            .name
            .as_deref()
            .filter(|name| name.len() <= MAX_NAME_BYTES)
        else {
            return;
        };
        for key in metric.iter_keys() {
            let is_defined = self.0.contains_key(&(source, key));
            let is_needed = is_birth || !is_defined && matches!(key, MetricKey::Alias(_));
            if is_needed && (is_defined || self.0.len() < MAX_DEFINITIONS) {
                let unit = metric.get_unit().unwrap_or_default().into();
                self.0.insert(
                    (source, key),
                    Definition {
                        name: name.into(),
                        datatype: metric.datatype,
                        unit,
                    },
                );
            }
        }
    }

    /// Returns the estimated memory of the definitions.
    pub fn count_buffered_bytes(&self) -> usize {
        self.0.len() * DEFINITION_BYTES
    }
}

impl Metric {
    fn iter_keys(&self) -> impl Iterator<Item = MetricKey> {
        let name_hash = self
            .name
            .as_ref()
            .map(|name| MetricKey::NameHash(xxh3_64(name.as_bytes())));
        self.alias
            .map(MetricKey::Alias)
            .into_iter()
            .chain(name_hash)
    }

    fn get_unit(&self) -> Option<&str> {
        let properties = self.properties.as_ref()?;
        let index = properties
            .keys
            .iter()
            .position(|key| key.eq_ignore_ascii_case(UNIT_PROPERTY))?;
        properties
            .values
            .get(index)?
            .string_value
            .as_deref()
            .filter(|unit| unit.len() <= MAX_UNIT_BYTES)
    }

    /// Signed integers are sent in unsigned fields, as two's complement. An integer of unknown type
    /// is read as signed, since a small negative value is far more common than a huge one.
    fn get_value(&self, datatype: Option<u32>) -> Option<f64> {
        if self.is_historical || self.is_null {
            return None;
        }
        let Some(bits) = self.int_value.map(u64::from).or(self.long_value) else {
            return self.float_value.map(f64::from).or(self.double_value);
        };
        let default_type = if self.int_value.is_some() {
            INT32
        } else {
            INT64
        };
        match datatype.unwrap_or(default_type) {
            INT8 => Some((bits as i8).into()),
            INT16 => Some((bits as i16).into()),
            INT32 => Some((bits as i32).into()),
            INT64 => Some(bits as i64 as f64),
            DATE_TIME => None,
            _ => Some(bits as f64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::quantity::Unit;

    fn decode_metric(aliases: &mut SparkplugAliases, message_type: &str, metric: Metric) -> Fields {
        let mut fields = Fields::default();
        let bytes = Payload {
            metrics: vec![metric],
        }
        .encode_to_vec();
        aliases.decode(
            format!("spBv1.0/g/{message_type}/n").as_bytes(),
            &bytes,
            &mut Vec::new(),
            &mut fields,
        );
        fields
    }

    #[test]
    fn birth_defines_type_and_unit_by_name_and_by_alias() {
        let mut aliases = SparkplugAliases::default();
        let unit = PropertyValue {
            datatype: None,
            string_value: Some("°F".into()),
        };
        let birth = Metric {
            name: Some("t".into()),
            alias: Some(7),
            datatype: Some(INT16),
            properties: Some(PropertySet {
                keys: vec![UNIT_PROPERTY.into()],
                values: vec![unit],
            }),
            ..Metric::default()
        };
        decode_metric(&mut aliases, "NBIRTH", birth);
        for (name, alias) in [(Some("t".into()), None), (None, Some(7))] {
            let data = Metric {
                name,
                alias,
                int_value: Some(0xffff),
                ..Metric::default()
            };
            let fields = decode_metric(&mut aliases, "NDATA", data);
            assert_eq!(Vec::from_iter(fields.iter()), [(&b"t"[..], -1.0)]);
            assert_eq!(fields.as_slice()[0].unit.unit, Unit::parse(b"F"));
        }
    }

    #[test]
    fn integer_without_birth_is_signed() {
        let data = Metric {
            alias: Some(3),
            int_value: Some(u32::MAX),
            ..Metric::default()
        };
        let fields = decode_metric(&mut SparkplugAliases::default(), "NDATA", data);
        assert_eq!(Vec::from_iter(fields.iter()), [(&b"alias 3"[..], -1.0)]);
    }
}
