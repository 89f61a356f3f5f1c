//! The time series of a device's trust score, for charts.

use std::time::Duration;

use thin_vec::ThinVec;

use crate::types::time::Time;

const MAX_POINTS: usize = 96;
const MIN_SCORE_CHANGE: f32 = 0.06;

/// The latest significant changes of a score.
#[derive(Default)]
pub struct ScoreHistory {
    /// Wrapping seconds, and the score from that time on.
    points: ThinVec<(u32, f32)>,
    /// A copy of the last score, which avoids a cache miss in each window.
    latest: Option<f32>,
}

impl ScoreHistory {
    /// Appends `trust` if it differs significantly from the last point.
    #[inline]
    pub fn record_score(&mut self, now: Time, trust: f32) {
        if self
            .latest
            .is_none_or(|latest| (latest - trust).abs() > MIN_SCORE_CHANGE)
        {
            self.latest = Some(trust);
            if self.points.len() == MAX_POINTS {
                self.points.remove(0);
            }
            self.points.push((now.secs() as u32, trust));
        }
    }

    /// Returns the points, oldest first.
    pub fn points(&self, now: Time) -> impl Iterator<Item = (Time, f32)> {
        let age =
            move |second| Duration::from_secs((now.secs() as u32).wrapping_sub(second).into());
        self.points
            .iter()
            .map(move |&(second, trust)| (Time::from_secs(now.secs()) - age(second), trust))
    }
}
