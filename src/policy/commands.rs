//! Operators' commands, from this gateway and from the fleet.

use std::time::Duration;

use super::{Policy, Protection, Subject, Transition, find_protection};
use crate::trust::State;
use crate::types::containment::{Action, Containment, Origin};
use crate::types::device_id::DeviceId;
use crate::types::record::persist_struct;
use crate::types::time::Time;

/// Fleet messages carry times as floating-point seconds, so closer times are the same command.
const TIME_TOLERANCE: Duration = Duration::from_millis(1);
/// The minimum distance between the times of two commands about one device.
const MIN_COMMAND_SPACING: Duration = Duration::from_millis(10);

/// An operator's command in Unix time, as the fleet shares it. The latest one applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OperatorCommand {
    pub time: Time,
    /// The end of the containment, or zero for a release.
    pub until: Time,
    /// Whether it was given at this gateway.
    pub local: bool,
    /// The action of a command that is not a release.
    pub action: Action,
}

persist_struct!(OperatorCommand => OperatorCommandRecord {
    time: Time,
    until: Time,
    local: bool,
    action: Action,
});

impl OperatorCommand {
    /// Whether it is a release.
    pub fn is_release(&self) -> bool {
        self.until == Time::ZERO
    }
}

impl Policy {
    /// Releases a device, removes its latest offense, and starts the grace period.
    pub fn release(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let id = subject.device.id;
        if self
            .containments
            .get(id)
            .is_some_and(Containment::is_automatic)
        {
            subject.trust.reputation.remove_last_offense();
        }
        subject.trust.grace_until = subject.now + subject.config.quarantine.release_grace;
        self.record_decision(id);
        let is_confined = self
            .containments
            .get(id)
            .is_some_and(|containment| containment.origin == Origin::Config);
        (!is_confined && self.get_state(id, subject.trust) <= State::Suspect)
            .then(|| self.end_containment(subject, "by an operator".into()))
    }

    /// Records a local command for the fleet. It is dated after the command that it replaces,
    /// even if the wall clock has stepped back.
    pub fn record_local_command(
        &mut self,
        id: DeviceId,
        action: Action,
        until: Time,
        wall_time: Time,
    ) {
        let latest = self.decisions.entry(id).or_default();
        let time = latest.map_or(wall_time, |previous| {
            wall_time.max(previous.time + MIN_COMMAND_SPACING)
        });
        *latest = Some(OperatorCommand {
            time,
            until,
            local: true,
            action,
        });
    }

    /// Records the latest command about a device, without applying it.
    pub fn set_command(&mut self, id: DeviceId, command: Option<OperatorCommand>) {
        self.decisions.insert(id, command);
        self.revision += 1;
    }

    /// Whether `command` is later than every known command about the device.
    pub fn is_latest_command(&self, id: Option<DeviceId>, command: &OperatorCommand) -> bool {
        let latest = id.and_then(|id| *self.decisions.get(&id)?);
        command.time > latest.map_or(Time::ZERO, |latest| latest.time) + TIME_TOLERANCE
    }

    /// Starts the containment that another gateway's operator has ordered. Every local protection
    /// overrides it.
    pub fn start_fleet_containment(
        &mut self,
        subject: &mut Subject<'_>,
        command: OperatorCommand,
        wall_time: Time,
    ) -> Result<Transition, Protection> {
        if let Some(protection) = find_protection(subject.devices, subject.config, subject.device) {
            return Err(protection);
        }
        let duration = (command.until != Time::NEVER)
            .then(|| command.until.since(wall_time.max(command.time)));
        let containment =
            Containment::from_command(command.action, Origin::Fleet, duration, subject.now);
        Ok(self.start_containment(subject, containment))
    }

    /// Whether a fleet command that has ended also ends the device's containment. A release does not
    /// cover an automatic containment that began after it. `to_wall_time` converts engine time.
    pub fn is_ended_by(
        &self,
        id: DeviceId,
        command: OperatorCommand,
        to_wall_time: impl Fn(Time) -> Time,
    ) -> bool {
        self.containments.get(id).is_some_and(|containment| {
            !containment.is_automatic()
                || command.is_release() && to_wall_time(containment.start) < command.time
        })
    }
}
