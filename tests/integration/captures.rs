//! Captures as people take them: compressed, in subdirectories, on all interfaces, with clock steps.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use edgetrust::capture::PcapWriter;
use edgetrust::packet::{LinkType, TcpFlags};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::types::time::Time;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::engine_harness::{SERVER, frame};
use crate::support::{Run, edgetrust, find_events, get_array, write};

const START: Time = Time::from_secs(1_750_000_000);
const ETHERNET_HEADER_BYTES: usize = 14;

type Frames = Vec<(Time, Vec<u8>)>;

fn write_capture(directory: &Path, name: &str, link: LinkType, frames: &Frames) -> PathBuf {
    let mut writer = PcapWriter::new(Vec::new(), link).unwrap();
    for (time, bytes) in frames {
        writer.write(*time, bytes, bytes.len() as u32).unwrap();
    }
    write(directory, name, writer.into_inner())
}

fn replay_frames(link: LinkType, frames: &Frames, flags: &str) -> Value {
    let directory = TempDir::new().unwrap();
    edgetrust(&format!("replay {flags}"))
        .arg(write_capture(directory.path(), "capture", link, frames))
        .expect_json()
}

/// Returns one frame every 2 s from each of 8 devices, for the devices that `get_delay` delays.
fn build_heartbeats(get_delay: impl Fn(u32, u32) -> Option<u64>) -> Frames {
    let mut frames = Vec::new();
    for round in 0..600 {
        for device in 0..8 {
            let bytes = frame(
                Host::numbered(257 + device).with_port(9),
                SERVER.with_port(9),
                TransportPayload::Udp(b"x"),
            );
            let time = START + Duration::from_millis((2000 * round + 250 * device).into());
            frames.extend(
                get_delay(device, round).map(|delay| (time + Duration::from_secs(delay), bytes)),
            );
        }
    }
    frames
}

fn compress_file(tool: &str, path: &Path) -> Vec<u8> {
    let output = Command::new(tool).arg("-c").arg(path).output().unwrap();
    assert!(output.status.success(), "{tool} failed");
    output.stdout
}

#[test]
fn compressed_captures_are_read_in_subdirectories() {
    let directory = TempDir::new().unwrap();
    let frames = build_heartbeats(|_, _| Some(0));
    let root = directory.path().join("captures");
    let mut subdirectory = root.clone();
    for (tool, part) in ["xz", "zstd", "gzip"].into_iter().zip(frames.chunks(1600)) {
        let plain = write_capture(
            directory.path(),
            "plain",
            LinkType::ETHERNET,
            &part.to_vec(),
        );
        // Two concatenated members, as parallel compressors write.
        let bytes = fs::read(plain).unwrap();
        let members = bytes
            .chunks(bytes.len() / 2 + 1)
            .flat_map(|half| compress_file(tool, &write(directory.path(), "half", half)));
        subdirectory.push("day");
        fs::create_dir_all(&subdirectory).unwrap();
        write(&subdirectory, "part", Vec::from_iter(members));
    }
    std::os::unix::fs::symlink(&root, subdirectory.join("loop")).unwrap();
    let summary = edgetrust("replay").arg(&root).expect_json();
    assert_eq!(summary["packets"], frames.len());
    assert!(
        summary["warnings"]
            .to_string()
            .contains("link to a directory")
    );
}

#[test]
fn truncated_compressed_capture_gives_warning() {
    let directory = TempDir::new().unwrap();
    let plain = directory.path().join("plain");
    edgetrust("simulate healthy -o").arg(&plain).expect_stdout();
    for tool in ["xz", "zstd"] {
        let bytes = compress_file(tool, &plain);
        let summary = edgetrust("replay")
            .arg(write(
                directory.path(),
                "cut",
                &bytes[..bytes.len() * 9 / 10],
            ))
            .expect_json();
        assert!(summary["packets"].as_u64().unwrap() > 1000, "{tool}");
        assert!(
            summary["warnings"]
                .to_string()
                .contains("read up to the cut"),
            "{tool}"
        );
    }
}

#[test]
fn unsupported_compression_is_named_in_error() {
    for (magic, name) in [
        (&b"BZh91AY&SY"[..], "bzip2"),
        (b"\x04\x22\x4d\x18\x64\x40\xa7", "lz4"),
    ] {
        let directory = TempDir::new().unwrap();
        write_capture(
            directory.path(),
            "plain",
            LinkType::ETHERNET,
            &build_heartbeats(|_, _| Some(0)),
        );
        let file = write(directory.path(), "compressed", magic);
        for path in [directory.path(), &file] {
            let output = edgetrust("replay").arg(path).output().unwrap();
            assert_eq!(output.status.code(), Some(1));
            assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("{name} -d")));
        }
    }
}

#[test]
fn clock_step_makes_no_device_silent() {
    for step in [8, 20, 100_000] {
        let frames = build_heartbeats(|_, round| Some(step * u64::from(round / 250)));
        let summary = replay_frames(LinkType::ETHERNET, &frames, "");
        assert!(
            find_events(&summary, "silent").is_empty(),
            "step of {step} s"
        );
    }
}

#[test]
fn silence_reason_excludes_capture_gap() {
    let frames = build_heartbeats(|device, round| match round {
        ..400 => Some(0),
        _ => (device > 0).then_some(400_000),
    });
    let summary = replay_frames(LinkType::ETHERNET, &frames, "");
    let events = find_events(&summary, "silent");
    assert_eq!(events.len(), 1);
    let reason = events[0]["reason"].as_str().unwrap();
    let seconds: f32 = reason.split(' ').nth(3).unwrap().parse().unwrap();
    assert!((9.0..11.0).contains(&seconds), "{reason}");
}

#[test]
fn mpls_over_ppp_has_device() {
    let ethernet = frame(
        Host::numbered(257).with_port(9),
        SERVER.with_port(9),
        TransportPayload::Udp(b"x"),
    );
    let ppp = [
        b"\xff\x03\x02\x81\0\x01\x01\x40",
        &ethernet[ETHERNET_HEADER_BYTES..],
    ]
    .concat();
    let summary = replay_frames(LinkType::PPP, &vec![(START, ppp)], "");
    assert_eq!(summary["devices"][0]["id"], "10.0.1.1");
}

#[test]
fn unsupported_link_type_is_only_warning() {
    let summary = replay_frames(LinkType(147), &vec![(START, vec![0; 60])], "");
    let warnings = get_array(&summary["warnings"]);
    assert!(
        warnings.len() == 1 && warnings[0].to_string().contains("link type 147"),
        "{warnings:?}"
    );
}

/// The frames of a bridging NAT gateway, as its bridge and as the `any` interface show them.
struct GatewayCapture {
    link: LinkType,
    time: Time,
    bridge_frames: Frames,
    any_frames: Frames,
}

impl GatewayCapture {
    const BRIDGE: Host = Host::numbered(1);
    const WAN: Host = Host::numbered(0xff_0002);
    const UPSTREAM: Host = Host::numbered(0xff_0001);
    const RECEIVED: u8 = 0;
    const OVERHEARD: u8 = 3;
    const SENT: u8 = 4;

    fn record_copy(&mut self, interface_index: u8, packet_type: u8, ethernet: &[u8]) {
        let address = [&ethernet[6..12], &[0, 0]].concat();
        let protocol = &ethernet[12..ETHERNET_HEADER_BYTES];
        let header = match self.link {
            LinkType::SLL => [&[0, packet_type, 0, 1, 0, 6], &address[..], protocol].concat(),
            _ => [
                protocol,
                &[0, 0, 0, 0, 0, interface_index, 0, 1, packet_type, 6],
                &address,
            ]
            .concat(),
        };
        self.time = self.time + Duration::from_micros(20);
        self.any_frames.push((
            self.time,
            [&header, &ethernet[ETHERNET_HEADER_BYTES..]].concat(),
        ));
    }

    /// Records a frame that the bridge also sees, as its copies on `(interface index, packet type)`.
    fn record_lan_frame(&mut self, ethernet: Vec<u8>, copies: [(u8, u8); 2]) {
        for (interface_index, packet_type) in copies {
            self.record_copy(interface_index, packet_type, &ethernet);
        }
        self.bridge_frames.push((self.time, ethernet));
    }

    fn send_upstream(&mut self, device: Host, remote: Host, payload: TransportPayload<'_>) {
        self.record_lan_frame(
            frame(device, remote, payload),
            [(3, Self::OVERHEARD), (2, Self::RECEIVED)],
        );
        let translated = Host {
            hop_limit: 63,
            ..Self::WAN.with_port(device.port)
        };
        self.record_copy(
            9,
            Self::SENT,
            &frame(
                translated,
                Host {
                    mac: Self::UPSTREAM.mac,
                    ..remote
                },
                payload,
            ),
        );
    }

    fn send_downstream(&mut self, remote: Host, device: Host, payload: TransportPayload<'_>) {
        let upstream = Host {
            mac: Self::UPSTREAM.mac,
            hop_limit: 56,
            ..remote
        };
        self.record_copy(
            9,
            Self::RECEIVED,
            &frame(upstream, Self::WAN.with_port(device.port), payload),
        );
        self.record_lan_frame(
            frame(remote, device, payload),
            [(2, Self::SENT), (3, Self::SENT)],
        );
    }
}

#[test]
fn capture_on_any_interface_equals_capture_on_bridge() {
    for link in [LinkType::SLL, LinkType::SLL2] {
        let mut capture = GatewayCapture {
            link,
            time: START,
            bridge_frames: Vec::new(),
            any_frames: Vec::new(),
        };
        let [logger, scanner, sensor] = [257, 258, 259].map(Host::numbered);
        let cloud = GatewayCapture::BRIDGE.remote(1).with_port(7000);
        for round in 0..3000_u32 {
            capture.time = START + Duration::from_millis(10 * u64::from(round));
            let payload = TransportPayload::Udp(&round.to_be_bytes());
            capture.send_upstream(logger.with_port(40_000), cloud, payload);
            capture.send_downstream(cloud, logger.with_port(40_000), payload);
            let bridged = frame(
                sensor.with_port(40_000),
                SERVER.with_port(514),
                TransportPayload::Udp(b"same"),
            );
            capture.record_lan_frame(
                bridged,
                [(4, GatewayCapture::OVERHEARD), (5, GatewayCapture::SENT)],
            );
            if round >= 2300 {
                let syn = TransportPayload::bare(TcpFlags::SYN, round, 0);
                capture.send_upstream(
                    scanner.with_port(50_000),
                    GatewayCapture::BRIDGE.remote(round).with_port(23),
                    syn,
                );
            }
        }
        let list_devices = |link, frames| {
            let summary = replay_frames(link, frames, "");
            let describe = |device: &Value| {
                format!("{} {} {}", device["id"], device["state"], device["packets"])
            };
            Vec::from_iter(get_array(&summary["devices"]).iter().map(describe))
        };
        let expected = list_devices(LinkType::ETHERNET, &capture.bridge_frames);
        assert!(
            expected.contains(&format!(r#""{}" "quarantined" 700"#, scanner.mac)),
            "{expected:?}"
        );
        assert_eq!(list_devices(link, &capture.any_frames), expected);
    }
}
