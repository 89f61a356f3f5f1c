//! The commands that need no agent: their output, their errors and their exit codes.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use edgetrust::config::Config;
use tempfile::TempDir;

use crate::support::{
    Run, decode_lossy, device, edgetrust, find_events, get_array, get_repository_path, read, write,
};

fn simulate_capture(directory: &TempDir, arguments: &str) -> PathBuf {
    let capture = directory
        .path()
        .join(format!("{}.pcap", arguments.replace(' ', "")));
    edgetrust(&format!("simulate {arguments} -o"))
        .arg(&capture)
        .expect_stdout();
    capture
}

#[test]
fn demo_quarantines_only_harmful_devices() {
    let summary = edgetrust("demo").expect_json();
    let harmful = get_array(&summary["truth"])
        .iter()
        .filter(|label| label["truth"] == "harmful");
    let sorted = |mut names: Vec<String>| {
        names.sort();
        names
    };
    let harmful = sorted(harmful.map(|label| label["device"].to_string()).collect());
    assert_eq!(
        sorted(
            find_events(&summary, "quarantined")
                .iter()
                .map(|event| event["device"].to_string())
                .collect()
        ),
        harmful
    );
    assert!(harmful.len() > 2);
    assert!(
        read(get_repository_path("README.md")).contains(&edgetrust("demo").expect_stdout()),
        "the README shows other output"
    );
}

#[test]
fn replay_has_documented_json_and_exit_code() {
    let directory = TempDir::new().unwrap();
    let capture = simulate_capture(&directory, "scan");
    let summary = edgetrust("replay").arg(&capture).expect_json();
    let event = find_events(&summary, "quarantined")[0];
    let scanner = device(&summary, event["device"].as_str().unwrap());
    assert!(event["reason"].as_str().unwrap().starts_with("scan: ") && event["time"].is_f64());
    assert!(
        summary["mode"] == "observe" && scanner["enforced"] == false && scanner["role"] == "device"
    );
    assert!(
        scanner["mac"] == scanner["id"]
            && scanner["addresses"][0].is_string()
            && scanner["trust"].is_f64()
    );
    for total in ["packets", "bytes"] {
        assert_eq!(
            summary[total],
            get_array(&summary["devices"])
                .iter()
                .map(|device| device[total].as_u64().unwrap())
                .sum::<u64>()
        );
    }
    edgetrust("replay --fail-on-quarantine")
        .arg(capture)
        .expect_failure(3);
    edgetrust("replay --fail-on-quarantine")
        .arg(simulate_capture(&directory, "password-guessing"))
        .expect_failure(3);
    edgetrust("replay --fail-on-quarantine")
        .arg(simulate_capture(&directory, "healthy"))
        .expect_stdout();
}

#[test]
fn replay_is_independent_of_thread_count_and_source() {
    let directory = TempDir::new().unwrap();
    let capture = simulate_capture(&directory, "plant --devices 700");
    let replay = |arguments: &str| edgetrust(&format!("replay --format json {arguments}"));
    let expected = replay("--threads 1").arg(&capture).expect_stdout();
    assert!(expected.contains("\"quarantined\""));
    assert!(replay("--threads 5").arg(&capture).expect_stdout() == expected);
    Command::new("gzip").arg("-1").arg(&capture).expect_stdout();
    assert!(
        replay("-")
            .stdin(File::open(capture.with_extension("pcap.gz")).unwrap())
            .expect_stdout()
            == expected
    );
}

#[test]
#[ignore = "needs tshark"]
fn replay_merges_rotated_files_in_directory() {
    let directory = TempDir::new().unwrap();
    let rotated = TempDir::new().unwrap();
    let capture = simulate_capture(&directory, "noise");
    Command::new("editcap")
        .args(["-F", "pcapng", "-c", "3000"])
        .arg(&capture)
        .arg(rotated.path().join("part"))
        .expect_stdout();
    let first = std::fs::read_dir(rotated.path())
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .min()
        .unwrap();
    std::fs::rename(first, rotated.path().join("zz")).unwrap();
    assert_eq!(
        edgetrust("replay").arg(rotated.path()).expect_json(),
        edgetrust("replay").arg(capture).expect_json()
    );
}

#[test]
#[ignore = "needs tshark"]
fn simulated_packets_are_valid_in_tshark() {
    let directory = TempDir::new().unwrap();
    for scenario in ["plant", "subscribers", "ndp-takeover", "modbus-noise"] {
        let capture =
            simulate_capture(&directory, &format!("{scenario} --devices 4 --duration 2m"));
        let count = |filter: &str| {
            let checks = ["ip", "tcp", "udp"].map(|layer| format!("-o{layer}.check_checksum:true"));
            Command::new("tshark")
                .args(checks)
                .args(["-Y", filter, "-r"])
                .arg(&capture)
                .expect_stdout()
                .lines()
                .count()
        };
        assert!(count("mqtt.msgtype == 3 || coap") > 100, "{scenario}");
        assert_eq!(
            count("_ws.malformed || _ws.expert.severity == error"),
            0,
            "{scenario}"
        );
    }
}

#[test]
fn replay_reads_truncated_file_to_last_complete_packet() {
    let directory = TempDir::new().unwrap();
    let complete = simulate_capture(&directory, "healthy --duration 1m");
    let bytes = std::fs::read(&complete).unwrap();
    let truncated = write(directory.path(), "cut", &bytes[..bytes.len() - 7]);
    let packets = |path| {
        edgetrust("replay").arg(path).expect_json()["packets"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(packets(&truncated), packets(&complete) - 1);
    assert!(
        decode_lossy(&edgetrust("replay").arg(truncated).get_output().stderr)
            .contains("middle of a packet")
    );
}

#[test]
fn bad_input_gives_one_error_line_and_exit_code() {
    let directory = TempDir::new().unwrap();
    let header = [
        0xa1b2_c3d4,
        0x0004_0002,
        0,
        0,
        65_535,
        1,
        1,
        0,
        u32::MAX,
        u32::MAX,
    ]
    .map(u32::to_le_bytes);
    let files = [
        ("text", &b"no capture at all, only some words"[..]),
        ("empty", b""),
        ("huge", header.as_flattened()),
    ];
    for (name, bytes) in files {
        write(directory.path(), name, bytes);
    }
    write(
        directory.path(),
        "typo",
        "enforce = true\n\n[trust]\nsuspect-belov = 0.5\n",
    );
    write(directory.path(), "range", "frames.slots = 1");
    write(directory.path(), "selector", "protect = ['02:00:00:00:01']");
    for (arguments, code, cause) in [
        ("replay missing", 1, "cannot open missing"),
        ("replay text", 1, "pcap"),
        ("replay empty", 1, "pcap"),
        ("replay huge", 1, "limit"),
        (
            "check-config typo",
            2,
            "line 4: unknown field `suspect-belov`",
        ),
        ("check-config range", 2, "from 2 to 256"),
        ("check-config selector", 2, "is not a MAC"),
        ("run -i nowhere0", 1, "no interface nowhere0"),
        ("status --socket none", 1, "no agent answers"),
        ("simulate noise --csv text", 1, "header"),
    ] {
        let error = edgetrust(arguments)
            .current_dir(directory.path())
            .expect_failure(code);
        assert!(
            error.contains(cause) && error.lines().count() == 1,
            "{arguments}: {error}"
        );
    }
    edgetrust("replay").expect_failure(2);
}

#[test]
fn config_accepts_bom_crlf_and_mac_formats() {
    let clean =
        Config::parse("protect = ['aa:bb:cc:dd:ee:f0']\nquarantine.first-term = '90m'").unwrap();
    for mac in ["AA-BB-CC-DD-EE-F0", "aabb.ccdd.eef0", "AABBCCDDEEF0"] {
        let text = format!(
            "\u{feff}protect = [\"{mac}\"]\r\n\r\n[quarantine]\r\nfirst-term = \"1h 30m\"\r\n"
        );
        assert_eq!(Config::parse(&text).unwrap(), clean);
    }
}

#[test]
fn shipped_config_has_every_default_and_valid_examples() {
    let text = read(get_repository_path("config/edgetrust.toml"));
    let uncomment_lines = |is_selected: &dyn Fn(&str) -> bool| {
        Vec::from_iter(text.lines().map(|line| {
            line.strip_prefix('#')
                .filter(|rest| is_selected(rest))
                .unwrap_or(line)
        }))
        .join("\n")
    };
    let defaults = uncomment_lines(&|rest| rest.starts_with(|c: char| c.is_ascii_lowercase()));
    assert_eq!(Config::parse(&defaults).unwrap(), Config::default());
    let examples = Config::parse(&uncomment_lines(&|rest| {
        rest.starts_with(" [[") || rest.starts_with(' ') && rest.contains(" = ")
    }))
    .unwrap();
    examples.validate().unwrap();
    let printed = toml::to_string(&Config::default()).unwrap();
    for (key, _) in printed.lines().filter_map(|line| line.split_once(" = ")) {
        assert!(text.contains(&format!("#{key} = ")), "{key}");
    }
    assert_eq!(
        Config::parse(&toml::to_string(&examples).unwrap()).unwrap(),
        examples
    );
}
