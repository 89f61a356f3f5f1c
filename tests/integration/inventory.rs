//! Types, new devices and changed fingerprints.

use std::collections::BTreeMap;
use std::io::Read;

use edgetrust::engine::{Baselines, Decisions, Engine, Event, EventKind, LabelKind};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::types::address::Mac;
use tempfile::TempDir;

use crate::public_data::get_data_path;
use crate::support::engine_harness::{EngineHarness, SERVER};
use crate::support::{Run, device, edgetrust, find_events, read, write};

const PLUG: (&str, &[u8]) = ("Acme Plug", &[1, 3, 6, 15]);
const LAPTOP: (&str, &[u8]) = ("MSFT 5.0", &[1, 28, 2, 121]);

/// Sends a DHCPREQUEST with a vendor class and a parameter list.
pub fn request_lease(
    harness: &mut EngineHarness,
    host: Host,
    (vendor_class, parameters): (&str, &[u8]),
) {
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&[1, 1, 6]);
    message[28..34].copy_from_slice(&host.mac.octets());
    message.extend([99, 130, 83, 99, 53, 1, 3]);
    for (code, value) in [(60, vendor_class.as_bytes()), (55, parameters)] {
        message.extend([code, value.len() as u8]);
        message.extend(value);
    }
    message.push(255);
    harness.send(
        host.with_port(68),
        SERVER.with_port(67),
        TransportPayload::Udp(&message),
    );
}

fn get_type(harness: &EngineHarness, number: u32) -> Option<String> {
    harness
        .device(Host::numbered(number))
        .device_type
        .map(|name| name.to_string())
}

fn poll_events(harness: &mut EngineHarness, kind: EventKind) -> Vec<Event> {
    let events = harness.engine.poll_events();
    events
        .into_iter()
        .filter(|event| event.event == kind)
        .collect()
}

fn build_site(config: &str) -> EngineHarness {
    let mut harness = EngineHarness::new(config);
    for (number, traits) in [(257, PLUG), (258, PLUG), (259, LAPTOP)] {
        request_lease(&mut harness, Host::numbered(number), traits);
        request_lease(&mut harness, Host::numbered(number), traits);
    }
    harness.advance_ms(400_000);
    harness
}

#[test]
fn matching_fingerprints_share_an_announced_or_configured_type() {
    let harness = build_site("");
    assert_eq!(get_type(&harness, 257).as_deref(), Some("Acme Plug"));
    assert_eq!(get_type(&harness, 258).as_deref(), Some("Acme Plug"));
    let mut harness = build_site("types = { '02:00:00:00:01:01' = 'plug' }");
    assert_eq!(get_type(&harness, 258).as_deref(), Some("plug"));
    assert_eq!(get_type(&harness, 259), None);
    assert_eq!(harness.device(Host::numbered(258)).role, "device");
    assert!(
        harness
            .engine
            .set_label("02:00:00:00:01:01", LabelKind::Type, "lamp")
            .is_err()
    );
}

#[test]
fn labels_and_fingerprints_survive_a_restart_and_a_reload() {
    let mut harness = build_site("");
    let config = harness.engine.config().clone();
    harness
        .engine
        .set_label("02:00:00:00:01:01", LabelKind::Type, "lamp")
        .unwrap();
    harness
        .engine
        .set_label("02:00:00:00:01:02", LabelKind::Name, "hall")
        .unwrap();
    assert!(
        harness
            .engine
            .set_label("02:00:00:00:01:03", LabelKind::Name, "Hall")
            .is_err()
    );
    let baselines =
        Baselines::decode(&harness.engine.finish_baselines(0, Default::default())).unwrap();
    let decisions = Decisions::decode(&harness.engine.save_decisions()).unwrap();
    let now = baselines.get_time();
    let mut engine = Engine::new(config.clone(), None);
    engine.restore(Some(baselines), Some(decisions), now);
    engine.reconfigure(config);
    assert_eq!(
        engine
            .explain("hall")
            .unwrap()
            .device
            .device_type
            .as_deref(),
        Some("lamp")
    );
    assert_eq!(engine.poll_events(), []);
}

#[test]
fn new_device_is_announced_only_after_the_first_minutes() {
    let mut harness = build_site("");
    assert_eq!(poll_events(&mut harness, EventKind::NewDevice), []);
    request_lease(&mut harness, Host::numbered(300), PLUG);
    harness.advance_ms(4000);
    let events = poll_events(&mut harness, EventKind::NewDevice);
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event.device)),
        ["02:00:00:00:01:2c"]
    );
    assert_eq!(
        events[0].details().device_type.as_deref(),
        Some("Acme Plug")
    );
}

#[test]
fn random_macs_are_summarized_and_hide_no_real_device() {
    let mut harness = build_site("");
    for step in 0..200 {
        for index in 0..10 {
            request_lease(
                &mut harness,
                Host::numbered(1000 + 10 * step + index),
                LAPTOP,
            );
        }
        harness.post(Host::numbered(300), "t", b"1");
        harness.advance_ms(500);
    }
    harness.advance_ms(900_000);
    let events = poll_events(&mut harness, EventKind::NewDevice);
    assert!(events.len() <= 3, "{events:?}");
    assert_eq!(events[0].device, "02:00:00:00:01:2c");
    let counts = events
        .iter()
        .filter_map(|event| event.reason.split(' ').next()?.parse::<u32>().ok());
    assert_eq!(counts.sum::<u32>(), 2000);
}

#[test]
fn known_mac_with_another_dhcp_client_alerts() {
    let mut harness = build_site("");
    request_lease(&mut harness, Host::numbered(257), PLUG);
    request_lease(&mut harness, Host::numbered(258), LAPTOP);
    harness.advance_ms(2000);
    let events = poll_events(&mut harness, EventKind::FingerprintChanged);
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event.device)),
        ["02:00:00:00:01:02"]
    );
}

#[test]
#[ignore = "needs the public data"]
fn three_examples_per_type_classify_nine_in_ten_captures() {
    let directory = TempDir::new().unwrap();
    let captures = TempDir::new().unwrap();
    let mut macs_by_type: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (index, line) in read(get_data_path("device-types/types.tsv"))
        .lines()
        .skip(1)
        .enumerate()
    {
        let [file, mac, type_name] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line} must have three fields");
        };
        let mut bytes = Vec::new();
        let compressed = std::fs::File::open(get_data_path("device-types").join(file)).unwrap();
        flate2::read::GzDecoder::new(compressed)
            .read_to_end(&mut bytes)
            .unwrap();
        // Most captures of a type show the same unit, so each gets its own MAC.
        let original = mac.parse::<Mac>().unwrap().octets();
        let mut replacement = original;
        replacement[3..].copy_from_slice(&[0xee, 0xee, index as u8]);
        for offset in Vec::from_iter(memchr::memmem::find_iter(&bytes, &original)) {
            bytes[offset..offset + 6].copy_from_slice(&replacement);
        }
        write(captures.path(), &format!("{index}.pcap"), bytes);
        macs_by_type
            .entry(type_name.into())
            .or_default()
            .push(Mac::at(&replacement, 0).unwrap().to_string());
    }
    for rotation in 0..5 {
        let mut config = String::from("forget-after = '3000d'\n[types]\n");
        let mut expected = Vec::new();
        for (type_name, macs) in &mut macs_by_type {
            macs.rotate_left(1);
            config.extend(
                macs[..3]
                    .iter()
                    .map(|mac| format!("'{mac}' = '{type_name}'\n")),
            );
            expected.extend(macs[3..].iter().map(|mac| (mac.clone(), type_name.clone())));
        }
        let summary = edgetrust("replay --config")
            .arg(write(directory.path(), "config", config))
            .arg(captures.path())
            .expect_json();
        let results = expected
            .iter()
            .map(|(mac, type_name)| (type_name, device(&summary, mac)["type"].clone()));
        let misses = Vec::from_iter(results.filter(|(type_name, actual)| actual != *type_name));
        eprintln!(
            "rotation {rotation}: {} of {} missed: {misses:?}",
            misses.len(),
            expected.len()
        );
        assert!(10 * misses.len() <= expected.len());
    }
}

#[test]
#[ignore = "needs the public data"]
fn repeated_setups_of_one_unit_do_not_change_its_fingerprint() {
    let summary = edgetrust("replay").args(list_captures()).expect_json();
    assert!(!find_events(&summary, "new-device").is_empty());
    let alerts = find_events(&summary, "fingerprint-changed");
    assert!(alerts.is_empty(), "{alerts:?}");
}

fn list_captures() -> Vec<std::path::PathBuf> {
    let table = read(get_data_path("device-types/types.tsv"));
    let files = table
        .lines()
        .skip(1)
        .filter_map(|line| line.split('\t').next());
    files
        .map(|file| get_data_path("device-types").join(file))
        .collect()
}
