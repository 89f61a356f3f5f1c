//! A simulated sensor, and the attacks and faults that alter its readings.

use std::cell::RefCell;
use std::fmt::NumBuffer;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rand::RngExt;

use super::dialect::{Dialect, Encoder, Report};
use super::frames::Host;
use super::network::Network;
use super::signal_source::{QUANTITIES, SignalSource, TropicalClimate};
use super::uplink::Uplink;
use crate::protocol::quantity::{self, StreamName, StreamRole, Unit};
use crate::types::time::Time;

/// The fraction of CoAP reports that are lost.
const LOSS_RATE: f64 = 0.005;
/// The maximum jitter, as a fraction of the interval.
const MAX_JITTER: f64 = 0.03;
const REPLAYED_READINGS: usize = 90;
const DEFAULT_INTERVAL_SECONDS: f64 = 2.0;
const MIN_INTERVAL_SECONDS: f64 = 0.001;
const FLOOD_INTERVAL_SECONDS: f64 = 0.02;
const MAX_STEP_SECONDS: f32 = 3600.0;
/// What a DS18B20 driver returns without its probe.
const DISCONNECTED_CELSIUS: f32 = -127.0;
const COAP_JSON: u8 = 50;
const COAP_SENML_JSON: u8 = 110;

/// An attack, a fault or an event that alters a sensor's reports.
pub enum Tampering {
    /// White noise, in decibels above the signal's variance.
    Noise(f32),
    /// The readings of a tropical climate.
    TropicalClimate(TropicalClimate),
    /// The readings of another source.
    Swap(SignalSource),
    /// A thermometer error, in tolerances: an initial offset, and an increment for each reading.
    Offset(f32, f32),
    /// The same values in every report.
    Frozen,
    /// The error value of a disconnected probe, as its temperature.
    Disconnected,
    /// A loop of earlier readings.
    Replayed,
    /// No reports.
    Silent,
    /// Fifty reports a second.
    Flooding,
    /// No reports, and afterwards all the missed ones in a burst.
    Backlog,
    /// A physical event: the room warms by 12 °C and cools again.
    HeatUp,
    /// A firmware update that multiplies the report rate.
    Faster(u32),
}

/// Each tampering of a sensor, with its time span.
pub type Tamperings = Vec<(Range<Time>, Tampering)>;

/// An actor that reports the readings of one source.
pub struct Sensor {
    /// The alterations of its reports.
    pub tamperings: Tamperings,
    /// The format of its reports.
    pub encoder: Encoder,
    /// Shared by the sensors of one hub.
    pub uplink: Rc<RefCell<Uplink>>,
    /// Its true readings.
    pub source: SignalSource,
    /// Each quantity's name, and its tolerance if it is one that is tampered with.
    fields: Vec<(String, Option<f32>)>,
    /// `None` uses the timestamps of the recording.
    interval: Option<Duration>,
    /// Whether the plain dialect uses MQTT, or else CoAP.
    uses_mqtt: bool,
    values: Vec<f32>,
    /// The true readings, stored only if they will be replayed.
    history: Vec<Vec<f32>>,
    tampered_count: u32,
    backlog_count: u32,
    report_count: u32,
    last_time: Time,
    topic: String,
    json: Vec<u8>,
}

impl Sensor {
    /// Creates the only sensor of `host`, in the plain dialect.
    pub fn new(
        host: Host,
        source: SignalSource,
        interval: Option<Duration>,
        uses_mqtt: bool,
    ) -> Self {
        let describe_field = |name: String| {
            let description = quantity::describe_stream(
                StreamName {
                    field: &name,
                    ..StreamName::default()
                },
                Unit::UNKNOWN,
            );
            let is_measurement = description.role == StreamRole::Measurement;
            (
                name,
                is_measurement.then(|| description.quantity.get_tolerance()),
            )
        };
        Self {
            tamperings: Vec::new(),
            encoder: Encoder::default(),
            uplink: Rc::new(RefCell::new(Uplink::new(host))),
            fields: source.get_names().into_iter().map(describe_field).collect(),
            source,
            interval,
            uses_mqtt,
            values: Vec::new(),
            history: Vec::new(),
            tampered_count: 0,
            backlog_count: 0,
            report_count: 0,
            last_time: Time::ZERO,
            topic: String::new(),
            json: Vec::new(),
        }
    }

    /// Sends one report. Returns the time of the next, or `None` at the end of a recording.
    pub fn act(&mut self, time: Time, net: &mut Network) -> Option<Time> {
        let seconds = time
            .secs_since(std::mem::replace(&mut self.last_time, time))
            .min(MAX_STEP_SECONDS);
        let active_index = self
            .tamperings
            .iter()
            .position(|(span, _)| span.contains(&time));
        let active = active_index.map(|index| (index, &self.tamperings[index].1));
        if !matches!(active, Some((_, Tampering::Frozen | Tampering::Flooding))) {
            self.source.read(time, seconds, net, &mut self.values)?;
        }
        self.tampered_count = if active.is_some() {
            self.tampered_count + 1
        } else {
            0
        };
        let mut gap = self
            .interval
            .map(|interval| interval.as_secs_f64())
            .or_else(|| self.source.get_recorded_gap())
            .unwrap_or(DEFAULT_INTERVAL_SECONDS)
            .max(MIN_INTERVAL_SECONDS);
        match active {
            Some((_, Tampering::Silent)) => return Some(time + Duration::from_secs_f64(gap)),
            Some((_, Tampering::Backlog)) => {
                self.backlog_count += 1;
                return Some(time + Duration::from_secs_f64(gap));
            }
            Some((_, Tampering::Flooding)) => gap = FLOOD_INTERVAL_SECONDS,
            Some((_, Tampering::Faster(factor))) => gap /= f64::from(*factor),
            Some((index, _)) => self.apply_tampering(index, time, seconds, net),
            None if self.backlog_count > 0 => {
                self.backlog_count -= 1;
                gap = FLOOD_INTERVAL_SECONDS;
            }
            None if self
                .tamperings
                .iter()
                .any(|(_, tampering)| matches!(tampering, Tampering::Replayed)) =>
            {
                self.history.push(self.values.clone());
            }
            None => {}
        }
        self.send_report(time, net);
        let jitter = if self.interval.is_some() {
            net.rng.random_range(-MAX_JITTER..MAX_JITTER)
        } else {
            0.0
        };
        Some(time + Duration::from_secs_f64(gap * (1.0 + jitter)))
    }

    fn apply_tampering(&mut self, index: usize, time: Time, seconds: f32, net: &mut Network) {
        let mut false_values = Vec::new();
        let (span, tampering) = &mut self.tamperings[index];
        let false_names = match tampering {
            Tampering::TropicalClimate(climate) => {
                false_values.extend(climate.read(time, seconds, net));
                QUANTITIES.map(String::from).into()
            }
            Tampering::Swap(other) => other
                .read(time, seconds, net, &mut false_values)
                .map_or(Vec::new(), |()| other.get_names()),
            Tampering::Replayed if self.history.len() > 2 * REPLAYED_READINGS => {
                let start = self.history.len() - 2 * REPLAYED_READINGS;
                return self.values.clone_from(
                    &self.history[start + self.tampered_count as usize % REPLAYED_READINGS],
                );
            }
            _ => Vec::new(),
        };
        let progress = time.secs_since(span.start) / span.end.secs_since(span.start);
        let pulse = (std::f32::consts::PI * progress).sin().powi(2);
        for (column, ((name, tolerance), value)) in
            self.fields.iter().zip(&mut self.values).enumerate()
        {
            let Some(tolerance) = tolerance else { continue };
            match tampering {
                Tampering::Noise(decibels) => {
                    *value += self.source.get_deviation(column)
                        * 10_f32.powf(*decibels / 20.0)
                        * net.sample_normal()
                }
                Tampering::Offset(initial, increment)
                    if name == "temperature" || self.fields.len() == 1 =>
                {
                    *value += tolerance * (*initial + *increment * self.tampered_count as f32);
                }
                Tampering::Disconnected if name == "temperature" => *value = DISCONNECTED_CELSIUS,
                Tampering::HeatUp if name == "temperature" => *value += 12.0 * pulse,
                Tampering::HeatUp if name == "humidity" => *value -= 18.0 * pulse,
                _ => {
                    if let Some(false_column) =
                        false_names.iter().position(|false_name| false_name == name)
                    {
                        *value = false_values[false_column];
                    }
                }
            }
        }
    }

    fn send_report(&mut self, time: Time, net: &mut Network) {
        if self.encoder.dialect == Dialect::Plain {
            return self.send_plain_report(time, net);
        }
        let [celsius, humidity, co2] = QUANTITIES.map(|quantity| {
            let column = self.fields.iter().position(|(name, _)| name == quantity);
            column
                .and_then(|column| self.values.get(column).copied())
                .unwrap_or(f32::NAN)
        });
        let mut uplink = self.uplink.borrow_mut();
        let report = Report {
            device_number: uplink.get_device_number(),
            time,
            sequence: self.report_count,
            celsius,
            humidity,
            co2,
        };
        self.report_count += 1;
        for (topic, payload) in self.encoder.encode_report(&report) {
            if self.encoder.dialect == Dialect::Lwm2m {
                uplink.post(net, time, &topic, COAP_SENML_JSON, &payload, false);
            } else {
                uplink.publish(net, time, &topic, &payload);
            }
        }
    }

    fn send_plain_report(&mut self, time: Time, net: &mut Network) {
        self.write_json();
        let mut uplink = self.uplink.borrow_mut();
        if self.topic.is_empty() {
            self.topic = match self.encoder.hub_index {
                Some(index) => format!("room{index}"),
                None => "climate".into(),
            };
            if self.uses_mqtt {
                self.topic = format!("plant/{}/{}", uplink.get_device_number(), self.topic);
            }
        }
        if self.uses_mqtt {
            uplink.publish(net, time, &self.topic, &self.json);
        } else {
            let is_lost = self.interval.is_some() && net.sample_bool(LOSS_RATE);
            uplink.post(net, time, &self.topic, COAP_JSON, &self.json, is_lost);
        }
    }

    /// Writes two decimals, or none for CO2. It avoids float formatting, which would dominate a run.
    fn write_json(&mut self) {
        let json = &mut self.json;
        json.clear();
        json.push(b'{');
        for ((name, _), &value) in self
            .fields
            .iter()
            .zip(&self.values)
            .filter(|(_, value)| value.is_finite())
        {
            let is_fahrenheit = self.encoder.is_fahrenheit && name == "temperature";
            let value = if is_fahrenheit {
                self.encoder.convert_temperature(value)
            } else {
                value
            };
            if json.len() > 1 {
                json.push(b',');
            }
            json.push(b'"');
            json.extend_from_slice(name.as_bytes());
            json.extend_from_slice(if is_fahrenheit { b"_f\":" } else { b"\":" });
            if value < 0.0 {
                json.push(b'-');
            }
            let hundredths = (value.abs() * 100.0).round() as u64;
            if name == "co2" {
                json.extend(
                    ((hundredths + 50) / 100)
                        .format_into(&mut NumBuffer::new())
                        .bytes(),
                );
            } else {
                json.extend(
                    (hundredths / 100)
                        .format_into(&mut NumBuffer::new())
                        .bytes(),
                );
                json.extend([
                    b'.',
                    b'0' + (hundredths / 10 % 10) as u8,
                    b'0' + (hundredths % 10) as u8,
                ]);
            }
        }
        json.push(b'}');
    }
}
