//! The per-reading state of one stream: the Volterra predictor, the high band and runs of one value.

use std::hint::select_unpredictable;
use std::time::Duration;

use super::baseline::StreamBaseline;
use super::drift::DriftDetector;
use super::identity::StreamIdentity;
use super::step_change::StepChange;
use crate::model::filter_bank::{self, FilterBank, WINDOW};
use crate::model::robust_stats::fast_min;
use crate::model::volterra::Volterra;
use crate::protocol::quantity::Conversion;
use crate::types::record::{persist_enum, persist_struct};
use crate::types::time::Time;

/// Values are clamped to this magnitude, so that their squares stay finite.
const MAX_MAGNITUDE: f64 = 1e15;
/// `exceedance_bits` covers the latest 15 readings.
const EXCEEDANCE_MASK: u16 = 0x7fff;
/// A stream is noisy while this many of those exceed the noise threshold.
const MIN_NOISY_READINGS: u32 = 8;
/// An anomaly with no high-severity finding for this many readings becomes the new baseline.
const MAX_ANOMALY_READINGS: u16 = 160;
const INTERVAL_SMOOTHING: f32 = 0.06;
/// After a gap of more than this many intervals, the step threshold grows in proportion to it.
const MAX_USUAL_GAP_INTERVALS: f32 = 2.5;
/// The change before a step must be under this fraction of it.
const MAX_PRECEDING_CHANGE: f32 = 0.25;
/// A stream is frozen after this multiple of its maximum run, and at least `MIN_FROZEN_READINGS`.
const FROZEN_RUN_FACTOR: u16 = 3;
const MIN_FROZEN_READINGS: u16 = 24;
/// A stream with a coarse resolution repeats one value whenever its room is steady.
const MIN_COARSE_FROZEN_SECONDS: f32 = 3600.0;
/// Until it has this many readings, a stream is assumed to be what its name says.
const MIN_CLASSIFIED_READINGS: u32 = 64;
/// A stream with fewer readings expires after `TRANSIENT_TIMEOUT`, and others after `IDLE_TIMEOUT`.
const MIN_PERSISTENT_READINGS: u32 = 3;
const TRANSIENT_TIMEOUT: Duration = Duration::from_hours(3);
const IDLE_TIMEOUT: Duration = Duration::from_hours(7 * 24);

/// Where a stream's readings come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A message that the device sent.
    Report,
    /// A Modbus register, whose meaning is not on the wire.
    Register,
    /// The broker subscription, where any client may have published it.
    Subscription,
}

persist_enum!(Origin => OriginRecord {
    Report,
    Register,
    Subscription,
});

/// One number that a device reports repeatedly. The fields that each reading touches come first.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Stream {
    pub(super) key: u32,
    /// The number of valid readings.
    pub count: u32,
    pub(super) last_time: Time,
    /// Reading `n` is at index `n % WINDOW`.
    window: [f32; WINDOW],
    volterra: Volterra,
    /// The peers' latest change.
    pub(super) peer_trend: f32,
    /// The mean seconds between readings.
    pub(super) interval: f32,
    /// One bit for each of the latest readings: whether its high band exceeded the noise threshold.
    /// It is not adjacent to `run_length`, which would cause a store-forwarding stall.
    pub(super) exceedance_bits: u16,
    pub(super) origin: Origin,
    /// Whether its name says that it changes in steps during normal use.
    pub(super) is_unconstrained: bool,
    /// The number of consecutive readings that have repeated the previous one.
    pub(super) run_length: u16,
    /// Whether it has had a value in this window.
    pub(super) is_updated: bool,
    /// Whether the latest FFT window was far above its usual level in every band.
    pub(super) is_broadband: bool,
    pub(super) identity: StreamIdentity,
    /// One bit for each of the latest values: whether it was an error value.
    pub(super) fault_bits: u8,
    /// Whether its latest evaluation gave a high-severity finding.
    pub(super) is_contradicted: bool,
    pub(super) baseline: StreamBaseline,
    pub(super) anomaly: Option<Box<ActiveAnomaly>>,
    pub(super) drift: DriftDetector,
    /// A hash of the name under which it is compared with its peers.
    pub(super) peer_hash: u32,
    /// The latest error value.
    pub(super) fault_value: f32,
}

persist_struct!(Stream => StreamRecord {
    key: u32,
    count: u32,
    last_time: Time,
    window: [f32; WINDOW],
    volterra: Volterra,
    peer_trend: f32,
    interval: f32,
    exceedance_bits: u16,
    origin: Origin,
    is_unconstrained: bool,
    run_length: u16,
    is_updated: bool,
    is_broadband: bool,
    baseline: StreamBaseline,
    anomaly: Option<Box<ActiveAnomaly>>,
    drift: DriftDetector,
    peer_hash: u32,
    ..Self::new(0, Origin::Report)
});

/// Noise or a step in progress. The baseline learns nothing while there is one.
#[derive(Clone, Debug, Default)]
pub struct ActiveAnomaly {
    /// When the noise began, and its length in readings.
    pub noise: Option<(Time, u16)>,
    pub step: Option<StepChange>,
    /// The readings since its start, or since its latest high-severity finding.
    pub age: u16,
}

persist_struct!(ActiveAnomaly => ActiveAnomalyRecord {
    noise: Option<(Time, u16)>,
    step: Option<StepChange>,
    age: u16,
});

impl Stream {
    pub(super) fn new(key: u32, origin: Origin) -> Self {
        Self {
            key,
            count: 0,
            last_time: Time::ZERO,
            window: [0.0; WINDOW],
            volterra: Volterra::default(),
            peer_trend: 0.0,
            interval: 0.0,
            exceedance_bits: 0,
            origin,
            is_unconstrained: false,
            run_length: 0,
            is_updated: false,
            is_broadband: false,
            identity: StreamIdentity::default(),
            fault_bits: 0,
            is_contradicted: false,
            baseline: StreamBaseline::default(),
            anomaly: None,
            drift: DriftDetector::default(),
            peer_hash: 0,
            fault_value: 0.0,
        }
    }

    /// Whether its name or its behaviour makes noise and error values meaningful.
    #[inline]
    pub(super) fn is_monitored(&self) -> bool {
        !self.is_unconstrained && (self.baseline.tolerance > 0.0 || self.baseline.is_continuous)
    }

    /// Whether it varies as a measurement does. A set-point may have the name of one.
    #[inline]
    pub(super) fn is_measurement(&self) -> bool {
        self.is_monitored()
            && (self.baseline.is_continuous || self.baseline.has_frequent_changes(self.count))
    }

    /// Whether the content check treats it as a measurement.
    pub fn is_evaluated(&self) -> bool {
        self.is_measurement() || self.is_monitored() && self.count < MIN_CLASSIFIED_READINGS
    }

    /// Returns the latest valid reading, in the unit that the device sends.
    #[inline]
    pub fn latest(&self) -> f32 {
        self.get_previous(1)
    }

    /// Returns the `age`th reading from the end, where 1 is the latest.
    #[inline]
    pub(super) fn get_previous(&self, age: u32) -> f32 {
        self.window[self.count.wrapping_sub(age) as usize % WINDOW]
    }

    /// Returns the latest readings, oldest first.
    pub(super) fn get_recent(&self) -> [f32; WINDOW] {
        std::array::from_fn(|index| self.get_previous((WINDOW - index) as u32))
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        time: Time,
        raw_value: f64,
        learning_readings: u32,
        bank: &mut FilterBank,
    ) {
        self.is_updated = true;
        let Some(value) = self.decode_value(raw_value.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE) as f32)
        else {
            return;
        };
        let gap = time.secs_since(self.last_time);
        if self.count == 0 {
            self.window = [value; WINDOW];
        } else if !self.is_unconstrained {
            self.run_filters(time, value, gap, self.count >= learning_readings);
        }
        self.interval = if self.count < 2 {
            gap
        } else {
            self.interval
                + (fast_min(gap, 3.0 * self.interval + 1.0) - self.interval) * INTERVAL_SMOOTHING
        };
        self.window[self.count as usize % WINDOW] = value;
        // On overflow the count drops by a multiple of `WINDOW`.
        self.count = self.count.checked_add(1).unwrap_or(1 << 31);
        self.last_time = time;
        if (self.count as usize).is_multiple_of(WINDOW) && !self.is_unconstrained {
            let bands = bank.compute_magnitudes(&self.window);
            let is_learned = self.count > learning_readings;
            self.is_broadband = is_learned && self.baseline.is_exceeded_by(bands);
            // Repeated short bursts of noise must not raise the baseline.
            if self.anomaly.is_none() && self.exceedance_bits.count_ones() < MIN_NOISY_READINGS / 2
            {
                self.baseline.learn_window(&self.window, bands, is_learned);
            }
        }
    }

    #[inline]
    fn run_filters(&mut self, time: Time, value: f32, gap: f32, is_learned: bool) {
        let [a, b, c, d] = [1, 2, 3, 4].map(|age| self.get_previous(age));
        let change = value - a;
        let scale = self.baseline.predictor_scale;
        let past_changes = [(a - b) * scale, (b - c) * scale, (c - d) * scale];
        let error = self.volterra.step(
            past_changes,
            self.peer_trend * scale,
            change * scale,
            self.anomaly.is_none(),
        );
        // Repeats are unpredictable, so a branch would often be mispredicted. Only a selection of
        // integers compiles to none.
        let size_bits = change.abs().to_bits();
        let is_repeat = size_bits == 0;
        self.baseline.record_change(
            f32::from_bits(select_unpredictable(
                is_repeat,
                f32::MAX.to_bits(),
                size_bits,
            )),
            select_unpredictable(is_repeat, 0, self.run_length),
        );
        self.run_length = select_unpredictable(is_repeat, self.run_length.saturating_add(1), 0);
        let is_exceeded =
            is_learned && filter_bank::high_band(value, a, b).abs() > self.baseline.noise_threshold;
        self.exceedance_bits =
            (self.exceedance_bits << 1 | u16::from(is_exceeded)) & EXCEEDANCE_MASK;
        let threshold = self.baseline.step_threshold;
        let is_unpredicted =
            is_learned && change.abs() > threshold && error.abs() > threshold * scale;
        if is_unpredicted || self.exceedance_bits != 0 || self.anomaly.is_some() {
            let is_step = is_unpredicted
                && change.abs()
                    > threshold * (gap / (MAX_USUAL_GAP_INTERVALS * self.interval)).max(1.0)
                && (a - b).abs() < MAX_PRECEDING_CHANGE * change.abs();
            self.update_anomaly(time, value, is_step.then_some(a));
        }
        if self.anomaly.is_none() {
            // Only a change that lasts is a step: real sensors have outliers of one reading.
            self.baseline.record_step(fast_min(
                fast_min((a - b).abs(), (value - b).abs()),
                (value - c).abs(),
            ));
        }
    }

    #[cold]
    fn update_anomaly(&mut self, time: Time, value: f32, step_start: Option<f32>) {
        let is_noisy = self.exceedance_bits.count_ones() >= MIN_NOISY_READINGS;
        if !is_noisy && step_start.is_none() && self.anomaly.is_none() {
            return;
        }
        let anomaly = self.anomaly.get_or_insert_default();
        anomaly.noise = match anomaly.noise {
            _ if !is_noisy => None,
            Some((start, length)) => Some((start, length.saturating_add(1))),
            None => Some((time, 0)),
        };
        anomaly.step = match anomaly.step.take() {
            Some(step) => step.add_reading(time, value, &mut self.baseline),
            None => step_start.map(|from| StepChange::new(time, from, value)),
        };
        anomaly.age += 1;
        if anomaly.age >= MAX_ANOMALY_READINGS {
            self.accept_behavior();
        } else if anomaly.noise.is_none() && anomaly.step.is_none() {
            self.anomaly = None;
        }
    }

    /// Makes the current behaviour part of the baseline.
    pub(super) fn accept_behavior(&mut self) {
        if let Some(anomaly) = self.anomaly.take() {
            self.baseline
                .accept_window(&self.get_recent(), anomaly.noise.is_some());
            if let Some(step) = anomaly.step {
                step.update_baseline(&mut self.baseline);
            }
        }
        self.exceedance_bits = 0;
        self.is_contradicted = false;
        self.drift = DriftDetector::default();
    }

    /// Discards the evidence so far, so that only later readings can give a finding.
    pub(super) fn discard_anomalies(&mut self) {
        self.exceedance_bits = 0;
        self.is_contradicted = false;
        if let Some(anomaly) = &mut self.anomaly {
            anomaly.noise = None;
            if let Some(step) = &mut anomaly.step {
                step.stable_count = 0;
            }
        }
    }

    /// Expresses the history and the baseline in another unit.
    pub(super) fn convert_state(&mut self, conversion: Conversion) {
        self.window = self.window.map(|value| {
            conversion
                .apply(value)
                .clamp(-MAX_MAGNITUDE as f32, MAX_MAGNITUDE as f32)
        });
        self.peer_trend *= conversion.scale;
        self.baseline.convert(conversion);
        if let Some(step) = self
            .anomaly
            .as_mut()
            .and_then(|anomaly| anomaly.step.as_mut())
        {
            step.from = conversion.apply(step.from);
            step.to = conversion.apply(step.to);
        }
    }

    pub(super) fn get_step(&self) -> Option<&StepChange> {
        self.anomaly.as_ref()?.step.as_ref()
    }

    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        let max_run_length = self.baseline.max_run_length;
        self.run_length
            >= max_run_length
                .saturating_mul(FROZEN_RUN_FACTOR)
                .max(MIN_FROZEN_READINGS)
            && (!self.baseline.is_coarse()
                || f32::from(self.run_length) * self.interval >= MIN_COARSE_FROZEN_SECONDS)
    }

    #[inline]
    pub(super) fn get_confidence(&self, learning_readings: u32) -> f32 {
        if self.count < learning_readings {
            0.0
        } else {
            (self.count as f32 / (2 * learning_readings) as f32).min(1.0)
        }
    }

    pub(super) fn has_expired(&self, now: Time) -> bool {
        let timeout = if self.count < MIN_PERSISTENT_READINGS {
            TRANSIENT_TIMEOUT
        } else {
            IDLE_TIMEOUT
        };
        now.since(self.last_time) > timeout
    }
}
