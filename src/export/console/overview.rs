//! The overview: what needs attention, and what has changed in the last day.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;

use super::event_list::{EventGroup, group_events};
use super::{DAY_SECONDS, Layout, text};
use crate::engine::{DeviceView, Event, EventKind};
use crate::export::{StateCounts, Summary};
use crate::trust::State;
use crate::types::event_severity::EventSeverity;

const MAX_ROWS: usize = 6;
const HOUR_COUNT: usize = 24;

/// The events of one hour.
#[derive(Clone, Copy, Default)]
pub(super) struct HourBar {
    pub count: usize,
    pub severity: EventSeverity,
}

/// The overview's data. It keeps a bounded number of devices.
#[derive(Default)]
pub struct Overview {
    now: f64,
    pub(super) packet_count: u64,
    pub(super) warnings: Vec<String>,
    pub(super) counts: StateCounts,
    pub(super) attention: Vec<DeviceView>,
    pub(super) attention_count: usize,
    pub(super) new_devices: Vec<DeviceView>,
    pub(super) new_count: usize,
    type_counts: BTreeMap<Option<Arc<str>>, usize>,
    /// The day's events by kind.
    pub(super) event_counts: BTreeMap<EventKind, usize>,
    pub(super) hours: [HourBar; HOUR_COUNT],
    pub(super) latest_events: Vec<EventGroup>,
}

impl Overview {
    /// Starts an overview at `now`, without devices. `events` are oldest first.
    pub fn new<D>(now: f64, summary: &Summary<D>, events: &[Arc<Event>]) -> Self {
        let mut overview = Self {
            now,
            packet_count: summary.packets,
            warnings: summary.warnings.clone(),
            ..Self::default()
        };
        let recent = events
            .iter()
            .filter(|event| now - event.time < DAY_SECONDS && event.severity > EventSeverity::Info);
        for event in recent.clone() {
            *overview.event_counts.entry(event.event).or_default() += 1;
            let age_hours = ((now - event.time) / DAY_SECONDS * HOUR_COUNT as f64) as usize;
            let bar = &mut overview.hours[(HOUR_COUNT - 1).saturating_sub(age_hours)];
            bar.count += 1;
            bar.severity = bar.severity.max(event.severity);
        }
        overview.latest_events =
            group_events(recent.filter(|event| event.event != EventKind::Released));
        overview.latest_events.truncate(MAX_ROWS);
        overview
    }

    /// Counts `device`, and keeps it if it may be shown.
    pub fn add_device(&mut self, device: DeviceView) {
        self.counts.add_device(device.state);
        *self
            .type_counts
            .entry(device.device_type.clone())
            .or_default() += 1;
        if device.state <= State::Silent {
            self.attention_count += 1;
            let index = self
                .attention
                .partition_point(|kept| kept.compare_severity(&device).is_le());
            insert_row(&mut self.attention, index, &device);
        }
        if self.now - device.first_seen < DAY_SECONDS {
            self.new_count += 1;
            let index = self
                .new_devices
                .partition_point(|kept| kept.first_seen >= device.first_seen);
            insert_row(&mut self.new_devices, index, &device);
        }
    }

    /// Returns the most common types, with their device counts and percentages.
    pub(super) fn list_types(&self) -> Vec<(Option<&str>, usize, f64)> {
        let total = self.counts.get_total() as f64;
        let rows = self
            .type_counts
            .iter()
            .map(|(name, &count)| (name.as_deref(), count, 100.0 * count as f64 / total));
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|&(name, count, _)| (name.is_none(), std::cmp::Reverse(count)));
        rows.truncate(MAX_ROWS + 2);
        rows
    }

    /// Returns a bar's height in percent.
    pub(super) fn get_height(&self, bar: &HourBar) -> f64 {
        let max_count = self
            .hours
            .iter()
            .map(|bar| bar.count)
            .max()
            .unwrap_or(0)
            .max(1);
        (100.0 * bar.count as f64 / max_count as f64).max(3.0)
    }
}

fn insert_row(rows: &mut Vec<DeviceView>, index: usize, device: &DeviceView) {
    if index < MAX_ROWS {
        rows.insert(index, device.clone());
        rows.truncate(MAX_ROWS);
    }
}

/// The page at `/`.
#[derive(Template)]
#[template(path = "overview.html")]
pub struct OverviewPage {
    /// The surrounding layout.
    pub layout: Layout,
    /// The data.
    pub overview: Overview,
}
