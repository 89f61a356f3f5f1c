//! Subjective logic: opinions with explicit uncertainty, after ISLM-ED.

use serde::{Deserialize, Serialize};

use crate::types::record::{Persist, persist_struct};

/// A binomial opinion. Disbelief is implicit: the three masses sum to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opinion {
    /// Belief mass, from 0 to 1.
    pub belief: f32,
    /// Uncertainty mass, from 0 to 1.
    pub uncertainty: f32,
}

persist_struct!(Opinion => OpinionRecord {
    belief: f32,
    uncertainty: f32,
});

impl Default for Opinion {
    fn default() -> Self {
        Self {
            belief: 0.0,
            uncertainty: 1.0,
        }
    }
}

impl Opinion {
    /// Maps evidence to an opinion (1). `prior_weight` is the non-informative prior weight C.
    #[inline]
    pub fn from_evidence(positive: f32, negative: f32, prior_weight: f32) -> Self {
        let share = 1.0 / (positive + negative + prior_weight);
        Self {
            belief: positive * share,
            uncertainty: prior_weight * share,
        }
    }

    /// Returns the disbelief mass.
    #[inline]
    pub fn disbelief(self) -> f32 {
        (1.0 - self.belief - self.uncertainty).max(0.0)
    }

    /// E = b + a·u (2).
    pub fn expectation(self, base_rate: f32) -> f32 {
        self.belief + base_rate * self.uncertainty
    }

    /// Discounts this opinion by the opinion held about its `source`.
    pub fn discount_by(self, source: Self) -> Self {
        Self {
            belief: source.belief * self.belief,
            uncertainty: 1.0 - source.belief * (1.0 - self.uncertainty),
        }
    }

    /// Returns whether the masses are non-negative and sum to at most 1.
    pub fn is_valid(self) -> bool {
        self.belief >= 0.0
            && self.uncertainty >= 0.0
            && self.belief + self.uncertainty <= 1.0 + 1e-4
    }
}

/// A weighted mean of opinions with its total weight, so that `join` is commutative and
/// associative. It fuses checks, windows and gateways.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consensus {
    belief: f32,
    uncertainty: f32,
    weight: f32,
}

impl Consensus {
    /// Creates the consensus of one `opinion` with the given `weight`.
    #[inline]
    pub fn of(opinion: Opinion, weight: f32) -> Self {
        Self {
            belief: weight * opinion.belief,
            uncertainty: weight * opinion.uncertainty,
            weight,
        }
    }

    /// Combines two weighted sums.
    #[inline]
    #[must_use]
    pub fn join(self, other: Self) -> Self {
        Self {
            belief: self.belief + other.belief,
            uncertainty: self.uncertainty + other.uncertainty,
            weight: self.weight + other.weight,
        }
    }

    /// Returns the weighted mean, or full uncertainty if the total weight is zero.
    #[inline]
    pub fn opinion(self) -> Opinion {
        if self.weight <= 0.0 {
            return Opinion::default();
        }
        Opinion {
            belief: self.belief / self.weight,
            uncertainty: self.uncertainty / self.weight,
        }
    }
}

/// Evidence that one period contributes (M).
const OBSERVATIONS_PER_PERIOD: f32 = 4.0;
/// Factor k that multiplies the accumulated evidence in each period.
const DECAY_FACTOR: f32 = 0.85;
/// Range of the prior weight. The upper bound stops an attacker from masking negative evidence with
/// the uncertainty that its own variance causes.
const PRIOR_WEIGHT: std::ops::RangeInclusive<f32> = 2.0..=3.5;
const EXTREMES_PERIODS: u8 = 8;

/// Accumulated evidence of one check. It is packed because each device has one per check.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed)]
pub struct Evidence {
    positive: f32,
    negative: f32,
    /// Minimum and maximum support, scaled to 0..=255, in the current and the previous block of
    /// `EXTREMES_PERIODS` periods.
    extremes: [[u8; 2]; 2],
    periods: u8,
}

/// The stored form of [`Evidence`].
#[derive(Serialize, Deserialize)]
pub struct EvidenceRecord {
    positive: f32,
    negative: f32,
    extremes: [[u8; 2]; 2],
    periods: u8,
}

// `persist_struct!` borrows each field, which a packed struct does not allow.
impl Persist for Evidence {
    type Record = EvidenceRecord;

    fn to_record(&self) -> EvidenceRecord {
        EvidenceRecord {
            positive: self.positive,
            negative: self.negative,
            extremes: self.extremes,
            periods: self.periods,
        }
    }

    fn from_record(record: EvidenceRecord) -> Self {
        Self {
            positive: record.positive,
            negative: record.negative,
            extremes: record.extremes,
            periods: record.periods,
        }
    }
}

impl Evidence {
    /// Adds one period. `support` is the positive fraction and `confidence` is its weight.
    #[inline]
    pub fn observe(&mut self, support: f32, confidence: f32) {
        let level = (support * 255.0) as u8;
        let [current, previous] = self.extremes;
        self.extremes = match self.periods.is_multiple_of(EXTREMES_PERIODS) {
            true => [
                [level; 2],
                if self.positive + self.negative > 0.0 {
                    current
                } else {
                    [level; 2]
                },
            ],
            false => [[current[0].min(level), current[1].max(level)], previous],
        };
        self.periods = self.periods.wrapping_add(1);
        self.decay();
        self.positive += OBSERVATIONS_PER_PERIOD * confidence * support;
        self.negative += OBSERVATIONS_PER_PERIOD * confidence * (1.0 - support);
    }

    /// Applies one period of decay.
    #[inline]
    pub fn decay(&mut self) {
        let decay = |evidence: f32| {
            if evidence < 1e-6 {
                0.0
            } else {
                evidence * DECAY_FACTOR
            }
        };
        self.positive = decay(self.positive);
        self.negative = decay(self.negative);
    }

    /// Discards the negative evidence.
    pub fn clear_negative(&mut self) {
        self.negative = 0.0;
    }

    /// Maps the evidence to an opinion. The prior weight C is the spread of the positive evidence
    /// (20), so an erratic device has higher uncertainty.
    #[inline]
    pub fn opinion(&self) -> Opinion {
        let [current, previous] = self.extremes;
        let spread = f32::from(current[1].max(previous[1]) - current[0].min(previous[0]))
            * (OBSERVATIONS_PER_PERIOD / 255.0);
        Opinion::from_evidence(
            self.positive,
            self.negative,
            spread.clamp(*PRIOR_WEIGHT.start(), *PRIOR_WEIGHT.end()),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn opinion() -> impl Strategy<Value = Opinion> {
        (0.0_f32..1e3, 0.0_f32..1e3, 2.0_f32..6.0)
            .prop_map(|(r, s, c)| Opinion::from_evidence(r, s, c))
    }

    fn arbitrary_consensus() -> impl Strategy<Value = Consensus> {
        (opinion(), 0.01_f32..20.0).prop_map(|(opinion, weight)| Consensus::of(opinion, weight))
    }

    fn is_close(a: Consensus, b: Consensus) -> bool {
        let a = a.opinion();
        let b = b.opinion();
        (a.belief - b.belief).abs() < 1e-5 && (a.uncertainty - b.uncertainty).abs() < 1e-5
    }

    proptest! {
        #[test]
        fn opinions_sum_to_one(a in arbitrary_consensus(), b in arbitrary_consensus(), source in opinion()) {
            let fused = a.join(b).opinion();
            let discounted = fused.discount_by(source);
            prop_assert!(fused.is_valid() && discounted.is_valid());
            prop_assert!((discounted.belief + source.belief * fused.disbelief() + discounted.uncertainty - 1.0).abs() < 1e-4);
        }

        #[test]
        fn consensus_is_commutative_and_associative(a in arbitrary_consensus(), b in arbitrary_consensus(), c in arbitrary_consensus()) {
            prop_assert!(is_close(a.join(b), b.join(a)));
            prop_assert!(is_close(a.join(b).join(c), a.join(b.join(c))));
        }
    }

    #[test]
    fn from_evidence_matches_worked_example() {
        let opinion = Opinion::from_evidence(7.0, 1.0, 2.0);
        assert!(
            (opinion.disbelief() - 0.1).abs() < 1e-6
                && (opinion.expectation(0.8) - 0.86).abs() < 1e-6
        );
    }

    #[test]
    fn erratic_evidence_increases_uncertainty() {
        let mut steady = Evidence::default();
        let mut erratic = Evidence::default();
        for period in 0..40 {
            steady.observe(0.5, 1.0);
            erratic.observe((period % 2) as f32, 1.0);
        }
        assert!(steady.opinion().uncertainty < 0.08);
        assert!(erratic.opinion().uncertainty > 1.5 * steady.opinion().uncertainty);
    }
}
