//! The fuzz targets. `PARSER` names one, and its seeds are written into the directory of that name.
#![no_main]

#[path = "../integration/support/engine_harness.rs"]
#[expect(dead_code)]
mod engine_harness;
mod inspector;

use std::sync::LazyLock;
use std::time::Duration;

use edgetrust::api::Request;
use edgetrust::capture::{PcapWriter, Reader};
use edgetrust::config::Config;
use edgetrust::engine::{Baselines, Decisions};
use edgetrust::fleet::{FleetMessage, message};
use edgetrust::packet::{Batch, Decoder, LinkType, TcpFlags};
use edgetrust::protocol::Fields;
use edgetrust::protocol::payload::{self, Format, JsonTemplates};
use edgetrust::simulate::frames::{Host, TransportPayload};
use edgetrust::simulate::{self, Plan, Recording, Scenario};
use edgetrust::state::{FileKind, Sections, Stamp, decode_file, encode_file};
use edgetrust::types::time::Time;

use self::engine_harness::{EngineHarness, SERVER};

static PARSER: LazyLock<String> =
    LazyLock::new(|| std::env::var("PARSER").expect("PARSER names the target"));
static INSPECTOR_TARGET: LazyLock<Option<inspector::Target>> =
    LazyLock::new(|| inspector::find_target(&PARSER));
/// Separates the packets of one input.
const PACKET_SEPARATOR: u8 = 0xee;
const MAX_PACKETS: usize = 64;
const LINKS: [u16; 14] = [
    1, 0, 9, 12, 101, 105, 108, 113, 127, 195, 228, 230, 239, 276,
];
const DEVICE: Host = Host::numbered(257);
const FLEET_KEYS: [&str; 3] = [
    "gw.a.mac.020000000101",
    "op.mac.020000000101",
    "op.ip.r.ffff0a000101",
];

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| match PARSER.as_str() {
    _ if let Some(target) = &*INSPECTOR_TARGET => target.fuzz_flow(bytes),
    "container" => fuzz_container(bytes),
    "payload" => fuzz_payloads(bytes),
    "control" => drop(serde_json::from_slice::<Request>(bytes)),
    "config" => drop(Config::parse(&String::from_utf8_lossy(bytes)).and_then(|config| config.validate())),
    "csv" => drop(Recording::parse(&String::from_utf8_lossy(bytes))),
    parser => {
        let mut harness = EngineHarness::new("tunnel-peers = ['0.0.0.0/0', '::/0']");
        match parser {
            "state" => fuzz_state(bytes, &mut harness),
            "fleet" => fuzz_fleet(bytes, &mut harness),
            _ => fuzz_packets(parser, bytes, &mut harness),
        }
        harness.advance_ms(20_000);
        harness.engine.finish();
        for device in harness.engine.list_devices().views() {
            drop(harness.engine.explain(&device.id));
        }
    }
});

fn fuzz_container(bytes: &[u8]) {
    let (Ok(mut reader), mut batch) = (Reader::new(bytes), Batch::default()) else {
        return;
    };
    while matches!(reader.fill(&mut Decoder::default(), &mut batch), Ok(true)) {}
}

/// A cached template must give the same fields as the parser.
fn fuzz_payloads(bytes: &[u8]) {
    let mut templates = JsonTemplates::default();
    let mut parsed = Fields::default();
    let mut template_fields = Fields::default();
    for message in bytes.split(|&byte| byte == b'|') {
        for format in [Format::Unknown, Format::Cbor, Format::Lwm2mTlv] {
            payload::decode(format, message, &mut parsed);
            let from_template = templates.decode(format, message, &mut template_fields);
            assert_eq!(from_template, &parsed);
        }
    }
}

/// Splits an input into packets, each of which is a control byte and a payload.
fn iter_packets(bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    bytes
        .split(|&byte| byte == PACKET_SEPARATOR)
        .filter_map(|packet| Some((*packet.first()?, &packet[1..])))
        .take(MAX_PACKETS)
}

/// The control byte selects the link type, or the direction and a sequence number offset.
fn fuzz_packets(parser: &str, bytes: &[u8], harness: &mut EngineHarness) {
    let mut next_seq = [0_u32; 2];
    for (control, payload) in iter_packets(bytes) {
        let side = usize::from(control & 1);
        let get_endpoints = |device_port, server_port| {
            if side == 0 {
                (DEVICE.with_port(device_port), SERVER.with_port(server_port))
            } else {
                (SERVER.with_port(server_port), DEVICE.with_port(device_port))
            }
        };
        let tcp = TransportPayload::Tcp {
            flags: TcpFlags::PUSH_ACK,
            seq: next_seq[side].wrapping_add_signed((control as i8 >> 4).into()),
            ack: 1,
            payload,
        };
        next_seq[side] += payload.len() as u32;
        let ((from, to), payload) = match parser {
            "mqtt" => (get_endpoints(40_000, 1883), tcp),
            "modbus" => (get_endpoints(502, 40_000), tcp),
            "bacnet-readings" => (
                get_endpoints(47_808, 47_808),
                TransportPayload::Udp(payload),
            ),
            "coap" => (get_endpoints(5683, 5683), TransportPayload::Udp(payload)),
            _ => {
                harness.feed(
                    LinkType(LINKS[usize::from(control) % LINKS.len()]),
                    payload,
                    payload.len(),
                );
                continue;
            }
        };
        harness.send(from, to, payload);
        harness.advance_ms(100);
    }
}

/// Adds a valid checksum, so that the input reaches the decoder.
fn fuzz_state(body: &[u8], harness: &mut EngineHarness) {
    for version in [1_u32, 2] {
        let file = [
            &b"edgetrust\0"[..],
            &version.to_le_bytes(),
            &crc32fast::hash(body).to_le_bytes(),
            body,
        ]
        .concat();
        let baselines = decode_file(FileKind::Baselines, &file)
            .and_then(|(_, sections)| Baselines::decode(&sections));
        let decisions = decode_file(FileKind::Decisions, &file)
            .and_then(|(_, sections)| Decisions::decode(&sections));
        if baselines.is_ok() || decisions.is_ok() {
            harness
                .engine
                .restore(baselines.ok(), decisions.ok(), harness.now);
            break;
        }
    }
    harness.post(DEVICE, "climate", b"{\"temperature\":21}");
}

fn fuzz_fleet(bytes: &[u8], harness: &mut EngineHarness) {
    harness.post(DEVICE, "t", b"1");
    let fuzzed_key = String::from_utf8_lossy(bytes);
    for key in FLEET_KEYS.into_iter().chain([&*fuzzed_key]) {
        match message::decode(key, Some(bytes), Some("r"), harness.now) {
            Ok(FleetMessage::OperatorCommand(device, command)) => {
                drop(harness.engine.apply_fleet_command(device, command))
            }
            Ok(FleetMessage::Report {
                gateway,
                device,
                device_report,
            }) => {
                _ = harness.engine.handle_remote_report(
                    &gateway,
                    device,
                    device_report.map(|entry| entry.report),
                )
            }
            Err(_) => {}
        }
    }
}

fn write_seeds() {
    let texts = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.as_bytes().to_vec()));
    let scenarios = [
        Scenario::Plant,
        Scenario::Subscribers,
        Scenario::Modbus,
        Scenario::NdpTakeover,
        Scenario::LargeJson,
    ];
    let seeds = match PARSER.as_str() {
        _ if let Some(target) = &*INSPECTOR_TARGET => vec![target.encode_seed()],
        "bacnet-readings" => vec![
            b"\0\x81\x0a\0\x17\x01\0\x30\x01\x0c\x0c\0\0\0\x09\x19\x55\x3e\x44\x41\xac\0\0\x3f"
                .to_vec(),
        ],
        "control" => texts(&[
            r#"{"command":"rate","reporter":"a","device":"b","good":true,"service":"c"}"#,
            r#"{"command":"quarantine","devices":["a"],"seconds":5}"#,
        ]),
        "payload" => texts(&[
            r#"{"a":[1,"2 m",{"n":"x","v":3}],"bn":"p","bv":1}"#,
            r#"{"t":21.5,"h":[4,{"v":5}],"id":7}|{"t":-0.25,"h":[0,{"v":1.5}],"id":8}"#,
            "t=21.5;h=40%",
        ]),
        "config" => texts(&[
            &toml::to_string(&Config::default()).unwrap(),
            "protect = ['aabb.ccdd.eeff', 'vlan:7', '::/8']",
        ]),
        "csv" => texts(&["time,mote_id,temperature\n2025-01-01 10:00:00,1,21.5\n1750000000,2,\n"]),
        "fleet" | "state" => {
            let mut harness = EngineHarness::new("");
            simulate::run_simulation(
                &mut Plan::new(Scenario::Scan, 1, 1).build(),
                &mut harness.engine,
            );
            harness
                .engine
                .quarantine("10.0.1.1", None, |_| Ok(()))
                .unwrap();
            let saved = [
                harness.engine.finish_baselines(0, Sections::default()),
                harness.engine.save_decisions(),
            ];
            let mut seeds = Vec::from(
                saved.map(|sections| encode_file(&Stamp::default(), &sections)[18..].to_vec()),
            );
            seeds.push(message::encode_report(
                &harness.engine.get_device_reports(0)[0].1,
                harness.now,
            ));
            seeds.extend(texts(&[
                r#"{"version":1,"time":1750000000,"action":"quarantine","until":1750000900}"#,
                FLEET_KEYS[2],
            ]));
            seeds
        }
        parser => scenarios
            .into_iter()
            .map(|scenario| simulate_seed(parser, scenario))
            .collect(),
    };
    for (index, seed) in seeds.iter().enumerate() {
        std::fs::write(format!("{}/seed-{index}", *PARSER), seed).unwrap();
    }
}

fn simulate_seed(parser: &str, scenario: Scenario) -> Vec<u8> {
    let mut simulation = Plan {
        duration: Some(Duration::from_secs(4)),
        ..Plan::new(scenario, 3, 1)
    }
    .build();
    let mut capture = PcapWriter::new(Vec::new(), LinkType::ETHERNET).unwrap();
    let mut packets = Vec::new();
    let mut add = |time: Time, frame: &[u8]| {
        capture.write(time, frame, frame.len() as u32).unwrap();
        let is_request = frame.get(36..38) == Some(&502_u16.to_be_bytes());
        let headers = if frame[23] == 6 { 54 } else { 42 };
        packets.extend([PACKET_SEPARATOR, u8::from(is_request && parser != "link")]);
        packets.extend(
            frame
                .iter()
                .skip(if parser == "link" { 0 } else { headers }),
        );
    };
    while simulation.step(&mut add) {}
    if parser == "container" {
        capture.into_inner()
    } else {
        packets
    }
}
