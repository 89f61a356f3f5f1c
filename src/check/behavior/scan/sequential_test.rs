//! Sequential tests for port scans and for sweeps of one service (Jung et al. 2004).
//!
//! A benign first contact succeeds with probability θ0, and a scanner's with θ1. Each outcome adds
//! its log-likelihood ratio to a sum that restarts at zero (CUSUM), so earlier successes cannot hide
//! a later scan. There is one sum for each host and one for each port.

use std::collections::{BTreeMap, BTreeSet};

use super::{Contact, Entry, ScanContext, count_seconds};
use crate::types::address::Addr;
use crate::types::endpoint::{Cause, Transport};
use crate::types::ports;
use crate::types::time::Time;

/// The weight of a failure that has a plausible benign cause.
const REDUCED_WEIGHT: f32 = 0.25;
/// Remote contacts with so many distinct ports, that are a third of them, are peer-to-peer traffic.
const MIN_PEER_TO_PEER_PORTS: usize = 8;

/// The parameters of one sequential test.
#[derive(Clone, Copy)]
struct Test {
    /// θ0 and θ1.
    benign_success: f32,
    scanner_success: f32,
    /// The threshold, as a number of consecutive failures.
    failure_count: f32,
}

const PORT_SCAN: Test = Test {
    benign_success: 0.7,
    scanner_success: 0.1,
    failure_count: 30.0,
};
const ADMINISTRATION_SWEEP: Test = Test {
    benign_success: 0.8,
    scanner_success: 0.3,
    failure_count: 24.0,
};
const REMOTE_SWEEP: Test = Test {
    benign_success: 0.45,
    scanner_success: 0.05,
    failure_count: 50.0,
};

/// The state of one sequential test.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f32,
    start: Time,
    failure_count: usize,
    success_count: usize,
    last_port: u16,
}

impl Sum {
    fn add(&mut self, test: Test, entry: &Entry, failure_weight: f32, is_success: bool) {
        if self.value <= 0.0 {
            *self = Self {
                start: entry.last,
                ..Self::default()
            };
        }
        self.failure_count += usize::from(!entry.contact.is_success);
        self.success_count += usize::from(entry.contact.is_success);
        self.last_port = entry.contact.target.port;
        // The sum is in units of one failure.
        let failure_ratio = ((1.0 - test.scanner_success) / (1.0 - test.benign_success)).ln();
        let success_ratio = (test.scanner_success / test.benign_success).ln();
        self.value += if is_success {
            success_ratio / failure_ratio
        } else {
            failure_weight
        };
    }

    fn describe(&self, what: &str, now: Time) -> String {
        let count = self.failure_count + self.success_count;
        format!(
            "{count} new {what} in {} s, of which {} answered",
            count_seconds(self.start, now),
            self.success_count
        )
    }
}

/// Tests the ports of each host.
pub(super) fn find_port_scan(entries: &[Entry], scale: f32, now: Time) -> Option<(String, Cause)> {
    let mut sums: BTreeMap<(Addr, Transport), Sum> = BTreeMap::new();
    for entry in entries.iter().filter(|entry| !entry.contact.may_be_reply) {
        let Contact {
            target,
            is_success,
            is_remote,
            is_request,
            ..
        } = entry.contact;
        let Some(transport @ (Transport::Tcp | Transport::Udp)) = target.kind.get_transport()
        else {
            continue;
        };
        let sum = sums.entry((target.addr, transport)).or_default();
        // NAT traversal tries random high UDP ports of one remote host, but not consecutive ones.
        let weight =
            if is_remote && transport == Transport::Udp && !ports::is_udp_service_port(target.port)
            {
                if target.port.abs_diff(sum.last_port) == 1 {
                    REDUCED_WEIGHT / 2.0
                } else {
                    f32::EPSILON
                }
            } else if !is_request && ports::is_ephemeral_port(target.port) {
                REDUCED_WEIGHT
            } else {
                1.0
            };
        sum.add(PORT_SCAN, entry, weight, is_success);
    }
    let ((host, transport), sum) = sums
        .into_iter()
        .find(|(_, sum)| sum.value >= scale * PORT_SCAN.failure_count)?;
    let what = format!("{} ports of {host}", transport.to_string().to_uppercase());
    Some((
        sum.describe(&what, now),
        Cause {
            peer: Some(host),
            transport: Some(transport),
            ..Cause::default()
        },
    ))
}

/// Tests the hosts on each administration port, and the remote hosts on every other port.
pub(super) fn find_service_sweep(
    entries: &[Entry],
    context: ScanContext,
    scale: f32,
    now: Time,
) -> Option<(String, Cause)> {
    let mut sums: BTreeMap<(Transport, u16), (Test, Sum)> = BTreeMap::new();
    for entry in entries {
        let Contact {
            target,
            is_success,
            is_remote,
            is_resolved,
            ..
        } = entry.contact;
        let Some(transport) = target.kind.get_transport() else {
            continue;
        };
        if target.is_administration() {
            let (test, sum) = sums
                .entry((transport, target.port))
                .or_insert((ADMINISTRATION_SWEEP, Sum::default()));
            sum.add(
                *test,
                entry,
                1.0,
                is_success && !target.is_legacy_administration(),
            );
        } else if is_remote && entry.last <= context.uplink_end {
            let (test, sum) = sums
                .entry((transport, target.port))
                .or_insert((REMOTE_SWEEP, Sum::default()));
            sum.add(
                *test,
                entry,
                if is_resolved { REDUCED_WEIGHT } else { 1.0 },
                is_success,
            );
        }
    }
    let (&(transport, port), (_, sum)) = sums.iter().find(|&(&(_, port), (test, sum))| {
        sum.value >= scale * test.failure_count
            && (ports::is_udp_service_port(port)
                || ports::is_administration_port(port)
                || !is_peer_to_peer(entries))
    })?;
    let what = format!("addresses {}", transport.describe_port(port));
    let cause = Cause {
        transport: Some(transport),
        port: (transport != Transport::Icmp).then_some(port),
        ..Cause::default()
    };
    Some((sum.describe(&what, now), cause))
}

/// Peers listen on ports of their own choice. Only answers count, since a scanner could add
/// attempts to random ports as a disguise.
fn is_peer_to_peer(entries: &[Entry]) -> bool {
    let answered = entries
        .iter()
        .map(|entry| entry.contact)
        .filter(|contact| contact.is_remote && contact.is_success);
    let distinct_ports = BTreeSet::from_iter(answered.clone().map(|contact| contact.target.port));
    distinct_ports.len() >= MIN_PEER_TO_PEER_PORTS && 3 * distinct_ports.len() >= answered.count()
}
