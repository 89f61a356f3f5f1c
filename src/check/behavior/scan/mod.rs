//! Detects scans from a device's first contacts: those with a target that it has not reached before.

mod sequential_test;
mod subnet_sweep;

use std::collections::BTreeMap;
use std::time::Duration;

use self::sequential_test::{find_port_scan, find_service_sweep};
use self::subnet_sweep::Sweep;
use super::targets::{KnownTargets, Target};
use crate::check::{Finding, Severity};
use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

/// How long a contact is evidence. An isolated failure then becomes a known target.
const CONTACT_LIFETIME: Duration = Duration::from_secs(600);
const SWEEP_WINDOW: Duration = Duration::from_secs(60);
const MAX_CONTACTS: usize = 2048;
/// A ring drops packets in bursts, so the failures within this time of a loss count as one.
const LOSS_BURST_TIME: Duration = Duration::from_millis(30);
/// No test can decide on fewer contacts.
const MIN_CONTACTS: usize = 8;

/// A first contact.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub target: Target,
    pub is_success: bool,
    pub is_remote: bool,
    /// Whether the device had resolved the address.
    pub is_resolved: bool,
    /// Whether its first packet looked like a request.
    pub is_request: bool,
    /// Whether a request that bypassed the tap could have provoked it.
    pub is_reflex: bool,
    /// Whether it looks like a reply to a client's port, and was not refused. A server whose requests
    /// the tap misses sends many, each to another port, so they count only in a sweep of one port.
    pub may_be_reply: bool,
    /// Whether it failed while capture was dropping some replies.
    pub may_be_lost: bool,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    contact: Contact,
    first: Time,
    last: Time,
    /// Whether it was part of a sweep, and must not become known by repetition.
    is_swept: bool,
}

/// What the evaluation needs to know beyond the contacts.
#[derive(Clone, Copy, Debug)]
pub struct ScanContext {
    pub is_stable: bool,
    /// Whether the device has been observed for less than `CONTACT_LIFETIME`.
    pub is_new: bool,
    /// Whether this tap shows the ARP and NDP replies of other hosts.
    pub sees_neighbor_replies: bool,
    /// Remote failures are evidence only between these times, in which the uplink was working.
    pub uplink_start: Time,
    pub uplink_end: Time,
}

/// One device's recent first contacts.
#[derive(Clone, Debug, Default)]
pub(super) struct ScanDetector {
    entries: BTreeMap<u32, Entry>,
    /// The latest finding of high severity, and its time.
    previous_scan: Option<(Time, Cause)>,
    /// The earliest time at which another failure counts, if its reply may have been lost.
    loss_burst_end: Time,
}

impl ScanDetector {
    pub fn record_contact(&mut self, contact: Contact, now: Time) {
        if contact.may_be_reply && !contact.is_remote {
            return;
        }
        if contact.may_be_lost {
            if now < self.loss_burst_end {
                return;
            }
            self.loss_burst_end = now + LOSS_BURST_TIME;
        }
        if self.entries.len() >= MAX_CONTACTS {
            let mut times = Vec::from_iter(self.entries.values().map(|entry| entry.last));
            let median = *times.select_nth_unstable(MAX_CONTACTS / 2).1;
            self.entries.retain(|_, entry| entry.last > median);
        }
        let entry = Entry {
            contact,
            first: now,
            last: now,
            is_swept: false,
        };
        let entry = self
            .entries
            .entry(contact.target.get_key())
            .or_insert(entry);
        entry.contact = contact;
        entry.last = now;
    }

    /// Whether [`Self::evaluate`] can find anything.
    pub fn is_ready(&self) -> bool {
        self.entries.len() >= MIN_CONTACTS
    }

    pub fn count_failures(&self, now: Time) -> usize {
        self.entries
            .values()
            .filter(|entry| !entry.contact.is_success && now.since(entry.last) <= SWEEP_WINDOW)
            .count()
    }

    /// Drops old contacts. Returns whether nothing is left.
    pub fn remove_expired(&mut self, known: &mut KnownTargets, now: Time) -> bool {
        self.previous_scan
            .take_if(|(time, _)| now.since(*time) > CONTACT_LIFETIME);
        let is_scanning = self.previous_scan.is_some();
        self.entries.retain(|&key, entry| {
            let is_isolated = !entry.is_swept && !is_scanning;
            let is_expired =
                now.since(if is_isolated { entry.first } else { entry.last }) > CONTACT_LIFETIME;
            if is_expired && is_isolated {
                known.insert(key);
            }
            !is_expired
        });
        self.entries.is_empty() && !is_scanning
    }

    pub fn evaluate(
        &mut self,
        context: ScanContext,
        known: &mut KnownTargets,
        now: Time,
    ) -> Option<Finding> {
        self.remove_expired(known, now);
        self.entries
            .retain(|_, entry| !entry.contact.is_remote || entry.last >= context.uplink_start);
        let mut entries = Vec::from_iter(self.entries.values().copied());
        entries.sort_unstable_by_key(|entry| {
            (
                entry.last,
                entry.contact.target.port,
                entry.contact.target.addr,
            )
        });
        // A device that was just found scanning needs half of the evidence.
        let scale = if self.previous_scan.is_some() {
            0.5
        } else {
            1.0
        };
        let sweep = Sweep::find(&entries, context, now);
        let scan = find_port_scan(&entries, scale, now)
            .or_else(|| find_service_sweep(&entries, context, scale, now))
            .or_else(|| {
                sweep
                    .as_ref()?
                    .find_escalation(&entries, self.previous_scan, now)
            });
        if let Some((detail, cause)) = scan {
            // The targets of a scan stay new, so that repeating them is a scan again.
            known.move_to_pending(std::mem::take(&mut self.entries).into_keys());
            self.previous_scan = Some((now, cause));
            let reflex_count = entries
                .iter()
                .filter(|entry| entry.contact.is_reflex)
                .count();
            let severity = if 2 * reflex_count > entries.len() {
                Severity::Elevated
            } else {
                Severity::High
            };
            return Some(Finding::new(FindingKind::Scan, severity, detail).with_cause(cause));
        }
        let sweep = sweep?;
        for entry in self.entries.values_mut() {
            entry.is_swept |=
                !entry.contact.is_remote && !entry.contact.is_success && entry.last >= sweep.start;
        }
        let is_certain = context.sees_neighbor_replies || sweep.cause.transport.is_some();
        let severity = if context.is_stable && is_certain {
            Severity::Elevated
        } else {
            Severity::Medium
        };
        Some(
            Finding::new(FindingKind::Discovery, severity, sweep.describe(now))
                .with_cause(sweep.cause),
        )
    }
}

fn count_seconds(start: Time, now: Time) -> f32 {
    now.secs_since(start).ceil().max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::PacketKind;
    use crate::types::address::Addr;

    const CONTEXT: ScanContext = ScanContext {
        is_stable: false,
        is_new: false,
        sees_neighbor_replies: true,
        uplink_start: Time::ZERO,
        uplink_end: Time::NEVER,
    };

    /// Evaluates after each of 254 steps, and returns the most severe finding.
    fn run_scan(
        context: ScanContext,
        get_contacts: impl Fn(u16) -> Vec<Contact>,
    ) -> Option<Finding> {
        let mut detector = ScanDetector::default();
        let mut known = KnownTargets::default();
        let findings = (1..255).filter_map(|step| {
            let now = Time::from_micros(1_000_000_000 + u64::from(step) * 10_000);
            for contact in get_contacts(step) {
                detector.record_contact(contact, now);
            }
            detector.evaluate(context, &mut known, now)
        });
        findings.max_by_key(|finding| finding.severity)
    }

    fn build_contact(host: u16, kind: PacketKind, port: u16, is_success: bool) -> Contact {
        let target = Target::new(Addr::v4(host.into()), kind, port);
        Contact {
            target,
            is_success,
            is_remote: false,
            is_resolved: false,
            is_request: true,
            is_reflex: false,
            may_be_reply: false,
            may_be_lost: false,
        }
    }

    #[test]
    fn telnet_sweep_is_scan_however_full_the_subnet() {
        for live_count in [2, 50, 107, 200, 254] {
            let finding = run_scan(CONTEXT, |host| {
                let is_live = host <= live_count;
                let mut contacts = vec![build_contact(host, PacketKind::NeighborQuery, 0, is_live)];
                contacts.extend(is_live.then(|| build_contact(host, PacketKind::Tcp, 23, false)));
                contacts
            });
            assert_eq!(
                finding.map(|finding| finding.severity),
                Some(Severity::High),
                "{live_count} live hosts"
            );
        }
    }

    #[test]
    fn arp_sweep_restricts_only_stable_device() {
        for live_count in [0, 101, 107, 254] {
            for (is_stable, expected) in [(false, Severity::Medium), (true, Severity::Elevated)] {
                let finding = run_scan(
                    ScanContext {
                        is_stable,
                        ..CONTEXT
                    },
                    |host| {
                        vec![build_contact(
                            host,
                            PacketKind::NeighborQuery,
                            0,
                            host <= live_count,
                        )]
                    },
                );
                assert_eq!(
                    finding.map(|finding| finding.severity),
                    Some(expected),
                    "{live_count} live hosts"
                );
            }
        }
    }

    #[test]
    fn reason_counts_answers() {
        let finding = run_scan(CONTEXT, |port| {
            vec![build_contact(1, PacketKind::Tcp, port, port % 254 == 10)]
        })
        .unwrap();
        assert!(
            finding
                .detail
                .ends_with("of 0.0.0.1 in 1 s, of which 0 answered"),
            "{}",
            finding.detail
        );
        let finding = run_scan(CONTEXT, |port| {
            vec![build_contact(1, PacketKind::Tcp, port, port % 10 == 0)]
        })
        .unwrap();
        assert!(
            !finding.detail.ends_with(" 0 answered"),
            "{}",
            finding.detail
        );
    }

    #[test]
    fn remote_sweep_needs_failures_and_working_uplink() {
        let get_severity = |context, success_period| {
            let get_contacts = |host: u16| {
                vec![Contact {
                    is_remote: true,
                    ..build_contact(
                        host,
                        PacketKind::Tcp,
                        443,
                        host.is_multiple_of(success_period),
                    )
                }]
            };
            run_scan(context, get_contacts).map(|finding| finding.severity)
        };
        assert_eq!(get_severity(CONTEXT, 30), Some(Severity::High));
        assert_eq!(get_severity(CONTEXT, 3), None);
        assert_eq!(
            get_severity(
                ScanContext {
                    uplink_end: Time::ZERO,
                    ..CONTEXT
                },
                1000
            ),
            None
        );
    }
}
