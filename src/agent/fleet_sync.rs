//! The engine thread's side of the fleet: applies received messages, and keeps other gateways'
//! reports for `status --all-gateways`.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::api::RemoteKey;
use crate::engine::{DeviceReport, DeviceView, Engine};
use crate::export::IgnoredCounts;
use crate::fleet::{FleetMessage, Ignored, Update, message};
use crate::platform::clock;
use crate::types::time::Time;

const PAGE_SIZE: usize = 1024;
/// The number of reports that are checked for expiry in each round.
const EXPIRY_BATCH_SIZE: usize = 64;
const ANONYMOUS_SERVER_WARNING: &str = "the NATS server accepts connections without a login, so operators' decisions from the fleet are ignored; add logins, or set fleet.allow-anonymous-decisions";

struct ReceivedReport {
    received_at: Time,
    report: DeviceReport,
}

pub struct FleetSync {
    decision_signal: Arc<Notify>,
    reports: BTreeMap<RemoteKey, ReceivedReport>,
    /// The last key that was checked for expiry.
    expiry_cursor: Option<RemoteKey>,
    ignores_decisions: bool,
    /// Why the store cannot be used.
    pub error: Option<String>,
    pub ignored: IgnoredCounts,
}

impl Default for FleetSync {
    fn default() -> Self {
        Self {
            decision_signal: Arc::default(),
            reports: BTreeMap::new(),
            expiry_cursor: None,
            ignores_decisions: false,
            error: Some("the fleet has not been reached yet".into()),
            ignored: IgnoredCounts::default(),
        }
    }
}

impl FleetSync {
    /// Returns the signal that [`Self::signal_decision`] raises.
    pub fn get_decision_signal(&self) -> Arc<Notify> {
        self.decision_signal.clone()
    }

    /// Tells the fleet task that the engine's revision has changed.
    pub fn signal_decision(&self) {
        self.decision_signal.notify_one();
    }

    /// Returns the reason why decisions are not shared.
    pub fn get_warning(&self) -> Option<String> {
        let anonymous_warning = self
            .ignores_decisions
            .then(|| ANONYMOUS_SERVER_WARNING.into());
        self.error.clone().or(anonymous_warning)
    }

    pub fn handle_update(&mut self, update: Update, engine: &mut Engine) {
        match update {
            Update::Connection(result) => self.set_error(result.err()),
            Update::IgnoresDecisions(ignores_decisions) => {
                if ignores_decisions && !self.ignores_decisions {
                    tracing::warn!("{ANONYMOUS_SERVER_WARNING}");
                }
                self.ignores_decisions = ignores_decisions;
            }
            Update::Ignored(Ignored::Foreign) => {}
            Update::Ignored(Ignored::Malformed) => self.ignored.malformed += 1,
            Update::Ignored(Ignored::Stale) => self.ignored.stale += 1,
            Update::Ignored(Ignored::Unauthenticated) => self.ignored.refused += 1,
            Update::Message(FleetMessage::OperatorCommand(device, command)) => {
                if let Err(error) = engine.apply_fleet_command(device, command) {
                    tracing::warn!("a decision from the fleet was refused: {error}");
                    self.ignored.refused += 1;
                }
            }
            Update::Message(FleetMessage::Report {
                gateway,
                device,
                device_report,
            }) => {
                self.handle_report((gateway, device), device_report, engine);
            }
        }
    }

    /// Withdraws the expired reports among the next few.
    pub fn remove_expired_reports(&mut self, engine: &mut Engine) {
        let now = clock::get_uptime();
        let mut expired_keys = Vec::new();
        let mut last_key = None;
        for (key, entry) in self
            .iter_after(self.expiry_cursor.as_ref())
            .take(EXPIRY_BATCH_SIZE)
        {
            if now.since(entry.received_at) > message::REPORT_LIFETIME {
                expired_keys.push(key.clone());
            }
            last_key = Some(key);
        }
        self.expiry_cursor = last_key.cloned();
        for key in expired_keys {
            self.handle_report(key, None, engine);
        }
    }

    /// Returns the next page of other gateways' devices, which is empty after the last.
    pub fn get_device_page(&self, after: Option<RemoteKey>) -> Vec<(RemoteKey, DeviceView)> {
        self.iter_after(after.as_ref())
            .take(PAGE_SIZE)
            .map(|(key @ (gateway, device), entry)| {
                (key.clone(), entry.report.view(*device, gateway))
            })
            .collect()
    }

    fn iter_after(
        &self,
        key: Option<&RemoteKey>,
    ) -> impl Iterator<Item = (&RemoteKey, &ReceivedReport)> + use<'_> {
        self.reports.range((
            key.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        ))
    }

    fn set_error(&mut self, error: Option<String>) {
        if error != self.error {
            match &error {
                Some(error) => tracing::warn!("{error}; local protection continues"),
                None => tracing::info!("joined the fleet"),
            }
        }
        self.error = error;
    }

    /// Stores a report, or withdraws the previous one if `report` is `None`.
    fn handle_report(&mut self, key: RemoteKey, report: Option<DeviceReport>, engine: &mut Engine) {
        let (gateway, device) = &key;
        let opinion = report.as_ref().map(|report| report.report);
        let is_accepted = engine.handle_remote_report(gateway, *device, opinion);
        self.ignored.refused += u64::from(!is_accepted);
        match report {
            Some(report) if is_accepted => {
                let received_at = clock::get_uptime();
                self.reports.insert(
                    key,
                    ReceivedReport {
                        received_at,
                        report,
                    },
                );
            }
            _ => drop(self.reports.remove(&key)),
        }
    }
}
