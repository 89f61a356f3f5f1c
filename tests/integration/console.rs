//! The console and the API: access rules over HTTP, and the operator's tasks in Chromium.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;
use ureq::http::Response;

use crate::support::agent::{Agent, ENFORCING};
use crate::support::netns::Node;
use crate::support::{
    Process, Run, edgetrust, get_array, get_repository_path, read, sleep_ms, wait_until,
};

const PAGES: [&str; 5] = ["/", "/devices", "/devices/10.0.1.1", "/map", "/events"];
const HOSTILE_NAME: &str = "=<img src=x onerror=alert(1)>";

/// `demo --serve` on loopback.
struct DemoServer {
    _process: Process,
    origin: String,
    token: String,
}

impl DemoServer {
    fn start() -> Self {
        let mut process = edgetrust("demo --serve")
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .start();
        let mut line = String::new();
        BufReader::new(process.0.stderr.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let url = line.split_whitespace().last().unwrap();
        let (origin, token) = url.split_once("/login?token=").expect(&line);
        Self {
            origin: origin.into(),
            token: token.into(),
            _process: process,
        }
    }

    /// Sends a GET request, or a POST request if there is a `body`.
    fn send(&self, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> Response<String> {
        let client: ureq::Agent = ureq::Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .build()
            .into();
        let mut request = ureq::http::Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(format!("{}{path}", self.origin))
            .header("content-type", "application/json");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let response = client
            .run(request.body(body.unwrap_or_default()).unwrap())
            .unwrap();
        response.map(|mut body| body.read_to_string().unwrap())
    }

    fn get_json(&self, path: &str) -> Value {
        let response = self.send(
            path,
            &[("authorization", &format!("Bearer {}", self.token))],
            None,
        );
        serde_json::from_str(response.body()).unwrap_or_else(|_| panic!("{}", response.body()))
    }
}

#[test]
fn only_metrics_and_health_are_served_without_the_token() {
    let server = DemoServer::start();
    let others = [
        "/api/v1/devices",
        "/api/v1/devices/10.0.1.1",
        "/api/v1/events",
        "/devices.csv",
        "/events/1/evidence",
        "/assets/console.js",
        "/login?token=a.00",
        "/other",
    ];
    for path in PAGES.into_iter().chain(others) {
        for headers in [
            &[][..],
            &[("authorization", "Bearer viewer.00")],
            &[("accept", "text/html")],
        ] {
            let response = server.send(path, headers, None);
            assert_eq!(response.status(), 401, "{path}");
            assert!(!response.body().contains("02:00"), "{path}");
        }
    }
    for path in ["/metrics", "/healthz"] {
        assert_eq!(server.send(path, &[], None).status(), 200);
    }
    let login = server.send(&format!("/login?token={}", server.token), &[], None);
    let cookie = login.headers()["set-cookie"].to_str().unwrap();
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Strict"));
    let cookie = ("cookie", cookie.split(';').next().unwrap());
    for path in PAGES {
        let response = server.send(path, &[cookie], None);
        assert_eq!(response.status(), 200, "{path}");
        assert!(
            response.headers()["content-security-policy"]
                .to_str()
                .unwrap()
                .starts_with("default-src 'none'")
        );
        assert!(
            !response.body().contains("data-command"),
            "{path} must be read-only"
        );
        assert_eq!(
            server
                .send(path, &[cookie, ("host", "other.example")], None)
                .status(),
            403
        );
    }
    let response = server.send(
        "/api/v1/actions",
        &[cookie, ("origin", &server.origin)],
        Some(r#"{"command":"release-all"}"#),
    );
    assert!(response.status() == 403 && response.body().contains("not available"));
}

#[test]
fn api_lists_filters_and_explains() {
    let server = DemoServer::start();
    let all = server.get_json("/api/v1/devices");
    let page = server.get_json("/api/v1/devices?limit=3&offset=2");
    assert_eq!(
        get_array(&page["devices"]),
        &get_array(&all["devices"])[2..5]
    );
    let counts = page["device_counts"].as_object().unwrap().values();
    assert_eq!(
        counts.filter_map(Value::as_u64).sum::<u64>(),
        get_array(&all["devices"]).len() as u64
    );
    let id = all["devices"][0]["id"].as_str().unwrap();
    let explanation = server.get_json(&format!("/api/v1/devices/{id}"));
    assert!(explanation["meaning"].is_string());
    assert!(
        explanation["accept"][0]
            .as_str()
            .unwrap()
            .contains(&format!("edgetrust release {id}"))
    );
    let events = server.get_json(&format!("/api/v1/events?device={id}&since=1d"));
    let event = get_array(&events["events"]).last().unwrap();
    assert!(
        event["device"] == id && event["severity"] == "critical" && event["enforced"] == false,
        "{event}"
    );
    assert!(server.get_json("/api/v1/devices/nobody")["error"].is_string());
}

/// Announces `name` in a DHCPINFORM to the gateway.
fn announce_name(device: &Node, gateway: &Node, name: &str) {
    let mut message = vec![0; 236];
    message[..3].copy_from_slice(&[1, 1, 6]);
    message[28..34].copy_from_slice(&device.host().mac.octets());
    message.extend([99, 130, 83, 99, 53, 1, 8, 12, name.len() as u8]);
    message.extend(name.bytes().chain([255]));
    device
        .bind_udp(68)
        .send_to(&message, (gateway.v4, 67))
        .unwrap();
}

fn request_status(gateway: &Node, token: &str) -> String {
    let mut curl = gateway.parse_command(
        "curl -s --noproxy * -o /dev/null -w %{http_code} http://127.0.0.1:9477/api/v1/devices -H",
    );
    curl.arg(format!("Authorization: Bearer {token}"))
        .expect_stdout()
}

#[test]
#[ignore = "needs root"]
fn token_and_events_survive_a_restart_and_rotation_revokes() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let mut agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&device);
    announce_name(&device, &gateway, HOSTILE_NAME);
    wait_until("the name is known", || {
        agent.device(&device.mac)["host_name"] == HOSTILE_NAME
    });
    assert!(
        agent
            .build_command("status --format csv")
            .expect_stdout()
            .contains(&format!(",'{HOSTILE_NAME},"))
    );
    let token = agent.build_command("console").expect_json()["token"]
        .as_str()
        .unwrap()
        .to_owned();
    agent
        .build_command("quarantine")
        .arg(&device.mac)
        .env("SUDO_USER", "ann")
        .expect_stdout();
    agent.stop();
    agent.start();
    let events = agent
        .build_command("events --since 1h")
        .args(["--device", &device.mac])
        .expect_json();
    let event = &events["events"][0];
    assert!(
        event["event"] == "quarantined" && event["enforced"] == true && event["actor"] == "ann",
        "{event}"
    );
    assert!(
        event["name"] == HOSTILE_NAME
            && event["address"] == device.v4.to_string()
            && event["gateway"].is_string(),
        "{event}"
    );
    let explanation = agent
        .build_command("explain")
        .arg(&device.mac)
        .expect_stdout();
    assert!(
        explanation.contains(event["evidence"].as_str().unwrap())
            && !explanation.contains("belief"),
        "{explanation}"
    );
    assert_eq!(request_status(&gateway, &token), "200");
    let new_token = agent.build_command("console --rotate").expect_json()["token"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(request_status(&gateway, &token), "401");
    assert_eq!(request_status(&gateway, &new_token), "200");
    agent.stop();
    for file in ["log", "state/events.jsonl"] {
        assert!(
            ![&token, &new_token]
                .iter()
                .any(|token| read(agent.path(file)).contains(*token))
        );
    }
}

#[test]
#[ignore = "needs root, Chromium and `npm ci` in tests/console"]
fn operator_releases_a_restricted_device_in_chromium() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let device = gateway.attach_device(10);
    // The site's first minutes last 3 s, so the second device is announced as new.
    let agent = Agent::start_new(
        &gateway,
        &format!("{ENFORCING}frames.length = '1s'\nlearning.frames = 3"),
    );
    agent.wait_for_device(&device);
    sleep_ms(4000);
    let other = gateway.attach_device(11);
    agent.wait_for_device(&other);
    announce_name(&other, &gateway, HOSTILE_NAME);
    announce_name(&device, &gateway, "front-door");
    let _listener = server.listen(8081);
    agent
        .build_command("restrict")
        .arg(&device.mac)
        .expect_stdout();
    assert!(device.connect(server.v4, 8081).is_none());
    let login = agent.build_command("console").expect_json();
    let is_done = AtomicBool::new(false);
    let output = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                if let Some(mut stream) = device.connect(server.v4, 8081) {
                    stream.write_all(&[0; 1000]).unwrap();
                    break;
                }
                sleep_ms(500);
            }
        });
        let mut node = gateway.parse_command("node --test live-agent.test.js");
        node.current_dir(get_repository_path("tests/console"))
            .env("CONSOLE_URL", login["url"].as_str().unwrap())
            .env("HOSTILE_NAME", HOSTILE_NAME);
        let output = node.output();
        is_done.store(true, Ordering::Relaxed);
        output.unwrap()
    });
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
    assert!(device.connect(server.v4, 8081).is_some());
    assert!(!other.can_ping(server.v4));
    assert_eq!(agent.device(&device.mac)["name"], "Main entrance");
}
