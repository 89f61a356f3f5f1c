//! Verdicts on simulated packets.

use edgetrust::config::Config;
use edgetrust::engine::EventKind;
use edgetrust::packet::{LinkType, TcpFlags};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::trust::State;
use rand::{RngExt, SeedableRng};
use strum::VariantArray;

use crate::support::engine_harness::{EngineHarness, SERVER};
use crate::support::{Run, edgetrust, get_array};

#[test]
fn scenario_results_match_snapshot() {
    let scenarios = edgetrust::simulate::Scenario::VARIANTS
        .iter()
        .filter(|scenario| scenario.is_evaluated());
    let evaluation = edgetrust("evaluate --quick --runs 1 --seed 42")
        .args(scenarios.map(|scenario| scenario.to_string()))
        .expect_json();
    let row = |row: &serde_json::Value| {
        assert_eq!(row["wrong_quarantines"], 0, "{row}");
        assert_eq!(row["wrong_restrictions"], 0, "{row}");
        let name = row["scenario"].as_str().unwrap();
        let delay = row["median_delay_seconds"].as_f64().unwrap_or(0.0);
        format!(
            "{name:20} {} of {} after {delay:.0} s, {} false alerts\n",
            row["caught"], row["cases"], row["false_alerts"]
        )
    };
    insta::assert_snapshot!(String::from_iter(
        get_array(&evaluation["scenarios"]).iter().map(row)
    ));
}

#[test]
fn noise_and_false_data_are_detected_at_any_interval_with_forty_percent_attackers() {
    for interval in ["1s", "10m"] {
        let arguments = format!(
            "evaluate noise false-data --quick --runs 2 --devices 10,50 --attackers 40 --max-quarantined 100 --interval {interval}"
        );
        for row in get_array(&edgetrust(&arguments).expect_json()["scenarios"]) {
            assert!(
                row["share_caught"] == 1.0 && row["wrong_quarantines"] == 0,
                "{row}"
            );
            let get_delay = |unit: &str| row[format!("median_delay_{unit}")].as_f64().unwrap();
            assert!(
                get_delay("readings") <= 20.0 || get_delay("seconds") <= 30.0,
                "{row}"
            );
        }
    }
}

#[test]
fn tls_attacks_depend_on_outlier_and_pattern_checks() {
    let evaluation =
        edgetrust("evaluate tls-flood tls-sleepless --runs 1 --seed 7 --devices 14").expect_json();
    for (row, check) in get_array(&evaluation["scenarios"])
        .iter()
        .zip(["outlier", "pattern"])
    {
        assert_eq!(row["share_caught"], 1.0, "{row}");
        assert_eq!(row["without"][check]["caught"], 0, "{row}");
    }
}

#[test]
fn quarantine_limit_is_ten_percent_of_devices() {
    let row = &edgetrust("evaluate noise --quick --runs 1 --devices 100 --attackers 40")
        .expect_json()["scenarios"][0];
    assert_eq!((&row["cases"], &row["caught"]), (&40.into(), &10.into()));
}

#[test]
fn escalating_durations_reduce_on_off_attack_time() {
    let row = &edgetrust("evaluate on-off --quick --runs 1").expect_json()["scenarios"][0];
    assert!(
        4.0 * row["attack_seconds"].as_f64().unwrap()
            < row["fixed_terms"]["attack_seconds"].as_f64().unwrap()
    );
}

fn create_hosts(count: u32) -> Vec<Host> {
    (257..257 + count).map(Host::numbered).collect()
}

fn run_port_scan(harness: &mut EngineHarness, scanner: Host) {
    for port in 1..400 {
        harness.send(
            scanner.with_port(50_000),
            SERVER.with_port(port),
            TransportPayload::bare(TcpFlags::SYN, 1, 0),
        );
        harness.advance_ms(5);
    }
    harness.advance_ms(2000);
}

#[test]
fn exempt_scanner_is_not_quarantined() {
    let mut harness =
        EngineHarness::new("[[excuse]]\ndevices = ['10.0.1.1']\nfrom = ['scan', 'flood']");
    let states = create_hosts(2).into_iter().map(|host| {
        run_port_scan(&mut harness, host);
        harness.device(host).state
    });
    assert_eq!(
        Vec::from_iter(states),
        [State::Learning, State::Quarantined]
    );
}

#[test]
fn spoofing_subscriber_is_attributed_by_tunnel_id() {
    let mut harness = EngineHarness::new("tunnel-peers = ['10.0.0.0/24']");
    let hosts = create_hosts(2);
    let mut uplink = |teid: u32, from: Host, to: Host, payload: TransportPayload<'_>| {
        let mut bytes = Vec::new();
        edgetrust::simulate::frames::build_in_gtp(
            &mut bytes,
            (Host::numbered(3), Host::numbered(4)),
            teid,
            true,
            (from, to, payload),
        );
        harness.feed(LinkType::ETHERNET, &bytes, bytes.len());
        harness.advance_ms(3);
    };
    for port in 1..3000 {
        uplink(
            1,
            hosts[0].with_port(9),
            SERVER.with_port(9),
            TransportPayload::Udp(&[0x80; 20]),
        );
        let source = if port < 1000 {
            hosts[1].with_port(9)
        } else {
            hosts[0].with_port(50_000)
        };
        uplink(
            2,
            source,
            SERVER.with_port(port.max(999)),
            TransportPayload::bare(TcpFlags::SYN, 1, 0),
        );
        if port < 1000 {
            uplink(
                2,
                source,
                SERVER.with_port(999),
                TransportPayload::bare(TcpFlags::ACK, 2, 2),
            );
        }
    }
    let targets = Vec::from_iter(harness.engine.get_targets());
    assert!(
        matches!(
            targets[..],
            [edgetrust::engine::Target::Tunnel { teid: 2, .. }]
        ),
        "{targets:?}"
    );
}

#[test]
fn extreme_readings_do_not_corrupt_peer_baselines() {
    let mut harness = EngineHarness::new("");
    let hosts = create_hosts(9);
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(3);
    for round in 0..460 {
        harness.post(
            hosts[0],
            "temperature",
            ["1e308", "NaN", "-1e308", "1e-320", "inf"][round % 5].as_bytes(),
        );
        for (index, &host) in hosts.iter().enumerate().skip(1) {
            let size = if index == 1 && round > 400 { 5.0 } else { 0.05 };
            harness.post(
                host,
                "temperature",
                format!("{:.2}", 21.0 + rng.random_range(-size..size)).as_bytes(),
            );
        }
        harness.advance_ms(2000);
    }
    assert_eq!(harness.device(hosts[1]).state, State::Quarantined);
    assert!(
        hosts[2..]
            .iter()
            .all(|&host| harness.device(host).state == State::Trusted)
    );
}

#[test]
fn periodic_sensor_becomes_silent_and_recovers() {
    let mut harness = EngineHarness::new("");
    let hosts = create_hosts(8);
    let rounds = |harness: &mut EngineHarness, count: u32, first: usize| {
        for _ in 0..count {
            for &host in &hosts[first..] {
                harness.post(host, "t", b"1");
            }
            for _ in 0..30 {
                harness.advance_ms(1000);
            }
        }
        harness.device(hosts[0]).state
    };
    assert_eq!(rounds(&mut harness, 80, 0), State::Trusted);
    assert_eq!(rounds(&mut harness, 2, 1), State::Silent);
    assert_eq!(rounds(&mut harness, 1, 0), State::Silent);
    assert_eq!(rounds(&mut harness, 10, 0), State::Trusted);
}

/// The experiments of the RNNTM paper, in which every entity sends a heartbeat every 10 s.
mod random_neural_network {
    use super::*;

    struct Network(EngineHarness, Vec<Host>);

    impl Network {
        fn new_converged(size: u32) -> Self {
            let config = "[[group]]\nname = 'all'\ndevices = ['10.0.1.0/24']\nheartbeat = '10s'";
            let mut network = Self(EngineHarness::new(config), create_hosts(size));
            network.run_rounds(40, |_| true);
            network
        }

        /// Each entity's q after a round in which those that are `alive` have sent a message.
        fn run_round(&mut self, mut alive: impl FnMut(usize) -> bool) -> Vec<f32> {
            let Self(harness, hosts) = self;
            for (index, &host) in hosts.iter().enumerate() {
                if alive(index) {
                    harness.post(host, "t", b"1");
                }
            }
            for _ in 0..10 {
                harness.advance_ms(1000);
            }
            let q = |host: &Host| {
                harness.engine.get_metrics_by_name(&[&host.mac.to_string()])[0].rnn_trust
            };
            hosts.iter().map(q).collect()
        }

        fn run_rounds(&mut self, rounds: usize, alive: impl Fn(usize) -> bool) -> Vec<f32> {
            (0..rounds).map(|_| self.run_round(&alive)).last().unwrap()
        }
    }

    fn assert_near(q: f32, expected: f32) {
        assert!((q - expected).abs() < 0.002, "{q} against {expected}");
    }

    #[test]
    fn silenced_server_trust_drops_and_recovers() {
        let mut network = Network::new_converged(50);
        let q = network.run_rounds(5, |index| index > 0);
        assert_near(q[0], 0.2004);
        assert_near(q[1], 0.8716);
        assert_near(network.run_rounds(20, |_| true)[0], 0.8844);
    }

    #[test]
    fn five_silent_of_thirteen_match_reference_values() {
        let q = Network::new_converged(13).run_rounds(5, |index| index >= 5);
        assert_near(q[0], 0.2437);
        assert_near(q[12], 0.6865);
    }

    #[test]
    fn message_loss_lowers_trust_without_quarantine() {
        let mut network = Network::new_converged(50);
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
        let q = Vec::from_iter((0..200).flat_map(|_| network.run_round(|_| rng.random_bool(0.8))));
        let mean = q.iter().sum::<f32>() / q.len() as f32;
        eprintln!("mean q {mean:.3}");
        assert!(
            (0.35..0.65).contains(&mean) && q.iter().any(|q| *q < 0.3),
            "{mean}"
        );
        assert!(
            network
                .0
                .engine
                .poll_events()
                .iter()
                .all(|event| event.event != EventKind::Quarantined)
        );
    }
}

#[test]
fn pruning_preserves_labels_of_remaining_streams() {
    let mut harness = EngineHarness::new("");
    let host = Host::numbered(257);
    harness.post(host, "t", br#"{"a":1,"b":2,"c\nd":3,"e":4}"#);
    harness.engine.flush_queues();
    harness
        .engine
        .reconfigure(Config::parse("[readings]\nexclude = [\"* a\", \"* e\"]").unwrap());
    harness.post(host, "t", br#"{"a":5,"b":6,"c\nd":7,"f":8}"#);
    harness.engine.flush_queues();
    let streams = harness.engine.explain("10.0.1.1").unwrap().streams;
    let streams = Vec::from_iter(
        streams
            .iter()
            .map(|stream| (stream.stream.as_str(), stream.latest, stream.readings)),
    );
    assert_eq!(
        streams,
        [
            ("/t b", 6.0, 2),
            ("/t c\u{fffd}d", 7.0, 2),
            ("/t f", 8.0, 1)
        ]
    );
}
