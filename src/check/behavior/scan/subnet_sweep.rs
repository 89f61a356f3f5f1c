//! Recognizes an enumeration of local addresses, and its escalation to a scan.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{CONTACT_LIFETIME, Entry, SWEEP_WINDOW, ScanContext, count_seconds};
use crate::packet::PacketKind;
use crate::types::address::Addr;
use crate::types::endpoint::{Cause, Transport};
use crate::types::time::Time;

/// A subnet sweep has this many addresses within [`SWEEP_WINDOW`], of which the second number fail.
const MIN_SWEEP_ADDRESSES: usize = 40;
const MIN_SWEEP_FAILURES: usize = 16;
/// So many addresses are a sweep even on a subnet where all of them answer.
const MIN_FULL_SWEEP_ADDRESSES: usize = 128;
/// So many failures within [`CONTACT_LIFETIME`] are a sweep, however slow.
const MIN_SLOW_SWEEP_FAILURES: usize = 100;
/// The hosts whose administration ports a subnet sweep must go on to. One suffices for a legacy port.
const MIN_ADMINISTRATION_HOSTS: usize = 3;

/// An enumeration of local addresses.
pub(super) struct Sweep {
    pub start: Time,
    address_count: usize,
    failure_count: usize,
    /// What most of its contacts are, in words, and as a cause.
    method: String,
    pub cause: Cause,
}

impl Sweep {
    pub fn find(entries: &[Entry], context: ScanContext, now: Time) -> Option<Self> {
        let recent = Self::measure(entries, SWEEP_WINDOW, now)?;
        let is_fast = recent.address_count >= MIN_SWEEP_ADDRESSES
            && recent.failure_count >= MIN_SWEEP_FAILURES
            || recent.address_count >= MIN_FULL_SWEEP_ADDRESSES && !context.is_new;
        if is_fast {
            return Some(recent);
        }
        Self::measure(entries, CONTACT_LIFETIME, now)
            .filter(|slow| slow.failure_count >= MIN_SLOW_SWEEP_FAILURES)
    }

    fn measure(entries: &[Entry], window: Duration, now: Time) -> Option<Self> {
        let local = entries
            .iter()
            .filter(|entry| !entry.contact.is_remote && now.since(entry.last) <= window);
        let mut failures: BTreeMap<Addr, bool> = BTreeMap::new();
        let mut methods: BTreeMap<(Option<Transport>, u16), usize> = BTreeMap::new();
        for Entry { contact, .. } in local.clone() {
            *failures.entry(contact.target.addr).or_default() |= !contact.is_success;
            *methods
                .entry((contact.target.kind.get_transport(), contact.target.port))
                .or_default() += 1;
        }
        let ((transport, port), _) = methods.into_iter().max_by_key(|&(_, count)| count)?;
        let first = local.clone().next()?;
        let has_ipv4 = local.clone().any(|entry| {
            entry.contact.target.kind == PacketKind::NeighborQuery
                && entry.contact.target.addr.is_v4()
        });
        Some(Self {
            start: first.last,
            address_count: failures.len(),
            failure_count: failures.values().filter(|has_failed| **has_failed).count(),
            method: match transport {
                Some(transport) => transport.describe_port(port),
                None => if has_ipv4 { "by ARP" } else { "by NDP" }.into(),
            },
            cause: Cause {
                transport,
                port: (port != 0).then_some(port),
                ..Cause::default()
            },
        })
    }

    pub fn describe(&self, now: Time) -> String {
        format!(
            "{} new local addresses in {} s, mostly {}; {} of them refused or were not seen to answer",
            self.address_count,
            count_seconds(self.start, now),
            self.method,
            self.failure_count
        )
    }

    /// Returns a scan if the sweep goes on to administration ports, or continues an earlier scan.
    /// Under a block, a worm gets no further than the sweep.
    pub fn find_escalation(
        &self,
        entries: &[Entry],
        previous_scan: Option<(Time, Cause)>,
        now: Time,
    ) -> Option<(String, Cause)> {
        let probes = Vec::from_iter(entries.iter().filter(|entry| {
            !entry.contact.is_remote
                && entry.last >= self.start
                && entry.contact.target.is_administration()
        }));
        let host_count =
            BTreeSet::from_iter(probes.iter().map(|entry| entry.contact.target.addr)).len();
        let legacy_probe = probes
            .iter()
            .find(|entry| entry.contact.target.is_legacy_administration());
        let is_blind = self.failure_count >= MIN_SWEEP_FAILURES;
        if let Some(probe) = legacy_probe.or(probes.first())
            && is_blind
            && (legacy_probe.is_some() || host_count >= MIN_ADMINISTRATION_HOSTS)
        {
            let port = probe.contact.target.port;
            let detail = format!(
                "{}; then administration ports of {host_count} that it had not used, such as TCP port {port}",
                self.describe(now)
            );
            return Some((
                detail,
                Cause {
                    transport: Some(Transport::Tcp),
                    port: Some(port),
                    ..Cause::default()
                },
            ));
        }
        previous_scan.map(|(_, cause)| (self.describe(now), cause))
    }
}
