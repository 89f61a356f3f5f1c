//! Detects silence in a device that sends at regular intervals. Every packet is a heartbeat.
//!
//! Heartbeats and misses move the device's RNNTM weight, and the solution of that network decides
//! when it has recovered. Silence is never harm, since it is the victim of an attack that stops sending.

use std::time::Duration;

use super::monitor::FlowStats;
use super::{
    Check, CheckSummary, DeviceSettings, DeviceWindow, Finding, Outcome, SentPacket, Severity,
    Workspace,
};
use crate::config::Config;
use crate::model::random_neural_network::{self as rnn, Weight};
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::text::format_number;
use crate::types::time::Time;

/// Packets closer together than this are one heartbeat.
const MIN_GAP_SECONDS: f32 = 0.25;
/// The timeout is the larger of these multiples of the usual gap and of the maximum gap.
const USUAL_GAP_FACTOR: f32 = 2.75;
const MAX_GAP_FACTOR: f32 = 1.4;
/// The multiple of the maximum gap for a device that has skipped several heartbeats before.
const LOSSY_GAP_FACTOR: f32 = 3.0;
/// The multiple of a configured interval.
const FIXED_GAP_FACTOR: f32 = 1.5;
/// A device whose maximum gap exceeds this many usual ones is not regular.
const MAX_GAP_RATIO: f32 = 4.5;
/// The maximum gap loses half of its weight in about 3,500 usual ones.
const DECAY_RATE: f32 = 2e-4;
/// The usual gap is averaged over this many gaps, and is used once it rests on the second number.
const AVERAGING_GAPS: f32 = 64.0;
const MIN_OBSERVED_GAPS: f32 = 20.0;
/// A reboot is an outage, and may be followed by a pause during boot.
const MAX_OUTAGE_COUNT: f32 = 2.5;
const MAX_BEATS_PER_WINDOW: u16 = 32;
/// One long gap that starts within this time of a device's first packet is discarded.
const STARTUP_SECONDS: f32 = 120.0;

/// The heartbeat check. All spans are in seconds.
#[derive(Clone, Debug, Default)]
pub struct Heartbeat {
    last_beat: Time,
    /// The time-weighted mean gap, which bursts do not shorten.
    usual_gap: f32,
    max_gap: f32,
    /// The span that `usual_gap` is averaged over.
    observed_seconds: f32,
    /// The decayed number of misses that it has returned from.
    outage_count: f32,
    /// Heartbeats in this window.
    beat_count: u16,
    is_missing: bool,
    /// Whether it is missing, or has not recovered yet.
    pub is_silent: bool,
    pub weight: Weight,
    downtime: f32,
    lifetime: f32,
    /// The second-longest gap of the startup period.
    second_startup_gap: f32,
}

persist_struct!(Heartbeat => HeartbeatRecord {
    last_beat: Time,
    usual_gap: f32,
    max_gap: f32,
    observed_seconds: f32,
    outage_count: f32,
    beat_count: u16,
    is_missing: bool,
    is_silent: bool,
    weight: Weight,
    downtime: f32,
    lifetime: f32,
    ..Self::default()
});

/// The inputs that decide when a heartbeat is due.
#[derive(Clone, Copy)]
pub struct Schedule {
    fixed_interval: Option<Duration>,
    observed_since: Time,
    has_baseline: bool,
    window_length: Duration,
}

impl Schedule {
    /// The last three parameters are those of [`DeviceWindow`].
    #[inline]
    pub fn new(
        config: &Config,
        settings: &DeviceSettings,
        window_count: u32,
        observed_since: Time,
    ) -> Self {
        Self {
            fixed_interval: settings.get_group(config).and_then(|group| group.heartbeat),
            observed_since,
            has_baseline: window_count >= config.learning.frames,
            window_length: config.frames.length,
        }
    }

    #[inline]
    fn from_window(window: &DeviceWindow<'_>) -> Self {
        Self::new(
            window.context.config,
            &window.settings,
            window.window_count,
            window.observed_since,
        )
    }
}

impl Check for Heartbeat {
    #[inline]
    fn record_packet(&mut self, packet: &SentPacket) {
        let gap = packet.time.secs_since(self.last_beat);
        if gap < MIN_GAP_SECONDS {
            return;
        }
        let previous_beat = std::mem::replace(&mut self.last_beat, packet.time);
        let was_missing = std::mem::take(&mut self.is_missing);
        if gap >= 0.5 * self.usual_gap || was_missing {
            self.beat_count = self.beat_count.saturating_add(1);
        }
        if previous_beat <= packet.observed_since {
            return;
        }
        let is_starting = self.lifetime < STARTUP_SECONDS;
        self.lifetime += gap;
        if was_missing {
            self.record_outage(gap);
        } else if is_starting {
            self.record_startup_gap(gap);
        } else {
            self.record_gap(gap);
        }
    }

    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        _: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        for _ in 0..std::mem::take(&mut self.beat_count).min(MAX_BEATS_PER_WINDOW) {
            self.weight.beat();
        }
        let level = window.field.compute_relative_q(self.weight.value);
        self.is_silent &= self.is_missing || level < rnn::TRUSTWORTHY;
        if !self.is_silent && self.weight.value >= rnn::MAX_WEIGHT && level < rnn::UNTRUSTWORTHY {
            let detail = format!(
                "others' votes leave it {:.0}% of a healthy device's trust (expected over {:.0}%)",
                100.0 * level,
                100.0 * rnn::UNTRUSTWORTHY
            );
            return Some(Finding::new(FindingKind::Distrust, Severity::Medium, detail).into());
        }
        Some(
            match self
                .get_timeout(&Schedule::from_window(window))
                .and(window.get_confidence())
            {
                Some(confidence) if !self.is_silent => Outcome::Clear(confidence * level),
                _ => Outcome::Abstain,
            },
        )
    }

    fn summarize(&self, window: &DeviceWindow<'_>, _: Option<&FlowStats>) -> CheckSummary {
        let schedule = Schedule::from_window(window);
        match self.get_timeout(&schedule) {
            Some(_) => self.compare_gap(window.context.now, &schedule),
            None if schedule.has_baseline => CheckSummary::abstain("it has no regular interval"),
            None => window.summarize_learning(),
        }
    }
}

impl Heartbeat {
    /// Describes the device's values in the Random Neural Network, whose input is `field`.
    pub fn describe_network(&self, field: rnn::Field) -> String {
        let q = field.q(self.weight.value);
        let long_run = rnn::compute_long_run_level(field, self.downtime / self.lifetime.max(1.0));
        format!(
            "q {q:.2}, level {:.1} ({long_run:.1} in the long run)",
            rnn::compute_expected_level(q)
        )
    }

    #[inline]
    fn record_gap(&mut self, gap: f32) {
        self.observed_seconds =
            (self.observed_seconds + gap).min(AVERAGING_GAPS * self.usual_gap.max(gap));
        self.usual_gap += (gap - self.usual_gap) * gap / self.observed_seconds;
        let decay = 1.0 - DECAY_RATE * gap / self.usual_gap;
        self.max_gap = gap.max(self.max_gap * decay);
        self.outage_count = if self.outage_count < 0.01 {
            0.0
        } else {
            self.outage_count * decay
        };
    }

    /// At the end of the startup period, discards a single pause, which would make the device look
    /// irregular for hours.
    #[cold]
    fn record_startup_gap(&mut self, gap: f32) {
        self.second_startup_gap = self.second_startup_gap.max(gap.min(self.max_gap));
        self.record_gap(gap);
        if self.lifetime >= STARTUP_SECONDS
            && self.max_gap > USUAL_GAP_FACTOR * self.second_startup_gap
        {
            self.usual_gap = self.second_startup_gap;
            self.max_gap = self.second_startup_gap;
            self.observed_seconds = self.second_startup_gap;
        }
    }

    /// A single long outage is not learned. Short or recurring ones are normal for the device.
    #[cold]
    fn record_outage(&mut self, gap: f32) {
        self.downtime += gap;
        let is_short = gap < 4.0 * USUAL_GAP_FACTOR * self.usual_gap;
        if self.outage_count > 0.5 || is_short || self.lifetime - self.downtime < 4.0 * gap {
            self.max_gap = self.max_gap.max(gap);
        }
        self.outage_count += 1.0;
    }

    /// Returns when the next heartbeat counts as missed, and the timeout, if the device is regular.
    #[inline]
    pub fn get_deadline(&self, schedule: &Schedule) -> Option<(Time, Duration)> {
        if self.is_missing {
            return None;
        }
        let timeout = Duration::from_micros((self.get_timeout(schedule)? * 1e6) as u64);
        Some((
            self.last_beat.max(schedule.observed_since) + timeout,
            timeout,
        ))
    }

    #[inline]
    fn get_timeout(&self, schedule: &Schedule) -> Option<f32> {
        if let Some(interval) = schedule.fixed_interval {
            return Some(FIXED_GAP_FACTOR * interval.as_secs_f32());
        }
        let window_seconds = schedule.window_length.as_secs_f32();
        if !schedule.has_baseline
            || self.observed_seconds <= MIN_OBSERVED_GAPS * self.usual_gap
            || self.is_irregular(window_seconds)
        {
            return None;
        }
        let timeout = if self.max_gap > USUAL_GAP_FACTOR * self.usual_gap {
            LOSSY_GAP_FACTOR * self.max_gap
        } else {
            (USUAL_GAP_FACTOR * self.usual_gap).max(MAX_GAP_FACTOR * self.max_gap)
        };
        Some(timeout.max(0.9 * window_seconds))
    }

    /// A device that was regular until a few outages, such as a reboot, only gets a longer timeout.
    #[inline]
    fn is_irregular(&self, window_seconds: f32) -> bool {
        let has_few_outages = (0.5..MAX_OUTAGE_COUNT).contains(&self.outage_count);
        self.max_gap > (MAX_GAP_RATIO * self.usual_gap).max(window_seconds / MAX_GAP_FACTOR)
            && !has_few_outages
    }

    /// Records that the deadline has passed.
    pub fn record_miss(&mut self, now: Time, schedule: &Schedule) -> Finding {
        self.is_missing = true;
        self.is_silent = true;
        self.beat_count = 0;
        self.weight.miss();
        let CheckSummary { observed, expected } = self.compare_gap(now, schedule);
        Finding::new(
            FindingKind::Silence,
            Severity::Low,
            format!("{observed} (usually {expected})"),
        )
    }

    fn compare_gap(&self, now: Time, schedule: &Schedule) -> CheckSummary {
        let gap = schedule
            .fixed_interval
            .map_or(self.usual_gap, |interval| interval.as_secs_f32());
        CheckSummary {
            observed: format!(
                "nothing for {} s",
                format_number(now.secs_since(self.last_beat.max(schedule.observed_since)))
            ),
            expected: format!("a packet every {} s", format_number(gap)),
        }
    }
}
