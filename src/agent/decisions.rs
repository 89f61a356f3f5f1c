//! Operators' decisions. Each is confirmed only when it is on disk and in the firewall.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Agent, is_confirmed};
use crate::api::{Confirmation, Decision, Reply};
use crate::enforce::EnforcementGap;
use crate::engine::{Block, CommandError};
use crate::types::device_id::DeviceId;
use crate::types::duration::format_duration;

type DeviceResult = Result<DeviceId, CommandError>;

/// A reply that waits for the disk and the firewall.
pub struct PendingReply {
    sender: oneshot::Sender<Reply>,
    confirmation: Confirmation,
    errors: Vec<CommandError>,
    /// The devices that the decision contains. It is empty for a release or an approval.
    contained: BTreeSet<DeviceId>,
    /// Whether it is a release or an approval.
    may_unblock: bool,
    /// Set when the decision has been passed to the firewall and the state writer.
    awaited: Option<Revisions>,
}

#[derive(Clone, Copy)]
struct Revisions {
    firewall: u64,
    disk: u64,
}

impl Agent {
    pub(super) fn apply_decision(
        &mut self,
        decision: Decision,
        actor: &str,
        sender: oneshot::Sender<Reply>,
    ) {
        let is_containment = matches!(decision, Decision::Quarantine(..) | Decision::Restrict(..));
        let message = describe_decision(&decision);
        let mut pending = PendingReply {
            sender,
            confirmation: Confirmation {
                message,
                ..Confirmation::default()
            },
            errors: Vec::new(),
            contained: BTreeSet::new(),
            may_unblock: matches!(
                decision,
                Decision::Release(_) | Decision::ReleaseAll | Decision::Approve(_)
            ),
            awaited: None,
        };
        self.engine.flush_queues();
        self.collect_events(None);
        let is_about_agent = matches!(decision, Decision::Pause(_) | Decision::Record(_));
        let results = self.execute_decision(decision);
        let ids = results
            .iter()
            .flatten()
            .copied()
            .map(Some)
            .chain(is_about_agent.then_some(None));
        self.record_action(ids, &pending.confirmation.message, actor);
        for result in results {
            match result {
                Ok(id) => {
                    pending
                        .confirmation
                        .devices
                        .extend(self.engine.get_device_id(id));
                    if is_containment {
                        pending.contained.insert(id);
                    }
                }
                Err(error) => pending.errors.push(error),
            }
        }
        self.pending_replies.push(pending);
    }

    /// Marks the decision's events with `actor`, and adds one for each of `ids` that has none.
    fn record_action(
        &mut self,
        ids: impl Iterator<Item = Option<DeviceId>>,
        message: &str,
        actor: &str,
    ) {
        let covered_devices = self.collect_events(Some(actor));
        for id in ids {
            let mut event = self.engine.build_action_event(id, message.into());
            if !covered_devices.contains(&event.device) {
                event.details_mut().actor = Some(actor.into());
                self.new_events.push(event);
            }
        }
    }

    /// Sends the replies whose decisions the disk and the firewall have processed.
    pub(super) fn send_ready_replies(&mut self) {
        let requested = Revisions {
            firewall: self.enforcer.get_revision(),
            disk: self.state_writer.asked + u64::from(self.state_writer.behind),
        };
        for mut pending in std::mem::take(&mut self.pending_replies) {
            let awaited = *pending.awaited.get_or_insert(requested);
            if self.get_firewall_revision() >= awaited.firewall
                && self.state_writer.tried >= awaited.disk
            {
                let reply = match self.check_result(&pending) {
                    Ok(warnings) => Reply::Done(Confirmation {
                        warnings,
                        ..pending.confirmation
                    }),
                    Err(message) => Reply::Error(message),
                };
                let _ = pending.sender.send(reply);
            } else {
                self.pending_replies.push(pending);
            }
        }
    }

    fn execute_decision(&mut self, decision: Decision) -> Vec<DeviceResult> {
        let engine = &mut self.engine;
        let desired = self.enforcer.get_desired_state();
        let check_block = |block: &Block| desired.select_target_backend(block).map(drop);
        match decision {
            Decision::Quarantine(devices, duration) => devices
                .iter()
                .map(|device| engine.quarantine(device, duration, check_block))
                .collect(),
            Decision::Restrict(devices, duration) => devices
                .iter()
                .map(|device| engine.restrict(device, duration, check_block))
                .collect(),
            Decision::Approve(devices) => devices
                .iter()
                .map(|device| engine.approve(device))
                .collect(),
            Decision::Release(devices) => devices
                .iter()
                .map(|device| engine.release(device))
                .collect(),
            Decision::ReleaseAll => engine.release_all().into_iter().map(Ok).collect(),
            Decision::Label(device, kind, text) => vec![engine.set_label(&device, kind, &text)],
            Decision::Record(_) => Vec::new(),
            Decision::Pause(duration) => {
                engine.pause(duration);
                Vec::new()
            }
        }
    }

    /// Returns the warnings for a decision that took effect, or else the error message.
    fn check_result(&self, pending: &PendingReply) -> Result<Vec<String>, String> {
        let mut warnings = self.get_decision_warnings();
        warnings.extend(self.check_blocks(&pending.contained)?);
        let Confirmation {
            message, devices, ..
        } = &pending.confirmation;
        if let Some(first_error) = pending.errors.first() {
            let error_count = pending.errors.len();
            return Err(match error_count + devices.len() {
                1 => first_error.to_string(),
                _ => format!(
                    "{first_error} ({error_count} refused, {} {message})",
                    devices.len()
                ),
            });
        }
        let is_release = pending.may_unblock && !devices.is_empty();
        match self.get_firewall_errors().next() {
            Some(error) if is_release => Err(format!(
                "{message}, but the block may still be in force; the agent keeps trying: {error}"
            )),
            _ => Ok(warnings),
        }
    }

    /// Fails if the firewall has no rule for one of `ids`. Returns a warning if a rule is in
    /// force but does not match all of its device's packets.
    fn check_blocks(&self, ids: &BTreeSet<DeviceId>) -> Result<Option<String>, String> {
        let desired = self.enforcer.get_desired_state();
        let unconfirmed = desired.blocks.iter().filter(|block| {
            ids.contains(&block.id) && !is_confirmed(&self.backend_statuses, block)
        });
        let mut warning = None;
        for block in unconfirmed {
            let reason = match (self.get_firewall_errors().next(), desired.find_gap(block)) {
                (Some(error), _) => error.clone(),
                (None, Some(gap @ EnforcementGap::UnknownMac)) => {
                    warning = Some(format!("{} is not fully blocked: {gap}", block.device));
                    continue;
                }
                (None, Some(gap)) => gap.to_string(),
                (None, None) => desired
                    .select_backend(block)
                    .err()
                    .unwrap_or("the firewall has not confirmed the block")
                    .into(),
            };
            return Err(format!(
                "the decision is recorded, but {} is NOT blocked yet; the agent keeps trying: {reason}",
                block.device
            ));
        }
        Ok(warning)
    }
}

fn describe_decision(decision: &Decision) -> String {
    match decision {
        Decision::Quarantine(_, duration) => format!("blocked {}", describe_end(*duration)),
        Decision::Restrict(_, duration) => format!("restricted {}", describe_end(*duration)),
        Decision::Approve(_) => "approved".into(),
        Decision::Release(_) | Decision::ReleaseAll => "released".into(),
        Decision::Label(_, kind, text) if text.trim().is_empty() => format!("{kind} removed"),
        Decision::Label(_, kind, text) => format!("{kind} set to {}", text.trim()),
        Decision::Record(text) => (*text).into(),
        Decision::Pause(Duration::ZERO) => "automatic quarantines are on".into(),
        Decision::Pause(duration) => {
            format!(
                "no new automatic quarantines for {}",
                format_duration(*duration)
            )
        }
    }
}

fn describe_end(duration: Option<Duration>) -> String {
    match duration {
        Some(duration) => format!("for {}", format_duration(duration)),
        None => "until released".into(),
    }
}
