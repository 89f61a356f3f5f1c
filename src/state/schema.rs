//! The sections of the two files. A per-device section holds pairs of a device id and a record.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SectionId;
use crate::check::CheckId;
use crate::device::{Attachment, Interface};
use crate::policy::OperatorCommand;
use crate::trust::Reputation;
use crate::types::address::Identity;
use crate::types::containment::Containment;
use crate::types::record::RecordOf;
use crate::types::time::Time;

const fn define_section(name: &str, version: u32) -> SectionId<'_> {
    SectionId { name, version }
}

/// One [`SiteRecord`], in both files.
pub const SITE: SectionId = define_section("site", 1);
/// The records of `Device`.
pub const DEVICES: SectionId = define_section("devices", 1);
/// Per device, a [`LearningRecord`].
pub const LEARNING: SectionId = define_section("learning", 1);
/// Per device, the record of `TrustState`.
pub const TRUST: SectionId = define_section("trust", 1);
/// Per device, the record of `FlowStats`.
pub const FLOW_STATS: SectionId = define_section("flow-stats", 1);
/// Per device, a `FingerprintEntry`.
pub const FINGERPRINTS: SectionId = define_section("fingerprints", 1);
/// The names and types that were set at run time: a `LabelKind` with an identity, and a text.
pub const LABELS: SectionId = define_section("labels", 1);
/// Per device, the record of `EndpointProfile`.
pub const PROFILES: SectionId = define_section("profiles", 1);
/// Per device, one `SessionRecord` for each PFCP session.
pub const SESSIONS: SectionId = define_section("sessions", 1);
/// The one record of `Ratings`.
pub const RATINGS: SectionId = define_section("ratings", 1);
/// Pairs of a gateway's name and the record of its credibility.
pub const GATEWAYS: SectionId = define_section("gateways", 1);
/// One [`PolicyRecord`].
pub const POLICY: SectionId = define_section("policy", 1);
/// [`DecisionRecord`]s.
pub const DECISIONS: SectionId = define_section("decisions", 1);

/// Returns the name of the section that holds, per device, a check's evidence and its own record.
pub fn format_check_section(check: CheckId) -> String {
    format!("check.{check}")
}

/// The frame of reference of a file.
#[derive(Default, Serialize, Deserialize)]
pub struct SiteRecord {
    /// The engine's time.
    pub now: Time,
    pub window_length: Duration,
    /// Indexed by the interface ids in the file.
    pub interfaces: Vec<RecordOf<Interface>>,
}

/// How long a device has been observed.
#[derive(Serialize, Deserialize)]
pub struct LearningRecord {
    pub observed_since: Time,
    pub window_count: u32,
}

/// The mode of the policy.
#[derive(Default, Serialize, Deserialize)]
pub struct PolicyRecord {
    pub is_enforcing: bool,
    pub paused_until: Time,
}

/// What has been decided about one device.
#[derive(Serialize, Deserialize)]
pub struct DecisionRecord {
    pub identity: Identity,
    pub attachment: RecordOf<Attachment>,
    pub containment: Option<RecordOf<Containment>>,
    pub reputation: RecordOf<Reputation>,
    pub grace_until: Time,
    pub command: Option<RecordOf<OperatorCommand>>,
}
