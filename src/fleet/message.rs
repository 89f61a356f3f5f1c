//! The keys and values in the fleet's bucket, in format version 1.
//!
//! A gateway writes `gw.NAME.DEVICE`, and an operator's decision is `op.DEVICE`. `DEVICE` is
//! `mac.HEX` or `ip.REALM.HEX`. A report's author is taken from its key, for which the server
//! checks permissions.

use std::net::IpAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::engine::{DeviceReport, OperatorCommand};
use crate::trust::State;
use crate::types::address::{Addr, Identity, Mac};
use crate::types::containment::Action;
use crate::types::text::sanitize_text;
use crate::types::time::Time;

/// The age at which a report expires.
pub const REPORT_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
const VERSION: u32 = 1;
const MAX_VALUE_BYTES: usize = 4096;
const MAX_GATEWAY_NAME_BYTES: usize = 63;
/// A timestamp may be this far ahead of the local clock.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// A decoded entry of the bucket.
#[derive(Clone, Debug, PartialEq)]
pub enum FleetMessage {
    /// One gateway's report on a device.
    Report {
        /// The reporting gateway.
        gateway: String,
        /// The device.
        device: Identity,
        /// `None` withdraws the previous report.
        device_report: Option<DeviceReport>,
    },
    /// An operator's decision about a device.
    OperatorCommand(Identity, OperatorCommand),
}

/// The reason why an entry is not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ignored {
    /// Its key or value is invalid.
    Malformed,
    /// Its timestamp is too old, or in the future.
    Stale,
    /// It concerns an address in another realm, which is not an error.
    Foreign,
    /// It is a decision from a server that accepts anonymous connections.
    Unauthenticated,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    /// Unix seconds.
    time: f64,
    #[serde(flatten)]
    body: T,
}

/// Release 0.1.0 rejects a report with an unknown state, so a restricted device is sent as
/// `suspect` with an extra field.
#[derive(Serialize, Deserialize)]
struct ReportBody {
    #[serde(flatten)]
    report: DeviceReport,
    /// Present for a restricted device. It says whether the restriction is enforced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restriction_enforced: Option<bool>,
}

/// `until` is in Unix seconds, and `None` means until a release. Release 0.1.0 ignores `Restrict`
/// as malformed, which is safer than reading it as either of the others.
#[derive(Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
enum CommandBody {
    Quarantine { until: Option<f64> },
    Restrict { until: Option<f64> },
    Release,
}

/// Returns the `DEVICE` part of a key. An address has none without a `realm`, because two sites
/// may use the same private address.
pub fn format_device_key(identity: Identity, realm: Option<&str>) -> Option<String> {
    match identity {
        Identity::Mac(mac) => Some(format!("mac.{:012x}", mac.bits())),
        // An IMSI is personal data, and is not shared.
        Identity::Imsi(_) => None,
        Identity::Address(address) => Some(format!("ip.{}.{:x}", realm?, address.bits())),
    }
}

/// Encodes a report with the timestamp `now`.
pub fn encode_report(report: &DeviceReport, now: Time) -> Vec<u8> {
    let mut body = ReportBody {
        report: report.clone(),
        restriction_enforced: None,
    };
    if report.state == State::Restricted {
        body.report.state = State::Suspect;
        body.report.enforced = false;
        body.restriction_enforced = Some(report.enforced);
    }
    encode_envelope(now, body)
}

/// Encodes an operator's decision.
pub fn encode_command(command: &OperatorCommand) -> Vec<u8> {
    let until = (command.until != Time::NEVER).then(|| command.until.secs_f64());
    let body = match command.action {
        _ if command.is_release() => CommandBody::Release,
        Action::Quarantine => CommandBody::Quarantine { until },
        Action::Restrict => CommandBody::Restrict { until },
    };
    encode_envelope(command.time, body)
}

/// Decodes and validates an entry. `value` is `None` for a deleted key.
pub fn decode(
    key: &str,
    value: Option<&[u8]>,
    realm: Option<&str>,
    now: Time,
) -> Result<FleetMessage, Ignored> {
    match key.split('.').collect::<Vec<_>>()[..] {
        ["gw", gateway, ref device @ ..] if gateway.len() <= MAX_GATEWAY_NAME_BYTES => {
            Ok(FleetMessage::Report {
                gateway: sanitize_text(gateway.as_bytes()),
                device: parse_device_key(device, realm)?,
                device_report: value.map(|value| decode_report(value, now)).transpose()?,
            })
        }
        ["op", ref device @ ..] => Ok(FleetMessage::OperatorCommand(
            parse_device_key(device, realm)?,
            decode_command(value.ok_or(Ignored::Stale)?, now)?,
        )),
        _ => Err(Ignored::Malformed),
    }
}

fn parse_device_key(tokens: &[&str], realm: Option<&str>) -> Result<Identity, Ignored> {
    let identity = match *tokens {
        ["mac", digits] => u64::from_str_radix(digits, 16)
            .ok()
            .map(Mac::from_bits)
            .filter(|mac| mac.is_unicast())
            .map(Identity::Mac),
        ["ip", key_realm, _] if Some(key_realm) != realm => return Err(Ignored::Foreign),
        ["ip", _, digits] => u128::from_str_radix(digits, 16)
            .ok()
            .map(|bits| Addr::from(IpAddr::V6(bits.into())))
            .filter(|address| address.is_host())
            .map(Identity::Address),
        _ => None,
    };
    identity.ok_or(Ignored::Malformed)
}

fn decode_report(value: &[u8], now: Time) -> Result<DeviceReport, Ignored> {
    let (_, body): (_, ReportBody) = decode_envelope(value, now, REPORT_LIFETIME)?;
    let mut report = body.report;
    if let Some(is_enforced) = body.restriction_enforced {
        report.state = State::Restricted;
        report.enforced = is_enforced;
    }
    if !report.report.is_valid() || !(0.0..=1.0).contains(&report.trust) {
        return Err(Ignored::Malformed);
    }
    for text in report.name.iter_mut().chain(&mut report.reason) {
        *text = sanitize_text(text.as_bytes());
    }
    Ok(report)
}

fn decode_command(value: &[u8], now: Time) -> Result<OperatorCommand, Ignored> {
    let (time, body) = decode_envelope(value, now, Duration::MAX)?;
    let to_time = |until: Option<f64>| until.map_or(Time::NEVER, Time::from_secs_f64);
    let (action, until) = match body {
        CommandBody::Quarantine { until } => (Action::Quarantine, to_time(until)),
        CommandBody::Restrict { until } => (Action::Restrict, to_time(until)),
        CommandBody::Release => (Action::Quarantine, Time::ZERO),
    };
    Ok(OperatorCommand {
        time,
        until,
        action,
        local: false,
    })
}

fn encode_envelope(time: Time, body: impl Serialize) -> Vec<u8> {
    let envelope = Envelope {
        version: VERSION,
        time: time.secs_f64(),
        body,
    };
    serde_json::to_vec(&envelope).unwrap_or_default()
}

fn decode_envelope<T: DeserializeOwned>(
    value: &[u8],
    now: Time,
    lifetime: Duration,
) -> Result<(Time, T), Ignored> {
    if value.len() > MAX_VALUE_BYTES {
        return Err(Ignored::Malformed);
    }
    let envelope: Envelope<T> = serde_json::from_slice(value).map_err(|_| Ignored::Malformed)?;
    if envelope.version != VERSION {
        return Err(Ignored::Malformed);
    }
    let age_seconds = now.secs_f64() - envelope.time;
    if !(-MAX_CLOCK_SKEW.as_secs_f64()..lifetime.as_secs_f64()).contains(&age_seconds) {
        return Err(Ignored::Stale);
    }
    Ok((Time::from_secs_f64(envelope.time), envelope.body))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NOW: Time = Time::from_secs(1_750_000_000);
    const REPORT_KEY: &str = "gw.hall-1.mac.02000000000a";
    const COMMAND_KEY: &str = "op.mac.02000000000a";

    /// Returns a report in the form that release 0.1.0 writes.
    fn build_report_value() -> Value {
        json!({
            "version": 1, "time": 1_750_000_000.0,
            "opinion": { "belief": 0.25, "uncertainty": 0.5 }, "record": { "good": 2.0, "bad": 1.0 },
            "state": "quarantined", "trust": 0.125, "enforced": true, "infrastructure": false,
            "name": "door", "reason": null,
        })
    }

    fn decode_value(key: &str, value: &Value) -> Result<FleetMessage, Ignored> {
        decode(key, Some(value.to_string().as_bytes()), Some("north"), NOW)
    }

    fn encode_message(message: FleetMessage) -> Value {
        let bytes = match message {
            FleetMessage::Report { device_report, .. } => {
                encode_report(&device_report.unwrap(), NOW)
            }
            FleetMessage::OperatorCommand(_, command) => encode_command(&command),
        };
        serde_json::from_slice(&bytes).unwrap()
    }

    #[test]
    fn messages_of_release_0_1_round_trip() {
        let time = 1_750_000_000.0;
        for (key, value) in [
            (REPORT_KEY, build_report_value()),
            (
                COMMAND_KEY,
                json!({ "version": 1, "time": time, "action": "release" }),
            ),
            (
                COMMAND_KEY,
                json!({ "version": 1, "time": time, "action": "quarantine", "until": null }),
            ),
            (
                COMMAND_KEY,
                json!({ "version": 1, "time": time, "action": "quarantine", "until": time + 60.0 }),
            ),
        ] {
            assert_eq!(encode_message(decode_value(key, &value).unwrap()), value);
        }
    }

    #[test]
    fn restricted_device_is_sent_as_suspect() {
        let mut value = build_report_value();
        value["state"] = json!("suspect");
        value["enforced"] = json!(false);
        value["restriction_enforced"] = json!(true);
        let message = decode_value(REPORT_KEY, &value).unwrap();
        assert!(
            matches!(&message, FleetMessage::Report { device_report: Some(report), .. }
            if report.state == State::Restricted && report.enforced)
        );
        assert_eq!(encode_message(message), value);
    }

    #[test]
    fn restrict_command_round_trips() {
        let value =
            json!({ "version": 1, "time": 1_750_000_000.0, "action": "restrict", "until": null });
        assert_eq!(
            encode_message(decode_value(COMMAND_KEY, &value).unwrap()),
            value
        );
    }

    #[test]
    fn device_keys_match_release_0_1() {
        for (device, key) in [
            ("02:00:00:00:00:0a", "mac.02000000000a"),
            ("10.0.0.5", "ip.north.ffff0a000005"),
        ] {
            let identity = device.parse().unwrap();
            assert_eq!(format_device_key(identity, Some("north")).unwrap(), key);
            let tokens: Vec<&str> = key.split('.').collect();
            assert_eq!(parse_device_key(&tokens, Some("north")), Ok(identity));
        }
    }

    #[test]
    fn invalid_reports_are_ignored_with_their_cause() {
        for (field, value, expected) in [
            ("version", json!(2), Ignored::Malformed),
            ("trust", json!(1.5), Ignored::Malformed),
            (
                "name",
                json!("x".repeat(MAX_VALUE_BYTES)),
                Ignored::Malformed,
            ),
            ("time", json!(1000), Ignored::Stale),
            ("time", json!(1e300), Ignored::Stale),
        ] {
            let mut report = build_report_value();
            report[field] = value;
            assert_eq!(decode_value(REPORT_KEY, &report), Err(expected), "{field}");
        }
        let foreign = decode_value("gw.a.ip.south.ffff0a000005", &build_report_value());
        assert_eq!(foreign, Err(Ignored::Foreign));
    }
}
