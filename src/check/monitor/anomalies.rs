//! Decides whether a lasting finding of the outlier or the pattern check restricts its device.
//!
//! Those checks see only how much a device sends, and when. While one of them contradicts both the
//! device's history and its peers, this counts the device's own requests to each of its endpoints.
//! Answers to clients, acknowledgments, retries, bulk transfers and calls are not requests.

use std::time::Duration;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Monitor, MonitorState};
use crate::check::TrafficAnomaly;
use crate::check::endpoints::{MIN_PACKET_RATE, PEAK_LEARNING_TIME};
use crate::check::{CheckId, Finding, Severity};
use crate::device::profile::{Endpoint, EndpointProfile};
use crate::flow::{Flow, INITIATOR};
use crate::packet::PacketKind;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{Cause, EndpointDirection, ProfileStatus};
use crate::types::finding_kind::FindingKind;
use crate::types::ports;
use crate::types::time::Time;

/// A new TCP connection costs its server as much as this many requests.
const REQUESTS_PER_CONNECTION: u32 = 10;
/// With more payload bytes for each request, in either direction, the traffic is a bulk transfer.
const MAX_BYTES_PER_REQUEST: u64 = 500;
/// A learning device with more outgoing endpoints may be a laptop, whose traffic follows its user.
const MAX_LEARNING_ENDPOINTS: usize = 12;

/// What it takes for one check to restrict a device.
struct Threshold {
    kind: FindingKind,
    min_requests_per_second: f32,
    /// The consecutive windows, including the one that started the count.
    min_window_count: u8,
}

/// A voice call sends 50 packets a second.
const OUTLIER_THRESHOLD: Threshold = Threshold {
    kind: FindingKind::Outlier,
    min_requests_per_second: 60.0,
    min_window_count: 3,
};
const PATTERN_THRESHOLD: Threshold = Threshold {
    kind: FindingKind::Pattern,
    min_requests_per_second: 1.0,
    min_window_count: 6,
};

/// A device's requests to one endpoint in the current window.
#[derive(Clone, Copy, Default)]
struct RequestLoad {
    endpoint_id: u8,
    request_count: u32,
    connection_count: u32,
    payload_bytes: u64,
    /// The endpoint's `bytes_received` before this window.
    previous_received_bytes: u64,
    /// The requests from an address that is not the device's own, whose responses go to a victim.
    forged_count: u32,
}

impl RequestLoad {
    fn get_weight(&self) -> u32 {
        self.connection_count
            .saturating_mul(REQUESTS_PER_CONNECTION)
            .saturating_add(self.request_count)
    }

    fn is_bulk_transfer(&self, endpoint: &Endpoint) -> bool {
        let max_bytes = MAX_BYTES_PER_REQUEST * u64::from(self.get_weight());
        let received_bytes = endpoint
            .bytes_received
            .saturating_sub(self.previous_received_bytes);
        self.payload_bytes > max_bytes
            || received_bytes > max_bytes && self.forged_count <= self.request_count / 2
    }
}

struct Watch {
    check: CheckId,
    window_count: u8,
    loads: SmallVec<RequestLoad, 2>,
}

/// The devices that had a [`TrafficAnomaly`] in the previous window.
#[derive(Default)]
pub(super) struct WatchTable(HashMap<DeviceId, Watch>);

impl MonitorState {
    /// Counts a packet that the client of `flow` has sent.
    #[inline]
    pub fn record_request(&mut self, flow: &Flow, payload_length: u32) {
        if !self.watches.0.is_empty()
            && let Some(load) = self.find_request_load(flow)
        {
            load.request_count = load.request_count.saturating_add(1);
            load.payload_bytes += u64::from(payload_length);
            load.forged_count = load
                .forged_count
                .saturating_add(u32::from(!flow.owns_address(flow.get_client_side())));
        }
    }

    /// Counts the first packet of a `flow` that has just got its endpoint.
    pub(super) fn record_first_request(&mut self, flow: &Flow) {
        if flow.kind != PacketKind::Tcp {
            self.record_request(flow, flow.unrecorded_bytes[flow.get_client_side()]);
        } else if let Some(load) = self.find_request_load(flow) {
            load.connection_count = load.connection_count.saturating_add(1);
        }
    }

    fn find_request_load(&mut self, flow: &Flow) -> Option<&mut RequestLoad> {
        let side = flow.get_client_side();
        let id = flow.devices[side]?;
        let loads = &mut self.watches.0.get_mut(&id)?.loads;
        let is_counted = match flow.kind {
            PacketKind::Tcp => !ports::is_administration_port(flow.service_port),
            PacketKind::Udp => side == INITIATOR && ports::is_udp_service_port(flow.service_port),
            _ => side == INITIATOR,
        };
        let endpoint_id = is_counted.then_some(flow.endpoint_ids[side])?;
        if loads.iter().all(|load| load.endpoint_id != endpoint_id) {
            let (_, stats) = self.stats.get(id.index())?.as_ref()?;
            loads.push(RequestLoad {
                endpoint_id,
                previous_received_bytes: stats.profile.get(endpoint_id)?.bytes_received,
                ..RequestLoad::default()
            });
        }
        loads
            .iter_mut()
            .find(|load| load.endpoint_id == endpoint_id)
    }
}

fn has_fixed_function(profile: &EndpointProfile) -> bool {
    let outgoing = profile
        .iter_accepted()
        .filter(|endpoint| endpoint.direction == EndpointDirection::Out);
    match profile.status {
        ProfileStatus::Stable => true,
        ProfileStatus::Learning => outgoing.count() <= MAX_LEARNING_ENDPOINTS,
        ProfileStatus::Open => false,
    }
}

impl Monitor<'_> {
    /// Evaluates the `anomalies` of the window that has just ended, and watches their devices in
    /// the next one.
    pub fn evaluate_anomalies(&mut self, anomalies: Vec<TrafficAnomaly>, now: Time) {
        let mut previous = std::mem::take(&mut self.state.watches.0);
        for anomaly in anomalies {
            let TrafficAnomaly { id, check, .. } = anomaly;
            if self.devices.get(id).is_none() || self.state.outages.is_recovering(id, now) {
                continue;
            }
            let mut window_count = 1;
            if let Some(watch) = previous.remove(&id).filter(|watch| watch.check == check)
                && let Some(finding) = self.describe_requests(&anomaly, &watch, now)
            {
                window_count = watch.window_count.saturating_add(1);
                if window_count >= get_threshold(check).min_window_count {
                    self.report_check(id, check, finding, now);
                }
            }
            let watch = Watch {
                check,
                window_count,
                loads: SmallVec::new(),
            };
            self.state.watches.0.insert(id, watch);
        }
    }

    /// Returns a finding if requests to a known endpoint account for the `anomaly`.
    fn describe_requests(
        &self,
        anomaly: &TrafficAnomaly,
        watch: &Watch,
        now: Time,
    ) -> Option<Finding> {
        let profile = self.state.get_profile(anomaly.id)?;
        let load = watch.loads.iter().max_by_key(|load| load.get_weight())?;
        let endpoint = profile.get(load.endpoint_id)?;
        let threshold = get_threshold(anomaly.check);
        let window_seconds = self.config.frames.length.as_secs_f32();
        let age = Duration::from_secs(endpoint.first_seen.get_age(now).into());
        if (load.get_weight() as f32) < threshold.min_requests_per_second * window_seconds
            || load.is_bulk_transfer(endpoint)
            || !endpoint.is_accepted()
            || age < PEAK_LEARNING_TIME
            || !has_fixed_function(profile)
        {
            return None;
        }
        let connections = match load.connection_count {
            0 => String::new(),
            count => format!(" and {count} new connections"),
        };
        let detail = format!(
            "{} (usually {}), including {} requests{connections} to {}; unlike its history and {} peers for {} windows",
            anomaly.summary.observed,
            anomaly.summary.expected,
            load.request_count,
            endpoint.describe(),
            anomaly.peer_count,
            watch.window_count.saturating_add(1)
        );
        let rate = (anomaly.usual_packet_count / window_seconds).max(MIN_PACKET_RATE);
        let cause = Cause {
            max_packets_per_second: Some(rate.ceil() as u32),
            ..Cause::for_destination(endpoint.address, Some(endpoint.transport), endpoint.port)
        };
        Some(Finding::new(threshold.kind, Severity::Elevated, detail).with_cause(cause))
    }
}

fn get_threshold(check: CheckId) -> Threshold {
    if check == CheckId::Pattern {
        PATTERN_THRESHOLD
    } else {
        OUTLIER_THRESHOLD
    }
}
