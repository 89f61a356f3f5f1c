//! Live capture under bulk traffic, and with many ports.

use std::process::Stdio;

use crate::enforcement::scan_until_blocked;
use crate::support::agent::{Agent, ENFORCING};
use crate::support::frame_probe::{add_vlan_tag, build_udp};
use crate::support::netns::Node;
use crate::support::{Run, read, wait_until};

#[test]
#[ignore = "needs root"]
fn scan_beside_a_bulk_transfer_is_caught_without_drops() {
    // A bridge uses the shared ring, and a single interface uses libpcap.
    for interface in ["br0", "p10"] {
        let gateway = Node::gateway();
        let server = gateway.attach_uplink();
        let scanner = gateway.attach_device(10);
        let neighbor = gateway.attach_device(11);
        let agent = Agent::start_new(&gateway, &ENFORCING.replace("br0", interface));
        agent.wait_for_device(&scanner);
        let _iperf_server = server
            .parse_command("iperf3 -s")
            .stdout(Stdio::null())
            .start();
        wait_until("iperf3 listens", || server.run("ss -tln").contains(":5201"));
        let mut iperf = match interface {
            "br0" => neighbor.parse_command("iperf3 -c 10.77.1.2 -b 1G -t 60 --bidir"),
            _ => scanner.parse_command("iperf3 -c 10.77.1.2 -b 1G -t 60 --bidir"),
        };
        let _iperf_client = iperf.stdout(Stdio::null()).stderr(Stdio::null()).start();
        wait_until("the transfer runs", || {
            agent.get_metric("bytes_total") > 2e8
        });
        scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
        assert_eq!(
            agent.get_metric("capture_dropped_total"),
            0.0,
            "{interface}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn bridge_port_needs_less_than_half_a_megabyte() {
    let gateway = Node::gateway();
    let _device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, "interfaces = ['br0']");
    let read_resident_kilobytes = || {
        let status = read(format!("/proc/{}/status", agent.id()));
        let (_, value) = status.split_once("VmRSS:").unwrap();
        value
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let kilobytes_before = read_resident_kilobytes();
    for number in 0..40 {
        gateway.run(&format!(
            "ip link add name idle{number} up master br0 type veth"
        ));
    }
    wait_until("all ports are captured", || {
        agent.get_metric("interfaces") == 41.0
    });
    let kilobytes_per_port = (read_resident_kilobytes() - kilobytes_before) / 40.0;
    assert!(kilobytes_per_port < 500.0, "{kilobytes_per_port}");
}

#[test]
#[ignore = "needs root"]
fn shared_ring_keeps_the_vlan_tag_and_the_port() {
    let gateway = Node::gateway();
    let neighbor = gateway.attach_device(10);
    let device = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&neighbor);
    let frame = add_vlan_tag(build_udp(device.host(), neighbor.host()));
    device.open_raw_socket().sendpacket(&frame[..]).unwrap();
    wait_until("the frame is captured", || {
        agent.device(&device.mac)["interface"] == "p11"
    });
    crate::support::sleep_ms(300);
    agent.quarantine(&device);
    wait_until("the evidence has the frame", || {
        let files = std::fs::read_dir(agent.path("state/evidence"))
            .into_iter()
            .flatten();
        files.flatten().any(|file| {
            let capture = std::fs::read(file.path()).unwrap();
            capture.windows(frame.len()).any(|bytes| bytes == frame)
        })
    });
}
