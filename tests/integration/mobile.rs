//! Mobile subscribers: sessions, tunnel directions, and blocks on both sides of the link.

use std::net::{IpAddr, UdpSocket};

use edgetrust::engine::{Baselines, DeviceView, Target};
use edgetrust::packet::TunnelId;
use edgetrust::simulate::frames::{self, Host, TransportPayload};
use edgetrust::simulate::pfcp::Session;
use edgetrust::state::Sections;
use edgetrust::trust::State;
use edgetrust::types::address::Addr;
use edgetrust::types::ports::{GTP_U, PFCP};

use crate::public_data::get_data_path;
use crate::support::agent::Agent;
use crate::support::engine_harness::EngineHarness;
use crate::support::netns::Node;
use crate::support::{Run, edgetrust, get_array, wait_until};

const PEERS: &str = "tunnel-peers = ['10.0.0.0/24']\n";
const BASE_STATIONS: [Host; 2] = [Host::numbered(3), Host::numbered(5)];
const CORE: Host = Host::numbered(4);
const CONTROL_PLANE: Host = Host::numbered(6);
const PRIVATE_SERVER: Host = Host::numbered(0x63_0001).with_port(40_000);
const IMSI: &str = "001010000000001";
const OTHER_IMSI: &str = "001010000000002";
const DATA: TransportPayload<'_> = TransportPayload::Udp(b"data");

/// Returns a subscriber at 10.45.0.`number`.
fn create_v4_host(number: u32) -> Host {
    Host::numbered(0x2d_0000 + number).with_port(7)
}

/// Returns a subscriber in the prefix 2001:db8:0:`number`::/64.
fn create_v6_host(number: u32, interface_id: u32) -> Host {
    let bits = 0x2001_0db8_u128 << 96 | u128::from(number) << 64 | u128::from(interface_id);
    create_v4_host(number).at(Addr::v6(bits.to_be_bytes()))
}

fn encode_uplink(teid: u32, has_container: bool, from: Host) -> Vec<u8> {
    let server = if from.addr.is_v4() {
        CORE.remote(1)
    } else {
        create_v6_host(0xffff, 1)
    };
    frames::encode_gtp(
        teid,
        has_container.then_some(true),
        (from.with_port(40_000), server.with_port(7), DATA),
    )
}

/// Returns a dual-stack session with the addresses of subscriber `number`.
fn create_session(id: u32, imsi: &str, number: u32, receiver: Addr, teids: &[u32]) -> Session {
    Session {
        id,
        imsi: Some(imsi.into()),
        dnn: "internet",
        addresses: vec![create_v4_host(number).addr, create_v6_host(number, 1).addr],
        tunnels: teids
            .iter()
            .map(|&teid| TunnelId { receiver, teid })
            .collect(),
    }
}

fn send_tunnel_packet(harness: &mut EngineHarness, from: Host, to: Host, datagram: &[u8]) {
    harness.send(
        from.with_port(GTP_U),
        to.with_port(GTP_U),
        TransportPayload::Udp(datagram),
    );
    harness.advance_ms(10);
}

fn send_uplink(harness: &mut EngineHarness, teid: u32, from: Host) {
    send_tunnel_packet(
        harness,
        BASE_STATIONS[0],
        CORE,
        &encode_uplink(teid, false, from),
    );
}

fn send_exchange(
    harness: &mut EngineHarness,
    control_plane: Host,
    [request, response]: [Vec<u8>; 2],
) {
    harness.send(
        control_plane.with_port(PFCP),
        CORE.with_port(PFCP),
        TransportPayload::Udp(&request),
    );
    harness.send(
        CORE.with_port(PFCP),
        control_plane.with_port(PFCP),
        TransportPayload::Udp(&response),
    );
    harness.advance_ms(1100);
}

fn open_session(harness: &mut EngineHarness, session: &Session) {
    send_exchange(harness, CONTROL_PLANE, session.encode_establishment());
}

/// Returns the devices that have no MAC.
fn list_hosts(harness: &EngineHarness) -> Vec<DeviceView> {
    harness
        .engine
        .list_devices()
        .views()
        .filter(|device| device.mac.is_none())
        .collect()
}

fn find_by_imsi(harness: &EngineHarness, imsi: &str) -> DeviceView {
    list_hosts(harness)
        .into_iter()
        .find(|device| device.imsi.as_deref() == Some(imsi))
        .unwrap()
}

fn quarantine(harness: &mut EngineHarness, device: &str) {
    harness.engine.quarantine(device, None, |_| Ok(())).unwrap();
}

fn list_blocked_teids(harness: &EngineHarness) -> Vec<u32> {
    let blocks = harness.engine.get_blocks();
    let mut teids = Vec::from_iter(
        blocks
            .iter()
            .flat_map(|block| block.iter_targets())
            .filter_map(|target| match target {
                Target::Tunnel { teid, .. } => Some(teid),
                _ => None,
            }),
    );
    teids.sort_unstable();
    teids
}

#[test]
fn quarantine_follows_imsi_and_not_address() {
    let mut harness = EngineHarness::new(PEERS);
    let first = create_session(1, IMSI, 2, CORE.addr, &[0x11, 0x12]);
    open_session(&mut harness, &first);
    send_uplink(&mut harness, 0x11, create_v4_host(2));
    send_uplink(&mut harness, 0x12, create_v6_host(2, 77));
    assert_eq!(list_hosts(&harness).len(), 1);
    assert_eq!(find_by_imsi(&harness, IMSI).id, "10.45.0.2");
    quarantine(&mut harness, "10.45.0.2");
    assert_eq!(list_blocked_teids(&harness), [0x11, 0x12]);

    send_exchange(&mut harness, CONTROL_PLANE, first.encode_deletion());
    assert!(list_blocked_teids(&harness).is_empty());
    open_session(
        &mut harness,
        &create_session(2, OTHER_IMSI, 2, CORE.addr, &[0x11]),
    );
    open_session(
        &mut harness,
        &create_session(3, IMSI, 3, CORE.addr, &[0x31]),
    );
    send_uplink(&mut harness, 0x11, create_v4_host(2));
    assert_eq!(list_blocked_teids(&harness), [0x31]);
    let subscriber = find_by_imsi(&harness, IMSI);
    assert_eq!(
        (subscriber.id.as_str(), subscriber.state, subscriber.packets),
        ("10.45.0.3", State::Quarantined, 2)
    );
    let successor = find_by_imsi(&harness, OTHER_IMSI);
    assert_eq!(
        (successor.id.as_str(), successor.state),
        ("10.45.0.2", State::Learning)
    );
}

#[test]
fn missed_deletion_does_not_block_next_holder_of_tunnel() {
    let mut harness = EngineHarness::new(PEERS);
    open_session(
        &mut harness,
        &create_session(1, IMSI, 2, CORE.addr, &[0x11]),
    );
    quarantine(&mut harness, &format!("imsi:{IMSI}"));
    open_session(
        &mut harness,
        &create_session(2, OTHER_IMSI, 9, CORE.addr, &[0x11]),
    );
    assert!(list_blocked_teids(&harness).is_empty());
    assert_eq!(find_by_imsi(&harness, IMSI).state, State::Quarantined);
}

#[test]
fn same_address_in_two_dnns_is_two_subscribers() {
    let mut harness = EngineHarness::new(&format!("{PEERS}protect = ['imsi:{IMSI}']"));
    open_session(
        &mut harness,
        &create_session(1, IMSI, 2, CORE.addr, &[0x11]),
    );
    open_session(
        &mut harness,
        &Session {
            dnn: "factory",
            ..create_session(2, OTHER_IMSI, 2, CORE.addr, &[0x21])
        },
    );
    for _ in 0..500 {
        send_uplink(&mut harness, 0x11, create_v4_host(2));
        send_uplink(&mut harness, 0x21, create_v4_host(2));
    }
    let second = find_by_imsi(&harness, OTHER_IMSI);
    assert_eq!(
        (second.id.as_str(), second.state, second.packets),
        ("10.45.0.2@0x21", State::Learning, 500)
    );
    assert!(
        harness
            .engine
            .quarantine("10.45.0.2", None, |_| Ok(()))
            .is_err()
    );
    quarantine(&mut harness, &second.id);
    assert_eq!(list_blocked_teids(&harness), [0x21]);
}

#[test]
fn sessions_survive_restart() {
    let mut harness = EngineHarness::new(PEERS);
    let session = create_session(1, IMSI, 2, CORE.addr, &[0x11, 0x12]);
    open_session(&mut harness, &session);
    let baselines =
        Baselines::decode(&harness.engine.finish_baselines(0, Sections::default())).unwrap();
    let mut restarted = EngineHarness::new(PEERS);
    restarted.engine.restore(
        Some(baselines),
        None,
        edgetrust::types::time::Time::from_secs(10),
    );
    quarantine(&mut restarted, &format!("imsi:{IMSI}"));
    assert_eq!(list_blocked_teids(&restarted), [0x11, 0x12]);
    send_exchange(&mut restarted, CONTROL_PLANE, session.encode_deletion());
    assert!(list_blocked_teids(&restarted).is_empty());
}

#[test]
fn pfcp_from_other_senders_is_ignored() {
    let mut harness = EngineHarness::new(PEERS);
    let session = create_session(1, IMSI, 2, CORE.addr, &[0x11]);
    assert!(
        harness
            .engine
            .quarantine(&format!("imsi:{IMSI}"), None, |_| Ok(()))
            .is_err()
    );
    open_session(&mut harness, &session);
    quarantine(&mut harness, &format!("imsi:{IMSI}"));
    let [request, response] = session.encode_deletion();
    let forger = Host::numbered(300);
    for (from, to, message) in [
        (CONTROL_PLANE, CORE, &request),
        (CORE, CONTROL_PLANE, &response),
    ] {
        let payload = TransportPayload::Udp(message);
        harness.send(
            forger.at(from.addr).with_port(PFCP),
            to.with_port(PFCP),
            payload,
        );
        let datagram = frames::encode_gtp(
            0x11,
            Some(true),
            (from.with_port(PFCP), to.with_port(PFCP), payload),
        );
        send_tunnel_packet(&mut harness, BASE_STATIONS[0], CORE, &datagram);
    }
    send_exchange(
        &mut harness,
        forger,
        create_session(2, OTHER_IMSI, 2, CORE.addr, &[0x11]).encode_establishment(),
    );
    assert_eq!(list_blocked_teids(&harness), [0x11]);
}

#[test]
fn forged_peer_address_gains_no_role_and_frames_nobody() {
    let mut harness = EngineHarness::new(PEERS);
    let forger = Host::numbered(300);
    send_uplink(&mut harness, 0x11, create_v4_host(2));
    harness.post(forger, "t", b"1");
    for peer in BASE_STATIONS {
        let datagram = encode_uplink(0x11, true, create_v4_host(2));
        send_tunnel_packet(&mut harness, forger.at(peer.addr), CORE, &datagram);
    }
    harness.advance_ms(1100);
    assert_eq!(
        (
            harness.device(forger).role.as_str(),
            harness.device(forger).packets
        ),
        ("device", 3)
    );
    assert_eq!(list_hosts(&harness)[0].packets, 1);
    assert_eq!(harness.engine.get_overview().packets, 4);
}

#[test]
fn dual_stack_session_without_pfcp_is_one_device() {
    let mut harness = EngineHarness::new(&format!("{PEERS}protect = ['2001:db8:0:3::/64']"));
    let link_local = create_v4_host(0).at("fe80::2".parse::<IpAddr>().unwrap().into());
    for number in [2, 3] {
        send_uplink(&mut harness, number, link_local);
        send_uplink(&mut harness, number, create_v4_host(number));
    }
    harness.advance_ms(100_000);
    for number in [2, 3] {
        for host in [
            link_local,
            create_v6_host(number, 1),
            create_v6_host(number, 99),
        ] {
            send_uplink(&mut harness, number, host);
        }
    }
    let ids = Vec::from_iter(
        list_hosts(&harness)
            .into_iter()
            .map(|device| (device.id, device.packets)),
    );
    assert_eq!(ids.len(), 2);
    assert!(
        ids.contains(&("10.45.0.2".into(), 4)) && ids.contains(&("10.45.0.3".into(), 4)),
        "{ids:?}"
    );
    assert!(
        harness
            .engine
            .quarantine("10.45.0.3", None, |_| Ok(()))
            .is_err()
    );
    quarantine(&mut harness, "2001:db8:0:2::63");
    assert_eq!(list_blocked_teids(&harness), [2]);
}

#[test]
fn operator_quarantine_covers_lte_bearers_unless_pools_overlap() {
    for (setting, expected) in [
        ("", &[1, 2][..]),
        ("subscribers.overlapping-pools = true", &[1]),
    ] {
        let mut harness = EngineHarness::new(&format!("{PEERS}{setting}"));
        for _ in 0..100 {
            send_uplink(&mut harness, 1, create_v4_host(2));
            send_uplink(&mut harness, 2, create_v4_host(2));
        }
        quarantine(&mut harness, "10.45.0.2");
        assert_eq!(list_blocked_teids(&harness), expected);
    }
}

#[test]
fn direction_is_found_when_private_server_speaks_first() {
    for (setting, subscriber_count) in [("", 3), ("subscribers.cores = ['10.0.0.4']", 1)] {
        let mut harness = EngineHarness::new(&format!("{PEERS}{setting}"));
        for _ in 0..2 {
            for number in 1..=subscriber_count {
                let subscriber = create_v4_host(number);
                let request =
                    frames::encode_gtp(0x100 + number, None, (PRIVATE_SERVER, subscriber, DATA));
                send_tunnel_packet(&mut harness, CORE, BASE_STATIONS[0], &request);
                let forwarded =
                    frames::encode_gtp(0x200 + number, None, (PRIVATE_SERVER, subscriber, DATA));
                send_tunnel_packet(&mut harness, BASE_STATIONS[0], BASE_STATIONS[1], &forwarded);
                let response = frames::encode_gtp(number, None, (subscriber, PRIVATE_SERVER, DATA));
                send_tunnel_packet(&mut harness, BASE_STATIONS[0], CORE, &response);
            }
        }
        harness.advance_ms(1100);
        for device in list_hosts(&harness) {
            quarantine(&mut harness, &device.id);
        }
        assert_eq!(
            list_blocked_teids(&harness),
            Vec::from_iter(1..=subscriber_count),
            "{setting}"
        );
    }
}

#[test]
fn detection_in_gtp_matches_ethernet() {
    let evaluate = |link: &str| {
        let arguments = format!("evaluate noise scan --runs 1 --quick --link {link}");
        let summary = edgetrust(&arguments).expect_json();
        let rows = get_array(&summary["scenarios"]).iter();
        Vec::from_iter(rows.map(|row| {
            ["cases", "caught", "wrong_quarantines"].map(|key| row[key].as_u64().unwrap())
        }))
    };
    let expected = evaluate("ethernet");
    assert_eq!(expected, [[2, 2, 0]; 2]);
    assert_eq!(evaluate("5g"), expected);
    assert_eq!(evaluate("lte"), expected);
}

#[test]
#[ignore = "needs the public data"]
fn real_cores_have_one_subscriber() {
    for (name, imsi) in [
        ("5g-pfcp-session", Some("001010000021309")),
        ("lte-attach-and-browse", None),
    ] {
        let capture = get_data_path("ran").join(format!("{name}.pcapng.gz"));
        let summary = edgetrust("replay --tunnel-peer 127.0.0.0/8")
            .arg(capture)
            .expect_json();
        let is_subscriber_side = |id: &str| {
            ["10.45.0.2", "8.8.", "fe80::2", "2001:db8:cafe:1:"]
                .iter()
                .any(|prefix| id.starts_with(prefix))
        };
        let devices = get_array(&summary["devices"]).iter();
        let actual =
            devices.map(|device| (device["id"].as_str().unwrap(), device["imsi"].as_str()));
        assert_eq!(
            Vec::from_iter(actual.filter(|(id, _)| is_subscriber_side(id))),
            [("10.45.0.2", imsi)],
            "{name}"
        );
    }
}

/// Sends a tunnel `datagram` to the socket `core`, and returns whether it arrives.
fn is_delivered(base_station: &UdpSocket, core: &UdpSocket, datagram: &[u8]) -> bool {
    // A drop at egress can make the call fail.
    let _ = base_station.send_to(datagram, core.local_addr().unwrap());
    core.recv(&mut [0; 4096]).is_ok()
}

/// Quarantines one dual-stack subscriber beside another, across a handover and a re-attachment.
fn check_enforcement(is_on_core: bool, is_5g: bool) {
    let agent_node = Node::gateway();
    let other_node = agent_node.attach_device(10);
    let (core_node, radio_node) = if is_on_core {
        (&agent_node, &other_node)
    } else {
        (&other_node, &agent_node)
    };
    let radio_interface = if is_on_core { "eth0" } else { "br0" };
    radio_node.run(&format!(
        "ip address add 10.77.0.20/24 dev {radio_interface}"
    ));
    let core = core_node.bind_udp(GTP_U);
    let base_stations = [
        radio_node.bind_udp(GTP_U),
        radio_node.run_in_namespace(|| UdpSocket::bind(("10.77.0.20", GTP_U)).unwrap()),
    ];
    let agent = Agent::start_new(
        &agent_node,
        "interfaces = ['br0']\nenforce = true\ntunnel-peers = ['10.77.0.0/24']",
    );
    let get_delivery = |base_station: usize, teid: u32, number: u32| {
        [create_v4_host(number), create_v6_host(number, 1)].map(|host| {
            is_delivered(
                &base_stations[base_station],
                &core,
                &encode_uplink(teid, is_5g, host),
            )
        })
    };
    // Only a core sees PFCP.
    let pfcp = is_on_core.then(|| (radio_node.bind_udp(PFCP), core_node.bind_udp(PFCP)));
    let send_exchange = |[request, response]: [Vec<u8>; 2]| {
        if let Some((control_plane, user_plane)) = &pfcp {
            assert!(is_delivered(control_plane, user_plane, &request));
            assert!(is_delivered(user_plane, control_plane, &response));
        }
    };
    let build_session =
        |id, imsi, number, teid| create_session(id, imsi, number, core_node.v4.into(), &[teid]);
    let open_session = |id, imsi, number, teid| {
        send_exchange(build_session(id, imsi, number, teid).encode_establishment())
    };
    wait_until("both subscribers are known", || {
        open_session(1, IMSI, 2, 0x11);
        open_session(2, OTHER_IMSI, 3, 0x21);
        get_delivery(0, 0x11, 2) == [true; 2]
            && get_delivery(0, 0x21, 3) == [true; 2]
            && !agent.device("10.45.0.3").is_null()
    });

    let name = if is_on_core {
        format!("imsi:{IMSI}")
    } else {
        "10.45.0.2".into()
    };
    agent
        .build_command(&format!("quarantine {name}"))
        .expect_stdout();
    for base_station in [0, 1] {
        assert_eq!(get_delivery(base_station, 0x11, 2), [false; 2]);
        assert_eq!(get_delivery(base_station, 0x21, 3), [true; 2]);
    }

    let fragment_count = || {
        core_node
            .run("nstat -asz IpReasmReqds")
            .split_whitespace()
            .nth(2)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let encode_large = |teid, number| {
        let packet = (
            create_v4_host(number),
            CORE.remote(1).with_port(7),
            TransportPayload::Udp(&[0; 3000]),
        );
        frames::encode_gtp(teid, is_5g.then_some(true), packet)
    };
    let previous_count = fragment_count();
    assert!(!is_delivered(
        &base_stations[0],
        &core,
        &encode_large(0x11, 2)
    ));
    assert_eq!(fragment_count(), previous_count, "no fragment may arrive");
    assert!(is_delivered(
        &base_stations[0],
        &core,
        &encode_large(0x21, 3)
    ));
    assert!(fragment_count() > previous_count);

    let new_number = if is_on_core { 4 } else { 2 };
    send_exchange(build_session(1, IMSI, 2, 0x11).encode_deletion());
    open_session(3, IMSI, new_number, 0x31);
    wait_until("the block follows the re-attachment", || {
        get_delivery(1, 0x31, new_number) == [false; 2]
    });
    assert_eq!(get_delivery(1, 0x21, 3), [true; 2]);
    assert_eq!(
        agent.device(&format!("10.45.0.{new_number}"))["enforced"],
        true
    );
    agent
        .build_command(&format!("release {name}"))
        .expect_stdout();
    assert_eq!(get_delivery(1, 0x31, new_number), [true; 2]);
}

#[test]
#[ignore = "needs root"]
fn subscriber_is_blocked_at_5g_core() {
    check_enforcement(true, true);
}

#[test]
#[ignore = "needs root"]
fn subscriber_is_blocked_at_lte_core() {
    check_enforcement(true, false);
}

#[test]
#[ignore = "needs root"]
fn subscriber_is_blocked_at_5g_base_station() {
    check_enforcement(false, true);
}

#[test]
#[ignore = "needs root"]
fn subscriber_is_blocked_at_lte_base_station() {
    check_enforcement(false, false);
}
