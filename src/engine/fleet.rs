//! Reports for other gateways, and the application of their reports and commands.

use serde::{Deserialize, Serialize};

use super::{CommandError, DeviceRef, DeviceView, Engine, OperatorCommand};
use crate::model::opinion::Opinion;
use crate::trust::{Report, State};
use crate::types::address::Identity;
use crate::types::containment::Containment;
use crate::types::device_id::DeviceId;

/// Smaller changes in belief and in the offense count are not published.
const MIN_BELIEF_CHANGE: f32 = 0.15;
const MIN_OFFENSE_CHANGE: f32 = 0.3;
/// Reports are kept on this many devices for each entry of the device table.
const REPORTS_PER_DEVICE: usize = 4;
/// The opinion of a device that has done harm, however little else is known.
const HARMFUL_OPINION: Opinion = Opinion {
    belief: 0.02,
    uncertainty: 0.05,
};

/// One gateway's own view of a device, without what others have reported to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceReport {
    #[serde(flatten)]
    pub report: Report,
    pub state: State,
    pub trust: f32,
    pub enforced: bool,
    pub infrastructure: bool,
    pub name: Option<String>,
    pub reason: Option<String>,
}

impl DeviceReport {
    /// Whether it differs enough from `published` to be published again.
    pub fn differs_from(&self, published: &Self) -> bool {
        (self.report.opinion.belief - published.report.opinion.belief).abs() > MIN_BELIEF_CHANGE
            || (self.report.record.bad - published.report.record.bad).abs() > MIN_OFFENSE_CHANGE
            || self.state != published.state
            || self.enforced != published.enforced
            || self.infrastructure != published.infrastructure
    }

    /// Returns its row in the list of the whole fleet.
    pub fn view(&self, device: Identity, gateway: &str) -> DeviceView {
        let is_mac = matches!(device, Identity::Mac(_));
        DeviceView {
            id: device.to_string(),
            mac: is_mac.then(|| device.to_string()),
            addresses: Vec::from_iter((!is_mac).then(|| device.to_string())),
            role: DeviceView::role(self.infrastructure),
            state: self.state,
            enforced: self.enforced,
            trust: self.trust,
            imsi: None,
            packets: 0,
            bytes: 0,
            readings: 0,
            name: self.name.clone(),
            host_name: None,
            device_type: None,
            model: None,
            first_seen: 0.0,
            profile: Default::default(),
            vendor: None,
            interface: None,
            protection: None,
            reason: self.reason.clone(),
            last_seen: 0.0,
            quarantined_until: None,
            gateway: Some(gateway.into()),
        }
    }
}

impl DeviceRef<'_> {
    fn get_local_opinion(&self) -> Opinion {
        let trust = &self.state.trust;
        if self
            .get_containment()
            .is_some_and(Containment::is_automatic)
            || trust.is_harmful(self.engine.clock.now())
        {
            HARMFUL_OPINION
        } else {
            trust.opinion
        }
    }

    /// Returns the report for the fleet. Secondary records and short-lived MACs have none.
    pub fn build_report(&self) -> Option<(Identity, DeviceReport)> {
        let device = self.device;
        let record = self.state.trust.reputation.record;
        let is_known = device.is_established() || device.packets > 0 && record.bad > 0.0;
        if !is_known || device.primary_id.is_some() {
            return None;
        }
        let report = DeviceReport {
            report: Report {
                opinion: self.get_local_opinion(),
                record,
            },
            state: self.get_state(),
            trust: self.state.trust.score,
            enforced: self.is_enforced(),
            infrastructure: self.find_protection().is_some(),
            name: device.get_display_name(&self.engine.config),
            reason: self.get_reason(),
        };
        Some((device.identity, report))
    }
}

impl Engine {
    /// Returns the local operators' commands. Those about a secondary record are not shared.
    pub fn commands(&self) -> Vec<(Identity, OperatorCommand)> {
        let to_shared = |(id, command): (DeviceId, Option<OperatorCommand>)| {
            let device = self.tracker.devices.get(id)?;
            let command = command?;
            (command.local && device.primary_id.is_none()).then_some((device.identity, command))
        };
        self.policy.iter_decisions().filter_map(to_shared).collect()
    }

    /// Applies a command from another gateway, unless a later one is known.
    pub fn apply_fleet_command(
        &mut self,
        device: Identity,
        command: OperatorCommand,
    ) -> Result<(), CommandError> {
        let wall_time = self.get_wall_time();
        let known_id = self.tracker.devices.find_by_identity(device);
        let has_ended = command.until <= wall_time;
        if !self.policy.is_latest_command(known_id, &command) || has_ended && known_id.is_none() {
            return Ok(());
        }
        let id = self.resolve_or_insert(&device.to_string())?;
        if !has_ended {
            let transition = self
                .with_subject(id, |policy, subject| {
                    policy.start_fleet_containment(subject, command, wall_time)
                })
                .ok_or(CommandError::TableFull)?
                .map_err(|protection| {
                    CommandError::Protected(device.to_string(), protection.to_string())
                })?;
            self.apply_transition(id, transition);
        } else if self
            .policy
            .is_ended_by(id, command, |time| self.clock.wall(time))
        {
            self.release_record(id);
        }
        self.policy.set_command(id, Some(command));
        Ok(())
    }

    /// Records another gateway's report on a device, or its withdrawal. Returns false if the table is full.
    pub fn handle_remote_report(
        &mut self,
        gateway: &str,
        device: Identity,
        report: Option<Report>,
    ) -> bool {
        let id = self.tracker.devices.find_primary(device);
        let local_opinion = id
            .and_then(|id| self.get_device(id))
            .map(|device| device.get_local_opinion());
        let limit = REPORTS_PER_DEVICE * self.config.max_devices;
        let is_stored =
            self.remote_reports
                .store_report(gateway, device, report, local_opinion, limit);
        if let Some(id) = id {
            self.apply_remote_reports(id);
        }
        is_stored
    }

    pub(super) fn apply_remote_reports(&mut self, id: DeviceId) {
        let now = self.clock.now();
        self.shards.get_or_insert_state(id, now);
        let remote = self.get_device(id).and_then(|device| {
            self.remote_reports
                .aggregate_reports(device.device.identity, device.get_local_opinion())
        });
        let trust = &mut self.shards.get_or_insert_state(id, now).trust;
        if remote.is_some() || trust.remote.is_some() {
            trust.remote = remote.map(Box::new);
            self.rescore_device(id);
        }
    }

    /// Returns the credibility of each other gateway.
    pub fn get_gateways(&self) -> Vec<(String, f32)> {
        self.remote_reports
            .credibility
            .iter()
            .map(|(name, record)| (name.clone(), record.mean()))
            .collect()
    }
}
