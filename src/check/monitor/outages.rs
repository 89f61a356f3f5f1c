//! Recognizes outages from what devices share. Failures during one are evidence against nobody.
//!
//! The uplink works while remote hosts reply to anyone. One device cannot fake an outage, since it
//! cannot stop the replies to others.

use std::ops::Range;
use std::time::Duration;

use ahash::HashMap;

use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// A failure counts if a remote reply came at most this long before it, or after it.
const REPLY_LEAD: Duration = Duration::from_secs(2);
/// A device's own failures show an outage only after this long without any remote reply.
const MIN_OWN_SILENCE: Duration = Duration::from_secs(10);
/// Clients retry for this long after an outage of the uplink or of a host.
const RECOVERY_TIME: Duration = Duration::from_secs(10);
const HOST_FAILURE_LIFETIME: Duration = Duration::from_secs(120);
const BACKLOG_TIME: Duration = Duration::from_secs(300);
const MAX_HOSTS: usize = 1024;

/// The latest failures of two different devices.
#[derive(Clone, Copy, Default)]
struct Failures([Option<(DeviceId, Time)>; 2]);

impl Failures {
    fn record(&mut self, id: DeviceId, time: Time) {
        if self.0[0].is_some_and(|(latest_id, _)| latest_id != id) {
            self.0[1] = self.0[0];
        }
        self.0[0] = Some((id, time));
    }

    fn has_other_device(&self, id: DeviceId, since: Time) -> bool {
        self.0
            .iter()
            .flatten()
            .any(|&(other_id, time)| other_id != id && time >= since)
    }
}

/// The state of the uplink, and of the hosts that devices have failed to reach.
#[derive(Default)]
pub struct Outages {
    last_remote_reply: Time,
    /// The failures of known remote endpoints since that reply.
    uplink_failures: Failures,
    /// The end of the latest outage, and the one device that showed it, if only one did.
    last_outage: (Time, Option<DeviceId>),
    host_failures: HashMap<Addr, Failures>,
}

impl Outages {
    /// Whether two devices have failed to reach their usual servers since the latest remote reply.
    pub fn is_uplink_down(&self) -> bool {
        self.uplink_failures.0[1].is_some()
    }

    /// Records a reply from a remote host.
    #[inline]
    pub fn record_remote_reply(&mut self, now: Time) {
        if self.uplink_failures.0[0].is_some() {
            self.end_outage(now);
        }
        self.last_remote_reply = now;
    }

    #[cold]
    fn end_outage(&mut self, now: Time) {
        let [latest, other] = std::mem::take(&mut self.uplink_failures).0;
        let silence = now.since(self.last_remote_reply);
        // Two flooding devices fail between any two replies.
        if silence < REPLY_LEAD {
            return;
        }
        let is_certain = other.is_some() || silence >= MIN_OWN_SILENCE;
        self.last_outage = (
            now,
            if is_certain {
                None
            } else {
                latest.map(|(id, _)| id)
            },
        );
    }

    /// Records that the device `id` could not reach `host`, which used to answer it.
    pub(super) fn record_failure(&mut self, id: DeviceId, host: Addr, is_remote: bool, time: Time) {
        if is_remote && time > self.last_remote_reply {
            self.uplink_failures.record(id, time);
        }
        if self.host_failures.len() >= MAX_HOSTS && !self.host_failures.contains_key(&host) {
            self.host_failures.clear();
        }
        self.host_failures.entry(host).or_default().record(id, time);
    }

    /// Returns the period in which the remote failures of the device `id` are evidence.
    pub(super) fn get_working_period(&self, id: DeviceId) -> Range<Time> {
        let (outage_end, sole_reporter) = self.last_outage;
        let start = if sole_reporter == Some(id) {
            Time::ZERO
        } else {
            outage_end
        };
        // A site that has never had a remote reply has no uplink to lose.
        start..if self.last_remote_reply == Time::ZERO {
            Time::NEVER
        } else {
            self.last_remote_reply
        }
    }

    /// Whether an outage may explain why `host` does not answer the device `id`.
    pub(super) fn may_be_outage(
        &self,
        id: DeviceId,
        host: Addr,
        is_remote: bool,
        now: Time,
    ) -> bool {
        let working = self.get_working_period(id);
        is_remote
            && (now > working.end + REPLY_LEAD
                || working.start != Time::ZERO && now < working.start + RECOVERY_TIME)
            || self
                .host_failures
                .get(&host)
                .is_some_and(|failures| failures.has_other_device(id, now - HOST_FAILURE_LIFETIME))
    }

    /// Whether an outage of the uplink ended so recently that devices still send their backlogs.
    pub(super) fn is_recovering(&self, id: DeviceId, now: Time) -> bool {
        let start = self.get_working_period(id).start;
        start != Time::ZERO && now < start + BACKLOG_TIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_between_frequent_replies_are_no_outage() {
        let mut outages = Outages::default();
        let ids = [0, 1].map(DeviceId::from_index);
        outages.record_remote_reply(Time::from_secs(100));
        for id in ids {
            outages.record_failure(id, Addr::v4(1), true, Time::from_secs_f64(100.1));
        }
        outages.record_remote_reply(Time::from_secs(101));
        assert!(!outages.is_recovering(ids[0], Time::from_secs(102)));
    }

    #[test]
    fn own_failures_do_not_fake_short_outage() {
        let [scanner, neighbor] = [0, 1].map(DeviceId::from_index);
        let mut outages = Outages::default();
        outages.record_remote_reply(Time::from_secs(100));
        outages.record_failure(scanner, Addr::v4(1), true, Time::from_secs(101));
        outages.record_remote_reply(Time::from_secs(103));
        assert_eq!(
            outages.get_working_period(scanner),
            Time::ZERO..Time::from_secs(103)
        );
        assert_eq!(
            outages.get_working_period(neighbor).start,
            Time::from_secs(103)
        );
    }

    #[test]
    fn failure_that_another_device_shares_is_outage() {
        let [first, second] = [0, 1].map(DeviceId::from_index);
        let mut outages = Outages::default();
        let now = Time::from_secs(1000);
        outages.record_failure(first, Addr::v4(1), false, now);
        assert!(!outages.may_be_outage(first, Addr::v4(1), false, now));
        assert!(outages.may_be_outage(second, Addr::v4(1), false, now));
    }
}
