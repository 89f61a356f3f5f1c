//! Completes the engine's events with what only the agent knows, and passes them to the sink.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Agent;
use crate::engine::Event;
use crate::export::Evidence;
use crate::platform::clock;
use crate::types::time::Time;

const MAX_EVIDENCE_PER_ROUND: usize = 8;
/// A containment that the firewall has not processed within this time is reported as not enforced.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

/// Events that wait for the firewall, so that their `enforced` is true to the kernel.
pub struct EventBatch {
    events: Vec<Event>,
    evidence: Vec<Evidence>,
    firewall_revision: u64,
    deadline: Time,
}

impl Agent {
    /// Takes the engine's events, and marks them as caused by `actor`. Returns their devices.
    pub(super) fn collect_events(&mut self, actor: Option<&str>) -> BTreeSet<String> {
        let mut devices = BTreeSet::new();
        for mut event in self.engine.poll_events() {
            if let Some(actor) = actor {
                event.details_mut().actor = Some(actor.into());
                devices.insert(event.device.clone());
            }
            self.new_events.push(event);
        }
        devices
    }

    /// Queues the new events, and records those whose containments the firewall has processed. The
    /// firewall must have been given the current blocks.
    pub(super) fn record_events(&mut self) {
        self.collect_events(None);
        if !self.new_events.is_empty() {
            let batch = self.build_event_batch();
            self.event_batches.push_back(batch);
        }
        while let Some(batch) = self.event_batches.front()
            && (batch.firewall_revision <= self.get_firewall_revision()
                || batch.deadline <= clock::get_uptime())
        {
            self.record_next_batch();
        }
    }

    /// Records the oldest waiting batch.
    pub(super) fn record_next_batch(&mut self) {
        let Some(mut batch) = self.event_batches.pop_front() else {
            return;
        };
        for event in &mut batch.events {
            event.enforced = event.event.is_containment() && self.engine.is_enforced(&event.device);
        }
        self.event_sink.record_events(batch.events, batch.evidence);
    }

    fn build_event_batch(&mut self) -> EventBatch {
        let mut events = std::mem::take(&mut self.new_events);
        let mut evidence = Vec::new();
        let mut firewall_revision = 0;
        let mut evidence_quota = if self.engine.config().events.evidence_megabytes > 0 {
            MAX_EVIDENCE_PER_ROUND
        } else {
            0
        };
        for event in &mut events {
            self.event_counts[event.event as usize] += 1;
            if !event.routine {
                event.details_mut().gateway = Some(self.gateway_name.clone());
            }
            if !event.event.is_containment() {
                continue;
            }
            firewall_revision = self.enforcer.get_revision();
            if evidence_quota > 0 {
                evidence_quota -= 1;
                let capture = self.extract_evidence(event);
                event.details_mut().evidence =
                    capture.as_ref().map(|capture| capture.file_name.clone());
                evidence.extend(capture);
            }
        }
        EventBatch {
            events,
            evidence,
            firewall_revision,
            deadline: clock::get_uptime() + CONFIRMATION_TIMEOUT,
        }
    }

    fn extract_evidence(&mut self, event: &Event) -> Option<Evidence> {
        let blocks = &self.enforcer.get_desired_state().blocks;
        let block = blocks.iter().find(|block| block.device == event.device)?;
        let name = event
            .device
            .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Some(Evidence {
            file_name: format!("{:.0}-{name}.pcap", event.time),
            pcap: self.captures.extract_capture(block.target)?,
        })
    }
}
