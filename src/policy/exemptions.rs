//! Decides which outcomes of checks count against a device.

use enumset::EnumSet;

use crate::check::{CheckId, Finding, Outcome, Severity};
use crate::config::{Config, Response};
use crate::types::containment::Containment;
use crate::types::finding_kind::FindingKind;

/// The kinds of finding that a block causes by itself, through retries and backlogs.
const CAUSED_BY_BLOCK: EnumSet<FindingKind> = enumset::enum_set!(
    FindingKind::Discovery | FindingKind::Flood | FindingKind::ReportFlood | FindingKind::Service
);

/// The exemptions of one device at one time.
#[derive(Clone, Copy)]
pub struct OutcomeFilter<'a> {
    pub config: &'a Config,
    pub exempt_kinds: EnumSet<FindingKind>,
    pub containment: Option<&'a Containment>,
    /// Whether an operator has released the device recently.
    pub is_in_grace_period: bool,
    pub is_paused: bool,
    pub restricts_new_operations: bool,
}

impl OutcomeFilter<'_> {
    /// Returns `outcome`, weakened or replaced by an abstention where an exemption applies.
    #[inline]
    pub fn apply(&self, check: CheckId, outcome: Outcome) -> Outcome {
        match outcome {
            _ if self.config.trust.disabled_checks.contains(&check) => Outcome::Abstain,
            Outcome::Found(finding) => self.filter_finding(finding),
            outcome => outcome,
        }
    }

    #[cold]
    fn filter_finding(&self, mut finding: Box<Finding>) -> Outcome {
        let kind = finding.kind;
        if self.exempt_kinds.contains(kind)
            || self.is_in_grace_period
            || self.is_caused_by_block(kind)
        {
            return Outcome::Abstain;
        }
        if self.restricts_new_operations
            && kind == FindingKind::NewOperation
            && finding.cause.is_some()
        {
            finding.severity = Severity::Elevated;
        }
        let max_severity = match self.config.max_response.get(&kind) {
            _ if self.is_paused => Severity::Medium,
            Some(Response::Suspect) => Severity::Medium,
            Some(Response::Restricted) => Severity::Elevated,
            Some(Response::Quarantined) | None => Severity::High,
        };
        finding.severity = finding.severity.min(max_severity);
        Outcome::Found(finding)
    }

    /// More of the behavior that caused the block still counts.
    fn is_caused_by_block(&self, kind: FindingKind) -> bool {
        CAUSED_BY_BLOCK.contains(kind)
            && self.containment.is_some_and(|containment| {
                containment.is_enforced && containment.get_finding_kind() != Some(kind)
            })
    }
}
