//! The agent's faults, warnings and health values.

use std::time::Duration;

use super::Agent;
use crate::api::AgentStatus;
use crate::export::Health;
use crate::platform::clock;

/// The number of devices that get a warning of their own about an incomplete block.
const MAX_BLOCK_WARNINGS: usize = 5;
/// The warning about dropped packets ends this long after the last one.
const DROP_WARNING_DURATION: Duration = Duration::from_secs(300);

impl Agent {
    pub(super) fn get_status(&self) -> AgentStatus {
        let mut faults = self.interfaces.faults.clone();
        faults.extend_from_slice(self.captures.get_open_errors());
        faults.extend(self.get_firewall_errors().cloned());
        AgentStatus {
            health: self.get_health(),
            faults,
            warnings: self.get_warnings(),
        }
    }

    pub(super) fn track_drops(&mut self) {
        let dropped_count = self.captures.get_dropped_count();
        if dropped_count > self.last_drop.0 {
            self.last_drop = (dropped_count, clock::get_uptime());
        }
    }

    pub(super) fn get_firewall_errors(&self) -> impl Iterator<Item = &String> {
        let statuses = self.backend_statuses.iter();
        statuses.filter_map(|status| status.error.as_ref())
    }

    /// Returns the conditions that keep a decision from surviving a restart or reaching the fleet.
    pub(super) fn get_decision_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.state_writer.error().cloned());
        if let Some(fleet_sync) = &self.fleet_sync {
            warnings.extend(fleet_sync.get_warning());
        }
        warnings
    }

    fn get_warnings(&self) -> Vec<String> {
        let mut warnings = self.get_block_warnings();
        warnings.extend_from_slice(&self.interfaces.warnings);
        warnings.extend_from_slice(&self.startup_warnings);
        warnings.extend(self.get_decision_warnings());
        warnings.extend(self.reload_error.clone());
        warnings.extend(self.event_sink.get_warnings());
        if let Some(Err(error)) = &self.broker_status {
            warnings.push(error.clone());
        }
        let dropped_count = self.captures.get_dropped_count();
        if dropped_count > 0 && clock::get_uptime().since(self.last_drop.1) < DROP_WARNING_DURATION
        {
            warnings.push(format!(
                "{dropped_count} packets were dropped under overload; some checks had less evidence"
            ));
        }
        warnings
    }

    fn get_block_warnings(&self) -> Vec<String> {
        let desired = self.enforcer.get_desired_state();
        if !desired.enforce {
            return Vec::new();
        }
        let warnings = desired.blocks.iter().filter_map(|block| {
            let device = &block.device;
            match desired.select_backend(block) {
                Err(reason) => Some(format!("{device} cannot be blocked: {reason}")),
                Ok(_) => Some(format!(
                    "{device} is not fully blocked: {}",
                    desired.find_gap(block)?
                )),
            }
        });
        warnings.take(MAX_BLOCK_WARNINGS).collect()
    }

    fn get_health(&self) -> Health {
        let backends = &self.backend_statuses;
        let fleet_sync = self.fleet_sync.as_ref();
        Health {
            dropped_count: self.captures.get_dropped_count(),
            lag: self.captures.get_lag(),
            interface_count: self.captures.count_running(),
            is_firewall_up: self.get_firewall_errors().next().is_none(),
            firewall_error_count: backends.iter().map(|status| status.failure_count).sum(),
            firewall_repair_count: backends.iter().map(|status| status.repair_count).sum(),
            is_state_saved: self.state_writer.error().is_none(),
            is_config_loaded: self.reload_error.is_none(),
            event_counts: self.event_counts,
            lost_event_count: self.event_sink.get_lost_count(),
            is_fleet_connected: fleet_sync.map(|fleet_sync| fleet_sync.error.is_none()),
            fleet_ignored: fleet_sync
                .map(|fleet_sync| fleet_sync.ignored)
                .unwrap_or_default(),
            is_broker_connected: self.broker_status.as_ref().map(Result::is_ok),
        }
    }
}
