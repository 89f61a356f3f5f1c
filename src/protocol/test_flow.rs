//! Drives one flow through the decoder, the live snap policy and the inspector, for unit tests.

use std::time::Duration;

use super::{FlowInfo, Inspector, Interest, Observation, SnapPolicy};
use crate::config::Config;
use crate::packet::{Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType, TcpFlags};
use crate::simulate::frames::{self, Host, TransportPayload};
use crate::types::time::Time;

pub const CLIENT: Host = Host::numbered(257);
pub const SERVER: Host = Host::numbered(2);

pub struct TestFlow {
    pub inspector: Inspector,
    pub interest: Interest,
    pub client_port: u16,
    pub is_midstream: bool,
    /// How many bytes of each payload the simulated capture keeps.
    pub captured_bytes: usize,
    /// The next sequence numbers of the server and of the client.
    pub next_seq: [u32; 2],
    /// The credential of each login result so far.
    pub credentials: Vec<Option<u32>>,
    snap_policy: SnapPolicy,
    server_port: u16,
    is_tcp: bool,
    now: Time,
}

impl TestFlow {
    pub fn tcp(server_port: u16) -> Self {
        let config = Config::default();
        Self {
            inspector: Inspector::new(&config),
            interest: Interest::Continue,
            client_port: 50_000,
            is_midstream: false,
            captured_bytes: usize::MAX,
            next_seq: [1000, u32::MAX - 20],
            credentials: Vec::new(),
            snap_policy: SnapPolicy::new(&config.readings),
            server_port,
            is_tcp: true,
            now: Time::ZERO,
        }
    }

    pub fn udp(server_port: u16) -> Self {
        Self {
            is_tcp: false,
            ..Self::tcp(server_port)
        }
    }

    pub fn advance_time(&mut self, duration: Duration) {
        self.now = self.now + duration;
        self.inspector.remove_expired(self.now);
    }

    /// Starts another flow between the same hosts, in the same inspector.
    pub fn reconnect(&mut self) {
        self.client_port += 1;
        self.interest = Interest::Continue;
    }

    /// Moves the client's next sequence number by `offset`, to simulate loss or retransmission.
    pub fn seek_client(&mut self, offset: i32) {
        self.next_seq[1] = self.next_seq[1].wrapping_add_signed(offset);
    }

    pub fn send_from_client(&mut self, payload: &[u8]) -> Vec<String> {
        self.send(true, TcpFlags::PUSH_ACK, payload)
    }

    pub fn send_from_server(&mut self, payload: &[u8]) -> Vec<String> {
        self.send(false, TcpFlags::PUSH_ACK, payload)
    }

    pub fn close(&mut self) -> Vec<String> {
        self.send(true, TcpFlags::FIN_ACK, &[])
    }

    /// Sends one packet, and returns a description of each observation.
    fn send(&mut self, from_client: bool, flags: TcpFlags, payload: &[u8]) -> Vec<String> {
        let hosts = [
            SERVER.with_port(self.server_port),
            CLIENT.with_port(self.client_port),
        ];
        let side = usize::from(from_client);
        let transport = if self.is_tcp {
            TransportPayload::Tcp {
                flags,
                seq: self.next_seq[side],
                ack: self.next_seq[1 - side],
                payload,
            }
        } else {
            TransportPayload::Udp(payload)
        };
        self.next_seq[side] = self.next_seq[side].wrapping_add(payload.len() as u32);
        let mut frame = Vec::new();
        frames::build(&mut frame, hosts[side], hosts[1 - side], transport);
        let metadata = FrameMetadata {
            time: self.now,
            link: LinkType::ETHERNET,
            port: InterfaceId(0),
            direction: Direction::Unknown,
            length: frame.len() as u32,
        };
        frame.truncate(frame.len() - payload.len().saturating_sub(self.captured_bytes));
        let mut batch = Batch::default();
        batch.decode_truncated(
            &mut Decoder::default(),
            metadata,
            &frame,
            |packet, payload| self.snap_policy.get_snap_length(packet, payload),
        );
        let flow = FlowInfo {
            from_initiator: from_client,
            service_port: self.server_port,
            is_midstream: self.is_midstream,
        };
        let mut descriptions = Vec::new();
        if self.interest == Interest::Continue {
            let packet = batch.iter().next().unwrap();
            self.interest = self
                .inspector
                .inspect(packet, flow, self.now, |observation| {
                    if let Observation::LoginResult(result) = &observation {
                        self.credentials.push(result.credential);
                    }
                    descriptions.push(describe_observation(&observation));
                });
        }
        descriptions
    }
}

fn describe_observation(observation: &Observation<'_>) -> String {
    match observation {
        Observation::DhcpRequest(request) => format!(
            "dhcp-request {} xid={} relayed={} {} {:?} {}",
            request.client_mac,
            request.transaction_id,
            request.is_relayed,
            request.host_name.escape_ascii(),
            request.parameter_list,
            request.vendor_class.escape_ascii()
        ),
        Observation::DhcpReply(reply) => format!(
            "dhcp-{:?} {} xid={} {} {:?} {:?}",
            reply.kind,
            reply.client_mac,
            reply.transaction_id,
            reply.address,
            reply.router,
            reply.dns_servers
        ),
        Observation::MdnsHostName(name) => format!("mdns-host-name {}", name.escape_ascii()),
        Observation::DnsQuery(query) => format!("query {} {}", query.name, query.record_type),
        Observation::DnsResponse(response) => format!(
            "response {} rcode={} {:?} ttl={:?} bytes={}",
            response.name,
            response.response_code,
            response.addresses,
            response.ttl,
            response.answer_bytes
        ),
        Observation::ServerName(server) => format!("{:?} {}", server.source, server.name),
        Observation::LoginResult(result) => format!("{} {:?}", result.protocol, result.outcome),
        Observation::Operation(operation) => format!(
            "{}: {} code={} unit={:?} {:?}",
            operation.class, operation.name, operation.code, operation.unit, operation.addresses
        ),
        Observation::Pfcp(message) => format!(
            "{:?} {} {:?} {:?}",
            message.procedure,
            message
                .imsi
                .map(|imsi| imsi.to_string())
                .unwrap_or_default(),
            message.addresses,
            Vec::from_iter(
                message
                    .rules
                    .iter()
                    .map(|rule| (rule.is_access, &rule.tunnels))
            )
        ),
        Observation::DeviceAttribute(attribute) => {
            format!("{} {}", attribute.kind, attribute.value.escape_ascii())
        }
    }
}
