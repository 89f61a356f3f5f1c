//! Endpoint profiles: whom a device talks to, on which port and in which direction.

mod endpoint;
mod insertion;
mod names;
#[cfg(test)]
mod tests;

use std::time::Duration;

use thin_vec::ThinVec;

pub use self::endpoint::{
    CheckIns, Endpoint, EndpointFlag, KnownOperation, Load, Name, Peer, Second,
};
pub use self::names::NameTable;
use crate::types::address::{Addr, Mac};
use crate::types::endpoint::{Cause, EndpointDirection, ProfileStatus, Transport};
use crate::types::ports;
use crate::types::record::persist_struct;
use crate::types::time::Time;

const MAX_ENDPOINTS: usize = 128;
/// The operations on a poller's further controllers are kept in their profiles.
const MAX_OPERATED_ENDPOINTS: usize = 96;
const HOUR_SECONDS: u32 = 3600;
const DAY_SECONDS: u32 = 24 * HOUR_SECONDS;
/// New endpoints are counted in periods of this length.
const PERIOD_SECONDS: u32 = 12 * HOUR_SECONDS;
/// The hours with traffic that a stable profile rests on, at least.
const MIN_ACTIVE_HOURS: u8 = 6;
/// A profile becomes stable after a period with at most this many new endpoints, and open after
/// two consecutive periods with at least the second number.
const MAX_STABLE_NOVELTY: u8 = 3;
const MIN_OPEN_NOVELTY: u8 = 20;
/// A pending endpoint that has caused no further finding is accepted after this long.
const PENDING_SECONDS: u32 = 3 * DAY_SECONDS;
const ENDPOINT_TIMEOUT_SECONDS: u32 = 60 * DAY_SECONDS;
const ANSWER_TIMEOUT_SECONDS: u32 = DAY_SECONDS;
/// An endpoint that appeared this shortly before a finding is part of its run-up.
pub const RUN_UP: Duration = Duration::from_secs(600);
/// The unresolved addresses on one port after which the port stands for all such addresses.
const MIN_UNRESOLVED_PEERS: usize = 2;
/// The high UDP ports after which a device counts as using random ones, as NAT traversal does.
const MIN_RANDOM_PORTS: usize = 4;

/// One side's view of a new flow.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub address: Addr,
    /// The peer's link address, if the peer is a local device that owns `address`.
    pub mac: Option<Mac>,
    pub transport: Transport,
    pub port: u16,
    pub direction: EndpointDirection,
    pub is_remote: bool,
    pub is_answered: bool,
}

/// How a device reaches its usual peers on one port. A later variant takes precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortUse {
    Unused,
    /// Its peers are on the local network.
    Local,
    /// It has a remote server, and no lookup of one was seen. Its DNS may be encrypted, or not captured.
    Unresolved,
    /// It has resolved a server's name.
    Resolved,
}

/// The endpoints of one device.
#[derive(Clone, Debug, Default)]
pub struct EndpointProfile {
    endpoints: ThinVec<Endpoint>,
    answers: ThinVec<names::Answer>,
    /// The time of a query for a known name, until a trusted resolver answers.
    pub open_lookup: Option<Second>,
    started: Second,
    last_active_hour: Second,
    period_start: Second,
    /// The new endpoints in the current period and in the previous one.
    novelty: [u8; 2],
    active_hours: u8,
    last_id: u8,
    pub status: ProfileStatus,
}

persist_struct!(EndpointProfile => EndpointProfileRecord {
    endpoints: ThinVec<Endpoint>,
    started: Second,
    last_active_hour: Second,
    period_start: Second,
    novelty: [u8; 2],
    active_hours: u8,
    last_id: u8,
    status: ProfileStatus,
    ..EndpointProfile::default()
});

impl EndpointProfile {
    /// The endpoints, oldest first.
    pub fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// Iterates mutably over the endpoints.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.endpoints.iter_mut()
    }

    /// Returns the endpoint `id`, unless it has been evicted.
    pub fn get(&self, id: u8) -> Option<&Endpoint> {
        self.endpoints.iter().find(|endpoint| endpoint.id == id)
    }

    /// Like [`Self::get`].
    pub fn get_mut(&mut self, id: u8) -> Option<&mut Endpoint> {
        self.endpoints.iter_mut().find(|endpoint| endpoint.id == id)
    }

    /// Returns how long the device has had a profile.
    pub fn get_age(&self, now: Time) -> Duration {
        Duration::from_secs(if self.active_hours == 0 {
            0
        } else {
            self.started.get_age(now).into()
        })
    }

    /// Returns the outgoing endpoint that a packet to `address` and `port` belongs to.
    pub fn find_outgoing(
        &self,
        address: Addr,
        transport: Transport,
        port: u16,
    ) -> Option<&Endpoint> {
        self.endpoints.iter().find(|endpoint| {
            endpoint.is_outgoing_on(transport, port) && endpoint.has_address(address)
        })
    }

    /// Whether an accepted endpoint has the peer `address` and the other values.
    pub fn has_accepted(
        &self,
        address: Addr,
        transport: Transport,
        port: u16,
        direction: EndpointDirection,
    ) -> bool {
        self.iter_accepted().any(|endpoint| {
            (endpoint.port, endpoint.transport, endpoint.direction) == (port, transport, direction)
                && endpoint.has_address(address)
        })
    }

    /// Whether the device has answered a client on `port`.
    pub fn serves(&self, transport: Transport, port: u16) -> bool {
        self.endpoints.iter().any(|endpoint| {
            endpoint.direction == EndpointDirection::In
                && endpoint.transport == transport
                && endpoint.port == port
        })
    }

    /// Whether an accepted endpoint has this outgoing port.
    pub fn uses_port(&self, transport: Transport, port: u16) -> bool {
        self.iter_accepted()
            .any(|endpoint| endpoint.is_outgoing_on(transport, port))
    }

    /// Returns how the accepted endpoints use this port.
    pub fn get_port_use(&self, transport: Transport, port: u16) -> PortUse {
        let classify = |endpoint: &Endpoint| match endpoint.direction {
            EndpointDirection::Out
                if endpoint.has(EndpointFlag::Remote) && !endpoint.is_resolved() =>
            {
                PortUse::Unresolved
            }
            EndpointDirection::Out if endpoint.is_resolved() => PortUse::Resolved,
            EndpointDirection::Out => PortUse::Local,
            // NTP and BACnet reply to the port that they serve on.
            EndpointDirection::In if transport == Transport::Udp => PortUse::Local,
            EndpointDirection::In => PortUse::Unused,
        };
        self.iter_accepted()
            .filter(|endpoint| endpoint.transport == transport && endpoint.port == port)
            .map(classify)
            .max()
            .unwrap_or(PortUse::Unused)
    }

    /// Whether the device gets the addresses of its servers on this port from somewhere other than DNS.
    pub fn uses_unresolved_peers(&self, transport: Transport, port: u16) -> bool {
        let peers = self.iter_accepted().filter(|endpoint| {
            endpoint.is_outgoing_on(transport, port)
                && endpoint.peer == Peer::Address
                && endpoint
                    .flags
                    .is_superset(EndpointFlag::Remote | EndpointFlag::Answered)
        });
        peers.count() >= MIN_UNRESOLVED_PEERS
    }

    /// Whether the device sends to random UDP ports.
    pub fn uses_random_ports(&self) -> bool {
        let mut random_ports = Vec::from_iter(
            self.iter_accepted()
                .filter(|endpoint| endpoint.direction == EndpointDirection::Out)
                .filter(|endpoint| is_random_port(endpoint.transport, endpoint.port))
                .map(|endpoint| endpoint.port),
        );
        random_ports.sort_unstable();
        random_ports.dedup();
        random_ports.len() >= MIN_RANDOM_PORTS
    }

    /// Iterates over the endpoints that are part of the device's normal behavior.
    pub fn iter_accepted(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints
            .iter()
            .filter(|endpoint| endpoint.is_accepted())
    }

    /// Records a new flow, and returns its endpoint. `is_contained` keeps a new endpoint out of a restriction.
    pub fn record_connection(
        &mut self,
        connection: Connection,
        is_contained: bool,
        now: Time,
    ) -> Option<&mut Endpoint> {
        self.record_activity(now);
        let index = match self.find_index(&connection) {
            Some(index) => index,
            None => self.insert_endpoint(&connection, is_contained, now)?,
        };
        Some(self.record_use(index, connection, now))
    }

    /// Like [`Self::record_connection`], for the endpoint at `index`.
    pub fn record_use(&mut self, index: usize, connection: Connection, now: Time) -> &mut Endpoint {
        self.record_activity(now);
        let endpoint = &mut self.endpoints[index];
        endpoint.set_address(connection.address);
        endpoint.last_seen = now.into();
        // The attempts before a first answer were retries, and no check-ins.
        if connection.is_answered
            && endpoint.flags.insert(EndpointFlag::Answered)
            && let Some(details) = &mut endpoint.details
        {
            details.check_ins.times.clear();
        }
        endpoint
    }

    /// Returns the index of the endpoint of `connection`, if that is its own and has carried
    /// industrial operations.
    pub fn find_operated_endpoint(&self, connection: &Connection) -> Option<usize> {
        self.find_index(connection).filter(|&index| {
            let endpoint = &self.endpoints[index];
            endpoint.peer != Peer::OtherClients && endpoint.has_operations()
        })
    }

    /// Whether another endpoint may get operations, which protect it from eviction.
    pub fn can_add_operations(&self) -> bool {
        self.endpoints
            .iter()
            .filter(|endpoint| endpoint.has_operations())
            .count()
            < MAX_OPERATED_ENDPOINTS
    }

    fn find_index(&self, connection: &Connection) -> Option<usize> {
        let mut candidates = self.endpoints.iter().enumerate().filter(|(_, endpoint)| {
            endpoint.port == connection.port
                && endpoint.transport == connection.transport
                && endpoint.direction == connection.direction
        });
        let mut other_clients = None;
        let listed = candidates.find(|(index, endpoint)| match endpoint.peer {
            Peer::Device(mac) => connection
                .mac
                .map_or(endpoint.address == connection.address, |peer| peer == mac),
            Peer::Name(_) | Peer::Address => endpoint.has_address(connection.address),
            Peer::OtherClients => {
                other_clients = Some(*index);
                false
            }
        });
        listed.map(|(index, _)| index).or(other_clients)
    }

    /// Records that the device has traffic at `now`, and updates [`Self::status`].
    pub fn record_activity(&mut self, now: Time) {
        if self.active_hours == 0 {
            self.started = now.into();
            self.period_start = now.into();
        } else if self.last_active_hour.get_age(now) < HOUR_SECONDS {
            return;
        }
        self.last_active_hour = now.into();
        self.active_hours = self.active_hours.saturating_add(1);
        let elapsed_seconds = self.period_start.get_age(now);
        if elapsed_seconds < PERIOD_SECONDS {
            return;
        }
        let [latest, previous] = self.novelty;
        self.novelty = [0, latest];
        self.period_start =
            (now - Duration::from_secs((elapsed_seconds % PERIOD_SECONDS).into())).into();
        if self.started.get_age(now) < DAY_SECONDS || self.active_hours < MIN_ACTIVE_HOURS {
            return;
        }
        // A laptop is idle for single periods, so an open profile needs two quiet ones.
        let is_quiet = latest <= MAX_STABLE_NOVELTY
            && (previous <= MAX_STABLE_NOVELTY
                || self.status == ProfileStatus::Learning && previous < 4 * MIN_OPEN_NOVELTY);
        if latest.min(previous) >= MIN_OPEN_NOVELTY
            || self.status == ProfileStatus::Learning
                && !is_quiet
                && self.started.get_age(now) >= PENDING_SECONDS
        {
            self.status = ProfileStatus::Open;
        } else if is_quiet {
            self.status = ProfileStatus::Stable;
        }
    }

    /// Prepares a restored profile: it shares its names, and `downtime` does not count as learning.
    pub fn resume(&mut self, names: &mut NameTable, downtime: Duration, now: Time) {
        for endpoint in &mut self.endpoints {
            if let Peer::Name(name) = &mut endpoint.peer {
                *name = names.intern(name);
            }
        }
        if self.status == ProfileStatus::Learning {
            self.started = (self.started.to_time(now) + downtime).min(now).into();
        }
    }

    /// Keeps the recent endpoints that match `cause` out of any restriction, and removes those of
    /// them that never answered.
    pub fn exclude_cause(&mut self, cause: &Cause, now: Time) {
        self.endpoints.retain_mut(|endpoint| {
            let is_recent = !endpoint.is_accepted()
                || u64::from(endpoint.first_seen.get_age(now)) < RUN_UP.as_secs();
            if !is_recent || !endpoint.matches(cause) {
                return true;
            }
            endpoint.flags |= EndpointFlag::Excluded;
            endpoint.has(EndpointFlag::Answered) || cause.peer.is_some() && cause.port.is_some()
        });
    }

    /// Ends the exclusions of a containment. What was pending before stays so.
    pub fn clear_exclusions(&mut self) {
        for endpoint in &mut self.endpoints {
            endpoint.flags -= EndpointFlag::Excluded;
        }
    }

    /// Accepts every endpoint and operation, and the current load, as normal.
    pub fn accept_all(&mut self) {
        for endpoint in &mut self.endpoints {
            endpoint.accept();
            for operation in endpoint
                .details
                .iter_mut()
                .flat_map(|details| &mut details.operations)
            {
                operation.is_accepted = true;
            }
        }
    }

    /// Drops old endpoints and answers, and accepts the pending endpoints that have been harmless.
    pub fn remove_expired(&mut self, is_contained: bool, now: Time) {
        self.answers
            .retain(|answer| answer.time.get_age(now) < ANSWER_TIMEOUT_SECONDS);
        if self.answers.is_empty() {
            self.answers = ThinVec::new();
        }
        if is_contained {
            return;
        }
        self.endpoints.retain_mut(|endpoint| {
            let is_suspicious = !endpoint.flags.is_disjoint(
                EndpointFlag::Excluded
                    | EndpointFlag::BeaconReported
                    | EndpointFlag::UploadReported,
            );
            let is_old = endpoint.first_seen.get_age(now) >= PENDING_SECONDS;
            if endpoint.has(EndpointFlag::Pending) && is_old && !is_suspicious {
                endpoint.accept();
            }
            let timeout = if endpoint.has(EndpointFlag::Excluded) {
                DAY_SECONDS
            } else {
                ENDPOINT_TIMEOUT_SECONDS
            };
            endpoint.last_seen.get_age(now) < timeout
        });
    }
}

/// Whether `port` is a UDP port that no service is known by.
fn is_random_port(transport: Transport, port: u16) -> bool {
    transport == Transport::Udp && !ports::is_udp_service_port(port)
}

impl Endpoint {
    fn has_operations(&self) -> bool {
        self.details
            .as_ref()
            .is_some_and(|details| !details.operations.is_empty())
    }

    fn is_outgoing_on(&self, transport: Transport, port: u16) -> bool {
        self.direction == EndpointDirection::Out && self.transport == transport && self.port == port
    }

    /// Whether `other`, from any profile, stands for the same service of the same peer.
    pub fn is_same_service(&self, other: &Self) -> bool {
        self.port == other.port
            && self.transport == other.transport
            && self.direction == other.direction
            && (self.direction == EndpointDirection::In
                || self.peer == other.peer
                    && (self.peer != Peer::Address || self.address == other.address))
    }

    /// Whether it is outgoing, and carries the traffic that `cause` describes.
    pub fn matches(&self, cause: &Cause) -> bool {
        self.direction == EndpointDirection::Out
            && cause
                .transport
                .is_none_or(|transport| transport == self.transport)
            && cause.port.is_none_or(|port| port == self.port)
            && cause.peer.is_none_or(|peer| self.has_address(peer))
    }

    /// Makes it part of the device's normal behavior.
    pub fn accept(&mut self) {
        self.flags &= EndpointFlag::Remote | EndpointFlag::Answered | EndpointFlag::Asserted;
        if let Some(details) = &mut self.details {
            details.check_ins = CheckIns::default();
        }
        self.details
            .take_if(|details| details.other_addresses.is_empty() && details.operations.is_empty());
    }
}
