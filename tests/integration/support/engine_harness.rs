//! Drives an engine with frames that a test builds.

use std::time::Duration;

use edgetrust::config::Config;
use edgetrust::engine::{DeviceView, Engine};
use edgetrust::packet::{
    Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType, TcpFlags,
};
use edgetrust::protocol::SnapPolicy;
use edgetrust::simulate::frames::{self, Host, TransportPayload};
use edgetrust::types::time::Time;

pub const SERVER: Host = Host::numbered(2);

pub struct EngineHarness {
    pub engine: Engine,
    pub now: Time,
    decoder: Decoder,
    snap_policy: SnapPolicy,
    batch: Batch,
}

impl EngineHarness {
    pub fn new(config: &str) -> Self {
        let config = Config::parse(config).unwrap();
        config.validate().unwrap();
        let decoder = Decoder::new(config.tunnel_peers.clone());
        Self {
            snap_policy: SnapPolicy::new(&config.readings),
            engine: Engine::new(config, None),
            now: Time::from_secs(1_750_000_000),
            decoder,
            batch: Batch::default(),
        }
    }

    pub fn advance_ms(&mut self, milliseconds: u64) {
        self.now = self.now + Duration::from_millis(milliseconds);
        self.engine.advance(self.now);
    }

    /// Passes a frame of wire length `length` to the engine, truncated as in live capture.
    pub fn feed(&mut self, link: LinkType, bytes: &[u8], length: usize) {
        let frame = FrameMetadata {
            time: self.now,
            link,
            port: InterfaceId(0),
            direction: Direction::Unknown,
            length: length as u32,
        };
        self.batch.clear();
        self.batch
            .decode_truncated(&mut self.decoder, frame, bytes, |packet, payload| {
                self.snap_policy.get_snap_length(packet, payload)
            });
        self.engine.handle(&Vec::from_iter(self.batch.iter()));
    }

    pub fn send(&mut self, from: Host, to: Host, payload: TransportPayload<'_>) {
        let bytes = frame(from, to, payload);
        self.feed(LinkType::ETHERNET, &bytes, bytes.len());
    }

    /// Completes a TCP handshake, and exchanges one segment in each direction.
    pub fn connect(&mut self, client: Host, server: Host) {
        for (from, to, payload) in build_connection(client, server) {
            self.send(from, to, payload);
        }
    }

    pub fn send_syn(&mut self, from: Host, to: Host) {
        self.send(from, to, TransportPayload::bare(TcpFlags::SYN, 1, 0));
    }

    /// A CoAP POST to `/path`, which is at most 12 bytes.
    pub fn post(&mut self, from: Host, path: &str, payload: &[u8]) {
        let id = (self.now.micros() / 1000) as u16;
        let message = [
            &[0x50, 0x02],
            &id.to_be_bytes(),
            &[0xb0 | path.len() as u8][..],
            path.as_bytes(),
            &[0xff],
            payload,
        ];
        self.send(
            from.with_port(40_000),
            SERVER.with_port(5683),
            TransportPayload::Udp(&message.concat()),
        );
    }

    pub fn device(&self, host: Host) -> DeviceView {
        self.engine
            .list_devices()
            .views()
            .find(|device| device.id == host.mac.to_string())
            .unwrap()
    }
}

pub fn frame(from: Host, to: Host, payload: TransportPayload<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames::build(&mut bytes, from, to, payload);
    bytes
}

/// Returns a TCP handshake and one data segment in each direction.
pub fn build_connection(
    client: Host,
    server: Host,
) -> [(Host, Host, TransportPayload<'static>); 5] {
    let build_data = |seq, ack| TransportPayload::Tcp {
        flags: TcpFlags::ACK,
        seq,
        ack,
        payload: &[0x17; 100],
    };
    [
        (client, server, TransportPayload::bare(TcpFlags::SYN, 1, 0)),
        (
            server,
            client,
            TransportPayload::bare(TcpFlags::SYN_ACK, 1, 2),
        ),
        (client, server, TransportPayload::bare(TcpFlags::ACK, 2, 2)),
        (client, server, build_data(2, 2)),
        (server, client, build_data(2, 102)),
    ]
}
