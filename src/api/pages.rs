//! The console's routes. Each collects its data through the handler, and renders one template.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};

use super::device_filter::DeviceFilter;
use super::http::{HttpResult, Server, ServerState, Unavailable, User};
use super::{Handler, StatusQuery};
use crate::engine::Engine;
use crate::export::console::{
    self, DeviceListPage, DeviceListParameters, DevicePage, EventListPage, EventListParameters,
    Layout, MapPage, MapParameters, NotFoundPage, Overview, OverviewPage, Section,
};
use crate::export::write_devices_csv;
use crate::trust::State as DeviceState;

/// The number of devices whose endpoints the map reads.
const MAX_MAPPED_DEVICES: usize = 2000;

pub(super) fn build_routes() -> Router<Arc<Server>> {
    let mut router = Router::new()
        .route("/", get(show_overview))
        .route("/devices", get(show_devices))
        .route("/devices.csv", get(export_devices))
        .route("/devices/{id}", get(show_device))
        .route("/map", get(show_map))
        .route("/events", get(show_events))
        .route("/events/{id}/evidence", get(download_evidence));
    for (path, content_type, content) in console::ASSETS {
        router = router.route(
            path,
            get(async move || ([(header::CONTENT_TYPE, content_type)], content)),
        );
    }
    router
}

fn render_page(page: &impl Template) -> HttpResult {
    Ok(Html(page.render().map_err(|_| Unavailable)?).into_response())
}

async fn build_layout(
    handler: &Handler,
    section: Section,
    user: User,
) -> Result<Layout, Unavailable> {
    let layout = handler
        .engine
        .run(move |engine| Layout::new(engine, section))
        .await
        .ok_or(Unavailable)?;
    Ok(Layout {
        user: Some(user.0),
        gateway: handler.gateway.clone(),
        is_read_only: handler.is_read_only,
        open_alert_count: handler
            .log
            .get_events()
            .iter()
            .filter(|event| console::is_open_alert(event))
            .count(),
        ..layout
    })
}

async fn show_overview(State(server): ServerState, Extension(user): Extension<User>) -> HttpResult {
    let handler = &server.handler;
    let layout = build_layout(handler, Section::Overview, user).await?;
    let summary = handler.get_empty_summary().await.ok_or(Unavailable)?;
    let mut overview = Overview::new(layout.now, &summary, &handler.log.get_events());
    handler
        .visit_devices(|device| overview.add_device(device))
        .await
        .ok_or(Unavailable)?;
    render_page(&OverviewPage { layout, overview })
}

fn build_query(parameters: &DeviceListParameters, now: f64) -> StatusQuery {
    StatusQuery {
        states: parameters.get_states(),
        find: parameters.get_search_text(),
        device_type: parameters.get_type(),
        first_seen_after: parameters.get_first_seen_after(now),
        sort: parameters.sort,
        reverse: parameters.reverse,
        ..StatusQuery::default()
    }
}

async fn show_devices(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<DeviceListParameters>,
) -> HttpResult {
    let layout = build_layout(&server.handler, Section::Devices, user).await?;
    let mut filter = DeviceFilter::new(StatusQuery {
        limit: Some(console::PAGE_SIZE),
        offset: parameters.page.saturating_mul(console::PAGE_SIZE),
        ..build_query(&parameters, layout.now)
    });
    let totals = server
        .handler
        .filter_devices(&mut filter)
        .await
        .ok_or(Unavailable)?;
    render_page(&DeviceListPage {
        layout,
        parameters,
        counts: totals.by_state,
        types: totals.by_type.into_keys().flatten().collect(),
        match_count: filter.match_count,
        devices: filter.into_devices(),
    })
}

async fn export_devices(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<DeviceListParameters>,
) -> HttpResult {
    let layout = build_layout(&server.handler, Section::Devices, user).await?;
    let mut filter = DeviceFilter::new(build_query(&parameters, layout.now));
    server
        .handler
        .filter_devices(&mut filter)
        .await
        .ok_or(Unavailable)?;
    let mut bytes = Vec::new();
    write_devices_csv(&mut bytes, filter.into_devices().into_iter()).map_err(|_| Unavailable)?;
    Ok(build_download(
        "text/csv; charset=utf-8",
        "devices.csv",
        bytes,
    ))
}

async fn show_device(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Path(device): Path<String>,
) -> HttpResult {
    let handler = &server.handler;
    let layout = build_layout(handler, Section::Devices, user).await?;
    let thresholds = handler
        .engine
        .run(|engine| engine.config().trust.clone())
        .await
        .ok_or(Unavailable)?;
    match handler.explain_device(device).await.ok_or(Unavailable)? {
        Ok(explanation) => render_page(&DevicePage::new(
            layout,
            explanation,
            &thresholds,
            &handler.log,
        )),
        Err(error) => {
            let page = render_page(&NotFoundPage {
                layout,
                message: error.to_string(),
            })?;
            Ok((StatusCode::NOT_FOUND, page).into_response())
        }
    }
}

async fn show_map(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<MapParameters>,
) -> HttpResult {
    let handler = &server.handler;
    let layout = build_layout(handler, Section::Map, user).await?;
    let filter = Arc::new(DeviceFilter::new(StatusQuery {
        find: Some(parameters.find.trim().to_owned()).filter(|text| !text.is_empty()),
        ..StatusQuery::default()
    }));
    let read_slice = move |engine: &Engine, slice: usize| {
        let mut quota = MAX_MAPPED_DEVICES.div_ceil(engine.get_view_slice_count());
        let mut match_count = 0;
        let mut devices = Vec::new();
        for device in engine.iter_listed(slice) {
            let view = device.build_view(&[]);
            if filter.is_match(&view) {
                match_count += 1;
                if quota > 0 || view.state < DeviceState::Suspect {
                    quota = quota.saturating_sub(1);
                    devices.push((view, device.describe_links()));
                }
            }
        }
        (match_count, devices)
    };
    let mut match_count = 0;
    let mut devices = Vec::new();
    let add_slice = |(count, slice_devices): (usize, Vec<_>)| {
        match_count += count;
        devices.extend(slice_devices);
    };
    handler
        .engine
        .read_slices(read_slice, add_slice)
        .await
        .ok_or(Unavailable)?;
    render_page(&MapPage::new(layout, parameters, &devices, match_count))
}

async fn show_events(
    State(server): ServerState,
    Extension(user): Extension<User>,
    Query(parameters): Query<EventListParameters>,
) -> HttpResult {
    let layout = build_layout(&server.handler, Section::Events, user).await?;
    render_page(&EventListPage::new(
        layout,
        parameters,
        &server.handler.log.get_events(),
    ))
}

async fn download_evidence(State(server): ServerState, Path(id): Path<u64>) -> Response {
    let log = &server.handler.log;
    let path = log
        .find_event(id)
        .and_then(|event| log.find_evidence(&event));
    match path.and_then(|path| std::fs::read(path).ok()) {
        Some(pcap) => build_download("application/vnd.tcpdump.pcap", &format!("event-{id}.pcap"), pcap),
        None => (StatusCode::NOT_FOUND, "this event has no capture, or it has been deleted to stay within events.evidence-megabytes\n").into_response(),
    }
}

fn build_download(content_type: &str, file_name: &str, content: Vec<u8>) -> Response {
    let disposition = format!("attachment; filename=\"{file_name}\"");
    (
        [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_DISPOSITION, &disposition),
        ],
        content,
    )
        .into_response()
}
