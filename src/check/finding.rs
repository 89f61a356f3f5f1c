//! The results of checks.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;
use crate::types::record::{persist_enum, persist_struct};

/// How strong the evidence of a finding is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Severity {
    /// Lowers trust only if it persists.
    Low,
    /// Makes the device suspect.
    Medium,
    /// Justifies a restriction.
    Elevated,
    /// Justifies a quarantine.
    High,
}

persist_enum!(Severity => SeverityRecord {
    Low,
    Medium,
    High,
    Elevated,
});

/// Evidence against a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    /// The observed and the expected value, in a sentence.
    pub detail: String,
    pub plot: Option<PlotData>,
    /// The traffic that a restriction must stop or limit.
    pub cause: Option<Cause>,
    /// How long it stays current without being repeated, where that is longer than usual.
    pub lifetime: Duration,
}

persist_struct!(Finding => FindingRecord {
    kind: FindingKind,
    severity: Severity,
    detail: String,
    plot: Option<PlotData>,
    ..Finding::new(FindingKind::Outlier, Severity::Low, String::new())
});

impl Finding {
    /// Returns a finding with no plot.
    pub fn new(kind: FindingKind, severity: Severity, detail: String) -> Self {
        Self {
            kind,
            severity,
            detail,
            plot: None,
            cause: None,
            lifetime: Duration::ZERO,
        }
    }

    /// Attaches the traffic that caused it.
    #[must_use]
    pub fn with_cause(self, cause: Cause) -> Self {
        Self {
            cause: Some(cause),
            ..self
        }
    }

    /// Sets [`Self::lifetime`].
    #[must_use]
    pub fn with_lifetime(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// Attaches a plot.
    #[must_use]
    pub fn with_plot(self, plot: PlotData) -> Self {
        Self {
            plot: Some(plot),
            ..self
        }
    }

    /// Returns the kind, a colon and the detail.
    pub fn format_reason(&self) -> String {
        format!("{}: {}", self.kind, self.detail)
    }
}

/// The series behind a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlotData {
    pub caption: String,
    pub observed: Vec<f32>,
    pub expected: Vec<f32>,
}

persist_struct!(PlotData => PlotRecord {
    caption: String,
    observed: Vec<f32>,
    expected: Vec<f32>,
});

/// The result of evaluating one check for one device.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The check has no evidence, and is left out of the score.
    Abstain,
    /// Nothing is wrong, with a confidence from 0 to 1.
    Clear(f32),
    Found(Box<Finding>),
}

impl From<Finding> for Outcome {
    fn from(finding: Finding) -> Self {
        Self::Found(Box::new(finding))
    }
}

/// A check's line in `explain`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckSummary {
    pub observed: String,
    pub expected: String,
}

impl CheckSummary {
    /// The summary of a check that abstains for `reason`.
    pub fn abstain(reason: impl std::fmt::Display) -> Self {
        Self {
            observed: format!("abstains: {reason}"),
            expected: String::new(),
        }
    }

    pub(super) fn learning(count: u32, required_count: u32, unit: &str) -> Self {
        Self::abstain(format_args!("has seen {count} of {required_count} {unit}"))
    }
}
