//! A simulated device's MQTT connection and CoAP endpoint, which all of its sensors share.

use super::frames::{Host, TransportPayload};
use super::network::{Connection, LATENCY, Network, SERVER};
use crate::types::ports;
use crate::types::time::Time;

const COAP_SOURCE_PORT: u16 = 49_152;
const COAP_NON_CONFIRMABLE_POST: [u8; 2] = [0x50, 0x02];
/// The option deltas of Uri-Path and of a following one-byte Content-Format.
const COAP_URI_PATH: u8 = 0xb0;
const COAP_CONTENT_FORMAT: u8 = 0x11;
const COAP_PAYLOAD_MARKER: u8 = 0xff;
/// An MQTT 3.1.1 CONNECT up to its client identifier of 13 bytes.
const MQTT_CONNECT: &[u8] = b"\x10\x19\0\x04MQTT\x04\x02\0\x3c\0\x0d";
const MQTT_CONNACK: &[u8] = b"\x20\x02\0\0";
const MQTT_PUBLISH: u8 = 0x30;

/// The transport state of one device.
pub struct Uplink {
    host: Host,
    connection: Option<Connection>,
    /// The earliest time for the next segment, which keeps the connection's segments in order.
    ready_time: Time,
    message_id: u16,
    buffer: Vec<u8>,
}

impl Uplink {
    /// Creates an uplink that is not connected yet.
    pub fn new(host: Host) -> Self {
        Self {
            host,
            connection: None,
            ready_time: Time::ZERO,
            message_id: 0,
            buffer: Vec::new(),
        }
    }

    /// Returns a number that is unique to the device.
    pub fn get_device_number(&self) -> u32 {
        self.host.mac.bits() as u32
    }

    /// Sends a non-confirmable CoAP POST, unless `is_lost`. `path` is one level of under 13 bytes.
    pub fn post(
        &mut self,
        net: &mut Network,
        time: Time,
        path: &str,
        content_format: u8,
        payload: &[u8],
        is_lost: bool,
    ) {
        self.message_id = self.message_id.wrapping_add(1);
        if is_lost {
            return;
        }
        self.buffer.clear();
        self.buffer.extend(COAP_NON_CONFIRMABLE_POST);
        self.buffer.extend(self.message_id.to_be_bytes());
        self.buffer.push(COAP_URI_PATH | path.len() as u8);
        self.buffer.extend_from_slice(path.as_bytes());
        self.buffer
            .extend([COAP_CONTENT_FORMAT, content_format, COAP_PAYLOAD_MARKER]);
        self.buffer.extend_from_slice(payload);
        net.send(
            time,
            self.host.with_port(COAP_SOURCE_PORT),
            SERVER.with_port(ports::COAP),
            TransportPayload::Udp(&self.buffer),
        );
    }

    /// Publishes over MQTT, and connects first if necessary.
    pub fn publish(&mut self, net: &mut Network, time: Time, topic: &str, payload: &[u8]) {
        if self.connection.is_none() {
            self.connection = Connection::open(net, time, self.host, SERVER.with_port(ports::MQTT));
            let connect = [
                MQTT_CONNECT,
                format!("sensor-{:06x}", self.get_device_number()).as_bytes(),
            ]
            .concat();
            if let Some(connection) = &mut self.connection {
                connection.send_request(net, time + 3 * LATENCY, &connect, MQTT_CONNACK);
            }
            self.ready_time = time + 5 * LATENCY;
        }
        let time = time.max(self.ready_time);
        self.buffer.clear();
        write_publish(&mut self.buffer, topic, payload);
        // A quarantine ends the connection.
        self.connection
            .take_if(|connection| !connection.send_request(net, time, &self.buffer, &[]));
    }
}

/// Appends an MQTT PUBLISH of under 16 KiB to `out`.
pub fn write_publish(out: &mut Vec<u8>, topic: &str, payload: &[u8]) {
    let length = size_of::<u16>() + topic.len() + payload.len();
    let low = (length & 0x7f) as u8;
    match (length >> 7) as u8 {
        0 => out.extend([MQTT_PUBLISH, low]),
        high => out.extend([MQTT_PUBLISH, low | 0x80, high]),
    }
    out.extend((topic.len() as u16).to_be_bytes());
    out.extend_from_slice(topic.as_bytes());
    out.extend_from_slice(payload);
}
