//! Maps findings to actions. It is the only owner of containments, their limits and their timers.

mod block;
mod commands;
mod configured;
mod exemptions;
mod limit;
mod protection;
mod restriction;
mod restriction_rules;
mod review;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::block::{Block, Target};
pub use self::commands::OperatorCommand;
pub use self::exemptions::OutcomeFilter;
pub use self::limit::QuarantineLimit;
pub use self::protection::{Protection, find_protection};
pub use self::restriction::{DefaultAction, Restriction, Rule};
pub use self::restriction_rules::RestrictionBuilder;
use crate::config::Config;
use crate::device::profile::EndpointProfile;
use crate::device::{Device, DeviceTable};
use crate::trust::{State, TrustParameters, TrustState};
use crate::types::containment::{Action, Containment, ContainmentTable};
use crate::types::device_id::DeviceId;
use crate::types::time::Time;

/// The decisions about all devices.
#[derive(Default)]
pub struct Policy {
    containments: ContainmentTable,
    /// Devices that were ever contained or released, with the latest operator command for each.
    decisions: BTreeMap<DeviceId, Option<OperatorCommand>>,
    timers: BTreeSet<(Time, DeviceId)>,
    paused_until: Time,
    revision: u64,
    limit: QuarantineLimit,
}

/// The device that a decision is about, and the inputs of that decision.
pub struct Subject<'a> {
    pub device: &'a Device,
    pub trust: &'a mut TrustState,
    pub profile: Option<&'a EndpointProfile>,
    /// Whether it has missed its heartbeat.
    pub is_silent: bool,
    /// Whether its learning period is over.
    pub has_baseline: bool,
    pub devices: &'a DeviceTable,
    pub config: &'a Config,
    pub parameters: &'a TrustParameters,
    pub now: Time,
}

/// A change of state, which the engine reports as an event.
#[derive(Debug, PartialEq)]
pub struct Transition {
    /// The state that was entered, or `None` for a release.
    pub state: Option<State>,
    pub reason: String,
    /// The length of a containment that has an end.
    pub duration: Option<Duration>,
    /// Whether it only marks the end of learning.
    pub is_routine: bool,
}

impl Transition {
    fn new(state: Option<State>, reason: String) -> Self {
        Self {
            state,
            reason,
            duration: None,
            is_routine: false,
        }
    }
}

impl Policy {
    /// The containments in force.
    pub fn containments(&self) -> &ContainmentTable {
        &self.containments
    }

    /// The limit on automatic quarantines.
    pub fn limit(&self) -> &QuarantineLimit {
        &self.limit
    }

    /// Returns a number that changes whenever a block or a saved decision does.
    pub fn get_revision(&self) -> u64 {
        self.revision
    }

    /// Records that the rules of a restriction may have changed.
    pub fn invalidate_restrictions(&mut self) {
        self.revision += u64::from(
            self.containments
                .iter()
                .any(|(_, containment)| containment.action == Action::Restrict),
        );
    }

    /// Records which containments the firewall has confirmed.
    pub fn set_enforced(&mut self, is_confirmed: impl Fn(DeviceId) -> bool) {
        self.containments.set_enforced(is_confirmed);
    }

    /// Returns the state that users see: a containment overrides the trust state.
    pub fn get_state(&self, id: DeviceId, trust: &TrustState) -> State {
        self.containments
            .get(id)
            .map_or(trust.state, |containment| containment.action.into())
    }

    /// Returns the end of the current or latest pause.
    pub fn get_pause_end(&self) -> Time {
        self.paused_until
    }

    /// Suspends new automatic containments until `end`.
    pub fn pause_until(&mut self, end: Time) {
        self.paused_until = end;
        self.revision += 1;
    }

    /// Returns the time of the earliest timer.
    pub fn get_next_deadline(&self) -> Time {
        self.timers.first().map_or(Time::NEVER, |(time, _)| *time)
    }

    /// Returns a device whose timer has expired, and which must be reviewed.
    pub fn poll_timer(&mut self, now: Time) -> Option<DeviceId> {
        if self.get_next_deadline() > now {
            return None;
        }
        self.timers.pop_first().map(|(_, id)| id)
    }

    /// Iterates over the devices that have a decision on record.
    pub fn iter_decisions(&self) -> impl Iterator<Item = (DeviceId, Option<OperatorCommand>)> {
        self.decisions.iter().map(|(id, command)| (*id, *command))
    }

    /// Drops the decisions about devices that are no longer in `devices`.
    pub fn remove_stale_decisions(&mut self, devices: &DeviceTable) {
        self.decisions.retain(|&id, _| devices.get(id).is_some());
    }

    /// Starts or replaces a containment.
    pub fn start_containment(
        &mut self,
        subject: &mut Subject<'_>,
        containment: Containment,
    ) -> Transition {
        let id = subject.device.id;
        let transition = Transition {
            duration: (containment.end != Time::NEVER)
                .then(|| containment.end.since(containment.start)),
            ..Transition::new(Some(containment.action.into()), containment.reason.clone())
        };
        let is_enforced = self
            .containments
            .get_enforced(id)
            .is_some_and(|previous| previous.action == containment.action);
        self.record_decision(id);
        self.set_timer(id, containment.end);
        self.containments.insert(
            id,
            Containment {
                is_enforced,
                ..containment
            },
        );
        subject.trust.update_score(
            subject.parameters,
            self.containments.is_penalized(id),
            subject.now,
        );
        transition
    }

    /// Ends a containment. The probation that follows is as long as the containment was.
    fn end_containment(&mut self, subject: &mut Subject<'_>, reason: String) -> Transition {
        let now = subject.now;
        self.record_decision(subject.device.id);
        let containment = self.containments.remove(subject.device.id);
        let elapsed =
            containment.map_or(Duration::ZERO, |containment| now.since(containment.start));
        subject.trust.reset_score(subject.parameters, now);
        subject.trust.reputation.suspend_until(now + elapsed);
        subject.trust.state = if subject.has_baseline {
            State::Trusted
        } else {
            State::Learning
        };
        Transition::new(None, reason)
    }

    fn record_decision(&mut self, id: DeviceId) {
        self.revision += 1;
        self.decisions.entry(id).or_default();
    }

    /// Timers fire at whole seconds.
    fn set_timer(&mut self, id: DeviceId, time: Time) {
        if time != Time::NEVER {
            self.timers
                .insert((Time::from_secs(time.micros().div_ceil(1_000_000)), id));
        }
    }
}
