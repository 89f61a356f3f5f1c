//! Selects the findings of the outlier and pattern checks that are strong enough to restrict.

use enumset::EnumSet;

use super::{CheckId, CheckSummary, Checks, DeviceWindow};
use crate::types::device_id::DeviceId;

/// An outlier can restrict a device that sends this many times its usual maximum of packets.
const MIN_OUTLIER_FACTOR: f32 = 5.0;
/// A pattern can restrict a device whose history has this many active windows.
const MIN_PATTERN_WINDOWS: u32 = 360;

/// One window in which a device was unlike both its history and its peers.
pub struct TrafficAnomaly {
    pub id: DeviceId,
    /// The outlier or the pattern check.
    pub check: CheckId,
    pub summary: CheckSummary,
    pub peer_count: usize,
    /// The most packets that it usually sends in a window.
    pub usual_packet_count: f32,
}

impl Checks {
    /// Returns the finding among `failed_checks` that restricts the device if it lasts: far more
    /// packets, or the usual amount at other times.
    #[cold]
    pub fn find_anomaly(
        &self,
        id: DeviceId,
        failed_checks: EnumSet<CheckId>,
        window: &DeviceWindow<'_>,
    ) -> Option<TrafficAnomaly> {
        let Checks {
            outlier,
            pattern,
            rate,
            heartbeat,
            ..
        } = self;
        let usual_packet_count = outlier.get_max_packet_count();
        let (check, is_strong) = if outlier.is_out_of_range {
            (
                CheckId::Outlier,
                window.traffic.packets as f32 >= MIN_OUTLIER_FACTOR * usual_packet_count,
            )
        } else {
            (
                CheckId::Pattern,
                pattern.has_anomalous_duty_cycle && window.window_count >= MIN_PATTERN_WINDOWS,
            )
        };
        if !is_strong
            || !failed_checks.contains(check)
            || rate.is_sending_backlog()
            || heartbeat.is_silent
        {
            return None;
        }
        Some(TrafficAnomaly {
            id,
            check,
            peer_count: window.peers?.members - 1,
            summary: self.summarize(check, window, None),
            usual_packet_count,
        })
    }
}
