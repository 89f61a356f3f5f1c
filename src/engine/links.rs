//! A device's connections, for the map.

use super::{DeviceRef, EndpointView};
use crate::types::endpoint::{EndpointDirection, Transport};

/// The traffic between a device and one service of one peer.
pub struct Link {
    /// The peer's name, or else its address.
    pub peer: String,
    /// The peer's id, if it is a local device.
    pub peer_id: Option<String>,
    /// Such as `tcp/443`.
    pub service: String,
    /// Whether the device is the client.
    pub is_outbound: bool,
    /// The bytes in both directions.
    pub bytes: u64,
}

impl EndpointView {
    /// Returns the peer's name, or else its address.
    pub fn get_peer(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.address)
    }

    /// Returns the transport and the port, such as `tcp/443`.
    pub fn format_service(&self) -> String {
        match self.protocol {
            Transport::Icmp => self.protocol.to_string(),
            protocol => format!("{protocol}/{}", self.port),
        }
    }
}

impl DeviceRef<'_> {
    /// Describes the endpoints of its profile.
    pub fn describe_links(&self) -> Vec<Link> {
        let engine = self.engine;
        let build_link = |endpoint: EndpointView| {
            let peer_name = endpoint.device.as_ref().and_then(|id| {
                let devices = &engine.tracker.devices;
                devices[devices.resolve_identity(&engine.config, id)?]
                    .get_display_name(&engine.config)
            });
            Link {
                peer: peer_name.unwrap_or_else(|| endpoint.get_peer().into()),
                service: endpoint.format_service(),
                is_outbound: endpoint.direction == EndpointDirection::Out,
                bytes: endpoint.bytes_sent.saturating_add(endpoint.bytes_received),
                peer_id: endpoint.device,
            }
        };
        self.describe_endpoints()
            .into_iter()
            .map(build_link)
            .collect()
    }
}
