//! A block passes only its exemptions, affects no other device, and is never reported falsely.

use std::net::IpAddr;

use edgetrust::packet::TcpFlags;
use edgetrust::platform::clock::get_uptime;
use edgetrust::simulate::frames::{Host, TransportPayload};

use crate::enforcement::{delivers_data, open_connection, scan_until_blocked};
use crate::support::agent::{Agent, ENFORCING};
use crate::support::engine_harness::frame;
use crate::support::frame_probe::{FrameProbe, add_vlan_tag, build_host, build_tcp, build_udp};
use crate::support::netns::Node;
use crate::support::{Run, decode_lossy, get_repository_path, read, sleep_ms, wait_until};

const IPV6_DESTINATION: std::ops::Range<usize> = 38..54;
const NDP_TARGET: std::ops::Range<usize> = 62..78;

fn set_ipv6_field(mut frame: Vec<u8>, range: std::ops::Range<usize>, address: IpAddr) -> Vec<u8> {
    let IpAddr::V6(address) = address else {
        panic!("{address} is not IPv6");
    };
    frame[range].copy_from_slice(&address.octets());
    frame
}

#[rustfmt::skip]
#[test]
#[ignore = "needs root"]
fn quarantine_passes_only_dhcp_gateway_resolution_and_gateway_ssh() {
    use TransportPayload::{Echo, NeighborQuery, NeighborReply};
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let device = gateway.attach_device(10);
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&device);
    agent.wait_for_device(&neighbor);
    agent.quarantine(&device);

    let own4 = |port| build_host(&device, device.v4, port);
    let own6 = |port| build_host(&device, device.v6, port);
    let routed = |address, port| build_host(&gateway, address, port);
    let bridged = |address, port| build_host(&neighbor, address, port);
    let forged = build_host(&device, neighbor.v4, 4000);
    let broadcast_mac = "ff:ff:ff:ff:ff:ff".parse().unwrap();
    let broadcast = Host { mac: broadcast_mac, ..routed([255; 4].into(), 67) };
    let solicitation = frame(own6(0), routed(gateway.v6, 0), NeighborQuery);
    let advertisement = frame(own6(0), routed(gateway.v6, 0), NeighborReply);
    let mut other_ether_type = build_udp(own4(68), bridged(neighbor.v4, 67));
    other_ether_type[12..14].copy_from_slice(&[0x88, 0xb5]);
    let exempt = [
        ("DHCP broadcast", build_udp(own4(68), broadcast)),
        ("DHCP renewal", build_udp(own4(68), routed(gateway.v4, 67))),
        ("DHCPv6", build_udp(own6(546), routed(gateway.v6, 547))),
        ("ARP", frame(own4(0), routed(gateway.v4, 0), NeighborQuery)),
        ("tagged ARP", add_vlan_tag(frame(own4(0), routed(gateway.v4, 0), NeighborQuery))),
        ("solicitation", solicitation.clone()),
        ("advertisement", advertisement.clone()),
        ("SSH", build_tcp(own4(4000), routed(gateway.v4, 22), TcpFlags::SYN)),
        ("SSH over IPv6", build_tcp(own6(4000), routed(gateway.v6, 22), TcpFlags::SYN)),
    ];
    let blocked = [
        ("DHCP past the uplink", build_udp(own4(68), routed(server.v4, 67))),
        ("DHCP to a neighbor", build_udp(own4(68), bridged(neighbor.v4, 67))),
        ("DHCP to a neighbor's MAC", build_udp(own4(68), bridged(gateway.v4, 67))),
        ("IP broadcast to one MAC", build_udp(own4(68), bridged([255; 4].into(), 67))),
        ("DHCPv6 past the uplink", build_udp(own6(546), routed(server.v6, 547))),
        ("SSH to a neighbor's MAC", build_tcp(own4(4001), bridged(gateway.v4, 22), TcpFlags::SYN)),
        ("SSH past the uplink", build_tcp(own4(4002), routed(server.v4, 22), TcpFlags::SYN)),
        ("SSH with a forged source", build_tcp(forged, routed(gateway.v4, 22), TcpFlags::SYN)),
        ("UDP port 22", build_udp(own4(4003), routed(gateway.v4, 22))),
        ("DNS", build_udp(own4(4004), routed(gateway.v4, 53))),
        ("echo", frame(own4(0), routed(gateway.v4, 0), Echo { reply: false })),
        ("tagged UDP", add_vlan_tag(build_udp(own4(68), bridged(neighbor.v4, 67)))),
        ("two tags", add_vlan_tag(add_vlan_tag(build_udp(own4(68), bridged(neighbor.v4, 67))))),
        ("other EtherType", other_ether_type),
        ("ARP for a neighbor", frame(own4(0), bridged(neighbor.v4, 0), NeighborQuery)),
        ("ARP as a neighbor", frame(forged, routed(gateway.v4, 0), NeighborReply)),
        ("solicitation for a neighbor", frame(own6(0), bridged(neighbor.v6, 0), NeighborQuery)),
        ("solicitation past the uplink", set_ipv6_field(solicitation, IPV6_DESTINATION, server.v6)),
        ("advertisement as a neighbor", set_ipv6_field(advertisement, NDP_TARGET, neighbor.v6)),
    ];
    let mut probe = FrameProbe::new(&device, &gateway);
    probe.assert_passes(true, &exempt);
    probe.assert_passes(false, &blocked);

    let ssh_data = build_tcp(own4(4000), routed(gateway.v4, 22), TcpFlags::ACK);
    for (frame, burst, rate) in [
        (&exempt[1].1, 10.0, 2.0),
        (&exempt[3].1, 10.0, 5.0),
        (&exempt[7].1, 5.0, 0.1),
        (&ssh_data, 200.0, 100.0),
    ] {
        let started_at = get_uptime();
        let passed_count = probe.count_passed(&vec![frame.clone(); 600]);
        let limit = burst + 1.0 + rate * get_uptime().since(started_at).as_secs_f64();
        assert!(passed_count as f64 <= limit, "{passed_count} passed, limit {limit}");
    }

    // Without the block, the probe detects every frame.
    agent.build_command("release --all").expect_stdout();
    probe.assert_passes(true, &blocked);
}

#[test]
#[ignore = "needs root"]
fn forged_segments_do_not_sever_a_neighbors_connection() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let device = gateway.attach_device(10);
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&neighbor);
    agent.quarantine(&device);
    let mut connection = open_connection(&neighbor, &server, server.v4, 7001);
    let client_port = connection.0.local_addr().unwrap().port();
    let segment = build_tcp(
        build_host(&device, neighbor.v4, client_port),
        build_host(&gateway, server.v4, 7001),
        TcpFlags::ACK,
    );
    FrameProbe::new(&device, &gateway).assert_passes(false, &[("forged ACK", segment)]);
    assert!(delivers_data(&mut connection));
}

#[test]
#[ignore = "needs root"]
fn address_block_is_enforced_only_once_it_covers_the_mac() {
    let gateway = Node::gateway();
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let output = agent.build_command("quarantine 10.77.0.10").get_output();
    assert!(output.status.success());
    assert!(decode_lossy(&output.stderr).contains("not fully blocked"));
    assert_eq!(agent.get_metric("blocked_devices"), 0.0);

    let device = Node::new(0, 10);
    gateway.connect_host(&device, "p10");
    gateway.run("ip link set p10 master br0");
    wait_until("the block covers the MAC", || {
        device.run("ip neighbour flush all");
        !device.can_ping(gateway.v4) && agent.get_metric("blocked_devices") == 1.0
    });
    let as_gateway = build_host(&device, gateway.v4, 0);
    let poison = frame(as_gateway, neighbor.host(), TransportPayload::NeighborReply);
    FrameProbe::new(&device, &gateway).assert_passes(false, &[("ARP reply", poison)]);
    assert!(!device.can_ping(gateway.v6));
}

#[test]
#[ignore = "needs root"]
fn second_agent_cannot_erase_the_table() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let first = Agent::start_new(&gateway, ENFORCING);
    first.quarantine(&device);
    let listen = "http.listen = '127.0.0.1:9478'\n";
    let mut second = Agent::new(&gateway, &format!("{listen}{ENFORCING}"));
    assert!(
        second
            .command()
            .expect_failure(1)
            .contains("already enforcing")
    );

    second.configure(&format!("{listen}interfaces = ['br0']"));
    second.start();
    second.reload(&format!("{listen}{ENFORCING}"));
    wait_until("the reload is rejected", || {
        second.has_warning("already enforcing")
    });
    second.stop();
    assert!(!device.can_ping(gateway.v4));
    assert_eq!(first.get_metric("firewall_repairs_total"), 0.0);
}

#[test]
#[ignore = "needs root"]
fn automatic_block_follows_a_renamed_port() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let scanner = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&scanner);
    scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
    for change in ["p10 down", "p10 name renamed", "renamed up"] {
        gateway.run(&format!("ip link set {change}"));
    }
    wait_until("the block is on the renamed port", || {
        let device = agent.device(&scanner.mac);
        device["interface"] == "renamed" && device["enforced"] == true
    });
    assert!(!scanner.can_ping(server.v4));
    agent.build_command("release --all").expect_stdout();
    wait_until("the link works", || scanner.can_ping(server.v4));
}

#[test]
#[ignore = "needs root"]
fn later_default_route_suspends_blocks_unless_it_is_advertised() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.quarantine(&device);
    gateway.run("ip -6 route add default via fe80::2 dev br0 proto ra");
    wait_until("the route is reported", || {
        agent.has_warning("router advertisement")
    });
    assert!(agent.is_enforced(&device.mac) && !device.can_ping(gateway.v4));

    gateway.run("ip route add default via 10.77.0.2");
    wait_until("the block is suspended", || device.can_ping(gateway.v4));
    assert!(!agent.is_enforced(&device.mac) && agent.has_warning("blocks are suspended"));
    assert_eq!(gateway.get("http://127.0.0.1:9477/healthz").0, 503);
    gateway.run("ip route delete default");
    wait_until("the block is restored", || agent.is_enforced(&device.mac));
    assert!(!device.can_ping(gateway.v4));
}

fn format_hook_config(name: &str) -> String {
    let script = get_repository_path("config/hooks").join(name);
    format!("{ENFORCING}[firewall]\nkind = 'hook'\nblock-timeout = '6s'\nhook = [{script:?}]")
}

#[test]
#[ignore = "needs root"]
fn replaced_hook_releases_its_blocks() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, &format_hook_config("iptables"));
    agent.quarantine(&device);
    assert!(gateway.run("iptables -t raw -S").contains(&device.mac));
    let log = agent.path("hook-input");
    agent.reload(&format!(
        "{ENFORCING}firewall = {{ kind = 'hook', hook = ['tee', {log:?}] }}"
    ));
    wait_until("the new hook has the block", || {
        read(&log).contains("quarantined")
    });
    assert!(!gateway.run("iptables -t raw -S").contains(&device.mac));
}

#[test]
#[ignore = "needs root"]
fn shipped_hooks_limit_dhcp_to_the_link_and_expire_after_a_crash() {
    for hook in ["iptables", "ipset"] {
        let gateway = Node::gateway();
        let server = gateway.attach_uplink();
        let device = gateway.attach_device(10);
        let mut agent = Agent::start_new(&gateway, &format_hook_config(hook));
        let client = device.bind_udp(68);
        let is_delivered = |node: &Node| {
            let socket = node.bind_udp(67);
            client.send_to(b"request", (node.v4, 67)).unwrap();
            socket.recv(&mut [0; 16]).is_ok()
        };
        wait_until("the uplink works", || is_delivered(&server));
        agent.quarantine(&device);
        wait_until("the hook has made the block", || {
            agent.is_enforced(&device.mac)
        });
        sleep_ms(6500);
        assert!(is_delivered(&gateway) && !is_delivered(&server), "{hook}");
        agent.kill();
        wait_until("the block expires", || device.can_ping(server.v4));
    }
}
