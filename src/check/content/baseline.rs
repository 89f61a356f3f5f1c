//! The normal behaviour of one stream, learned from each block of `WINDOW` readings.

use crate::model::filter_bank::{self, BANDS, WINDOW};
use crate::model::robust_stats::{self, Envelope, fast_max, fast_min};
use crate::protocol::quantity::Conversion;
use crate::types::record::persist_struct;

/// The noise threshold is at least these multiples of the noise floor, of the resolution and of the
/// tolerance. Flicker over two steps of the resolution stays under the second.
pub(super) const NOISE_FLOOR_FACTOR: f32 = 4.0;
const RESOLUTION_FACTOR: f32 = 1.7;
const TOLERANCE_FACTOR: f32 = 0.04;
/// The step threshold is this multiple of the maximum step.
const STEP_FACTOR: f32 = 4.0;
/// A window is broadband at this multiple of every band's usual level.
const BROADBAND_FACTOR: f32 = 6.0;
/// Each window multiplies the maxima by this.
const DECAY_FACTOR: f32 = 0.998;
const RANGE_DECAY_RATE: f32 = 1e-4;
/// After the learning period, one window raises a maximum by at most this factor.
const MAX_GROWTH_FACTOR: f32 = 1.5;
/// The resolution of a stream that has never changed.
const UNKNOWN_RESOLUTION: f32 = 1e18;
/// The counts of rises and falls are halved when their sum exceeds this.
const MAX_CHANGE_COUNT: u16 = 4096;
/// This many changes show how a stream varies. A few suffice if they are fine and frequent.
const MIN_CHANGE_COUNT: u16 = 16;
const MIN_FINE_CHANGE_COUNT: u16 = 4;
/// A resolution under this many tolerances is fine. Set-points usually change by 0.5 °C or 1 °F.
const MAX_FINE_RESOLUTION: f32 = 0.45;
/// A resolution over this many tolerances is larger than a typical sensor's noise.
const MIN_COARSE_RESOLUTION: f32 = 0.2;
/// Changes are frequent at one in this many readings.
const MAX_READINGS_PER_CHANGE: u32 = 100;

/// All levels are in the stream's own unit.
#[derive(Clone, Debug)]
pub struct StreamBaseline {
    /// The reciprocal of the usual change, which scales the predictor's inputs.
    pub predictor_scale: f32,
    pub step_threshold: f32,
    pub noise_threshold: f32,
    /// The minimum nonzero change.
    resolution: f32,
    max_step: f32,
    pub max_run_length: u16,
    /// Whether it rises and falls by small steps, as a physical quantity does.
    pub is_continuous: bool,
    /// The decayed maximum of the high band's median.
    pub noise_floor: f32,
    pub range: Envelope,
    pub bands: [f32; BANDS],
    /// The numbers of rises and of falls.
    change_counts: [u16; 2],
    /// How far two healthy sensors may differ, or zero if that is unknown.
    pub tolerance: f32,
}

persist_struct!(StreamBaseline => StreamBaselineRecord {
    predictor_scale: f32,
    step_threshold: f32,
    noise_threshold: f32,
    resolution: f32,
    max_step: f32,
    max_run_length: u16,
    is_continuous: bool,
    noise_floor: f32,
    range: Envelope,
    bands: [f32; BANDS],
    change_counts: [u16; 2],
    tolerance: f32,
});

impl Default for StreamBaseline {
    fn default() -> Self {
        Self {
            predictor_scale: 0.0,
            step_threshold: f32::MAX,
            noise_threshold: f32::MAX,
            resolution: UNKNOWN_RESOLUTION,
            max_step: 0.0,
            max_run_length: 0,
            is_continuous: false,
            noise_floor: 0.0,
            range: Envelope::default(),
            bands: [0.0; BANDS],
            change_counts: [0; 2],
            tolerance: 0.0,
        }
    }
}

impl StreamBaseline {
    fn has_learned_window(&self) -> bool {
        self.predictor_scale > 0.0
    }

    pub fn set_tolerance(&mut self, tolerance: f32) {
        if tolerance == self.tolerance {
            return;
        }
        // The resolution starts at the tolerance, and stays there until a smaller change is seen.
        if tolerance > 0.0 && (self.resolution == self.tolerance || self.resolution > tolerance) {
            self.resolution = tolerance;
        }
        self.tolerance = tolerance;
        if self.has_learned_window() {
            self.update_thresholds();
        }
    }

    /// Expresses the levels in another unit. The caller then sets the tolerance.
    pub fn convert(&mut self, conversion: Conversion) {
        for difference in [&mut self.max_step, &mut self.noise_floor]
            .into_iter()
            .chain(&mut self.bands)
        {
            *difference *= conversion.scale;
        }
        // Firmware prints the same number of decimals in each unit.
        self.resolution = (self.resolution * conversion.scale.max(1.0)).min(UNKNOWN_RESOLUTION);
        if self.has_learned_window() {
            self.range = Envelope {
                low: conversion.apply(self.range.low),
                high: conversion.apply(self.range.high),
            };
            self.update_thresholds();
        }
    }

    /// Records a change of `size` that ended a run of `run_length` repeats.
    #[inline]
    pub fn record_change(&mut self, size: f32, run_length: u16) {
        self.resolution = fast_min(self.resolution, size);
        self.max_run_length = self.max_run_length.max(run_length);
    }

    #[inline]
    pub fn record_step(&mut self, size: f32) {
        self.max_step = fast_max(self.max_step, size);
    }

    /// Returns the minimum distance between two different levels.
    pub fn get_margin(&self) -> f32 {
        if self.tolerance > 0.0 {
            self.tolerance
        } else {
            (0.5 * self.range.width()).max(self.step_threshold)
        }
    }

    /// Whether its changes in `reading_count` readings are too many or too fine for a set-point.
    #[inline]
    pub fn has_frequent_changes(&self, reading_count: u32) -> bool {
        let change_count = self.change_counts[0] + self.change_counts[1];
        let is_frequent = u32::from(change_count) * MAX_READINGS_PER_CHANGE >= reading_count
            || change_count >= MAX_CHANGE_COUNT / 2;
        if self.resolution < MAX_FINE_RESOLUTION * self.tolerance {
            change_count >= MIN_CHANGE_COUNT || change_count >= MIN_FINE_CHANGE_COUNT && is_frequent
        } else {
            change_count >= MIN_CHANGE_COUNT && is_frequent
        }
    }

    /// Whether its resolution hides its noise, as whole percents of humidity do.
    pub fn is_coarse(&self) -> bool {
        self.tolerance > 0.0 && self.resolution > MIN_COARSE_RESOLUTION * self.tolerance
    }

    pub fn is_exceeded_by(&self, bands: [f32; BANDS]) -> bool {
        bands
            .iter()
            .zip(self.bands)
            .all(|(band, usual)| *band > BROADBAND_FACTOR * usual.max(self.resolution))
    }

    /// Once `is_learned`, growth is limited, so that the start of an attack does not become normal.
    #[inline]
    pub fn learn_window(&mut self, window: &[f32; WINDOW], bands: [f32; BANDS], is_learned: bool) {
        let resolution = self.resolution;
        let update_maximum = |maximum: f32, observed: f32| {
            let limited = if is_learned {
                observed.min(MAX_GROWTH_FACTOR * maximum + resolution)
            } else {
                observed
            };
            (maximum * DECAY_FACTOR).max(limited)
        };
        // The median is needed only if it can raise the noise floor.
        let mut high_band = compute_high_band(window);
        let exceeding_count = high_band
            .iter()
            .filter(|level| **level > self.noise_floor)
            .count();
        let level = if 2 * exceeding_count >= high_band.len() {
            robust_stats::median(&mut high_band)
        } else {
            0.0
        };
        self.noise_floor = update_maximum(self.noise_floor, level);
        self.bands = std::array::from_fn(|band| update_maximum(self.bands[band], bands[band]));
        self.max_step *= DECAY_FACTOR;
        self.extend_range(window);
        for (count, sign) in self.change_counts.iter_mut().zip([1.0, -1.0]) {
            *count += window
                .array_windows()
                .filter(|[a, b]| (b - a) * sign > 0.0)
                .count() as u16;
        }
        if self.change_counts[0] + self.change_counts[1] > MAX_CHANGE_COUNT {
            self.change_counts = self.change_counts.map(|count| count / 2);
        }
        self.update_thresholds();
    }

    /// Makes an anomalous `window` normal, without the limit on growth.
    pub fn accept_window(&mut self, window: &[f32; WINDOW], is_noisy: bool) {
        if is_noisy {
            self.noise_floor = self.noise_floor.max(2.0 * compute_noise_level(window));
            for [a, b] in window.array_windows() {
                self.record_step((b - a).abs());
            }
        }
        self.extend_range(window);
        self.update_thresholds();
    }

    /// Uses medians of three readings, so that one outlier does not widen the range.
    fn extend_range(&mut self, window: &[f32; WINDOW]) {
        for [a, b, c] in
            [0, 4, 9, 13].map(|start| [window[start], window[start + 1], window[start + 2]])
        {
            self.range
                .include(a.min(b).max(a.max(b).min(c)), RANGE_DECAY_RATE);
        }
    }

    fn update_thresholds(&mut self) {
        let resolution = self.resolution;
        let [rises, falls] = self.change_counts;
        self.noise_threshold = (NOISE_FLOOR_FACTOR * self.noise_floor)
            .max(RESOLUTION_FACTOR * resolution)
            .max(TOLERANCE_FACTOR * self.tolerance);
        self.step_threshold = (STEP_FACTOR * self.max_step.max(resolution)).max(self.tolerance);
        self.predictor_scale = 1.0 / self.noise_floor.max(resolution).max(1e-12);
        let is_bidirectional =
            rises.min(falls) >= MIN_CHANGE_COUNT && 8 * rises.min(falls) >= rises.max(falls);
        self.is_continuous =
            is_bidirectional && self.range.width() >= 2.5 * self.max_step.max(2.0 * resolution);
    }
}

#[inline]
fn compute_high_band(window: &[f32; WINDOW]) -> [f32; WINDOW - 2] {
    std::array::from_fn(|index| {
        filter_bank::high_band(window[index], window[index + 1], window[index + 2]).abs()
    })
}

/// Returns the median magnitude of the high band over `window`.
pub(super) fn compute_noise_level(window: &[f32; WINDOW]) -> f32 {
    robust_stats::median(&mut compute_high_band(window))
}
