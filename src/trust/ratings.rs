//! Applications' ratings of devices: the credibility of each reporter, and the resulting votes.

use std::collections::BTreeMap;

use crate::check::service::{RequestFeatures, Service};
use crate::model::beta::Beta;
use crate::model::random_neural_network;
use crate::types::device_id::DeviceId;
use crate::types::record::persist_struct;

/// The number of outcomes that a provider needs before ratings are verified against them.
const MIN_OUTCOMES_TO_VERIFY: f32 = 10.0;
/// The minimum weight of an unverified rating, so that a service known only from ratings is learned.
const UNVERIFIED_WEIGHT: f32 = 0.25;
/// The limit on distinct reporters.
pub const MAX_REPORTERS: usize = 4096;
const MAX_PAIRS: usize = 65_536;
/// The effective number of ratings in the record of one pair.
const PAIR_DECAY_LENGTH: f32 = 16.0;

/// The ratings of all reporters.
#[derive(Clone, Debug, Default)]
pub struct Ratings {
    /// Each reporter's counts of confirmed and contradicted ratings.
    credibility: BTreeMap<String, Beta>,
    /// By rated device and reporting device.
    pairs: BTreeMap<(DeviceId, DeviceId), Beta>,
    /// The number of accepted ratings.
    pub count: u64,
}

impl Ratings {
    /// Adds a weighted rating to `service`. Returns `None` at [`MAX_REPORTERS`].
    pub fn apply(
        &mut self,
        reporter: &str,
        service: &mut Service,
        features: RequestFeatures,
        good: bool,
    ) -> Option<()> {
        let expected = (service.sum_outcomes().total() >= MIN_OUTCOMES_TO_VERIFY)
            .then(|| service.predict_cached(features));
        service.record(
            features,
            good,
            self.compute_weight(reporter, good, expected)?,
        );
        Some(())
    }

    /// Scores `reporter` against `expected`, the success probability by other evidence, and returns
    /// the weight of its rating. Returns `None` at [`MAX_REPORTERS`].
    pub fn compute_weight(
        &mut self,
        reporter: &str,
        good: bool,
        expected: Option<f32>,
    ) -> Option<f32> {
        if self.credibility.len() >= MAX_REPORTERS && !self.credibility.contains_key(reporter) {
            // A reporter with no verified rating loses nothing with its record.
            self.credibility.retain(|_, record| record.total() > 0.0);
            if self.credibility.len() >= MAX_REPORTERS {
                return None;
            }
        }
        self.count += 1;
        let credibility = self.credibility.entry(reporter.into()).or_default();
        // A rating is no evidence about its reporter if both outcomes were likely.
        if let Some(expected) = expected.filter(|expected| (expected - 0.5).abs() > 0.3) {
            credibility.score_report(expected, f32::from(u8::from(good)));
        }
        let reporter_weight = credibility
            .opinion()
            .belief
            .max(0.2 * credibility.mean())
            .powi(2);
        let weight = if expected.is_some() {
            reporter_weight
        } else {
            reporter_weight.max(UNVERIFIED_WEIGHT)
        };
        Some(weight * (2.0 * credibility.mean() - 0.5).clamp(0.0, 1.0))
    }

    /// Returns the mean credibility of `reporter`.
    pub fn get_credibility(&self, reporter: &str) -> f32 {
        self.credibility
            .get(reporter)
            .copied()
            .unwrap_or_default()
            .mean()
    }

    /// Records a rating of device `to` by device `from`.
    pub fn record_vote(&mut self, from: DeviceId, to: DeviceId, good: bool) {
        if from == to || self.pairs.len() >= MAX_PAIRS && !self.pairs.contains_key(&(to, from)) {
            return;
        }
        let record = self.pairs.entry((to, from)).or_default();
        *record = Beta {
            good: record.good * (1.0 - 1.0 / PAIR_DECAY_LENGTH),
            bad: record.bad * (1.0 - 1.0 / PAIR_DECAY_LENGTH),
        };
        record.record(good, 1.0);
    }

    /// Returns one vote per pair, regardless of its number of ratings.
    pub fn iter_votes(&self) -> impl Iterator<Item = random_neural_network::Vote> {
        self.pairs
            .iter()
            .map(|((to, from), record)| random_neural_network::Vote {
                from: from.index(),
                to: to.index(),
                weight: random_neural_network::MAX_WEIGHT * record.opinion().expectation(1.0),
            })
    }

    /// Maps device ids through `map_id`, and removes the votes of unmapped devices.
    pub fn remap_ids(&mut self, map_id: impl Fn(DeviceId) -> Option<DeviceId>) {
        self.pairs = self
            .pairs
            .iter()
            .filter_map(|((to, from), record)| Some(((map_id(*to)?, map_id(*from)?), *record)))
            .collect();
    }
}

persist_struct!(Ratings => RatingsRecord {
    credibility: BTreeMap<String, Beta>,
    pairs: BTreeMap<(DeviceId, DeviceId), Beta>,
    count: u64,
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_table_prunes_only_unverified_reporters() {
        let mut ratings = Ratings::default();
        ratings.compute_weight("liar", false, Some(1.0));
        let credibility = ratings.get_credibility("liar");
        assert!(credibility < ratings.get_credibility("unknown"));
        for number in 0..2 * MAX_REPORTERS {
            assert!(
                ratings
                    .compute_weight(&number.to_string(), true, None)
                    .is_some()
            );
        }
        assert!(ratings.credibility.len() <= MAX_REPORTERS);
        assert_eq!(ratings.get_credibility("liar"), credibility);
    }
}
