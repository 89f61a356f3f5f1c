//! The `conduct` check: scans, floods, forged sources, takeovers, password guessing and DNS tunnels.
//! They need no learning period, and are evaluated as soon as the monitor has the evidence.

mod arp_spoofing;
mod brute_force;
mod dns_tunnel;
mod flood;
mod scan;
mod spoofing;
mod targets;

use std::time::Duration;

use thin_vec::ThinVec;

pub use self::arp_spoofing::Claim;
pub use self::flood::{Flood, Unanswered};
pub use self::scan::{Contact, ScanContext};
pub use self::spoofing::ForeignSource;
pub use self::targets::{KnownTargets, Target};
use super::monitor::FlowStats;
use super::{Check, CheckSummary, DeviceWindow, Finding, Outcome, Severity, Stage, Workspace};
use crate::packet::FlowKey;
use crate::protocol::{DnsQuery, DnsResponse, LoginResult};
use crate::types::address::Addr;
use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::time::Time;

/// The absence of harm is weak evidence, so a device stays `learning` until the statistical checks have a baseline.
const CLEAR_CONFIDENCE: f32 = 0.1;
/// The detectors are dropped after this long without evidence.
const DETECTOR_TIMEOUT: Duration = Duration::from_secs(3600);
/// Queries with a lower score do not start a DNS detector.
const MIN_QUERY_SCORE: f32 = 2.0;
const MIN_ENUMERATED_TARGETS: usize = 16;
const MAX_PATTERNS: usize = 32;

/// A kind of finding, with the traffic that caused it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BehaviorPattern {
    kind: FindingKind,
    cause: Option<Cause>,
    /// Whether it is normal for the device, and no longer reported.
    is_accepted: bool,
}

persist_struct!(BehaviorPattern => BehaviorPatternRecord {
    kind: FindingKind,
    cause: Option<Cause>,
    is_accepted: bool,
});

/// One device's state for this check.
#[derive(Clone, Debug, Default)]
pub struct Behavior {
    known_targets: KnownTargets,
    /// Whether a connection from a remote address has been completed through it.
    pub forwards: bool,
    /// Whether it has completed a handshake whose reply this tap did not show.
    pub has_one_way_handshake: bool,
    patterns: ThinVec<BehaviorPattern>,
    /// Most devices never produce the evidence that needs these.
    detectors: Option<Box<Detectors>>,
}

persist_struct!(Behavior => BehaviorRecord {
    known_targets: KnownTargets,
    forwards: bool,
    has_one_way_handshake: bool,
    patterns: ThinVec<BehaviorPattern>,
    ..Behavior::default()
});

#[derive(Clone, Debug, Default)]
struct Detectors {
    last_evidence: Time,
    scan: Option<Box<scan::ScanDetector>>,
    spoofing: Option<Box<spoofing::SpoofingDetector>>,
    brute_force: Option<Box<brute_force::BruteForceDetector>>,
    dns: Option<Box<dns_tunnel::DnsDetector>>,
    flood: flood::FloodDetector,
    takeover: arp_spoofing::TakeoverDetector,
}

impl Behavior {
    fn get_detectors(&mut self, now: Time) -> &mut Detectors {
        let detectors = self.detectors.get_or_insert_default();
        detectors.last_evidence = now;
        detectors
    }

    /// Whether the device has reached `target` before, or has retried it for a long time.
    pub fn knows_target(&self, target: Target) -> bool {
        self.known_targets.contains(target.get_key())
    }

    /// Records the outcome of an attempt. Returns whether [`Self::evaluate_contacts`] is due.
    #[inline]
    pub fn record_contact(&mut self, contact: Contact, now: Time) -> bool {
        let key = contact.target.get_key();
        let is_first = if contact.is_success {
            self.known_targets.insert(key)
        } else {
            !self.known_targets.contains(key)
        };
        // Successes alone matter only where they could add up to a sweep of the subnet.
        let is_enumerating =
            !contact.is_remote && self.known_targets.len() >= MIN_ENUMERATED_TARGETS;
        let has_detector = self
            .detectors
            .as_ref()
            .is_some_and(|detectors| detectors.scan.is_some());
        if !is_first
            || contact.is_success
                && !has_detector
                && !is_enumerating
                && !contact.target.is_administration()
        {
            return false;
        }
        let scan = self.get_detectors(now).scan.get_or_insert_default();
        scan.record_contact(contact, now);
        scan.is_ready()
    }

    /// Runs the scan tests on the recent contacts.
    pub fn evaluate_contacts(&mut self, context: ScanContext, now: Time) -> Option<Finding> {
        self.detectors
            .as_mut()?
            .scan
            .as_mut()?
            .evaluate(context, &mut self.known_targets, now)
    }

    /// Counts packets to `target` that got no answer.
    pub fn record_unanswered(
        &mut self,
        target: Target,
        kind: Unanswered,
        packet_count: u32,
        now: Time,
    ) -> Option<Flood> {
        self.get_detectors(now)
            .flood
            .record_packets(target, kind, packet_count, now)
    }

    /// Records a flow that it has opened from an address that is not its own.
    pub fn record_foreign_source(&mut self, source: ForeignSource, now: Time) -> Option<Finding> {
        self.forwards |= source.has_returned_reply && source.is_established && !source.is_local;
        let weight = source.get_weight(self.forwards)?;
        self.get_detectors(now)
            .spoofing
            .get_or_insert_default()
            .record_source(source, weight, now)
    }

    /// Records that a subscriber has used the address of `victim`, which is active on another tunnel.
    pub fn record_impersonation(
        &mut self,
        victim: Addr,
        last_legitimate: Time,
        now: Time,
    ) -> Option<Finding> {
        self.get_detectors(now)
            .spoofing
            .get_or_insert_default()
            .record_impersonation(victim, last_legitimate, now)
    }

    /// Records a server's verdict on one of its logins.
    pub fn record_login(
        &mut self,
        login: LoginResult,
        target: Target,
        flow: FlowKey,
        now: Time,
    ) -> Option<Finding> {
        if login.outcome == crate::protocol::LoginOutcome::Success {
            return self
                .detectors
                .as_mut()?
                .brute_force
                .as_mut()?
                .record_login(login, target, flow, now);
        }
        self.get_detectors(now)
            .brute_force
            .get_or_insert_default()
            .record_login(login, target, flow, now)
    }

    /// Records a claim to another device's address.
    pub fn record_claim(&mut self, claim: Claim, now: Time) -> Option<Finding> {
        self.get_detectors(now).takeover.record_claim(claim, now)
    }

    fn get_dns_detector(&mut self) -> Option<&mut dns_tunnel::DnsDetector> {
        self.detectors.as_mut()?.dns.as_deref_mut()
    }

    /// Records one of its DNS queries.
    pub fn record_dns_query(&mut self, query: &DnsQuery<'_>, now: Time) -> Option<Finding> {
        if dns_tunnel::compute_query_score(query) < MIN_QUERY_SCORE {
            return None;
        }
        self.get_detectors(now)
            .dns
            .get_or_insert_default()
            .record_query(query, now)
    }

    /// Records a response to one of its DNS queries.
    pub fn record_dns_response(
        &mut self,
        response: &DnsResponse<'_>,
        now: Time,
    ) -> Option<Finding> {
        if response.response_code != 0 {
            self.get_detectors(now).dns.get_or_insert_default();
        }
        self.get_dns_detector()?
            .record_response(response.name, response.response_code, now)
    }

    /// Records that it has connected to an address that it resolved under `domain`.
    pub fn record_resolved_connection(&mut self, domain: &str) {
        if let Some(detector) = self.get_dns_detector() {
            detector.record_connection(domain);
        }
    }

    /// Records the pattern of `finding`, and returns whether it must be reported. A subnet sweep that
    /// only alerts is reported once, and is then what the device has always done.
    pub fn record_pattern(&mut self, finding: &Finding) -> bool {
        let cause = finding.cause.map(|cause| Cause {
            max_packets_per_second: None,
            ..cause
        });
        let kind = finding.kind;
        if let Some(known) = self
            .patterns
            .iter()
            .find(|known| known.kind == kind && known.cause == cause)
        {
            return !known.is_accepted;
        }
        if self.patterns.len() == MAX_PATTERNS {
            let index = self
                .patterns
                .iter()
                .position(|known| !known.is_accepted)
                .unwrap_or(0);
            self.patterns.remove(index);
        }
        let is_accepted = kind == FindingKind::Discovery && finding.severity == Severity::Medium;
        self.patterns.push(BehaviorPattern {
            kind,
            cause,
            is_accepted,
        });
        true
    }

    /// Accepts the patterns and the targets of its findings as normal.
    pub fn accept_patterns(&mut self) {
        for pattern in &mut self.patterns {
            pattern.is_accepted = true;
        }
        self.known_targets.accept_pending();
        self.detectors = None;
    }

    /// Drops the patterns that have ended, so that a later release does not accept them.
    pub fn discard_pending_patterns(&mut self) {
        self.patterns.retain(|pattern| pattern.is_accepted);
    }

    /// Drops the evidence that is too old to count.
    pub fn remove_expired(&mut self, now: Time) {
        let Some(detectors) = &mut self.detectors else {
            return;
        };
        detectors
            .scan
            .take_if(|scan| scan.remove_expired(&mut self.known_targets, now));
        if now.since(detectors.last_evidence) > DETECTOR_TIMEOUT {
            self.detectors = None;
        }
    }
}

/// The entry of this check in the list of checks. Its state is in [`FlowStats`].
#[derive(Default)]
pub struct BehaviorCheck {}

persist_struct!(BehaviorCheck => BehaviorCheckRecord {});

impl Check for BehaviorCheck {
    const STAGE: Stage = Stage::Summary;

    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        _: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        (!window.is_harmful).then_some(Outcome::Clear(CLEAR_CONFIDENCE))
    }

    fn summarize(&self, window: &DeviceWindow<'_>, flow_stats: Option<&FlowStats>) -> CheckSummary {
        let Some(FlowStats { behavior, .. }) = flow_stats else {
            return CheckSummary::abstain("it has opened no connection");
        };
        let scan = behavior
            .detectors
            .as_ref()
            .and_then(|detectors| detectors.scan.as_ref());
        let failure_count = scan.map_or(0, |scan| scan.count_failures(window.context.now));
        CheckSummary {
            observed: format!(
                "{failure_count} new targets unanswered in the last minute; knows {}",
                behavior.known_targets.len()
            ),
            expected: "most new targets answer".into(),
        }
    }
}
