//! Public captures and sensor recordings, whose sources `docs/detection.md` credits.
//!
//! They are read from the directory that `EDGETRUST_DATA` names.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::{Run, device, edgetrust, find_events, get_array, read, replay_readings};

const ALL_NETWORKS: &str = "--lan 0.0.0.0/0 --lan ::/0 --tunnel-peer 0.0.0.0/0 --tunnel-peer ::/0";

pub fn get_data_path(path: &str) -> PathBuf {
    PathBuf::from(
        std::env::var_os("EDGETRUST_DATA")
            .expect("EDGETRUST_DATA must name the directory of public data"),
    )
    .join(path)
}

fn run_tshark(name: &str, arguments: &str) -> String {
    Command::new("tshark")
        .args(["-n", "-T", "fields", "-r"])
        .arg(get_data_path("traffic").join(name))
        .args(arguments.split(' '))
        .expect_stdout()
}

fn replay_capture(name: &str) -> Value {
    edgetrust("replay")
        .arg(get_data_path("traffic").join(name))
        .expect_json()
}

#[test]
#[ignore = "needs the public data"]
fn capture_formats_match_tshark_totals_and_sources() {
    let table = read(get_data_path("formats/expected.tsv"));
    let rows = Vec::from_iter(
        table
            .lines()
            .skip(1)
            .map(|line| Vec::from_iter(line.split('\t'))),
    );
    assert!(rows.len() > 60);
    for row in rows {
        let summary = edgetrust(&format!("replay {ALL_NETWORKS}"))
            .arg(get_data_path("formats").join(row[0]))
            .expect_json();
        assert_eq!(
            [summary["packets"].to_string(), summary["bytes"].to_string()],
            row[2..4],
            "{}",
            row[0]
        );
        let is_host = |source: &&str| {
            source
                .parse::<std::net::IpAddr>()
                .is_ok_and(|ip| !ip.is_unspecified())
        };
        for source in row[4].split_whitespace().filter(is_host) {
            assert!(
                summary["devices"]
                    .to_string()
                    .contains(&format!("\"{source}\"")),
                "{source} in {}",
                row[0]
            );
        }
        assert!(
            find_events(&summary, "quarantined").is_empty(),
            "{}",
            row[0]
        );
    }
}

#[test]
#[ignore = "needs the public data"]
fn readings_match_tshark() {
    for (file, count, stream, first) in [
        (
            "mqtt311-json-multi-publish.pcap",
            126,
            "factory/line2/power",
            40.647,
        ),
        (
            "mqtt-bare-number-and-v5-synthetic.pcap",
            5,
            "sensors/humidity",
            60.0,
        ),
        (
            "coap-json-observe.pcap",
            12,
            "/factory/line1/temperature",
            73.249,
        ),
        ("coap-text-observe.pcap", 12, "/obs", 20.559_763),
        ("coap-lwm2m-json.pcap", 6, "/3/0/10", 102_172.0),
        ("modbus-function-codes.pcap", 23, "", 170.0),
    ] {
        let readings = replay_readings(&get_data_path("formats").join(file), ALL_NETWORKS);
        assert_eq!(readings.len(), count, "{file}: {readings:?}");
        assert_eq!(
            readings
                .iter()
                .find(|(name, _)| name.starts_with(stream))
                .unwrap()
                .1,
            first,
            "{file}"
        );
    }
    for file in [
        "mqtt5-publish-split.pcap",
        "mqtt-esp8266-lan.pcapng",
        "mqtt31-paho.pcap",
        "coap-block2.pcap",
    ] {
        assert_eq!(
            replay_readings(&get_data_path("formats").join(file), ALL_NETWORKS),
            [],
            "{file}"
        );
    }
}

#[test]
#[ignore = "needs the public data"]
fn home_capture_matches_tshark_counts_with_few_alerts() {
    let (name, mut counts) = ("benign-home-week.pcap.gz", BTreeMap::<String, u64>::new());
    run_tshark(name, "-e eth.src")
        .lines()
        .for_each(|mac| *counts.entry(mac.into()).or_default() += 1);
    let summary = replay_capture(name);
    assert_eq!((get_array(&summary["devices"]).len(), counts.len()), (5, 5));
    counts
        .iter()
        .for_each(|(mac, count)| assert_eq!(device(&summary, mac)["packets"], *count));
    assert!(find_events(&summary, "quarantined").is_empty());
    assert!(find_events(&summary, "suspect").len() + find_events(&summary, "silent").len() <= 5);
}

#[test]
#[ignore = "needs the public data"]
fn benign_captures_cause_no_quarantine() {
    let setups = std::fs::read_dir(get_data_path("traffic/benign-setup"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let others = [
        "benign-plug-lifecycle",
        "mqtt-lying-node",
        "modbus-register-sweep",
    ];
    for path in setups.chain(others.map(|name| get_data_path(&format!("traffic/{name}.pcap.gz")))) {
        edgetrust("replay --fail-on-quarantine")
            .arg(path)
            .expect_stdout();
    }
}

#[test]
#[ignore = "needs the public data"]
fn attack_captures_quarantine_only_the_attacker() {
    let first_verdict = |summary: &Value, attacker: &str| {
        let verdicts = find_events(summary, "quarantined");
        assert!(
            verdicts.iter().all(|event| event["device"] == attacker),
            "{verdicts:?}"
        );
        verdicts[0]["time"].as_f64().unwrap()
    };
    let delay = first_verdict(
        &replay_capture("factory-scans.pcap.gz"),
        "00:24:9b:6d:b8:89",
    ) - 1_678_441_455.319;
    assert!((0.0..8.0).contains(&delay), "{delay}");
    let flood = "forged-syn-flood.pcap.gz";
    let flooder = "00:0c:29:e6:14:0d";
    let times = run_tshark(flood, &format!("-e frame.time_epoch -Y eth.src=={flooder}"));
    let delay = first_verdict(&replay_capture(flood), flooder)
        - times.lines().next().unwrap().parse::<f64>().unwrap();
    assert!((0.0..3.0).contains(&delay), "{delay}");
}

#[test]
#[ignore = "needs the public data"]
fn late_timestamps_and_replies_from_a_second_mac_cause_no_alert() {
    let summary = edgetrust("replay")
        .arg(get_data_path("attacks/dns-lookups.pcap.gz"))
        .expect_json();
    for kind in ["quarantined", "restricted", "suspect", "silent"] {
        assert_eq!(find_events(&summary, kind).len(), 0, "{kind}");
    }
}

#[test]
#[ignore = "needs the public data"]
fn healthy_recordings_cause_no_quarantine() {
    for (files, devices) in [
        ("berkeley-rooms", 23),
        ("telosb-events.csv.gz", 4),
        ("telosb-events.csv.gz", 12),
        ("office.csv.gz", 1),
    ] {
        let arguments = format!("evaluate healthy --quick --runs 1 --devices {devices} --csv");
        let row = &edgetrust(&arguments)
            .arg(get_data_path("sensors").join(files))
            .expect_json()["scenarios"][0];
        assert_eq!(row["wrong_quarantines"], 0, "{row}");
        assert_eq!(row["wrong_restrictions"], 0, "{row}");
    }
}

#[test]
#[ignore = "needs the public data"]
fn attacks_on_recordings_are_detected_without_wrong_quarantine() {
    let arguments =
        "evaluate noise faint-noise false-data --quick --runs 20 --seed 500 --devices 23 --csv";
    for row in get_array(
        &edgetrust(arguments)
            .arg(get_data_path("sensors/berkeley-rooms"))
            .expect_json()["scenarios"],
    ) {
        assert!(
            row["share_caught"].as_f64() >= Some(0.95) && row["wrong_quarantines"] == 0,
            "{row}"
        );
    }
}
