//! Detects regular check-ins with a new endpoint, and a new connection that stays open.
//!
//! A check-in is a new connection, or traffic after a pause in an open one. The period is the mean of
//! the intervals near their median, so a missed or doubled check-in does not hide a beacon.

use std::time::Duration;

use super::get_cause;
use crate::check::{Finding, Severity};
use crate::device::profile::{CheckIns, Endpoint, EndpointFlag, PortUse};
use crate::model::robust_stats::median;
use crate::types::finding_kind::FindingKind;
use crate::types::time::{Time, format_duration};

/// Connections closer together than this are one check-in.
const MIN_INTERVAL: Duration = Duration::from_millis(1500);
const MAX_CHECK_INS: usize = 13;
/// The regular intervals that are a beacon. Of random (Poisson) arrivals, about 1% have so many.
const MIN_REGULAR_INTERVALS: usize = 7;
/// An interval is regular within this fraction of the period. It allows for 30% jitter, and for the
/// error of a period that is estimated from a few intervals.
const MAX_DEVIATION: f32 = 0.45;
const MIN_REGULAR_SHARE: f32 = 0.85;
const LONG_CONNECTION: Duration = Duration::from_secs(3600);

/// Records a check-in with a pending `endpoint`. `min_pause` is the least time since the previous one.
pub fn record_check_in(
    endpoint: &mut Endpoint,
    min_pause: Duration,
    last_remote_reply: Time,
    now: Time,
) {
    let may_be_unreachable =
        endpoint.has(EndpointFlag::Remote) && !endpoint.has(EndpointFlag::Answered);
    let times = &mut endpoint.details.get_or_insert_default().check_ins.times;
    if times
        .last()
        .is_some_and(|last| now.since(*last) < min_pause.max(MIN_INTERVAL))
    {
        return;
    }
    // Devices try fallback servers during an outage, so failures add up only if the uplink works.
    let is_outage = may_be_unreachable
        && times.len() + 1 >= MIN_REGULAR_INTERVALS
        && last_remote_reply < times[0];
    if is_outage || times.len() == MAX_CHECK_INS {
        times.remove(0);
    }
    times.push(now);
}

/// Returns the period of `check_ins` in seconds and the number of regular intervals, if they are a beacon.
fn find_period(check_ins: &CheckIns) -> Option<(f32, usize)> {
    let mut intervals = Vec::from_iter(
        check_ins
            .times
            .array_windows()
            .map(|[start, end]| end.secs_since(*start)),
    );
    if intervals.len() < MIN_REGULAR_INTERVALS {
        return None;
    }
    let center = median(&mut intervals);
    let typical = Vec::from_iter(
        intervals
            .iter()
            .filter(|&&interval| (0.5 * center..2.0 * center).contains(&interval)),
    );
    let period = typical.iter().copied().sum::<f32>() / typical.len() as f32;
    let regular_count = intervals
        .iter()
        .filter(|&&interval| (interval - period).abs() <= MAX_DEVIATION * period)
        .count();
    (regular_count >= MIN_REGULAR_INTERVALS
        && regular_count as f32 >= MIN_REGULAR_SHARE * intervals.len() as f32)
        .then_some((period, regular_count))
}

/// Evaluates a pending `endpoint` that had traffic in this window. `port_use` describes the
/// accepted endpoints on its port.
pub fn evaluate_beacon(endpoint: &mut Endpoint, port_use: PortUse, now: Time) -> Option<Finding> {
    let check_ins = &endpoint.details.as_ref()?.check_ins;
    let is_expected = endpoint.has(EndpointFlag::Expected);
    let is_new_port = port_use == PortUse::Unused;
    // The usual server may have moved, if the tap would not have shown the lookup.
    let may_have_moved = port_use == PortUse::Unresolved
        || port_use == PortUse::Resolved && endpoint.has(EndpointFlag::MayBeResolved);
    let is_unresolved =
        endpoint.has(EndpointFlag::Remote) && !endpoint.is_resolved() && !may_have_moved;
    let service = endpoint.describe();
    let finding = if let Some((period, count)) = find_period(check_ins) {
        let period = Duration::from_secs_f32(period);
        let (severity, remark) = match (is_expected, is_unresolved, is_new_port) {
            _ if endpoint.has(EndpointFlag::Resolver) => (Severity::Medium, ""),
            (false, true, true) => (
                Severity::Elevated,
                "; it never resolved that address or used that port",
            ),
            (false, true, false) => (Severity::Elevated, "; it never resolved that address"),
            (false, false, true) => (Severity::Elevated, "; it never used that port"),
            _ => (Severity::Medium, ""),
        };
        let detail = format!(
            "{} check-ins with the new endpoint {service}, about every {}{remark}",
            count + 1,
            format_duration(period)
        );
        Finding::new(FindingKind::Beacon, severity, detail).with_lifetime(2 * period)
    } else if check_ins.open_since != Time::ZERO
        && now.since(check_ins.open_since) >= LONG_CONNECTION
        && !is_expected
    {
        let detail = format!(
            "a connection to the new endpoint {service} has been open for {}",
            format_duration(now.since(check_ins.open_since))
        );
        Finding::new(FindingKind::Beacon, Severity::Medium, detail)
    } else {
        return None;
    };
    let was_reported = !endpoint.flags.insert(EndpointFlag::BeaconReported);
    (!was_reported || finding.severity > Severity::Medium)
        .then(|| finding.with_cause(get_cause(endpoint)))
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Returns the share of 1,000 series of ten check-ins that are found to be a beacon.
    fn measure_detection_rate(mut get_interval: impl FnMut(&mut rand_pcg::Pcg64Mcg) -> f64) -> f64 {
        let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
        let detections = (0..1000).filter(|_| {
            let mut check_ins = CheckIns::default();
            let mut seconds = 0.0;
            (0..10).any(|_| {
                seconds += get_interval(&mut rng);
                check_ins.times.push(Time::from_secs_f64(seconds));
                find_period(&check_ins).is_some()
            })
        });
        detections.count() as f64 / 1000.0
    }

    #[test]
    fn jittered_period_is_found_within_ten_check_ins() {
        assert!(measure_detection_rate(|rng| 300.0 * rng.random_range(0.7..1.3)) > 0.98);
    }

    #[test]
    fn random_arrivals_are_not_beacon() {
        assert!(measure_detection_rate(|rng| -300.0 * rng.random::<f64>().ln()) < 0.02);
    }
}
