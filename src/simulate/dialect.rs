//! The topics and payloads with which common firmware reports a room's climate.

use prost::Message as _;

use crate::protocol::payload::sparkplug::{Metric, Payload, PropertySet, PropertyValue};
use crate::types::time::Time;

/// The firmware whose messages the simulated sensors send.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::VariantArray, clap::ValueEnum,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Dialect {
    /// Flat JSON over MQTT or CoAP
    #[default]
    Plain,
    /// Tasmota's SENSOR telemetry, with a dew point and a TempUnit
    Tasmota,
    /// Shelly Gen1: one bare number for each topic, with no unit
    ShellyGen1,
    /// Shelly Gen2: component status with tC and tF
    ShellyGen2,
    /// ESPHome: one bare number for each topic, after discovery messages
    Esphome,
    /// Zigbee2MQTT: one topic for each sensor, always in Celsius
    #[strum(serialize = "zigbee2mqtt")]
    Zigbee2mqtt,
    /// rtl_433: all sensors on one topic
    #[strum(serialize = "rtl-433")]
    #[value(name = "rtl-433")]
    Rtl433,
    /// ChirpStack 4 uplink events
    Chirpstack,
    /// Sparkplug B, with names and units only in the birth message
    Sparkplug,
    /// LwM2M Send operations in SenML JSON
    #[strum(serialize = "lwm2m")]
    Lwm2m,
    /// Each of the others in turn
    Mixed,
}

/// The temperature unit of the simulated sensors.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::VariantArray, clap::ValueEnum,
)]
#[strum(serialize_all = "kebab-case")]
pub enum TemperatureUnit {
    /// Degrees Celsius
    #[default]
    Celsius,
    /// Degrees Fahrenheit
    Fahrenheit,
    /// Fahrenheit on every third device
    Mixed,
}

impl Dialect {
    /// Returns the dialect of the device at `index`, which is never `Mixed`.
    pub(super) fn select_for_device(self, index: u32) -> Self {
        let variants = <Self as strum::VariantArray>::VARIANTS;
        if self == Self::Mixed {
            variants[index as usize % (variants.len() - 1)]
        } else {
            self
        }
    }
}

impl TemperatureUnit {
    pub(super) fn is_fahrenheit(self, device_index: u32) -> bool {
        self == Self::Fahrenheit || self == Self::Mixed && device_index.is_multiple_of(3)
    }
}

/// A topic or CoAP path, and a payload.
pub(super) type Publication = (String, Vec<u8>);

/// Formats the messages of one sensor.
#[derive(Clone, Copy, Default)]
pub struct Encoder {
    /// Not `Mixed`.
    pub dialect: Dialect,
    /// Whether temperatures are sent in Fahrenheit, where the firmware supports that.
    pub is_fahrenheit: bool,
    /// The sensor's index, if its device has several.
    pub hub_index: Option<u32>,
}

/// One set of readings, in °C, %RH and ppm. A missing reading is NaN, as firmware prints it.
pub(super) struct Report {
    pub device_number: u32,
    pub time: Time,
    /// The number of earlier reports.
    pub sequence: u32,
    pub celsius: f32,
    pub humidity: f32,
    pub co2: f32,
}

pub(super) fn to_fahrenheit(celsius: f32) -> f32 {
    celsius * 1.8 + 32.0
}

/// The Magnus formula.
fn compute_dew_point(celsius: f32, humidity: f32) -> f32 {
    let gamma = (humidity / 100.0).ln() + 17.27 * celsius / (237.7 + celsius);
    237.7 * gamma / (17.27 - gamma)
}

fn publish_text(topic: String, payload: String) -> Publication {
    (topic, payload.into_bytes())
}

impl Encoder {
    /// Returns the messages of `report`. The first report includes the discovery messages.
    pub(super) fn encode_report(self, report: &Report) -> Vec<Publication> {
        match self.dialect {
            Dialect::Tasmota => self.encode_tasmota(report),
            Dialect::ShellyGen1 => self.encode_shelly_gen1(report),
            Dialect::ShellyGen2 => self.encode_shelly_gen2(report),
            Dialect::Esphome => self.encode_esphome(report),
            Dialect::Zigbee2mqtt => self.encode_zigbee2mqtt(report),
            Dialect::Rtl433 => vec![self.encode_rtl_433(report)],
            Dialect::Chirpstack => vec![self.encode_chirpstack(report)],
            Dialect::Sparkplug => vec![self.encode_sparkplug(report)],
            Dialect::Lwm2m => vec![self.encode_lwm2m(report)],
            Dialect::Plain | Dialect::Mixed => unreachable!("the sensor writes plain JSON itself"),
        }
    }

    fn get_index(self) -> u32 {
        self.hub_index.unwrap_or(0)
    }

    pub(super) fn convert_temperature(self, celsius: f32) -> f32 {
        if self.is_fahrenheit {
            to_fahrenheit(celsius)
        } else {
            celsius
        }
    }

    fn get_unit_letter(self) -> char {
        if self.is_fahrenheit { 'F' } else { 'C' }
    }

    fn encode_tasmota(self, report: &Report) -> Vec<Publication> {
        let Report {
            device_number,
            time,
            humidity,
            co2,
            ..
        } = report;
        let temperature = self.convert_temperature(report.celsius);
        let dew_point = self.convert_temperature(compute_dew_point(report.celsius, *humidity));
        let chip = self
            .hub_index
            .map_or("SCD30".into(), |index| format!("SCD30-{index}"));
        let unit = self.get_unit_letter();
        let sensors = format!(
            r#"{{"Time":"{time}","{chip}":{{"CarbonDioxide":{co2:.0},"Temperature":{temperature:.1},"Humidity":{humidity:.1},"DewPoint":{dew_point:.1}}},"TempUnit":"{unit}"}}"#
        );
        let mut messages = Vec::new();
        if report.sequence == 0 {
            let zeros = vec!["0"; 32].join(",");
            let config = format!(
                r#"{{"t":"tasmota_{device_number}","rl":[{zeros}],"swc":[{zeros}],"btn":[{zeros}],"sho":[{zeros}],"ver":1}}"#
            );
            let prefix = format!("tasmota/discovery/{device_number:012X}");
            messages.push(publish_text(format!("{prefix}/config"), config));
            messages.push(publish_text(
                format!("{prefix}/sensors"),
                format!(r#"{{"sn":{sensors},"ver":1}}"#),
            ));
        }
        messages.push(publish_text(
            format!("tele/tasmota_{device_number}/SENSOR"),
            sensors,
        ));
        messages
    }

    fn encode_shelly_gen1(self, report: &Report) -> Vec<Publication> {
        let prefix = format!("shellies/shellyht-{:06X}", report.device_number);
        let [temperature_topic, humidity_topic] = match self.hub_index {
            Some(index) => {
                let suffix = if self.is_fahrenheit { "_f" } else { "" };
                [
                    format!("ext_temperature{suffix}/{index}"),
                    format!("ext_humidity/{index}"),
                ]
            }
            None => ["sensor/temperature".into(), "sensor/humidity".into()],
        };
        vec![
            publish_text(
                format!("{prefix}/{temperature_topic}"),
                format!("{:.2}", self.convert_temperature(report.celsius)),
            ),
            publish_text(
                format!("{prefix}/{humidity_topic}"),
                format!("{:.1}", report.humidity),
            ),
            publish_text(format!("{prefix}/sensor/battery"), "87".into()),
        ]
    }

    fn encode_shelly_gen2(self, report: &Report) -> Vec<Publication> {
        let Report {
            device_number,
            celsius,
            humidity,
            ..
        } = report;
        let source = format!("shellyplusht-{device_number:012x}");
        let id = self.hub_index.map_or(0, |index| 100 + index);
        let temperature = format!(
            r#"{{"id":{id},"tC":{celsius:.1},"tF":{:.1}}}"#,
            to_fahrenheit(*celsius)
        );
        let humidity = format!(r#"{{"id":{id},"rh":{humidity:.1}}}"#);
        let notification = format!(
            r#"{{"src":"{source}","dst":"{source}/events","method":"NotifyStatus","params":{{"ts":{:.2},"temperature:{id}":{temperature},"humidity:{id}":{humidity}}}}}"#,
            report.time.secs_f64()
        );
        vec![
            publish_text(format!("{source}/events/rpc"), notification),
            publish_text(format!("{source}/status/temperature:{id}"), temperature),
            publish_text(format!("{source}/status/humidity:{id}"), humidity),
        ]
    }

    fn encode_esphome(self, report: &Report) -> Vec<Publication> {
        let node = format!("node-{}", report.device_number);
        let mut messages = Vec::new();
        for (quantity, unit, value) in [
            (
                "temperature",
                format!("°{}", self.get_unit_letter()),
                format!("{:.1}", self.convert_temperature(report.celsius)),
            ),
            ("humidity", "%".into(), format!("{:.1}", report.humidity)),
            ("co2", "ppm".into(), format!("{:.0}", report.co2)),
        ] {
            let entity = format!("room_{}_{quantity}", self.get_index());
            let topic = format!("{node}/sensor/{entity}/state");
            if report.sequence == 0 {
                let config = format!(
                    r#"{{"name":"{entity}","unit_of_meas":"{unit}","stat_t":"{topic}","exp_aft":600}}"#
                );
                messages.push(publish_text(
                    format!("homeassistant/sensor/{node}/{entity}/config"),
                    config,
                ));
            }
            messages.push(publish_text(topic, value));
        }
        messages
    }

    fn encode_zigbee2mqtt(self, report: &Report) -> Vec<Publication> {
        let Report {
            celsius,
            humidity,
            co2,
            sequence,
            ..
        } = report;
        let index = self.get_index();
        let topic = format!("zigbee2mqtt/room {index}");
        let link_quality = 80 + sequence * 7 % 40;
        let state = format!(
            r#"{{"battery":97,"co2":{co2:.0},"humidity":{humidity:.2},"last_seen":{},"linkquality":{link_quality},"temperature":{celsius:.2},"voltage":2995}}"#,
            report.time.micros() / 1000
        );
        let mut messages = Vec::new();
        if *sequence == 0 {
            let config = format!(r#"{{"state_topic":"{topic}","min":-10,"max":10,"step":0.1}}"#);
            messages.push(publish_text(
                format!("homeassistant/number/0x{index:016x}/calibration/config"),
                config,
            ));
        }
        messages.push(publish_text(topic, state));
        messages
    }

    fn encode_rtl_433(self, report: &Report) -> Publication {
        let Report {
            device_number,
            time,
            humidity,
            ..
        } = report;
        let payload = format!(
            r#"{{"time":"{time}","model":"Nexus-TH","id":{},"channel":{},"battery_ok":1,"temperature_{}":{:.1},"humidity":{humidity:.0}}}"#,
            100 + self.get_index(),
            1 + self.get_index() % 3,
            self.get_unit_letter(),
            self.convert_temperature(report.celsius)
        );
        publish_text(format!("rtl_433/receiver-{device_number}/events"), payload)
    }

    fn encode_chirpstack(self, report: &Report) -> Publication {
        let Report {
            device_number,
            time,
            sequence,
            humidity,
            co2,
            ..
        } = report;
        let index = self.get_index();
        let eui = format!("{device_number:08x}{index:08x}");
        let key = if self.is_fahrenheit {
            "temperatureF"
        } else {
            "temperature"
        };
        let temperature = self.convert_temperature(report.celsius);
        let channel = sequence * 5 % 8;
        let frequency = 867_100_000 + 200_000 * channel;
        let rssi = 60 + sequence * 3 % 20;
        let payload = format!(
            r#"{{"deduplicationId":"{eui}-{sequence:08x}","time":"{time}","deviceInfo":{{"deviceName":"room {index}","devEui":"{eui}"}},"dr":5,"fCnt":{sequence},"fPort":85,"object":{{"{key}":{temperature:.1},"humidity":{humidity:.1},"co2":{co2:.0}}},"rxInfo":[{{"gatewayId":"{device_number:016x}","uplinkId":{sequence},"rssi":-{rssi},"snr":9.5,"channel":{channel}}}],"txInfo":{{"frequency":{frequency},"modulation":{{"lora":{{"bandwidth":125000,"spreadingFactor":7}}}}}}}}"#
        );
        publish_text(format!("application/1/device/{eui}/event/up"), payload)
    }

    fn encode_sparkplug(self, report: &Report) -> Publication {
        const FLOAT: u32 = 9;
        const STRING: u32 = 12;
        let is_birth = report.sequence == 0;
        let readings = [
            (
                "Room/Temperature",
                format!("deg{}", self.get_unit_letter()),
                self.convert_temperature(report.celsius),
            ),
            ("Room/Humidity", "%".into(), report.humidity),
            ("Room/CO2", "ppm".into(), report.co2),
        ];
        let mut metrics = Vec::new();
        for ((name, unit, value), alias) in
            readings.into_iter().zip(3 * u64::from(self.get_index())..)
        {
            let mut metric = Metric {
                alias: Some(alias),
                float_value: Some(value),
                ..Metric::default()
            };
            if is_birth {
                let unit = PropertyValue {
                    datatype: Some(STRING),
                    string_value: Some(unit),
                };
                metric.name = Some(name.into());
                metric.datatype = Some(FLOAT);
                metric.properties = Some(PropertySet {
                    keys: vec!["engUnit".into()],
                    values: vec![unit],
                });
            }
            metrics.push(metric);
        }
        let message_type = if is_birth { "DBIRTH" } else { "DDATA" };
        let topic = format!(
            "spBv1.0/plant/{message_type}/node{}/room{}",
            report.device_number,
            self.get_index()
        );
        (topic, Payload { metrics }.encode_to_vec())
    }

    fn encode_lwm2m(self, report: &Report) -> Publication {
        let index = self.get_index();
        let [temperature, low, high] =
            [report.celsius, -40.0, 125.0].map(|celsius| self.convert_temperature(celsius));
        let unit = if self.is_fahrenheit { "Far" } else { "Cel" };
        let payload = format!(
            r#"[{{"bn":"/3303/{index}/","bt":{},"n":"5700","v":{temperature:.2}}},{{"n":"5701","vs":"{unit}"}},{{"n":"5603","v":{low}}},{{"n":"5604","v":{high}}},{{"bn":"/3304/{index}/","n":"5700","v":{:.1}}}]"#,
            report.time.secs(),
            report.humidity
        );
        publish_text("dp".into(), payload)
    }
}
