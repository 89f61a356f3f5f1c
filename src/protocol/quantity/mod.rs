//! What a stream's name says about it: the sensor, the quantity, the unit and the role.
//!
//! All knowledge of particular names and units is in `vocabulary.toml`.

mod vocabulary;
mod words;

use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::vocabulary::{Conversion, KeyKind, Quantity, Unit, is_error_value};
use self::vocabulary::{Meaning, VOCABULARY};
use self::words::{Word, split_words};

/// How the content check treats a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StreamRole {
    /// A physical quantity that changes continuously, such as a room's temperature.
    Measurement,
    /// Computed from measurements, such as a dew point.
    Derived,
    /// The name does not say; only the stream's behaviour can.
    #[default]
    Unknown,
    /// Changes in steps during normal use: light, power, a set-point, a counter.
    Unconstrained,
    /// A property of the radio link to one sensor behind a hub.
    Link,
    /// Part of a discovery or inventory message.
    Metadata,
}

/// The parts of a stream's name.
#[derive(Clone, Copy, Default)]
pub struct StreamName<'a> {
    /// The topic or resource path.
    pub channel: &'a str,
    /// The client name and the identifiers in the message, where they distinguish sensors.
    pub instance: &'a str,
    /// The field's path within the message.
    pub field: &'a str,
}

/// The result of [`describe_stream`].
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// A hash that is equal for the same sensor's readings in different units.
    pub sensor: u32,
    /// The name under which the stream is compared with its peers.
    pub peer_name: String,
    /// Its entry in the vocabulary.
    pub quantity: Quantity,
    /// The unit in the name, as in `temperature_F`.
    pub unit: Unit,
    /// How the content check treats it.
    pub role: StreamRole,
}

type Segment = Vec<Word>;

/// Describes the stream `name`. `declared_unit` is the unit that the message gives for this value.
pub fn describe_stream(name: StreamName<'_>, declared_unit: Unit) -> Description {
    let split_path = |path: &str| -> Vec<Segment> {
        path.split(['/', '.'])
            .map(split_words)
            .filter(|words| !words.is_empty())
            .collect()
    };
    let mut segments = split_path(name.channel);
    let field_start = segments.len();
    segments.extend(split_path(name.field));
    let instance = split_words(name.instance);
    let mut description = describe_lwm2m(&segments)
        .or_else(|| describe_named_quantity(&segments, field_start, &instance))
        .unwrap_or_else(|| describe_unnamed_quantity(&segments, field_start, declared_unit));
    let is_table_quantity = description.quantity != Quantity::UNKNOWN;
    if is_table_quantity
        && declared_unit != Unit::UNKNOWN
        && !description.quantity.accepts_unit(declared_unit)
    {
        description.peer_name += declared_unit.get_dimension();
        description.quantity = Quantity::UNKNOWN;
        description.unit = Unit::UNKNOWN;
        if description.role == StreamRole::Measurement {
            description.role = StreamRole::Unknown;
        }
    }
    if is_metadata_topic(name.channel) {
        description.role = StreamRole::Metadata;
    }
    description.sensor = if name.instance.is_empty() {
        hash_sensor(segments.iter().flatten())
    } else {
        hash_sensor(segments[..field_start].iter().flatten().chain(&instance))
    };
    description
}

/// Whether `channel` carries discovery or inventory messages.
pub fn is_metadata_topic(channel: &str) -> bool {
    VOCABULARY
        .metadata_topics
        .iter()
        .any(|topic| topic.matches(channel))
}

impl Description {
    fn new(peer_name: &str, role: StreamRole) -> Self {
        Self {
            sensor: 0,
            peer_name: peer_name.into(),
            quantity: Quantity::UNKNOWN,
            unit: Unit::UNKNOWN,
            role,
        }
    }

    fn from_quantity(quantity: Quantity, unit: Unit) -> Self {
        let role = if quantity.is_derived() {
            StreamRole::Derived
        } else if quantity.get_tolerance() > 0.0 {
            StreamRole::Measurement
        } else {
            StreamRole::Unknown
        };
        Self {
            quantity,
            unit,
            ..Self::new(quantity.get_name(), role)
        }
    }

    /// Describes a segment by its last word that is in the vocabulary. A derived quantity has
    /// priority, as in `dew_point_temperature`.
    fn from_segment(words: &[Word]) -> Option<Self> {
        let is_derived = |word: &Word| matches!(word.meaning, Some(Meaning::Quantity(quantity, _)) if quantity.is_derived());
        let is_known = |word: &Word| {
            !matches!(
                word.meaning,
                None | Some(Meaning::Generic | Meaning::Qualifier)
            )
        };
        let index = words
            .iter()
            .position(is_derived)
            .or_else(|| words.iter().rposition(is_known))?;
        Some(match words[index].meaning? {
            Meaning::Quantity(quantity, Unit::UNKNOWN) => {
                Self::from_quantity(quantity, find_unit_suffix(quantity, &words[index + 1..]))
            }
            Meaning::Quantity(quantity, unit) => Self::from_quantity(quantity, unit),
            Meaning::Link => Self::new(&words[index].stem, StreamRole::Link),
            _ => Self::new(&words[index].stem, StreamRole::Unconstrained),
        })
    }

    /// Marks it as unconstrained if one of `segments` has a qualifier such as `target` or `max`.
    fn apply_qualifier(mut self, segments: &[Segment]) -> Self {
        if let Some(word) = segments
            .iter()
            .flatten()
            .find(|word| word.meaning == Some(Meaning::Qualifier))
        {
            if word.stem != self.peer_name {
                self.peer_name = format!("{} {}", word.stem, self.peer_name);
            }
            self.role = StreamRole::Unconstrained;
        }
        self
    }
}

/// Recognises a path that ends in an LwM2M object, an instance and a resource.
fn describe_lwm2m(segments: &[Segment]) -> Option<Description> {
    let [object, instance, resource] =
        segments
            .last_chunk::<3>()?
            .each_ref()
            .map(|words| match &words[..] {
                [word] if word.stem.is_empty() => Some(word.number.as_str()),
                _ => None,
            });
    instance?;
    let resource: u32 = resource?.parse().ok()?;
    let is_value = VOCABULARY.lwm2m.value_resources.contains(&resource);
    match VOCABULARY.lwm2m.objects.get(object?) {
        Some(name) if is_value => Description::from_segment(&split_words(name))
            .or_else(|| Some(Description::new(name, StreamRole::Unconstrained))),
        Some(name) => Some(Description::new(
            &format!("{name} {resource}"),
            StreamRole::Unconstrained,
        )),
        None if is_value => Some(Description::new(
            &format!("object {}", object?),
            StreamRole::Unknown,
        )),
        None => None,
    }
}

fn find_last_descriptive(segments: &[Segment]) -> Option<usize> {
    segments
        .iter()
        .rposition(|words| words.iter().any(Word::is_descriptive))
}

/// Returns the segments whose qualifiers apply to the segment at `index`. Earlier topic levels are
/// names that users chose, such as `max` or `alarm`.
fn get_qualifier_scope(segments: &[Segment], field_start: usize, index: usize) -> &[Segment] {
    &segments[index.min(field_start).saturating_sub(1)..]
}

fn describe_named_quantity(
    segments: &[Segment],
    field_start: usize,
    instance: &[Word],
) -> Option<Description> {
    let index = find_last_descriptive(segments).unwrap_or(0);
    let description = segments
        .get(index)
        .and_then(|words| Description::from_segment(words))
        .or_else(|| {
            // The quantity may come before the location, as in `temperature/kitchen`.
            let parent = &segments[index.checked_sub(1)?];
            let is_same_path = index != field_start;
            let description = Description::from_segment(parent)?;
            (is_same_path && parent.len() == 1 && description.role == StreamRole::Measurement)
                .then_some(description)
        })
        .or_else(|| {
            // The message may name the quantity of a generic field, as in `type=temperature value`.
            let description = Description::from_segment(instance)?;
            (index < field_start && description.quantity != Quantity::UNKNOWN)
                .then_some(description)
        })?;
    Some(description.apply_qualifier(get_qualifier_scope(segments, field_start, index)))
}

fn describe_unnamed_quantity(
    segments: &[Segment],
    field_start: usize,
    declared_unit: Unit,
) -> Description {
    let index = find_last_descriptive(segments).unwrap_or(0);
    let mut words = segments.iter().flatten();
    let is_electric_current = words
        .clone()
        .next_back()
        .is_some_and(|word| word.stem == "current");
    let name = words
        .rfind(|word| word.is_descriptive())
        .map_or("value", |word| &word.stem);
    let description = match declared_unit.get_implied_quantity() {
        Quantity::UNKNOWN if is_electric_current => {
            Description::new(name, StreamRole::Unconstrained)
        }
        Quantity::UNKNOWN => Description::new(name, StreamRole::Unknown),
        quantity => Description::from_quantity(quantity, Unit::UNKNOWN),
    };
    description.apply_qualifier(get_qualifier_scope(segments, field_start, index))
}

/// Returns the unit in the words after a quantity. Camel case splits some units, such as `hPa`.
fn find_unit_suffix(quantity: Quantity, words: &[Word]) -> Unit {
    let pairs = words
        .array_windows()
        .map(|[first, second]| [&*first.stem, &*second.stem].concat());
    let singles = words.iter().map(|word| word.stem.clone());
    pairs
        .chain(singles)
        .map(|text| Unit::parse(text.as_bytes()))
        .find(|unit| quantity.accepts_unit(*unit))
        .unwrap_or_default()
}

/// Hashes the words that distinguish sensors: all numbers, and all stems but those of quantities,
/// units and generic words.
fn hash_sensor<'a>(words: impl Iterator<Item = &'a Word>) -> u32 {
    let mut hash = 0;
    for word in words {
        let is_unit = Unit::parse(word.stem.as_bytes()) != Unit::UNKNOWN;
        let is_shared = is_unit
            || matches!(
                word.meaning,
                Some(Meaning::Generic | Meaning::Link | Meaning::Quantity(..))
            );
        let stem = if is_shared { "" } else { &word.stem };
        for part in [stem, &word.number] {
            if !part.is_empty() {
                hash = xxh3_64_with_seed(part.as_bytes(), hash);
            }
        }
    }
    hash as u32
}

/// Whether a step in temperature (°C) explains a step in relative humidity, each given as the
/// values before and after. Sunlight or a heater changes both at a constant dew point.
pub fn has_constant_dew_point(temperature: (f32, f32), humidity: (f32, f32)) -> bool {
    /// The slope of the logarithm of saturation pressure near room temperature, per °C.
    const SLOPE: f32 = 0.06;
    const MAX_RELATIVE_ERROR: f32 = 0.45;
    let expected = SLOPE * (temperature.0 - temperature.1);
    ((humidity.1 / humidity.0).ln() / expected - 1.0).abs() < MAX_RELATIVE_ERROR
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `label` is a channel, a space and a field.
    fn describe_label(label: &str) -> Description {
        let (channel, field) = label.split_once(' ').unwrap_or((label, ""));
        describe_stream(
            StreamName {
                channel,
                instance: "",
                field,
            },
            Unit::UNKNOWN,
        )
    }

    #[test]
    fn temperature_is_recognised_with_its_unit() {
        for (label, unit) in [
            ("plant/7/climate temperature", ""),
            ("plant/5601/climate temperature", ""),
            ("tele/max/SENSOR DS18B20.Temperature", ""),
            ("tele/x/SENSOR MAX31865.Temperature", ""),
            ("spBv1.0/plant/n1 Cold room/Temperature", ""),
            ("room4/temp value", ""),
            ("sensors/temperature/kitchen", ""),
            ("node/sensor/temperature_living_room/state", ""),
            ("a ROOMTEMP", ""),
            ("/3303/0/5700", ""),
            ("/dp /3303/1/5700", ""),
            ("a tempC", "C"),
            ("line1/temp_c", "C"),
            ("shelly/status/temperature:0 tF", "F"),
            ("shellies/x/ext_temperature_f/0", "F"),
            ("rtl_433/pi/events temperature_1_F", "F"),
            ("a temperatureFahrenheit", "F"),
            ("a TEMP_K", "K"),
        ] {
            let description = describe_label(label);
            assert_eq!(description.peer_name, "temperature", "{label}");
            assert_eq!(description.role, StreamRole::Measurement, "{label}");
            assert_eq!(description.unit, Unit::parse(unit.as_bytes()), "{label}");
        }
    }

    #[test]
    fn role_follows_name() {
        use StreamRole::*;
        for (label, expected) in [
            ("hvac targetTemperature", Unconstrained),
            ("hvac/setpoint/temperature", Unconstrained),
            ("hvac temp_sp", Unconstrained),
            ("hvac settemp", Unconstrained),
            ("zigbee2mqtt/valve/set temperature", Unconstrained),
            (
                "zigbee2mqtt/valve local_temperature_calibration",
                Unconstrained,
            ),
            ("zigbee2mqtt/plug device_temperature", Unconstrained),
            ("room light_level", Unconstrained),
            ("m1 current", Unconstrained),
            ("pi cpu_temp", Unconstrained),
            ("lw /3303/0/5601", Unconstrained),
            ("/3308/0/5900", Unconstrained),
            ("tele/x/SENSOR BME280.DewPoint", Derived),
            ("a dew_point_temperature", Derived),
            ("a HumidityRatio", Derived),
            ("zigbee2mqtt/door linkquality", Link),
            (
                "tasmota/discovery/0200/sensors sn.BME280.Temperature",
                Metadata,
            ),
            ("homeassistant/sensor/x/config min", Metadata),
            ("tele/temp/STATE Sleep", Unknown),
            ("node7 t", Unknown),
        ] {
            assert_eq!(describe_label(label).role, expected, "{label}");
        }
    }

    #[test]
    fn unknown_quantities_share_peer_name_across_devices() {
        assert_eq!(
            describe_label("node7 t").peer_name,
            describe_label("node8 t").peer_name
        );
        assert_ne!(
            describe_label("node7 t").peer_name,
            describe_label("node7 h").peer_name
        );
    }

    #[test]
    fn declared_unit_implies_quantity() {
        let name = StreamName {
            field: "urn:dev:ow:10e2",
            ..StreamName::default()
        };
        assert_eq!(
            describe_stream(name, Unit::parse(b"%RH")).peer_name,
            "humidity"
        );
    }

    #[test]
    fn sensor_hash_ignores_unit_and_keeps_instance() {
        let get_sensor = |label| describe_label(label).sensor;
        assert_eq!(
            get_sensor("s/temperature:0 tC"),
            get_sensor("s/temperature:0 tF")
        );
        assert_ne!(
            get_sensor("s/temperature:0 tC"),
            get_sensor("s/temperature:1 tC")
        );
        assert_ne!(get_sensor("a temp1"), get_sensor("a temp2"));
        assert_ne!(
            get_sensor("z/hall temperature"),
            get_sensor("z/attic temperature")
        );
    }

    #[test]
    fn humidity_step_matches_constant_dew_point() {
        assert!(has_constant_dew_point((22.6, 25.9), (58.6, 47.9)));
        assert!(!has_constant_dew_point((22.6, 30.0), (45.0, 80.0)));
        assert!(!has_constant_dew_point((23.0, 20.5), (55.0, 25.0)));
    }
}
