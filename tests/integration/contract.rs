//! Every flag, config key and JSON key of release 0.1.0 still exists. New ones may be added.
//!
//! The files in `tests/data/contract` were recorded from that release's binary.

use std::collections::BTreeSet;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Run, edgetrust, get_repository_path, read};

fn read_contract(name: &str) -> String {
    let text = read(get_repository_path("tests/data/contract").join(name));
    assert!(!text.is_empty(), "{name} is missing");
    text
}

/// Adds the path of each key in `value`, such as `.devices[].id`, to `paths`.
fn collect_key_paths(value: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    match value {
        Value::Object(object) => {
            for (key, child) in object {
                let path = format!("{prefix}.{key}");
                collect_key_paths(child, &path, paths);
                paths.insert(path);
            }
        }
        Value::Array(items) => {
            for item in items {
                collect_key_paths(item, &format!("{prefix}[]"), paths);
            }
        }
        _ => {}
    }
}

#[test]
fn released_flags_exist() {
    for line in read_contract("flags.txt").lines() {
        let (command, flags) = line.split_once(' ').unwrap();
        let help = edgetrust(&format!("{command} --help")).expect_stdout();
        let option_lines = help
            .lines()
            .filter(|line| line.trim_start().starts_with('-'));
        let actual = BTreeSet::from_iter(option_lines.flat_map(|line| {
            let words = line.split([' ', ',']).filter(|word| !word.is_empty());
            words.take_while(|word| word.starts_with('-'))
        }));
        for flag in flags.split(' ') {
            assert!(actual.contains(flag), "`{command}` has no flag {flag}");
        }
    }
}

#[test]
fn released_config_keys_are_accepted_and_printed() {
    let list_keys = |text: &str| {
        let mut paths = BTreeSet::new();
        collect_key_paths(&toml::from_str(text).unwrap(), "", &mut paths);
        paths
    };
    let printed = edgetrust("check-config")
        .arg(get_repository_path("tests/data/contract/config.toml"))
        .expect_stdout();
    let missing = &list_keys(&read_contract("config.toml")) - &list_keys(&printed);
    assert!(missing.is_empty(), "missing config keys: {missing:?}");
}

#[test]
fn released_json_keys_exist() {
    let directory = TempDir::new().unwrap();
    let build_command = |arguments: &str| {
        let mut command = edgetrust(arguments);
        command.current_dir(directory.path());
        command
    };
    build_command("simulate noise -o noise.pcap").expect_stdout();
    let labels = read(directory.path().join("noise.labels.json"));
    let mut actual = BTreeSet::new();
    collect_key_paths(
        &serde_json::from_str(&labels).unwrap(),
        "labels",
        &mut actual,
    );
    for (name, arguments) in [
        ("replay", "replay noise.pcap"),
        ("explain", "replay noise.pcap --explain 10.0.1.1"),
        ("evaluate", "evaluate scan --runs 1 --quick"),
    ] {
        collect_key_paths(&build_command(arguments).expect_json(), name, &mut actual);
    }
    let contract = read_contract("json-keys.txt");
    let missing = Vec::from_iter(contract.lines().filter(|&path| !actual.contains(path)));
    assert!(missing.is_empty(), "missing JSON keys: {missing:?}");
}
