//! Derives evidence from flows, for the checks that need more than one device's own packets:
//! [`behavior`](super::behavior), [`endpoints`](super::endpoints) and [`service`](super::service).
//! It runs on the tracker thread.

mod address_claims;
mod anomalies;
mod capture_losses;
mod connection_attempts;
mod endpoint_binding;
mod floods;
mod flow_senders;
mod flow_transitions;
mod observations;
mod outages;
mod profile_review;
mod profile_sharing;
mod reply_visibility;
mod rogue_servers;
mod transactions;

use std::collections::VecDeque;
use std::time::Duration;

use thin_vec::ThinVec;

pub use self::capture_losses::CaptureLosses;
pub use self::flow_senders::SenderMatch;
pub use self::transactions::MAX_SERVICES;
use super::behavior::Behavior;
use super::endpoints::SweepDetector;
use super::service::{PeerSets, Service};
use super::{CheckId, Finding, Outcome, Severity};
use crate::config::Config;
use crate::device::DeviceTable;
use crate::device::profile::{EndpointProfile, NameTable};
use crate::flow::{Flow, FlowTable};
use crate::packet::PacketRef;
use crate::protocol::ProtocolPortMap;
use crate::types::address::Addr;
use crate::types::containment::ContainmentTable;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::Cause;
use crate::types::finding_kind::FindingKind;
use crate::types::record::persist_struct;
use crate::types::time::Time;

/// How long a single finding of medium severity keeps a device suspect.
const ALERT_LIFETIME: Duration = Duration::from_secs(600);
const RETAINED_ATTEMPT_CAPACITY: usize = 1024;

/// The state that is derived from one device's flows.
#[derive(Clone, Default)]
pub struct FlowStats {
    pub behavior: Behavior,
    pub peer_sets: PeerSets,
    pub services: ThinVec<Service>,
    /// It is saved in a section of its own.
    pub profile: EndpointProfile,
    operation_sweep: Option<Box<SweepDetector>>,
    /// When its latest block was removed.
    pub unblocked_at: Time,
    /// Whether this tap has shown it replying to anyone.
    has_replied: bool,
    /// Whether it is in the corresponding list of [`MonitorState`].
    has_new_outcomes: bool,
    has_new_contacts: bool,
    has_profile_changes: bool,
}

persist_struct!(FlowStats => FlowStatsRecord {
    behavior: Behavior,
    peer_sets: PeerSets,
    services: ThinVec<Service>,
    ..FlowStats::default()
});

/// What the monitor keeps between packets.
#[derive(Default)]
pub struct MonitorState {
    /// Indexed by device.
    stats: Vec<Option<(DeviceId, FlowStats)>>,
    attempts: VecDeque<connection_attempts::Attempt>,
    /// The devices that await evaluation of their services, their contacts and their profiles.
    served: Vec<DeviceId>,
    contacting: Vec<DeviceId>,
    changed_profiles: Vec<DeviceId>,
    /// The findings that the engine has not taken yet.
    pub findings: Vec<(DeviceId, CheckId, Finding)>,
    /// How often a contained device's profile has gained an address that its restriction allows.
    pub restricted_address_count: u64,
    /// The outages that devices share.
    pub outages: outages::Outages,
    forged_sources: address_claims::ForgedSources,
    servers: rogue_servers::ServerTable,
    watches: anomalies::WatchTable,
    /// Pairs of a device and a host that sends to its tunnel port, latest first.
    tunnel_peers: VecDeque<(DeviceId, Addr)>,
    pub names: NameTable,
    /// Whether this tap has shown any reply, and any ARP or NDP reply between two hosts.
    sees_replies: bool,
    sees_neighbor_replies: bool,
    next_full_flush: Time,
    /// When capture started, or restarted after an outage.
    capture_start: Time,
    pub losses: CaptureLosses,
}

/// The monitor's state together with the tables that it works on.
pub struct Monitor<'a> {
    pub state: &'a mut MonitorState,
    pub devices: &'a mut DeviceTable,
    pub flows: &'a mut FlowTable,
    pub ports: &'a ProtocolPortMap,
    pub containments: &'a ContainmentTable,
    pub config: &'a Config,
}

/// A packet and its attribution.
#[derive(Clone, Copy)]
pub struct PacketContext<'a> {
    pub packet: PacketRef<'a>,
    pub now: Time,
    pub sender: Option<DeviceId>,
    /// Whether `sender` is the owner of the source address. It is true without a `sender`.
    pub owns_source: bool,
}

impl MonitorState {
    /// Records that capture starts, or restarts after an outage.
    pub fn start_capture(&mut self, now: Time) {
        self.capture_start = now;
        self.losses.record_gap(now);
    }

    /// Whether any connection attempt awaits evaluation.
    pub fn has_attempts(&self) -> bool {
        !self.attempts.is_empty()
    }

    /// Whether any provider awaits evaluation.
    pub fn has_service_outcomes(&self) -> bool {
        !self.served.is_empty()
    }

    /// Schedules `provider` for evaluation at the end of the window.
    pub fn mark_served(&mut self, provider: DeviceId) {
        if !std::mem::replace(&mut self.get_stats_mut(provider).has_new_outcomes, true) {
            self.served.push(provider);
        }
    }

    /// Makes the next window add the bytes of every flow to the profiles.
    pub fn request_full_flush(&mut self) {
        self.next_full_flush = Time::ZERO;
    }

    /// Returns the statistics of a device that has any.
    pub fn get_stats(&self, id: DeviceId) -> Option<&FlowStats> {
        let (owner, stats) = self.stats.get(id.index())?.as_ref()?;
        (*owner == id).then_some(stats)
    }

    /// Returns the profile of a device that has one.
    pub fn get_profile(&self, id: DeviceId) -> Option<&EndpointProfile> {
        self.get_stats(id).map(|stats| &stats.profile)
    }

    fn find_stats_mut(&mut self, id: DeviceId) -> Option<&mut FlowStats> {
        let (owner, stats) = self.stats.get_mut(id.index())?.as_mut()?;
        (*owner == id).then_some(stats)
    }

    /// Returns the statistics of a device, which are created if necessary. `id` must be current.
    #[inline]
    pub fn get_stats_mut(&mut self, id: DeviceId) -> &mut FlowStats {
        if self.stats.len() <= id.index() {
            self.stats.resize_with(id.index() + 1, || None);
        }
        let entry = &mut self.stats[id.index()];
        entry.take_if(|(owner, _)| *owner != id);
        &mut entry.get_or_insert_with(|| (id, FlowStats::default())).1
    }

    /// Accepts what the device has done as normal.
    pub fn accept_behavior(&mut self, id: DeviceId) {
        let stats = self.get_stats_mut(id);
        stats.behavior.accept_patterns();
        stats.profile.accept_all();
    }

    /// Records that the device's block is removed at `time`.
    pub fn record_unblocking(&mut self, id: DeviceId, time: Time) {
        let stats = self.get_stats_mut(id);
        stats.unblocked_at = time;
        stats.behavior.discard_pending_patterns();
        stats.profile.clear_exclusions();
    }
}

impl Monitor<'_> {
    /// Expires flows, evaluates the profiles, and returns the outcomes of the service check.
    pub fn close_window(&mut self, now: Time) -> Vec<(DeviceId, Outcome)> {
        let is_full_flush = now >= self.state.next_full_flush;
        if is_full_flush {
            self.state.next_full_flush = now + endpoint_binding::FULL_FLUSH_INTERVAL;
        }
        let mut overdue = Vec::new();
        let mut flows = std::mem::take(self.flows);
        flows.sweep(now, |flow| {
            overdue.extend(transactions::take_overdue_request(flow, now));
            self.flush_flow(flow, is_full_flush, now);
        });
        *self.flows = flows;
        self.evaluate_profiles(now);
        self.evaluate_services(overdue)
    }

    /// Drops the state of removed devices, and ages the rest.
    pub fn remove_expired(&mut self, now: Time) {
        for entry in &mut self.state.stats {
            entry.take_if(|(id, _)| self.devices.get(*id).is_none());
            if let Some((id, stats)) = entry {
                stats.behavior.remove_expired(now);
                stats
                    .profile
                    .remove_expired(self.containments.contains(*id), now);
            }
        }
        self.share_profiles(now);
        self.state.names.remove_unused();
        self.state.attempts.shrink_to(RETAINED_ATTEMPT_CAPACITY);
    }

    /// Returns `id` if it is still in the device table.
    fn check_id(&self, id: Option<DeviceId>) -> Option<DeviceId> {
        id.filter(|&id| self.devices.get(id).is_some())
    }

    /// Returns the share of the replies to `flow` that capture may have lost after `since`.
    fn get_reply_loss(&self, flow: &Flow, since: Time) -> Option<f32> {
        if since >= self.state.losses.get_last_loss() {
            return None;
        }
        let [client, server] = flow
            .devices
            .map(|id| self.devices.get(id?)?.attachment.port());
        self.state.losses.get_reply_loss(client, server, since)
    }

    fn is_blocked(&self, id: Option<DeviceId>) -> bool {
        id.is_some_and(|id| self.containments.get_enforced(id).is_some())
    }

    /// Whether the device has a role that makes it send other hosts' packets.
    fn is_router(&self, id: DeviceId) -> bool {
        let role = self
            .devices
            .get(id)
            .and_then(|device| self.devices.get_role(device));
        role.is_some_and(|role| role != crate::device::InfrastructureRole::Server)
    }

    /// Whether an `[[excuse]]` that is limited to destinations or ports covers `cause`.
    fn is_excused(&self, id: DeviceId, kind: FindingKind, cause: &Cause) -> bool {
        self.config.excuses.iter().any(|exemption| {
            exemption.is_limited()
                && exemption.covers(kind, cause)
                && self.devices.topology.matches_any(
                    self.config,
                    &exemption.devices,
                    &self.devices[id],
                )
        })
    }

    /// Calls [`Self::report_check`] for a finding of the `conduct` check.
    fn report(&mut self, id: DeviceId, finding: Option<Finding>, now: Time) {
        if let Some(finding) = finding {
            self.report_check(id, CheckId::Conduct, finding, now);
        }
    }

    /// Queues a finding of `check`, unless its pattern has been accepted.
    fn report_check(&mut self, id: DeviceId, check: CheckId, finding: Finding, now: Time) {
        if !self
            .state
            .get_stats_mut(id)
            .behavior
            .record_pattern(&finding)
        {
            return;
        }
        if finding.kind == FindingKind::ForgedSource {
            self.devices.drop_unproven_addresses(id);
        }
        self.queue_finding(id, check, finding, now);
    }

    fn queue_finding(&mut self, id: DeviceId, check: CheckId, mut finding: Finding, now: Time) {
        if let Some(cause) = &finding.cause {
            if self.is_excused(id, finding.kind, cause) {
                return;
            }
            if finding.severity > Severity::Medium && cause.max_packets_per_second.is_none() {
                self.state
                    .get_stats_mut(id)
                    .profile
                    .exclude_cause(cause, now);
            }
        }
        if finding.severity == Severity::Medium {
            finding.lifetime = ALERT_LIFETIME;
        }
        // One finding for each tick is enough, and a flood may cause thousands.
        let findings = &mut self.state.findings;
        let is_repeat = findings.last().is_some_and(|(last_id, _, last)| {
            *last_id == id && last.kind == finding.kind && last.severity >= finding.severity
        });
        if !is_repeat {
            findings.push((id, check, finding));
        }
    }
}
