//! Verdicts on readings as real firmware sends them: units, hubs, set-points and error values.

use edgetrust::engine::{Event, EventKind};
use edgetrust::simulate::Dialect;
use edgetrust::simulate::frames::{Host, TransportPayload};
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use strum::VariantArray;

use crate::support::engine_harness::{EngineHarness, SERVER};
use crate::support::{Run, edgetrust, get_array};

const SUBJECT: Host = Host::numbered(257);
const PEER_COUNT: u32 = 8;
/// The first round of the event under test, after the learning period.
const EVENT_ROUND: u32 = 400;
const ROUND_COUNT: u32 = 470;

/// Returns a room's temperature: a slow cycle with sensor noise, which depends only on the arguments.
fn get_temperature(room: u32, round: u32) -> f64 {
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(u64::from(room) << 32 | u64::from(round));
    21.0 + 0.1 * f64::from(room % 8)
        + 0.4 * (f64::from(round) / 90.0).sin()
        + rng.random_range(-0.04..0.04)
}

/// Returns the subject's temperature, which is `step` higher from the event on.
fn get_stepped(round: u32, step: f64) -> f64 {
    get_temperature(0, round) + if round >= EVENT_ROUND { step } else { 0.0 }
}

fn to_fahrenheit(celsius: f64) -> f64 {
    celsius * 1.8 + 32.0
}

/// Runs a site in which the subject posts the payloads of `get_payloads` among Celsius peers.
fn run_site(mut get_payloads: impl FnMut(u32) -> Vec<String>) -> EngineHarness {
    let mut harness = EngineHarness::new("");
    for round in 0..ROUND_COUNT {
        for peer in 1..=PEER_COUNT {
            let payload = format!(r#"{{"temperature":{:.2}}}"#, get_temperature(peer, round));
            harness.post(Host::numbered(257 + peer), "room", payload.as_bytes());
        }
        let payloads = get_payloads(round);
        for payload in &payloads {
            harness.post(SUBJECT, "room", payload.as_bytes());
            harness.advance_ms(1);
        }
        harness.advance_ms(2000 - payloads.len() as u64);
    }
    harness
}

fn poll_alerts(harness: &mut EngineHarness) -> Vec<Event> {
    let is_alert =
        |event: &Event| matches!(event.event, EventKind::Suspect | EventKind::Quarantined);
    harness
        .engine
        .poll_events()
        .into_iter()
        .filter(is_alert)
        .collect()
}

/// Returns the subject's most severe alert as `event reason`, or an empty string.
fn get_verdict(get_payloads: impl FnMut(u32) -> Vec<String>) -> String {
    let alerts = poll_alerts(&mut run_site(get_payloads));
    assert!(
        alerts
            .iter()
            .all(|alert| alert.device == SUBJECT.mac.to_string()),
        "{alerts:?}"
    );
    let alert = alerts
        .iter()
        .find(|alert| alert.event == EventKind::Quarantined)
        .or(alerts.first());
    alert.map_or(String::new(), |alert| {
        format!("{} {}", alert.event, alert.reason)
    })
}

#[track_caller]
fn assert_prefix(verdict: &str, expected: &str) {
    assert!(
        verdict.starts_with(expected),
        "{verdict:?} must start with {expected:?}"
    );
}

#[test]
fn fahrenheit_probe_has_fahrenheit_tolerance() {
    for template in [
        r#"{"Temperature":#,"TempUnit":"F"}"#,
        r#"{"temp_f":#}"#,
        r#"{"temperature":#}"#,
    ] {
        let run_step = |step| {
            get_verdict(|round| {
                vec![template.replace(
                    '#',
                    &format!("{:.1}", to_fahrenheit(get_stepped(round, step))),
                )]
            })
        };
        assert_prefix(&run_step(3.0), "suspect ");
        let verdict = run_step(12.0);
        assert_prefix(&verdict, "quarantined false-data");
        assert!(verdict.contains("peers read about 69.9"), "{verdict}");
    }
}

#[test]
fn scaled_integer_unit_is_inferred_from_peers() {
    let run_step = |step| {
        get_verdict(|round| {
            vec![format!(
                r#"{{"temperature":{:.0}}}"#,
                100.0 * get_stepped(round, step)
            )]
        })
    };
    assert_prefix(&run_step(3.0), "suspect ");
    assert_prefix(&run_step(12.0), "quarantined false-data");
}

#[test]
fn copies_and_derived_values_do_not_corroborate_step() {
    let verdict = get_verdict(|round| {
        let celsius = get_stepped(round, 3.0);
        let dew_point = get_stepped(round, 9.0) - 12.0;
        vec![format!(
            r#"{{"tC":{celsius:.1},"tF":{:.1},"DewPoint":{dew_point:.1}}}"#,
            to_fahrenheit(celsius)
        )]
    });
    assert_prefix(&verdict, "suspect ");
}

#[test]
fn unit_change_is_not_false_data() {
    let run_change = |converts: bool, new_unit: &str| {
        get_verdict(|round| {
            let celsius = get_temperature(0, round);
            let has_changed = round >= EVENT_ROUND;
            let value = if has_changed && converts {
                to_fahrenheit(celsius)
            } else {
                celsius
            };
            let unit = match new_unit {
                "" => String::new(),
                _ => format!(
                    r#","TempUnit":"{}""#,
                    if has_changed { new_unit } else { "C" }
                ),
            };
            vec![format!(r#"{{"Temperature":{value:.1}{unit}}}"#)]
        })
    };
    assert_eq!(run_change(true, "F"), "");
    assert_prefix(&run_change(true, ""), "suspect bias");
    assert_prefix(&run_change(false, "F"), "suspect bias");
    assert_prefix(&run_change(true, "C"), "quarantined false-data");
}

#[test]
fn alternating_units_do_not_hide_false_data() {
    let verdict = get_verdict(|round| {
        let celsius = get_stepped(round, 15.0);
        let (value, unit) = if round % 2 == 0 {
            (celsius, 'C')
        } else {
            (to_fahrenheit(celsius), 'F')
        };
        vec![format!(r#"{{"temperature":{value:.2},"unit":"{unit}"}}"#)]
    });
    assert_prefix(&verdict, "quarantined false-data");
}

#[test]
fn set_point_named_temperature_is_not_judged() {
    let mut harness = run_site(|round| {
        let set_point = if round < EVENT_ROUND { 21 } else { 12 };
        vec![format!(
            r#"{{"roomTemperature":{:.1},"temperature":{set_point}}}"#,
            get_temperature(0, round)
        )]
    });
    assert!(poll_alerts(&mut harness).is_empty());
    let streams = harness.engine.explain("10.0.1.1").unwrap().streams;
    assert_eq!(
        Vec::from_iter(streams.iter().map(|stream| stream.judged)),
        [true, false]
    );
}

#[test]
fn hub_alert_names_sensor_and_does_not_quarantine() {
    for (template, expected) in [
        (r#"{"model":"TH","id":10@,"temperature_C":#}"#, "id=101"),
        (r#"{"channel":@,"temperature":#}"#, "channel=1"),
        (r#"{"name":"room @","temperature":#}"#, "name=room 1"),
        (
            r#"{"data":{"MAC":"a4c1380@","temperature":#}}"#,
            "MAC=a4c13801",
        ),
        (
            r#"{"deviceInfo":{"devEUI":"e@"},"object":{"temperature":#}}"#,
            "devEUI=e1",
        ),
        ("id=@;temperature=#", "id=1"),
    ] {
        for sensor_count in [2, 5] {
            let verdict = get_verdict(|round| {
                let format_payload = |sensor: u32| {
                    let value = if sensor == 1 {
                        get_stepped(round, 20.0)
                    } else {
                        get_temperature(20 + sensor, round) - f64::from(sensor)
                    };
                    template
                        .replace('@', &sensor.to_string())
                        .replace('#', &format!("{value:.2}"))
                };
                (0..sensor_count).map(format_payload).collect()
            });
            assert_prefix(&verdict, "suspect false-data");
            assert!(verdict.contains(expected), "{verdict}");
        }
    }
}

#[test]
fn hub_whose_sensors_all_lie_is_quarantined() {
    let verdict = get_verdict(|round| {
        (0..3)
            .map(|id| {
                format!(
                    r#"{{"id":{id},"temperature":{:.2}}}"#,
                    get_stepped(round, 20.0)
                )
            })
            .collect()
    });
    assert_prefix(&verdict, "quarantined false-data");
}

#[test]
fn slow_sensor_keeps_hub_suspect_between_its_readings() {
    let mut harness = run_site(|round| {
        let mut payloads = vec![format!(
            r#"{{"name":"a","temperature":{:.2}}}"#,
            get_temperature(0, round)
        )];
        if round % 100 == 1 {
            payloads.push(r#"{"name":"b","temperature":-127}"#.into());
        }
        payloads
    });
    assert_eq!(poll_alerts(&mut harness).len(), 1);
    assert_eq!(
        harness.device(SUBJECT).state,
        edgetrust::trust::State::Suspect
    );
}

#[test]
fn constant_id_and_message_counter_leave_one_stream() {
    for increment in [0, 1] {
        let verdict = get_verdict(|round| {
            vec![format!(
                r#"{{"id":{},"temperature":{:.2}}}"#,
                7 + increment * round,
                get_stepped(round, 20.0)
            )]
        });
        assert_prefix(
            &verdict,
            "quarantined false-data: /room temperature stepped",
        );
    }
}

#[test]
fn error_values_are_sensor_faults() {
    for error_value in [
        "-127", "-196.6", "85", "999", "65535", "-3276.8", "988.8", "0",
    ] {
        for period in [1, 2] {
            let verdict = get_verdict(|round| {
                let is_faulty = round >= EVENT_ROUND && round % period == 0;
                let value = if is_faulty {
                    error_value.into()
                } else {
                    format!("{:.2}", get_temperature(0, round))
                };
                vec![format!(r#"{{"temperature":{value}}}"#)]
            });
            assert_prefix(&verdict, "suspect sensor-fault");
        }
    }
}

#[test]
fn gradual_approach_to_error_value_is_not_fault() {
    let verdict = get_verdict(|round| {
        vec![format!(
            r#"{{"temperature":{:.1}}}"#,
            (2.0 * (f64::from(round) / 60.0).cos())
        )]
    });
    assert!(!verdict.contains("sensor-fault"), "{verdict}");
}

#[test]
fn signed_words_are_continuous_at_zero() {
    for start in [40, -40] {
        let mut harness = run_site(|round| {
            let value = f64::from(start) * (f64::from(round) / 200.0).cos()
                + 30.0 * (get_temperature(0, round) - 21.0);
            vec![format!(r#"{{"register":{}}}"#, value as i16 as u16)]
        });
        assert!(poll_alerts(&mut harness).is_empty());
        let stream = &harness.engine.explain("10.0.1.1").unwrap().streams[0];
        assert!(stream.judged && stream.latest.abs() < 60.0, "{stream:?}");
    }
}

#[test]
fn status_messages_do_not_displace_measurements() {
    let verdict = get_verdict(|round| match round {
        0 => (0..20)
            .map(|index| {
                format!(
                    r#"{{"relay{index}":[{0}],"so{index}":[{0}]}}"#,
                    ["0"; 100].join(",")
                )
            })
            .collect(),
        _ => vec![format!(
            r#"{{"temperature":{:.2}}}"#,
            get_stepped(round, 20.0)
        )],
    });
    assert_prefix(&verdict, "quarantined false-data");
}

#[test]
fn senml_records_that_differ_by_unit_are_separate_streams() {
    let harness = run_site(|_| {
        vec![r#"[{"bn":"dev:1","bt":5,"bu":"%RH","v":40},{"u":"Cel","v":21},{"u":"lon","v":24.3},{"u":"lat","v":60},{"v":41,"t":1}]"#.into()]
    });
    let streams = harness.engine.explain("10.0.1.1").unwrap().streams;
    let streams = Vec::from_iter(
        streams
            .iter()
            .map(|stream| (stream.stream.as_str(), stream.latest)),
    );
    assert_eq!(
        streams,
        [
            ("/room dev:1", 41.0),
            ("/room dev:1 Cel", 21.0),
            ("/room dev:1 lon", 24.3),
            ("/room dev:1 lat", 60.0)
        ]
    );
}

#[test]
fn silence_is_detected_after_pause_during_boot() {
    for (pause_round, pause_seconds) in [(1, 25), (5, 60), (30, 15), (3, 300)] {
        let mut harness = EngineHarness::new("");
        for round in 0..300 {
            harness.send(
                SUBJECT.with_port(9),
                SERVER.with_port(9),
                TransportPayload::Udp(b"x"),
            );
            harness.advance_ms(if round + 1 == pause_round {
                1000 * pause_seconds
            } else {
                2000
            });
        }
        assert!(
            harness
                .engine
                .poll_events()
                .iter()
                .all(|event| event.event != EventKind::Silent)
        );
        for _ in 0..10 {
            harness.advance_ms(1000);
        }
        assert_eq!(
            harness.device(SUBJECT).state,
            edgetrust::trust::State::Silent,
            "pause of {pause_seconds} s"
        );
    }
}

fn assert_all_correct(arguments: &str) {
    let evaluation = edgetrust(&format!(
        "evaluate noise false-data healthy --quick --runs 1 {arguments}"
    ))
    .expect_json();
    for row in get_array(&evaluation["scenarios"]) {
        assert!(
            row["cases"].is_u64() && row["caught"] == row["cases"],
            "{arguments}: {row}"
        );
        assert_eq!(row["wrong_quarantines"], 0, "{arguments}: {row}");
        assert_eq!(row["wrong_restrictions"], 0, "{arguments}: {row}");
        // The traffic checks' rare alerts do not depend on the payload.
        let is_traffic_alert = |alert: &serde_json::Value| {
            ["pattern:", "outlier:"]
                .iter()
                .any(|kind| alert["reason"].as_str().unwrap().starts_with(kind))
        };
        assert!(
            get_array(&row["mistakes"]).iter().all(is_traffic_alert),
            "{arguments}: {row}"
        );
    }
}

#[test]
fn every_dialect_gives_same_verdicts() {
    for dialect in Dialect::VARIANTS {
        assert_all_correct(&format!("--dialect {dialect} --unit mixed"));
        assert_all_correct(&format!(
            "--dialect {dialect} --unit mixed --devices 7 --sensors-per-device 3"
        ));
    }
}

#[test]
fn hub_of_500_sensors_has_every_measurement_judged() {
    let mut harness = EngineHarness::new("");
    for _ in 0..3 {
        for id in 0..500 {
            let payload = format!(
                r#"{{"id":{id},"battery":97,"voltage":2995,"linkquality":80,"temperature":21,"humidity":40}}"#
            );
            harness.post(SUBJECT, "events", payload.as_bytes());
            harness.advance_ms(10);
        }
    }
    harness.engine.flush_queues();
    let streams = harness.engine.explain("10.0.1.1").unwrap().streams;
    assert_eq!(streams.iter().filter(|stream| stream.judged).count(), 1000);
}

/// How one device writes a temperature.
#[derive(Clone, Copy, Debug)]
struct Notation {
    key: &'static str,
    unit: &'static str,
    encoding: Encoding,
}

#[derive(Clone, Copy, Debug, VariantArray)]
enum Encoding {
    JsonWithUnitKey,
    JsonWithSuffix,
    JsonString,
    Senml,
    TaggedCbor,
    Text,
    TextWithDecimalComma,
}

impl Notation {
    fn encode_value(self, celsius: f64) -> Vec<u8> {
        let Self {
            key,
            unit,
            encoding,
        } = self;
        let value = match unit {
            "F" => to_fahrenheit(celsius),
            "K" => celsius + 273.15,
            _ => celsius,
        };
        let text = match encoding {
            Encoding::JsonWithUnitKey => {
                format!(r#"{{"probe":{{"{key}":{value:.2}}},"TempUnit":"{unit}"}}"#)
            }
            Encoding::JsonWithSuffix => format!(r#"{{"{key}_{unit}":{value:.2}}}"#),
            Encoding::JsonString => format!(r#"{{"{key}":"{value:.2} °{unit}"}}"#),
            Encoding::Senml => {
                format!(r#"[{{"bn":"dev:","bt":9,"n":"{key}","u":"{unit}","v":{value:.2}}}]"#)
            }
            Encoding::Text => format!("{key}={value:.2}{unit}"),
            Encoding::TextWithDecimalComma => format!("{key}: {value:.2} {unit}").replace('.', ","),
            Encoding::TaggedCbor => {
                let key = format!("{key}_{unit}");
                let header = [0xd9, 0xd9, 0xf7, 0xa1, 0x60 | key.len() as u8];
                return [
                    &header,
                    key.as_bytes(),
                    &[0xfa],
                    &(value as f32).to_be_bytes(),
                ]
                .concat();
            }
        };
        text.into_bytes()
    }
}

/// Returns the device, event kind and finding kind of each alert. Device 0 has `step` and `noise`.
fn collect_verdicts(
    notations: &[Notation],
    step: f64,
    noise: f64,
) -> Vec<(String, EventKind, String)> {
    let mut harness = EngineHarness::new("");
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    for round in 0..ROUND_COUNT {
        for (device, notation) in (0..).zip(notations) {
            let mut celsius = get_temperature(device, round);
            if device == 0 && round >= EVENT_ROUND {
                celsius += step + noise * rng.random_range(-1.0..1.0);
            }
            harness.post(
                Host::numbered(257 + device),
                "room",
                &notation.encode_value(celsius),
            );
        }
        harness.advance_ms(2000);
    }
    let summarize = |alert: Event| {
        (
            alert.device,
            alert.event,
            alert.reason.split(':').next().unwrap().into(),
        )
    };
    poll_alerts(&mut harness)
        .into_iter()
        .map(summarize)
        .collect()
}

fn arbitrary_notation() -> impl Strategy<Value = Notation> {
    const KEYS: [&str; 8] = [
        "temperature",
        "Temperature",
        "TEMP",
        "temp1",
        "roomTemperature",
        "room-temp",
        "airtemp",
        "temperature_inside",
    ];
    let select = prop::sample::select;
    (
        select(&KEYS[..]),
        select(&["C", "F", "K"][..]),
        prop::sample::select(Encoding::VARIANTS),
    )
        .prop_map(|(key, unit, encoding)| Notation {
            key,
            unit,
            encoding,
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, ..Default::default() })]

    #[test]
    fn verdict_is_independent_of_unit_encoding_and_spelling(
        notations in prop::array::uniform9(arbitrary_notation()),
        (step, noise, expected_event) in prop::sample::select(&[
            (0.0, 0.0, None),
            (0.7, 0.0, None),
            (3.0, 0.0, Some(EventKind::Suspect)),
            (-4.5, 0.0, Some(EventKind::Suspect)),
            (6.0, 0.0, Some(EventKind::Quarantined)),
            (-15.0, 0.0, Some(EventKind::Quarantined)),
            (0.0, 4.0, Some(EventKind::Quarantined)),
        ][..]),
    ) {
        let reference = Notation { key: "temperature", unit: "C", encoding: Encoding::JsonWithSuffix };
        let expected = collect_verdicts(&[reference; 9], step, noise);
        prop_assert_eq!(expected.last().map(|verdict| verdict.1), expected_event);
        prop_assert_eq!(collect_verdicts(&notations, step, noise), expected);
    }
}
