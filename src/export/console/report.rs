//! The self-contained page of `--report`.

use std::sync::Arc;

use askama::Template;

use super::chart::{self, LineChart, ScatterChart};
use super::device_list::{Column, build_columns};
use super::event_list::{EventGroup, group_events};
use super::{Layout, Overview, Section, text};
use crate::engine::{DeviceView, Engine};
use crate::export::{Devices, Summary};
use crate::trust::State;
use crate::types::event_severity::EventSeverity;

const MAX_DEVICE_ROWS: usize = 500;
const MAX_EVENT_ROWS: usize = 60;
const MIN_TIMELINES: usize = 3;
const MAX_TIMELINES: usize = 12;
const MAX_SCATTER_POINTS: usize = 1000;

/// The overview, the events and the device list in one file without a script.
#[derive(Template)]
#[template(path = "report.html")]
pub struct Page {
    layout: Layout,
    overview: Overview,
    /// Each with the device's id.
    timelines: Vec<(String, LineChart)>,
    scatter: ScatterChart,
    groups: Vec<EventGroup>,
    group_count: usize,
    columns: Vec<Column>,
    devices: Vec<DeviceView>,
}

impl Page {
    /// Collects the data of `summary`, which describes `engine`.
    pub fn new(engine: &Engine, summary: &Summary<impl Devices>) -> Self {
        let layout = Layout::new(engine, Section::Overview);
        let notable = summary
            .events
            .iter()
            .filter(|event| event.severity > EventSeverity::Info);
        let events = Vec::from_iter(notable.cloned().map(Arc::new));
        let mut overview = Overview::new(layout.now, summary, &events);
        let mut devices = Vec::new();
        for device in summary.devices.iter_views() {
            if devices.len() < MAX_DEVICE_ROWS {
                devices.push(device.clone());
            }
            overview.add_device(device);
        }
        let mut groups = group_events(events.iter());
        let group_count = groups.len();
        groups.truncate(MAX_EVENT_ROWS);
        let thresholds = &engine.config().trust;
        let featured = engine.get_metrics_by_name(&select_featured_ids(&devices, &groups));
        let timelines = featured.iter().map(|metrics| {
            (
                metrics.id.clone(),
                chart::draw_trust(
                    &metrics.score_history,
                    metrics.trust,
                    layout.now,
                    thresholds,
                ),
            )
        });
        let slices = 0..engine.get_view_slice_count();
        let sample = Vec::from_iter(
            slices.flat_map(|slice| engine.sample_device_metrics(slice, MAX_SCATTER_POINTS)),
        );
        Self {
            timelines: timelines.collect(),
            scatter: chart::draw_peer_groups(
                &Vec::from_iter(sample.iter().chain(&featured)),
                thresholds.suspect_below,
            ),
            columns: build_columns(None),
            layout,
            overview,
            groups,
            group_count,
            devices,
        }
    }

    /// Renders the page as HTML.
    pub fn render(&self) -> anyhow::Result<String> {
        Ok(Template::render(self)?)
    }
}

/// Selects devices in a bad state, then those with events, and then the least trusted.
fn select_featured_ids<'a>(devices: &'a [DeviceView], groups: &'a [EventGroup]) -> Vec<&'a str> {
    let in_bad_state = devices
        .iter()
        .filter(|device| device.state <= State::Silent);
    let candidates = in_bad_state
        .map(|device| &device.id)
        .chain(groups.iter().map(|group| &group.latest.device))
        .chain(devices.iter().take(MIN_TIMELINES).map(|device| &device.id));
    let mut ids = Vec::new();
    for id in candidates {
        if ids.len() < MAX_TIMELINES && !ids.contains(&id.as_str()) {
            ids.push(id.as_str());
        }
    }
    ids
}
