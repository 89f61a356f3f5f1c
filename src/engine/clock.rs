//! The engine's own time, which never runs backward whatever its input does.

use std::time::Duration;

use crate::types::time::{MAX_REORDERING, Time};

/// Keeps the engine's times clear of zero, which means "never".
const ORIGIN: u64 = 86_400_000_000;
/// Later input is damage. This is in the year 10889.
const LATEST: u64 = 1 << 48 << 10;

#[derive(Default)]
pub(super) struct Clock {
    now: Time,
    /// The engine's time less the input's, and the wall's less the engine's. Both wrap.
    shift: u64,
    to_wall: u64,
    running: bool,
    /// Whether the input is a steady clock with the wall's told apart. Then a step back is a late packet.
    live: bool,
}

/// How the input moved.
#[derive(PartialEq, Eq)]
pub(super) enum ClockStep {
    Forward(Time),
    /// It began, stepped back, or has no time. What came before it is unknown.
    Break(Time),
}

impl Clock {
    pub fn now(&self) -> Time {
        self.now
    }

    /// Follows the input, if that has only moved a little and stays before `limit`.
    #[inline]
    pub fn within(&mut self, input: Time, limit: Time) -> Option<Time> {
        let time = Time::from_micros(input.micros().wrapping_add(self.shift));
        (time < limit && time + MAX_REORDERING >= self.now).then(|| {
            self.now = self.now.max(time);
            self.now
        })
    }

    /// Where the input has moved to. The caller then leads the clock there with [`Self::set`].
    pub fn read(&mut self, input: Time) -> ClockStep {
        let time = Time::from_micros(input.micros().wrapping_add(self.shift));
        if self.running && (input == Time::ZERO || input.micros() > LATEST) {
            return ClockStep::Break(self.now);
        }
        if self.running && time + MAX_REORDERING >= self.now && time.micros() < 16 * LATEST {
            return ClockStep::Forward(time.max(self.now));
        }
        if self.live {
            return ClockStep::Break(self.now);
        }
        let start = if self.now == Time::ZERO {
            Time::from_micros(input.micros().min(LATEST) + ORIGIN)
        } else {
            self.now
        };
        self.shift = start.micros().wrapping_sub(input.micros());
        self.to_wall = self.shift.wrapping_neg();
        self.running = true;
        ClockStep::Break(start)
    }

    pub fn set(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    pub fn translate(&self, input: Time) -> Time {
        if self.running {
            Time::from_micros(input.micros().wrapping_add(self.shift))
        } else {
            self.now
        }
    }

    pub fn set_wall(&mut self, input: Time, wall: Time) {
        (self.to_wall, self.live) = (
            wall.micros().wrapping_sub(self.translate(input).micros()),
            self.running,
        );
    }

    pub fn wall(&self, time: Time) -> Time {
        Time::from_micros((time.micros().wrapping_add(self.to_wall) as i64).max(0) as u64)
    }
}

/// The cause of a period without packets in a capture file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IdlePeriod {
    Normal,
    /// The capturing host's clock stepped forward, or capture paused briefly.
    ClockStep,
    /// Capture stopped and started again.
    Outage,
}

/// Compares each period without packets with the earlier ones. All spans are in seconds.
#[derive(Default)]
pub(super) struct GapDetector {
    /// The decayed maximum of all idle periods. An outage raises it only gradually.
    max_idle: f32,
    /// The decayed maximum of the normal ones.
    max_normal_idle: f32,
    /// The latest abnormal one. It decays quickly, and makes an immediate repeat normal.
    recent_step: f32,
}

impl GapDetector {
    const DECAY_FACTOR: f32 = 0.999;
    const STEP_DECAY_FACTOR: f32 = 0.98;
    const MIN_OUTAGE_WINDOWS: f32 = 3.0;
    const OUTAGE_FACTOR: f32 = 4.0;
    const MIN_STEP_WINDOWS: f32 = 0.3;
    /// A shorter step makes no regular device miss its heartbeat.
    const STEP_FACTOR: f32 = 1.75;
    /// With fewer devices, the idle period may be the silence of the only sensor.
    const MIN_STEP_DEVICES: usize = 3;

    pub fn classify_idle_period(
        &mut self,
        idle: f32,
        window_length: Duration,
        device_count: usize,
    ) -> IdlePeriod {
        let window = window_length.as_secs_f32();
        let is_outage =
            idle > (Self::MIN_OUTAGE_WINDOWS * window).max(Self::OUTAGE_FACTOR * self.max_idle);
        let learned_idle = if is_outage {
            idle.min(1.5 * self.max_idle.max(10.0))
        } else {
            idle
        };
        self.max_idle = (self.max_idle * Self::DECAY_FACTOR).max(learned_idle);
        let usual_idle = self.max_normal_idle.max(self.recent_step);
        let is_step = idle > (Self::MIN_STEP_WINDOWS * window).max(Self::STEP_FACTOR * usual_idle);
        if is_step {
            self.recent_step = idle;
        } else {
            self.recent_step = (self.recent_step * Self::STEP_DECAY_FACTOR).max(1e-3);
            self.max_normal_idle = (self.max_normal_idle * Self::DECAY_FACTOR).max(idle);
        }
        if is_outage {
            IdlePeriod::Outage
        } else if is_step && device_count >= Self::MIN_STEP_DEVICES {
            IdlePeriod::ClockStep
        } else {
            IdlePeriod::Normal
        }
    }
}
