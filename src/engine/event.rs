//! The events that the engine emits.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{DeviceRef, Engine};
use crate::check::PlotData;
use crate::trust::State;
use crate::types::device_id::DeviceId;
use crate::types::event_severity::EventSeverity;
use crate::types::finding_kind::FindingKind;
use crate::types::time::Time;

/// The state that a device entered, or another change.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum EventKind {
    /// It entered [`State::Quarantined`].
    Quarantined,
    /// It entered [`State::Restricted`].
    Restricted,
    /// It entered [`State::Suspect`], or has a new kind of finding there.
    Suspect,
    /// It entered [`State::Silent`].
    Silent,
    /// It entered [`State::Learning`].
    Learning,
    /// It entered [`State::Trusted`].
    Trusted,
    /// Its containment ended.
    Released,
    /// It was first seen.
    NewDevice,
    /// Its fingerprint changed abruptly.
    FingerprintChanged,
    /// An operator did something that caused no other event.
    OperatorAction,
}

impl EventKind {
    /// Whether it starts a containment.
    pub fn is_containment(self) -> bool {
        matches!(self, Self::Quarantined | Self::Restricted)
    }

    /// Returns the severity of its events.
    pub fn get_severity(self) -> EventSeverity {
        match self {
            Self::Quarantined | Self::Restricted => EventSeverity::Critical,
            Self::Suspect | Self::Silent | Self::FingerprintChanged => EventSeverity::Warning,
            Self::NewDevice | Self::Released => EventSeverity::Notice,
            Self::Learning | Self::Trusted | Self::OperatorAction => EventSeverity::Info,
        }
    }
}

impl From<State> for EventKind {
    fn from(state: State) -> Self {
        match state {
            State::Quarantined => Self::Quarantined,
            State::Restricted => Self::Restricted,
            State::Suspect => Self::Suspect,
            State::Silent => Self::Silent,
            State::Learning => Self::Learning,
            State::Trusted => Self::Trusted,
        }
    }
}

/// A change that concerns one device. The field names are the documented JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Unix seconds.
    pub time: f64,
    /// The device's id. It is empty if the event concerns no single device.
    pub device: String,
    /// The kind of change.
    pub event: EventKind,
    /// The cause. It starts with the finding kind, if there is one.
    pub reason: Arc<str>,
    /// The trust score after the change.
    pub trust: f32,
    /// The kind of the finding that caused the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub concern: Option<FindingKind>,
    /// The length of a containment that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub term_seconds: Option<u64>,
    /// Follows from `event`.
    #[serde(default)]
    pub severity: EventSeverity,
    /// Whether the firewall has confirmed the containment that this event starts.
    #[serde(default)]
    pub enforced: bool,
    /// Absent from routine events, of which a large site has thousands at once.
    #[serde(flatten)]
    pub details: Option<Box<EventDetails>>,
    /// True for the end of learning, which is neither logged nor delivered.
    #[serde(skip)]
    pub routine: bool,
    /// The series behind the finding.
    #[serde(skip)]
    pub plot: Option<Box<PlotData>>,
}

/// The context of an event. The engine describes the device, and the agent adds the rest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EventDetails {
    /// The device's name.
    pub name: Option<String>,
    /// The device's address, IPv4 if it has one.
    pub address: Option<String>,
    /// The device's type.
    #[serde(rename = "type")]
    pub device_type: Option<Arc<str>>,
    /// The name of the gateway.
    pub gateway: Option<Arc<str>>,
    /// The number in the event log. Numbers increase, and survive a restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,
    /// The user whose command caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
    /// The name of the capture in the evidence directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<String>,
    /// The number of similar events that this one represents in a delivery.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u32>,
    /// The user who acknowledged it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acknowledged_by: Option<String>,
    /// Operators' notes, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<EventNote>,
}

/// An operator's note on an event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventNote {
    /// Unix seconds.
    pub time: f64,
    /// Its author.
    pub actor: String,
    /// Its text.
    pub text: String,
}

static NO_DETAILS: EventDetails = EventDetails {
    name: None,
    address: None,
    device_type: None,
    gateway: None,
    id: None,
    actor: None,
    evidence: None,
    repeats: None,
    acknowledged_by: None,
    notes: Vec::new(),
};

impl Event {
    /// Creates an event without a finding.
    pub fn new(
        wall_time: Time,
        device: String,
        kind: EventKind,
        reason: impl Into<Arc<str>>,
    ) -> Self {
        Self {
            time: wall_time.secs_f64(),
            device,
            event: kind,
            reason: reason.into(),
            trust: 0.0,
            concern: None,
            term_seconds: None,
            severity: kind.get_severity(),
            enforced: false,
            details: None,
            routine: false,
            plot: None,
        }
    }

    /// Returns the details, which may all be empty.
    pub fn details(&self) -> &EventDetails {
        self.details.as_deref().unwrap_or(&NO_DETAILS)
    }

    /// Returns the details for modification.
    pub fn details_mut(&mut self) -> &mut EventDetails {
        self.details.get_or_insert_default()
    }

    /// Returns its number in the event log, or zero if it is not stored.
    pub fn get_id(&self) -> u64 {
        self.details().id.unwrap_or(0)
    }
}

impl DeviceRef<'_> {
    /// Creates an event about this device, at the current time.
    pub(super) fn build_event(&self, kind: EventKind, reason: String) -> Event {
        Event {
            trust: self.state.trust.score,
            details: Some(self.build_event_details()),
            ..Event::new(self.engine.get_wall_time(), self.format_id(), kind, reason)
        }
    }

    pub(super) fn build_event_details(&self) -> Box<EventDetails> {
        let addresses = self.device.addresses.iter();
        let address = addresses.min_by_key(|entry| (!entry.owned, !entry.addr.is_v4()));
        Box::new(EventDetails {
            name: self.device.get_display_name(&self.engine.config),
            address: address.map(|entry| entry.addr.to_string()),
            device_type: self.get_type_name().cloned(),
            ..EventDetails::default()
        })
    }
}

impl Engine {
    /// Queues an `event` about the device `id`, with the device's description.
    pub(super) fn emit_event(&mut self, id: DeviceId, mut event: Event) {
        if !event.routine {
            event.details = self
                .get_device(id)
                .map(|device| device.build_event_details());
        }
        self.events.push(event);
    }

    /// Creates the record of an operator's action on the device `id`, or on the whole agent.
    pub fn build_action_event(&self, id: Option<DeviceId>, reason: String) -> Event {
        match id.and_then(|id| self.get_device(id)) {
            Some(device) => device.build_event(EventKind::OperatorAction, reason),
            None => Event::new(
                self.get_wall_time(),
                String::new(),
                EventKind::OperatorAction,
                reason,
            ),
        }
    }
}
