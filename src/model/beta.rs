//! Beta reputation: long-term counts of good and bad outcomes, and the weighting of remote reports.

use serde::{Deserialize, Serialize};

use super::opinion::Opinion;
use crate::types::record::persist_struct;

/// Maximum difference between two means that counts as agreement (D in 17, θ in 20).
const MAX_DEVIATION: f32 = 0.3;
/// Maximum weight of one report. The local record has weight 1.
const MAX_REPORT_WEIGHT: f32 = 0.5;

/// Outcome counts that parameterise a Beta distribution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Beta {
    /// Weighted count of good outcomes.
    pub good: f32,
    /// Weighted count of bad outcomes.
    pub bad: f32,
}

persist_struct!(Beta => BetaRecord {
    good: f32,
    bad: f32,
});

impl Beta {
    /// Returns the expectation (7).
    pub fn mean(self) -> f32 {
        (self.good + 1.0) / (self.total() + 2.0)
    }

    /// Returns the weighted count of all outcomes.
    pub fn total(self) -> f32 {
        self.good + self.bad
    }

    /// Adds one outcome with the given `weight` (12).
    pub fn record(&mut self, good: bool, weight: f32) {
        if good {
            self.good += weight;
        } else {
            self.bad += weight;
        }
    }

    /// Applies aging (16, 34) over `slots` time slots, with the adaptive factor θ of (38–39).
    ///
    /// θ is 1 minus the slot's reputation, so bad outcomes decay more slowly than good ones. It is
    /// clamped, because θ = 0 would erase good outcomes at once and θ = 1 would never decay bad
    /// ones.
    pub fn age(&mut self, slots: f32) {
        let theta = |reputation: f32| (1.0 - reputation).clamp(0.5, 0.9);
        self.good *= theta(1.0).powf(slots);
        self.bad *= theta(0.0).powf(slots);
    }

    /// Maps the counts to an opinion (24).
    pub fn opinion(self) -> Opinion {
        Opinion::from_evidence(self.good, self.bad, 2.0)
    }

    /// Applies belief discounting (25) for a reporter with the given `credibility`.
    pub fn discount_by(self, credibility: Self) -> Self {
        let share = 2.0 * credibility.good
            / ((credibility.bad + 2.0) * (self.total() + 2.0) + 2.0 * credibility.good);
        Self {
            good: share * self.good,
            bad: share * self.bad,
        }
    }

    /// Returns the sum of both records' counts.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            good: self.good + other.good,
            bad: self.bad + other.bad,
        }
    }

    /// Updates a reporter's credibility (20) by whether `reported` agrees with `local`.
    pub fn score_report(&mut self, local: f32, reported: f32) {
        const DECAY_FACTOR: f32 = 0.98;
        self.good *= DECAY_FACTOR;
        self.bad *= DECAY_FACTOR;
        self.record(is_within_deviation(local, reported), 1.0);
    }
}

/// Applies the deviation test (17). Callers skip it when they have no local evidence.
pub fn is_within_deviation(local: f32, reported: f32) -> bool {
    (local - reported).abs() <= MAX_DEVIATION
}

/// Returns the entropy weight (31–32), capped and multiplied by `credibility`. The plain entropy
/// weight would favour extreme reports.
pub fn compute_report_weight(reported: f32, credibility: f32) -> f32 {
    let p = reported.clamp(1e-4, 1.0 - 1e-4);
    let entropy = -p * p.log2() - (1.0 - p) * (1.0 - p).log2();
    (1.0 - entropy).min(MAX_REPORT_WEIGHT) * credibility
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_discount_equals_opinion_discount() {
        let record = Beta {
            good: 9.0,
            bad: 3.0,
        };
        let reporter = Beta {
            good: 6.0,
            bad: 2.0,
        };
        let a = record.discount_by(reporter).opinion();
        let b = record.opinion().discount_by(reporter.opinion());
        assert!((a.belief - 0.6 * 9.0 / 14.0).abs() < 1e-6);
        assert!((a.belief - b.belief).abs() < 1e-6 && (a.uncertainty - b.uncertainty).abs() < 1e-6);
    }

    #[test]
    fn bad_outcomes_decay_slower_than_good_outcomes() {
        let mut record = Beta {
            good: 8.0,
            bad: 8.0,
        };
        record.age(3.0);
        assert!((record.good - 1.0).abs() < 1e-5 && (record.bad - 5.832).abs() < 1e-4);
        record.age(100.0);
        assert!(record.bad < 0.001);
    }

    #[test]
    fn report_weight_limits_one_extreme_report() {
        let reports = [(0.8, 0.9), (0.8, 0.9), (0.8, 0.9), (0.8, 0.9), (0.01, 0.5)];
        let weight = |&(value, credibility): &(f32, f32)| compute_report_weight(value, credibility);
        let mean = reports
            .iter()
            .map(|report| report.0 * weight(report))
            .sum::<f32>()
            / reports.iter().map(weight).sum::<f32>();
        assert!(
            (0.63..0.66).contains(&mean),
            "uncapped entropy weights give 0.44; this gave {mean}"
        );
    }
}
