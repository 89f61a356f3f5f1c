//! The response to each kind of evidence, and the settings and commands that adjust it.

use edgetrust::packet::{Direction, InterfaceId, RingCounts, RingId, TcpFlags};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::trust::State;

use crate::support::engine_harness::{EngineHarness, build_connection};
use crate::support::site::{
    DEVICES, OFFENDER, ROUTER, run_port_scan, run_rounds, start_site, start_stable_site,
};

fn run_arp_sweep(harness: &mut EngineHarness) {
    for number in 100..250 {
        let target = Host::BROADCAST.at(Host::numbered(number).addr);
        harness.send(OFFENDER, target, TransportPayload::NeighborQuery);
        harness.advance_ms(10);
    }
    harness.advance_ms(2000);
}

#[test]
fn max_response_lowers_the_response() {
    for (response, expected) in [
        ("suspect", State::Suspect),
        ("restricted", State::Restricted),
        ("quarantined", State::Quarantined),
    ] {
        let mut harness = start_site(&format!("[max-response]\nscan = '{response}'"));
        run_port_scan(&mut harness, OFFENDER);
        assert_eq!(harness.device(OFFENDER).state, expected);
    }
}

#[test]
fn exemption_covers_only_its_destinations() {
    for (destination, expected) in [(DEVICES[0], false), (DEVICES[1], true)] {
        let mut harness = start_site(&format!(
            "[[excuse]]\ndevices = ['{}']\nfrom = ['scan']\ndestinations = ['{}/32']",
            OFFENDER.mac, destination.addr
        ));
        run_port_scan(&mut harness, OFFENDER);
        assert_eq!(harness.device(OFFENDER).is_contained(), expected);
    }
}

#[test]
fn release_accepts_the_behavior_beyond_the_grace_period() {
    let mut harness = start_site("");
    run_port_scan(&mut harness, OFFENDER);
    assert_eq!(harness.device(OFFENDER).state, State::Quarantined);
    harness.engine.release(&OFFENDER.mac.to_string()).unwrap();
    run_rounds(&mut harness, 180, 60_000);
    run_port_scan(&mut harness, OFFENDER);
    assert!(!harness.device(OFFENDER).is_contained());
}

#[test]
fn quarantine_lasts_while_the_same_targets_are_scanned() {
    let mut harness = start_site("");
    for round in 0..100 {
        run_port_scan(&mut harness, OFFENDER);
        run_rounds(&mut harness, 1, 15_000);
        assert_eq!(
            harness.device(OFFENDER).state,
            State::Quarantined,
            "round {round}"
        );
    }
    run_rounds(&mut harness, 30, 60_000);
    assert!(!harness.device(OFFENDER).is_contained());
}

#[test]
fn subnet_sweep_restricts_only_a_stable_device() {
    let mut learning = start_site("");
    run_arp_sweep(&mut learning);
    assert_eq!(learning.device(OFFENDER).state, State::Suspect);

    let mut stable = start_stable_site("");
    // The tap shows the replies of hosts other than the router.
    stable.send(
        DEVICES[1],
        Host::BROADCAST.at(DEVICES[0].addr),
        TransportPayload::NeighborQuery,
    );
    stable.send(DEVICES[0], DEVICES[1], TransportPayload::NeighborReply);
    run_arp_sweep(&mut stable);
    assert_eq!(stable.device(OFFENDER).state, State::Restricted);
}

#[test]
fn approve_accepts_a_new_endpoint() {
    let mut harness = start_stable_site("");
    let server = ROUTER.remote(9).with_port(4444);
    harness.connect(OFFENDER.with_port(30_000), server);
    run_rounds(&mut harness, 1, 20_000);
    assert_eq!(harness.device(OFFENDER).state, State::Suspect);
    harness.engine.approve(&OFFENDER.mac.to_string()).unwrap();
    for port in 30_001..30_020 {
        harness.connect(OFFENDER.with_port(port), server);
        run_rounds(&mut harness, 1, 60_000);
        assert!(harness.device(OFFENDER).state > State::Suspect);
    }
}

#[test]
fn confined_group_is_restricted_once_stable() {
    let config = format!(
        "[[group]]\nname = 'locks'\ndevices = ['{}']\nconfine = 'profile'",
        OFFENDER.mac
    );
    assert!(!start_site(&config).device(OFFENDER).is_contained());
    let harness = start_stable_site(&config);
    assert_eq!(harness.device(OFFENDER).state, State::Restricted);
    assert_eq!(harness.engine.get_blocks().len(), 1);
}

#[test]
fn admission_restricts_a_new_device_until_approved() {
    let mut harness = start_site("admission = true");
    run_rounds(&mut harness, 60, 60_000);
    let newcomer = Host::numbered(77);
    for port in 30_000..30_020 {
        harness.connect(newcomer.with_port(port), ROUTER.remote(1).with_port(443));
        run_rounds(&mut harness, 1, 10_000);
    }
    assert_eq!(harness.device(newcomer).state, State::Restricted);
    assert_eq!(harness.engine.get_blocks().len(), 1);
    harness.engine.approve(&newcomer.mac.to_string()).unwrap();
    assert!(harness.engine.get_blocks().is_empty());
}

#[test]
fn flood_does_not_widen_the_expected_range() {
    let mut harness = start_site("");
    run_rounds(&mut harness, 600, 1000);
    let get_expected = |harness: &EngineHarness| {
        let explanation = harness.engine.explain(&OFFENDER.mac.to_string()).unwrap();
        let checks = serde_json::to_value(explanation).unwrap()["checks"].clone();
        let outlier = crate::support::get_array(&checks)
            .iter()
            .find(|check| check["check"] == "outlier")
            .cloned();
        outlier.unwrap()["expected"].as_str().unwrap().to_owned()
    };
    let get_upper_bound =
        |expected: String| expected.rsplit(' ').next().unwrap().parse::<f32>().unwrap();
    let before = get_upper_bound(get_expected(&harness));
    // It ramps up for a minute, and lasts for ten.
    for second in 0..660 {
        for _ in 0..(second * second / 10).min(400) {
            harness.send_syn(OFFENDER.with_port(30_000), ROUTER.remote(1).with_port(443));
        }
        run_rounds(&mut harness, 1, 1000);
    }
    assert!(harness.device(OFFENDER).is_contained());
    run_rounds(&mut harness, 2400, 1000);
    assert!(!harness.device(OFFENDER).is_contained());
    let after = get_upper_bound(get_expected(&harness));
    assert!(after < 1.2 * before, "{before} became {after}");
}

/// Makes `OFFENDER` contact 400 ports in 4 s, while the ring of `interface` drops `dropped_count`
/// of each 100 packets. An `is_answered` contact is a whole connection, of which nine in ten lose
/// their replies.
fn is_contained_during_loss(interface: u16, dropped_count: u64, is_answered: bool) -> bool {
    let mut harness = start_site("");
    let ring = RingId {
        interface: Some(InterfaceId(interface)),
        direction: Direction::Unknown,
    };
    let counts = RingCounts {
        captured_count: 100 - dropped_count,
        dropped_count,
    };
    for port in 1..=400 {
        let packets = build_connection(OFFENDER.with_port(50_000), DEVICES[0].with_port(port));
        for (from, to, payload) in &packets[..if is_answered { packets.len() } else { 1 }] {
            if from.mac == OFFENDER.mac || port % 10 == 0 {
                harness.send(*from, *to, *payload);
            }
        }
        harness.advance_ms(10);
        harness.engine.record_ring_counts(ring, counts, harness.now);
    }
    harness.advance_ms(2000);
    harness.device(OFFENDER).is_contained()
}

#[test]
fn capture_drops_hide_a_scan_only_when_they_explain_it() {
    assert!(is_contained_during_loss(0, 60, false));
    assert!(is_contained_during_loss(1, 100, false));
    assert!(!is_contained_during_loss(0, 95, false));
}

#[test]
fn capture_drops_do_not_turn_connections_into_a_scan() {
    assert!(!is_contained_during_loss(0, 40, true));
}

#[test]
fn replies_to_uncaptured_requests_are_no_scan_unless_refused() {
    let syn_ack = TransportPayload::bare(TcpFlags::SYN_ACK, 1, 2);
    let datagram = TransportPayload::Udp(&[0; 40]);
    for (payload, ports, is_refused, expected) in [
        (syn_ack, 2000..2200, false, false),
        (datagram, 40_000..40_200, false, false),
        (syn_ack, 2000..2200, true, true),
        (datagram, 2000..2200, false, true),
    ] {
        let mut harness = start_site("");
        let server = OFFENDER.with_port(53);
        for port in ports.clone() {
            let client = DEVICES[0].with_port(port);
            harness.send(server, client, payload);
            if is_refused {
                harness.send(client, server, TransportPayload::bare(TcpFlags::RST, 2, 0));
            }
            harness.advance_ms(100);
        }
        assert_eq!(
            harness.device(OFFENDER).is_contained(),
            expected,
            "{ports:?}, refused: {is_refused}"
        );
    }
}

#[test]
fn remote_sweep_from_a_service_port_is_a_scan() {
    let mut harness = start_site("");
    for number in 100..200 {
        let target = ROUTER.remote(number).with_port(53_413);
        harness.send(
            OFFENDER.with_port(53),
            target,
            TransportPayload::Udp(&[0; 40]),
        );
        run_rounds(&mut harness, 1, 100);
    }
    assert_eq!(harness.device(OFFENDER).state, State::Quarantined);
}

#[test]
fn poller_of_many_controllers_alerts_only_on_a_new_operation() {
    let mut harness = start_site("");
    let send_request = |harness: &mut EngineHarness, number: u32, function_code: u8| {
        let client = OFFENDER.with_port(10_000 + (harness.now.secs() % 50_000) as u16);
        let controller = Host::numbered(300 + number).with_port(502);
        for (from, to, payload) in &build_connection(client, controller)[..3] {
            harness.send(*from, *to, *payload);
        }
        let payload = &[0, 1, 0, 0, 0, 6, 1, function_code, 0, 0, 0, 1];
        harness.send(
            client,
            controller,
            TransportPayload::Tcp {
                flags: TcpFlags::PUSH_ACK,
                seq: 2,
                ack: 2,
                payload,
            },
        );
    };
    let has_alert = |harness: &mut EngineHarness| {
        harness.advance_ms(1000);
        let events = harness.engine.poll_events();
        events
            .iter()
            .any(|event| event.reason.starts_with("new-operation"))
    };
    for _ in 0..100 {
        for number in 0..200 {
            send_request(&mut harness, number, 3);
        }
        run_rounds(&mut harness, 1, 60_000);
    }
    assert!(!has_alert(&mut harness));
    send_request(&mut harness, 150, 6);
    assert!(has_alert(&mut harness));
}

#[test]
fn burst_that_drifts_across_a_slot_boundary_is_not_restricted() {
    let mut harness = EngineHarness::new("");
    let broker = ROUTER.remote(1).with_port(8883);
    let hosts = Vec::from_iter((10..20).map(|number| Host::numbered(number).with_port(40_000)));
    for &host in &hosts {
        harness.connect(host, broker);
    }
    harness.advance_ms(1000);
    let payload = TransportPayload::Tcp {
        flags: TcpFlags::PUSH_ACK,
        seq: 102,
        ack: 102,
        payload: &[0x17; 100],
    };
    // Each round is a burst of four records. After 80 minutes, half of the first device's are early.
    for round in 0..2600 {
        let early_count = if round < 2400 { 0 } else { 2 };
        harness.advance_ms(1980);
        for _ in 0..early_count {
            harness.send(hosts[0], broker, payload);
        }
        harness.advance_ms(20);
        for host in hosts[1..].repeat(4) {
            harness.send(host, broker, payload);
        }
        for _ in early_count..4 {
            harness.send(hosts[0], broker, payload);
        }
        assert!(harness.engine.get_blocks().is_empty(), "round {round}");
    }
}
