//! The effect of blocks on devices, in a real kernel.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use edgetrust::packet::TcpFlags;
use edgetrust::simulate::frames::{self, Host, TransportPayload};
use rand::{RngExt, SeedableRng};

use crate::support::agent::{Agent, ENFORCING, FAST_LEARNING};
use crate::support::engine_harness::frame;
use crate::support::netns::Node;
use crate::support::{Run, find_events, read, sleep_ms, wait_until, write};

#[test]
#[ignore = "needs root"]
fn noisy_client_is_blocked_for_its_term_without_affecting_neighbors() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let sensors = Vec::from_iter((10..18).map(|number| gateway.attach_device(number)));
    let agent = Agent::start_new(
        &gateway,
        &format!("{ENFORCING}{FAST_LEARNING}quarantine.first-term = '5s'"),
    );
    let settings = write(
        agent.directory(),
        "broker",
        "listener 1883\nallow_anonymous true\nlog_dest none\n",
    );
    let _broker = server.parse_command("mosquitto -c").arg(settings).start();
    server.wait_for_port(1883);
    let log = std::fs::File::create(agent.path("received")).unwrap();
    let _subscriber = server
        .parse_command("mosquitto_sub -h 127.0.0.1 -t # -v")
        .stdout(log)
        .start();
    let client = |(number, sensor): (usize, &Node)| {
        sensor
            .parse_command(&format!(
                "mosquitto_pub -l -h {} -t room/{number}",
                server.v4
            ))
            .stdin(Stdio::piped())
            .start()
    };
    let mut clients = Vec::from_iter(sensors.iter().enumerate().map(client));
    let mut rng = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    let mut round = 0;
    let mut report = |noise: f64| {
        round += 1;
        for (number, client) in clients.iter_mut().enumerate() {
            let size = if number == 0 { noise } else { 0.03 };
            let message = format!(
                "{{\"seq\":{round},\"temperature\":{:.2}}}\n",
                21.0 + rng.random_range(-size..size)
            );
            client
                .0
                .stdin
                .as_mut()
                .unwrap()
                .write_all(message.as_bytes())
                .unwrap();
        }
        sleep_ms(40);
        round
    };
    let arrived = |number: usize, round: u32| {
        read(agent.path("received")).contains(&format!("/{number} {{\"seq\":{round},"))
    };

    for _ in 0..160 {
        report(0.03);
    }
    assert!(find_events(&agent.status(), "quarantined").is_empty());
    wait_until("the noisy client is blocked", || {
        report(5.0) > 0 && agent.is_enforced(&sensors[0].mac)
    });
    let during = Vec::from_iter((0..10).map(|_| report(0.03)));
    wait_until("its neighbours' messages arrive", || {
        (1..8).all(|number| arrived(number, during[9]))
    });
    assert!(!sensors[0].can_ping(server.v4));
    wait_until("its messages arrive again", || {
        let round = report(0.03);
        sleep_ms(30);
        arrived(0, round)
    });

    assert!(during.iter().all(|&round| !arrived(0, round)));
    let status = agent.status();
    let [verdict] = find_events(&status, "quarantined")[..] else {
        panic!("{status}")
    };
    assert!(
        verdict["reason"]
            .as_str()
            .unwrap()
            .starts_with("noise: room/0 temperature"),
        "{verdict}"
    );
}

/// Both ends of a new connection.
pub fn open_connection(
    client: &Node,
    server: &Node,
    address: IpAddr,
    port: u16,
) -> (TcpStream, TcpStream) {
    let listener = server.listen(port);
    let client_stream = client.connect(address, port).unwrap();
    let server_stream = listener.accept().unwrap().0;
    server_stream
        .set_read_timeout(Some(Duration::from_millis(500)))
        .unwrap();
    (client_stream, server_stream)
}

pub fn delivers_data((client_stream, server_stream): &mut (TcpStream, TcpStream)) -> bool {
    client_stream.write_all(b"x").is_ok()
        && server_stream
            .read(&mut [0; 64])
            .is_ok_and(|count| count > 0)
}

#[test]
#[ignore = "needs root"]
fn quarantine_severs_routed_bridged_and_ipv6_connections() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let device = gateway.attach_device(10);
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    wait_until("IPv6 is routed", || {
        device.can_ping(server.v6) && device.can_ping(neighbor.v6)
    });
    agent.wait_for_device(&device);
    // This device ignores resets, and so keeps what it could not send.
    device.run("nft add table inet ignore_resets");
    device.run("nft add chain inet ignore_resets input { type filter hook input priority 0 ; }");
    device.run("nft add rule inet ignore_resets input tcp flags rst drop");
    let ends = [
        (&server, server.v4, 7001),
        (&server, server.v6, 7002),
        (&neighbor, neighbor.v4, 7003),
    ];
    let mut own = ends.map(|(node, address, port)| open_connection(&device, node, address, port));
    let mut others = open_connection(&neighbor, &server, server.v4, 7004);
    assert!(own.iter_mut().all(delivers_data));

    agent.quarantine(&device);
    let before = agent.device(&device.mac)["packets"].as_u64();
    assert!(!own.iter_mut().any(delivers_data));
    assert!(
        ![server.v4, server.v6, neighbor.v4, neighbor.v6, gateway.v4]
            .into_iter()
            .any(|to| device.can_ping(to))
    );
    assert!(delivers_data(&mut others) && neighbor.can_ping(server.v4));
    wait_until("its packets are still counted", || {
        agent.device(&device.mac)["packets"].as_u64() > before
    });

    agent
        .build_command("release")
        .arg(&device.mac)
        .expect_stdout();
    wait_until("it is reachable again", || {
        device.can_ping(server.v4) && device.can_ping(server.v6)
    });
    sleep_ms(4000);
    assert!(
        !own.iter_mut().any(delivers_data),
        "what was queued must never arrive"
    );
    assert!(delivers_data(&mut open_connection(
        &device, &server, server.v4, 7005
    )));
}

#[test]
#[ignore = "needs root"]
fn quarantine_allows_dhcp_and_gateway_ssh() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let dhcp = "dnsmasq -k -C /dev/null -p 0 -i br0 -F 10.77.0.10,10.77.0.10 --no-ping --leasefile-ro --pid-file=";
    let _dhcp = gateway.parse_command(dhcp).start();
    let _ssh = gateway.listen(22);
    let _web = gateway.listen(80);
    agent.wait_for_device(&device);

    agent.quarantine(&device);
    device.run("ip neighbour flush all");
    device.run("udhcpc -i eth0 -f -q -n -s /bin/true -x hostname:door-lock");
    wait_until("SSH answers", || {
        [gateway.v4, gateway.v6]
            .iter()
            .all(|&to| device.connect(to, 22).is_some())
    });
    assert!(device.connect(gateway.v4, 80).is_none());
    wait_until("its name is known", || {
        agent.device(&device.mac)["name"] == "door-lock"
    });
    assert!(
        agent
            .build_command("release door-lock")
            .expect_stdout()
            .contains("released")
    );
}

#[test]
#[ignore = "needs root"]
fn quarantine_drops_tagged_frames() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let mut sender = device.open_raw_socket();
    let mut receiver = neighbor.run_in_namespace(|| {
        pcap::Capture::from_device("eth0")
            .unwrap()
            .immediate_mode(true)
            .open()
            .unwrap()
            .setnonblock()
            .unwrap()
    });
    let mut arrives = |tags: &[u8]| {
        let mut bytes = frame(
            device.host(),
            neighbor.host(),
            TransportPayload::Udp(b"tagged"),
        );
        bytes.splice(12..12, tags.iter().copied());
        sender.sendpacket(&bytes[..]).unwrap();
        sleep_ms(100);
        std::iter::from_fn(|| {
            receiver
                .next_packet()
                .ok()
                .map(|packet| packet.data == bytes)
        })
        .any(|same| same)
    };
    let tags = [&[0x81, 0, 0, 7][..], &[0x88, 0xa8, 0, 7, 0x81, 0, 0, 9]];
    assert!(tags.iter().all(|tags| arrives(tags)));
    agent.quarantine(&device);
    assert!(!tags.iter().any(|tags| arrives(tags)));
}

/// Probes the closed ports of `target` until the scanner is blocked.
pub fn scan_until_blocked(agent: &Agent<'_>, scanner: &Node, target: &Node, id: &str) {
    let _scan = scanner
        .parse_command(&format!(
            "nmap -n -Pn -sS --max-rate 500 -p 1-30000 {}",
            target.v4
        ))
        .stdout(Stdio::null())
        .start();
    wait_until("the scanner is blocked", || agent.is_enforced(id));
}

#[test]
#[ignore = "needs root"]
fn scanner_is_blocked_and_evidence_is_saved() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let scanner = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&scanner);
    scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
    assert!(!scanner.can_ping(server.v4));
    assert!(
        agent
            .build_command("explain 10.77.0.10")
            .expect_stdout()
            .contains("scan: ")
    );
    wait_until("the event is logged", || {
        read(agent.path("state/events.jsonl")).contains("\"quarantined\"")
    });
    let files = || {
        std::fs::read_dir(agent.path("state/evidence"))
            .into_iter()
            .flatten()
            .flatten()
    };
    wait_until("evidence is saved", || {
        files().any(|file| file.metadata().unwrap().len() > 1000)
    });
    let evidence = files().next().unwrap().path();
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&evidence.metadata().unwrap()) & 0o777,
        0o600
    );
    assert!(
        gateway
            .parse_command("tcpdump -Z root -nr")
            .arg(evidence)
            .expect_stdout()
            .contains("Flags [S]")
    );
}

#[test]
#[ignore = "needs root"]
fn forged_mac_on_another_port_does_not_block_its_owner() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let owner = gateway.attach_device(10);
    let forger = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&owner);
    forger.run(&format!("ip link set eth0 address {}", owner.mac));
    scan_until_blocked(&agent, &forger, &server, &format!("{}@p11", owner.mac));
    wait_until("the owner gets through", || owner.can_ping(server.v4));
    assert!(!forger.can_ping(server.v4));
    assert_ne!(agent.device(&owner.mac)["state"], "quarantined");
}

#[test]
#[ignore = "needs root"]
fn subscriber_block_affects_only_its_tunnel() {
    let core = Node::gateway();
    let radio = core.attach_device(10);
    let user_plane = core.bind_udp(2152);
    let agent = Agent::start_new(
        &core,
        &format!("{ENFORCING}tunnel-peers = ['10.77.0.0/24']"),
    );
    let mut wire = radio.open_raw_socket();
    let mut arrives = |subscriber: u32, teid: u32, port: u16, flags: TcpFlags| {
        let mut bytes = Vec::new();
        let from = Host::numbered(0x2d_0000 + subscriber).with_port(port);
        frames::build_in_gtp(
            &mut bytes,
            (radio.host(), core.host()),
            teid,
            true,
            (from, core.host(), TransportPayload::bare(flags, 1, 1)),
        );
        wire.sendpacket(bytes).unwrap();
        user_plane.recv(&mut [0; 256]).is_ok()
    };
    wait_until("both are known", || {
        arrives(1, 0x101, 1000, TcpFlags::ACK)
            && arrives(2, 0x102, 1000, TcpFlags::ACK)
            && !agent.device("10.45.0.2").is_null()
    });
    agent.build_command("quarantine 10.45.0.1").expect_stdout();
    assert!(!arrives(1, 0x101, 1000, TcpFlags::ACK));
    assert!(arrives(2, 0x102, 1000, TcpFlags::ACK) && radio.can_ping(core.v4));

    wait_until("the block follows it to a new tunnel", || {
        !arrives(1, 0x201, 1000, TcpFlags::ACK)
    });
    agent.build_command("release 10.45.0.1").expect_stdout();
    assert!(
        !arrives(1, 0x201, 1000, TcpFlags::ACK),
        "the old connection must stay blocked"
    );
    assert!(arrives(1, 0x201, 1001, TcpFlags::SYN) && arrives(1, 0x201, 1001, TcpFlags::ACK));
}

#[test]
#[ignore = "needs root"]
fn quarantine_blocks_ten_thousand_devices() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let macs = (1..10_000).map(|number| Host::numbered(0x1_0000 + number).mac.to_string());
    let mut command = agent.build_command("quarantine");
    command.args(macs).arg(&device.mac);
    wait_until("10,000 are blocked", || {
        command.expect_stdout().starts_with("10000 devices")
    });
    assert!(!device.can_ping(gateway.v4));
    assert_eq!(agent.get_metric("blocked_devices"), 10_000.0);
    agent.build_command("release --all").expect_stdout();
    wait_until("it is reachable again", || device.can_ping(gateway.v4));
    wait_until("one is blocked", || {
        agent
            .build_command("quarantine")
            .arg(&device.mac)
            .expect_stdout()
            .contains("blocked")
    });
}

#[test]
#[ignore = "needs root"]
fn protected_and_observed_devices_are_not_blocked() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let protected = gateway.attach_device(10);
    let scanner = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, "interfaces = ['br0']\nprotect = ['10.77.0.10']");
    for device in [&protected, &scanner] {
        agent.wait_for_device(device);
        device.run(&format!("nmap -n -Pn -sS -p 1-1000 {}", server.v4));
    }
    wait_until("both are noticed", || {
        agent.device(&protected.mac)["state"] == "suspect"
            && agent.device(&scanner.mac)["state"] == "quarantined"
    });
    assert!(!agent.is_enforced(&scanner.mac) && scanner.can_ping(server.v4));
    assert!(
        agent
            .build_command("quarantine")
            .arg(&scanner.mac)
            .expect_failure(1)
            .contains("--enforce")
    );

    agent.reload(&format!("{ENFORCING}protect = ['10.77.0.10']"));
    wait_until("it enforces", || agent.get_metric("enforcing") == 1.0);
    assert!(
        agent
            .build_command("quarantine")
            .arg(&protected.mac)
            .expect_failure(1)
            .contains("protect list")
    );
    assert!(
        agent
            .build_command("quarantine")
            .arg(&gateway.mac)
            .expect_failure(1)
            .contains("this gateway")
    );
    assert!(scanner.can_ping(server.v4) && protected.can_ping(server.v4));
}
