//! Decides which new devices get an event of their own, and which are only counted.
//!
//! A MAC costs its sender nothing, so each period has a quota of events. Established devices have a
//! separate quota, which a flood of single packets cannot use up.

use std::collections::VecDeque;
use std::time::Duration;

use crate::device::DeviceTable;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// The wait for a new device's name and address.
const ANNOUNCE_DELAY: Duration = Duration::from_secs(2);
/// A device without an event after this time is counted in a summary.
const SUMMARY_DELAY: Duration = Duration::from_secs(90);
const QUOTA_PERIOD: Duration = Duration::from_secs(600);
const UNPROVEN_QUOTA: usize = 10;
const ESTABLISHED_QUOTA: usize = 30;
const MAX_PENDING: usize = 65_536;
const MAX_CHECKS_PER_UPDATE: usize = 2048;

/// One `new-device` event.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Announcement {
    Device(DeviceId),
    /// The number of devices without an event, and the id of the last one.
    Summary(usize, String),
}

struct Candidate {
    id: DeviceId,
    is_counted: bool,
}

#[derive(Default)]
pub(super) struct NewDevices {
    /// The time of the first observation of this site, including earlier runs.
    site_start: Option<Time>,
    /// Per index of the device table, the latest device that has been registered.
    known: Vec<Option<DeviceId>>,
    pending: VecDeque<Candidate>,
    /// The pending candidates that are not in a summary yet.
    uncounted: usize,
    /// Whether more candidates than the quota were waiting, and some still are.
    is_burst: bool,
    period_end: Time,
    unproven_count: usize,
    established_count: usize,
    suppressed_count: usize,
    last_suppressed: String,
    next_summary_at: Time,
}

impl NewDevices {
    /// Records that the site was being observed at `time`.
    pub fn record_observation_time(&mut self, time: Time) {
        self.site_start = Some(self.site_start.map_or(time, |start| start.min(time)));
    }

    /// Marks a device as known. Returns false if it already was.
    pub fn mark_known(&mut self, id: DeviceId) -> bool {
        if self.known.len() <= id.index() {
            self.known.resize(id.index() + 1, None);
        }
        self.known[id.index()].replace(id) != Some(id)
    }

    /// Queues a device that is not known, unless it appeared within `grace` of the site's start.
    /// Returns whether it is queued.
    pub fn register_device(&mut self, id: DeviceId, first_seen: Time, grace: Duration) -> bool {
        self.record_observation_time(first_seen);
        if !self.mark_known(id)
            || self
                .site_start
                .is_some_and(|start| first_seen < start + grace)
        {
            return false;
        }
        if self.pending.len() == MAX_PENDING
            && let Some(oldest) = self.pending.pop_front()
            && !oldest.is_counted
        {
            self.uncounted -= 1;
            self.suppressed_count += 1;
        }
        self.pending.push_back(Candidate {
            id,
            is_counted: false,
        });
        self.uncounted += 1;
        true
    }

    /// Whether a later call of [`Self::poll_announcements`] has a result without further packets.
    pub fn has_work(&self) -> bool {
        self.uncounted > 0 || self.suppressed_count > 0
    }

    /// Returns the events that are due. With `is_final`, nothing waits for a later call.
    pub fn poll_announcements(
        &mut self,
        devices: &DeviceTable,
        now: Time,
        is_final: bool,
    ) -> Vec<Announcement> {
        if now >= self.period_end {
            self.period_end = now + QUOTA_PERIOD;
            self.unproven_count = 0;
            self.established_count = 0;
        }
        self.is_burst = self.uncounted > if self.is_burst { 0 } else { UNPROVEN_QUOTA };
        let limit = if is_final {
            MAX_PENDING
        } else {
            MAX_CHECKS_PER_UPDATE
        };
        let mut announcements = Vec::new();
        for _ in 0..self.pending.len().min(limit) {
            let Some(mut candidate) = self.pending.pop_front() else {
                break;
            };
            self.uncounted -= usize::from(!candidate.is_counted);
            let Some(device) = devices.get(candidate.id) else {
                self.suppressed_count += usize::from(!candidate.is_counted);
                continue;
            };
            let age = if is_final {
                Duration::MAX
            } else {
                now.since(device.first_seen)
            };
            let is_established = device.is_established();
            // An operator can name a device before its first packet.
            let has_sent = device.packets > 0;
            if is_established && self.established_count < ESTABLISHED_QUOTA {
                self.established_count += 1;
            } else if has_sent
                && age >= ANNOUNCE_DELAY
                && !self.is_burst
                && !candidate.is_counted
                && self.unproven_count < UNPROVEN_QUOTA
            {
                self.unproven_count += 1;
            } else {
                if !candidate.is_counted && (is_established || age >= SUMMARY_DELAY) {
                    candidate.is_counted = true;
                    if has_sent {
                        self.suppressed_count += 1;
                        self.last_suppressed = devices.format_id(device);
                    }
                }
                if !is_established {
                    self.uncounted += usize::from(!candidate.is_counted);
                    self.pending.push_back(candidate);
                }
                continue;
            }
            announcements.push(Announcement::Device(candidate.id));
        }
        let is_summary_due = is_final
            || now >= self.next_summary_at
                && (self.uncounted == 0 || self.suppressed_count > self.uncounted);
        if self.suppressed_count > 0 && is_summary_due {
            self.next_summary_at = now + QUOTA_PERIOD;
            let count = std::mem::take(&mut self.suppressed_count);
            announcements.push(Announcement::Summary(count, self.last_suppressed.clone()));
        }
        announcements
    }
}
