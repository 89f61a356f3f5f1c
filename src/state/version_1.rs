//! Converts format 1, which was one positional record for each file, to sections of version 1.
//!
//! The structs here are frozen. Where they refer to a current record, that record still has the
//! layout of format 1; the test on `tests/data/state-1` fails if one changes.

use std::time::Duration;

use serde::Deserialize;

use super::schema::{self, DecisionRecord, LearningRecord, PolicyRecord, SiteRecord};
use super::{SectionId, Sections};
use crate::check::behavior::{Behavior, KnownTargets};
use crate::check::content::Content;
use crate::check::heartbeat::Heartbeat;
use crate::check::monitor::FlowStats;
use crate::check::outlier::Outlier;

use crate::check::rate::Rate;
use crate::check::service::{PeerSets, Service};
use crate::check::{CheckId, Finding};
use crate::device::{
    AddressUse, Attachment, Device, InfrastructureRole, Interface, ROLE_LIFETIME, Role,
};
use crate::model::beta::Beta;
use crate::model::history::History;
use crate::model::opinion::{Evidence, Opinion};
use crate::policy::OperatorCommand;
use crate::trust::{CheckEvidence, Ratings, Reputation, State, TrustState};
use crate::types::address::{Addr, Identity, Mac};
use crate::types::containment::{Action, Containment, Origin};
use crate::types::device_id::DeviceId;
use crate::types::finding_kind::FindingKind;
use crate::types::record::{Persist, RecordOf};
use crate::types::time::Time;

/// Format 1 marked a command from the fleet only by this reason.
const FLEET_REASON: &str = "by an operator, through the fleet";

#[derive(Deserialize)]
pub(super) struct BaselinesV1 {
    now: Time,
    window_length: Duration,
    interfaces: Vec<RecordOf<Interface>>,
    devices: Vec<DeviceEntryV1>,
    ratings: RecordOf<Ratings>,
    gateways: Vec<(String, RecordOf<Beta>)>,
}

type DeviceEntryV1 = (DeviceV1, Option<(DeviceId, FlowStatsV1)>, DeviceStateV1);

#[derive(Deserialize)]
struct DeviceV1 {
    id: DeviceId,
    vlan: u16,
    relays: bool,
    _is_quarantined: bool,
    identity: Identity,
    attachment: RecordOf<Attachment>,
    packets: u64,
    bytes: u64,
    last_seen: Time,
    addresses: Vec<AddressV1>,
    role: Option<RoleV1>,
    _contesting: Time,
    former: Option<RecordOf<Attachment>>,
    primary_id: Option<DeviceId>,
    answered: bool,
    is_encapsulated: bool,
    first_seen: Time,
    name: Option<Box<str>>,
}

#[derive(Deserialize)]
struct AddressV1 {
    addr: Addr,
    last: Time,
    sourced: Time,
    claimed: bool,
    confirmed: bool,
    owned: bool,
}

#[derive(Deserialize)]
enum RoleV1 {
    Gateway,
    Router,
    Relay,
    TunnelEndpoint,
    Server,
}

#[derive(Deserialize)]
struct FlowStatsV1 {
    known_targets: RecordOf<KnownTargets>,
    _polls: bool,
    forwards: bool,
    has_one_way_handshake: bool,
    peer_sets: RecordOf<PeerSets>,
    services: Vec<RecordOf<Service>>,
}

#[derive(Deserialize)]
struct DeviceStateV1 {
    _id: DeviceId,
    learning: LearningRecord,
    heartbeat: RecordOf<Heartbeat>,
    rate: RecordOf<Rate>,
    content: RecordOf<Content>,
    outlier: RecordOf<Outlier>,
    pattern: super::migrate::PatternV1,
    trust: TrustV1,
}

#[derive(Deserialize)]
struct TrustV1 {
    state: RecordOf<State>,
    score: f32,
    active_bits: u8,
    alerting_bits: u8,
    is_action_suppressed: bool,
    opinion: RecordOf<Opinion>,
    evidence: [RecordOf<Evidence>; 7],
    history: RecordOf<History>,
    reputation: RecordOf<Reputation>,
    harm_until: Time,
    grace_until: Time,
    finding: Option<RecordOf<Finding>>,
    _quarantine: Option<QuarantineV1>,
}

#[derive(Deserialize)]
struct QuarantineV1 {
    start: Time,
    end: Time,
    reason: String,
    kind: Option<RecordOf<FindingKind>>,
    is_established: bool,
}

#[derive(Deserialize)]
pub(super) struct DecisionsV1 {
    now: Time,
    policy: PolicyRecord,
    interfaces: Vec<RecordOf<Interface>>,
    decisions: Vec<DecisionV1>,
}

#[derive(Deserialize)]
struct DecisionV1 {
    identity: Identity,
    attachment: RecordOf<Attachment>,
    quarantine: Option<QuarantineV1>,
    reputation: RecordOf<Reputation>,
    grace_until: Time,
    /// Its time, its end, and whether it is local.
    command: Option<(Time, Time, bool)>,
}

fn append(sections: &mut Sections, id: SectionId<'_>, record: &impl serde::Serialize) {
    sections.append(SectionId { version: 1, ..id }, record);
}

pub(super) fn convert_baselines(file: BaselinesV1) -> Sections {
    let mut sections = Sections::default();
    let topology = SiteRecord {
        now: file.now,
        window_length: file.window_length,
        interfaces: file.interfaces,
    };
    append(&mut sections, schema::SITE, &topology);
    append(&mut sections, schema::RATINGS, &file.ratings);
    for gateway in &file.gateways {
        append(&mut sections, schema::GATEWAYS, gateway);
    }
    for (device, flow_stats, state) in file.devices {
        if let Some((_, flow_stats)) = flow_stats {
            append(
                &mut sections,
                schema::FLOW_STATS,
                &(device.id, convert_flow_stats(flow_stats)),
            );
        }
        convert_state(&mut sections, device.id, state);
        append(
            &mut sections,
            schema::DEVICES,
            &convert_device(device, file.now),
        );
    }
    sections
}

fn convert_flow_stats(stats: FlowStatsV1) -> RecordOf<FlowStats> {
    let behavior = RecordOf::<Behavior> {
        known_targets: stats.known_targets,
        forwards: stats.forwards,
        has_one_way_handshake: stats.has_one_way_handshake,
        patterns: Vec::new(),
    };
    RecordOf::<FlowStats> {
        behavior,
        peer_sets: stats.peer_sets,
        services: stats.services,
    }
}

/// Selectors go on matching the addresses that they matched in format 1.
fn convert_address((index, entry): (usize, AddressV1)) -> RecordOf<AddressUse> {
    RecordOf::<AddressUse> {
        addr: entry.addr,
        last: entry.last,
        sourced: entry.sourced,
        claimed: entry.claimed,
        confirmed: entry.confirmed,
        owned: entry.owned,
        has_connected: entry.confirmed,
        is_leased: false,
        is_established: index == 0 || entry.owned && (entry.claimed || entry.confirmed),
    }
}

/// Roles had no end in format 1. Each now lasts as if it had been earned at `now`.
fn convert_role(role: Option<RoleV1>, now: Time) -> RecordOf<Role> {
    let kind = match role {
        Some(RoleV1::Gateway) => Some(InfrastructureRole::Gateway),
        Some(RoleV1::Router) => Some(InfrastructureRole::Router),
        Some(RoleV1::TunnelEndpoint) => Some(InfrastructureRole::TunnelEndpoint),
        Some(RoleV1::Server) => Some(InfrastructureRole::Server),
        Some(RoleV1::Relay) | None => None,
    };
    let expires = if kind == Some(InfrastructureRole::Gateway) {
        Time::NEVER
    } else {
        now + ROLE_LIFETIME
    };
    RecordOf::<Role> {
        kind: kind.to_record(),
        expires,
    }
}

fn convert_device(device: DeviceV1, now: Time) -> RecordOf<Device> {
    RecordOf::<Device> {
        id: device.id,
        identity: device.identity,
        attachment: device.attachment,
        former: device.former,
        primary_id: device.primary_id,
        vlan: device.vlan,
        relays: device.relays,
        packets: device.packets,
        bytes: device.bytes,
        first_seen: device.first_seen,
        last_seen: device.last_seen,
        addresses: device
            .addresses
            .into_iter()
            .enumerate()
            .map(convert_address)
            .collect(),
        vlan_confirmed: if device.vlan == 0 {
            Time::ZERO
        } else {
            device.last_seen
        },
        relay_mac: Mac::NONE,
        is_alias: false,
        role: convert_role(device.role, now),
        answered: device.answered,
        is_encapsulated: device.is_encapsulated,
        name: device.name,
    }
}

fn convert_state(sections: &mut Sections, id: DeviceId, state: DeviceStateV1) {
    let trust = state.trust;
    let mut index = 0;
    let [conduct, outlier, pattern, content, rate, heartbeat, service] =
        trust.evidence.map(|evidence| {
            let bit = 1 << index;
            index += 1;
            RecordOf::<CheckEvidence> {
                evidence,
                is_active: trust.active_bits & bit != 0,
                is_alerting: trust.alerting_bits & bit != 0,
            }
        });
    append_check(sections, CheckId::Conduct, &(id, conduct));
    append_check(sections, CheckId::Outlier, &(id, outlier, state.outlier));
    append_check(sections, CheckId::Pattern, &(id, pattern, state.pattern));
    append_check(sections, CheckId::Content, &(id, content, state.content));
    append_check(sections, CheckId::Rate, &(id, rate, state.rate));
    append_check(
        sections,
        CheckId::Heartbeat,
        &(id, heartbeat, state.heartbeat),
    );
    append_check(sections, CheckId::Service, &(id, service));
    append(sections, schema::LEARNING, &(id, state.learning));
    let record = RecordOf::<TrustState> {
        state: trust.state,
        score: trust.score,
        is_action_suppressed: trust.is_action_suppressed,
        opinion: trust.opinion,
        history: trust.history,
        reputation: trust.reputation,
        harm_until: trust.harm_until,
        grace_until: trust.grace_until,
        finding: trust.finding,
    };
    append(sections, schema::TRUST, &(id, record));
}

fn append_check(sections: &mut Sections, check: CheckId, record: &impl serde::Serialize) {
    sections.append(
        SectionId {
            name: &schema::format_check_section(check),
            version: 1,
        },
        record,
    );
}

pub(super) fn convert_decisions(file: DecisionsV1) -> Sections {
    let mut sections = Sections::default();
    let topology = SiteRecord {
        now: file.now,
        interfaces: file.interfaces,
        ..SiteRecord::default()
    };
    append(&mut sections, schema::SITE, &topology);
    append(&mut sections, schema::POLICY, &file.policy);
    for decision in file.decisions {
        let record = DecisionRecord {
            identity: decision.identity,
            attachment: decision.attachment,
            containment: decision.quarantine.map(convert_quarantine),
            reputation: decision.reputation,
            grace_until: decision.grace_until,
            command: decision
                .command
                .map(|(time, until, local)| RecordOf::<OperatorCommand> {
                    time,
                    until,
                    local,
                    action: Action::Quarantine.to_record(),
                }),
        };
        append(&mut sections, schema::DECISIONS, &record);
    }
    sections
}

fn convert_quarantine(quarantine: QuarantineV1) -> RecordOf<Containment> {
    let origin = match quarantine.kind {
        Some(kind) => RecordOf::<Origin>::Automatic(kind),
        None if quarantine.reason == FLEET_REASON => RecordOf::<Origin>::Fleet,
        None => RecordOf::<Origin>::Operator,
    };
    RecordOf::<Containment> {
        action: Action::Quarantine.to_record(),
        origin,
        start: quarantine.start,
        end: quarantine.end,
        reason: quarantine.reason,
        causes: Vec::new(),
        suspended: None,
        is_established: quarantine.is_established,
    }
}
