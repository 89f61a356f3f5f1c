//! The commands of a local operator.

use std::time::Duration;

use super::{Block, Engine};
use crate::device::{Attachment, LookupError};
use crate::policy::{Policy, find_protection};
use crate::types::address::Identity;
use crate::types::containment::{Action, Containment, Origin};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// Why a command was not carried out.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    Lookup(#[from] LookupError),
    #[error("{0} cannot be blocked, because {1}")]
    Protected(String, String),
    #[error("the device table is full; raise max-devices")]
    TableFull,
    #[error("cannot set the {0}: {1}")]
    InvalidLabel(super::LabelKind, String),
    #[error("cannot add reporter {reporter}: the limit of {limit} reporters is reached")]
    ReporterLimit { reporter: String, limit: usize },
    #[error("cannot add service {service} to {device}: the limit of {limit} services is reached")]
    ServiceLimit {
        service: String,
        device: String,
        limit: usize,
    },
}

impl Engine {
    /// Finds a device, or creates a record for a MAC or an address that has not been seen yet.
    pub(super) fn resolve_or_insert(&mut self, text: &str) -> Result<DeviceId, CommandError> {
        let devices = &mut self.tracker.devices;
        let error = match devices.resolve(&self.config, text) {
            Ok(id) => return Ok(id),
            Err(error) => error,
        };
        let identity =
            crate::device::parse_identity(&self.config, text).filter(|identity| match identity {
                Identity::Mac(mac) => mac.is_unicast(),
                Identity::Address(addr) => addr.is_host(),
                Identity::Imsi(_) => devices.has_seen_imsi(),
            });
        devices
            .insert_over_limit(
                identity.ok_or(error)?,
                Attachment::Unattached,
                self.clock.now(),
            )
            .ok_or(CommandError::TableFull)
    }

    /// Quarantines a device for `duration`, or until it is released. `check_block` returns why the
    /// firewall cannot make a block.
    pub fn quarantine(
        &mut self,
        device: &str,
        duration: Option<Duration>,
        check_block: impl Fn(&Block) -> Result<(), &'static str>,
    ) -> Result<DeviceId, CommandError> {
        self.contain_device(device, Action::Quarantine, duration, check_block)
    }

    /// Confines a device to the endpoints that it has used so far. The parameters are those of [`Self::quarantine`].
    pub fn restrict(
        &mut self,
        device: &str,
        duration: Option<Duration>,
        check_block: impl Fn(&Block) -> Result<(), &'static str>,
    ) -> Result<DeviceId, CommandError> {
        self.contain_device(device, Action::Restrict, duration, check_block)
    }

    /// Accepts a new device, or a device's pending endpoints and operations.
    pub fn approve(&mut self, device: &str) -> Result<DeviceId, CommandError> {
        let id = self.tracker.devices.resolve(&self.config, device)?;
        self.accept_behavior(id);
        self.apply_decision(id, Policy::approve);
        Ok(id)
    }

    fn contain_device(
        &mut self,
        device: &str,
        action: Action,
        duration: Option<Duration>,
        check_block: impl Fn(&Block) -> Result<(), &'static str>,
    ) -> Result<DeviceId, CommandError> {
        let id = self.resolve_or_insert(device)?;
        let containment =
            Containment::from_command(action, Origin::Operator, duration, self.clock.now());
        let devices = &self.tracker.devices;
        let refuse =
            |reason: String| CommandError::Protected(devices.format_id(&devices[id]), reason);
        if let Some(protection) = find_protection(devices, &self.config, &devices[id])
            && protection.overrides_operator()
        {
            return Err(refuse(protection.to_string()));
        }
        check_block(&self.build_block(&devices[id], &containment))
            .map_err(|reason| refuse(reason.into()))?;
        self.apply_decision(id, |policy, subject| {
            Some(policy.start_containment(subject, containment))
        });
        let wall_time = self.get_wall_time();
        self.policy.record_local_command(
            id,
            action,
            duration.map_or(Time::NEVER, |duration| wall_time + duration),
            wall_time,
        );
        Ok(id)
    }

    /// Releases a device, accepts its current behavior as normal, and starts its grace period.
    pub fn release(&mut self, device: &str) -> Result<DeviceId, CommandError> {
        // In a fleet, the device may be contained only at another gateway.
        let id = if self.config.fleet.url.is_some() {
            self.resolve_or_insert(device)?
        } else {
            self.tracker.devices.resolve(&self.config, device)?
        };
        for record_id in Vec::from_iter(self.tracker.devices.iter_records(id)) {
            self.release_record(record_id);
        }
        self.policy
            .record_local_command(id, Action::Quarantine, Time::ZERO, self.get_wall_time());
        Ok(id)
    }

    /// Releases every contained device, except those that are confined or await admission.
    pub fn release_all(&mut self) -> Vec<DeviceId> {
        let containments = self.policy.containments().iter();
        let is_released = |containment: &Containment| {
            !matches!(containment.origin, Origin::Config | Origin::Admission)
        };
        let ids = Vec::from_iter(
            containments
                .filter(|(_, containment)| is_released(containment))
                .map(|(id, _)| id),
        );
        for &id in &ids {
            self.release_record(id);
            self.policy.record_local_command(
                id,
                Action::Quarantine,
                Time::ZERO,
                self.get_wall_time(),
            );
        }
        ids
    }

    pub(super) fn release_record(&mut self, id: DeviceId) {
        self.accept_behavior(id);
        self.apply_decision(id, Policy::release);
    }

    pub(super) fn accept_behavior(&mut self, id: DeviceId) {
        self.shards
            .get_or_insert_state(id, self.clock.now())
            .checks
            .accept_behavior();
        self.tracker.monitor.accept_behavior(id);
    }

    /// Suspends new automatic containments for `duration`. Zero ends a pause.
    pub fn pause(&mut self, duration: Duration) {
        self.policy.pause_until(self.clock.now() + duration);
    }

    /// Returns the id that results and events show for a device.
    pub fn get_device_id(&self, id: DeviceId) -> Option<String> {
        let devices = &self.tracker.devices;
        devices.get(id).map(|device| devices.format_id(device))
    }
}
