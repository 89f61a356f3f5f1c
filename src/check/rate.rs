//! Detects a sensor that floods its own reporting channel, unlike its peers.
//!
//! A device earns credit for the reports that it misses while silent, so sending a backlog is not a flood.

use std::ops::Range;

use super::monitor::FlowStats;
use super::{Check, CheckSummary, DeviceWindow, Finding, Outcome, SentPacket, Severity, Workspace};
use crate::protocol::Protocol;
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::text::format_number;
use crate::types::time::Time;

/// A flood exceeds both the device's usual rate and its peers' by this factor.
const FLOOD_FACTOR: f32 = 20.0;
const MIN_FLOOD_REPORTS_PER_SECOND: f32 = 20.0;
const MIN_FLOOD_WINDOWS: u8 = 3;
const MAX_BACKLOG_SECONDS: f32 = 7.0 * 86_400.0;
/// A backlog is often sent with repeats, so its credit is multiplied by this.
const BACKLOG_MARGIN: f32 = 1.5;
/// The payload lengths that count as a report.
const REPORT_BYTES: Range<u32> = 16..1000;
const AVERAGING_WINDOWS: u32 = 200;
/// After the learning period, a sample counts as at most this multiple of its mean, so that the
/// run-up to a flood hardly moves the mean.
const MAX_SAMPLE_FACTOR: f32 = 4.0;

/// The report-rate check.
#[derive(Clone, Debug, Default)]
pub struct Rate {
    /// This window's messages on established streams.
    pub readable_count: u32,
    /// This window's reports of any kind.
    report_count: u32,
    /// The mean number of reports in a window that has any, and the mean seconds between such windows.
    mean_report_count: f32,
    mean_gap: f32,
    /// This window's responses to other devices' requests.
    solicited_count: u32,
    latest_rate: f32,
    backlog_credit: f32,
    last_report: Time,
    window_count: u32,
    fast_window_count: u8,
}

persist_struct!(Rate => RateRecord {
    readable_count: u32,
    report_count: u32,
    mean_report_count: f32,
    mean_gap: f32,
    latest_rate: f32,
    backlog_credit: f32,
    last_report: Time,
    window_count: u32,
    fast_window_count: u8,
    ..Rate::default()
});

impl Check for Rate {
    #[inline]
    fn record_packet(&mut self, packet: &SentPacket) {
        let is_report = matches!(
            packet.protocol,
            Some(Protocol::Mqtt | Protocol::Coap | Protocol::Encrypted)
        );
        self.solicited_count += u32::from(packet.is_solicited);
        self.report_count += u32::from(
            is_report && !packet.is_solicited && REPORT_BYTES.contains(&packet.payload_length),
        );
    }

    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        _: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        let readable_count = std::mem::take(&mut self.readable_count);
        let report_count = std::mem::take(&mut self.report_count);
        let solicited_count = std::mem::take(&mut self.solicited_count);
        if !window.is_complete {
            return None;
        }
        // Responses are messages too, but their rate is up to the client that asks for them.
        let sent_count = report_count.max(readable_count.saturating_sub(solicited_count));
        if sent_count == 0 {
            self.fast_window_count = 0;
            return Some(Outcome::Abstain);
        }
        let has_baseline = self.window_count >= window.context.config.learning.frames;
        self.update_rate(sent_count as f32, has_baseline, window);
        Some(match window.get_confidence() {
            Some(_) if has_baseline && self.fast_window_count >= MIN_FLOOD_WINDOWS => {
                self.evaluate_flood(window, 2 * readable_count >= report_count)
            }
            Some(confidence) if has_baseline => Outcome::Clear(confidence),
            _ => Outcome::Abstain,
        })
    }

    fn summarize(&self, window: &DeviceWindow<'_>, _: Option<&FlowStats>) -> CheckSummary {
        let required_count = window.context.config.learning.frames;
        match self.window_count {
            0 => CheckSummary::abstain("it sends no reports"),
            count if count < required_count => {
                CheckSummary::learning(count, required_count, "windows with reports")
            }
            _ => CheckSummary {
                observed: format!("{} reports a second", format_number(self.latest_rate)),
                expected: format_number(self.get_usual_rate()),
            },
        }
    }

    fn accept_behavior(&mut self) {
        if self.is_fast() {
            self.mean_report_count = self.latest_rate * self.mean_gap;
            self.fast_window_count = 0;
        }
    }

    fn discard_window_baseline(&mut self) {
        *self = Self::default();
    }
}

impl Rate {
    /// Returns the usual number of reports a second.
    pub fn get_usual_rate(&self) -> f32 {
        self.mean_report_count / self.mean_gap.max(1e-3)
    }

    /// Whether the reports that it has missed explain the rate of the latest window.
    pub fn is_sending_backlog(&self) -> bool {
        self.backlog_credit > 0.0 && self.latest_rate > MAX_SAMPLE_FACTOR * self.get_usual_rate()
    }

    /// Whether the latest window had the rate of a flood.
    pub fn is_fast(&self) -> bool {
        self.fast_window_count > 0
    }

    #[inline]
    fn update_rate(&mut self, sent_count: f32, has_baseline: bool, window: &DeviceWindow<'_>) {
        let now = window.context.now;
        let window_seconds = window.get_length().as_secs_f32();
        let usual_rate = self.get_usual_rate();
        let gap = if self.window_count == 0 {
            window_seconds
        } else {
            now.secs_since(self.last_report)
        };
        self.last_report = now;
        self.latest_rate = sent_count / window_seconds;
        let credit = usual_rate
            * if gap > 2.0 * self.mean_gap {
                BACKLOG_MARGIN * gap
            } else {
                gap
            };
        self.backlog_credit = (self.backlog_credit + credit - sent_count)
            .clamp(0.0, usual_rate * MAX_BACKLOG_SECONDS);
        let is_fast = has_baseline
            && self.latest_rate >= MIN_FLOOD_REPORTS_PER_SECOND.max(FLOOD_FACTOR * usual_rate);
        self.fast_window_count = if is_fast && self.backlog_credit == 0.0 {
            self.fast_window_count.saturating_add(1)
        } else {
            0
        };
        if !is_fast && window.is_learnable() {
            self.window_count = self.window_count.saturating_add(1);
            let weight = 1.0 / self.window_count.min(AVERAGING_WINDOWS) as f32;
            let limit_growth = |value: f32, mean: f32| {
                if has_baseline {
                    value.min(MAX_SAMPLE_FACTOR * mean)
                } else {
                    value
                }
            };
            let gap = limit_growth(gap, self.mean_gap);
            let sent_count = limit_growth(sent_count, self.mean_report_count);
            self.mean_report_count += weight * (sent_count - self.mean_report_count);
            self.mean_gap += weight * (gap - self.mean_gap);
        }
    }

    #[cold]
    fn evaluate_flood(&mut self, window: &DeviceWindow<'_>, is_readable: bool) -> Outcome {
        if window
            .peers
            .is_some_and(|peers| peers.speedup_windows_left > 0)
        {
            self.accept_behavior();
            return Outcome::Abstain;
        }
        let peer_rate = window
            .peers
            .map(|peers| peers.report_rate)
            .filter(|&rate| rate > 0.0 && self.latest_rate >= FLOOD_FACTOR * rate);
        let detail = format!(
            "{} reports a second (usually {}{})",
            format_number(self.latest_rate),
            format_number(self.get_usual_rate()),
            peer_rate.map_or(String::new(), |rate| format!(
                "; its peers send {}",
                format_number(rate)
            ))
        );
        // Unreadable reports may be a log upload, or the progress of an update.
        let severity = if peer_rate.is_some() && is_readable {
            Severity::High
        } else {
            Severity::Medium
        };
        if severity == Severity::Medium && self.fast_window_count == u8::MAX {
            self.accept_behavior();
        }
        Finding::new(FindingKind::ReportFlood, severity, detail).into()
    }
}
