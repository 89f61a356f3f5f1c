//! Cumulative fusion of a device's latest opinions.
//!
//! The geometric history (6) of the trust model and the cumulative curves (7–10) of ISLM-ED have
//! the same purpose, so one setting selects among them. Every curve is normalised by the sum of its
//! weights, and none is recursive.

use super::opinion::{Consensus, Opinion};
use crate::types::record::{Persist, RecordOf};

/// Maximum number of windows whose opinions are fused.
pub const MAX_HISTORY_WINDOWS: usize = 12;

/// How the weight of a window's opinion depends on its age.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Curve {
    /// The weight halves with each window of age.
    Geometric,
    /// The weight decreases linearly with age.
    Recent,
    /// The weight increases linearly with age.
    Early,
    /// All windows have equal weight.
    Even,
}

impl Curve {
    /// Returns the weights of `window_count` windows, newest first.
    pub fn weights(self, window_count: usize) -> [f32; MAX_HISTORY_WINDOWS] {
        std::array::from_fn(|age| match self {
            _ if age >= window_count => 0.0,
            Self::Geometric => 0.5_f32.powi(age as i32),
            Self::Recent => (window_count - age) as f32,
            Self::Early => (age + 1) as f32,
            Self::Even => 1.0,
        })
    }
}

/// Opinions, newest first.
#[derive(Clone, Debug, Default)]
pub struct History([Opinion; MAX_HISTORY_WINDOWS]);

impl Persist for History {
    type Record = [RecordOf<Opinion>; MAX_HISTORY_WINDOWS];

    fn to_record(&self) -> Self::Record {
        self.0.to_record()
    }

    fn from_record(record: Self::Record) -> Self {
        Self(Persist::from_record(record))
    }
}

impl History {
    /// Adds the newest opinion and drops the oldest.
    #[inline]
    pub fn push(&mut self, opinion: Opinion) {
        self.0.copy_within(..MAX_HISTORY_WINDOWS - 1, 1);
        self.0[0] = opinion;
    }

    /// Returns the weighted mean of the opinions.
    #[inline]
    pub fn fuse(&self, weights: &[f32; MAX_HISTORY_WINDOWS]) -> Opinion {
        let weighted = self
            .0
            .iter()
            .zip(weights)
            .map(|(opinion, weight)| Consensus::of(*opinion, *weight));
        weighted
            .fold(Consensus::default(), Consensus::join)
            .opinion()
    }

    /// Returns the opinions, newest first.
    pub fn newest_first(&self) -> &[Opinion] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn curve_weights_match_formulas() {
        let mut history = History::default();
        for belief in [0.0, 0.0, 1.0] {
            history.push(Opinion {
                belief,
                uncertainty: 0.0,
            });
        }
        for (curve, share) in <Curve as strum::VariantArray>::VARIANTS.iter().zip([
            4.0 / 7.0,
            3.0 / 6.0,
            1.0 / 6.0,
            1.0 / 3.0,
        ]) {
            assert!(
                (history.fuse(&curve.weights(3)).belief - share).abs() < 1e-6,
                "{curve}"
            );
        }
    }

    #[test]
    fn fused_belief_never_exceeds_one() {
        let mut history = History::default();
        for _ in 0..200 {
            history.push(Opinion {
                belief: 1.0,
                uncertainty: 0.0,
            });
        }
        assert!(
            <Curve as strum::VariantArray>::VARIANTS
                .iter()
                .all(|curve| history.fuse(&curve.weights(10)).belief == 1.0)
        );
    }
}
