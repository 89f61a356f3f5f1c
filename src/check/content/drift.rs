//! Detects bias and slow drift in a stream's offset from its peers' median.
//!
//! Rooms differ, so each stream has a usual offset, which adapts over a day. Rooms also vary
//! independently, so the deviation must exceed both the peers' deviations and its own earlier ones.

use crate::model::robust_stats::Spread;
use crate::types::record::persist_struct;

const ADAPTATION_SECONDS: f32 = 86_400.0;
const MAX_ADAPTATION_RATE: f32 = 0.1;
/// Its own deviations count as normal once they are between one and two periods old.
const PERIOD_SECONDS: f32 = 4.0 * 3600.0;
const DECAY_FACTOR: f32 = 0.995;
/// The limit is the largest of these multiples of the margin, of the peers' σ and of its own maximum.
const MARGIN_FACTOR: f32 = 1.25;
const PEER_SIGMA_FACTOR: f32 = 6.0;
const OWN_MAXIMUM_FACTOR: f32 = 1.6;
/// Reported drift ends below this fraction of the limit.
const HYSTERESIS: f32 = 0.6;
/// The usual offset starts as the mean of this many windows.
const INITIAL_WINDOWS: u8 = 8;
/// Minimum consecutive readings beyond the limit, which filters out short disturbances.
const MIN_DRIFT_READINGS: f32 = 60.0;
const MAX_READINGS_PER_WINDOW: f32 = 15.0;

/// All offsets are in the base unit.
#[derive(Clone, Debug, Default)]
pub struct DriftDetector {
    usual_offset: f32,
    /// The latest offset minus the usual one.
    pub deviation: f32,
    /// The maximum deviation in this period, in the previous one, and in all earlier ones.
    max_deviations: [f32; 3],
    period_seconds: f32,
    window_count: u8,
    exceeding_readings: f32,
}

persist_struct!(DriftDetector => DriftDetectorRecord {
    usual_offset: f32,
    deviation: f32,
    max_deviations: [f32; 3],
    period_seconds: f32,
    window_count: u8,
    exceeding_readings: f32,
});

impl DriftDetector {
    /// Adds the `offset` of a window that covers `seconds`. Returns the limit if the stream has
    /// been beyond it for `MIN_DRIFT_READINGS`.
    #[inline]
    pub fn add_offset(
        &mut self,
        offset: f32,
        seconds: f32,
        interval: f32,
        peer_deviation: Spread,
        margin: f32,
    ) -> Option<f32> {
        if self.window_count < INITIAL_WINDOWS {
            self.window_count += 1;
            self.usual_offset += (offset - self.usual_offset) / f32::from(self.window_count);
            return None;
        }
        self.deviation = offset - self.usual_offset;
        self.usual_offset +=
            self.deviation * (seconds / ADAPTATION_SECONDS).min(MAX_ADAPTATION_RATE);
        let distance = (self.deviation - peer_deviation.median).abs();
        self.max_deviations[0] = self.max_deviations[0].max(distance);
        self.period_seconds += seconds;
        if self.period_seconds >= PERIOD_SECONDS {
            let [current, previous, earlier] = self.max_deviations;
            self.max_deviations = [0.0, current, previous.max(DECAY_FACTOR * earlier)];
            self.period_seconds = 0.0;
        }
        let limit = (MARGIN_FACTOR * margin)
            .max(PEER_SIGMA_FACTOR * peer_deviation.sigma)
            .max(OWN_MAXIMUM_FACTOR * self.max_deviations[2]);
        let threshold = if self.exceeding_readings >= MIN_DRIFT_READINGS {
            HYSTERESIS * limit
        } else {
            limit
        };
        self.exceeding_readings = if distance > threshold {
            self.exceeding_readings + (seconds / interval).min(MAX_READINGS_PER_WINDOW)
        } else {
            0.0
        };
        (self.exceeding_readings >= MIN_DRIFT_READINGS).then_some(limit)
    }
}
