//! Restrictions from end to end, with dnsmasq, mosquitto, OpenSSH and nmap in namespaces.

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;

use crate::support::agent::{Agent, ENFORCING, FAST_LEARNING};
use crate::support::netns::Node;
use crate::support::{Process, Run, find_events, read, sleep_ms, wait_until, write};

const BROKER_NAME: &str = "broker.example.com";

#[track_caller]
fn assert_no_containment(agent: &Agent<'_>) {
    let status = agent.status();
    for kind in ["restricted", "quarantined"] {
        assert!(find_events(&status, kind).is_empty(), "{status}");
    }
}

#[test]
#[ignore = "needs root"]
fn restricted_sensor_keeps_its_broker_and_reaches_nobody_new() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let sensor = gateway.attach_device(10);
    let neighbor = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let directory = agent.directory();
    server.run("ip address add 10.77.1.3/24 dev eth0");
    let hosts = write(directory, "hosts", format!("10.77.1.2 {BROKER_NAME}\n"));
    let dnsmasq = gateway
        .parse_command("dnsmasq -k -C /dev/null -u root --no-resolv --no-hosts --pid-file= -H")
        .arg(hosts)
        .start();
    let settings = write(
        directory,
        "broker",
        "listener 1883\nallow_anonymous true\nlog_dest none\n",
    );
    let _broker = server.parse_command("mosquitto -c").arg(settings).start();
    server.wait_for_port(1883);
    gateway.wait_for_port(53);
    let log = File::create(agent.path("received")).unwrap();
    let _subscriber = server
        .parse_command("mosquitto_sub -h 127.0.0.1 -t #")
        .stdout(log)
        .start();
    let is_received = |message: &str| {
        read(agent.path("received"))
            .lines()
            .any(|line| line == message)
    };

    // `ip netns exec` creates a mount namespace, so the bind mount affects only this command.
    let resolver = write(directory, "resolv.conf", "nameserver 10.77.0.1\n");
    let script = format!("mount --bind {resolver:?} /etc/resolv.conf && exec \"$@\"");
    let build_publisher = |arguments: &str| {
        let mut command =
            sensor.command(["sh", "-c", &script, "sh", "mosquitto_pub", "-t", "room"]);
        command
            .args(["-h", BROKER_NAME])
            .args(arguments.split_whitespace());
        command
    };
    let mut session = build_publisher("-l").stdin(Stdio::piped()).start();
    let mut send_in_session =
        |message: &str| writeln!(session.0.stdin.as_mut().unwrap(), "{message}").unwrap();
    wait_until("the first reading arrives", || {
        send_in_session("first");
        sleep_ms(200);
        is_received("first")
    });
    agent.wait_for_device(&sensor);

    agent
        .build_command("restrict")
        .arg(&sensor.mac)
        .expect_stdout();
    let _listeners = [
        gateway.listen(23),
        neighbor.listen(23),
        neighbor.listen(1883),
        server.listen(23),
    ];
    let scan_report = agent.path("scan");
    let mut scan = sensor
        .parse_command("nmap -n -Pn -sS --max-retries 0 --max-rtt-timeout 200ms -p 21-25,80,1883 10.77.0.1 10.77.0.11 10.77.1.2-3")
        .stdout(File::create(&scan_report).unwrap())
        .start();
    for round in 0..20 {
        send_in_session(&format!("session-{round}"));
        build_publisher(&format!("-m single-{round}")).expect_stdout();
        sleep_ms(100);
    }
    assert!(scan.0.wait().unwrap().success());
    let report = read(scan_report);
    let answered = report
        .lines()
        .filter(|line| line.contains(" open ") || line.contains(" closed "));
    assert_eq!(answered.count(), 1, "only the broker may answer: {report}");

    let new_address = IpAddr::from([10, 77, 1, 3]);
    assert!(sensor.connect(new_address, 1883).is_none());
    write(directory, "hosts", format!("{new_address} {BROKER_NAME}\n"));
    dnsmasq.signal(Signal::HUP);
    wait_until("the name leads to the new address", || {
        build_publisher("-m moved").expect_stdout();
        sensor.connect(new_address, 1883).is_some()
    });
    send_in_session("last");
    wait_until("every reading arrives", || {
        let has_round = |round| {
            is_received(&format!("session-{round}")) && is_received(&format!("single-{round}"))
        };
        (0..20).all(has_round) && is_received("moved") && is_received("last")
    });
    let device = agent.device(&sensor.mac);
    assert!(
        device["state"] == "restricted" && device["enforced"] == true,
        "{device}"
    );
    assert_eq!(agent.get_metric("enforced_restrictions"), 1.0);

    agent
        .build_command("release")
        .arg(&sensor.mac)
        .expect_stdout();
    wait_until("the neighbor is reachable", || {
        sensor.connect(neighbor.v4, 23).is_some()
    });
}

#[test]
#[ignore = "needs root"]
fn approve_admits_a_new_device() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let _listener = server.listen(443);
    let config = format!("admission = true\n{ENFORCING}{FAST_LEARNING}");
    let agent = Agent::start_new(&gateway, &config);
    // Devices that appear during the learning period are part of the site.
    sleep_ms(5000);
    let newcomer = gateway.attach_device(10);
    wait_until("the new device is restricted", || {
        agent.is_enforced(&newcomer.mac)
    });
    assert!(newcomer.connect(server.v4, 443).is_none());
    agent
        .build_command("approve")
        .arg(&newcomer.mac)
        .expect_stdout();
    wait_until("the server is reachable", || {
        newcomer.connect(server.v4, 443).is_some()
    });
}

/// Starts an SSH server that accepts the key `key` in the agent's directory, and no password.
fn start_ssh_server(server: &Node, agent: &Agent<'_>) -> Process {
    let key = agent.path("key");
    Command::new("ssh-keygen")
        .args(["-q", "-t", "ed25519", "-N", "", "-f"])
        .arg(&key)
        .expect_stdout();
    std::fs::create_dir_all("/run/sshd").unwrap();
    let key = key.display();
    let settings = format!(
        "HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM no\n\
         PermitRootLogin prohibit-password\nSetEnv HOME=/nonexistent\nKexAlgorithms curve25519-sha256\n"
    );
    let path = write(agent.directory(), "sshd_config", settings);
    let process = server
        .parse_command("/usr/sbin/sshd -D -E /dev/null -f")
        .arg(path)
        .start();
    server.wait_for_port(22);
    process
}

#[test]
#[ignore = "needs root"]
fn successful_ssh_logins_cause_nothing_and_wrong_passwords_are_stopped() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let backup_job = gateway.attach_device(10);
    let guesser = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let _sshd = start_ssh_server(&server, &agent);
    let ssh = "ssh -F /dev/null -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o ConnectTimeout=1";
    let key = agent.path("key");
    for _ in 0..100 {
        backup_job.run(&format!(
            "{ssh} -i {} root@{} true",
            key.display(),
            server.v4
        ));
    }
    sleep_ms(300);
    assert_no_containment(&agent);
    assert!(find_events(&agent.status(), "suspect").is_empty());

    let mut logins = (1..).map(|attempt| {
        let login = format!(
            "sshpass -p wrong{attempt} {ssh} -o PubkeyAuthentication=no unknown-user@{}",
            server.v4
        );
        guesser.parse_command(&login).stderr(Stdio::null()).start()
    });
    // The login is polled: if the restriction severs its connection, it hangs until the release.
    let mut login = logins.next().unwrap();
    wait_until("the guesser is restricted", || {
        if let Some(status) = login.0.try_wait().unwrap() {
            assert!(!status.success());
            login = logins.next().unwrap();
        }
        agent.is_enforced(&guesser.mac)
    });
    let device = agent.device(&guesser.mac);
    assert_eq!(device["state"], "restricted");
    assert!(
        device["reason"]
            .as_str()
            .unwrap()
            .starts_with("password-guessing: "),
        "{device}"
    );
    assert!(guesser.connect(server.v4, 22).is_none());
    assert!(backup_job.connect(server.v4, 22).is_some());
}

#[test]
#[ignore = "needs root"]
fn uplink_outage_blocks_nobody() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let devices = Vec::from_iter((10..14).map(|number| gateway.attach_device(number)));
    server.run("ip route add local 10.77.2.0/24 dev lo");
    gateway.run("ip route add 10.77.2.0/24 via 10.77.1.2");
    let agent = Agent::start_new(&gateway, ENFORCING);
    let _listener = server.listen(443);
    // Each device tries the addresses of its cloud service in turn, as a pool of servers gives.
    let count_connections = |numbers: std::ops::Range<u8>| {
        let try_address = |number| {
            let address = SocketAddr::from(([10, 77, 2, number], 443));
            TcpStream::connect_timeout(&address, Duration::from_millis(60)).is_ok()
        };
        let count_for_device = |device: &Node| {
            device.run_in_namespace(|| {
                numbers
                    .clone()
                    .filter(|&number| try_address(number))
                    .count()
            })
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(
                devices
                    .iter()
                    .map(|device| scope.spawn(|| count_for_device(device))),
            );
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .sum::<usize>()
        })
    };
    wait_until("the uplink works", || count_connections(1..4) == 12);
    sleep_ms(2000);
    server.run("ip link set eth0 down");
    assert_eq!(count_connections(1..101), 0);
    sleep_ms(4000);
    assert_no_containment(&agent);
}
