//! Gateways that share a store, with real nats-server processes.

use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use tempfile::TempDir;

use crate::enforcement::scan_until_blocked;
use crate::protocols::make_certificates;
use crate::support::agent::{Agent, ENFORCING, FAST_LEARNING};
use crate::support::netns::Node;
use crate::support::{
    Process, Run, get_array, get_repository_path, read, sleep_ms, wait_until, write,
};

const MAC: &str = "02:00:00:00:00:0a";
const URL: &str = "url = 'nats://10.79.0.1:4222'";
const TRUSTED_URL: &str = "url = 'nats://10.79.0.1:4222'\nallow-anonymous-decisions = true";

/// A gateway with the same device as every other, and a link to the servers' host.
struct Site {
    gateway: Node,
    device: Node,
}

fn create_sites<const N: usize>(hub: &Node) -> [Site; N] {
    std::array::from_fn(|number| {
        let gateway = Node::gateway();
        hub.link(&gateway, number as u8);
        Site {
            device: gateway.attach_device(10),
            gateway,
        }
    })
}

/// The servers' host has an address on loopback, which each site has a route to.
fn create_hub() -> Node {
    let hub = Node::alone();
    hub.run("ip address add 10.79.0.1/32 dev lo");
    hub
}

fn start_nats(hub: &Node, directory: &Path, words: &str) -> Process {
    hub.parse_command(&format!("nats-server -js {words}"))
        .current_dir(directory)
        .stderr(Stdio::null())
        .start()
}

fn join_fleet<'a>(site: &'a Site, name: &str, settings: &str) -> Agent<'a> {
    let agent = Agent::start_new(
        &site.gateway,
        &format!("{ENFORCING}{FAST_LEARNING}[fleet]\nname = '{name}'\n{settings}"),
    );
    wait_until("it has joined", || {
        agent.get_metric("fleet_connected") == 1.0
    });
    agent
}

/// Writes to the store as any client may, in NATS's plain protocol.
fn put_value(hub: &Node, login: &str, key: &str, value: &str) -> String {
    use std::io::{BufRead, BufReader, Write};
    let mut stream = hub.connect([127, 0, 0, 1].into(), 4222).unwrap();
    write!(
        stream,
        "CONNECT {{{login}}}\r\nPUB $KV.edgetrust.{key} {}\r\n{value}\r\nPING\r\n",
        value.len()
    )
    .unwrap();
    BufReader::new(stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| line != "PONG")
        .collect()
}

#[test]
#[ignore = "needs root"]
fn decision_applies_at_every_gateway_unless_protected() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let ([a, b, late, protected], _server) = (
        create_sites(&hub),
        start_nats(&hub, directory.path(), "-sd ."),
    );
    let first = join_fleet(&a, "a", TRUSTED_URL);
    let second = join_fleet(&b, "b", TRUSTED_URL);
    first.quarantine(&a.device);
    wait_until("it is blocked at the other gateway", || {
        second.is_enforced(MAC)
    });
    assert!(!b.device.can_ping(b.gateway.v4));
    let third = join_fleet(&late, "late", TRUSTED_URL);
    wait_until("it is blocked at a gateway that starts later", || {
        third.is_enforced(MAC)
    });
    let fourth = Agent::start_new(
        &protected.gateway,
        &format!("{ENFORCING}protect = ['{MAC}']\n[fleet]\nname = 'g'\n{TRUSTED_URL}"),
    );
    wait_until("it is refused", || {
        fourth.get_metric("fleet_ignored_total{why=\"refused\"}") > 0.0
    });
    assert!(protected.device.can_ping(protected.gateway.v4));
    second.build_command("release").arg(MAC).expect_stdout();
    wait_until("it is free everywhere", || {
        [&a, &b, &late]
            .iter()
            .all(|site| site.device.can_ping(site.gateway.v4))
    });
}

#[test]
#[ignore = "needs root"]
fn remote_offense_lowers_trust_without_blocking() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let ([a, b], _server) = (
        create_sites(&hub),
        start_nats(&hub, directory.path(), "-sd ."),
    );
    let first = join_fleet(&a, "a", TRUSTED_URL);
    let second = join_fleet(&b, "b", TRUSTED_URL);
    scan_until_blocked(&first, &a.device, &a.gateway, MAC);
    let is_reported =
        |device: &serde_json::Value| device["gateway"] == "a" && device["state"] == "quarantined";
    wait_until("the fleet knows", || {
        get_array(&second.build_command("status --all-gateways").expect_json()["devices"])
            .iter()
            .any(is_reported)
    });
    let stranger = b.gateway.attach_device(11);
    second.wait_for_device(&b.device);
    second.wait_for_device(&stranger);
    let trust = |mac: &str| second.device(mac)["trust"].as_f64().unwrap();
    assert!(
        trust(MAC) < trust(&stranger.mac) - 0.1,
        "{} against {}",
        trust(MAC),
        trust(&stranger.mac)
    );
    assert!(
        b.device.can_ping(b.gateway.v4)
            && second
                .build_command("explain")
                .arg(MAC)
                .expect_stdout()
                .contains("other gateways")
    );
}

#[test]
#[ignore = "needs root"]
fn false_reports_cause_no_quarantine_and_invalid_messages_are_counted() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let sites = create_sites::<4>(&hub);
    let _server = start_nats(&hub, directory.path(), "-sd .");
    let agents = Vec::from_iter(
        sites
            .iter()
            .zip(["a", "b", "c", "d"])
            .map(|(site, name)| join_fleet(site, name, TRUSTED_URL)),
    );
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let build_false_report = |time: u64| {
        let opinion = json!({ "belief": 0.0, "uncertainty": 0.01 });
        let record = json!({ "good": 0.0, "bad": 9000.0 });
        json!({ "version": 1, "time": time, "opinion": opinion, "record": record, "state": "quarantined", "trust": 0.0,
                "enforced": true, "infrastructure": false })
    };
    for _ in 0..30 {
        for site in &sites {
            assert!(site.device.can_ping(site.gateway.v4));
        }
        put_value(
            &hub,
            "",
            "gw.liar.mac.02000000000a",
            &build_false_report(now).to_string(),
        );
        sleep_ms(200);
    }
    put_value(
        &hub,
        "",
        "gw.liar.mac.02000000000b",
        &build_false_report(1000).to_string(),
    );
    put_value(&hub, "", "op.mac.02000000000a", "{\"version\":1,");
    for agent in agents {
        let ignored =
            |why: &str| agent.get_metric(&format!("fleet_ignored_total{{why=\"{why}\"}}"));
        wait_until("they are counted", || {
            (ignored("stale"), ignored("malformed")) == (1.0, 1.0)
        });
        assert!(
            agent.get_metric("gateway_credibility{gateway=\"liar\"}") < 0.9
                && !agent.is_enforced(MAC)
        );
    }
}

#[test]
#[ignore = "needs root"]
fn server_outage_keeps_decisions_and_local_blocks() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let [a, b, late] = create_sites(&hub);
    let routes = "nats://127.0.0.1:6221,nats://127.0.0.1:6222,nats://127.0.0.1:6223";
    let start = |n: u8| {
        let words = format!(
            "-sd {n} -n n{n} -p 422{n} --cluster_name fleet --cluster nats://127.0.0.1:622{n} --routes {routes}"
        );
        start_nats(&hub, directory.path(), &words)
    };
    let url = "url = 'nats://10.79.0.1:4221,nats://10.79.0.1:4222,nats://10.79.0.1:4223'\nallow-anonymous-decisions = true";
    let mut servers = Vec::from([1, 2, 3].map(start));
    let first = join_fleet(&a, "a", url);
    let second = join_fleet(&b, "b", url);
    first.quarantine(&a.device);
    wait_until("it is shared", || second.is_enforced(MAC));

    servers.remove(0);
    let third = join_fleet(&late, "late", url);
    wait_until("the decision is still there", || third.is_enforced(MAC));

    servers.clear();
    wait_until("the outage shows", || {
        first.get_metric("fleet_connected") == 0.0
    });
    assert!(!b.device.can_ping(b.gateway.v4));
    first.build_command("release").arg(MAC).expect_stdout();
    second
        .build_command("quarantine 02:00:00:00:00:0b")
        .expect_stdout();
    assert!(a.device.can_ping(a.gateway.v4));
    let _servers = [1, 2, 3].map(start);
    wait_until("all agree", || {
        [&first, &second, &third]
            .iter()
            .all(|agent| !agent.is_enforced(MAC) && agent.is_enforced("02:00:00:00:00:0b"))
    });
}

#[test]
#[ignore = "needs root"]
fn shipped_permissions_limit_a_gateway_to_its_own_keys() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let ([a, b], path) = (create_sites(&hub), directory.path().display());
    let settings = read(get_repository_path("config/nats-server.conf"));
    write(
        directory.path(),
        "tls.conf",
        settings + "allow_non_tls: true\ntls { cert_file: server.pem, key_file: server.key }\n",
    );
    make_certificates(directory.path());
    let mut server = hub.parse_command("nats-server -sd . -c tls.conf");
    let passwords =
        ["HALL_1_PASSWORD", "HALL_2_PASSWORD", "OPERATOR_PASSWORD"].map(|name| (name, "secret"));
    let _server = server
        .envs(passwords)
        .current_dir(directory.path())
        .stderr(Stdio::null())
        .start();
    for user in ["hall-1", "hall-2", "operator"] {
        write(directory.path(), user, format!("{user}:secret\n"));
    }
    let login = |user: &str| {
        format!("{URL}\nca-file = '{path}/ca.pem'\ncredentials-file = '{path}/{user}'\n")
    };
    let first = join_fleet(
        &a,
        "hall-1",
        &format!(
            "{}operator-credentials-file = '{path}/operator'",
            login("hall-1")
        ),
    );
    let second = join_fleet(&b, "hall-2", &login("hall-2"));
    first.quarantine(&a.device);
    wait_until("it is shared", || second.is_enforced(MAC));
    second.build_command("release").arg(MAC).expect_stdout();
    wait_until("the other may not decide for the fleet", || {
        second.has_warning("operator-credentials-file")
    });
    assert!(first.is_enforced(MAC));
    let refuses = |key: &str| {
        put_value(&hub, "\"user\":\"hall-2\",\"pass\":\"secret\"", key, "{}")
            .contains("Permissions Violation")
    };
    assert!(
        refuses("gw.hall-1.mac.02000000000a")
            && refuses("op.mac.02000000000a")
            && !refuses("gw.hall-2.mac.02000000000a")
    );
}

#[test]
#[ignore = "needs root"]
fn decision_from_a_server_that_accepts_anonymous_clients_is_ignored() {
    let users =
        "authorization { users = [{ user: a, password: secret }, { user: guest, password: x }] }";
    for server_config in [String::new(), format!("{users}\nno_auth_user: guest")] {
        let hub = create_hub();
        let directory = TempDir::new().unwrap();
        let [site] = create_sites(&hub);
        write(
            directory.path(),
            "server.conf",
            format!("port: 4222\n{server_config}"),
        );
        let login = write(directory.path(), "login", "a:secret");
        let _server = start_nats(&hub, directory.path(), "-sd . -c server.conf");
        let agent = join_fleet(&site, "a", &format!("{URL}\ncredentials-file = {login:?}"));
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let decision = json!({ "version": 1, "time": now, "action": "quarantine" });
        put_value(&hub, "", "op.mac.02000000000a", &decision.to_string());
        wait_until("the decision is refused", || {
            agent.get_metric("fleet_ignored_total{why=\"refused\"}") == 1.0
        });
        assert!(site.device.can_ping(site.gateway.v4));
        assert!(agent.has_warning("allow-anonymous-decisions"));
    }
}

#[test]
#[ignore = "needs root"]
fn restriction_is_shared_through_a_leaf_node() {
    let hub = create_hub();
    let directory = TempDir::new().unwrap();
    let [a, b] = create_sites(&hub);
    write(
        directory.path(),
        "upstream.conf",
        "port: 4333\nleafnodes { port: 7422 }",
    );
    let leaf_config = "server_name: leaf\njetstream { domain: site }\n\
                       leafnodes { remotes = [{ url: \"nats://127.0.0.1:7422\" }] }";
    write(directory.path(), "leaf.conf", leaf_config);
    let _upstream = start_nats(&hub, directory.path(), "-sd upstream -c upstream.conf");
    let _leaf = start_nats(&hub, directory.path(), "-sd . -c leaf.conf");
    let first = join_fleet(&a, "a", TRUSTED_URL);
    let second = join_fleet(&b, "b", TRUSTED_URL);
    first.build_command("restrict").arg(MAC).expect_stdout();
    wait_until("the restriction applies at the other gateway", || {
        let device = second.device(MAC);
        device["state"] == "restricted" && device["enforced"] == true
    });
    let _listener = b.gateway.listen(80);
    assert!(b.device.connect(b.gateway.v4, 80).is_none());
}
