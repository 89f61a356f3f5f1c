//! Detects a change in the shape of a window's traffic over time, measured against Bessel templates.

use smallvec::SmallVec;

use super::monitor::FlowStats;
use super::range_baseline::{Episode, RangeBaseline, WindowClass};
use super::{
    Check, CheckSummary, DeviceWindow, Finding, Outcome, PlotData, Severity, Stage, Workspace,
};
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;

/// The residual of the best template, and the duty cycle. One burst and a steady stream both fit
/// some template, so the residual alone does not tell them apart.
pub type Shape = [f32; 2];

const RESIDUAL: usize = 0;
const DUTY_CYCLE: usize = 1;
/// How far outside its range, and from its peers' median, each feature must be.
const MARGINS: Shape = [0.2, 0.35];
const PEER_SIGMAS: f32 = 4.0;
/// The duty cycle must also change by this factor. It doubles when a device's clock drifts, and each
/// burst then spans two slots.
const MIN_DUTY_CYCLE_FACTOR: f32 = 2.2;

/// The pattern check.
#[derive(Clone, Debug, Default)]
pub struct Pattern {
    baselines: [RangeBaseline; 2],
    /// The moving average of the features.
    pub usual: Shape,
    latest: Shape,
    episode: Episode,
    /// Whether the duty cycle of the latest window was unlike both its own and its peers'.
    pub has_anomalous_duty_cycle: bool,
}

persist_struct!(Pattern => PatternRecord {
    baselines: [RangeBaseline; 2],
    usual: Shape,
    latest: Shape,
    episode: Episode,
    ..Pattern::default()
});

impl Check for Pattern {
    const STAGE: Stage = Stage::Summary;
    const RECORD_VERSION: u32 = 2;

    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        _: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        if !window.is_complete {
            return None;
        }
        let mut busy_slots = SmallVec::<_, 16>::new();
        for slot in window.traffic.bits() {
            busy_slots.push(slot);
        }
        let templates = window.context.templates;
        self.latest = [
            templates.fit_residual(&busy_slots),
            templates.compute_duty_cycle(&busy_slots),
        ];
        let confidence = window.get_confidence();
        let anomalous_feature = confidence.and_then(|_| self.find_anomalous_feature(window));
        let outcome = match anomalous_feature {
            Some(_) if window.has_external_cause() => Outcome::Abstain,
            Some(feature) => self.build_finding(feature, &busy_slots, window).into(),
            None => confidence.map_or(Outcome::Abstain, Outcome::Clear),
        };
        self.has_anomalous_duty_cycle = anomalous_feature == Some(DUTY_CYCLE);
        let is_anomalous = anomalous_feature.is_some();
        self.episode.add_window(
            &mut self.baselines,
            &self.latest,
            window.classify(is_anomalous),
        );
        let weight = window.get_averaging_weight(is_anomalous);
        for (usual, latest) in self.usual.iter_mut().zip(self.latest) {
            *usual += (latest - *usual) * weight;
        }
        Some(outcome)
    }

    fn summarize(&self, window: &DeviceWindow<'_>, _: Option<&FlowStats>) -> CheckSummary {
        match window.get_confidence() {
            Some(_) => {
                self.compare_feature(self.find_anomalous_feature(window).unwrap_or(RESIDUAL))
            }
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

impl Pattern {
    #[inline]
    fn find_anomalous_feature(&self, window: &DeviceWindow<'_>) -> Option<usize> {
        let is_unlike_peers = |feature: usize| {
            window.peers.is_none_or(|peers| {
                let distance = peers.shape[feature]
                    .distance(self.latest[feature], MARGINS[feature] / PEER_SIGMAS);
                distance > PEER_SIGMAS && peers.change_windows_left == 0
            })
        };
        let [residual, duty_cycle] = self.latest;
        let usual = self.baselines[DUTY_CYCLE].usual;
        // Another amount of traffic changes the duty cycle too, which is no further evidence.
        if usual.excess(duty_cycle) > MARGINS[DUTY_CYCLE]
            && !(usual.low / MIN_DUTY_CYCLE_FACTOR..usual.high * MIN_DUTY_CYCLE_FACTOR)
                .contains(&duty_cycle)
            && !window.is_out_of_range
            && is_unlike_peers(DUTY_CYCLE)
        {
            return Some(DUTY_CYCLE);
        }
        // The residual moves gradually with the device's phase, so its recent values count at once.
        let recent = self
            .episode
            .get_provisional_range(&self.baselines[RESIDUAL]);
        (recent.excess(residual) > MARGINS[RESIDUAL] && is_unlike_peers(RESIDUAL))
            .then_some(RESIDUAL)
    }

    fn compare_feature(&self, feature: usize) -> CheckSummary {
        let value = self.latest[feature];
        let usual = self.baselines[feature].usual;
        if feature == RESIDUAL {
            return CheckSummary {
                observed: format!("{value:.2} from the nearest Bessel pattern"),
                expected: format!("{:.2} to {:.2}", usual.low, usual.high),
            };
        }
        CheckSummary {
            observed: format!("spread over {:.0}% of a window", 100.0 * value),
            expected: format!("{:.0}% to {:.0}%", 100.0 * usual.low, 100.0 * usual.high),
        }
    }

    #[cold]
    fn build_finding(
        &self,
        feature: usize,
        busy_slots: &[(usize, f32)],
        window: &DeviceWindow<'_>,
    ) -> Finding {
        let templates = window.context.templates;
        let fit = templates.fit(busy_slots);
        let mut series = vec![0.0; window.context.config.frames.slots];
        for &(slot, bits) in busy_slots {
            series[slot] = bits;
        }
        let plot = PlotData {
            caption: format!(
                "bits in each slot, and the best pattern (order {})",
                fit.order()
            ),
            observed: series,
            expected: templates.sample_curve(fit),
        };
        let CheckSummary { observed, expected } = self.compare_feature(feature);
        let detail = format!("traffic is {observed} (usually {expected})");
        Finding::new(FindingKind::Pattern, Severity::Low, detail).with_plot(plot)
    }
}
