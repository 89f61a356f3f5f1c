//! Evaluates one stream against its peers at the end of a window.

use super::baseline::{self, NOISE_FLOOR_FACTOR};
use super::stream::Stream;
use crate::check::{Finding, PlotData, Severity};
use crate::model::filter_bank::{FilterBank, WINDOW};
use crate::peers::{PeerObservation, PeerSample, PeerSamples, QUORUM, QuantityId};
use crate::types::finding_kind::FindingKind;
use crate::types::text::format_number;
use crate::types::time::Time;

/// The number of readings for which noise must last.
const MIN_NOISE_READINGS: u16 = 5;
/// Noise has ended if none of these latest readings exceeds the threshold.
const RECENT_EXCEEDANCE_MASK: u16 = 0b111;
/// Noise in only one stream may be a draught while it is under this many tolerances and has lasted
/// fewer than `MAX_TRANSIENT_READINGS`.
const MAX_TRANSIENT_TOLERANCES: f32 = 0.35;
const MAX_TRANSIENT_READINGS: u16 = 48;
/// White noise has equal magnitude in the high and the low band. Physical events have far less.
const MIN_HIGH_TO_LOW_RATIO: f32 = 0.45;
/// With this many exceedances a stream is not a normal peer. With more, drift is not tracked.
const MAX_NORMAL_EXCEEDANCES: u32 = 3;
/// A step that the peers do not contradict is reported for this many readings.
const MAX_BIAS_READINGS: u16 = 76;
/// A frozen stream needs no corroboration after this multiple of its maximum run, and at least
/// `MIN_UNCORROBORATED_RUN` readings.
const UNCORROBORATED_RUN_FACTOR: u16 = 10;
const MIN_UNCORROBORATED_RUN: u16 = 100;
/// A stream that may be merged is taken for several sensors above this noise floor, in tolerances.
const MIN_MERGED_NOISE_TOLERANCES: f32 = 0.25;

/// How far from its peers a stream must be after a step, and how large the step must be.
struct StepLimits {
    sigmas: f32,
    tolerances: f32,
}

/// The limits where another quantity of the device steps too.
const CORROBORATED_STEP: StepLimits = StepLimits {
    sigmas: 2.0,
    tolerances: 2.0,
};
/// The limits for a step in one stream only. A real probe can step by 3 °C.
const UNCORROBORATED_STEP: StepLimits = StepLimits {
    sigmas: 3.0,
    tolerances: 5.0,
};

/// The inputs for evaluating one device's streams.
pub(super) struct EvaluationContext<'a> {
    pub now: Time,
    pub peer_samples: &'a PeerSamples,
    pub bank: &'a mut FilterBank,
    pub observations: &'a mut Vec<(QuantityId, PeerObservation)>,
    pub identity_hash: u32,
    /// Separates the peer samples of a configured group from the others.
    pub group: u32,
    pub learning_readings: u32,
    pub window_seconds: f32,
    /// Whether a finding has high severity without contradicting peers.
    pub is_strict: bool,
    pub trusts_subscription: bool,
    pub has_single_stream: bool,
}

/// One stream's finding, before it is weighed with the device's other streams.
pub(super) struct CandidateFinding {
    pub finding: Finding,
    /// Whether it holds only if another of the device's streams shows the same.
    pub needs_corroboration: bool,
}

impl From<Finding> for CandidateFinding {
    fn from(finding: Finding) -> Self {
        Self {
            finding,
            needs_corroboration: false,
        }
    }
}

impl Stream {
    /// Returns the stream's finding. If `is_peer`, it also adds its observation to `context`.
    #[inline]
    pub(super) fn evaluate<'a>(
        &mut self,
        get_label: impl Fn() -> &'a str,
        is_peer: bool,
        context: &mut EvaluationContext<'_>,
    ) -> Option<CandidateFinding> {
        let mut candidate = None;
        if self.count >= context.learning_readings / 2 {
            let quantity = QuantityId(self.peer_hash ^ context.group);
            let sample = context.peer_samples.get(quantity);
            let drift_limit = self.compare_with_peers(sample, context.window_seconds);
            if is_peer && sample.is_none_or(|sample| sample.accepts_identity(context.identity_hash))
            {
                context
                    .observations
                    .push((quantity, self.to_observation(context.identity_hash)));
            }
            let is_abnormal = self.anomaly.is_some()
                || drift_limit.is_some()
                || self.is_broadband
                || self.is_frozen();
            if is_abnormal && self.count >= context.learning_readings {
                candidate = self.diagnose_stream(get_label(), context, sample, drift_limit);
            }
        }
        self.is_contradicted = candidate
            .as_ref()
            .is_some_and(|candidate| candidate.finding.severity == Severity::High);
        if self.has_fault() && !self.is_contradicted {
            return Some(self.describe_fault(get_label()).into());
        }
        candidate
    }

    /// Updates the unit, the peer trend and the drift. Returns the drift limit if that is exceeded.
    #[inline]
    fn compare_with_peers(
        &mut self,
        sample: Option<&PeerSample>,
        window_seconds: f32,
    ) -> Option<f32> {
        self.peer_trend = 0.0;
        let peers = sample.filter(|sample| sample.has_quorum())?;
        self.match_unit_to_peers(peers.level.median);
        let conversion = self.get_conversion();
        self.peer_trend = peers.trend / conversion.scale;
        if self.exceedance_bits.count_ones() > MAX_NORMAL_EXCEEDANCES || self.fault_bits & 1 != 0 {
            return None;
        }
        self.drift.add_offset(
            conversion.apply(self.latest()) - peers.level.median,
            self.interval.max(window_seconds),
            self.interval,
            peers.deviation,
            self.baseline.get_margin() * conversion.scale,
        )
    }

    #[inline]
    fn to_observation(&self, identity_hash: u32) -> PeerObservation {
        let conversion = self.get_conversion();
        PeerObservation {
            identity_hash,
            time: self.last_time,
            interval: self.interval,
            value: conversion.apply(self.latest()),
            trend: (self.latest() - self.get_previous(2)) * conversion.scale,
            noise_floor: self.baseline.noise_floor * conversion.scale,
            deviation: self.drift.deviation,
            is_normal: self.anomaly.is_none()
                && self.exceedance_bits.count_ones() < MAX_NORMAL_EXCEEDANCES,
            moving: !self.is_frozen(),
        }
    }

    #[cold]
    fn diagnose_stream(
        &mut self,
        label: &str,
        context: &mut EvaluationContext<'_>,
        sample: Option<&PeerSample>,
        drift_limit: Option<f32>,
    ) -> Option<CandidateFinding> {
        let is_broadband = std::mem::take(&mut self.is_broadband);
        if let Some(candidate) = self
            .detect_noise(label, context, sample)
            .or_else(|| self.detect_step(label, context, sample))
        {
            if candidate.finding.severity == Severity::High
                && let Some(anomaly) = &mut self.anomaly
            {
                anomaly.age = 0;
                if let Some(step) = &mut anomaly.step {
                    step.is_confirmed |= candidate.finding.kind == FindingKind::FalseData;
                }
            }
            return Some(candidate);
        }
        if !self.is_measurement() {
            return None;
        }
        let peers = sample.filter(|sample| sample.has_quorum());
        if self.is_frozen() && peers.is_none_or(|peers| 2 * peers.moving_count > peers.normal_count)
        {
            return Some(self.describe_frozen(label));
        }
        let finding = match drift_limit {
            Some(limit) => {
                let scale = self.get_conversion().scale;
                let detail = format!(
                    "{label} has moved by {} against its peers (expected within {})",
                    format_number(self.drift.deviation / scale),
                    format_number(limit / scale)
                );
                Finding::new(FindingKind::Drift, Severity::Medium, detail)
            }
            None if is_broadband
                && peers.is_none_or(|peers| 2 * peers.normal_count > peers.len()) =>
            {
                let detail = format!("{label} is far above its usual level in every band");
                Finding::new(FindingKind::Spectrum, Severity::Low, detail)
                    .with_plot(self.plot_spectrum(label, context.bank))
            }
            None => return None,
        };
        Some(finding.into())
    }

    fn describe_frozen(&self, label: &str) -> CandidateFinding {
        let max_run_length = self.baseline.max_run_length;
        let detail = format!(
            "{label} has been {} for {} readings (usually at most {})",
            format_number(self.latest()),
            self.run_length,
            max_run_length.saturating_add(1)
        );
        CandidateFinding {
            finding: Finding::new(FindingKind::Frozen, Severity::Medium, detail),
            needs_corroboration: self.run_length
                < max_run_length
                    .saturating_mul(UNCORROBORATED_RUN_FACTOR)
                    .max(MIN_UNCORROBORATED_RUN),
        }
    }

    fn detect_noise(
        &self,
        label: &str,
        context: &mut EvaluationContext<'_>,
        sample: Option<&PeerSample>,
    ) -> Option<CandidateFinding> {
        let (start, length) = self.anomaly.as_ref()?.noise?;
        if length < MIN_NOISE_READINGS || self.exceedance_bits & RECENT_EXCEEDANCE_MASK == 0 {
            return None;
        }
        let window = self.get_recent();
        let [low, _, high] = context.bank.compute_magnitudes(&window);
        if high < MIN_HIGH_TO_LOW_RATIO * low {
            return None;
        }
        let level = baseline::compute_noise_level(&window);
        let base_level = level * self.get_conversion().scale;
        let peer_count = sample
            .filter(|sample| {
                base_level > NOISE_FLOOR_FACTOR * sample.noise_floor
                    && !has_structure(&window, level)
            })
            .and_then(|sample| sample.count_contradicting_peers(context.identity_hash, start));
        let detail = format!(
            "{label} has turned to white noise of size {}{} (usually under {})",
            format_number(level),
            peer_count.map_or(String::new(), |count| format!(
                ", while {count} peers are calm"
            )),
            format_number(self.baseline.noise_threshold / NOISE_FLOOR_FACTOR)
        );
        let severity = self.select_severity(context, peer_count, sample)?;
        Some(CandidateFinding {
            finding: Finding::new(FindingKind::Noise, severity, detail)
                .with_plot(self.plot_spectrum(label, context.bank)),
            needs_corroboration: level < MAX_TRANSIENT_TOLERANCES * self.baseline.tolerance
                && length < MAX_TRANSIENT_READINGS,
        })
    }

    fn detect_step(
        &self,
        label: &str,
        context: &EvaluationContext<'_>,
        sample: Option<&PeerSample>,
    ) -> Option<CandidateFinding> {
        let step = self.get_step().filter(|step| step.is_stable())?;
        let range = self.baseline.range;
        let may_be_false = range.excess(self.latest()) > self.baseline.get_margin() / 2.0
            && (self.is_measurement() || context.is_strict)
            && !self.may_be_unit_change(step.from, step.to);
        let peer_count = sample
            .filter(|sample| may_be_false && self.exceeds_step_limits(sample, &CORROBORATED_STEP))
            .and_then(|sample| {
                sample.count_contradicting_peers(context.identity_hash, step.peer_cutoff)
            });
        let severity = self.select_severity(context, peer_count, sample)?;
        let observed = format!(
            "{label} stepped from {} to {} and stayed",
            format_number(step.from),
            format_number(step.to)
        );
        let usual = format!(
            "usually {} to {}",
            format_number(range.low),
            format_number(range.high)
        );
        let finding = match peer_count.zip(sample) {
            Some((count, sample)) => {
                let peer_level = format_number(self.get_conversion().revert(sample.level.median));
                let detail =
                    format!("{observed}, while {count} peers read about {peer_level} ({usual})");
                Finding::new(FindingKind::FalseData, severity, detail)
            }
            None if may_be_false && context.is_strict => Finding::new(
                FindingKind::FalseData,
                severity,
                format!("{observed} ({usual})"),
            ),
            None if step.stable_count > MAX_BIAS_READINGS => return None,
            None => {
                let detail = format!(
                    "{observed} (usual steps are under {})",
                    format_number(self.baseline.step_threshold)
                );
                Finding::new(FindingKind::Bias, Severity::Medium, detail)
            }
        };
        let plot = PlotData {
            caption: format!("the latest readings of {label}, and its level before"),
            observed: self.get_recent().into(),
            expected: vec![step.from; WINDOW],
        };
        // One stream of unknown meaning that steps beside constant ones may be a lamp.
        let is_sufficient = sample
            .is_some_and(|sample| self.exceeds_step_limits(sample, &UNCORROBORATED_STEP))
            && (self.baseline.tolerance > 0.0 || context.has_single_stream);
        Some(CandidateFinding {
            finding: finding.with_plot(plot),
            needs_corroboration: !is_sufficient,
        })
    }

    /// Without a tolerance the peers' spread is the only scale, so its limit is doubled.
    fn exceeds_step_limits(&self, sample: &PeerSample, limits: &StepLimits) -> bool {
        let conversion = self.get_conversion();
        let tolerance = self.baseline.tolerance;
        let distance = sample.level.distance(
            conversion.apply(self.latest()),
            tolerance * conversion.scale / 2.0,
        );
        if tolerance > 0.0 {
            distance > limits.sigmas
                && self
                    .get_step()
                    .is_some_and(|step| step.get_size() >= limits.tolerances * tolerance)
        } else {
            distance > 2.0 * limits.sigmas
        }
    }

    /// Returns `None` if most peers are abnormal too, which indicates a physical change.
    fn select_severity(
        &self,
        context: &EvaluationContext<'_>,
        peer_count: Option<usize>,
        sample: Option<&PeerSample>,
    ) -> Option<Severity> {
        if peer_count.is_none()
            && sample.is_some_and(|sample| {
                sample.len() > QUORUM && 2 * sample.normal_count < sample.len()
            })
        {
            return None;
        }
        let is_merged = self.identity.may_be_merged
            && self.baseline.tolerance > 0.0
            && self.baseline.noise_floor > MIN_MERGED_NOISE_TOLERANCES * self.baseline.tolerance;
        let is_harmful = self.is_attributable(context.is_strict, context.trusts_subscription)
            && (context.is_strict || peer_count.is_some() && !is_merged);
        Some(if is_harmful {
            Severity::High
        } else {
            Severity::Medium
        })
    }

    fn plot_spectrum(&self, label: &str, bank: &mut FilterBank) -> PlotData {
        PlotData {
            caption: format!("the low, middle and high band of {label}, and their usual levels"),
            observed: bank.compute_magnitudes(&self.get_recent()).into(),
            expected: self.baseline.bands.into(),
        }
    }
}

/// Whether noise of size `level` has a benign form: turbulence on top of a real change, or two
/// constant series that alternate under one name.
fn has_structure(window: &[f32; WINDOW], level: f32) -> bool {
    const MIN_CHANGE_FACTOR: f32 = 3.0;
    const MAX_REPEAT_FRACTION: f32 = 0.2;
    const MIN_REPEAT_COUNT: usize = 5;
    let (earlier, later) = window.split_at(WINDOW / 2);
    let change = (later.iter().sum::<f32>() - earlier.iter().sum::<f32>()) / later.len() as f32;
    let is_repeat =
        |[a, b, c]: &&[f32; 3]| (c - b).abs().min((c - a).abs()) < MAX_REPEAT_FRACTION * level;
    change.abs() > MIN_CHANGE_FACTOR * level
        || window.array_windows().filter(is_repeat).count() >= MIN_REPEAT_COUNT
}
