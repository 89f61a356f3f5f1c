//! Detects password guessing from the logins that servers refuse.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::Target;
use crate::check::{Finding, Severity};
use crate::packet::FlowKey;
use crate::protocol::{LoginOutcome, LoginResult};
use crate::types::endpoint::{Cause, Transport};
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

const FAILURE_LIFETIME: Duration = Duration::from_secs(600);
const MAX_FAILURES: usize = 256;
/// This many different credentials for one service are guessing, at any rate.
const MIN_DISTINCT_CREDENTIALS: usize = 5;
/// Where credentials are encrypted, this many failures in [`BURST_WINDOW`] are more than a retry loop needs.
const MIN_BURST_FAILURES: usize = 6;
const BURST_WINDOW: Duration = Duration::from_secs(20);
/// This many failures of any other kind cause an alert, at most once in [`ALERT_INTERVAL`].
const MIN_ALERT_FAILURES: usize = 10;
const ALERT_INTERVAL: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug)]
struct Failure {
    time: Time,
    target: Target,
    flow: FlowKey,
    credential: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct BruteForceDetector {
    failures: VecDeque<Failure>,
    next_alert: Time,
}

impl BruteForceDetector {
    pub fn record_login(
        &mut self,
        login: LoginResult,
        target: Target,
        flow: FlowKey,
        now: Time,
    ) -> Option<Finding> {
        self.failures
            .retain(|failure| now.since(failure.time) <= FAILURE_LIFETIME);
        let credential = login.credential;
        if login.outcome == LoginOutcome::Success {
            // A success excuses only its own failures, or one valid account would hide guessing.
            self.failures.retain(|failure| match credential {
                Some(_) => failure.credential != credential,
                None => failure.flow != flow,
            });
            return None;
        }
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back(Failure {
            time: now,
            target,
            flow,
            credential,
        });
        let failures = Vec::from_iter(
            self.failures
                .iter()
                .filter(|failure| failure.target.port == target.port),
        );
        let distinct_count =
            BTreeSet::from_iter(failures.iter().filter_map(|failure| failure.credential)).len();
        let burst = Vec::from_iter(failures.iter().filter(|failure| {
            failure.credential.is_none() && now.since(failure.time) <= BURST_WINDOW
        }));
        // One connection can fail several times while its client offers each of its keys.
        let is_burst =
            burst.len() >= MIN_BURST_FAILURES && burst.iter().any(|failure| failure.flow != flow);
        let (severity, count, start, remark) = if distinct_count >= MIN_DISTINCT_CREDENTIALS {
            (
                Severity::Elevated,
                failures.len(),
                failures[0].time,
                format!(", with {distinct_count} different credentials"),
            )
        } else if is_burst {
            (
                Severity::Elevated,
                burst.len(),
                burst[0].time,
                String::new(),
            )
        } else if failures.len() >= MIN_ALERT_FAILURES && now >= self.next_alert {
            self.next_alert = now + ALERT_INTERVAL;
            (
                Severity::Medium,
                failures.len(),
                failures[0].time,
                "; it may have a stale password".into(),
            )
        } else {
            return None;
        };
        let has_one_host = failures
            .iter()
            .all(|failure| failure.target.addr == target.addr);
        let detail = format!(
            "{count} refused {} logins to port {} of {}{} in {} s{remark}",
            login.protocol,
            target.port,
            target.addr,
            if has_one_host { "" } else { " and other hosts" },
            now.secs_since(start).ceil().max(1.0)
        );
        let cause = Cause {
            peer: has_one_host.then_some(target.addr),
            transport: Some(Transport::Tcp),
            port: Some(target.port),
            max_packets_per_second: None,
        };
        Some(Finding::new(FindingKind::Guessing, severity, detail).with_cause(cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::PacketKind;
    use crate::protocol::LoginProtocol;
    use crate::types::address::Addr;

    fn get_max_severity(
        interval_seconds: u64,
        get_credential: impl Fn(u32) -> Option<u32>,
    ) -> Option<Severity> {
        let mut detector = BruteForceDetector::default();
        let target = Target::new(Addr::v4(1), PacketKind::Tcp, 22);
        let findings = (0..50).filter_map(|number| {
            let login = LoginResult {
                protocol: LoginProtocol::Ssh,
                outcome: LoginOutcome::Failure,
                credential: get_credential(number),
                sender_is_client: false,
            };
            detector.record_login(
                login,
                target,
                FlowKey(number.into()),
                Time::from_secs(u64::from(number) * interval_seconds),
            )
        });
        findings.map(|finding| finding.severity).max()
    }

    #[test]
    fn stale_password_only_alerts() {
        assert_eq!(get_max_severity(1, |_| Some(7)), Some(Severity::Medium));
        assert_eq!(get_max_severity(30, |_| None), Some(Severity::Medium));
    }

    #[test]
    fn changing_credentials_or_high_rate_restricts() {
        assert_eq!(get_max_severity(60, Some), Some(Severity::Elevated));
        assert_eq!(get_max_severity(3, |_| None), Some(Severity::Elevated));
    }
}
