//! The protocols that carry sensor readings, and their configured ports.
//!
//! Only what a device itself reports is a reading. A broker's forwarded copy, a retransmission and
//! a write to a register are not.

use super::{coap, modbus, mqtt};
use crate::config;
use crate::packet::{Packet, PacketKind};

/// A protocol that carries sensor readings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Protocol {
    /// MQTT 3.1, 3.1.1 or 5.
    Mqtt,
    /// CoAP over UDP.
    Coap,
    /// Modbus/TCP.
    Modbus,
    /// Any of the other protocols inside TLS or DTLS.
    Encrypted,
    /// BACnet/IP.
    Bacnet,
}

/// The role of a payload in a request-response exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    /// A message that requires a response.
    Request,
    /// A response other than [`Self::Failure`].
    Response,
    /// A response that reports an error of the server itself.
    Failure,
}

impl Protocol {
    /// Returns the role of `payload`, or `None` if it is neither a request nor a response.
    #[inline]
    pub fn classify_message(self, payload: &[u8], to_server: bool) -> Option<MessageKind> {
        match self {
            Self::Mqtt => mqtt::classify_message(payload, to_server),
            Self::Coap => coap::classify_message(payload),
            Self::Modbus => modbus::classify_message(payload, to_server),
            Self::Bacnet | Self::Encrypted => None,
        }
    }

    /// Whether payloads in this direction hold their sender's own readings.
    #[inline]
    pub fn carries_readings(self, to_server: bool) -> bool {
        match self {
            Self::Coap | Self::Bacnet => true,
            Self::Mqtt | Self::Encrypted => to_server,
            Self::Modbus => !to_server,
        }
    }

    /// Whether the receiver's session needs `payload` to interpret its own response.
    #[inline]
    pub fn is_read_request(self, payload: &[u8], to_server: bool) -> bool {
        match self {
            Self::Coap => coap::is_query(payload),
            Self::Modbus => to_server && !payload.is_empty(),
            Self::Mqtt | Self::Bacnet | Self::Encrypted => false,
        }
    }
}

/// The [`Protocol`] of each configured port, indexed by port number.
#[derive(Clone, Default)]
pub struct ProtocolPortMap {
    tcp: Vec<Option<Protocol>>,
    udp: Vec<Option<Protocol>>,
}

impl ProtocolPortMap {
    /// Creates the map for the ports in `config`.
    pub fn new(config: &config::Readings) -> Self {
        let mut map = Self::default();
        add_ports(&mut map.tcp, &config.mqtt_ports, Protocol::Mqtt);
        add_ports(&mut map.udp, &config.coap_ports, Protocol::Coap);
        add_ports(&mut map.tcp, &config.modbus_ports, Protocol::Modbus);
        add_ports(&mut map.udp, &config.bacnet_ports, Protocol::Bacnet);
        add_ports(&mut map.tcp, &config.encrypted_ports, Protocol::Encrypted);
        add_ports(&mut map.udp, &config.encrypted_ports, Protocol::Encrypted);
        map
    }

    /// Returns the packet's protocol, and whether its destination is the server's port.
    #[inline]
    pub fn classify(&self, packet: &Packet) -> Option<(Protocol, bool)> {
        let table = match packet.kind {
            PacketKind::Tcp => &self.tcp,
            PacketKind::Udp => &self.udp,
            _ => return None,
        };
        let get_protocol = |port| *table.get(usize::from(port))?;
        match get_protocol(packet.dst_port) {
            Some(protocol) => Some((protocol, true)),
            None => Some((get_protocol(packet.src_port)?, false)),
        }
    }
}

/// Assigns `protocol` to each of `ports` that has none yet.
fn add_ports(table: &mut Vec<Option<Protocol>>, ports: &[u16], protocol: Protocol) {
    for &port in ports {
        let index = usize::from(port);
        table.resize(table.len().max(index + 1), None);
        table[index].get_or_insert(protocol);
    }
}
