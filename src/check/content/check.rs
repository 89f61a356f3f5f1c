//! Connects the content check to the list of checks.

use super::evaluate::EvaluationContext;
use super::{Content, Stream};
use crate::check::monitor::FlowStats;
use crate::check::{Check, CheckSummary, DeviceWindow, Outcome, SentPacket, Stage, Workspace};
use crate::protocol::Protocol;
use crate::types::text::format_number;

impl Check for Content {
    const STAGE: Stage = Stage::Payload;

    #[inline]
    fn record_packet(&mut self, packet: &SentPacket) {
        self.encrypted |= packet.protocol == Some(Protocol::Encrypted);
    }

    #[inline]
    fn evaluate_window(
        &mut self,
        window: &DeviceWindow<'_>,
        workspace: &mut Workspace<'_>,
    ) -> Option<Outcome> {
        let config = window.context.config;
        let mut context = EvaluationContext {
            now: window.context.now,
            peer_samples: window.context.peer_samples,
            bank: workspace.filter_bank,
            observations: workspace.observations,
            identity_hash: window.settings.identity_hash,
            group: window.settings.group.map_or(0, |group| u32::from(group.0)),
            learning_readings: config.learning.readings,
            window_seconds: window.get_length().as_secs_f32(),
            is_strict: window
                .settings
                .get_group(config)
                .is_some_and(|group| group.strict_readings),
            trusts_subscription: config.broker.may_quarantine,
            has_single_stream: self.streams.len() == 1,
        };
        Some(self.evaluate_streams(&mut context))
    }

    fn summarize(&self, window: &DeviceWindow<'_>, _: Option<&FlowStats>) -> CheckSummary {
        if let Some(finding) = &self.active_finding {
            return CheckSummary {
                observed: finding.format_reason(),
                expected: "readings like its past and its peers".into(),
            };
        }
        let monitored = || {
            self.iter_labelled()
                .filter(|(_, stream)| stream.is_monitored())
        };
        let Some((label, stream)) =
            monitored().max_by_key(|(_, stream)| (stream.is_evaluated(), stream.count))
        else {
            return CheckSummary::abstain(match self.streams.len() {
                0 if self.encrypted => {
                    "its payloads are encrypted (TLS or DTLS); a broker subscription can supply the readings"
                }
                0 => "it sends no readings",
                _ => {
                    "its readings are of kinds that may jump, such as counters, switches and light"
                }
            });
        };
        let learning_readings = window.context.config.learning.readings;
        if stream.count < learning_readings {
            return CheckSummary::learning(stream.count, learning_readings, "readings");
        }
        summarize_stream(label, stream, monitored().count())
    }

    fn accept_behavior(&mut self) {
        self.active_finding = None;
        for stream in &mut self.streams {
            stream.accept_behavior();
        }
    }

    fn discard_anomalies(&mut self) {
        self.active_finding = None;
        for stream in &mut self.streams {
            stream.discard_anomalies();
        }
    }
}

fn summarize_stream(label: &str, stream: &Stream, stream_count: usize) -> CheckSummary {
    let baseline = &stream.baseline;
    CheckSummary {
        observed: format!(
            "{stream_count} streams are steady; {label} is {}",
            format_number(stream.latest())
        ),
        expected: format!(
            "{} to {}, in steps under {}",
            format_number(baseline.range.low),
            format_number(baseline.range.high),
            format_number(baseline.step_threshold)
        ),
    }
}
