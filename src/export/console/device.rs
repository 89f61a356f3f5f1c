//! The page of one device.

use askama::Template;

use super::chart::{self, LineChart};
use super::event_list::{EventGroup, group_events};
use super::{Layout, text};
use crate::config;
use crate::engine::{Explanation, StreamView};
use crate::export::EventLog;
use crate::trust::State;
use crate::types::text::format_number;

const MAX_EVENT_ROWS: usize = 12;

/// The page at `/devices/ID`.
#[derive(Template)]
#[template(path = "device.html")]
pub struct DevicePage {
    layout: Layout,
    explanation: Explanation,
    trust_chart: LineChart,
    groups: Vec<EventGroup>,
    /// The latest event whose capture still exists.
    evidence_id: Option<u64>,
}

impl DevicePage {
    /// Builds the page from `explanation` and the device's events in `log`.
    pub fn new(
        layout: Layout,
        explanation: Explanation,
        thresholds: &config::Trust,
        log: &EventLog,
    ) -> Self {
        let mut events = log.get_events();
        events.retain(|event| event.device == explanation.device.id);
        let mut groups = group_events(events.iter());
        groups.truncate(MAX_EVENT_ROWS);
        Self {
            trust_chart: chart::draw_trust(
                &explanation.trust_history,
                explanation.device.trust,
                layout.now,
                thresholds,
            ),
            evidence_id: log
                .find_latest_evidence(&explanation.device.id)
                .map(|(id, _)| id),
            layout,
            explanation,
            groups,
        }
    }

    fn is_contained(&self) -> bool {
        self.explanation.device.state <= State::Restricted
    }

    fn draw_readings(&self, stream: &StreamView) -> LineChart {
        chart::draw_readings(stream)
    }

    fn format_reading(&self, value: &f32) -> String {
        format_number(*value)
    }

    /// Returns the label and the value of each known fact.
    fn list_facts(&self) -> Vec<(&'static str, String)> {
        let device = &self.explanation.device;
        let facts = [
            ("MAC", device.mac.clone()),
            (
                "Addresses",
                Some(device.addresses.join(", ")).filter(|text| !text.is_empty()),
            ),
            ("Host name", device.host_name.clone()),
            ("Vendor", device.vendor.clone()),
            ("Type", device.device_type.as_deref().map(String::from)),
            ("Model", device.model.clone()),
            ("Interface", device.interface.clone()),
            ("Protected", device.protection.clone()),
            (
                "Sent",
                Some(format!(
                    "{} in {} packets",
                    text::format_bytes(device.bytes),
                    text::format_count(device.packets)
                )),
            ),
            ("Peers", Some(self.explanation.peers.clone())),
            ("Fleet", self.explanation.fleet.clone()),
        ];
        facts
            .into_iter()
            .filter_map(|(label, value)| Some((label, value?)))
            .collect()
    }
}
