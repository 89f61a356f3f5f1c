//! Delivery of events to rsyslog, mosquitto and a webhook receiver.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::agent::{Agent, ENFORCING};
use crate::support::netns::Node;
use crate::support::{Process, Run, read, sleep_ms, wait_until, write};

const OUTAGE_MS: u64 = 60_000;
const SUBSCRIBER: &str = "mosquitto_sub -h 127.0.0.1 -t site/events -q 1 -c -i test";

fn start_receivers(gateway: &Node, directory: &Path) -> [Process; 2] {
    let base = directory.display();
    let rsyslog_config = format!(
        r#"module(load="imtcp") module(load="imudp")
input(type="imtcp" address="127.0.0.1" port="514") input(type="imudp" address="127.0.0.1" port="514")
template(name="fields" type="string" string="%inputname% %protocol-version% %syslogseverity-text% %app-name% %msgid% %msg%\n")
if $app-name == "edgetrust" then action(type="omfile" file="{base}/syslog" template="fields")
"#
    );
    write(directory, "rsyslog.conf", rsyslog_config);
    write(
        directory,
        "mosquitto.conf",
        format!(
            "user root\nlistener 1883 127.0.0.1\nallow_anonymous true\npersistence true\npersistence_location {base}/\n"
        ),
    );
    let commands = [
        format!("rsyslogd -n -iNONE -f {base}/rsyslog.conf"),
        format!("mosquitto -c {base}/mosquitto.conf"),
    ];
    let processes = commands.map(|line| gateway.parse_command(&line).stderr(Stdio::null()).start());
    gateway.wait_for_port(514);
    gateway.wait_for_port(1883);
    processes
}

/// Answers the waiting requests, and appends each one's head and body to `requests`.
fn accept_requests(listener: &TcpListener, requests: &mut Vec<(String, String)>) {
    listener.set_nonblocking(true).unwrap();
    while let Ok((stream, _)) = listener.accept() {
        let mut reader = BufReader::new(stream);
        let mut head = String::new();
        while reader.read_line(&mut head).unwrap() > 2 {}
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        reader
            .get_mut()
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            .unwrap();
        requests.push((head, String::from_utf8(body).unwrap()));
    }
}

fn get_kinds<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<Value> {
    lines
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].clone())
        .collect()
}

#[test]
#[ignore = "needs root"]
fn no_alert_is_lost_across_an_outage_with_a_restart() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let directory = TempDir::new().unwrap();
    let headers = write(
        directory.path(),
        "headers",
        "Authorization: Bearer secret\n",
    );
    let config = format!(
        "{ENFORCING}events.webhook = 'http://127.0.0.1:8080/json'
events.destination = [
  {{ url = 'http://127.0.0.1:8080/ntfy', format = 'ntfy', min-severity = 'critical', headers-file = {headers:?} }},
  {{ url = 'syslog://127.0.0.1', format = 'cef' }},
  {{ url = 'syslog+udp://127.0.0.1' }},
  {{ url = 'mqtt://127.0.0.1/site/events' }},
]"
    );
    let receivers = start_receivers(&gateway, directory.path());
    gateway.run(&format!("{SUBSCRIBER} -E"));
    let mut agent = Agent::start_new(&gateway, &config);
    agent.wait_for_device(&device);
    for mut receiver in receivers {
        receiver.signal(Signal::TERM);
        receiver.0.wait().unwrap();
    }
    agent.quarantine(&device);
    wait_until("the outage is reported", || {
        agent.has_warning("cannot deliver events to syslog://127.0.0.1")
    });
    sleep_ms(OUTAGE_MS / 2);
    agent.kill();
    agent.start();
    agent
        .build_command("release")
        .arg(&device.mac)
        .expect_stdout();
    sleep_ms(OUTAGE_MS / 2);
    let _receivers = start_receivers(&gateway, directory.path());
    let listener = gateway.listen(8080);
    let mut requests = Vec::new();
    let read_syslog = || read(directory.path().join("syslog"));
    wait_until("all events arrive", || {
        accept_requests(&listener, &mut requests);
        requests.len() >= 3
            && read_syslog().lines().count() >= 4
            && !agent.has_warning("cannot deliver")
    });
    let (json, ntfy): (Vec<_>, Vec<_>) = requests
        .iter()
        .partition(|(head, _)| head.starts_with("POST /json"));
    assert_eq!(
        get_kinds(json.iter().map(|(_, body)| body.as_str())),
        ["quarantined", "released"]
    );
    let [(head, body)] = ntfy[..] else {
        panic!("{ntfy:?}")
    };
    assert!(
        head.contains("authorization: Bearer secret")
            && head.contains("priority: urgent")
            && body.contains("quarantined (enforced)")
    );
    let syslog = read_syslog();
    for expected in [
        "imtcp 1 crit edgetrust quarantined CEF:0|edgetrust|",
        "imtcp 1 notice edgetrust released CEF:0|",
        &format!("imudp 1 crit edgetrust quarantined {}", device.mac),
        "imudp 1 notice edgetrust released",
    ] {
        assert!(syslog.contains(expected), "{syslog}");
    }
    assert_eq!(
        get_kinds(gateway.run(&format!("{SUBSCRIBER} -C 2 -W 30")).lines()),
        ["quarantined", "released"]
    );
    assert_eq!(agent.get_metric("events_lost_total"), 0.0);
}
