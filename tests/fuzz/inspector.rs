//! One fuzz target for each parser of the inspector.

use edgetrust::config::Config;
use edgetrust::packet::TunnelId;
use edgetrust::packet::{
    Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType, TcpFlags,
};
use edgetrust::protocol::{
    DeviceAttribute, FlowInfo, Inspector, Observation, get_registrable_domain,
};
use edgetrust::simulate::frames::TransportPayload;
use edgetrust::simulate::pfcp::Session;
use edgetrust::types::time::Time;
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::quic::Version;

use crate::engine_harness::{SERVER, frame as build_frame};
use crate::{DEVICE, PACKET_SEPARATOR, iter_packets};

/// The bits of a packet's control byte. The high four bits are a signed sequence number offset.
const FROM_SERVER: u8 = 0x01;
const TRUNCATED: u8 = 0x02;
const CLOSING: u8 = 0x04;
const MIDSTREAM: u8 = 0x08;
/// The maximum state of one flow: two directions with one maximum message each.
const MAX_FLOW_STATE_BYTES: usize = 140 << 10;

const CLIENT_HELLO: &[u8] =
    b"\x01\0\0\x37\x03\x030123456789abcdef0123456789abcdef\0\0\x02\x13\x01\x01\0\
    \0\x0c\0\0\0\x08\0\x06\0\0\x03a.b";
const DNS_QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\x01b\0\0\x01\0\x01";
const DNS_RESPONSE: &[u8] = b"\0\x01\x81\x80\0\x01\0\x02\0\0\0\0\x01a\x01b\0\0\x01\0\x01\
    \xc0\x0c\0\x05\0\x01\0\0\0\x09\0\x02\xc0\x0e\xc0\x0e\0\x01\0\x01\0\0\0\x09\0\x04\x0a\0\0\x02";

pub struct Target {
    port: u16,
    is_tcp: bool,
    /// A valid exchange. The payloads alternate between client and server.
    seed: Vec<Vec<u8>>,
}

pub fn find_target(name: &str) -> Option<Target> {
    const TCP: bool = true;
    const UDP: bool = false;
    let build_dhcp = |opcode: u8, options: &[u8]| {
        [
            &[opcode][..],
            &[0; 27],
            &DEVICE.mac.octets(),
            &[0; 202],
            b"c\x82Sc",
            options,
        ]
        .concat()
    };
    let session = Session {
        id: 1,
        imsi: Some("001010000000001".into()),
        dnn: "internet",
        addresses: vec![DEVICE.addr, DEVICE.at_v6(1).addr],
        tunnels: vec![TunnelId {
            receiver: SERVER.addr,
            teid: 1,
        }],
    };
    let [pfcp_request, pfcp_response] = session.encode_establishment();
    let (port, is_tcp, seed): (u16, bool, &[&[u8]]) = match name {
        "bacnet" => (47_808, UDP, &[b"\x81\x0a\0\x11\x01\x04\0\x05\x01\x0f\x0c\0\0\0\x07\x19\x55"]),
        "dhcp" => (67, UDP, &[&build_dhcp(1, b"\x0c\x01a\x37\x01\x03\xff"), &build_dhcp(2, b"\x35\x01\x05\x06\x04abcd")]),
        "dnp3" => (20_000, TCP, &[b"\x05\x64\x0b\xc4\x03\0\x04\0\xef\x7a\xc1\xc1\x01\x3c\x02\x06\xb5\x76"]),
        "dns" => (53, UDP, &[DNS_QUERY, DNS_RESPONSE]),
        "dns-tcp" => (53, TCP, &[&[b"\0\x15", DNS_QUERY].concat(), &[b"\0\x33", DNS_RESPONSE].concat()]),
        "ethernet-ip" => (44_818, TCP, &[&[&b"\x6f\0\x1e\0"[..], &[0; 26], b"\x02\0\0\0\0\0\xb2\0\x0e\0\x0a\x01\x20\x02\x01\0\x04\0\x52\x02\x20\x06\x24\x01"].concat()]),
        "ftp" => (21, TCP, &[b"USER a\r\nPASS b\r\n", b"220 ftp\r\n331 a\r\n530 b\r\n"]),
        "http" => (80, TCP, &[b"GET / HTTP/1.1\r\nHost: a.b:1\r\nAuthorization: Basic a\r\n\r\n", b"HTTP/1.1 401 a\r\nServer: b\r\n\r\n"]),
        "iec104" => (2404, TCP, &[b"\x68\x0e\x02\0\x02\0\x2d\x01\x06\0\x0a\0\x01\x02\0\x01"]),
        "mdns" => (5353, UDP, &[DNS_QUERY, &[DNS_RESPONSE, b"\x02_a\x04_tcp\0\0\x10\0\x01\0\0\0\x09\0\x05\x04md=a"].concat()]),
        "modbus-operations" => (502, TCP, &[b"\0\x01\0\0\0\x06\x07\x03\0\x0a\0\x05"]),
        "mqtt-login" => (1883, TCP, &[b"\x10\x13\0\x04MQTT\x04\xc2\0\x3c\0\x01a\0\x01u\0\x01p", b"\x20\x02\0\x05"]),
        "pfcp" => (8805, UDP, &[&pfcp_request, &pfcp_response]),
        "quic" => (443, UDP, &[&[b"\x06\0\x3b", CLIENT_HELLO].concat()]),
        "s7" => (102, TCP, &[b"\x03\0\0\x1f\x02\xf0\x80\x32\x01\0\0\0\x01\0\x0e\0\0\x05\x01\x12\x0a\x10\x02\0\x01\0\x09\x84\0\0\0"]),
        "ssdp" => (1900, UDP, &[b"NOTIFY * HTTP/1.1\r\nNT: urn:a\r\nSERVER: b\r\n\r\n"]),
        "ssh" => (22, TCP, &[b"SSH-", b"SSH-", b"a", &[0; 200], b"a", &[0; 44], b"a", &[0; 52], b"a", &[0; 28]]),
        "telnet" => (23, TCP, &[b"\xff\xfb\x01", b"login: ", b"a\r", b"Password: ", b"b\r", b"Login incorrect\n# "]),
        "tls" => (443, TCP, &[&[b"\x16\x03\x01\0\x3b", CLIENT_HELLO].concat()]),
        _ => return None,
    };
    let seed = seed.iter().map(|payload| payload.to_vec()).collect();
    Some(Target { port, is_tcp, seed })
}

impl Target {
    pub fn encode_seed(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (index, payload) in self.seed.iter().enumerate() {
            bytes.extend([PACKET_SEPARATOR, index as u8 & FROM_SERVER]);
            bytes.extend(payload);
        }
        bytes
    }

    pub fn fuzz_flow(&self, bytes: &[u8]) {
        let mut inspector = Inspector::new(&Config::default());
        let hosts = [DEVICE.with_port(40_000), SERVER.with_port(self.port)];
        let mut next_seq = [u32::MAX - 30, 0];
        for (index, (control, payload)) in iter_packets(bytes).enumerate() {
            let side = usize::from(control & FROM_SERVER);
            let is_quic = !self.is_tcp && self.port == 443 && side == 0;
            let payload = if is_quic {
                &encrypt_quic_initial(payload)
            } else {
                payload
            };
            let transport = if self.is_tcp {
                TransportPayload::Tcp {
                    flags: if control & CLOSING == 0 {
                        TcpFlags::PUSH_ACK
                    } else {
                        TcpFlags::FIN_ACK
                    },
                    seq: next_seq[side].wrapping_add_signed((control.cast_signed() >> 4).into()),
                    ack: 1,
                    payload,
                }
            } else {
                TransportPayload::Udp(payload)
            };
            next_seq[side] = next_seq[side].wrapping_add(payload.len() as u32);
            let mut frame = build_frame(hosts[side], hosts[1 - side], transport);
            let metadata = FrameMetadata {
                time: Time::from_secs(index as u64),
                link: LinkType::ETHERNET,
                port: InterfaceId(0),
                direction: Direction::Unknown,
                length: frame.len() as u32,
            };
            if control & TRUNCATED != 0 {
                frame.truncate(frame.len() - payload.len() / 2);
            }
            let mut batch = Batch::default();
            batch.decode_copy(&mut Decoder::default(), metadata, &frame);
            let flow = FlowInfo {
                from_initiator: side == 0,
                service_port: self.port,
                is_midstream: control & MIDSTREAM != 0,
            };
            for packet in batch.iter() {
                inspector.inspect(packet, flow, metadata.time, check_observation);
            }
            assert!(inspector.get_state_bytes() <= MAX_FLOW_STATE_BYTES);
        }
    }
}

fn check_observation(observation: Observation<'_>) {
    let name = match observation {
        Observation::DnsQuery(query) => query.name,
        Observation::DnsResponse(response) => response.name,
        Observation::ServerName(server) => server.name,
        Observation::DeviceAttribute(attribute) => {
            assert!((1..=DeviceAttribute::MAX_VALUE_BYTES).contains(&attribute.value.len()));
            return;
        }
        Observation::Operation(operation) => {
            assert!(operation.addresses.is_none_or(|range| !range.is_empty()));
            return;
        }
        _ => return,
    };
    assert!(
        name.bytes()
            .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase())
    );
    assert!(name.ends_with(get_registrable_domain(name)));
}

/// Encrypts `frames`, so that mutations reach the frame parser. Server packets stay unencrypted.
fn encrypt_quic_initial(frames: &[u8]) -> Vec<u8> {
    const TAG_BYTES: usize = 16;
    let suite = TLS13_AES_128_GCM_SHA256
        .tls13()
        .unwrap()
        .quic_suite()
        .unwrap();
    let keys = suite.keys(b"id", rustls::Side::Client, Version::V1).local;
    let mut payload = frames.to_vec();
    payload.resize(frames.len().max(1200), 0);
    let length = (0x4000 | (1 + payload.len() + TAG_BYTES) as u16).to_be_bytes();
    let mut header = [&b"\xc0\0\0\0\x01\x02id\0\0"[..], &length, &[0]].concat();
    let tag = keys
        .packet
        .encrypt_in_place(0, &header, &mut payload)
        .unwrap();
    let [flags, .., packet_number] = &mut header[..] else {
        unreachable!();
    };
    keys.header
        .encrypt_in_place(&payload[3..19], flags, std::slice::from_mut(packet_number))
        .unwrap();
    [&header, &payload, tag.as_ref()].concat()
}
