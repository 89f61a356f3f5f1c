//! Containments in force. The policy owns the only table; other layers read it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::device_id::DeviceId;
use super::endpoint::Cause;
use super::finding_kind::FindingKind;
use super::time::Time;
use crate::types::record::{Persist, RecordOf, persist_enum, persist_struct};

const MAX_CAUSES: usize = 64;

/// What the firewall does with a contained device's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// Drops all of them.
    Quarantine,
    /// Drops those outside its endpoint profile.
    Restrict,
}

/// Who decided on a containment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The policy, because of a finding of this kind.
    Automatic(FindingKind),
    /// An operator at this gateway.
    Operator,
    /// An operator at another gateway.
    Fleet,
    /// A group of the config is confined.
    Config,
    /// The device is new, and awaits `approve`.
    Admission,
}

/// One device's containment.
#[derive(Clone, Debug)]
pub struct Containment {
    pub action: Action,
    pub origin: Origin,
    pub start: Time,
    /// The earliest end, or [`Time::NEVER`] if only a release ends it.
    pub end: Time,
    pub reason: String,
    /// The traffic that a restriction must stop or limit.
    pub causes: Vec<Cause>,
    /// The origin and the end of the restriction that this quarantine has replaced for a while.
    pub suspended: Option<(Origin, Time)>,
    /// Whether it counts against the limit for established devices, or that for new ones.
    pub is_established: bool,
    /// Whether the firewall has confirmed it.
    pub is_enforced: bool,
}

impl Containment {
    /// Builds the containment for an operator's command. Without a `duration` it has no end.
    pub fn from_command(
        action: Action,
        origin: Origin,
        duration: Option<Duration>,
        now: Time,
    ) -> Self {
        let reason = match origin {
            Origin::Fleet => "by an operator, through the fleet",
            Origin::Config => "its group is confined by the config",
            Origin::Admission => "it is new, and awaits `edgetrust approve`",
            Origin::Operator | Origin::Automatic(_) => "by an operator",
        };
        Self {
            action,
            origin,
            start: now,
            end: duration.map_or(Time::NEVER, |duration| now + duration),
            reason: reason.into(),
            causes: Vec::new(),
            suspended: None,
            is_established: false,
            is_enforced: false,
        }
    }

    /// Returns the kind of finding that caused it, or `None` if an operator did.
    pub fn get_finding_kind(&self) -> Option<FindingKind> {
        match self.origin {
            Origin::Automatic(kind) => Some(kind),
            _ => None,
        }
    }

    /// Whether the policy decided on it.
    pub fn is_automatic(&self) -> bool {
        self.get_finding_kind().is_some()
    }

    fn is_automatic_quarantine(&self) -> bool {
        self.is_automatic() && self.action == Action::Quarantine
    }
}

/// All containments, by device.
#[derive(Default)]
pub struct ContainmentTable {
    entries: BTreeMap<DeviceId, Containment>,
    /// Automatic quarantines, indexed by [`Containment::is_established`].
    automatic_counts: [usize; 2],
}

impl ContainmentTable {
    /// Returns the device's containment.
    #[inline]
    pub fn get(&self, id: DeviceId) -> Option<&Containment> {
        self.entries.get(&id)
    }

    /// Whether the device is contained.
    #[inline]
    pub fn contains(&self, id: DeviceId) -> bool {
        self.entries.contains_key(&id)
    }

    /// Whether the device is contained for a reason of its own. A confined group's devices are scored
    /// and keep learning like any others.
    #[inline]
    pub fn is_penalized(&self, id: DeviceId) -> bool {
        self.get(id)
            .is_some_and(|containment| containment.origin != Origin::Config)
    }

    /// Returns the device's containment if the firewall has confirmed it.
    #[inline]
    pub fn get_enforced(&self, id: DeviceId) -> Option<&Containment> {
        self.get(id).filter(|containment| containment.is_enforced)
    }

    /// Iterates in the order of device ids.
    pub fn iter(&self) -> impl Iterator<Item = (DeviceId, &Containment)> {
        self.entries.iter().map(|(id, entry)| (*id, entry))
    }

    /// Counts the automatic quarantines of established devices, or of new ones.
    pub fn count_automatic_quarantines(&self, is_established: bool) -> usize {
        self.automatic_counts[usize::from(is_established)]
    }

    pub(crate) fn insert(&mut self, id: DeviceId, containment: Containment) {
        self.remove(id);
        self.automatic_counts[usize::from(containment.is_established)] +=
            usize::from(containment.is_automatic_quarantine());
        self.entries.insert(id, containment);
    }

    pub(crate) fn remove(&mut self, id: DeviceId) -> Option<Containment> {
        let containment = self.entries.remove(&id)?;
        self.automatic_counts[usize::from(containment.is_established)] -=
            usize::from(containment.is_automatic_quarantine());
        Some(containment)
    }

    /// Returns whether the containment of `id` has changed.
    pub(crate) fn add_cause(&mut self, id: DeviceId, cause: Cause) -> bool {
        let Some(containment) = self.entries.get_mut(&id) else {
            return false;
        };
        let is_new = containment.causes.len() < MAX_CAUSES && !containment.causes.contains(&cause);
        containment.causes.extend(is_new.then_some(cause));
        is_new
    }

    pub(crate) fn clear_causes(&mut self, id: DeviceId) {
        if let Some(containment) = self.entries.get_mut(&id) {
            containment.causes.clear();
        }
    }

    pub(crate) fn set_enforced(&mut self, is_confirmed: impl Fn(DeviceId) -> bool) {
        for (id, containment) in &mut self.entries {
            containment.is_enforced = is_confirmed(*id);
        }
    }
}

persist_enum!(Action => ActionRecord {
    Quarantine,
    Restrict,
});

persist_struct!(Containment => ContainmentRecord {
    action: Action,
    origin: Origin,
    start: Time,
    end: Time,
        reason: String,
    causes: Vec<Cause>,
    suspended: Option<(Origin, Time)>,
    is_established: bool,
    ..Containment::from_command(Action::Quarantine, Origin::Operator, None, Time::ZERO)
});

/// The stored form of [`Origin`].
#[derive(serde::Serialize, serde::Deserialize)]
pub enum OriginRecord {
    Automatic(RecordOf<FindingKind>),
    Operator,
    Fleet,
    Config,
    Admission,
}

impl Persist for Origin {
    type Record = OriginRecord;

    fn to_record(&self) -> OriginRecord {
        match self {
            Self::Automatic(kind) => OriginRecord::Automatic(kind.to_record()),
            Self::Operator => OriginRecord::Operator,
            Self::Fleet => OriginRecord::Fleet,
            Self::Config => OriginRecord::Config,
            Self::Admission => OriginRecord::Admission,
        }
    }

    fn from_record(record: OriginRecord) -> Self {
        match record {
            OriginRecord::Automatic(kind) => Self::Automatic(FindingKind::from_record(kind)),
            OriginRecord::Operator => Self::Operator,
            OriginRecord::Fleet => Self::Fleet,
            OriginRecord::Config => Self::Config,
            OriginRecord::Admission => Self::Admission,
        }
    }
}
