//! Metrics, the page and the webhook, through Prometheus and Chromium.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use edgetrust::engine::Engine;
use edgetrust::export::{Health, Metrics, Page, Summary, Vendors};
use edgetrust::simulate::frames::Host;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::agent::{Agent, ENFORCING};
use crate::support::engine_harness::EngineHarness;
use crate::support::netns::Node;
use crate::support::{Run, edgetrust, get_array, get_repository_path, read, wait_until, write};

#[test]
#[ignore = "needs root"]
fn prometheus_scrapes_the_agent_and_answers_every_dashboard_query() {
    let gateway = Node::gateway();
    let agent = Agent::start_new(&gateway, ENFORCING);
    agent.wait_for_device(&gateway.attach_device(10));
    let scrape = write(
        agent.directory(),
        "scrape",
        gateway.get("http://127.0.0.1:9477/metrics").1,
    );
    gateway
        .parse_command("promtool check metrics")
        .stdin(File::open(scrape).unwrap())
        .expect_stdout();
    let settings = "scrape_configs: [{ job_name: edgetrust, scrape_interval: 1s, static_configs: [targets: ['127.0.0.1:9477']] }]";
    write(agent.directory(), "prometheus.yml", settings);
    let mut server = gateway
        .parse_command("prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:9090");
    let _server = server
        .current_dir(agent.directory())
        .stderr(Stdio::null())
        .start();
    let dashboard: Value =
        serde_json::from_str(&read(get_repository_path("config/grafana.json"))).unwrap();
    for target in get_array(&dashboard["panels"])
        .iter()
        .flat_map(|panel| get_array(&panel["targets"]))
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m");
        wait_until(&query, || {
            let mut curl = gateway.parse_command(
                "curl -s --noproxy * http://127.0.0.1:9090/api/v1/query --data-urlencode",
            );
            let answer = serde_json::from_slice::<Value>(
                &curl.arg(format!("query={query}")).get_output().stdout,
            );
            answer.is_ok_and(|answer| answer["data"]["result"][0].is_object())
        });
    }
}

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_fire() {
    let report = Command::new("promtool")
        .args(["test", "rules"])
        .arg(get_repository_path("tests/data/alerts-test.yml"))
        .expect_stdout();
    assert!(report.contains("SUCCESS"));
}

#[test]
fn the_manual_lists_every_metric_and_the_rules_use_no_other() {
    let mut plant = EngineHarness::new("");
    plant.post(Host::numbered(257), "t", b"1");
    let health = Health {
        is_fleet_connected: Some(true),
        is_broker_connected: Some(true),
        ..Health::default()
    };
    let (text, manual) = (
        Metrics::new(&plant.engine, health).render().unwrap(),
        read(get_repository_path("docs/metrics.md")),
    );
    let names = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_alphabetic() && c != '_');
        Vec::from_iter(
            words
                .filter_map(|word| word.strip_prefix("edgetrust_"))
                .map(String::from),
        )
    };
    names(&text)
        .iter()
        .for_each(|name| assert!(manual.contains(&format!("`{name}")), "{name}"));
    names(&read(get_repository_path("config/alerts.yml")))
        .iter()
        .for_each(|name| assert!(names(&text).contains(name), "{name}"));
}

#[test]
#[ignore = "needs root"]
fn opening_the_metrics_does_not_publish_the_page_and_stuck_clients_keep_nobody_out() {
    let gateway = Node::gateway();
    let server = gateway.attach_uplink();
    let _agent = Agent::start_new(
        &gateway,
        &format!("{ENFORCING}http.listen = '0.0.0.0:9477'"),
    );
    let _stuck = Vec::from_iter((0..200).map(|_| server.connect(gateway.v4, 9477)));
    assert_eq!(server.get("http://10.77.1.1:9477/metrics").0, 200);
    assert_eq!(server.get("http://10.77.1.1:9477/").0, 401);
    assert_eq!(gateway.get("http://127.0.0.1:9477/").0, 401);
}

#[test]
#[ignore = "needs root"]
fn the_webhook_is_tried_again() {
    let gateway = Node::gateway();
    let (receiver, _device) = (gateway.listen(8080), gateway.attach_device(10));
    let agent = Agent::start_new(
        &gateway,
        &format!("{ENFORCING}events.webhook = 'http://127.0.0.1:8080/'"),
    );
    agent
        .build_command("quarantine 02:00:00:00:01:01")
        .expect_stdout();
    receiver.set_nonblocking(true).unwrap();
    for status in [503, 200] {
        wait_until("the event is posted", || {
            let Ok((mut stream, _)) = receiver.accept() else {
                return false;
            };
            let event = BufReader::new(stream.try_clone().unwrap().take(4096))
                .lines()
                .map_while(Result::ok)
                .find(|line| line.starts_with('{'));
            write!(
                stream,
                "HTTP/1.1 {status} \r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            )
            .unwrap();
            event.unwrap().contains("\"event\":\"quarantined\"")
        });
    }
    assert_eq!(agent.get_metric("events_lost_total"), 0.0);
}

/// The page as Chromium has built it.
fn in_chromium(page: &std::path::Path) -> String {
    let (profile, mut chromium) = (TempDir::new().unwrap(), Command::new("chromium"));
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --dump-dom";
    chromium.args(quiet.split_whitespace()).args(
        rustix::process::geteuid()
            .is_root()
            .then_some("--no-sandbox"),
    );
    chromium
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(page)
        .expect_stdout()
}

fn page_of(engine: &mut Engine) -> String {
    let events = engine.poll_events();
    Page::new(engine, &Summary::new(engine, events, &Vendors::default()))
        .render()
        .unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn the_report_is_self_contained_and_a_devices_words_stay_text() {
    let directory = TempDir::new().unwrap();
    edgetrust("demo --report")
        .arg(directory.path().join("demo.html"))
        .expect_stdout();
    let page = in_chromium(&directory.path().join("demo.html"));
    assert!(
        page.matches("<svg").count() > 3 && page.contains("white noise") && !page.contains("src=")
    );

    let (mut plant, mut rng) = (
        EngineHarness::new(""),
        <rand_pcg::Pcg64Mcg as rand::SeedableRng>::seed_from_u64(1),
    );
    for round in 0..400 {
        let value = rand::RngExt::random_range(&mut rng, 0.0..if round < 370 { 0.1 } else { 20.0 });
        plant.post(
            Host::numbered(257),
            "<blink>\x1b[2J",
            format!("{{\"temperature\":{value:.2}}}").as_bytes(),
        );
        plant.advance_ms(2000);
    }
    let page = in_chromium(&write(
        directory.path(),
        "words.html",
        page_of(&mut plant.engine),
    ));
    assert!(page.contains("&lt;blink&gt;") && !page.contains("<blink") && !page.contains('\x1b'));
}

/// Prometheus takes any fall for a restart, and would count the whole total again.
#[test]
fn the_count_of_readings_does_not_fall_when_a_device_is_forgotten() {
    let mut plant = EngineHarness::new("max-devices = 1");
    plant.post(Host::numbered(257), "t", b"1");
    plant.advance_ms(120_000);
    plant.post(Host::numbered(258), "t", b"2");
    plant.engine.flush_queues();
    assert!(plant.engine.explain("10.0.1.1").is_err());
    let text = Metrics::new(&plant.engine, Default::default())
        .render()
        .unwrap();
    assert!(text.contains("\nedgetrust_readings_total 2\n"), "{text}");
}
