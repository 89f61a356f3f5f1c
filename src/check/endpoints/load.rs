//! Detects uploads and answered floods, from each endpoint's load in one window against its peak.

use std::time::Duration;

use super::get_cause;
use crate::check::{Finding, Severity};
use crate::device::profile::{Endpoint, EndpointFlag, Load};
use crate::types::endpoint::{Cause, ProfileStatus};
use crate::types::finding_kind::FindingKind;
use crate::types::text::format_number;
use crate::types::time::Time;

/// An endpoint's peak is learned freely for this long.
pub const PEAK_LEARNING_TIME: Duration = Duration::from_secs(300);
/// A flood has this many times the peak number of connections, in two consecutive windows.
const FLOOD_FACTOR: f32 = 10.0;
/// It also has this many connections a second, from a stable device and from any other.
const MIN_STABLE_FLOOD_RATE: f32 = 8.0;
const MIN_FLOOD_RATE: f32 = 50.0;
/// An upload to a new endpoint has this size, and this many times the bytes that came back.
const MIN_UPLOAD_BYTES: u64 = 1_000_000;
const UPLOAD_RATIO: u64 = 4;
/// It restricts once it is this many times the most that the device has sent to an endpoint in a window.
const NEW_UPLOAD_FACTOR: u64 = 3;
/// An upload to a known endpoint has this many times that, in one window, and at least this size.
const KNOWN_UPLOAD_FACTOR: u32 = 100;
const MIN_KNOWN_UPLOAD_KILOBYTES: u16 = 5000;
/// The packets of a short connection, and the payload of a typical packet, for estimating a usual rate.
const PACKETS_PER_CONNECTION: f32 = 10.0;
const PACKET_KILOBYTES: f32 = 0.5;
/// A restriction leaves an endpoint at least this many packets a second.
pub const MIN_PACKET_RATE: f32 = 5.0;
/// Once learned, a peak at most doubles in a window, or rises to this. The first, partial window of
/// an attack then cannot raise the threshold above the attack.
const MIN_PEAK_LIMIT: u16 = 50;
/// A slow upload to a new endpoint is one at this many times the size of a fast one.
const SLOW_UPLOAD_FACTOR: u64 = 20;

/// The state of the device whose endpoints are evaluated.
#[derive(Clone, Copy)]
pub struct LoadContext {
    pub status: ProfileStatus,
    /// The largest peak of its accepted endpoints, in kilobytes.
    pub device_peak: u16,
    pub window_length: Duration,
    /// Whether its peaks may learn from this window.
    pub is_learnable: bool,
    /// Whether no accepted endpoint has the port of the pending endpoint.
    pub is_new_port: bool,
}

/// Estimates the packets a second that cover the peak load of `endpoint`.
pub fn get_usual_packet_rate(endpoint: &Endpoint, window_length: Duration) -> u32 {
    let Load {
        connections,
        kilobytes,
    } = endpoint.peak_load;
    let packets =
        f32::from(connections) * PACKETS_PER_CONNECTION + f32::from(kilobytes) / PACKET_KILOBYTES;
    (packets / window_length.as_secs_f32())
        .max(MIN_PACKET_RATE)
        .ceil() as u32
}

/// Evaluates and resets the load of an outgoing `endpoint`.
pub fn evaluate_load(endpoint: &mut Endpoint, context: LoadContext, now: Time) -> Option<Finding> {
    let LoadContext {
        status,
        device_peak,
        window_length,
        is_learnable,
        ..
    } = context;
    let load = std::mem::take(&mut endpoint.current_load);
    let is_young = endpoint.is_accepted()
        && u64::from(endpoint.first_seen.get_age(now)) < PEAK_LEARNING_TIME.as_secs();
    let min_rate = if status == ProfileStatus::Stable {
        MIN_STABLE_FLOOD_RATE
    } else {
        MIN_FLOOD_RATE
    };
    let threshold = (FLOOD_FACTOR * f32::from(endpoint.peak_load.connections))
        .max(min_rate * window_length.as_secs_f32());
    let is_flood = !is_young && f32::from(load.connections) >= threshold;
    let was_flood = endpoint.flags.remove(EndpointFlag::Flooded);
    if is_flood {
        endpoint.flags |= EndpointFlag::Flooded;
        return was_flood.then(|| build_flood_finding(endpoint, load, status, window_length));
    }
    let finding = match status {
        ProfileStatus::Stable if endpoint.has(EndpointFlag::Pending) => {
            evaluate_new_upload(endpoint, load, context, now)
        }
        ProfileStatus::Stable => evaluate_known_upload(endpoint, load, device_peak, window_length),
        ProfileStatus::Learning | ProfileStatus::Open => None,
    };
    if is_learnable && finding.is_none() && !endpoint.has(EndpointFlag::UploadReported) {
        update_peak(&mut endpoint.peak_load, load, status, is_young);
    }
    finding
}

fn update_peak(peak: &mut Load, load: Load, status: ProfileStatus, is_young: bool) {
    let grow =
        |peak: u16, value: u16| peak.max(value.min(peak.saturating_mul(2).max(MIN_PEAK_LIMIT)));
    *peak = match status {
        // The connection peak is fixed, so that a flood cannot raise it by ramping up.
        ProfileStatus::Stable => Load {
            connections: peak.connections,
            kilobytes: grow(peak.kilobytes, load.kilobytes),
        },
        ProfileStatus::Learning | ProfileStatus::Open => Load {
            connections: if is_young {
                peak.connections.max(load.connections)
            } else {
                grow(peak.connections, load.connections)
            },
            kilobytes: peak.kilobytes.max(load.kilobytes),
        },
    };
}

fn build_flood_finding(
    endpoint: &Endpoint,
    load: Load,
    status: ProfileStatus,
    window_length: Duration,
) -> Finding {
    let seconds = window_length.as_secs();
    let detail = format!(
        "{} answered connections to {} in {seconds} s (usually at most {})",
        load.connections,
        endpoint.describe(),
        endpoint.peak_load.connections
    );
    let rate = endpoint
        .is_accepted()
        .then(|| get_usual_packet_rate(endpoint, window_length));
    // The load of a device with an open profile follows what its user does.
    let severity = if status == ProfileStatus::Open {
        Severity::Medium
    } else {
        Severity::Elevated
    };
    Finding::new(FindingKind::Flood, severity, detail).with_cause(Cause {
        max_packets_per_second: rate,
        ..get_cause(endpoint)
    })
}

fn format_megabytes(bytes: u64) -> String {
    format!("{} MB", format_number(bytes as f32 / 1e6))
}

fn evaluate_new_upload(
    endpoint: &mut Endpoint,
    load: Load,
    context: LoadContext,
    now: Time,
) -> Option<Finding> {
    let device_peak = context.device_peak;
    let peak_bytes = 1000 * u64::from(device_peak);
    let min_bytes = MIN_UPLOAD_BYTES
        .max(UPLOAD_RATIO * endpoint.bytes_received)
        .max(NEW_UPLOAD_FACTOR * peak_bytes);
    // A device that streams to changing relays is expected to stream to the next one too.
    let is_usual_stream =
        endpoint.has(EndpointFlag::Expected) && peak_bytes >= MIN_UPLOAD_BYTES / 10;
    if load.kilobytes == 0 || endpoint.bytes_sent < min_bytes || is_usual_stream {
        return None;
    }
    // Small reports add up too, but not at a rate above the device's own peak.
    let is_slow = u64::from(load.kilobytes) < NEW_UPLOAD_FACTOR * u64::from(device_peak);
    if is_slow && endpoint.bytes_sent < SLOW_UPLOAD_FACTOR * min_bytes {
        return None;
    }
    // Its usual traffic on its usual port is what it sends to a server that has moved.
    let is_usual = is_slow && !context.is_new_port;
    if !endpoint.flags.insert(EndpointFlag::UploadReported) && is_usual {
        return None;
    }
    let severity = if is_usual {
        Severity::Medium
    } else {
        Severity::Elevated
    };
    let detail = format!(
        "sent {} to the new endpoint {} in {} s (usually at most {} to one endpoint in a window)",
        format_megabytes(endpoint.bytes_sent),
        endpoint.describe(),
        endpoint.first_seen.get_age(now).max(1),
        format_megabytes(peak_bytes)
    );
    Some(Finding::new(FindingKind::Exfiltration, severity, detail).with_cause(get_cause(endpoint)))
}

fn evaluate_known_upload(
    endpoint: &mut Endpoint,
    load: Load,
    device_peak: u16,
    window_length: Duration,
) -> Option<Finding> {
    let is_upload = load.kilobytes >= MIN_KNOWN_UPLOAD_KILOBYTES
        && u32::from(load.kilobytes) >= KNOWN_UPLOAD_FACTOR * u32::from(device_peak);
    if !is_upload || !endpoint.flags.insert(EndpointFlag::UploadReported) {
        return None;
    }
    let detail = format!(
        "sent at least {} to {} in {} s (usually at most {} to one endpoint)",
        format_megabytes(1000 * u64::from(load.kilobytes)),
        endpoint.describe(),
        window_length.as_secs(),
        format_megabytes(1000 * u64::from(device_peak))
    );
    Some(
        Finding::new(FindingKind::Exfiltration, Severity::Medium, detail)
            .with_cause(get_cause(endpoint)),
    )
}
