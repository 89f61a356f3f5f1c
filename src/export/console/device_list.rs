//! The device list, with its search, filters and sorting.

use std::sync::Arc;

use askama::Template;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{DAY_SECONDS, Layout, Pager, build_url, text};
use crate::engine::DeviceView;
use crate::export::{SortKey, StateCounts};
use crate::trust::State;

/// The value of `type` that selects the devices without one.
const NO_TYPE: &str = "-";

/// The query string of the list. An empty text selects everything.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceListParameters {
    find: String,
    /// A state, `attention` or `new`.
    show: String,
    #[serde(rename = "type")]
    device_type: String,
    /// The sorted column.
    pub sort: SortKey,
    /// Whether the order is reversed.
    pub reverse: bool,
    /// The index of the page.
    pub page: usize,
}

impl DeviceListParameters {
    /// Returns the selected states, or none for all.
    pub fn get_states(&self) -> Vec<State> {
        let is_selected = |state: &State| {
            state.to_string() == self.show || self.show == "attention" && *state <= State::Silent
        };
        State::VARIANTS
            .iter()
            .copied()
            .filter(is_selected)
            .collect()
    }

    /// Returns the text to search for.
    pub fn get_search_text(&self) -> Option<String> {
        Some(self.find.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// Returns the selected type, which is empty for the devices without one.
    pub fn get_type(&self) -> Option<String> {
        match self.device_type.as_str() {
            "" => None,
            NO_TYPE => Some(String::new()),
            name => Some(name.into()),
        }
    }

    /// Returns the earliest selected `first_seen`.
    pub fn get_first_seen_after(&self, now: f64) -> Option<f64> {
        (self.show == "new").then_some(now - DAY_SECONDS)
    }
}

/// A column heading.
pub(super) struct Column {
    pub key: SortKey,
    pub title: &'static str,
    /// The URL that sorts by this column. A report has none.
    pub url: Option<String>,
    /// The value of `aria-sort`.
    pub order: &'static str,
}

pub(super) fn build_columns(parameters: Option<&DeviceListParameters>) -> Vec<Column> {
    let titles = [
        (SortKey::Name, "Device"),
        (SortKey::Address, "Address"),
        (SortKey::Type, "Type and vendor"),
        (SortKey::State, "State"),
        (SortKey::Trust, "Trust"),
        (SortKey::Traffic, "Sent"),
        (SortKey::FirstSeen, "First seen"),
        (SortKey::LastSeen, "Last seen"),
    ];
    let build_column = |(key, title)| {
        let mut column = Column {
            key,
            title,
            url: None,
            order: "none",
        };
        if let Some(parameters) = parameters {
            let is_sorted = parameters.sort == key;
            let sorted = DeviceListParameters {
                sort: key,
                reverse: is_sorted && !parameters.reverse,
                page: 0,
                ..parameters.clone()
            };
            column.url = Some(build_url("/devices", &sorted));
            if is_sorted {
                let starts_highest = matches!(
                    key,
                    SortKey::Traffic | SortKey::FirstSeen | SortKey::LastSeen
                );
                column.order = if parameters.reverse == starts_highest {
                    "ascending"
                } else {
                    "descending"
                };
            }
        }
        column
    };
    titles.into_iter().map(build_column).collect()
}

/// The page at `/devices`.
#[derive(Template)]
#[template(path = "device_list.html")]
pub struct DeviceListPage {
    /// The surrounding layout.
    pub layout: Layout,
    /// The query string.
    pub parameters: DeviceListParameters,
    /// All devices by state.
    pub counts: StateCounts,
    /// The names of all types.
    pub types: Vec<Arc<str>>,
    /// The number of rows on all pages.
    pub match_count: usize,
    /// The rows of this page.
    pub devices: Vec<DeviceView>,
}

impl DeviceListPage {
    fn list_columns(&self) -> Vec<Column> {
        build_columns(Some(&self.parameters))
    }

    /// Returns the value and the label of each option of `show`.
    fn list_filters(&self) -> Vec<(String, String)> {
        let mut filters = vec![
            (
                String::new(),
                format!("All ({})", text::format_count(self.counts.get_total())),
            ),
            ("attention".into(), "Needs attention".into()),
            ("new".into(), "New in 24 hours".into()),
        ];
        filters.extend(self.counts.iter().map(|(state, count)| {
            (
                state.to_string(),
                format!("{state} ({})", text::format_count(count)),
            )
        }));
        filters
    }

    fn is_selected_type(&self, name: &str) -> bool {
        self.parameters.device_type == name
    }

    fn build_pager(&self) -> Pager {
        Pager::new(self.parameters.page, self.match_count, |page| {
            build_url(
                "/devices",
                &DeviceListParameters {
                    page,
                    ..self.parameters.clone()
                },
            )
        })
    }

    fn build_csv_url(&self) -> String {
        build_url("/devices.csv", &self.parameters)
    }
}
