//! A small site of healthy devices around an engine.

use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::types::endpoint::ProfileStatus;

use super::engine_harness::{EngineHarness, SERVER};

pub const ROUTER: Host = Host::numbered(1);
pub const DEVICES: [Host; 4] = [
    Host::numbered(10),
    Host::numbered(11),
    Host::numbered(12),
    Host::numbered(13),
];
/// The device that a test makes misbehave.
pub const OFFENDER: Host = Host::numbered(66);

/// Returns an engine that has seen every host resolve the router and use its usual servers.
pub fn start_site(config: &str) -> EngineHarness {
    let mut harness = EngineHarness::new(&format!("lan = ['10.0.0.0/16']\n{config}"));
    for host in DEVICES.into_iter().chain([SERVER, OFFENDER]) {
        harness.send(
            host,
            Host::BROADCAST.at(ROUTER.addr),
            TransportPayload::NeighborQuery,
        );
        harness.send(ROUTER, host, TransportPayload::NeighborReply);
    }
    run_rounds(&mut harness, 3, 1000);
    harness
}

/// Like [`start_site`], after two days of healthy traffic.
pub fn start_stable_site(config: &str) -> EngineHarness {
    let mut harness = start_site(config);
    run_rounds(&mut harness, 2 * 24 * 60, 60_000);
    assert_eq!(harness.device(OFFENDER).profile, ProfileStatus::Stable);
    harness
}

/// Runs `round_count` rounds of healthy traffic, with `interval_ms` after each.
pub fn run_rounds(harness: &mut EngineHarness, round_count: u32, interval_ms: u64) {
    for _ in 0..round_count {
        let port = 40_000 + (harness.now.micros() / 100_000 % 20_011) as u16;
        for host in DEVICES.into_iter().chain([OFFENDER]) {
            harness.connect(host.with_port(port), SERVER.with_port(8883));
            harness.connect(host.with_port(port), ROUTER.remote(1).with_port(443));
        }
        harness.advance_ms(interval_ms);
    }
}

/// Sends a SYN from `scanner` to each of 200 ports of the first device.
pub fn run_port_scan(harness: &mut EngineHarness, scanner: Host) {
    for port in 1..=200 {
        harness.send_syn(scanner.with_port(50_000), DEVICES[0].with_port(port));
        harness.advance_ms(5);
    }
    harness.advance_ms(2000);
}
