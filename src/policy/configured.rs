//! The containments that the config starts and ends: confined groups, admission, and `protect`.

use super::{Policy, Protection, Subject, Transition, find_protection};
use crate::config::Confinement;
use crate::device::{Attachment, InfrastructureRole};
use crate::types::containment::{Action, Containment, Origin};
use crate::types::device_id::DeviceId;
use crate::types::endpoint::ProfileStatus;

impl Subject<'_> {
    /// Whether its group confines it now. A profile must be stable first.
    fn is_confined(&self) -> bool {
        let group = self.devices.topology.find_group(self.config, self.device);
        match group.and_then(|(_, group)| group.confine) {
            Some(Confinement::Local) => self.device.attachment != Attachment::Unattached,
            Some(Confinement::Profile) => self
                .profile
                .is_some_and(|profile| profile.status == ProfileStatus::Stable),
            None => false,
        }
    }

    /// A server may be restricted, but no other protected device.
    fn find_restriction_exemption(&self) -> Option<Protection> {
        find_protection(self.devices, self.config, self.device).filter(|protection| {
            *protection != Protection::Infrastructure(InfrastructureRole::Server)
        })
    }
}

impl Policy {
    /// Starts or ends the containments that follow from a change to the device or to the config.
    /// `protect` ends one only if `is_config_change`: no packet may do that.
    pub fn revalidate_containment(
        &mut self,
        subject: &mut Subject<'_>,
        is_config_change: bool,
    ) -> Option<Transition> {
        let device = subject.device;
        let Some(containment) = self.containments.get(device.id) else {
            let has_confined_group = subject
                .config
                .groups
                .iter()
                .any(|group| group.confine.is_some());
            let is_due = has_confined_group
                && subject.is_confined()
                && subject.find_restriction_exemption().is_none();
            return is_due.then(|| self.start_restriction(subject, Origin::Config));
        };
        self.revision += 1;
        let has_lost_tunnel = device.mac().is_none()
            && device.get_imsi().is_none()
            && device.attachment == Attachment::Unattached
            && device.packets > 0;
        let reason = match (containment.origin, subject.find_restriction_exemption()) {
            (_, Some(protection @ Protection::Configured)) if is_config_change => {
                protection.to_string()
            }
            (
                Origin::Fleet | Origin::Config | Origin::Admission,
                Some(protection @ Protection::Infrastructure(_)),
            ) => protection.to_string(),
            (Origin::Config, _) if is_config_change && !subject.is_confined() => {
                "its group is no longer confined".into()
            }
            (Origin::Admission, _) if !subject.config.admission => "admission is off".into(),
            (Origin::Automatic(_), _) if has_lost_tunnel => {
                "its tunnel has passed to another subscriber".into()
            }
            _ => return None,
        };
        Some(self.end_containment(subject, reason))
    }

    /// Restricts a new device until an operator approves it, if `admission` is on.
    pub fn require_admission(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let is_due = subject.config.admission
            && !self.containments.contains(subject.device.id)
            && subject.find_restriction_exemption().is_none();
        is_due.then(|| self.start_restriction(subject, Origin::Admission))
    }

    /// Ends the restriction of a device that awaits admission, and returns to service one whose
    /// automatic restriction the approval makes pointless.
    pub fn approve(&mut self, subject: &mut Subject<'_>) -> Option<Transition> {
        let id = subject.device.id;
        match self.containments.get(id) {
            Some(containment) if containment.action == Action::Quarantine => None,
            Some(containment)
                if matches!(
                    containment.origin,
                    Origin::Operator | Origin::Fleet | Origin::Config
                ) =>
            {
                self.containments.clear_causes(id);
                self.revision += 1;
                None
            }
            Some(containment) => {
                if containment.is_automatic() {
                    subject.trust.reputation.remove_last_offense();
                }
                Some(self.end_containment(subject, "approved by an operator".into()))
            }
            None => (subject.trust.state == crate::trust::State::Suspect)
                .then(|| self.end_containment(subject, "approved by an operator".into())),
        }
    }

    /// Removes the containment of a record that is about to be removed, and returns it.
    pub fn take_containment(&mut self, id: DeviceId) -> Option<Containment> {
        self.revision += 1;
        self.containments.remove(id)
    }

    fn start_restriction(&mut self, subject: &mut Subject<'_>, origin: Origin) -> Transition {
        self.start_containment(
            subject,
            Containment::from_command(Action::Restrict, origin, None, subject.now),
        )
    }
}
