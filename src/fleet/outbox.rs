//! Collects what this gateway publishes, one slice of the device table at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::api::EngineClient;
use crate::engine::{DeviceReport, Engine, OperatorCommand};
use crate::platform::clock;
use crate::types::address::Identity;
use crate::types::time::Time;

/// After a decision, the reports are collected this soon. The delay lets the firewall confirm it.
const REPORT_DELAY: Duration = Duration::from_millis(200);

/// The state that the bucket should hold for this gateway.
#[derive(Default)]
pub struct Outbox {
    pub reports: Vec<(Identity, DeviceReport)>,
    pub commands: BTreeMap<Identity, OperatorCommand>,
}

/// Refreshes the commands on each `decision_signal`, and the reports every `report_interval`.
/// Returns when the agent stops.
pub async fn refresh_outbox(
    outbox: watch::Sender<Outbox>,
    engine: &EngineClient,
    decision_signal: &Notify,
    report_interval: Duration,
) -> Option<()> {
    let mut next_reports_at = Time::ZERO;
    loop {
        let wait_time = next_reports_at.since(clock::get_uptime());
        if timeout(wait_time, decision_signal.notified()).await.is_ok() {
            let commands = engine.run(|engine| engine.commands()).await?;
            outbox.send_modify(|outbox| outbox.commands = commands.into_iter().collect());
            next_reports_at = next_reports_at.min(clock::get_uptime() + REPORT_DELAY);
        }
        if clock::get_uptime() >= next_reports_at {
            let mut reports = Vec::new();
            let add_reports = |slice| reports.extend(slice);
            engine
                .read_slices(Engine::get_device_reports, add_reports)
                .await?;
            outbox.send_modify(|outbox| outbox.reports = reports);
            next_reports_at = clock::get_uptime() + report_interval;
        }
    }
}
