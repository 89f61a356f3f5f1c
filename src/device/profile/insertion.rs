//! Adds an endpoint to a profile: whether it is new behavior, and which entry it evicts.

use thin_vec::ThinVec;

use super::{
    Connection, Endpoint, EndpointFlag, EndpointProfile, HOUR_SECONDS, Load, MAX_ENDPOINTS, Peer,
    is_random_port,
};
use crate::types::endpoint::{EndpointDirection, ProfileStatus, Transport};
use crate::types::ports;
use crate::types::time::Time;

/// A device keeps this many endpoints that have never answered, so that a scan cannot evict the others.
const MAX_UNANSWERED: usize = 16;
/// Further clients of a server share one entry for each port.
const MAX_LISTED_CLIENTS: usize = 32;

impl EndpointProfile {
    #[cold]
    pub(super) fn insert_endpoint(
        &mut self,
        connection: &Connection,
        is_contained: bool,
        now: Time,
    ) -> Option<usize> {
        let count_if = |is_counted: fn(&Endpoint) -> bool| {
            self.endpoints.iter().filter(|e| is_counted(e)).count()
        };
        if !connection.is_answered
            && count_if(|endpoint| !endpoint.has(EndpointFlag::Answered)) >= MAX_UNANSWERED
        {
            let is_idle = |endpoint: &Endpoint| {
                !endpoint.has(EndpointFlag::Answered)
                    && endpoint.last_seen.get_age(now) > HOUR_SECONDS
            };
            let index = self.endpoints.iter().position(is_idle)?;
            self.endpoints.remove(index);
            return self.insert_endpoint(connection, is_contained, now);
        }
        let is_outgoing = connection.direction == EndpointDirection::Out;
        let peer = match (connection.mac, self.find_name(connection.address)) {
            _ if !is_outgoing
                && count_if(|e| e.direction == EndpointDirection::In) >= MAX_LISTED_CLIENTS =>
            {
                Peer::OtherClients
            }
            (Some(mac), _) => Peer::Device(mac),
            (None, Some(name)) if is_outgoing => Peer::Name(name.clone()),
            _ => Peer::Address,
        };
        let mut endpoint = Endpoint {
            address: connection.address,
            transport: connection.transport,
            direction: connection.direction,
            port: connection.port,
            id: 0,
            flags: enumset::EnumSet::empty(),
            first_seen: now.into(),
            last_seen: now.into(),
            bytes_sent: 0,
            bytes_received: 0,
            current_load: Load::default(),
            peak_load: Load::default(),
            details: None,
            peer,
        };
        if is_outgoing && self.status == ProfileStatus::Stable {
            // A further server on a usual port may get as many connections as the others.
            let siblings = self
                .iter_accepted()
                .filter(|other| other.is_outgoing_on(connection.transport, connection.port));
            endpoint.peak_load.connections = siblings
                .map(|other| other.peak_load.connections)
                .max()
                .unwrap_or(0);
        }
        // A server that is replaced keeps its address. Its clients have changed nothing.
        let is_replacement = is_outgoing
            && self.has_accepted(
                connection.address,
                connection.transport,
                connection.port,
                connection.direction,
            );
        let is_contained = is_contained && !is_replacement;
        let is_expected = self.is_expected(&endpoint, connection.is_remote);
        let is_known = is_replacement
            || self
                .endpoints
                .iter()
                .any(|control| control.is_control_channel(connection));
        let is_stable = self.status == ProfileStatus::Stable && !is_known;
        for (flag, is_set) in [
            (EndpointFlag::Remote, connection.is_remote),
            (
                EndpointFlag::Pending,
                is_stable && (is_outgoing || !is_expected),
            ),
            (EndpointFlag::Expected, is_stable && is_expected),
            (EndpointFlag::Excluded, is_contained),
        ] {
            if is_set {
                endpoint.flags |= flag;
            }
        }
        if !is_expected && !is_known && !is_contained {
            self.novelty[0] = self.novelty[0].saturating_add(1);
        }
        let name = endpoint.get_name().cloned();
        let index = self.push_endpoint(endpoint, now)?;
        if let Some(name) = name {
            self.collect_addresses(index, &name);
        }
        Some(index)
    }

    /// Whether the new `endpoint` is of a kind that the profile has already generalized.
    fn is_expected(&self, endpoint: &Endpoint, is_remote: bool) -> bool {
        let Endpoint {
            transport, port, ..
        } = *endpoint;
        if endpoint.direction == EndpointDirection::In {
            return transport == Transport::Icmp
                || is_random_port(transport, port)
                || self.serves(transport, port);
        }
        endpoint.address.is_group()
            || is_remote
                && endpoint.peer == Peer::Address
                && self.uses_unresolved_peers(transport, port)
            || is_random_port(transport, port) && self.uses_random_ports()
    }

    /// Appends `endpoint`. A full profile evicts the least established entry that is not in use.
    fn push_endpoint(&mut self, mut endpoint: Endpoint, now: Time) -> Option<usize> {
        if self.endpoints.len() >= MAX_ENDPOINTS {
            let get_priority = |endpoint: &Endpoint| {
                let active_seconds = endpoint
                    .first_seen
                    .get_age(now)
                    .saturating_sub(endpoint.last_seen.get_age(now));
                let idle_seconds = std::cmp::Reverse(endpoint.last_seen.get_age(now));
                (
                    endpoint.has_operations(),
                    endpoint.is_accepted(),
                    active_seconds >= HOUR_SECONDS,
                    endpoint.peer != Peer::Address,
                    idle_seconds,
                )
            };
            let index = (0..self.endpoints.len())
                .min_by_key(|&index| get_priority(&self.endpoints[index]))?;
            self.endpoints.remove(index);
        }
        while endpoint.id == 0 || self.endpoints.iter().any(|known| known.id == endpoint.id) {
            self.last_id = self.last_id.wrapping_add(1);
            endpoint.id = self.last_id;
        }
        if self.endpoints.len() == self.endpoints.capacity() {
            // `reserve_exact` on a ThinVec still rounds up, so the vector is rebuilt.
            let mut grown =
                ThinVec::with_capacity(self.endpoints.len() + 1 + self.endpoints.len() / 8);
            grown.append(&mut self.endpoints);
            self.endpoints = grown;
        }
        self.endpoints.push(endpoint);
        Some(self.endpoints.len() - 1)
    }

    /// Adds an accepted copy of an endpoint that other devices of the same type have.
    pub fn inherit_endpoint(&mut self, source: &Endpoint, now: Time) {
        if self.endpoints.len() < MAX_ENDPOINTS
            && !self
                .endpoints
                .iter()
                .any(|known| known.is_same_service(source))
        {
            let endpoint = Endpoint {
                id: 0,
                first_seen: now.into(),
                last_seen: now.into(),
                bytes_sent: 0,
                bytes_received: 0,
                current_load: Load::default(),
                ..source.clone()
            };
            self.push_endpoint(endpoint, now);
        }
    }
}

impl Endpoint {
    /// Whether it negotiates the port of `connection`, which differs in each session: a data
    /// connection of FTP, or media after RTSP, SIP or earlier media.
    fn is_control_channel(&self, connection: &Connection) -> bool {
        let is_media = is_random_port(connection.transport, connection.port);
        let negotiates_port = match (self.transport, self.port) {
            (Transport::Tcp, ports::FTP) => {
                connection.transport == Transport::Tcp
                    && !ports::is_system_port(connection.port)
                    && !ports::is_administration_port(connection.port)
            }
            (Transport::Tcp, ports::RTSP | ports::RTSP_ALTERNATE) | (_, ports::SIP) => is_media,
            (transport, port) => {
                is_media
                    && is_random_port(transport, port)
                    && self.direction == connection.direction
            }
        };
        // A device cannot make another local host its client, so a new one counts too.
        let is_local_client =
            self.direction == EndpointDirection::In && !self.has(EndpointFlag::Remote);
        negotiates_port
            && (self.is_accepted() || is_local_client)
            && self.has_address(connection.address)
    }
}
