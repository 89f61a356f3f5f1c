//! The cost of a wrong restriction, and the detection of overlaid attacks, on a real home network.

use std::collections::{BTreeMap, HashSet};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use edgetrust::packet::{
    Batch, Decoder, Direction, FrameMetadata, InterfaceId, LinkType, PacketKind, TcpFlags,
};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::types::address::Mac;
use edgetrust::types::endpoint::Transport;
use edgetrust::types::finding_kind::FindingKind;
use edgetrust::types::time::Time;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::public_data::get_data_path;
use crate::support::engine_harness::{EngineHarness, build_connection, frame};
use crate::support::{Run, write};

const DAY: Duration = Duration::from_secs(86_400);
const TRIAL_COUNT: u64 = 5;

struct Frame {
    time: Time,
    bytes: Vec<u8>,
    length: usize,
    /// Set for a SYN, and for the first datagram of a UDP flow.
    connection: Option<Connection>,
}

#[derive(Clone, Copy)]
struct Connection {
    client: Host,
    server: Host,
    transport: Transport,
}

static FRAMES: LazyLock<Vec<Frame>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let content = Command::new("zcat")
        .arg(get_data_path("traffic/benign-home-week.pcap.gz"))
        .get_output()
        .stdout;
    let mut capture =
        pcap::Capture::from_file(write(directory.path(), "week.pcap", content)).unwrap();
    let (mut decoder, mut batch) = (Decoder::new(Vec::new()), Batch::default());
    let (mut frames, mut udp_flows) = (Vec::new(), HashSet::new());
    while let Ok(pcap::Packet { header, data }) = capture.next_packet() {
        let time =
            Time::from_micros(header.ts.tv_sec as u64 * 1_000_000 + header.ts.tv_usec as u64);
        let metadata = FrameMetadata {
            time,
            link: LinkType::ETHERNET,
            port: InterfaceId(0),
            direction: Direction::Unknown,
            length: header.len,
        };
        batch.clear();
        batch.decode_truncated(&mut decoder, metadata, data, |_, _| 0);
        let connection = batch.iter().next().and_then(|packet| {
            let transport = match packet.kind {
                PacketKind::Tcp
                    if packet.flags.has(TcpFlags::SYN) && !packet.flags.has(TcpFlags::ACK) =>
                {
                    Transport::Tcp
                }
                PacketKind::Udp if packet.dst_port != 67 && udp_flows.insert(packet.flow.0) => {
                    Transport::Udp
                }
                _ => return None,
            };
            let client = Host {
                mac: packet.src_mac,
                addr: packet.src,
                port: packet.src_port,
                hop_limit: 64,
            };
            let server = Host {
                mac: packet.dst_mac,
                addr: packet.dst,
                port: packet.dst_port,
                hop_limit: 55,
            };
            Some(Connection {
                client,
                server,
                transport,
            })
        });
        frames.push(Frame {
            time,
            bytes: data.to_vec(),
            length: header.len as usize,
            connection,
        });
    }
    frames
});

fn feed_frame(harness: &mut EngineHarness, frame: &Frame) {
    harness.now = frame.time;
    harness.feed(LinkType::ETHERNET, &frame.bytes, frame.length);
}

/// Returns the MACs that open TCP connections.
fn list_device_macs() -> Vec<Mac> {
    let connections = FRAMES.iter().filter_map(|frame| frame.connection);
    let mut macs = Vec::from_iter(
        connections
            .filter(|connection| connection.transport == Transport::Tcp)
            .map(|connection| connection.client.mac),
    );
    macs.sort_unstable();
    macs.dedup();
    assert_eq!(macs.len(), 4);
    macs
}

#[test]
#[ignore = "needs the public data"]
fn restriction_on_day_three_passes_later_connections() {
    let mut harness = EngineHarness::new("");
    let (before, after) =
        FRAMES.split_at(FRAMES.partition_point(|frame| frame.time < FRAMES[0].time + 2 * DAY));
    before
        .iter()
        .for_each(|frame| feed_frame(&mut harness, frame));
    let mut counts = BTreeMap::new();
    for mac in list_device_macs() {
        harness
            .engine
            .restrict(&mac.to_string(), None, |_| Ok(()))
            .unwrap();
        counts.insert(mac.to_string(), (0, 0));
    }
    for frame in after {
        if let Some(Connection {
            client,
            server,
            transport,
        }) = frame.connection
            && let Some(block) = harness
                .engine
                .get_blocks()
                .into_iter()
                .find(|block| block.device == client.mac.to_string())
        {
            let is_allowed = block
                .restriction
                .unwrap()
                .allowed
                .iter()
                .any(|rule| rule.matches(transport, client.port, (server.addr, server.port)));
            let (passed, total) = counts.get_mut(&block.device).unwrap();
            *passed += u32::from(is_allowed);
            *total += 1;
            if !is_allowed {
                eprintln!(
                    "dropped: {} to {} {transport} port {}",
                    block.device, server.addr, server.port
                );
            }
        }
        feed_frame(&mut harness, frame);
    }
    eprintln!("passed and total connections: {counts:?}");
    assert!(
        counts
            .values()
            .all(|&(passed, total)| total > 0 && 100 * passed >= 99 * total)
    );
}

/// The frames of one attack by one device.
struct Attack {
    frames: Vec<Frame>,
    deadline: Time,
}

impl Attack {
    fn add_frame(&mut self, time: Time, (from, to, payload): (Host, Host, TransportPayload<'_>)) {
        let bytes = frame(from, to, payload);
        self.frames.push(Frame {
            time,
            length: bytes.len(),
            bytes,
            connection: None,
        });
    }

    fn add_connection(&mut self, time: Time, client: Host, server: Host) {
        for segment in build_connection(client, server) {
            self.add_frame(time, segment);
        }
    }
}

fn build_dns_query(rng: &mut StdRng, label_length: u8, record_type: u8) -> Vec<u8> {
    let mut query = vec![
        rng.random(),
        rng.random(),
        1,
        0,
        0,
        1,
        0,
        0,
        0,
        0,
        0,
        0,
        label_length,
    ];
    query.extend((0..label_length).map(|_| rng.random_range(b'a'..=b'z')));
    query.extend(b"\x07example\x03net\0\0");
    query.extend([record_type, 0, 1]);
    query
}

fn build_attack(kind: FindingKind, mac: Mac, start: Time, rng: &mut StdRng) -> Attack {
    let find_latest = |ports: &[u16]| {
        let connections = FRAMES
            .iter()
            .rev()
            .filter(|frame| frame.time < start)
            .filter_map(|frame| frame.connection);
        connections
            .into_iter()
            .find(|connection| {
                connection.client.mac == mac && ports.contains(&connection.server.port)
            })
            .unwrap()
    };
    let Connection { client, server, .. } = find_latest(&[443, 1883, 8883]);
    let new_server = server
        .remote(rng.random_range(0..700))
        .with_port([443, 443, 8080, 4444][rng.random_range(0..4)]);
    let get_time = |seconds: f64| start + Duration::from_secs_f64(seconds);
    let mut attack = Attack {
        frames: Vec::new(),
        deadline: get_time(30.0),
    };
    match kind {
        FindingKind::Beacon => {
            let (period, jitter) = (
                rng.random_range(1.7..8.2_f64).exp(),
                rng.random_range(0.0..0.3),
            );
            let mut seconds = 0.0;
            for port in 20_000..20_010 {
                attack.add_connection(get_time(seconds), client.with_port(port), new_server);
                attack.deadline = get_time(seconds + 10.0);
                seconds += period * (1.0 + jitter * rng.random_range(-1.0..1.0));
            }
        }
        FindingKind::Exfiltration => {
            let packet_rate = rng.random_range(70..700_u32);
            attack.add_connection(start, client.with_port(20_000), new_server);
            for index in 0..30 * packet_rate {
                let payload = TransportPayload::Tcp {
                    flags: TcpFlags::ACK,
                    seq: 102 + 1400 * index,
                    ack: 102,
                    payload: &[0x17; 1400],
                };
                attack.add_frame(
                    get_time(f64::from(index) / f64::from(packet_rate)),
                    (client.with_port(20_000), new_server, payload),
                );
            }
        }
        FindingKind::DnsTunnel => {
            let resolver = find_latest(&[53]).server;
            let (label_length, record_type) = (
                rng.random_range(30..64),
                [1, 10, 16][rng.random_range(0..3)],
            );
            let interval = rng.random_range(0.1..5.0);
            for index in 0..100 {
                let query = build_dns_query(rng, label_length, record_type);
                let response = [&query[..2], &[0x81, 0x80], &query[4..]].concat();
                attack.deadline = get_time(interval * f64::from(index));
                attack.add_frame(
                    attack.deadline,
                    (
                        client.with_port(20_000 + index),
                        resolver,
                        TransportPayload::Udp(&query),
                    ),
                );
                attack.add_frame(
                    attack.deadline,
                    (
                        resolver,
                        client.with_port(20_000 + index),
                        TransportPayload::Udp(&response),
                    ),
                );
            }
        }
        _ => {
            let connection_rate = rng.random_range(20..300_u16);
            let target = if rng.random() { server } else { new_server };
            for index in 0..30 * connection_rate {
                attack.add_connection(
                    get_time(f64::from(index) / f64::from(connection_rate)),
                    client.with_port(20_000 + index),
                    target,
                );
            }
        }
    }
    attack
}

/// Overlays one attack on each device, and returns how many are reported as `kind` by their deadlines.
fn count_detections(kind: FindingKind, seed: u64) -> usize {
    let mut rng = StdRng::seed_from_u64(seed);
    let attacks = Vec::from_iter(list_device_macs().into_iter().map(|mac| {
        let start = FRAMES[0].time + DAY.mul_f64(rng.random_range(2.0..6.5));
        (mac, start, build_attack(kind, mac, start, &mut rng))
    }));
    let mut frames = Vec::from_iter(
        FRAMES
            .iter()
            .chain(attacks.iter().flat_map(|(.., attack)| &attack.frames)),
    );
    frames.sort_by_key(|frame| frame.time);
    let mut harness = EngineHarness::new("");
    let mut events = Vec::new();
    for frame in frames {
        feed_frame(&mut harness, frame);
        events.extend(harness.engine.poll_events());
    }
    let detected = attacks.iter().filter(|(mac, start, attack)| {
        let interval = start.micros() as f64 / 1e6..=attack.deadline.micros() as f64 / 1e6;
        let mut own_events = events
            .iter()
            .filter(|event| event.device == mac.to_string());
        let is_detected = own_events
            .clone()
            .any(|event| event.concern == Some(kind) && interval.contains(&event.time));
        if !is_detected {
            let next = own_events
                .find(|event| event.time >= *interval.start())
                .map(|event| (event.time, &event.reason));
            eprintln!("missed {kind:?} by {mac} in {interval:?}; next event: {next:?}");
        }
        is_detected
    });
    detected.count()
}

#[test]
#[ignore = "needs the public data"]
fn overlaid_attacks_are_reported() {
    let kinds = [
        FindingKind::Beacon,
        FindingKind::Exfiltration,
        FindingKind::DnsTunnel,
        FindingKind::Flood,
    ];
    let counts = kinds.map(|kind| {
        (0..TRIAL_COUNT)
            .map(|seed| count_detections(kind, 100 * kind as u64 + seed))
            .sum::<usize>()
    });
    eprintln!("detected of {} each: {kinds:?} {counts:?}", 4 * TRIAL_COUNT);
    assert!(100 * counts.iter().sum::<usize>() as u64 >= 95 * 16 * TRIAL_COUNT);
}
