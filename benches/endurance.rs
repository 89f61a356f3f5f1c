//! Hostile loads and a month of churn, each in a process of its own under a memory cap.
//!
//! After each, a known device must still be in the device table, and a scan by it must still be stopped.

#[path = "../tests/integration/support/engine_harness.rs"]
#[expect(
    dead_code,
    reason = "the integration tests use the rest of the harness"
)]
mod engine_harness;

use std::process::Command;

use edgetrust::packet::TcpFlags;
use edgetrust::platform::clock;
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::trust::State;
use rustix::process::{Resource, Rlimit, setrlimit};

use self::engine_harness::{EngineHarness, SERVER};

const MEMORY_LIMIT_MEGABYTES: u64 = 384;
const KNOWN: Host = Host::numbered(257);
const HOSTILE: Host = Host::numbered(258);
const SYN: TransportPayload<'_> = TransportPayload::bare(TcpFlags::SYN, 1, 0);

/// A name, how many steps it has, and one step.
type Load = (&'static str, u32, fn(&mut EngineHarness, u32));

const LOADS: [Load; 6] = [
    ("random MACs", 10_000_000, |harness, n| {
        harness.send(
            Host::numbered(0x1_0000 + n).with_port(9),
            SERVER.with_port(80),
            SYN,
        )
    }),
    ("half-open connections", 1_000_000, |harness, n| {
        harness.send(
            HOSTILE.with_port(n as u16),
            SERVER.with_port(1 + (n >> 16) as u16),
            SYN,
        )
    }),
    ("unique topics", 3_000_000, |harness, n| {
        harness.post(Host::numbered(300 + n % 5000), &n.to_string(), b"1")
    }),
    ("NaN and 1e308", 1_000_000, |harness, n| {
        harness.post(
            HOSTILE,
            "temperature",
            [&b"[NaN,1e308]"[..], b"[1e999,-1e308]"][n as usize % 2],
        )
    }),
    ("deep JSON", 20_000, |harness, _| {
        harness.post(HOSTILE, "t", &[b'['; 60_000])
    }),
    ("30 days of churn", 30 * 1440, simulate_churn_minute),
];

/// One minute of 200 sensors, each of which is replaced after a day.
fn simulate_churn_minute(harness: &mut EngineHarness, minute: u32) {
    for index in 0..200 {
        let host = Host::numbered(1000 + index + 200 * ((minute + 7 * index) / 1440));
        let noise = (minute * 7919 + index * 104_729).wrapping_mul(0x9e37_79b9) >> 29;
        harness.post(
            host,
            "climate",
            format!("{{\"temperature\":21.{noise}}}").as_bytes(),
        );
        harness.advance_ms(300);
    }
    drop(harness.engine.poll_events());
    if (minute + 1).is_multiple_of(10 * 1440) {
        println!(
            "  day {}: {} devices, {} MB",
            (minute + 1) / 1440,
            harness.engine.device_count(),
            read_peak_megabytes()
        );
    }
}

fn main() {
    let Some(&(name, steps, step)) = LOADS
        .iter()
        .find(|load| std::env::args().any(|word| word == load.0))
    else {
        let run_load = |load: &Load| {
            Command::new(std::env::current_exe().unwrap())
                .arg(load.0)
                .status()
                .unwrap()
                .success()
        };
        return assert!(LOADS.iter().all(run_load));
    };
    setrlimit(
        Resource::Data,
        Rlimit {
            current: Some(MEMORY_LIMIT_MEGABYTES << 20),
            maximum: None,
        },
    )
    .unwrap();
    let mut harness = EngineHarness::new("forget-after = '2d'");
    let started = clock::get_uptime();
    harness.engine.set_gateway(Default::default());
    for _ in 0..100 {
        harness.post(KNOWN, "t", b"1");
        harness.advance_ms(1000);
    }
    for n in 0..steps {
        step(&mut harness, n);
        if n.is_multiple_of(100) {
            harness.post(KNOWN, "t", b"1");
            harness.advance_ms(1);
        }
    }
    let overview = harness.engine.get_overview();
    let peak = read_peak_megabytes();
    assert!(
        harness.device(KNOWN).packets > 100 && harness.device(KNOWN).state != State::Quarantined
    );
    for port in 1..3000 {
        harness.send(KNOWN.with_port(9), SERVER.with_port(port), SYN);
        harness.advance_ms(5);
    }
    assert_eq!(harness.device(KNOWN).state, State::Quarantined, "{name}");
    let full_tables = Vec::from_iter(
        overview
            .rejected_count
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(table, _)| *table),
    );
    println!(
        "{name}: {steps} steps in {:.1} s, {peak} MB, full tables {full_tables:?}",
        clock::get_uptime().secs_since(started)
    );
}

fn read_peak_megabytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        / 1024
}
