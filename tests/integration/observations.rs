//! The protocol parsers on real traffic: public captures against tshark, and real clients.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use edgetrust::capture::Reader;
use edgetrust::config::Config;
use edgetrust::flow::{FirstPacketKind, FlowFlag, FlowTable, Hint, INITIATOR};
use edgetrust::packet::{Batch, Decoder, PacketKind};
use edgetrust::protocol::{
    FlowInfo, Inspector, Interest, Observation, ServerNameSource, SnapPolicy,
};
use tempfile::TempDir;

use crate::protocols::capture_loopback;
use crate::public_data::get_data_path;
use crate::support::{Run, write};

/// Returns what `select` extracts from each observation in `capture`, truncated as in live capture.
fn collect_observations<T, I: IntoIterator<Item = T>>(
    capture: &Path,
    mut select: impl FnMut(Observation<'_>) -> I,
) -> Vec<T> {
    let config = Config::default();
    let mut reader = Reader::new(File::open(capture).unwrap()).unwrap();
    let mut snap_policy = SnapPolicy::new(&config.readings);
    let mut inspector = Inspector::new(&config);
    let mut flows = FlowTable::default();
    flows.set_limit(1 << 20);
    let mut file_batch = Batch::default();
    let mut live_batch = Batch::default();
    let mut decoders = [Decoder::default(), Decoder::default()];
    let mut selected = Vec::new();
    let mut has_more = true;
    while has_more {
        has_more = reader.fill(&mut decoders[0], &mut file_batch).unwrap();
        live_batch.clear();
        for packet in file_batch.iter() {
            live_batch.decode_truncated(
                &mut decoders[1],
                packet.get_metadata(),
                packet.frame(),
                |packet, payload| snap_policy.get_snap_length(packet, payload),
            );
        }
        for packet in live_batch.iter() {
            if !matches!(packet.kind, PacketKind::Tcp | PacketKind::Udp) {
                continue;
            }
            let (flow, _) = flows
                .track_packet(packet.flow, Hint::default(), &packet, None, packet.time)
                .unwrap();
            if flow.has(FlowFlag::InspectionDone) {
                continue;
            }
            let flow_info = FlowInfo {
                from_initiator: flow.get_side(&packet) == INITIATOR,
                service_port: flow.service_port,
                is_midstream: flow.first_packet != FirstPacketKind::Request,
            };
            let interest = inspector.inspect(packet, flow_info, packet.time, |observation| {
                selected.extend(select(observation));
            });
            flow.set_flag(FlowFlag::InspectionDone, interest == Interest::Done);
        }
    }
    selected
}

/// Returns every value of `field` in the packets that match `filter`, without retransmissions.
fn run_tshark(capture: &Path, filter: &str, field: &str) -> Vec<String> {
    let filter = format!("({filter}) && !icmp && !tcp.analysis.retransmission");
    let output = Command::new("tshark")
        .args(["-n", "-T", "fields", "-Y", &filter, "-e", field, "-r"])
        .arg(capture)
        .expect_stdout();
    let values = output.split(['\n', ',']).filter(|value| !value.is_empty());
    values.map(str::to_ascii_lowercase).collect()
}

fn count_values<T: Ord>(values: impl IntoIterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts
}

fn parse_code(text: &str) -> u16 {
    match text.strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).unwrap(),
        None => text.parse().unwrap(),
    }
}

fn collect_logins(capture: &Path) -> Vec<(String, Option<u32>)> {
    collect_observations(capture, |observation| match observation {
        Observation::LoginResult(result) => Some((
            format!("{} {:?}", result.protocol, result.outcome),
            result.credential,
        )),
        _ => None,
    })
}

#[test]
#[ignore = "needs the public data"]
fn industrial_operations_match_tshark_function_codes() {
    // A display filter, the field with the function code, and the parser's offset for such codes.
    type Query = (&'static str, &'static str, u16);
    const MODBUS: &[Query] = &[("tcp.dstport == 502", "modbus.func_code", 0)];
    const S7: &[Query] = &[
        (
            "tcp.dstport == 102 && s7comm.header.rosctr == 1",
            "s7comm.param.func",
            0,
        ),
        (
            "tcp.dstport == 102 && s7comm.param.userdata.type == 4",
            "s7comm.param.userdata.funcgroup",
            0x1000,
        ),
    ];
    const DNP3: &[Query] = &[("dnp3.al.func in {1..127}", "dnp3.al.func", 0)];
    const IEC_104: &[Query] = &[("tcp.dstport == 2404", "iec60870_asdu.typeid", 0)];
    const CIP: &[Query] = &[("tcp.dstport == 44818", "cip.sc", 0)];
    const BACNET: &[Query] = &[
        ("bacapp.type == 0", "bacapp.confirmed_service", 0),
        (
            "bacapp.unconfirmed_service in {4, 6..10}",
            "bacapp.unconfirmed_service",
            0x100,
        ),
    ];
    const CIP_WRAPPERS: [u16; 2] = [0x0a, 0x52];
    for (name, queries) in [
        ("modbus-functions.pcap.gz", MODBUS),
        ("s7-all-operations.pcapng.gz", S7),
        ("s7-production.pcapng.gz", S7),
        ("s7-program-download.pcapng.gz", S7),
        ("dnp3-functions.pcap.gz", DNP3),
        ("dnp3-select-operate.pcap.gz", DNP3),
        ("iec104-commands.pcap.gz", IEC_104),
        ("ethernet-ip.pcap.gz", CIP),
        ("bacnet-building.pcap.gz", BACNET),
        ("bacnet-short.pcap.gz", BACNET),
    ] {
        let capture = get_data_path("industrial").join(name);
        let mut expected = Vec::new();
        for &(filter, field, offset) in queries {
            let codes = run_tshark(&capture, filter, field);
            expected.extend(codes.iter().map(|code| offset | parse_code(code)));
        }
        if queries == CIP {
            expected.retain(|code| !CIP_WRAPPERS.contains(code));
        }
        let actual = collect_observations(&capture, |observation| match observation {
            // S7 user data is compared by its function group.
            Observation::Operation(operation) if operation.code >= 0x1000 => {
                Some(0x1000 | (operation.code >> 8 & 0xf))
            }
            Observation::Operation(operation) => Some(operation.code),
            _ => None,
        });
        assert!(!expected.is_empty(), "{name}");
        assert_eq!(count_values(actual), count_values(expected), "{name}");
    }
}

#[test]
#[ignore = "needs the public data"]
fn names_and_addresses_match_tshark() {
    let capture = get_data_path("traffic/benign-speaker.pcap.gz");
    let actual = collect_observations(&capture, |observation| match observation {
        Observation::DnsQuery(query) => vec![("dns.qry.name", query.name.to_owned())],
        Observation::DnsResponse(response) => {
            let addresses = response.addresses.iter().filter(|address| address.is_v4());
            addresses
                .map(|address| ("dns.a", address.to_string()))
                .collect()
        }
        Observation::ServerName(server) if server.source != ServerNameSource::HttpHost => {
            vec![(
                "tls.handshake.extensions_server_name",
                server.name.to_owned(),
            )]
        }
        _ => Vec::new(),
    });
    let mut expected = Vec::new();
    for (filter, field) in [
        ("udp.dstport == 53", "dns.qry.name"),
        (
            "udp.srcport == 53 && dns.response_to && !dns.retransmission",
            "dns.a",
        ),
        ("tls", "tls.handshake.extensions_server_name"),
    ] {
        let values = run_tshark(&capture, filter, field);
        assert!(!values.is_empty(), "{field}");
        expected.extend(values.into_iter().map(|value| (field, value)));
    }
    assert_eq!(count_values(actual), count_values(expected));
}

#[test]
#[ignore = "needs the public data"]
fn mqtt_failures_match_tshark_return_codes() {
    let capture = get_data_path("attacks/mqtt-password-guessing.pcapng.gz");
    let expected = run_tshark(&capture, "mqtt.conack.val in {4, 5}", "mqtt.conack.val").len();
    let mut logins = collect_logins(&capture);
    logins.retain(|(result, _)| result == "MQTT Failure");
    assert_eq!(logins.len(), expected);
    assert!(
        count_values(logins).len() > 100,
        "the credentials must differ"
    );
}

#[test]
#[ignore = "needs the public data"]
fn ssh_guessing_is_found_in_truncated_capture() {
    let capture = get_data_path("traffic/factory-scans.pcap.gz");
    let counts = count_values(
        collect_logins(&capture)
            .into_iter()
            .map(|(result, _)| result),
    );
    // Each connection with a NEWKEYS message makes one attempt, and two of them open a shell.
    let filter = "tcp.dstport == 22 && tcp.payload[0:6] == 00:00:00:0c:0a:15";
    let attempt_count = run_tshark(&capture, filter, "tcp.stream").len();
    assert_eq!(counts["SSH Success"], 2);
    assert_eq!(counts["SSH Failure"], attempt_count - 2);
}

#[test]
#[ignore = "needs root"]
fn openssh_logins_are_classified() {
    let directory = TempDir::new().unwrap();
    let capture = capture_loopback(directory.path(), |node| {
        let path = directory.path().display();
        for key in ["host", "authorized", "unknown"] {
            let arguments = [
                "-q",
                "-t",
                "ed25519",
                "-N",
                "",
                "-f",
                &format!("{path}/{key}"),
            ];
            Command::new("ssh-keygen").args(arguments).expect_stdout();
        }
        std::fs::create_dir_all("/run/sshd").unwrap();
        let settings = format!(
            "ListenAddress 127.0.0.1:2200\nHostKey {path}/host\nAuthorizedKeysFile {path}/authorized.pub\n\
             StrictModes no\nPidFile none\nKbdInteractiveAuthentication no\n"
        );
        let _server = node
            .parse_command("/usr/sbin/sshd -D -f")
            .arg(write(directory.path(), "sshd", settings))
            .start();
        node.wait_for_port(2200);
        let client = "ssh -q -F none -p 2200 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentitiesOnly=yes";
        for cipher in [
            "chacha20-poly1305@openssh.com",
            "aes128-gcm@openssh.com",
            "aes128-ctr",
        ] {
            node.run(&format!(
                "{client} -c {cipher} -i {path}/unknown -i {path}/authorized root@127.0.0.1 true"
            ));
            let wrong_password = format!(
                "sshpass -p wrong {client} -c {cipher} -o PubkeyAuthentication=no no-such-user@127.0.0.1 true"
            );
            assert!(
                !node
                    .parse_command(&wrong_password)
                    .get_output()
                    .status
                    .success()
            );
        }
    });
    let results = Vec::from_iter(
        collect_logins(&capture)
            .into_iter()
            .map(|(result, _)| result),
    );
    assert_eq!(results, ["SSH Success", "SSH Failure"].repeat(3));
}

#[test]
#[ignore = "needs root"]
fn mosquitto_logins_are_classified() {
    let directory = TempDir::new().unwrap();
    let capture = capture_loopback(directory.path(), |node| {
        let path = directory.path().display();
        node.run(&format!("mosquitto_passwd -c -b {path}/users sensor right"));
        let settings = format!(
            "user root\nlistener 1884 127.0.0.1\npassword_file {path}/users\nlog_dest none\n"
        );
        let _broker = node
            .parse_command("mosquitto -c")
            .arg(write(directory.path(), "broker", settings))
            .start();
        node.wait_for_port(1884);
        for (version, password) in [
            ("31", "stale"),
            ("5", "stale"),
            ("311", "other"),
            ("5", "right"),
        ] {
            let publish = format!(
                "mosquitto_pub -h 127.0.0.1 -p 1884 -V {version} -u sensor -P {password} -t t -m 1"
            );
            assert_eq!(
                node.parse_command(&publish).get_output().status.success(),
                password == "right"
            );
        }
    });
    let (results, credentials): (Vec<_>, Vec<_>) = collect_logins(&capture).into_iter().unzip();
    assert_eq!(
        results,
        [
            "MQTT Failure",
            "MQTT Failure",
            "MQTT Failure",
            "MQTT Success"
        ]
    );
    assert_eq!(credentials[0], credentials[1]);
    assert_eq!(count_values(credentials).len(), 3);
}
