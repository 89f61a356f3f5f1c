//! Passes devices to the policy, and turns its transitions into events and blocks.

use super::{Block, Engine, Event, EventKind, Target, borrow_window_context};
use crate::check::{CheckId, DeviceSettings, Outcome};
use crate::device::Attachment;
use crate::device::Device;
use crate::device::profile::EndpointProfile;
use crate::policy::RestrictionBuilder;
use crate::policy::{Policy, Protection, Subject, Transition, find_protection};
use crate::types::address::Identity;
use crate::types::containment::Origin;
use crate::types::containment::{Action, Containment};
use crate::types::device_id::DeviceId;

/// An event shares the text of its reason with this many previous events, where it is the same.
const SHARED_REASON_LOOKBACK: usize = 8;
const UNADMITTED_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3600);

impl Engine {
    /// Returns a number that changes whenever the blocks or the saved decisions do.
    pub fn get_revision(&self) -> u64 {
        self.policy.get_revision()
            + self.tracker.monitor.restricted_address_count
            + self.inventory.revision
    }

    /// Returns what the firewall should block.
    pub fn get_blocks(&self) -> Vec<Block> {
        let devices = &self.tracker.devices;
        let containments = self.policy.containments().iter();
        containments
            .filter_map(|(id, containment)| Some(self.build_block(devices.get(id)?, containment)))
            .collect()
    }

    pub(super) fn build_block(&self, device: &Device, containment: &Containment) -> Block {
        let restriction = (containment.action == Action::Restrict).then(|| {
            let empty_profile = EndpointProfile::default();
            let builder = RestrictionBuilder {
                devices: &self.tracker.devices,
                device,
                profile: self
                    .tracker
                    .monitor
                    .get_profile(device.id)
                    .unwrap_or(&empty_profile),
                containment,
                config: &self.config,
                now: self.clock.now(),
            };
            builder.build()
        });
        Block::new(&self.tracker.devices, device, containment, restriction)
    }

    /// Iterates over the targets of [`Self::get_blocks`].
    pub fn get_targets(&self) -> impl Iterator<Item = Target> {
        self.policy
            .containments()
            .iter()
            .map(|(id, _)| Target::from(&self.tracker.devices[id]))
    }

    /// Records which blocks the firewall has confirmed.
    pub fn set_enforced(&mut self, is_confirmed: impl Fn(DeviceId) -> bool) {
        self.policy.set_enforced(is_confirmed);
    }

    /// Calls `decide` with the policy's view of one device. Returns `None` if that has been removed.
    pub(super) fn with_subject<T>(
        &mut self,
        id: DeviceId,
        decide: impl FnOnce(&mut Policy, &mut Subject<'_>) -> T,
    ) -> Option<T> {
        let now = self.clock.now();
        let device = self.tracker.devices.get(id)?;
        let state = self.shards.get_or_insert_state(id, now);
        let mut subject = Subject {
            device,
            trust: &mut state.trust,
            profile: self.tracker.monitor.get_profile(id),
            is_silent: state.checks.heartbeat.is_silent,
            has_baseline: state.has_baseline,
            devices: &self.tracker.devices,
            config: &self.config,
            parameters: &self.parameters,
            now,
        };
        Some(decide(&mut self.policy, &mut subject))
    }

    /// Calls `decide`, and applies the transition that it returns.
    pub(super) fn apply_decision(
        &mut self,
        id: DeviceId,
        decide: impl FnOnce(&mut Policy, &mut Subject<'_>) -> Option<Transition>,
    ) {
        if let Some(Some(transition)) = self.with_subject(id, decide) {
            self.apply_transition(id, transition);
        }
    }

    pub(super) fn apply_transition(&mut self, id: DeviceId, transition: Transition) {
        let now = self.clock.now();
        let state = self.shards.get_or_insert_state(id, now);
        if transition.state.is_none() {
            state.resume_observation(now);
            self.tracker
                .monitor
                .record_unblocking(id, state.observed_since);
        }
        state.score_history.record_score(now, state.trust.score);
        let kind = transition
            .state
            .map_or(EventKind::Released, EventKind::from);
        let is_by_operator = self
            .policy
            .containments()
            .get(id)
            .is_some_and(|containment| {
                !containment.is_automatic() && containment.reason == transition.reason
            });
        let finding = if kind <= EventKind::Silent && !is_by_operator {
            state.trust.finding.as_deref()
        } else {
            None
        };
        // A whole site ends its learning period in one window, mostly with the same reason.
        let mut previous_events = self.events.iter().rev().take(SHARED_REASON_LOOKBACK);
        let reason = match previous_events.find(|previous| *previous.reason == transition.reason) {
            Some(previous) => previous.reason.clone(),
            None => transition.reason.into(),
        };
        let devices = &self.tracker.devices;
        let device = devices.format_id(&devices[id]);
        let event = Event {
            trust: state.trust.score,
            concern: finding.map(|finding| finding.kind),
            term_seconds: transition.duration.map(|duration| duration.as_secs()),
            routine: transition.is_routine,
            plot: finding.and_then(|finding| finding.plot.clone().map(Box::new)),
            ..Event::new(self.clock.wall(now), device, kind, reason)
        };
        self.emit_event(id, event);
        if kind == EventKind::Released {
            // Its group may confine it.
            self.tracker.devices.changed.push(id);
        }
    }

    /// Records an outcome that arrives between the ends of windows, and reviews the device.
    pub(super) fn record_outcome(&mut self, id: DeviceId, check: CheckId, outcome: Outcome) {
        let shared = borrow_window_context!(self);
        self.shards
            .get_or_insert_state(id, shared.context.now)
            .record_outcome(check, outcome, &shared);
        self.apply_decision(id, Policy::review);
    }

    /// Recomputes a device's score, and reviews it.
    pub(super) fn rescore_device(&mut self, id: DeviceId) {
        self.apply_decision(id, |policy, subject| {
            subject.trust.update_score(
                subject.parameters,
                policy.containments().is_penalized(id),
                subject.now,
            );
            policy.review(subject)
        });
    }

    pub(super) fn get_contained_ids(&self) -> Vec<DeviceId> {
        self.policy
            .containments()
            .iter()
            .map(|(id, _)| id)
            .collect()
    }

    pub(super) fn discard_observed_containments(&mut self) {
        for id in self.get_contained_ids() {
            self.apply_decision(id, Policy::discard_observed_containment);
        }
    }

    /// Updates the devices that are new, have moved, or have a new address or role.
    pub(super) fn apply_device_changes(&mut self) {
        self.update_changed_devices(false);
    }

    pub(super) fn update_changed_devices(&mut self, is_config_change: bool) {
        if !self.tracker.devices.changed.is_empty() {
            // A peer of a restricted device may have a new address.
            self.policy.invalidate_restrictions();
        }
        for id in std::mem::take(&mut self.tracker.devices.changed) {
            let Some(device) = self.tracker.devices.get(id) else {
                continue;
            };
            let settings = DeviceSettings::new(&self.config, &self.tracker.devices, device);
            self.shards
                .get_or_insert_state(id, self.clock.now())
                .settings = settings;
            if self.register_in_inventory(id) {
                self.apply_decision(id, Policy::require_admission);
            }
            self.transfer_address_containments(id);
            self.apply_remote_reports(id);
            self.apply_decision(id, |policy, subject| {
                policy.revalidate_containment(subject, is_config_change)
            });
        }
    }

    /// Moves the containment of an address that was unknown when an operator named it to the MAC
    /// that owns the address, since a block by address would not stop its ARP or its other addresses.
    fn transfer_address_containments(&mut self, id: DeviceId) {
        let devices = &self.tracker.devices;
        let device = &devices[id];
        if device.mac().is_none() && device.get_imsi().is_none() || device.role.is_router() {
            return;
        }
        let owned = device
            .addresses
            .iter()
            .filter(|entry| entry.owned && (entry.claimed || entry.is_established));
        let placeholder_id = owned
            .filter_map(|entry| devices.find(Identity::Address(entry.addr), Attachment::Unattached))
            // A subscriber does not inherit from the previous holder of its address.
            .filter(|&id| device.mac().is_some() || devices[id].packets == 0)
            .find(|&id| self.policy.containments().contains(id));
        let Some(placeholder_id) = placeholder_id else {
            return;
        };
        let is_protected = find_protection(devices, &self.config, device)
            .is_some_and(Protection::overrides_operator);
        if is_protected
            || self
                .policy
                .containments()
                .get(id)
                .is_some_and(|own| !own.is_automatic() && own.action == Action::Quarantine)
        {
            return;
        }
        if let Some(containment) = self.policy.take_containment(placeholder_id) {
            self.apply_decision(id, |policy, subject| {
                Some(policy.start_containment(subject, containment))
            });
        }
        self.tracker.devices.remove(placeholder_id);
        self.remove_state(placeholder_id);
    }

    /// Confines the devices whose profiles have become stable.
    pub(super) fn update_confinements(&mut self) {
        if self
            .config
            .groups
            .iter()
            .any(|group| group.confine.is_some())
        {
            let devices = &mut self.tracker.devices;
            devices.changed = devices.iter().map(|device| device.id).collect();
        }
    }

    /// Removes the devices that awaited admission and have left. One that returns is new again.
    pub(super) fn remove_unadmitted_devices(&mut self) {
        for id in self.get_contained_ids() {
            let is_unadmitted = self
                .policy
                .containments()
                .get(id)
                .is_some_and(|containment| containment.origin == Origin::Admission);
            if is_unadmitted
                && self.clock.now().since(self.tracker.devices[id].last_seen) > UNADMITTED_TIMEOUT
            {
                self.policy.take_containment(id);
                self.tracker.devices.remove(id);
                self.remove_state(id);
            }
        }
    }
}
