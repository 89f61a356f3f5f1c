//! Detects a window whose traffic is unlike both the device's own history and its peers' cluster.

use super::monitor::FlowStats;
use super::range_baseline::{Episode, RangeBaseline, WindowClass};
use super::{Check, CheckSummary, DeviceWindow, Finding, Outcome, Severity, Workspace};
use crate::model::gmm::Point;
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::text::format_number;

/// The features that have a baseline. The fourth, the variation between slots, depends on the
/// device's phase in the window, and is compared only among peers.
const FEATURE_NAMES: [&str; 3] = ["packets a window", "bytes a packet", "bits a slot"];
/// How far outside its range a feature must be, as a natural logarithm: a factor of 2.5.
const MARGIN: f32 = 0.92;

/// The outlier check. All features are logarithms.
#[derive(Clone, Debug, Default)]
pub struct Outlier {
    baselines: [RangeBaseline; FEATURE_NAMES.len()],
    /// The moving average of the features.
    pub usual: Point,
    latest: Point,
    episode: Episode,
    /// Whether the latest window was outside the device's own range.
    pub is_out_of_range: bool,
}

persist_struct!(Outlier => OutlierRecord {
    baselines: [RangeBaseline; 3],
    usual: Point,
    latest: Point,
    episode: Episode,
    is_out_of_range: bool,
});

impl Check for Outlier {
    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        _: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        if !window.is_complete {
            return None;
        }
        let features = window.traffic.features(window.context.config.frames.slots);
        self.latest = features.map(|feature| (1.0 + feature).ln()).into();
        let confidence = window.get_confidence();
        let (feature, excess) = self.find_largest_excess();
        self.is_out_of_range = confidence.is_some() && excess > MARGIN;
        let is_anomalous = self.is_out_of_range
            && !window
                .peers
                .is_some_and(|peers| peers.change_windows_left > 0)
            && !window.context.groups.is_typical(window.group, &self.latest);
        let outcome = if is_anomalous && window.has_external_cause() {
            Outcome::Abstain
        } else if is_anomalous {
            let CheckSummary { observed, expected } = self.compare_feature(feature);
            Finding::new(
                FindingKind::Outlier,
                Severity::Low,
                format!("{observed} (usually {expected})"),
            )
            .into()
        } else {
            confidence.map_or(Outcome::Abstain, Outcome::Clear)
        };
        let class = window.classify(is_anomalous);
        self.episode
            .add_window(&mut self.baselines, self.latest.as_slice(), class);
        self.usual += (self.latest - self.usual) * window.get_averaging_weight(is_anomalous);
        Some(outcome)
    }

    fn summarize(&self, window: &DeviceWindow<'_>, _: Option<&FlowStats>) -> CheckSummary {
        match window.get_confidence() {
            Some(_) => self.compare_feature(self.find_largest_excess().0),
            None => window.summarize_learning(),
        }
    }

    fn accept_behavior(&mut self) {
        self.episode.accept(&mut self.baselines);
    }

    fn discard_anomalies(&mut self) {
        self.episode
            .end_as(WindowClass::Harmful, &mut self.baselines);
    }

    fn discard_window_baseline(&mut self) {
        *self = Self::default();
    }
}

impl Outlier {
    /// Returns the most packets that the device usually sends in a window.
    pub fn get_max_packet_count(&self) -> f32 {
        self.baselines[0].usual.high.exp_m1()
    }

    /// Returns the index of the feature that is furthest outside its range, and its excess.
    #[inline]
    fn find_largest_excess(&self) -> (usize, f32) {
        let mut largest = (0, 0.0);
        for (feature, baseline) in self.baselines.iter().enumerate() {
            let excess = baseline.usual.excess(self.latest[feature]);
            if excess > largest.1 {
                largest = (feature, excess);
            }
        }
        largest
    }

    fn compare_feature(&self, feature: usize) -> CheckSummary {
        let usual = self.baselines[feature].usual;
        let format_value = |logarithm: f32| format_number(logarithm.exp_m1());
        CheckSummary {
            observed: format!(
                "{} {}",
                format_value(self.latest[feature]),
                FEATURE_NAMES[feature]
            ),
            expected: format!(
                "{} to {}",
                format_value(usual.low),
                format_value(usual.high)
            ),
        }
    }
}
