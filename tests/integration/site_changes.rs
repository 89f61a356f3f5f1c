//! Changes to a site or its capture that look like a stable device's own, and the attacks like them.

use edgetrust::engine::EventKind;
use edgetrust::packet::TcpFlags;
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::simulate::messages::{encode_dhcp_ack, encode_dns_exchange};
use edgetrust::trust::State;

use crate::support::engine_harness::{EngineHarness, SERVER};
use crate::support::site::{DEVICES, OFFENDER, ROUTER, run_rounds, start_site, start_stable_site};

#[test]
fn retries_to_a_new_server_are_no_beacon() {
    let mut harness = start_stable_site("");
    let server = ROUTER.remote(9).with_port(8443);
    harness.connect(OFFENDER.with_port(30_000), server);
    for port in 30_001..30_040 {
        run_rounds(&mut harness, 1, 5000);
        harness.send_syn(OFFENDER.with_port(port), server);
    }
    assert!(!harness.device(OFFENDER).is_contained());
}

const CLOUD_NAME: &str = "cloud.example.com";

fn resolve_name(harness: &mut EngineHarness, resolver: Host, name: &str, server: Host) {
    let [query, response] = encode_dns_exchange(1, name, 1, Some(server.addr));
    let client = OFFENDER.with_port(40_000 + (harness.now.secs() % 20_000) as u16);
    harness.send(
        client,
        resolver.with_port(53),
        TransportPayload::Udp(&query),
    );
    harness.send(
        resolver.with_port(53),
        client,
        TransportPayload::Udp(&response),
    );
}

/// Returns a stable site whose offender has resolved its remote server through the router.
fn start_site_with_named_server() -> EngineHarness {
    let mut harness = start_site("");
    resolve_name(&mut harness, ROUTER, CLOUD_NAME, ROUTER.remote(1));
    run_rounds(&mut harness, 2 * 24 * 60, 60_000);
    harness
}

#[test]
fn new_resolver_restricts_only_if_it_is_asked_for_no_known_name() {
    let resolver = ROUTER.remote(53);
    let moved_server = ROUTER.remote(9).with_port(443);
    for (dhcp_server, name, expected) in [
        (Some(ROUTER), CLOUD_NAME, State::Trusted),
        (Some(DEVICES[0]), CLOUD_NAME, State::Suspect),
        (None, CLOUD_NAME, State::Suspect),
        (None, "other.example.net", State::Restricted),
    ] {
        let mut harness = start_site_with_named_server();
        if let Some(server) = dhcp_server {
            let ack = encode_dhcp_ack(OFFENDER.mac, OFFENDER.addr, ROUTER.addr, resolver.addr);
            harness.send(
                server.with_port(67),
                OFFENDER.with_port(68),
                TransportPayload::Udp(&ack),
            );
        }
        for port in 30_000..30_012 {
            resolve_name(&mut harness, resolver, name, moved_server);
            harness.connect(OFFENDER.with_port(port), moved_server);
            run_rounds(&mut harness, 1, 60_000);
        }
        assert_eq!(
            harness.device(OFFENDER).state,
            expected,
            "{dhcp_server:?}, {name}"
        );
    }
}

/// Connects to `server` at regular intervals, and returns the device's state.
fn run_check_ins(harness: &mut EngineHarness, server: Host) -> State {
    for port in 30_000..30_012 {
        harness.connect(OFFENDER.with_port(port), server);
        run_rounds(harness, 1, 60_000);
    }
    harness.device(OFFENDER).state
}

#[test]
fn unresolved_address_is_no_evidence_on_a_port_without_visible_lookups() {
    for (port, expected) in [(443, State::Suspect), (8443, State::Restricted)] {
        let mut harness = start_stable_site("");
        assert_eq!(
            run_check_ins(&mut harness, ROUTER.remote(9).with_port(port)),
            expected
        );
    }
}

#[test]
fn unresolved_address_is_no_evidence_after_a_capture_gap() {
    for (minutes_since_gap, expected) in [(1, State::Suspect), (10, State::Restricted)] {
        let mut harness = start_site_with_named_server();
        harness.engine.record_capture_gap(harness.now);
        run_rounds(&mut harness, minutes_since_gap, 60_000);
        assert_eq!(
            run_check_ins(&mut harness, ROUTER.remote(9).with_port(443)),
            expected
        );
    }
}

#[test]
fn replies_from_a_served_udp_port_are_no_beacon() {
    let mut harness = start_site("");
    let server = OFFENDER.with_port(123);
    let client = DEVICES[0].with_port(123);
    let message = TransportPayload::Udp(&[0; 48]);
    harness.send(client, server, message);
    harness.send(server, client, message);
    run_rounds(&mut harness, 2 * 24 * 60, 60_000);
    for _ in 0..12 {
        harness.send(server, client, message);
        run_rounds(&mut harness, 2, 60_000);
    }
    assert_eq!(harness.device(OFFENDER).state, State::Suspect);
}

#[test]
fn regular_subnet_broadcast_does_not_restrict() {
    let subnet_broadcast = Host::BROADCAST.at(Host::numbered(0xffff).addr);
    for (destination, expected) in [(subnet_broadcast, false), (DEVICES[0], true)] {
        let mut harness = start_stable_site("");
        for port in 30_000..30_012 {
            harness.send(
                OFFENDER.with_port(port),
                destination.with_port(6667),
                TransportPayload::Udp(&[0; 40]),
            );
            run_rounds(&mut harness, 1, 60_000);
        }
        assert_eq!(harness.device(OFFENDER).is_contained(), expected);
    }
}

fn build_segment(payload: &[u8]) -> TransportPayload<'_> {
    TransportPayload::Tcp {
        flags: TcpFlags::PUSH_ACK,
        seq: 2,
        ack: 2,
        payload,
    }
}

/// Makes `connection_count` connections of 1 KB to `server` in each of `window_count` windows.
fn run_uploads(
    harness: &mut EngineHarness,
    server: Host,
    connection_count: u16,
    window_count: u16,
) {
    for window in 0..window_count {
        for index in 0..connection_count {
            let client = OFFENDER.with_port(10_000 + window % 20 * connection_count + index);
            harness.connect(client, server);
            harness.send(client, server, build_segment(&[0x17; 1000]));
        }
        run_rounds(harness, 1, 10_000);
    }
}

#[test]
fn usual_traffic_to_a_moved_server_does_not_restrict() {
    let recorder = Host::numbered(30).with_port(7000);
    let other = Host::numbered(31).with_port(7000);
    for (server, expected) in [
        (other.at(recorder.addr), None),
        (other, Some("suspect")),
        (other.with_port(7001), Some("restricted")),
    ] {
        let mut harness = start_site("");
        run_uploads(&mut harness, recorder, 100, 40);
        run_rounds(&mut harness, 2 * 24 * 60, 60_000);
        harness.engine.poll_events();
        run_uploads(&mut harness, server, 100, 200);
        let worst_event = harness
            .engine
            .poll_events()
            .into_iter()
            .filter(|event| event.device == OFFENDER.mac.to_string())
            .filter(|event| {
                !event.reason.starts_with("outlier") && !event.reason.starts_with("pattern")
            })
            .map(|event| event.event.to_string())
            .filter(|kind| kind == "restricted" || kind == "suspect")
            .min();
        assert_eq!(worst_event.as_deref(), expected, "{server:?}");
    }
}

#[test]
fn server_of_a_resumed_flow_is_known_from_the_profiles() {
    for message in [build_segment(&[0; 40]), TransportPayload::Udp(&[0; 40])] {
        let mut harness = start_site("");
        let server = OFFENDER.with_port(20_001);
        harness.connect(DEVICES[0].with_port(50_000), server);
        harness.send(
            DEVICES[0].with_port(50_000),
            server,
            TransportPayload::Udp(&[0; 40]),
        );
        harness.send(
            server,
            DEVICES[0].with_port(50_000),
            TransportPayload::Udp(&[0; 40]),
        );
        run_rounds(&mut harness, 2 * 24 * 60, 60_000);
        let client = DEVICES[0].with_port(4097);
        for _ in 0..12 {
            harness.send(server, client, message);
            harness.send(client, server, message);
            run_rounds(&mut harness, 1, 60_000);
        }
        for host in [server, client] {
            assert!(
                harness.device(host).state > State::Suspect,
                "{:?}",
                harness.device(host)
            );
        }
    }
}

#[test]
fn attempts_to_a_fallback_server_restrict_only_while_the_uplink_works() {
    let fallback = ROUTER.remote(8).with_port(53);
    for is_outage in [true, false] {
        let mut harness = start_stable_site("");
        for port in 30_000..30_030 {
            harness.send(
                OFFENDER.with_port(port),
                fallback,
                TransportPayload::Udp(&[0; 40]),
            );
            if is_outage {
                harness.connect(DEVICES[0].with_port(port), SERVER.with_port(8883));
                harness.advance_ms(30_000);
            } else {
                run_rounds(&mut harness, 1, 30_000);
            }
        }
        for port in 31_000..31_003 {
            let client = OFFENDER.with_port(port);
            harness.send(client, fallback, TransportPayload::Udp(&[0; 40]));
            harness.send(fallback, client, TransportPayload::Udp(&[0; 40]));
            run_rounds(&mut harness, 1, 30_000);
        }
        let events = harness.engine.poll_events();
        let was_restricted = events
            .iter()
            .any(|event| event.event == EventKind::Restricted);
        assert_eq!(was_restricted, !is_outage);
    }
}

#[test]
fn new_time_queries_to_the_router_are_no_beacon() {
    for (server, expected) in [(ROUTER, false), (DEVICES[0], true)] {
        let mut harness = start_stable_site("");
        for port in 30_000..30_012 {
            let client = OFFENDER.with_port(port);
            harness.send(
                client,
                server.with_port(123),
                TransportPayload::Udp(&[0; 48]),
            );
            harness.send(
                server.with_port(123),
                client,
                TransportPayload::Udp(&[0; 48]),
            );
            run_rounds(&mut harness, 1, 60_000);
        }
        assert_eq!(harness.device(OFFENDER).is_contained(), expected);
    }
}

#[test]
fn stream_to_a_negotiated_port_is_no_upload() {
    let viewer = DEVICES[0];
    for (control_port, expected) in [(554, false), (80, true)] {
        let mut harness = start_stable_site("");
        harness.connect(viewer.with_port(50_000), OFFENDER.with_port(control_port));
        for _ in 0..40 {
            for _ in 0..100 {
                harness.send(
                    OFFENDER.with_port(6970),
                    viewer.with_port(50_002),
                    TransportPayload::Udp(&[0x47; 1316]),
                );
            }
            run_rounds(&mut harness, 1, 1000);
        }
        assert_eq!(harness.device(OFFENDER).is_contained(), expected);
    }
}

#[test]
fn passive_ftp_port_of_a_known_server_is_no_new_endpoint() {
    for (control_port, expected) in [(21, false), (80, true)] {
        let mut harness = start_site("");
        harness.connect(
            OFFENDER.with_port(30_000),
            DEVICES[0].with_port(control_port),
        );
        run_rounds(&mut harness, 2 * 24 * 60, 60_000);
        harness.connect(OFFENDER.with_port(30_001), DEVICES[0].with_port(61_234));
        run_rounds(&mut harness, 1, 20_000);
        for host in [OFFENDER, DEVICES[0]] {
            assert_eq!(harness.device(host).state == State::Suspect, expected);
        }
    }
}

#[test]
fn router_on_a_one_way_tap_is_no_scanner() {
    for (sender, expected) in [(ROUTER.remote(1), false), (ROUTER, true)] {
        let mut harness = EngineHarness::new("");
        for port in 20_000..20_100 {
            harness.send(
                sender.with_port(8443),
                DEVICES[0].with_port(port),
                TransportPayload::Udp(&[0; 40]),
            );
            harness.advance_ms(100);
        }
        assert_eq!(harness.device(ROUTER).is_contained(), expected);
    }
}
