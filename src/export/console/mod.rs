//! The console's pages, and the report that is built from the same templates. The templates escape
//! all text, and the script never builds HTML from data.

mod chart;
mod device;
mod device_list;
mod event_list;
mod map;
mod overview;
mod report;
mod text;

use std::sync::Arc;

use askama::Template;

pub use self::device::DevicePage;
pub use self::device_list::{DeviceListPage, DeviceListParameters};
pub use self::event_list::{EventListPage, EventListParameters, is_open_alert};
pub use self::map::{MapPage, MapParameters};
pub use self::overview::{Overview, OverviewPage};
pub use self::report::Page;
use crate::engine::Engine;

/// The number of rows in one page of a list.
pub const PAGE_SIZE: usize = 50;
/// The response to a browser without a token. It uses no assets, which need the token too.
pub const LOGIN_PAGE: &str = include_str!("assets/login.html");
/// The path, media type and content of each asset.
pub const ASSETS: [(&str, &str, &str); 3] = [
    (
        "/assets/console.css",
        "text/css; charset=utf-8",
        STYLE_SHEET,
    ),
    (
        "/assets/console.js",
        "text/javascript; charset=utf-8",
        include_str!("assets/console.js"),
    ),
    (
        "/assets/icon.svg",
        "image/svg+xml",
        include_str!("assets/icon.svg"),
    ),
];
const STYLE_SHEET: &str = include_str!("assets/console.css");
const DAY_SECONDS: f64 = 86_400.0;

/// An entry of the navigation bar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
pub enum Section {
    /// What needs attention.
    Overview,
    /// The device list and the device pages.
    Devices,
    /// Who talks to whom.
    Map,
    /// The event list.
    Events,
}

impl Section {
    fn get_path(self) -> &'static str {
        match self {
            Self::Overview => "/",
            Self::Devices => "/devices",
            Self::Map => "/map",
            Self::Events => "/events",
        }
    }

    /// Returns the SVG path of its icon, in a box of 24 units.
    fn get_icon(self) -> &'static str {
        match self {
            Self::Overview => "M4 4h7v9H4zM15 4h5v5h-5zM15 13h5v7h-5zM4 17h7v3H4z",
            Self::Devices => {
                "M7 7h10v10H7zM10 3v4M14 3v4M10 17v4M14 17v4M3 10h4M3 14h4M17 10h4M17 14h4"
            }
            Self::Map => {
                "M3 10h4v4H3zM17 3h4v4h-4zM17 17h4v4h-4zM7 12c6 0 4-7 10-7M7 12c6 0 4 7 10 7"
            }
            Self::Events => "M6 16v-5a6 6 0 0 1 12 0v5l2 2H4zM10 21h4",
        }
    }
}

/// What every page shows around its content.
pub struct Layout {
    /// The current section.
    pub section: Section,
    /// The engine's time, in Unix seconds.
    pub now: f64,
    /// Whether containments are applied to the firewall.
    pub is_enforcing: bool,
    /// The logged-in user. `None` in a report, which has no links and no script.
    pub user: Option<String>,
    /// The gateway's name. `None` for a replay.
    pub gateway: Option<Arc<str>>,
    /// Whether actions are unavailable.
    pub is_read_only: bool,
    /// The number of events for which [`is_open_alert`] holds.
    pub open_alert_count: usize,
}

impl Layout {
    /// Creates a read-only layout without a user.
    pub fn new(engine: &Engine, section: Section) -> Self {
        Self {
            section,
            now: engine.get_wall_time().secs_f64(),
            is_enforcing: engine.config().enforce,
            user: None,
            gateway: None,
            is_read_only: true,
            open_alert_count: 0,
        }
    }

    fn list_sections(&self) -> &'static [Section] {
        <Section as strum::VariantArray>::VARIANTS
    }

    fn is_report(&self) -> bool {
        self.user.is_none()
    }

    fn get_style_sheet(&self) -> &'static str {
        STYLE_SHEET
    }

    fn format_age(&self, unix_seconds: &f64) -> String {
        text::format_age(self.now - unix_seconds)
    }
}

/// The page for an unknown device.
#[derive(Template)]
#[template(path = "not_found.html")]
pub struct NotFoundPage {
    /// The surrounding layout.
    pub layout: Layout,
    /// Why the device was not found.
    pub message: String,
}

/// The position in a paged list.
struct Pager {
    /// Such as `51–100 of 25,000`.
    label: String,
    previous_url: Option<String>,
    next_url: Option<String>,
}

impl Pager {
    fn new(page: usize, row_count: usize, build_url: impl Fn(usize) -> String) -> Self {
        let start = page.saturating_mul(PAGE_SIZE).min(row_count);
        let end = (start + PAGE_SIZE).min(row_count);
        let [first, last, total] = [(start + 1).min(end), end, row_count].map(text::format_count);
        Self {
            label: format!("{first}–{last} of {total}"),
            previous_url: (page > 0).then(|| build_url(start.saturating_sub(1) / PAGE_SIZE)),
            next_url: (end < row_count).then(|| build_url(page + 1)),
        }
    }
}

fn build_url(path: &str, parameters: &impl serde::Serialize) -> String {
    format!(
        "{path}?{}",
        serde_urlencoded::to_string(parameters).unwrap_or_default()
    )
}
