//! A device's endpoint profile, for `explain` and the console.

use serde::{Deserialize, Serialize};

use super::DeviceRef;
use crate::device::profile::{Endpoint, EndpointProfile, Peer};
use crate::types::endpoint::{EndpointDirection, ProfileStatus, Transport};

/// One endpoint. Times are Unix seconds, and bytes are those of payloads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointView {
    /// The registrable domain of a remote peer.
    pub name: Option<String>,
    /// The peer's latest address.
    pub address: String,
    pub protocol: Transport,
    pub port: u16,
    pub direction: EndpointDirection,
    /// The names of the industrial operations that it has carried.
    pub operations: Vec<String>,
    pub first_seen: f64,
    pub last_seen: f64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// The id of a local peer.
    pub device: Option<String>,
    /// Whether it, or one of its operations, awaits `approve`.
    pub pending: bool,
}

impl DeviceRef<'_> {
    fn get_profile(&self) -> Option<&EndpointProfile> {
        self.engine.tracker.monitor.get_profile(self.device.id)
    }

    /// Returns the status of its profile.
    pub fn get_profile_status(&self) -> ProfileStatus {
        self.get_profile()
            .map(|profile| profile.status)
            .unwrap_or_default()
    }

    /// Describes its endpoints, oldest first.
    pub fn describe_endpoints(&self) -> Vec<EndpointView> {
        let endpoints = self
            .get_profile()
            .map_or(&[][..], EndpointProfile::endpoints);
        endpoints
            .iter()
            .map(|endpoint| self.describe_endpoint(endpoint))
            .collect()
    }

    fn describe_endpoint(&self, endpoint: &Endpoint) -> EndpointView {
        let clock = &self.engine.clock;
        let devices = &self.engine.tracker.devices;
        let operations = endpoint
            .details
            .as_ref()
            .map_or(&[][..], |details| &details.operations);
        EndpointView {
            name: endpoint.get_name().map(ToString::to_string),
            address: endpoint.address.to_string(),
            protocol: endpoint.transport,
            port: endpoint.port,
            direction: endpoint.direction,
            operations: operations
                .iter()
                .map(|operation| operation.name.to_string())
                .collect(),
            first_seen: clock
                .wall(endpoint.first_seen.to_time(clock.now()))
                .secs_f64(),
            last_seen: clock
                .wall(endpoint.last_seen.to_time(clock.now()))
                .secs_f64(),
            bytes_sent: endpoint.bytes_sent,
            bytes_received: endpoint.bytes_received,
            device: match endpoint.peer {
                Peer::Device(mac) => Some(mac.to_string()),
                _ => devices
                    .find_owner(endpoint.address)
                    .map(|owner| devices.format_id(owner)),
            },
            pending: !endpoint.is_accepted()
                || operations.iter().any(|operation| !operation.is_accepted),
        }
    }
}
