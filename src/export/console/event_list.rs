//! The event list, in which repeats are one row.

use std::collections::HashMap;
use std::sync::Arc;

use askama::Template;
use serde::{Deserialize, Serialize};

use super::chart::{self, LineChart};
use super::{Layout, PAGE_SIZE, Pager, build_url, text};
use crate::engine::{Event, EventKind, EventNote};
use crate::types::event_severity::EventSeverity;

/// Whether `event` waits for an operator's acknowledgement.
pub fn is_open_alert(event: &Event) -> bool {
    let details = event.details();
    (event.severity >= EventSeverity::Warning || event.event == EventKind::NewDevice)
        && details.actor.is_none()
        && details.acknowledged_by.is_none()
}

/// An event, and the earlier ones of the same device, kind and finding.
pub(super) struct EventGroup {
    pub latest: Arc<Event>,
    pub ids: Vec<u64>,
    pub first_time: f64,
    pub notes: Vec<EventNote>,
}

impl EventGroup {
    pub fn is_open(&self) -> bool {
        is_open_alert(&self.latest)
    }

    pub fn get_title(&self) -> &str {
        let details = self.latest.details();
        details
            .name
            .as_deref()
            .or(details.address.as_deref())
            .unwrap_or(&self.latest.device)
    }

    pub fn draw_chart(&self) -> Option<LineChart> {
        self.latest.plot.as_deref().map(chart::draw_finding)
    }
}

/// Groups `events`, which are oldest first. The result is newest first.
pub(super) fn group_events<'a>(
    events: impl DoubleEndedIterator<Item = &'a Arc<Event>>,
) -> Vec<EventGroup> {
    let mut groups: Vec<EventGroup> = Vec::new();
    let mut indexes = HashMap::new();
    for event in events.rev() {
        let details = event.details();
        // Each action and each capture keeps its own row.
        let unique_id =
            (details.actor.is_some() || details.evidence.is_some()).then(|| event.get_id());
        let key = (
            &event.device,
            event.event,
            event.concern,
            event.enforced,
            &details.acknowledged_by,
            unique_id,
        );
        let index = *indexes.entry(key).or_insert(groups.len());
        if index == groups.len() {
            groups.push(EventGroup {
                latest: event.clone(),
                ids: Vec::new(),
                first_time: 0.0,
                notes: Vec::new(),
            });
        }
        let group = &mut groups[index];
        group.ids.push(event.get_id());
        group.first_time = event.time;
        group.notes.splice(..0, details.notes.iter().cloned());
    }
    groups
}

/// The query string of the list. An empty text selects everything.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EventListParameters {
    find: String,
    /// `open`, `actions`, a minimum severity or an event kind.
    show: String,
    page: usize,
}

impl EventListParameters {
    fn is_shown(&self, event: &Event) -> bool {
        match self.show.as_str() {
            "" => true,
            "open" => is_open_alert(event),
            "actions" => event.details().actor.is_some(),
            show => match show.parse::<EventSeverity>() {
                Ok(severity) => event.severity >= severity,
                Err(_) => <&str>::from(event.event) == show,
            },
        }
    }
}

fn contains_text(event: &Event, text: &str) -> bool {
    let details = event.details();
    let optional = [&details.name, &details.address, &details.actor]
        .into_iter()
        .flatten();
    let notes = details.notes.iter().map(|note| &note.text);
    let fields = optional
        .chain(notes)
        .map(String::as_str)
        .chain(details.device_type.as_deref());
    fields
        .chain([&*event.device, &*event.reason])
        .any(|field| field.to_lowercase().contains(text))
}

/// The page at `/events`.
#[derive(Template)]
#[template(path = "event_list.html")]
pub struct EventListPage {
    layout: Layout,
    parameters: EventListParameters,
    groups: Vec<EventGroup>,
    pager: Pager,
    last_id: u64,
}

impl EventListPage {
    /// Selects one page of `events`, which are oldest first.
    pub fn new(layout: Layout, parameters: EventListParameters, events: &[Arc<Event>]) -> Self {
        let text = parameters.find.trim().to_lowercase();
        let groups = group_events(events.iter().filter(|event| {
            parameters.is_shown(event) && (text.is_empty() || contains_text(event, &text))
        }));
        let pager = Pager::new(parameters.page, groups.len(), |page| {
            build_url(
                "/events",
                &EventListParameters {
                    page,
                    ..parameters.clone()
                },
            )
        });
        Self {
            groups: groups
                .into_iter()
                .skip(parameters.page.saturating_mul(PAGE_SIZE))
                .take(PAGE_SIZE)
                .collect(),
            last_id: events.last().map_or(0, |event| event.get_id()),
            layout,
            parameters,
            pager,
        }
    }

    /// Returns the value and the label of each option of `show`.
    fn list_filters(&self) -> Vec<(String, String)> {
        let fixed = [
            ("", "All events"),
            ("open", "Not acknowledged"),
            ("critical", "Critical"),
            ("warning", "Warning or critical"),
            ("actions", "By operators"),
        ];
        let kinds = <EventKind as strum::VariantArray>::VARIANTS
            .iter()
            .map(|kind| (kind.to_string(), kind.to_string()));
        fixed
            .into_iter()
            .map(|(value, label)| (value.into(), label.into()))
            .chain(kinds)
            .collect()
    }
}
