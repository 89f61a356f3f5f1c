//! One step, far larger than any before it, to a level that then stays constant. The readings of a
//! physical event keep changing.

use super::baseline::StreamBaseline;
use crate::types::record::persist_struct;
use crate::types::time::Time;

/// The number of readings for which the new level must be stable.
const MIN_STABLE_READINGS: u16 = 12;
/// A reading is stable within this fraction of the step plus this multiple of the noise floor.
const MAX_STEP_FRACTION: f32 = 0.15;
const NOISE_FLOOR_FACTOR: f32 = 3.0;
/// One more outlier ends the step.
const MAX_OUTLIERS: u8 = 2;
/// A reading within this fraction of the step from the old level has returned to it.
const RETURN_FRACTION: f32 = 0.4;

#[derive(Clone, Debug)]
pub struct StepChange {
    pub from: f32,
    pub to: f32,
    /// Peers that are normal after this time did not step with it.
    pub peer_cutoff: Time,
    pub stable_count: u16,
    outlier_count: u8,
    /// Whether it has been stable once. It then lasts until the stream returns.
    is_established: bool,
    /// Whether it has been reported as false data.
    pub is_confirmed: bool,
}

persist_struct!(StepChange => StepChangeRecord {
    from: f32,
    to: f32,
    peer_cutoff: Time,
    stable_count: u16,
    outlier_count: u8,
    is_established: bool,
    is_confirmed: bool,
});

impl StepChange {
    pub fn new(time: Time, from: f32, to: f32) -> Self {
        Self {
            from,
            to,
            peer_cutoff: time,
            stable_count: 0,
            outlier_count: 0,
            is_established: false,
            is_confirmed: false,
        }
    }

    pub fn get_size(&self) -> f32 {
        (self.to - self.from).abs()
    }

    /// Whether the new level has been stable for long enough, and the stream is not returning.
    pub fn is_stable(&self) -> bool {
        self.stable_count >= MIN_STABLE_READINGS && self.outlier_count == 0
    }

    /// Returns `None` once the step has ended, or has proved to be an outlier or a physical event.
    pub fn add_reading(
        mut self,
        time: Time,
        value: f32,
        baseline: &mut StreamBaseline,
    ) -> Option<Self> {
        let is_outlier = if self.is_established {
            // False data ends with a step back to the true value, which may have moved meanwhile.
            let has_returned = (value - self.from).abs() < RETURN_FRACTION * self.get_size()
                || self.is_confirmed && baseline.range.excess(value) == 0.0;
            if !has_returned {
                self.outlier_count = 0;
            }
            has_returned
        } else {
            (value - self.to).abs()
                > MAX_STEP_FRACTION * self.get_size() + NOISE_FLOOR_FACTOR * baseline.noise_floor
        };
        if is_outlier {
            self.outlier_count += 1;
            if self.outlier_count > MAX_OUTLIERS {
                self.update_baseline(baseline);
                return None;
            }
            return Some(self);
        }
        self.stable_count = self.stable_count.saturating_add(1);
        if self.stable_count <= MIN_STABLE_READINGS / 3 {
            self.peer_cutoff = time;
        }
        self.is_established |= self.stable_count >= MIN_STABLE_READINGS;
        Some(self)
    }

    /// A stable step that was not false data is normal for this stream from now on.
    pub fn update_baseline(&self, baseline: &mut StreamBaseline) {
        if self.is_established && !self.is_confirmed {
            baseline.record_step(self.get_size() / 3.0);
        }
    }
}
