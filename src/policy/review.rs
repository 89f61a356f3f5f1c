//! The automatic state machine: it matches the response to the evidence.

use std::time::Duration;

use enumset::{EnumSet, enum_set};

use super::{Policy, Protection, Subject, Transition, find_protection};
use crate::check::Severity;
use crate::device::InfrastructureRole;
use crate::device::profile::Peer;
use crate::trust::{Reputation, State};
use crate::types::containment::{Action, Containment, Origin};
use crate::types::endpoint::{EndpointDirection, ProfileStatus};
use crate::types::finding_kind::FindingKind;
use crate::types::time::format_duration;

/// The harm that a restriction does not stop, since it travels to the device's known endpoints.
const UNRESTRICTABLE: EnumSet<FindingKind> = enum_set!(
    FindingKind::Noise
        | FindingKind::FalseData
        | FindingKind::ReportFlood
        | FindingKind::ForgedSource
);
/// How long such harm may continue under a restriction before a server or hub is quarantined.
const ESCALATION_DELAY: Duration = Duration::from_secs(60);
/// A stable device that is the client of this many local devices is a hub.
const MIN_HUB_PEERS: usize = 6;

impl Subject<'_> {
    /// The severity is high where `trust.require-harm` is off and there is no harm.
    fn get_severity(&self) -> Severity {
        match &self.trust.finding {
            Some(finding) if self.trust.is_harmful(self.now) => finding.severity,
            _ => Severity::High,
        }
    }

    fn is_hub(&self) -> bool {
        self.profile.is_some_and(|profile| {
            let mut peers =
                Vec::from_iter(profile.iter_accepted().filter_map(
                    |endpoint| match endpoint.peer {
                        Peer::Device(mac)
                            if endpoint.direction == EndpointDirection::Out
                                && endpoint.bytes_received > 0 =>
                        {
                            Some(mac)
                        }
                        _ => None,
                    },
                ));
            peers.sort_unstable();
            peers.dedup();
            profile.status == ProfileStatus::Stable && peers.len() >= MIN_HUB_PEERS
        })
    }
}

impl Policy {
    /// Moves a device to the state that its trust calls for, where that is allowed.
    pub fn review(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let harm_until = subject.trust.harm_until;
        let transition = if self.containments.contains(subject.device.id) {
            self.review_containment(subject)
        } else {
            self.review_state(subject)
        };
        if subject.now < harm_until {
            self.set_timer(subject.device.id, harm_until);
        }
        if transition.as_ref().is_some_and(|transition| {
            transition
                .state
                .is_some_and(|state| state <= State::Suspect)
        }) {
            subject.trust.mark_finding_reported();
        }
        transition
    }

    fn review_containment(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let containment = self.containments.get(subject.device.id)?;
        let now = subject.now;
        if now < containment.end || containment.is_automatic() && subject.trust.is_harmful(now) {
            return if containment.action == Action::Restrict {
                self.review_restriction(subject)
            } else {
                None
            };
        }
        let elapsed = format_duration(now.since(containment.start));
        let reason = if containment.is_automatic() {
            format!("ended after {elapsed} with no recent harm; on probation")
        } else {
            format!("the operator's {elapsed} is over")
        };
        let suspended = containment.suspended.filter(|(_, end)| now < *end);
        let transition = self.end_containment(subject, reason);
        let Some((origin, end)) = suspended else {
            return Some(transition);
        };
        let restriction = Containment {
            end,
            ..Containment::from_command(Action::Restrict, origin, None, now)
        };
        Some(self.start_containment(subject, restriction))
    }

    /// Extends a restriction to new harm, or escalates it.
    fn review_restriction(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let id = subject.device.id;
        let finding = subject.trust.finding.as_deref()?;
        if subject.trust.is_harmful(subject.now) {
            if let Some(cause) = finding.cause {
                self.revision += u64::from(self.containments.add_cause(id, cause));
            }
            let restriction = self.containments.get(id)?;
            let is_unrestrictable = UNRESTRICTABLE.contains(finding.kind);
            let is_overdue = is_unrestrictable
                && subject.now.since(restriction.start) >= ESCALATION_DELAY
                && subject.trust.harm_until
                    > restriction.start + ESCALATION_DELAY + subject.parameters.harm_timeout;
            let suspended =
                (!restriction.is_automatic()).then_some((restriction.origin, restriction.end));
            // A restriction makes attempts fail, so only the sweep that a worm starts with escalates.
            let is_worm = finding.kind == FindingKind::Scan
                && restriction.get_finding_kind() == Some(FindingKind::Discovery);
            if (is_unrestrictable || is_worm || !restriction.is_enforced)
                && matches!(
                    self.choose_action(subject, is_overdue),
                    Ok((Action::Quarantine, _))
                )
            {
                let reason = subject.trust.describe_cause();
                let containment = Containment {
                    suspended,
                    ..self.build_automatic_containment(subject, Action::Quarantine, reason)
                };
                return Some(self.start_containment(subject, containment));
            }
        }
        let is_new_kind = subject.trust.has_unreported_finding(subject.now);
        is_new_kind
            .then(|| Transition::new(Some(State::Restricted), subject.trust.describe_cause()))
    }

    fn review_state(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let state = subject
            .trust
            .get_due_state(subject.is_silent, subject.parameters);
        let reason = match state {
            State::Quarantined => return self.respond_to_harm(subject),
            State::Suspect if subject.trust.has_unreported_finding(subject.now) => {
                subject.trust.describe_cause()
            }
            _ if state == subject.trust.state => return None,
            State::Suspect | State::Silent => subject.trust.describe_cause(),
            _ => format!(
                "trust {:.2} with uncertainty {:.2} (suspect under {:.2})",
                subject.trust.score,
                subject.trust.opinion.uncertainty,
                subject.parameters.suspect_below
            ),
        };
        Some(enter_state(subject, state, reason))
    }

    fn respond_to_harm(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let cause = subject.trust.describe_cause();
        let exemption = match self.choose_action(subject, false) {
            Ok((action, remark)) => {
                let reason = remark.map_or(cause.clone(), |remark| {
                    format!("{cause}; not quarantined, because {remark}")
                });
                let containment = self.build_automatic_containment(subject, action, reason);
                return Some(self.start_containment(subject, containment));
            }
            Err(exemption) => exemption,
        };
        // A device that is already suspect gets one more event when it becomes harmful.
        let was_reported = std::mem::replace(&mut subject.trust.is_action_suppressed, true);
        if was_reported
            && subject.trust.state == State::Suspect
            && !subject.trust.has_unreported_finding(subject.now)
        {
            return None;
        }
        let action = if subject.get_severity() == Severity::High {
            "quarantined"
        } else {
            "restricted"
        };
        Some(enter_state(
            subject,
            State::Suspect,
            format!("{cause}; not {action}, because {exemption}"),
        ))
    }

    /// Returns the action for the device's current harm, with the reason if that is weaker than the
    /// harm deserves; or else why there is none. `is_overdue` overrides the leniency for servers and hubs.
    fn choose_action(
        &mut self,
        subject: &Subject<'_>,
        is_overdue: bool,
    ) -> Result<(Action, Option<String>), String> {
        let protection = find_protection(subject.devices, subject.config, subject.device);
        let is_server = protection == Some(Protection::Infrastructure(InfrastructureRole::Server));
        if let Some(protection) = protection
            && !is_server
        {
            return Err(protection.to_string());
        }
        if subject.now < self.paused_until {
            return Err("automatic blocks are paused".into());
        }
        if subject.get_severity() < Severity::High {
            return Ok((Action::Restrict, None));
        }
        let remark = match protection {
            Some(protection) if !is_overdue => Some(protection.to_string()),
            _ if !is_overdue && subject.is_hub() => {
                Some("other devices depend on it as a hub".into())
            }
            _ => self.limit.check(&self.containments, subject).err(),
        };
        Ok((
            if remark.is_some() {
                Action::Restrict
            } else {
                Action::Quarantine
            },
            remark,
        ))
    }

    fn build_automatic_containment(
        &self,
        subject: &mut Subject<'_>,
        action: Action,
        reason: String,
    ) -> Containment {
        let now = subject.now;
        // An escalation is part of the same offense.
        if self
            .containments
            .get(subject.device.id)
            .is_some_and(Containment::is_automatic)
        {
            subject.trust.reputation.remove_last_offense();
        }
        let remote_record = subject.trust.get_remote_record();
        let duration =
            subject
                .trust
                .reputation
                .record_offense(&subject.config.quarantine, remote_record, now);
        let finding = subject.trust.finding.as_deref();
        Containment {
            action,
            origin: Origin::Automatic(finding.map_or(FindingKind::Outlier, |finding| finding.kind)),
            start: now,
            end: now + duration,
            reason,
            causes: Vec::from_iter(finding.and_then(|finding| finding.cause)),
            suspended: None,
            is_established: subject.devices.is_senior(subject.device, now),
            is_enforced: false,
        }
    }

    /// Ends the containment of an address that now belongs to another subscriber.
    pub fn release_reassigned_address(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        self.containments.get(subject.device.id)?;
        let transition = self.end_containment(
            subject,
            "its address has passed to another subscriber".into(),
        );
        subject.trust.reputation.remove_last_offense();
        Some(transition)
    }

    /// Ends an automatic containment that began in observe mode, so that it never becomes a block.
    pub fn discard_observed_containment(
        &mut self,
        subject: &mut Subject<'_>,
    ) -> Option<Transition> {
        if !self.containments.get(subject.device.id)?.is_automatic() {
            return None;
        }
        let transition =
            self.end_containment(subject, "it was decided while only observing".into());
        subject.trust.reputation = Reputation::new(subject.now);
        Some(transition)
    }
}

fn enter_state(subject: &mut Subject<'_>, state: State, reason: String) -> Transition {
    let trust = &mut *subject.trust;
    let is_routine = trust.state == State::Learning && state == State::Trusted;
    trust.state = state;
    if state != State::Suspect {
        trust.is_action_suppressed = false;
        trust.reported_kinds.clear();
    }
    Transition {
        is_routine,
        ..Transition::new(Some(state), reason)
    }
}
