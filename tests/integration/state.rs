//! What survives a restart, a crash, a damaged file and a full disk.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use edgetrust::agent::Store;
use edgetrust::simulate::frames::Host;
use edgetrust::state::{Stamp, encode_file};
use edgetrust::trust::State;
use edgetrust::types::time::Time;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use crate::support::agent::{Agent, ENFORCING};
use crate::support::engine_harness::EngineHarness;
use crate::support::netns::Node;
use crate::support::{Run, device, edgetrust, get_repository_path, sleep_ms, wait_until, write};

const BASELINES: &str = "baselines.state";
const DECISIONS: &str = "decisions.state";

fn restore_engine(directory: &TempDir) -> (EngineHarness, Vec<String>) {
    let mut plant = EngineHarness::new("");
    let warnings = Store::open(directory.path())
        .unwrap()
        .restore(&mut plant.engine)
        .unwrap();
    (plant, warnings)
}

/// The files in `tests/data/state-N` were written by format version N, and must open for ever.
#[test]
fn version_1_state_is_migrated_completely() {
    let directory = TempDir::new().unwrap();
    for name in [BASELINES, DECISIONS] {
        std::fs::copy(
            get_repository_path("tests/data/state-1").join(name),
            directory.path().join(name),
        )
        .unwrap();
    }
    let (mut plant, warnings) = restore_engine(&directory);
    assert_eq!(warnings, [""; 0]);
    let mut held = Vec::from_iter(
        plant
            .engine
            .get_blocks()
            .into_iter()
            .map(|block| block.device),
    );
    held.sort();
    assert_eq!(held, ["02:00:00:00:01:02", "02:00:00:00:01:05"]);
    assert!(plant.engine.explain("02:00:00:00:01:05").unwrap().offences > 0.9);
    assert_eq!(plant.engine.list_devices().views().count(), 9);
    // Streams are found by a hash of their names, so that is part of the format too.
    plant.post(
        Host::numbered(257),
        "air",
        br#"{"temperature":21.5,"humidity":40,"co2":600}"#,
    );
    plant.engine.flush_queues();
    let streams = plant.engine.explain("02:00:00:00:01:01").unwrap().streams;
    let streams = Vec::from_iter(
        streams
            .iter()
            .map(|stream| (stream.stream.as_str(), stream.readings)),
    );
    assert_eq!(
        streams,
        [
            ("/air temperature", 451),
            ("/air humidity", 451),
            ("/air co2", 451)
        ]
    );
}

#[test]
fn damaged_or_newer_file_is_preserved() {
    let (directory, mut plant) = (TempDir::new().unwrap(), EngineHarness::new(""));
    plant
        .engine
        .quarantine("02:00:00:00:01:01", None, |_| Ok(()))
        .unwrap();
    let good = encode_file(&Stamp::default(), &plant.engine.save_decisions());
    let changed = |at: usize| {
        Vec::from_iter(
            good.iter()
                .enumerate()
                .map(|(index, byte)| byte ^ (u8::from(index == at) << 2)),
        )
    };
    let faults = [
        (changed(good.len() - 1), "damaged"),
        (changed(10), "newer"),
        (good[..12].to_vec(), "not a state file"),
    ];
    for (number, (bytes, words)) in faults.iter().enumerate() {
        write(directory.path(), DECISIONS, bytes);
        assert!(restore_engine(&directory).1[0].contains(words));
        assert_eq!(
            &std::fs::read(
                directory
                    .path()
                    .join(format!("{DECISIONS}.set-aside-{}", number + 1))
            )
            .unwrap(),
            bytes
        );
    }
    write(directory.path(), DECISIONS, &good);
    assert_eq!(restore_engine(&directory).0.engine.get_blocks().len(), 1);
}

#[test]
fn wall_clock_step_ends_no_containment() {
    let (mut plant, host) = (EngineHarness::new(""), Host::numbered(257));
    plant.post(host, "t", b"1");
    plant
        .engine
        .quarantine("10.0.1.1", Some(Duration::from_secs(600)), |_| Ok(()))
        .unwrap();
    for wall in [4_000_000_000, 0] {
        plant
            .engine
            .set_wall_clock(plant.now, Time::from_secs(wall));
        (0..290).for_each(|_| plant.advance_ms(1000));
        assert_eq!(plant.device(host).state, State::Quarantined);
    }
    (0..30).for_each(|_| plant.advance_ms(1000));
    assert_ne!(plant.device(host).state, State::Quarantined);
}

#[test]
#[ignore = "needs root"]
fn confirmed_decisions_survive_sigkill() {
    let gateway = Node::gateway();
    let (mut agent, mut rng) = (
        Agent::new(&gateway, ENFORCING),
        rand_pcg::Pcg64Mcg::seed_from_u64(5),
    );
    let (mut confirmed, mut decisions, _device) = (BTreeMap::new(), 0, gateway.attach_device(10));
    for _ in 0..100 {
        agent.start();
        let status = agent.status();
        for (mac, held) in &confirmed {
            assert_eq!(
                device(&status, mac as &String)["state"] == "quarantined",
                *held,
                "{mac}"
            );
        }
        let life = rng.random_range(0..120);
        std::thread::scope(|scope| {
            let killer = scope.spawn(|| {
                sleep_ms(life);
                agent.signal(rustix::process::Signal::KILL);
            });
            while !killer.is_finished() {
                let mac = Host::numbered(rng.random_range(1000..1020)).mac.to_string();
                let hold = confirmed.remove(&mac) != Some(true);
                if agent
                    .build_command(if hold { "quarantine" } else { "release" })
                    .arg(&mac)
                    .get_output()
                    .status
                    .success()
                {
                    confirmed.insert(mac, hold);
                    decisions += 1;
                } else {
                    break;
                }
            }
        });
        agent.kill();
    }
    eprintln!("{decisions} confirmed decisions");
    assert!(decisions > 20);
    agent.start();
    let has_backup = std::fs::read_dir(agent.path("state"))
        .unwrap()
        .any(|entry| {
            entry
                .unwrap()
                .file_name()
                .to_string_lossy()
                .contains("set-aside")
        });
    assert!(!has_backup);
}

#[test]
#[ignore = "needs root"]
fn full_disk_does_not_stop_enforcement() {
    let gateway = Node::gateway();
    let device = gateway.attach_device(10);
    let mut agent = Agent::new(&gateway, ENFORCING);
    std::fs::create_dir(agent.path("state")).unwrap();
    // The mount is in the agent's own namespace, and goes with it.
    let script = format!(
        "cd {:?}; mount -t tmpfs -o size=4k full state; head -c 4096 /dev/zero >state/filler; exec \"$@\"",
        agent.directory()
    );
    agent.wrapper = format!(
        "unshare -m sh {}",
        write(agent.directory(), "wrapper", script).display()
    );
    agent.start();
    let output = agent
        .build_command("quarantine")
        .arg(&device.mac)
        .get_output();
    assert!(
        output.status.success()
            && crate::support::decode_lossy(&output.stderr).contains("would not survive a restart")
    );
    assert!(!device.can_ping(gateway.v4) && agent.get_metric("state_saved") == 0.0);
    Command::new("rm")
        .arg(format!(
            "/proc/{}/root{}",
            agent.id(),
            agent.path("state/filler").display()
        ))
        .expect_stdout();
    wait_until("it is saved", || agent.get_metric("state_saved") == 1.0);
}

#[test]
#[ignore = "needs root"]
fn replay_state_is_loaded_by_run_and_survives_restart() {
    let gateway = Node::gateway();
    let mut agent = Agent::new(&gateway, ENFORCING);
    edgetrust("simulate scan -o")
        .arg(agent.path("capture"))
        .expect_stdout();
    edgetrust("replay --save-state")
        .args([agent.path("state"), agent.path("capture")])
        .expect_stdout();
    for _ in 0..2 {
        agent.start();
        assert!(
            agent.build_command("explain 10.0.1.1").expect_json()["streams"][0]["readings"]
                .as_u64()
                > Some(500)
        );
        assert_eq!(
            agent.get_metric("devices{state=\"quarantined\"}"),
            0.0,
            "a replay's verdicts block nobody"
        );
        agent.stop();
    }
}
