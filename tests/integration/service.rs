//! The agent as a service: privileges, signals, systemd's protocol, and what operators ask of it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use crate::enforcement::scan_until_blocked;
use crate::protocols::make_certificates;
use crate::support::agent::{Agent, ENFORCING};
use crate::support::netns::Node;
use crate::support::{
    Run, decode_lossy, edgetrust, get_array, get_repository_path, sleep_ms, wait_until, write,
};

const NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups --no-new-privs";

#[test]
#[ignore = "needs root"]
fn agent_needs_only_net_raw_and_net_admin() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let scanner = gateway.attach_device(10);
    let mut agent = Agent::new(&gateway, ENFORCING);
    chown(agent.directory(), Some(65_534), None).unwrap();
    agent.install_binary();
    agent.wrapper = NOBODY.into();
    assert!(agent.command().expect_failure(1).contains("CAP_NET_RAW"));
    let both = "-all,+net_raw,+net_admin";
    agent.wrapper =
        format!("{NOBODY} --bounding-set {both} --inh-caps {both} --ambient-caps {both}");
    agent.start();
    scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
    assert!(!scanner.can_ping(server.v4));
    assert_eq!(
        agent.path("socket").metadata().unwrap().mode() & 0o777,
        0o660
    );
}

#[test]
#[ignore = "needs systemd"]
fn unit_exposure_is_below_the_threshold() {
    let mut analyze = Command::new("systemd-analyze");
    let report = analyze
        .args(["security", "--offline=true", "--threshold=25"])
        .arg(get_repository_path("systemd/edgetrust.service"))
        .expect_stdout();
    assert!(report.contains("Overall exposure level"), "{report}");
}

#[test]
#[ignore = "needs root"]
fn agent_sends_systemd_notifications() {
    let gateway = Node::gateway();
    let mut agent = Agent::new(&gateway, ENFORCING);
    let systemd = UnixDatagram::bind(agent.path("notify")).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    agent.wrapper = format!(
        "env NOTIFY_SOCKET={} WATCHDOG_USEC=1000000",
        agent.path("notify").display()
    );
    agent.start();
    let mut messages = std::iter::repeat_with(|| {
        let mut message = [0; 256];
        let length = systemd.recv(&mut message).unwrap();
        decode_lossy(&message[..length]).trim().to_string()
    });
    assert_eq!(
        Vec::from_iter(messages.by_ref().take(3)),
        ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
    );
    agent.signal(Signal::TERM);
    assert!(messages.take(100).any(|message| message == "STOPPING=1"));
}

#[test]
#[ignore = "needs root"]
fn invalid_reload_keeps_the_previous_config() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.quarantine(&device);
    agent.reload("interfaces = ['br0']\nenforse = false");
    wait_until("the fault shows", || {
        agent.has_warning("enforse") && agent.get_metric("config_loaded") == 0.0
    });
    assert!(!device.can_ping(gateway.v4));
    agent.reload(&format!("{ENFORCING}protect = ['{}']", device.mac));
    wait_until("the protect list frees it", || device.can_ping(gateway.v4));
    assert_eq!(agent.get_metric("config_loaded"), 1.0);
}

#[test]
#[ignore = "needs root"]
fn pause_and_release_suppress_quarantine() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let scanner = gateway.attach_device(10);
    let agent = Agent::start_new(&gateway, ENFORCING);
    let scan = |ports: &str| scanner.run(&format!("nmap -n -Pn -sS -p {ports} {}", server.v4));
    agent.build_command("pause --for 10m").expect_stdout();
    scan("40000-41000");
    wait_until("it is noticed", || {
        agent.device(&scanner.mac)["state"] == "suspect"
    });
    agent.build_command("resume").expect_stdout();
    scan_until_blocked(&agent, &scanner, &server, &scanner.mac);
    assert_eq!(
        get_array(
            &agent
                .build_command("status --state quarantined")
                .expect_json()["devices"]
        )
        .len(),
        1
    );
    agent
        .build_command("release 0200.0000.000A")
        .expect_stdout();
    scan("50000-51000");
    sleep_ms(2000);
    assert!(scanner.can_ping(server.v4));
    agent
        .build_command("quarantine 02-00-00-00-00-0A --for 2s")
        .expect_stdout();
    assert!(!scanner.can_ping(server.v4));
    wait_until("its term ends", || scanner.can_ping(server.v4));
}

#[test]
#[ignore = "needs root"]
fn capture_drops_do_not_trigger_quarantine() {
    let gateway = Node::gateway();
    let server = gateway.attach_device(10);
    let client = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&client);
    let request_socket = client.bind_udp(4000);
    let response_sockets = Vec::from_iter((5000..5500).map(|port| server.bind_udp(port)));
    // The answers are larger, so their ring fills first, and the requests look like a scan.
    agent.signal(Signal::STOP);
    for (port, response_socket) in (5000..).zip(&response_sockets) {
        request_socket.send_to(b"?", (server.v4, port)).unwrap();
        for _ in 0..40 {
            response_socket
                .send_to(&[0; 1400], (client.v4, 4000))
                .unwrap();
        }
    }
    agent.signal(Signal::CONT);
    wait_until("drops are counted", || {
        agent.get_metric("capture_dropped_total") > 0.0
    });
    sleep_ms(2500);
    assert_eq!(agent.get_metric("devices{state=\"quarantined\"}"), 0.0);
}

#[test]
#[ignore = "needs root"]
fn ratings_rank_providers_and_never_quarantine() {
    let gateway = Node::gateway();
    let good = gateway.attach_device(10);
    let bad = gateway.attach_device(11);
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&good);
    agent.wait_for_device(&bad);
    let mut socket = BufReader::new(UnixStream::connect(agent.path("socket")).unwrap());
    let mut send_request = |line: String| {
        let mut reply = String::new();
        writeln!(socket.get_mut(), "{line}")
            .and_then(|()| socket.read_line(&mut reply))
            .unwrap();
        reply
    };
    assert!(send_request("{\"command\":".into()).contains("not a valid request"));
    for (round, (device, is_good)) in [(&good, true), (&bad, false)]
        .into_iter()
        .cycle()
        .take(400)
        .enumerate()
    {
        let rating = serde_json::json!({
            "command": "rate", "reporter": format!("app{}", round % 7), "device": device.mac, "good": is_good, "service": "lift"
        });
        assert!(send_request(rating.to_string()).contains("noted"));
    }
    agent
        .build_command("rate 10.77.0.10 10.77.0.11 bad --service lift")
        .expect_stdout();
    let ranked = agent.build_command("rank lift").expect_json();
    assert!(
        ranked[0]["id"] == *good.mac && ranked[0]["predicted"].as_f64() > Some(0.8),
        "{ranked}"
    );
    assert!(
        ranked[1]["id"] == *bad.mac && ranked[1]["predicted"].as_f64() < Some(0.2),
        "{ranked}"
    );
    wait_until("it is suspect", || {
        agent.device(&bad.mac)["state"] == "suspect"
    });
    assert!(bad.can_ping(gateway.v4) && agent.get_metric("ratings_total") == 401.0);
}

#[test]
#[ignore = "needs root"]
fn failed_final_save_exits_with_an_error() {
    let gateway = Node::gateway();
    let mut agent = Agent::start_new(&gateway, ENFORCING);
    // A file cannot be renamed over a directory.
    std::fs::create_dir(agent.path("state/baselines.state")).unwrap();
    assert_eq!(agent.terminate().code(), Some(1));
    let log = crate::support::read(agent.path("log"));
    assert!(
        log.contains("cannot save") && !log.contains("state is saved"),
        "{log}"
    );
    assert_eq!(gateway.run("nft list ruleset"), "");
}

#[test]
#[ignore = "needs root"]
fn broker_subscription_accepts_non_ascii_and_system_topics() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let config = format!(
        "interfaces = ['br0']\nnames.'{}' = 'Überdachung'\n\
         [broker]\nhost = '127.0.0.1'\nport = 1883\ntls = false\ntopics = ['{{device}}/#', '$aws/{{device}}/#']",
        device.mac
    );
    let _broker = gateway
        .parse_command("mosquitto")
        .stderr(std::process::Stdio::null())
        .start();
    let agent = Agent::start_new(&gateway, &config);
    agent.wait_for_device(&device);
    wait_until("it has subscribed", || {
        agent.get_metric("broker_connected") == 1.0
    });
    for topic in ["Überdachung/temperature", "$aws/Überdachung/humidity"] {
        gateway.run(&format!("mosquitto_pub -h 127.0.0.1 -t {topic} -m 21.5"));
    }
    wait_until("both readings arrive", || {
        agent.device(&device.mac)["readings"] == 2
    });
}

#[test]
#[ignore = "needs root"]
fn version_1_broker_certificate_gets_advice() {
    let gateway = Node::gateway();
    let directory = tempfile::TempDir::new().unwrap();
    make_certificates(directory.path());
    // Without extensions OpenSSL 3.0 writes version 1. Later versions need a flag for that.
    let run_openssl = |arguments: &str| {
        let mut command = Command::new("openssl");
        command
            .args(arguments.split_whitespace())
            .current_dir(directory.path());
        command.get_output().status.success()
    };
    let request = "req -new -config /dev/null -subj /CN=server -key server.key -CA ca.pem -CAkey ca.key -out server.pem";
    assert!(run_openssl(&format!("{request} -x509v1")) || run_openssl(request));
    let path = directory.path().display();
    let settings = format!(
        "user root\nlistener 8883\ncertfile {path}/server.pem\nkeyfile {path}/server.key\nlog_dest none\n"
    );
    let _broker = gateway
        .parse_command("mosquitto -c")
        .arg(write(directory.path(), "broker", settings))
        .start();
    let config = format!(
        "interfaces = ['br0']\n[broker]\nhost = '127.0.0.1'\ntopics = ['{{device}}']\nca-file = '{path}/ca.pem'"
    );
    let agent = Agent::start_new(&gateway, &config);
    wait_until("the advice is shown", || {
        agent.has_warning("reissue it as version 3")
    });
}

#[test]
fn fail_on_quarantine_exits_3_with_a_closed_output_pipe() {
    let directory = tempfile::TempDir::new().unwrap();
    let capture = directory.path().join("scan.pcap");
    edgetrust("simulate scan -o").arg(&capture).expect_stdout();
    for format in ["table", "json"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut replay = edgetrust(&format!("replay --fail-on-quarantine --format {format}"));
        replay.arg(&capture).stdout(writer).expect_failure(3);
    }
}

#[test]
fn check_config_confirms_validity_and_names_a_missing_interface() {
    let directory = tempfile::TempDir::new().unwrap();
    for (interface, expected) in [
        ("lo", "is valid, and"),
        ("missing0", "no interface missing0"),
    ] {
        let path = write(
            directory.path(),
            "config",
            format!("interfaces = ['{interface}']"),
        );
        let output = edgetrust("check-config").arg(path).get_output();
        assert!(output.status.success());
        assert!(
            decode_lossy(&output.stderr).contains(expected),
            "{interface}"
        );
    }
}
