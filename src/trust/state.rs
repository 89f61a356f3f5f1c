//! One device's trust. The opinions of the checks and of other gateways are fused by consensus,
//! smoothed over windows, and then capped according to the current findings.

use std::time::Duration;

use enumset::EnumSet;
use serde::{Deserialize, Serialize};
use strum::{EnumCount, VariantArray};

use super::{RemoteAggregate, Reputation};
use crate::check::{CheckId, Finding, Outcome, Severity};
use crate::config;
use crate::model::beta::Beta;
use crate::model::history::{History, MAX_HISTORY_WINDOWS};
use crate::model::opinion::{Consensus, Evidence, Opinion};
use crate::types::containment::Action;
use crate::types::finding_kind::FindingKind;
use crate::types::record::{persist_enum, persist_struct};
use crate::types::time::Time;

/// The maximum trust of a harmful or contained device.
const HARMFUL_TRUST_CAP: f32 = 0.08;
/// A device stays `learning` while its uncertainty is above this.
const MAX_UNCERTAINTY: f32 = 0.33;
/// Harm counts as recent for this long, or for `quarantine.first-term` if that is shorter.
const HARM_TIMEOUT: Duration = Duration::from_secs(60);
/// Weights disbelief in the consensus. Without it, failing one check of six would cost little trust.
const DISBELIEF_WEIGHT: f32 = 12.0;
/// A suspect device with less disbelief than this is low only because of its reputation, and recovers.
const MIN_SUSPECT_DISBELIEF: f32 = 0.1;

/// The state of a device, worst first.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    VariantArray,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum State {
    Quarantined,
    Restricted,
    Suspect,
    Silent,
    Learning,
    Trusted,
}

persist_enum!(State => StateRecord {
    Quarantined,
    Suspect,
    Silent,
    Learning,
    Trusted,
    Restricted,
});

impl From<Action> for State {
    fn from(action: Action) -> Self {
        match action {
            Action::Quarantine => Self::Quarantined,
            Action::Restrict => Self::Restricted,
        }
    }
}

/// The thresholds and history weights of the config.
#[derive(Clone, Debug)]
pub struct TrustParameters {
    pub quarantine_below: f32,
    pub suspect_below: f32,
    pub recover_above: f32,
    pub require_harm: bool,
    /// How long harm counts as recent.
    pub harm_timeout: Duration,
    weights: [f32; MAX_HISTORY_WINDOWS],
}

impl TrustParameters {
    /// Reads the parameters from a validated config.
    pub fn new(config: &config::Config) -> Self {
        let trust = &config.trust;
        Self {
            quarantine_below: trust.quarantine_below as f32,
            suspect_below: trust.suspect_below as f32,
            recover_above: trust.recover_above as f32,
            require_harm: trust.require_harm,
            harm_timeout: HARM_TIMEOUT.min(config.quarantine.first_term),
            weights: trust.history_curve.weights(trust.history_frames),
        }
    }

    /// Returns a score that is suspect, but above the quarantine threshold.
    fn get_suspect_score(&self) -> f32 {
        self.quarantine_below.midpoint(self.suspect_below)
    }
}

/// One check's contribution to a device's trust, as it is saved in that check's section.
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckEvidence {
    evidence: Evidence,
    is_active: bool,
    is_alerting: bool,
}

persist_struct!(CheckEvidence => CheckEvidenceRecord {
    evidence: Evidence,
    is_active: bool,
    is_alerting: bool,
});

/// One device's score, and the evidence behind it.
#[derive(Clone, Debug)]
pub struct TrustState {
    /// The state apart from any containment.
    pub state: State,
    pub score: f32,
    /// The checks that did not abstain in the latest window.
    active_checks: EnumSet<CheckId>,
    /// The checks whose latest outcome was a finding of medium severity.
    alerting_checks: EnumSet<CheckId>,
    /// Whether it is suspect only because it may not be contained.
    pub is_action_suppressed: bool,
    /// The smoothed opinion.
    pub opinion: Opinion,
    evidence: [Evidence; CheckId::COUNT],
    pub history: History,
    pub reputation: Reputation,
    /// Harm is recent until this time.
    pub harm_until: Time,
    /// A single finding keeps it suspect until this time.
    alert_until: Time,
    /// The kinds of finding that have had an event since it was last in a good state.
    pub reported_kinds: EnumSet<FindingKind>,
    /// Findings are ignored until this time, after an operator's release.
    pub grace_until: Time,
    /// The most severe current finding, or else the latest.
    pub finding: Option<Box<Finding>>,
    /// The reports of other gateways.
    pub remote: Option<Box<RemoteAggregate>>,
}

persist_struct!(TrustState => TrustRecord {
    state: State,
    score: f32,
    is_action_suppressed: bool,
    opinion: Opinion,
    history: History,
    reputation: Reputation,
    harm_until: Time,
    grace_until: Time,
    finding: Option<Box<Finding>>,
    ..TrustState::new(Time::ZERO)
});

impl TrustState {
    /// Returns the trust of a device that was first seen at `now`.
    pub fn new(now: Time) -> Self {
        let reputation = Reputation::new(now);
        Self {
            state: State::Learning,
            score: reputation.get_base_rate(Beta::default()),
            active_checks: EnumSet::empty(),
            alerting_checks: EnumSet::empty(),
            is_action_suppressed: false,
            opinion: Opinion::default(),
            evidence: Default::default(),
            history: History::default(),
            reputation,
            harm_until: Time::ZERO,
            alert_until: Time::ZERO,
            reported_kinds: EnumSet::empty(),
            grace_until: Time::ZERO,
            finding: None,
            remote: None,
        }
    }

    /// Whether it has recently had a finding that justifies a containment.
    #[inline]
    pub fn is_harmful(&self, now: Time) -> bool {
        now < self.harm_until
    }

    /// Whether it has a current finding of medium severity.
    #[inline]
    pub fn is_alerting(&self, now: Time) -> bool {
        !self.alerting_checks.is_empty() || now < self.alert_until
    }

    /// Whether its current finding is of a kind that has had no event yet.
    #[inline]
    pub fn has_unreported_finding(&self, now: Time) -> bool {
        (self.is_alerting(now) || self.is_harmful(now))
            && self.finding.as_ref().is_some_and(|finding| {
                finding.severity > Severity::Low && !self.reported_kinds.contains(finding.kind)
            })
    }

    /// Records that its current finding has had an event.
    pub fn mark_finding_reported(&mut self) {
        self.reported_kinds
            .extend(self.finding.as_ref().map(|finding| finding.kind));
    }

    /// Records one check's outcome. Call [`Self::update_score`] or [`Self::close_window`] afterwards.
    #[inline]
    pub fn record_outcome(
        &mut self,
        check: CheckId,
        outcome: Outcome,
        parameters: &TrustParameters,
        now: Time,
    ) {
        let evidence = &mut self.evidence[check as usize];
        self.active_checks.insert(check);
        self.alerting_checks.remove(check);
        match outcome {
            Outcome::Abstain => {
                evidence.decay();
                self.active_checks.remove(check);
            }
            Outcome::Clear(confidence) => evidence.observe(1.0, confidence),
            Outcome::Found(finding) => {
                evidence.observe(0.0, 1.0);
                self.record_finding(check, finding, parameters, now);
            }
        }
    }

    #[cold]
    fn record_finding(
        &mut self,
        check: CheckId,
        finding: Box<Finding>,
        parameters: &TrustParameters,
        now: Time,
    ) {
        let current = self
            .finding
            .as_ref()
            .filter(|_| self.is_harmful(now) || self.is_alerting(now));
        let is_most_severe = current.is_none_or(|current| match finding.severity {
            Severity::Elevated | Severity::High => {
                finding.severity >= current.severity || !self.is_harmful(now)
            }
            // A kind that has had no event yet goes first.
            Severity::Medium => {
                !self.is_harmful(now)
                    && (!self.has_unreported_finding(now)
                        || !self.reported_kinds.contains(finding.kind))
            }
            Severity::Low => false,
        });
        match finding.severity {
            Severity::Elevated | Severity::High => {
                self.harm_until = self
                    .harm_until
                    .max(now + parameters.harm_timeout.max(finding.lifetime));
            }
            Severity::Medium => {
                self.alerting_checks |= check;
                self.alert_until = self.alert_until.max(now + finding.lifetime);
            }
            Severity::Low => {}
        }
        if is_most_severe {
            self.finding = Some(finding);
        }
    }

    /// Fuses the window's evidence into the history, and updates the score.
    #[inline]
    pub fn close_window(&mut self, parameters: &TrustParameters, is_contained: bool, now: Time) {
        let mut consensus = Consensus::default();
        for (&check, evidence) in CheckId::VARIANTS.iter().zip(&self.evidence) {
            if self.active_checks.contains(check) {
                let opinion = evidence.opinion();
                let weight = 1.0 + DISBELIEF_WEIGHT * opinion.disbelief().powi(2);
                consensus = consensus.join(Consensus::of(opinion, weight));
            }
        }
        self.history.push(consensus.opinion());
        self.opinion = self.history.fuse(&parameters.weights);
        if !is_contained && !self.is_harmful(now) {
            self.reputation.record_good_conduct(now);
        }
        self.update_score(parameters, is_contained, now);
    }

    /// Returns the offenses that other gateways report.
    pub fn get_remote_record(&self) -> Beta {
        self.remote
            .as_ref()
            .map(|remote| remote.record)
            .unwrap_or_default()
    }

    /// Returns the score that it would have with no evidence.
    pub fn get_base_rate(&self) -> f32 {
        self.reputation.get_base_rate(self.get_remote_record())
    }

    /// Recomputes [`Self::score`].
    #[inline]
    pub fn update_score(&mut self, parameters: &TrustParameters, is_contained: bool, now: Time) {
        let suspect_score = parameters.get_suspect_score();
        let mut score = self.opinion.expectation(self.get_base_rate());
        if let Some(remote) = &self.remote {
            // The local opinion is weighted by its certainty, so remote reports decide only about
            // a device that is hardly known here.
            let local = Consensus::of(self.opinion, 0.25 + 4.0 * (1.0 - self.opinion.uncertainty));
            let fused = local
                .join(remote.consensus)
                .opinion()
                .expectation(self.get_base_rate());
            score = fused.max(score.min(suspect_score));
        }
        if is_contained || self.is_harmful(now) {
            self.score = HARMFUL_TRUST_CAP * (0.5 + 0.5 * score);
            return;
        }
        if self.is_alerting(now) {
            score = score.min(suspect_score);
        }
        self.score = if parameters.require_harm {
            score.max(suspect_score)
        } else {
            score
        };
    }

    /// Returns the state that the score calls for, with hysteresis.
    #[inline]
    pub fn get_due_state(&self, is_silent: bool, parameters: &TrustParameters) -> State {
        let lacks_evidence = self.opinion.uncertainty > MAX_UNCERTAINTY;
        let is_recovering = self.state == State::Suspect
            && self.score < parameters.recover_above
            && self.opinion.disbelief() > MIN_SUSPECT_DISBELIEF;
        match self.state {
            _ if self.score < parameters.quarantine_below => State::Quarantined,
            _ if self.score < parameters.suspect_below || is_recovering => State::Suspect,
            _ if is_silent => State::Silent,
            State::Learning | State::Suspect if lacks_evidence => State::Learning,
            _ => State::Trusted,
        }
    }

    /// Sets the score just above `recover_above` at the end of a containment. A blocked sensor
    /// cannot produce positive evidence, so recovery must not depend on any.
    pub fn reset_score(&mut self, parameters: &TrustParameters, now: Time) {
        self.opinion = Opinion {
            belief: parameters.recover_above,
            uncertainty: (1.0 - parameters.recover_above) / 2.0,
        };
        for _ in 0..MAX_HISTORY_WINDOWS {
            self.history.push(self.opinion);
        }
        for evidence in &mut self.evidence {
            evidence.clear_negative();
        }
        self.finding = None;
        self.alerting_checks.clear();
        self.harm_until = Time::ZERO;
        self.alert_until = Time::ZERO;
        self.reported_kinds.clear();
        self.update_score(parameters, false, now);
    }

    /// Describes why the score is low.
    pub fn describe_cause(&self) -> String {
        match &self.finding {
            Some(finding) => finding.format_reason(),
            None => format!(
                "its reputation and others' reports give it a trust of {:.2}",
                self.score
            ),
        }
    }

    /// Returns the opinion of `check`, unless it abstained in the latest window.
    pub fn get_check_opinion(&self, check: CheckId) -> Option<Opinion> {
        self.active_checks
            .contains(check)
            .then(|| self.evidence[check as usize].opinion())
    }

    /// Returns what is saved of `check`.
    pub fn get_check_evidence(&self, check: CheckId) -> CheckEvidence {
        CheckEvidence {
            evidence: self.evidence[check as usize],
            is_active: self.active_checks.contains(check),
            is_alerting: self.alerting_checks.contains(check),
        }
    }

    /// Restores what was saved of `check`.
    pub fn restore_check_evidence(&mut self, check: CheckId, saved: CheckEvidence) {
        self.evidence[check as usize] = saved.evidence;
        if saved.is_active {
            self.active_checks.insert(check);
        }
        if saved.is_alerting {
            self.alerting_checks.insert(check);
        }
    }
}
