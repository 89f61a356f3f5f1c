//! Recovery from firewall and interface failures, and enforcement through the hook.

use std::os::unix::fs::PermissionsExt;

use crate::enforcement::scan_until_blocked;
use crate::support::agent::{Agent, ENFORCING};
use crate::support::netns::Node;
use crate::support::{Run, get_repository_path, read, sleep_ms, wait_until, write};

#[test]
#[ignore = "needs root"]
fn flushed_ruleset_is_repaired() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.quarantine(&device);
    for change in [
        "flush ruleset",
        "flush chain netdev edgetrust classify",
        "flush set netdev edgetrust quarantined_mac_anywhere",
    ] {
        let repairs = agent.get_metric("firewall_repairs_total");
        gateway.run(&format!("nft {change}"));
        wait_until("the table is repaired", || {
            agent.get_metric("firewall_repairs_total") > repairs
        });
        assert!(!device.can_ping(gateway.v4), "{change}");
    }
    let repairs = agent.get_metric("firewall_repairs_total");
    sleep_ms(1500);
    assert_eq!(
        agent.get_metric("firewall_repairs_total"),
        repairs,
        "its own changes must not count as repairs"
    );
}

#[test]
#[ignore = "needs root"]
fn blocks_are_renewed_and_expire_after_a_crash() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let mut agent = Agent::start_new(
        &gateway,
        &format!("{ENFORCING}firewall.block-timeout = '6s'"),
    );
    agent.quarantine(&device);
    assert!((0..25).all(|_| !device.can_ping(gateway.v4)));
    agent.kill();
    assert!(!device.can_ping(gateway.v4));
    wait_until("the block expires", || device.can_ping(gateway.v4));
    agent.start();
    wait_until("the block is restored", || agent.is_enforced(&device.mac));
    assert!(!device.can_ping(gateway.v4));
    agent.stop();
    assert_eq!(gateway.run("nft list ruleset"), "");
}

#[test]
#[ignore = "needs root"]
fn added_and_removed_ports_are_tracked() {
    let gateway = Node::gateway();
    let agent = Agent::start_new(&gateway, ENFORCING);
    let device = gateway.attach_device(10);
    agent.wait_for_device(&device);
    agent.quarantine(&device);
    for port in ["p10", "other"] {
        gateway.run("ip link delete p10");
        wait_until("the port is gone", || agent.get_metric("interfaces") == 0.0);
        gateway.connect_host(&device, port);
        gateway.run(&format!("ip link set {port} master br0"));
        let before = agent.get_metric("packets_total");
        wait_until("it is watched and blocked", || {
            !device.can_ping(gateway.v4) && agent.get_metric("packets_total") > before
        });
        assert!(agent.is_enforced(&device.mac) && !device.can_ping(gateway.v4));
    }
    gateway.run("ip link set br0 down");
    wait_until("the fault shows", || {
        gateway.get("http://127.0.0.1:9477/healthz").0 == 503
    });
    gateway.run("ip link set br0 up");
    wait_until("the fault clears", || {
        gateway.get("http://127.0.0.1:9477/healthz").0 == 200
    });
}

#[test]
#[ignore = "needs root"]
fn bridged_packet_is_counted_once() {
    let gateway = Node::gateway();
    let sender = gateway.attach_device(10);
    let receiver = gateway.attach_device(11);
    let _bystander = gateway.attach_device(12);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let socket = sender.bind_udp(5000);
    let _sink = receiver.bind_udp(5000);
    socket.set_broadcast(true).unwrap();
    for to in [receiver.v4, [10, 77, 0, 255].into()] {
        for _ in 0..100 {
            socket.send_to(&[0; 1000], (to, 5000)).unwrap();
        }
    }
    let bytes = || agent.device(&sender.mac)["bytes"].as_u64().unwrap_or(0);
    wait_until("they are counted", || bytes() >= 200 * 1042);
    sleep_ms(300);
    assert!(bytes() < 205 * 1042, "{}", bytes());
}

#[test]
#[ignore = "needs root"]
fn firewall_failure_is_reported_and_retried() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let mut agent = Agent::new(&gateway, ENFORCING);
    let broken = write(
        agent.directory(),
        "nft",
        "#!/bin/sh\necho 'out of memory' >&2\nexit 1\n",
    );
    std::fs::set_permissions(&broken, PermissionsExt::from_mode(0o755)).unwrap();
    agent.wrapper = format!("env PATH={}", agent.directory().display());
    agent.start();
    let stderr = agent
        .build_command("quarantine")
        .arg(&device.mac)
        .expect_failure(1);
    assert!(
        stderr.contains("NOT blocked") && stderr.contains("out of memory"),
        "{stderr}"
    );
    assert!(!agent.is_enforced(&device.mac) && agent.has_warning("out of memory"));
    assert!(
        agent.get_metric("firewall_up") == 0.0 && agent.get_metric("firewall_errors_total") > 0.0
    );
    std::fs::remove_file(broken).unwrap();
    wait_until("the block is made", || agent.is_enforced(&device.mac));
    assert!(!device.can_ping(gateway.v4));
}

#[test]
#[ignore = "needs root"]
fn shipped_hooks_block_and_release() {
    for hook in ["iptables", "ipset"] {
        let gateway = Node::gateway();
        let server = gateway.attach_uplink();
        let device = gateway.attach_device(10);
        let neighbor = gateway.attach_device(11);
        let script = get_repository_path("config/hooks").join(hook);
        let mut agent = Agent::start_new(
            &gateway,
            &format!("{ENFORCING}firewall = {{ kind = 'hook', hook = [{script:?}] }}"),
        );
        let is_reachable = || device.can_ping(server.v4) && device.can_ping(server.v6);
        wait_until("it gets through", is_reachable);
        agent.wait_for_device(&device);
        agent.quarantine(&device);
        assert!(
            ![server.v4, server.v6, gateway.v4]
                .into_iter()
                .any(|to| device.can_ping(to)),
            "{hook}"
        );
        assert!(neighbor.can_ping(server.v4));
        agent.build_command("release --all").expect_stdout();
        wait_until("it is reachable again", is_reachable);
        agent.build_command("quarantine 10.77.1.2").expect_stdout();
        assert!(!server.can_ping(gateway.v4), "{hook}");
        agent.quarantine(&device);
        agent.stop();
        wait_until("a clean stop lifts the block", is_reachable);
    }
}

#[test]
#[ignore = "needs root"]
fn mirror_port_is_enforced_only_by_hook() {
    let switch = Node::gateway();
    let server = switch.attach_uplink();
    let scanner = switch.attach_device(10);
    let monitor = Node::alone();
    switch.add_veth_pair("mirror", &monitor, "eth0");
    switch.run("tc qdisc add dev p10 clsact");
    for direction in ["ingress", "egress"] {
        switch.run(&format!(
            "tc filter add dev p10 {direction} u32 match u32 0 0 action mirred egress mirror dev mirror"
        ));
    }
    let agent = Agent::start_new(&monitor, "mirrors = ['eth0']\nenforce = true");
    agent.wait_for_device(&scanner);
    assert!(
        agent
            .build_command("quarantine")
            .arg(&scanner.mac)
            .expect_failure(1)
            .contains("firewall.hook")
    );
    agent.reload(&format!(
        "mirrors = ['eth0']\nenforce = true\nfirewall.hook = ['tee', {:?}]",
        agent.path("hook-input")
    ));
    scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
    wait_until("the hook is called", || {
        read(agent.path("hook-input")).contains(&format!("\"mac\":\"{}\"", scanner.mac))
    });
}

#[test]
#[ignore = "needs root"]
fn default_route_and_missing_interface_are_rejected() {
    let device = Node::gateway();
    for route in [
        "via 10.77.0.2",
        "nexthop via 10.77.0.2 nexthop via 10.77.0.3",
    ] {
        device.run(&format!("ip route replace default {route}"));
        assert!(
            Agent::new(&device, ENFORCING)
                .command()
                .expect_failure(2)
                .contains("default route"),
            "{route}"
        );
    }
    let stderr = Agent::new(&device, "interfaces = ['eth7']")
        .command()
        .expect_failure(1);
    assert!(
        stderr.contains("no interface eth7") && stderr.contains("br0"),
        "{stderr}"
    );
}
