//! Points in time. The core receives the time as an argument, and never reads a clock.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Packets this far out of order are taken as simultaneous. A larger step back is a new clock.
pub const MAX_REORDERING: Duration = Duration::from_secs(2);

pub use super::duration::format_duration;

const MICROS_PER_SECOND: u64 = 1_000_000;

/// Microseconds since an origin: the Unix epoch in a capture, and the engine's start in the engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(u64);

impl Time {
    /// The origin.
    pub const ZERO: Self = Self(0);
    /// Later than every real time. Arithmetic saturates here.
    pub const NEVER: Self = Self(u64::MAX);

    /// Creates a time from microseconds since the origin.
    pub const fn from_micros(micros: u64) -> Self {
        Self(micros)
    }

    /// Creates a time from seconds since the origin.
    pub const fn from_secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(MICROS_PER_SECOND))
    }

    /// Creates a time from fractional seconds, rounded to a microsecond.
    pub fn from_secs_f64(seconds: f64) -> Self {
        Self((seconds * 1e6).round() as u64)
    }

    /// Microseconds since the origin.
    pub const fn micros(self) -> u64 {
        self.0
    }

    /// Whole seconds since the origin.
    pub const fn secs(self) -> u64 {
        self.0 / MICROS_PER_SECOND
    }

    /// Fractional seconds since the origin.
    pub fn secs_f64(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// The time since `earlier`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// [`Self::since`] in seconds, for statistics.
    pub fn secs_since(self, earlier: Self) -> f32 {
        self.0.saturating_sub(earlier.0) as i64 as f32 * 1e-6
    }

    /// The first multiple of `period` after this time.
    pub fn next_multiple(self, period: Duration) -> Self {
        let period = to_micros(period).max(1);
        Self((self.0 - self.0 % period).saturating_add(period))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(to_micros(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(to_micros(duration)))
    }
}

/// Shows Unix time as a UTC date.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match jiff::Timestamp::from_second(self.secs() as i64) {
            Ok(date) => date.strftime("%Y-%m-%d %H:%M:%S").fmt(f),
            Err(_) => write!(f, "{} s", self.secs()),
        }
    }
}

fn to_micros(duration: Duration) -> u64 {
    duration
        .as_secs()
        .saturating_mul(MICROS_PER_SECOND)
        .saturating_add(duration.subsec_micros().into())
}
