//! Evaluates the profiles that have changed: their new endpoints, loads and check-ins.

use std::collections::BTreeMap;

use super::profile_sharing::MIN_TYPE_PEERS;
use super::{Monitor, MonitorState};
use crate::check::endpoints::{
    LoadContext, build_new_endpoint_finding, evaluate_beacon, evaluate_load,
};
use crate::check::{CheckId, Finding};
use crate::device::profile::{Endpoint, EndpointFlag, Peer, PortUse};
use crate::device::{DeviceTable, TypeId};
use crate::types::address::Addr;
use crate::types::device_id::DeviceId;
use crate::types::endpoint::{EndpointDirection, Transport};
use crate::types::finding_kind::FindingKind;
use crate::types::ports;
use crate::types::time::Time;

/// The profiles that are examined to find how common an endpoint is.
const MAX_SAMPLED_PROFILES: usize = 4096;
/// An endpoint that this many other devices have accepted is no surprise on this site.
const MIN_COMMON_USERS: usize = 3;
/// A resolved name waits this long for the other devices of its type to adopt it.
const ADOPTION_SECONDS: u32 = 600;

/// How many other devices have an endpoint.
#[derive(Clone, Copy, Default)]
struct Popularity {
    user_count: usize,
    accepted_count: usize,
    type_peer_count: usize,
    type_user_count: usize,
}

type PopularityKey = (
    Option<TypeId>,
    Peer,
    Addr,
    Transport,
    u16,
    EndpointDirection,
);

impl MonitorState {
    pub(super) fn mark_profile_changed(&mut self, id: DeviceId) {
        if !std::mem::replace(&mut self.get_stats_mut(id).has_profile_changes, true) {
            self.changed_profiles.push(id);
        }
    }

    /// Counts over all devices, including the one that asks, so that the result can be shared.
    fn measure_popularity(
        &self,
        devices: &DeviceTable,
        type_id: Option<TypeId>,
        endpoint: &Endpoint,
    ) -> Popularity {
        let mut popularity = Popularity::default();
        let stride = self.stats.len().div_ceil(MAX_SAMPLED_PROFILES);
        for (id, stats) in self.stats.iter().step_by(stride).flatten() {
            let same = stats
                .profile
                .endpoints()
                .iter()
                .find(|other| other.is_same_service(endpoint));
            let is_type_peer = type_id.is_some()
                && devices
                    .get(*id)
                    .is_some_and(|device| device.type_id == type_id);
            popularity.user_count += usize::from(same.is_some());
            popularity.accepted_count += usize::from(same.is_some_and(Endpoint::is_accepted));
            popularity.type_peer_count += usize::from(is_type_peer);
            popularity.type_user_count += usize::from(is_type_peer && same.is_some());
        }
        popularity.user_count = popularity.user_count.saturating_sub(1);
        popularity.type_peer_count = popularity.type_peer_count.saturating_sub(1);
        popularity.type_user_count = popularity.type_user_count.saturating_sub(1);
        popularity
    }
}

impl Monitor<'_> {
    pub(super) fn evaluate_profiles(&mut self, now: Time) {
        let mut ids = std::mem::take(&mut self.state.changed_profiles);
        ids.sort_unstable();
        let mut popularities = BTreeMap::new();
        for id in ids {
            if self.devices.get(id).is_none() {
                continue;
            }
            self.state.get_stats_mut(id).has_profile_changes = false;
            let mut findings = self.review_new_endpoints(id, &mut popularities, now);
            findings.extend(self.evaluate_endpoints(id, now));
            for finding in findings {
                if finding.kind == FindingKind::Flood {
                    self.report_check(id, CheckId::Endpoints, finding, now);
                } else {
                    self.queue_finding(id, CheckId::Endpoints, finding, now);
                }
            }
        }
    }

    fn evaluate_endpoints(&mut self, id: DeviceId, now: Time) -> Vec<Finding> {
        let window_length = self.config.frames.length;
        let is_recovering = self.state.outages.is_recovering(id, now);
        let profile = &mut self.state.get_stats_mut(id).profile;
        let peaks = profile
            .iter_accepted()
            .map(|endpoint| endpoint.peak_load.kilobytes);
        let context = LoadContext {
            status: profile.status,
            device_peak: peaks.max().unwrap_or(0),
            window_length,
            is_learnable: !self.containments.is_penalized(id),
            is_new_port: false,
        };
        let mut findings = Vec::new();
        let mut is_flooded = false;
        for index in 0..profile.endpoints().len() {
            let Endpoint {
                transport,
                port,
                direction,
                flags,
                ..
            } = profile.endpoints()[index];
            if direction == EndpointDirection::In {
                continue;
            }
            let is_watched = flags.contains(EndpointFlag::Pending)
                && u64::from(profile.endpoints()[index].last_seen.get_age(now))
                    <= window_length.as_secs();
            let port_use = is_watched.then(|| profile.get_port_use(transport, port));
            let Some(endpoint) = profile.iter_mut().nth(index) else {
                continue;
            };
            // A backlog after an outage is neither a flood nor a baseline.
            if is_recovering {
                endpoint.current_load.connections = 0;
            }
            let is_new_port = port_use == Some(PortUse::Unused);
            findings.extend(evaluate_load(
                endpoint,
                LoadContext {
                    is_new_port,
                    ..context
                },
                now,
            ));
            is_flooded |= endpoint.has(EndpointFlag::Flooded);
            if let Some(port_use) = port_use
                && endpoint.address.is_host()
            {
                findings.extend(evaluate_beacon(endpoint, port_use, now));
            }
            if let Some(details) = &mut endpoint.details {
                details.check_ins.open_since = Time::ZERO;
            }
        }
        // The next window must clear the flag even if the device sends nothing.
        if is_flooded {
            self.state.mark_profile_changed(id);
        }
        findings
    }

    /// Weighs each pending endpoint by how rare it is on the site and among the device's type.
    fn review_new_endpoints(
        &mut self,
        id: DeviceId,
        popularities: &mut BTreeMap<PopularityKey, Popularity>,
        now: Time,
    ) -> Vec<Finding> {
        let type_id = self.devices[id].type_id;
        let needs_review = |endpoint: &&Endpoint| {
            // An update may reach the rest of a type long after its first devices.
            let may_be_adopted = type_id.is_some() && endpoint.is_resolved();
            endpoint.has(EndpointFlag::Pending)
                && !endpoint.has(EndpointFlag::Expected)
                && (may_be_adopted || !endpoint.has(EndpointFlag::Reviewed))
        };
        let endpoints = Vec::from_iter(
            self.state
                .get_stats_mut(id)
                .profile
                .endpoints()
                .iter()
                .filter(needs_review)
                .cloned(),
        );
        let mut findings = Vec::new();
        for endpoint in endpoints {
            // A client's probe of an open port is not the server's doing.
            if endpoint.direction == EndpointDirection::In
                && endpoint.bytes_sent.min(endpoint.bytes_received) == 0
            {
                continue;
            }
            let address = if endpoint.peer == Peer::Address {
                endpoint.address
            } else {
                Addr::NONE
            };
            let key = (
                type_id,
                endpoint.peer.clone(),
                address,
                endpoint.transport,
                endpoint.port,
                endpoint.direction,
            );
            let popularity = *popularities.entry(key).or_insert_with(|| {
                self.state
                    .measure_popularity(self.devices, type_id, &endpoint)
            });
            let has_type_peers = popularity.type_peer_count >= MIN_TYPE_PEERS;
            let is_administration = ports::is_administration_port(endpoint.port);
            let is_update = has_type_peers
                && 2 * popularity.type_user_count > popularity.type_peer_count
                && !is_administration;
            if !is_update
                && has_type_peers
                && endpoint.is_resolved()
                && endpoint.first_seen.get_age(now) < ADOPTION_SECONDS
            {
                self.state.mark_profile_changed(id);
                continue;
            }
            let Some(stored) = self.state.get_stats_mut(id).profile.get_mut(endpoint.id) else {
                continue;
            };
            let is_first_review = stored.flags.insert(EndpointFlag::Reviewed);
            if is_update && endpoint.is_resolved() && !endpoint.has(EndpointFlag::Excluded) {
                stored.accept();
            } else if is_first_review
                && !is_update
                && (popularity.accepted_count < MIN_COMMON_USERS || is_administration)
            {
                findings.push(build_new_endpoint_finding(&endpoint, popularity.user_count));
            }
        }
        findings
    }
}
