//! Real clients over real sockets yield exactly the values that they sent.

use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::agent::Agent;
use crate::support::netns::Node;
use crate::support::{
    Process, Run, get_python_command, read, replay_readings, sleep_ms, wait_until, write,
};

/// Captures the loopback traffic of `generate_traffic` in a new namespace, and returns the file's path.
pub fn capture_loopback(directory: &Path, generate_traffic: impl FnOnce(&Node)) -> PathBuf {
    let node = Node::alone();
    let capture = directory.join("capture");
    let log = directory.join("log");
    let mut tcpdump = node
        .parse_command("tcpdump -Z root -i lo --immediate-mode -B 65536 -w")
        .arg(&capture)
        .stderr(File::create(&log).unwrap())
        .start();
    wait_until("tcpdump listens", || read(&log).contains("listening"));
    generate_traffic(&node);
    sleep_ms(500);
    tcpdump.signal(Signal::INT);
    tcpdump.0.wait().unwrap();
    capture
}

/// Returns the readings in the loopback traffic of `generate_traffic`, as `stream=value`.
fn capture_readings(generate_traffic: impl FnOnce(&Node, &Path)) -> Vec<String> {
    let directory = TempDir::new().unwrap();
    let capture = capture_loopback(directory.path(), |node| {
        generate_traffic(node, directory.path())
    });
    replay_readings(&capture, "")
        .iter()
        .map(|(stream, value)| format!("{stream}={value}"))
        .collect()
}

fn start_mosquitto(node: &Node, directory: &Path) -> Process {
    let settings = write(
        directory,
        "broker",
        "listener 1883 127.0.0.1\nallow_anonymous true\nlog_dest none\n",
    );
    let broker = node.parse_command("mosquitto -c").arg(settings).start();
    node.wait_for_port(1883);
    broker
}

#[test]
#[ignore = "needs root"]
fn mqtt_readings_match_mosquitto_in_every_version() {
    let readings = capture_readings(|node, directory| {
        let _broker = start_mosquitto(node, directory);
        let _subscriber = node
            .parse_command("mosquitto_sub -h 127.0.0.1 -i listener -t #")
            .stdout(std::process::Stdio::null())
            .start();
        let publish = |arguments: &str| {
            node.parse_command(&format!("mosquitto_pub -h 127.0.0.1 -i sensor {arguments}"))
        };
        publish("-V 31 -t a -m 21.5").expect_stdout();
        publish("-V 311 -q 2 -t b -m {\"air\":{\"rh\":\"44%\"},\"seq\":9,\"t\":[-1e1,2]}")
            .expect_stdout();
        publish("-V 5 -q 1 -t c -D publish user-property k v -m 3.25").expect_stdout();
        let lines = File::open(write(directory, "lines", "1\n2\n3\n")).unwrap();
        publish("-V 5 -q 1 -t d -D publish topic-alias 1 -l")
            .stdin(lines)
            .expect_stdout();
        publish("-t e -f")
            .arg(write(
                directory,
                "long",
                format!("{{\"pad\":\"{}\",\"x\":7}}", "a".repeat(60_000)),
            ))
            .expect_stdout();
    });
    assert_eq!(
        readings,
        [
            "a=21.5",
            "b air.rh=44",
            "b t.0=-10",
            "b t.1=2",
            "c=3.25",
            "d=1",
            "d=2",
            "d=3",
            "e x=7"
        ]
    );
}

#[test]
#[ignore = "needs root"]
fn sparkplug_senml_and_cbor_match_independent_encoders() {
    let readings = capture_readings(|node, directory| {
        let _broker = start_mosquitto(node, directory);
        node.command(get_python_command("encode.py"))
            .arg(directory)
            .expect_stdout();
        let birth = "spBv1.0/g/NBIRTH/n";
        let data = "spBv1.0/g/NDATA/n";
        for (topic, file) in [
            ("j", "senml.json"),
            ("c", "senml.cbor"),
            ("m", "nested.cbor"),
            (birth, "birth"),
            (data, "data"),
        ] {
            node.parse_command(&format!(
                "mosquitto_pub -h 127.0.0.1 -i sensor -t {topic} -f"
            ))
            .arg(directory.join(file))
            .expect_stdout();
        }
    });
    assert_eq!(
        readings[..5],
        [
            "j probe:t=21.5",
            "j probe:rh=44",
            "c probe:t=-3.25",
            "m air.co2=612",
            "m level=-7"
        ]
    );
    let metrics = ["flow=12.125", "offset=-5", "offset=-6", "flow=13.5"];
    assert_eq!(
        readings[5..],
        metrics.map(|metric| format!("spBv1.0/g/n {metric}"))
    );
}

#[test]
#[ignore = "needs root"]
fn coap_readings_match_libcoap_with_blocks() {
    let readings = capture_readings(|node, directory| {
        let _server = node
            .parse_command("coap-server-notls -A 127.0.0.1 -d 9")
            .start();
        node.wait_for_port(5683);
        let long = write(
            directory,
            "long",
            format!("{{\"first\":1,\"pad\":\"{}\",\"last\":2}}", "a".repeat(200)),
        );
        let client = |arguments: &str| node.run(&format!("coap-client-notls {arguments}"));
        client("-m put -e 19.5 coap://127.0.0.1/room/t");
        client("-m get coap://127.0.0.1/room/t");
        client(&format!(
            "-m put -b 64 -t json -f {} coap://127.0.0.1/big",
            long.display()
        ));
        client("-m get -b 32 coap://127.0.0.1/big");
    });
    assert_eq!(
        readings,
        [
            "/room/t=19.5",
            "/room/t=19.5",
            "/big first=1",
            "/big last=2",
            "/big first=1",
            "/big last=2"
        ]
    );
}

#[test]
#[ignore = "needs root"]
fn coap_query_distinguishes_streams_and_is_hashed() {
    let readings = capture_readings(|node, _| {
        let _server = node
            .parse_command("coap-server-notls -A 127.0.0.1 -d 9")
            .start();
        node.wait_for_port(5683);
        for query in [
            "key=secret&id=1&ts=5",
            "key=secret&id=2&ts=6",
            "key=secret&id=1&ts=7",
        ] {
            node.run(&format!(
                "coap-client-notls -m put -e 19.5 coap://127.0.0.1/t?{query}"
            ));
        }
    });
    assert!(
        readings.len() == 3 && readings[0] == readings[2] && readings[0] != readings[1],
        "{readings:?}"
    );
    assert!(
        readings
            .iter()
            .all(|reading| reading.starts_with("/t?") && !reading.contains("secret")),
        "{readings:?}"
    );
}

#[test]
#[ignore = "needs root"]
fn modbus_reads_yield_readings_and_writes_do_not() {
    let readings = capture_readings(|node, _| {
        drop(
            node.command(get_python_command("modbus.py"))
                .expect_stdout(),
        )
    });
    let values = Vec::from_iter(
        readings
            .iter()
            .map(|reading| reading.split_once('=').unwrap().1),
    );
    assert_eq!(
        values,
        ["215", "0", "65535", "1013", "99", "7", "40000"],
        "{readings:?}"
    );
}

/// Writes `ca.pem`, and `server.pem` with `server.key` for the addresses that tests serve on.
pub fn make_certificates(directory: &Path) {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let server = "-subj /CN=server -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
                  -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:10.77.0.1,IP:10.79.0.1";
    for rest in ["-subj /CN=authority -keyout ca.key -out ca.pem", server] {
        std::process::Command::new("openssl")
            .args(format!("{request} {rest}").split_whitespace())
            .current_dir(directory)
            .expect_stdout();
    }
}

#[test]
#[ignore = "needs root"]
fn broker_subscription_delivers_encrypted_readings() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let directory = TempDir::new().unwrap();
    let path = directory.path().display();
    make_certificates(directory.path());
    gateway.run(&format!("mosquitto_passwd -c -b {path}/users agent secret"));
    write(directory.path(), "credentials", "agent:secret\r\n");
    let settings = format!(
        "user root\nlistener 8883\ncertfile {path}/server.pem\nkeyfile {path}/server.key\npassword_file {path}/users\nlog_dest none\n"
    );
    let _broker = gateway
        .parse_command("mosquitto -c")
        .arg(write(directory.path(), "broker", settings))
        .start();
    let config = format!(
        "interfaces = ['br0']\nnames.'{}' = 'oven'\n[broker]\nhost = '127.0.0.1'\ntopics = ['plant/{{device}}/#']\n\
         ca-file = '{path}/ca.pem'\ncredentials-file = '{path}/credentials'",
        device.mac
    );
    let agent = Agent::start_new(&gateway, &config);
    wait_until("it has subscribed", || {
        agent.get_metric("broker_connected") == 1.0
    });
    let publish = |topic: &str| {
        device.run(&format!(
            "mosquitto_pub -h 10.77.0.1 -p 8883 --cafile {path}/ca.pem -u agent -P secret -t {topic} -m 181.5"
        ))
    };
    publish("elsewhere");
    wait_until("the check abstains", || {
        crate::support::decode_lossy(&agent.build_command("explain oven").get_output().stdout)
            .contains("encrypted")
    });
    publish("plant/oven/temperature");
    wait_until("the reading arrives", || {
        agent.build_command("explain oven").expect_json()["streams"][0]["latest"] == 181.5
    });
}
